"""A Transformers model as the engine runs it: one packed forward per step, on a view."""

import functools
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from torch import Tensor, nn

from hf_paged.engine.runner import Step
from hf_paged.engine.storage import Layer
from hf_paged.errors import PagedError
from hf_paged.patches.attention import attention_dtype, run_view, run_with
from hf_paged.patches.compat import switch_experts
from hf_paged.patches.fingerprint import Placement
from hf_paged.patches.survey import AttentionCall

if TYPE_CHECKING:
    from hf_paged.patches.shortcut import Shortcut

FEW_TOKENS = 8  # for which it pays to copy the weights of each token's experts
CHANGED = "the model now calls its attention differently than when it was probed: leave it as it is during a call"


@dataclass(frozen=True, eq=False)
class PackedModel:
    view: nn.Module
    calls: tuple[AttentionCall, ...]
    layers: tuple[Layer, ...]
    limits: dict[int, str]  # padded lengths past which this is not exact, and why
    vocab_size: int
    max_positions: int | None
    selects_logits: bool  # whether `logits_to_keep` takes indices
    is_spread: bool  # over several devices
    output_type: type
    shortcut: "Shortcut | None"
    placement: Placement
    expert_configs: list[Any]  # of the view, where its experts have a better form for a few tokens

    @property
    def backend(self) -> str:
        return "+".join(dict.fromkeys(layer.backend.name for layer in self.layers))

    def addresses(self) -> list[int]:
        return self.placement.read()

    def working_bytes(self, num_tokens: int, num_rows: int) -> int:
        """A generous guess at what a step holds at once: four of its widest activations, and four copies of scores."""
        sizes = [size for weight in self.view.parameters() if weight.ndim > 1 for size in weight.shape]
        widest = max((size for size in sizes if size < self.vocab_size), default=self.vocab_size)
        return 4 * (num_tokens * widest * self.layers[0].spec.dtype.itemsize + num_rows * self.vocab_size * 4)

    def __call__(self, step: Step) -> Tensor:
        handler = PackedPass(self.calls, step, self.placement.at_step())
        switch_experts(self.expert_configs, step.input_ids.shape[1] <= FEW_TOKENS)
        wanted = step.logit_indices
        # Not every model can compute no logits at all.
        kept, inputs = wanted if len(wanted) else wanted.new_zeros(1), (step.input_ids, step.position_ids)
        if self.shortcut and self.shortcut.applies(wanted.device):
            logits = run_with(handler, functools.partial(self.shortcut, *inputs, kept))
        else:
            # Accelerate would put a tensor on the first device, but the states that it indexes are on the last.
            indices = (step.host_logit_indices or [0]) if self.is_spread else kept
            arguments: dict[str, Any] = {"logits_to_keep": indices} if self.selects_logits else {}
            logits = run_view(self.view, handler, *inputs, use_cache=False, **arguments).logits[0]
        if handler.count != len(self.calls):
            raise PagedError(CHANGED)
        return logits[: len(wanted)] if self.selects_logits else logits[wanted.to(logits.device)]


class PackedPass:
    def __init__(self, calls: tuple[AttentionCall, ...], step: Step, addresses: list[int]) -> None:
        self.calls = calls
        self.step = step
        self.addresses = addresses  # of the weights, as the step began
        self.count = 0

    def next_call(self, module: nn.Module) -> AttentionCall:
        if self.count >= len(self.calls) or self.calls[self.count].module is not module:
            raise PagedError(CHANGED)
        self.count += 1
        return self.calls[self.count - 1]

    def attend(self, module: nn.Module, query: Tensor, key: Tensor, value: Tensor, arguments: dict[str, Any]) -> Tensor:
        call = self.next_call(module)
        dtype = self.step.store.layers[call.layer].spec.dtype

        def by_token(states: Tensor) -> Tensor:
            states = states[0].transpose(0, 1).to(dtype)
            return states if states.stride(-1) == 1 else states.contiguous()

        scoring = call.scoring
        if scoring.sinks is not None:  # a parameter, which may have been replaced
            scoring = type(scoring)(scoring.scale, scoring.window, scoring.softcap, arguments["s_aux"].detach())
        new = (by_token(key), by_token(value)) if call.writes else None
        return self.step.attend(call.layer, by_token(query), new, scoring).to(attention_dtype(value))
