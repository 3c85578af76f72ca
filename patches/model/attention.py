"""The attention and mask functions that a view runs. They hand over to whoever has started its forward."""

from collections.abc import Callable
from contextvars import ContextVar, copy_context
from dataclasses import dataclass
from typing import Any, NoReturn, Protocol, TypeVar

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface, DynamicCache

from hf_paged.kernels.plain import embed

T = TypeVar("T")

ATTENTION_NAME = "hf_paged"
ATTEND = "_hf_paged_attend"  # an attribute of an attention's module, which comes between it and the handler
HAS_MIXERS = "_hf_paged_has_mixers"  # an attribute of a view


class MaskUsedError(AttributeError):
    """A model has treated a `MaskRule` as a tensor."""


class StandIn:
    """Travels through a view in place of something that stock has, and that the kernels do without."""


class EmptyCache(DynamicCache, StandIn):
    """Holds nothing, but claims a length."""

    def __init__(self, length: int) -> None:
        super().__init__()
        self.length = length
        self.updates: list[tuple[Tensor, Tensor, int]] = []

    def update(self, keys: Tensor, values: Tensor, layer_idx: int, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        self.updates.append((keys, values, layer_idx))
        return keys, values

    def get_seq_length(self, layer_idx: int = 0) -> int:
        return self.length


@dataclass(frozen=True)
class MaskRule(StandIn):
    """Stands for a mask. A model that computes with it fails, and so is found out."""

    allows: Callable[..., Tensor]  # of batch, head, query and key indices
    local_size: int | None  # of a window or a chunk

    def __getattr__(self, name: str) -> NoReturn:
        raise MaskUsedError(name)

    @classmethod
    def __torch_function__(cls, *_: object, **__: object) -> NoReturn:
        raise MaskUsedError

    def _compute(self, *_: object) -> NoReturn:
        raise MaskUsedError

    __getitem__ = __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __invert__ = __lt__ = __gt__ = _compute


class AttentionHandler(Protocol):
    """Does the attention of one forward of a view."""

    def attend(self, module: nn.Module, query: Tensor, key: Tensor, value: Tensor, arguments: dict[str, Any]) -> Tensor:
        """Take `[1, heads, T, dim]`, or `[T, heads, 1, dim]` where hooks look on, and return `[T, heads, dim]`."""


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
    attend = vars(module).get(ATTEND) or current_handler.get().attend
    return attend(module, query, key, value, arguments).unsqueeze(0 if len(query) == 1 else 1), None


def with_media(hidden: Tensor, depth: int) -> Tensor:
    return embed(hidden, getattr(current_handler.get(), "embedded", ()), depth)


def mask_rule(*, mask_function: Callable[..., Tensor], local_size: int | None = None, **_: object) -> MaskRule:
    return MaskRule(mask_function, local_size)


def run_view(
    view: nn.Module, handler: AttentionHandler, input_ids: Tensor, position_ids: Tensor | None, /, **arguments: Any
) -> Any:
    """Run one forward. `logits_to_keep` should be indices: given a count, some models slice queries and masks."""
    inputs = view_inputs(view, input_ids, position_ids)
    return run_with(handler, lambda: view(**inputs | arguments), view)


def view_inputs(view: nn.Module, input_ids: Tensor, position_ids: Tensor | None) -> dict[str, Any]:
    # With no mask, Transformers would search the positions for sequence boundaries, at the cost of a host sync.
    # For mixers it would search a mask of two dimensions for padding, at the same cost.
    mask = torch.ones_like(input_ids[None] if HAS_MIXERS in vars(view) else input_ids)
    return {"input_ids": input_ids, "position_ids": position_ids, "attention_mask": mask, "return_dict": True}


def run_with(handler: AttentionHandler | None, forward: Callable[[], T], view: nn.Module | None = None) -> T:
    """Run in a context of its own, so that not even an interrupt leaves the handler set for the user's forwards."""

    def handled() -> T:
        if handler is not None:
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
