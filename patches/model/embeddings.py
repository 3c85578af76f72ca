"""Lets a view take embeddings in place of some of its tokens, and checks that the model would do the same with them."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from hf_paged.engine.forward_batch import autocast_as
from hf_paged.errors import NotPageable, is_out_of_memory
from hf_paged.patches import compat
from hf_paged.patches.model.attention import run_view, run_with, with_media
from hf_paged.patches.model.attention_trace import AttentionTrace
from hf_paged.patches.model.dropout import without_dropout
from hf_paged.patches.model.packed import PackedModel
from hf_paged.patches.model.view import leaving_no_trace


@dataclass(frozen=True, eq=False)
class MediaForward:
    """Stands in for the forward of the module whose output takes one depth of a step's embeddings."""

    forward: Callable[..., Tensor]
    depth: int
    combine: Callable[[Tensor, int], Tensor] = with_media

    def __call__(self, *args: Any, **kwargs: Any) -> Tensor:
        return self.combine(self.forward(*args, **kwargs), self.depth)


def media_modules(model: PreTrainedModel) -> list[nn.Module]:
    """By depth."""
    layers = getattr(model.get_decoder(), "layers", [])
    return [model.get_input_embeddings(), *layers[: compat.deepstack_depth(model)]]


def check_embeddings(model: nn.Module, packed: PackedModel, input_ids: Tensor) -> None:
    """Compare the model's own forward on random embeddings with ours, in which they replace those of these tokens."""
    view, places = packed.new_view(), torch.arange(input_ids.shape[1], device=input_ids.device)
    plain, given = AttentionTrace(False, False), AttentionTrace(False, False)
    autocast = packed.current_autocast()
    with leaving_no_trace(model), autocast_as(autocast, dict(autocast)), without_dropout(model):
        own = run_with(plain, lambda: view.get_input_embeddings()(input_ids))
        noise = torch.randn(len(media_modules(view)), *own.shape[1:], generator=torch.Generator(), device="cpu")
        vectors = noise.to(own) * own.std()
        given.embedded = tuple((places, each) for each in vectors)
        try:
            ours = run_view(view, given, input_ids, places[None], use_cache=False).logits
            if len(vectors) > 1:
                decoder, everywhere = view.get_decoder(), torch.ones_like(input_ids, dtype=torch.bool)
                deeper = {"visual_pos_masks": everywhere, "deepstack_visual_embeds": list(vectors[1:])}
                decoder.forward = functools.partial(_with_arguments, decoder.forward, deeper)
            arguments = {"input_ids": None, "inputs_embeds": vectors[:1], "use_cache": False}
            theirs = run_view(view, plain, input_ids, places[None], **arguments).logits
        except Exception as error:
            if is_out_of_memory(error):
                raise
            raise NotPageable(f"its forward on embeddings fails with {type(error).__name__}") from None
    if not torch.allclose(ours, theirs, atol=1e-4, rtol=max(1e-4, 4 * torch.finfo(own.dtype).eps)):
        raise NotPageable("it treats embeddings in another way than those of its tokens")


def _with_arguments(forward: Callable[..., Any], more: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
    return forward(*args, **kwargs | more)
