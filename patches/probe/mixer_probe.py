"""Finds a model's mixers by their use of the cache, and tries whether each keeps its rows apart and its state whole.

NaN shows what a forward reads, however small the weights are. The numbers then show whether it reads it rightly.
"""

import functools
import sys
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import DynamicCache, PreTrainedConfig, PreTrainedModel

from hf_paged.errors import NotPageable
from hf_paged.patches import compat
from hf_paged.patches.model.attention import run_view, run_with
from hf_paged.patches.model.attention_trace import AttentionTrace
from hf_paged.patches.model.mixers import Arguments, Mixer, MixerForward, State, joined, padded_rows, picked, tensors_in
from hf_paged.patches.model.view import module_calls, walk

CHUNKS = (2, 9, 1, 1)
LENGTH = sum(CHUNKS)  # which is hardly ever the size of another dimension


class _Update(NamedTuple):
    state: tuple[int, int, bool]  # the first fields of a `State`
    calls: list[tuple[nn.Module, Arguments]]  # those under way, from the innermost


class _Spy(DynamicCache):
    def __init__(self, config: PreTrainedConfig) -> None:
        super().__init__(config=config)
        self.updates: list[_Update] = []

    def update_conv_state(self, states: Tensor, layer_idx: int, state_idx: int = 0, **kwargs: Any) -> Any:
        self._note(layer_idx, state_idx, True)
        return super().update_conv_state(states, layer_idx, state_idx, **kwargs)

    def update_recurrent_state(self, states: Tensor, layer_idx: int, state_idx: int = 0, **kwargs: Any) -> Any:
        self._note(layer_idx, state_idx, False)
        return super().update_recurrent_state(states, layer_idx, state_idx, **kwargs)

    def _note(self, *state: Any) -> None:
        calls = [(each["self"], (each["args"], each["kwargs"])) for each in module_calls(sys._getframe())]
        self.updates.append(_Update(state, calls))


def find_mixers(view: PreTrainedModel, input_ids: Tensor, tolerance: float) -> list[Mixer]:
    """Run a view that has no stand-ins yet on `LENGTH` tokens. A mixer is the outermost module that updates a state."""
    spy, trace = _Spy(view.config.get_text_config(decoder=True)), AttentionTrace(False, False)
    positions = torch.arange(LENGTH, device=input_ids.device)[None]
    run_view(view, trace, input_ids, positions, use_cache=True, **{compat.cache_argument(view): spy})
    owners, found = {update.calls[0][0] for update in spy.updates}, dict[nn.Module, tuple[Arguments, list[State]]]()
    for (layer_idx, state_idx, is_convolution), calls in spy.updates:
        module, arguments = [call for call in calls if call[0] in owners][-1]
        first, states = found.setdefault(module, (arguments, []))
        if first[1] is not arguments[1] or any(s[:3] == (layer_idx, state_idx, is_convolution) for s in states):
            raise NotPageable("it runs a recurrent layer several times in a forward")
        layer = spy.layers[layer_idx]
        tensor = (layer.conv_states if is_convolution else layer.recurrent_states)[state_idx]
        states.append(State(layer_idx, state_idx, is_convolution, tuple(tensor.shape[1:]), tensor.dtype, tensor.device))

    modules, attending = walk(view), {call.module for call in trace.calls}
    mixers, first_layer, tried = [], len(trace.layers), dict[object, tuple[bool, bool]]()
    for module, ((args, kwargs), states) in found.items():
        if not attending.isdisjoint(walk(module)):
            raise NotPageable("it keeps recurrent state within its attention")
        given: Any = next((name for name, value in (*enumerate(args), *kwargs.items()) if value is spy), None)
        if given is None or len({state.device for state in states}) > 1:
            raise NotPageable("a recurrent layer gets its state by another way than its arguments")
        mixer = Mixer(modules.index(module), given, tuple(states), first_layer)
        kind = *(state[2:] for state in states), *((type(each), vars(each).get("forward")) for each in walk(module))
        trial = _Trial(MixerForward(mixer, module.forward), (args, kwargs), type(module).__name__, tolerance)
        if kind not in tried:
            tried[kind] = run_with(trace, trial.run), run_with(trace, trial.batches_prompts)
        (resumes, batches), counts_padding = tried[kind], run_with(trace, trial.counts_padding)
        # A bias that is still zero hides the trace that padding will leave once it has been trained.
        batches = batches and not counts_padding and all(parameter.any() for parameter in module.parameters())
        mixers.append(replace(mixer, resumes=resumes, counts_padding=counts_padding, batches_prompts=batches))
        first_layer += len(states)
    return mixers


class _Trial:
    def __init__(self, forward: MixerForward, arguments: Arguments, name: str, tolerance: float) -> None:
        self.forward, self.arguments, self.name, self.tolerance = forward, arguments, name, tolerance

    def run(self) -> bool:
        """Return whether the mixer carries its state into a chunk of several tokens."""
        whole, _ = self._chunk(0, LENGTH, None)
        if any(tensor.shape[:2] != (1, LENGTH) for tensor in tensors_in(whole)):
            raise NotPageable(f"{self.name} does not return a row for each token")
        _, young = self._chunk(0, 2, None)
        _, old = self._chunk(0, 5, None)
        self._check_rows_stay_apart(young, old, whole)
        if not self._agrees(self._in_chunks([1] * LENGTH), whole):
            raise NotPageable(f"{self.name} gives other results token by token than at once", rests_on_weights=True)
        resumes = self._passes_nan_on(young) and self._agrees(self._in_chunks(CHUNKS), whole)
        if resumes:
            self._check_extremes(young)
        return resumes

    def counts_padding(self) -> bool:
        arguments = picked(self.arguments, LENGTH, lambda x: x[0, :6].unflatten(0, (2, 3)))
        _, states = self.forward.run(arguments, None, tensors_in(arguments)[0].new_zeros((2, 3), dtype=torch.long))
        return any(state.any() for state in states)

    def batches_prompts(self) -> bool:
        """Whether a padded prompt and a full one, beside one that is NaN throughout, fare as they do alone."""
        places = torch.tensor([[-1] * 7 + [0, 1], [*range(9)], [*range(9)]], device=self.forward.mixer.states[0].device)

        def rows(x: Tensor) -> Tensor:
            short, other, full = padded_rows(places, x)
            return torch.stack([short, _poisoned(other), full])

        output, states = self.forward.run(picked(self.arguments, LENGTH, rows), None, (places >= 0).long())
        for row, length in ((0, 2), (2, 9)):
            own = [x[row, None, -length:] for x in tensors_in(output)], [state[row, None] for state in states]
            if not self._agrees(own, self._chunk(0, length, None)):
                return False
        return True

    def _check_extremes(self, young: list[Tensor]) -> None:
        """Loud inputs reach a limit that only chunks have, as on Zamba2's time step. Each head is judged by itself."""

        def after(*sizes: int) -> list[Tensor]:
            states = [torch.cat([state, state]) for state in young]
            for size in sizes:
                _, states = self.forward.run(picked(self.arguments, LENGTH, functools.partial(_loud, size)), states)
            return states

        for state, a, b in zip(self.forward.mixer.states, after(2), after(1, 1), strict=True):
            a, b = (x.float().reshape(2 * x.shape[1], -1) for x in (a, b))
            if len(state.shape) > 2 and ((a - b).norm(dim=1) > 0.4 * (a.norm(dim=1) + b.norm(dim=1))).any():
                raise NotPageable(f"{self.name} treats a prompt and a single token differently")

    def _chunk(self, start: int, end: int, states: Sequence[Tensor] | None, poisons: bool = False) -> Any:
        arguments = picked(self.arguments, LENGTH, lambda x: _poisoned(x[:, start:end]) if poisons else x[:, start:end])
        return self.forward.run(arguments, None if states is None else [state.clone() for state in states])

    def _in_chunks(self, sizes: Sequence[int]) -> Any:
        outputs, states, start = [], None, 0
        for size in sizes:
            output, states = self._chunk(start, start + size, states)
            self._chunk(0, 1, None, poisons=True)  # another row's turn, which must leave nothing behind
            outputs.append(output)
            start += size
        return joined(outputs)

    def _check_rows_stay_apart(self, young: list[Tensor], old: list[Tensor], whole: Any) -> None:
        """Rows of two ages decode beside one that is NaN throughout."""
        states = [torch.cat([a, _poisoned(a), b]) for a, b in zip(young, old, strict=True)]
        arguments = picked(self.arguments, LENGTH, lambda x: torch.cat([x[:, 2:3], _poisoned(x[:, :1]), x[:, 5:6]]))
        output, states = self.forward.run(arguments, states)
        actual, expected = [x[::2, 0] for x in tensors_in(output)], [x[0, 2:6:3] for x in tensors_in(whole)]
        if _has_nan([*actual, *(state[::2] for state in states)]):
            raise NotPageable(f"the state of {self.name} leaks between rows, or is NaN", rests_on_weights=True)
        if not self._agrees(actual, expected):
            raise NotPageable(f"{self.name} gives other results beside other rows than alone", rests_on_weights=True)

    def _passes_nan_on(self, states: list[Tensor]) -> bool:
        """Whether a chunk reads every state that a single token reads, and writes every one that it writes."""

        def reach(size: int, poisoned: int | None) -> list[bool]:
            given = [_poisoned(state) if index == poisoned else state for index, state in enumerate(states)]
            output, new = self._chunk(2, 2 + size, given, poisons=poisoned is None)
            return [_has_nan([state]) for state in new] if poisoned is None else [_has_nan(tensors_in(output))]

        return all(reach(1, poisoned) == reach(3, poisoned) for poisoned in (None, *range(len(states))))

    def _agrees(self, actual: Any, expected: Any) -> bool:
        pairs = zip(tensors_in(actual), tensors_in(expected), strict=True)
        return all((a.float() - b.float()).norm() <= self.tolerance * b.float().norm() for a, b in pairs)


def _loud(size: int, tensor: Tensor) -> Tensor:
    """Two rows that repeat one token, with either sign."""
    token = tensor[:, 2:3].repeat_interleave(size, dim=1)
    return torch.cat([64 * token, -64 * token] if tensor.is_floating_point() else [token, token])


def _poisoned(tensor: Tensor) -> Tensor:
    return torch.full_like(tensor, torch.nan) if tensor.is_floating_point() else tensor


def _has_nan(tensors: list[Tensor]) -> bool:
    return any(tensor.isnan().any() for tensor in tensors)
