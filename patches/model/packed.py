"""A Transformers model as the engine runs it: a view whose attention hands over to the kernels."""

import functools
import math
from collections.abc import Callable
from contextvars import ContextVar, copy_context
from dataclasses import dataclass, field, replace
from typing import Any, NoReturn, Protocol, TypeVar

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface

from hf_paged.core.blocks import Recurrent, SlidingWindow
from hf_paged.engine.forward_batch import AutocastState, ForwardBatch, autocast_state
from hf_paged.engine.memory.layer_group import Layer
from hf_paged.errors import PagedError
from hf_paged.kernels.fused import Step
from hf_paged.kernels.interface import Chooser, LayerSpec, Scoring, StateSpec
from hf_paged.patches.compat import switch_experts
from hf_paged.patches.model.fingerprint import Placement

T = TypeVar("T")

ATTENTION_NAME = "hf_paged"
HAS_MIXERS = "_hf_paged_has_mixers"  # an attribute of a view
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


class Fuser(Protocol):
    """Puts programs in place of the forwards of a view."""

    def compile(self, autocast: AutocastState) -> float: ...

    def turn_off(self) -> None: ...


@dataclass(frozen=True, eq=False)
class PackedModel:
    """A view of a model, and all that the probe has learned of it. It runs one forward on packed tokens."""

    root: PackedForward
    new_view: Callable[[], Any]  # as the root's was, before it got its programs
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
    placement: Placement
    expert_configs: list[Any]  # of the view, where its experts have a better form for a few tokens
    adapter_choices: tuple[str | None, ...] = ()  # if it mixes adapters: what a `Sequence.adapter` counts
    media_refusals: dict[str, str | None] = field(default_factory=dict)  # by kind of input, once that has been tried
    _fused_shares: dict[AutocastState, float] = field(default_factory=dict)

    @property
    def backend(self) -> str:
        return "+".join(dict.fromkeys(layer.backend.name for layer in self.layers))

    @property
    def chooser(self) -> Chooser | None:
        spec, backend, _ = self.layers[0]
        return backend.chooser(spec.dtype) if isinstance(spec, LayerSpec) else None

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
        if autocast not in self._fused_shares:
            self._fused_shares[autocast] = self.compiler.compile(autocast) if self.compiler else 0.0
        return self._fused_shares[autocast]

    def turn_fusion_off(self) -> None:
        self._fused_shares.clear()
        if self.compiler:
            self.compiler.turn_off()

    def addresses(self) -> list[int]:
        return self.placement.read()

    def note_moved_weights(self) -> None:
        """Call this after a user's code has run between two steps: it may have replaced weights or added hooks."""
        self.placement.read()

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
        handler = PagedHandler(self.calls, batch, self.placement.at_step())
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

    def __init__(self, calls: tuple[AttentionCall, ...], batch: ForwardBatch, addresses: list[int]) -> None:
        self.calls = calls
        self.batch = batch
        self.embedded = batch.embedded
        self.count = 0
        if batch.scratch.get(id(calls), (None,))[0] is not addresses:
            batch.scratch[id(calls)] = addresses, {}
        self.step = Step(batch.layer, batch.scratch[id(calls)][1])

    def next_call(self, module: nn.Module) -> AttentionCall:
        if self.count >= len(self.calls) or self.calls[self.count].module is not module:
            raise PagedError(CHANGED)
        self.count += 1
        return self.calls[self.count - 1]

    def attend(self, module: nn.Module, query: Tensor, key: Tensor, value: Tensor, arguments: dict[str, Any]) -> Tensor:
        call = self.next_call(module)
        dtype = self.batch.kv_cache.layers[call.layer].spec.dtype

        def by_token(states: Tensor) -> Tensor:
            states = states[0].transpose(0, 1).to(dtype)
            return states if states.stride(-1) == 1 else states.contiguous()

        scoring = call.scoring
        if scoring.sinks is not None:  # a parameter, which may have been replaced
            scoring = replace(scoring, sinks=arguments["s_aux"].detach())
        new = (by_token(key), by_token(value)) if call.writes else None
        return self.batch.attend(call.layer, by_token(query), new, scoring).to(attention_dtype(value))


# From a padded batch to rows


def token_mask(attention_mask: Tensor | None, rows: int, width: int) -> Tensor:
    if attention_mask is None:
        return torch.ones(rows, width, dtype=torch.bool, device="cpu")
    return attention_mask.cpu() != 0


def padded_positions(mask: Tensor) -> Tensor:
    return (mask.cumsum(1) - 1).masked_fill(~mask, 0)


def unpad(input_ids: Tensor, mask: Tensor) -> list[list[int]]:
    ids, keep = input_ids.cpu().numpy(), mask.numpy()
    return [row[columns].tolist() for row, columns in zip(ids, keep, strict=True)]


# The attention and mask functions that a view runs


class MaskUsedError(AttributeError):
    """A model has treated a `MaskRule` as a tensor."""


@dataclass(frozen=True)
class MaskRule:
    """Travels through the model in place of a mask. A model that computes with it fails, and so is found out."""

    allows: Callable[..., Tensor]  # of batch, head, query and key indices
    local_size: int | None  # of a window or a chunk

    def __getattr__(self, name: str) -> NoReturn:
        raise MaskUsedError(name)

    @classmethod
    def __torch_function__(cls, *_: Any, **__: Any) -> NoReturn:
        raise MaskUsedError

    def _compute(self, *_: Any) -> NoReturn:
        raise MaskUsedError

    __getitem__ = __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __invert__ = __lt__ = __gt__ = _compute


class AttentionHandler(Protocol):
    """Does the attention of one forward of a view."""

    def attend(self, module: nn.Module, query: Tensor, key: Tensor, value: Tensor, arguments: dict[str, Any]) -> Tensor:
        """Take `[1, heads, T, dim]`, and return `[T, heads, dim]`."""


# Not an argument of the forward, because some models drop those on the way to their attention.
current_handler: ContextVar[AttentionHandler] = ContextVar("hf_paged_handler")
current_view: ContextVar[nn.Module | None] = ContextVar("hf_paged_view", default=None)


def paged_attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: MaskRule | None = None,
    dropout: float = 0.0,
    scaling: float | None = None,
    **arguments: Any,
) -> tuple[Tensor, None]:
    arguments.update(attention_mask=attention_mask, dropout=dropout, scaling=scaling)
    return current_handler.get().attend(module, query, key, value, arguments)[None], None


def with_media(hidden: Tensor, depth: int) -> Tensor:
    """Put the step's images into the embeddings, at depth 0, or add their deeper features to a layer's output."""
    for places, vectors in getattr(current_handler.get(), "embedded", ())[depth : depth + 1]:
        combine = hidden.index_add if depth else hidden.index_copy
        return combine(1, places.to(hidden.device), vectors[None].to(hidden))
    return hidden


def mask_rule(*, mask_function: Callable[..., Tensor], local_size: int | None = None, **_: Any) -> MaskRule:
    return MaskRule(mask_function, local_size)


def run_view(
    view: nn.Module, handler: AttentionHandler, input_ids: Tensor, position_ids: Tensor | None, /, **arguments: Any
) -> Any:
    """Run one forward. `logits_to_keep` should be indices: given a count, some models slice queries and masks."""
    # With no mask, Transformers would search the positions for sequence boundaries, at the cost of a host sync.
    # For mixers it would search a mask of two dimensions for padding, at the same cost.
    mask = torch.ones_like(input_ids[None] if HAS_MIXERS in vars(view) else input_ids)
    inputs = {"input_ids": input_ids, "position_ids": position_ids, "attention_mask": mask, "return_dict": True}
    return run_with(handler, lambda: view(**inputs | arguments), view)


def run_with(handler: AttentionHandler, forward: Callable[[], T], view: nn.Module | None = None) -> T:
    """Run in a context of its own, so that not even an interrupt leaves the handler set for the user's forwards."""

    def handled() -> T:
        current_handler.set(handler)
        current_view.set(view)
        return forward()

    return copy_context().run(handled)


def attention_dtype(value: Tensor) -> torch.dtype:
    """The dtype in which torch's own attention would return its result."""
    kind = value.device.type
    return torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else value.dtype


AttentionInterface.register(ATTENTION_NAME, paged_attention)
AttentionMaskInterface.register(ATTENTION_NAME, mask_rule)
