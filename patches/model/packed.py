"""A Transformers model as the engine runs it: a view whose attention hands over to the kernels."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Protocol

from torch import Tensor, nn

from hf_paged.core.blocks import Recurrent, SlidingWindow
from hf_paged.engine.forward_batch import AutocastState, ForwardBatch, autocast_state
from hf_paged.engine.memory.layer_group import Layer
from hf_paged.errors import PagedError
from hf_paged.kernels.fused import Step
from hf_paged.kernels.interface import LayerSpec, SamplingKernel, Scoring, StateSpec
from hf_paged.patches.compat import switch_experts
from hf_paged.patches.model.addresses import AddressWatch
from hf_paged.patches.model.attention import attention_dtype, current_handler, run_view, run_with

FEW_TOKENS = 8  # for which it pays to copy the weights of each token's experts
CHANGED = "the model now calls its attention differently than when it was probed: leave it as it is during a call"


@dataclass(frozen=True)
class AttentionCall:
    module: nn.Module
    layer: int  # which stored layer it reads
    writes: bool  # False if it reads the KV of an earlier call
    scoring: Scoring


class PackedForward(nn.Module):
    """A view, as a function from packed tokens to the logits of some of them."""

    def __init__(self, view: nn.Module, selects_logits: bool) -> None:
        super().__init__()
        self.view, self.selects_logits, self.training = view, selects_logits, False

    def forward(self, input_ids: Tensor, position_ids: Tensor, indices: Tensor | list[int]) -> Tensor:
        arguments = {"logits_to_keep": indices} if self.selects_logits else {}
        output = run_view(self.view, current_handler.get(), input_ids, position_ids, use_cache=False, **arguments)
        return output.logits[0] if self.selects_logits else output.logits[0, indices]


class Fusion(NamedTuple):
    """What compiling has made of a model."""

    share: float = 0.0  # of the weights, that fused kernels read
    is_invariant: bool = False  # a row's logits have the same bits in any batch


class Fuser(Protocol):
    """Puts programs in place of the forwards of a view."""

    is_on: bool

    @property
    def has_fallen_back(self) -> bool:
        """Whether any step has run the model's own code in place of its whole program."""

    def compile(self, autocast: AutocastState) -> Fusion: ...

    def turn_off(self) -> None: ...


@dataclass(frozen=True, eq=False)
class PackedModel:
    """A view of a model, and all that the probe has learned of it. It runs one forward on packed tokens."""

    root: PackedForward
    new_view: Callable[[], Any]  # as the root's was, before it got its programs
    view_of: Callable[[nn.Module], Any]  # such a view, with all its modules new, of a model of the same structure
    calls: tuple[AttentionCall, ...]
    layers: tuple[Layer, ...]  # those of attention, and then the states of mixers
    limits: dict[int, str]  # padded lengths past which this is not exact, and why
    vocab_size: int
    max_positions: int | None
    num_axes: int
    takes_positions: bool
    counts_from_zero: bool  # if it is given no positions. RoBERTa starts after its padding token
    selects_logits: bool  # whether `logits_to_keep` takes indices
    is_spread: bool  # over several devices
    has_dropout: bool
    counts_padding: bool  # in a recurrent state, so that stock gives a padded row another answer than it has alone
    output_type: type
    compiler: Fuser | None
    address_watch: AddressWatch
    expert_configs: list[Any]  # of the view, where its experts have a better form for a few tokens
    adapter_choices: tuple[str | None, ...] = ()  # if it mixes adapters: what a `Sequence.adapter` counts
    media_refusals: dict[str, str | None] = field(default_factory=dict)  # by kind of input, once that has been tried
    _fusions: dict[AutocastState, Fusion] = field(default_factory=dict)

    @property
    def backend(self) -> str:
        return "+".join(dict.fromkeys(layer.backend.name for layer in self.layers))

    @property
    def sampling_kernel(self) -> SamplingKernel | None:
        spec, backend, _ = self.layers[0]
        return backend.sampling_kernel(spec.dtype) if isinstance(spec, LayerSpec) else None

    @property
    def widest_window(self) -> int:
        """0 if no layer has a sliding window."""
        return max((layer.kind.size for layer in self.layers if isinstance(layer.kind, SlidingWindow)), default=0)

    @property
    def mixes_adapters(self) -> bool:
        return bool(self.adapter_choices)

    @property
    def has_mixers(self) -> bool:
        return isinstance(self.layers[-1].kind, Recurrent)

    def current_autocast(self) -> AutocastState:
        """This thread's, on the model's devices."""
        return autocast_state(dict.fromkeys(layer.spec.device.type for layer in self.layers))

    def fuse(self, autocast: AutocastState) -> float:
        """Compile for a state of autocast, if that is new. Return the share of the weights that fused kernels read."""
        if autocast not in self._fusions:
            self._fusions[autocast] = self.compiler.compile(autocast) if self.compiler else Fusion()
        return self._fusions[autocast].share

    def is_invariant(self, autocast: AutocastState) -> bool:
        is_whole = self.compiler is not None and not self.compiler.has_fallen_back
        return is_whole and self._fusions.get(autocast, Fusion()).is_invariant and not self.has_dropout

    def turn_fusion_off(self) -> None:
        self._fusions.clear()
        if self.compiler:
            self.compiler.turn_off()

    def addresses(self) -> int:
        return self.address_watch.read()

    def working_bytes(self, num_tokens: int, num_rows: int) -> int:
        """Guess, generously, what a step holds at once: four of its widest activations, and four copies of scores.

        A mixer that runs its own code holds as many of its largest state.
        """
        sizes = [size for weight in self.root.parameters() if weight.ndim > 1 for size in weight.shape]
        widest = max((size for size in sizes if size < self.vocab_size), default=self.vocab_size)
        states = (math.prod(layer.spec.shape) for layer in self.layers if isinstance(layer.spec, StateSpec))
        per_row = 4 * (self.vocab_size + max(states, default=0))
        return 4 * (num_tokens * widest * self.layers[0].spec.dtype.itemsize + num_rows * per_row)

    def __call__(self, batch: ForwardBatch) -> Tensor:
        handler = PagedHandler(self.calls, batch, self.addresses())
        if self.expert_configs:
            switch_experts(self.expert_configs, batch.input_ids.shape[1] <= FEW_TOKENS)
        wanted, count = batch.logit_indices, len(batch.host_logit_indices)
        # Not every model can compute no logits at all.
        kept = wanted if count else wanted.new_zeros(1)
        # Accelerate would put a tensor on the first device, but the states that it indexes are on the last.
        indices = (batch.host_logit_indices or [0]) if self.is_spread else kept
        logits = run_with(handler, functools.partial(self.root.forward, batch.input_ids, batch.position_ids, indices))
        if handler.count != len(self.calls):
            raise PagedError(CHANGED)
        return logits if count else logits[:0]


class PagedHandler:
    """Does the attention of one step on the paged kernels."""

    def __init__(self, calls: tuple[AttentionCall, ...], batch: ForwardBatch, addresses: int) -> None:
        self.calls = calls
        self.batch = batch
        self.embedded = batch.embedded
        self.count = 0
        if batch.scratch.get(id(calls), (None,))[0] != addresses:
            batch.scratch[id(calls)] = addresses, {}
        self.step = Step(batch.layer, batch.scratch[id(calls)][1], batch.embedded, batch.plans)

    def next_call(self, module: nn.Module) -> AttentionCall:
        if self.count >= len(self.calls) or self.calls[self.count].module is not module:
            raise PagedError(CHANGED)
        self.count += 1
        return self.calls[self.count - 1]

    def attend(self, module: nn.Module, query: Tensor, key: Tensor, value: Tensor, arguments: dict[str, Any]) -> Tensor:
        call = self.next_call(module)
        dtype = self.batch.kv_cache.layers[call.layer].spec.dtype

        def by_token(states: Tensor) -> Tensor:
            states = states.transpose(1, 2).flatten(0, 1).to(dtype)
            return states if states.stride(-1) == 1 else states.contiguous()

        scoring = call.scoring
        if scoring.sinks is not None:  # a parameter, which may have been replaced
            scoring = replace(scoring, sinks=arguments["s_aux"].detach())
        new = (by_token(key), by_token(value)) if call.writes else None
        return self.batch.attend(call.layer, by_token(query), new, scoring).to(attention_dtype(value))
