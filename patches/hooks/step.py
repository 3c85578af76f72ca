"""Records a decode step in stock's shape, `[rows, 1]`: what a hook would see, and a program for any module."""

import functools
import logging
from collections import Counter, defaultdict
from collections.abc import Callable
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

from hf_paged.engine.forward_batch import AutocastState
from hf_paged.errors import NO_REMEDY, NotPageable, is_out_of_memory
from hf_paged.patches import compat
from hf_paged.patches.model.attention import EmptyCache, MaskRule, StandIn, view_inputs
from hf_paged.patches.model.inventory import Hook
from hf_paged.patches.model.packed import PackedModel
from hf_paged.patches.model.tokens import input_device, ordinary_tokens
from hf_paged.patches.model.view import walk
from hf_paged.patches.program.graph import TOKENS, find_graph, join_calls
from hf_paged.patches.program.maker import ProgramMaker
from hf_paged.patches.program.recording import Call, Recorder, Traced
from hf_paged.patches.program.replay import Program

logger = logging.getLogger("hf_paged")

SETTINGS = ("scaling", "softcap", "sliding_window", "dropout")
MAX_RUN = 8  # calls in one program. A hook that is moved to another layer then needs few new programs


class AttentionUse(NamedTuple):
    place: int  # of its module, among those of the model
    settings: tuple[Any, ...]


def attention_settings(arguments: dict[str, Any]) -> tuple[Any, ...]:
    mask = arguments["attention_mask"]
    return *map(arguments.get, SETTINGS), type(mask), isinstance(mask, MaskRule) and mask.local_size


class RecordedStep:
    """For one state of autocast and one value of `output_hidden_states`. No hook of the user's runs meanwhile."""

    def __init__(
        self, model: Any, packed: PackedModel, maker: ProgramMaker, autocast: AutocastState, hidden_states: Any
    ) -> None:
        self.packed, self.maker, self.autocast = packed, maker, autocast
        self._cache_argument = compat.cache_argument(model)
        self._arguments = {"use_cache": True} | ({"logits_to_keep": 1} if packed.selects_logits else {})
        self._arguments |= {} if hidden_states is None else {"output_hidden_states": hidden_states}
        attention = str(compat.attention_name(model.config.get_text_config(decoder=True)))
        self._lacks_weights = attention != "sdpa" and "flash" not in attention
        eager, weights = maker.unrecordable(), maker.weights()
        self._recorder, second = (_StepRecorder(eager, maker.device) for _ in TOKENS)
        for recorder, rows in zip((self._recorder, second), TOKENS, strict=True):
            view = packed.view_of(model)
            recorder.places = {clone: place for place, clone in enumerate(walk(view))}
            maker.record(recorder, view, weights, autocast, functools.partial(self._prepare, recorder, view, rows))
            recorder.places, recorder.cache.updates = {}, []
        self.attentions = self._recorder.attentions
        stored = [index for call, index in zip(packed.calls, self._recorder.stored, strict=True) if call.writes]
        self.cache_layers = [index for index in stored if index is not None]  # for each of the engine's layers
        if len(set(self.cache_layers)) != len(stored):
            raise NotPageable("its cache holds other things than the keys and values of its attention")
        mixers = sorted(maker.mixers.values(), key=lambda mixer: mixer.first_layer)
        self.states = [state for mixer in mixers for state in mixer.states]
        self._calls: tuple[dict[nn.Module, list[Call]], ...] = defaultdict(list), defaultdict(list)
        for calls, recorder in zip(self._calls, (self._recorder, second), strict=True):
            for call in recorder.calls:
                calls[call.module].append(call)
        self._mask = tree_unflatten(*self._recorder.calls[0].inputs)[1]["attention_mask"]  # which is all ones
        self._keeps_all = bool(hidden_states or model.config.output_hidden_states)
        self._followers = self._find_followers()

    def arguments(self, view: nn.Module, input_ids: Tensor, positions: Tensor, cache: EmptyCache) -> dict[str, Any]:
        return view_inputs(view, input_ids, positions) | {self._cache_argument: cache} | self._arguments

    def _prepare(self, recorder: "_StepRecorder", view: Any, rows: int) -> Callable[[], object]:
        input_ids = ordinary_tokens(view, rows)[:, None].to(input_device(view), copy=True)
        axes = (self.packed.num_axes,) if self.packed.num_axes else ()
        positions = input_ids.new_ones(*axes, rows, 1)
        return functools.partial(view.forward, **self.arguments(view, input_ids, positions, recorder.cache))

    def lacking(self, hook: Hook, place: int) -> str | None:
        """Name what stock would show this hook, and the kernels do not have."""
        assert hook.module is not None
        is_after = hook.table is hook.module._forward_hooks
        with_kwargs = hook.module._forward_hooks_with_kwargs if is_after else hook.module._forward_pre_hooks_with_kwargs
        for call in self._calls[0][self.maker.modules[place]]:
            args, kwargs = tree_unflatten(*call.inputs)
            outputs = call.outputs[0] if is_after else []
            shown = [*tree_leaves((args, kwargs if hook.key in with_kwargs else ())), *outputs]
            if found := name_stand_in(shown):
                return found
            if any(each is self._mask for each in shown):
                return "the attention mask"
            if self._lacks_weights and call.attentions and any(output is None for output in outputs):
                return "the attention weights"
        return None

    def followers(self, place: int) -> list[int]:
        """The places of the modules that are called next, on nothing but what this one is given and returns."""
        return self._followers.get(place, [])

    def programs(self, place: int, num_followers: int = 0) -> list[Program]:
        """Make one for each call of a module, as far as that can be done. With followers, it returns all results."""
        modules = [self.maker.modules[each] for each in (place, *self.followers(place)[:num_followers])]
        try:
            if num_followers:
                runs = ([calls[module][0] for module in modules] for calls in self._calls)
                graphs = [join_calls(self._recorder, *map(self._as_one_call, runs))]
            else:
                pairs = zip(*(calls[modules[0]] for calls in self._calls), strict=False)
                graphs = [find_graph(self._recorder, *pair)[0] for pair in pairs]
            made = [self.maker.make(graph, self.autocast) for graph in graphs if graph is not None]
        except Exception as error:
            if is_out_of_memory(error):
                raise
            logger.warning("hf_paged: a module runs unfused, as it gets no program: %r. %s", error, NO_REMEDY)
            return []
        return [program for program, _ in filter(None, made)]

    def _find_followers(self) -> dict[int, list[int]]:
        places, eager = {module: place for place, module in enumerate(self.maker.modules)}, self._recorder.eager
        followers: dict[int, list[int]] = {}
        for parent in (call for call in self._recorder.calls if call.module not in eager):
            run: list[Call] = []
            counts: Counter[type] = Counter()
            for call in parent.body:
                kind = type(call.module if isinstance(call, Call) else call)
                number, counts[kind] = counts[kind], counts[kind] + 1
                is_plain = isinstance(call, Call) and call.module not in eager
                is_plain = is_plain and all(len(calls[cast(Call, call).module]) == 1 for calls in self._calls)
                if not (is_plain and run and number % MAX_RUN and _goes_on(run, cast(Call, call))):
                    run = []
                if isinstance(call, Call) and is_plain:
                    for earlier in run:
                        followers[places[earlier.module]].append(places[call.module])
                    followers[places[call.module]] = []
                    run.append(call)
        return followers

    def _as_one_call(self, run: list[Call]) -> Call:
        """Unless hidden states are kept, a result goes only to the next call, and so the last will do for all."""
        first, last = run[0], run[-1]
        lifetime = range(first.lifetime.start, last.lifetime.stop)
        attentions = range(first.attentions.start, last.attentions.stop)
        call = Call(first.module, first.autocast, first.inputs, lifetime, attentions, list(run))
        call.outputs = tree_flatten([tree_unflatten(*(each if self._keeps_all else last).outputs) for each in run])
        call.writes_to_inputs = any(each.writes_to_inputs for each in run)
        return call


def _goes_on(run: list[Call], call: Call) -> bool:
    """Whether a call is like the last, with that one's result in place of its input."""
    last = run[-1]
    known = {leaf for leaf in last.outputs[0] if isinstance(leaf, Traced)}
    known |= set.intersection(*({leaf for leaf in each.inputs[0] if isinstance(leaf, Traced)} for each in run))
    is_alike = (call.autocast, call.outputs[1], type(call.module)) == (
        last.autocast,
        last.outputs[1],
        type(last.module),
    )
    return is_alike and all(leaf in known for leaf in call.inputs[0] if isinstance(leaf, Traced))


def name_stand_in(values: Any) -> str | None:
    """Look through tuples, lists and dicts for something that stands for a thing of stock's."""
    for value in values.values() if isinstance(values, dict) else values:
        if isinstance(value, StandIn):
            return "the attention mask" if isinstance(value, MaskRule) else "the cache"
        if isinstance(value, tuple | list | dict) and (found := name_stand_in(value)):
            return found
    return None


class _StepRecorder(Recorder):
    def __init__(self, eager: set[nn.Module], device: torch.device) -> None:
        super().__init__(eager, device)
        self.cache = EmptyCache(1)
        self.places: dict[nn.Module, int] = {}
        self.attentions: list[AttentionUse] = []
        self.stored: list[int | None] = []  # the layer of the cache that was given each one's very keys and values

    def attend(self, module: nn.Module, query: Tensor, key: Tensor, value: Tensor, arguments: dict[str, Any]) -> Tensor:
        self.attentions.append(AttentionUse(self.places[module], attention_settings(arguments)))
        self.stored.append(next((index for k, v, index in self.cache.updates if k is key and v is value), None))
        return super().attend(module, query, key, value, arguments)
