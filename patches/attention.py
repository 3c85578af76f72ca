"""The attention and mask functions that a view runs. Both hand over to the forward that is in progress."""

from collections.abc import Callable
from contextvars import ContextVar, copy_context
from dataclasses import dataclass
from typing import Any, Protocol, TypeVar

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface

T = TypeVar("T")

NAME = "hf_paged"


@dataclass(frozen=True)
class MaskRule:
    """Travels through the model in place of a mask. A model that computes with it fails, and so is found out."""

    allows: Callable[..., Tensor]  # of batch, head, query and key indices
    local_size: int | None  # of a window or a chunk


class Pass(Protocol):
    def attend(self, module: nn.Module, query: Tensor, key: Tensor, value: Tensor, arguments: dict[str, Any]) -> Tensor:
        """Take `[1, heads, T, dim]`, and return `[T, heads, dim]`."""


# Not an argument of the forward, because some models drop those on the way to their attention.
current_pass: ContextVar[Pass] = ContextVar("hf_paged_pass")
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
    return current_pass.get().attend(module, query, key, value, arguments)[None], None


def mask_rule(*, mask_function: Callable[..., Tensor], local_size: int | None = None, **_: Any) -> MaskRule:
    return MaskRule(mask_function, local_size)


def run_view(view: nn.Module, handler: Pass, input_ids: Tensor, position_ids: Tensor, **arguments: Any) -> Any:
    """`logits_to_keep` should be indices: given a count, some models slice their queries and their masks."""
    # With no mask, Transformers would search the positions for sequence boundaries, at the cost of a host sync.
    inputs = {"input_ids": input_ids, "position_ids": position_ids, "attention_mask": torch.ones_like(input_ids)}
    return run_with(handler, lambda: view(**inputs, return_dict=True, **arguments), view)


def run_with(handler: Pass, forward: Callable[[], T], view: nn.Module | None = None) -> T:
    """In a context of its own, so that not even an interrupt can leave the handler set for the user's forwards."""

    def handled() -> T:
        current_pass.set(handler)
        current_view.set(view)
        return forward()

    return copy_context().run(handled)


def attention_dtype(value: Tensor) -> torch.dtype:
    """The dtype in which torch's own attention would return its result."""
    kind = value.device.type
    return torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else value.dtype


AttentionInterface.register(NAME, paged_attention)
AttentionMaskInterface.register(NAME, mask_rule)
