"""Gives each prompt of a call with images or `inputs_embeds` its tokens and its `Media`."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedModel

from hf_paged.engine.media import Embeddings, Media
from hf_paged.errors import NotPageable, Refusal
from hf_paged.patches.model.embeddings import check_embeddings
from hf_paged.patches.model.images import ImageEncoder, Unfit
from hf_paged.patches.model.padding import padded_positions
from hf_paged.patches.model.tokens import input_device, ordinary_tokens
from hf_paged.patches.runtime import ModelState, PreparedModel

TOKEN_TYPES = ("mm_token_type_ids", "token_type_ids")  # which mark the tokens of images


class Prompts(NamedTuple):
    tokens: list[list[int]]  # with an ordinary one in the place of each embedding
    media: dict[int, Media]


class Embedder:
    """Keeps the features of images from one call to the next, for as long as the model stays the same."""

    def __init__(self) -> None:
        self._state: ModelState | None = None
        self._encoder: ImageEncoder | None = None

    def embed(
        self, model: PreTrainedModel, prepared: PreparedModel, mask: Tensor, arguments: dict[str, Any], images: Any
    ) -> Prompts | Refusal:
        """`arguments` has the tensors with a column for each of `mask`, and no row of them is repeated for samples."""
        packed, kind = prepared.packed, "images" if images else "inputs_embeds"
        try:
            if kind not in packed.media_refusals:
                check_embeddings(model, packed, ordinary_tokens(model, 3)[None].to(input_device(model)))
                packed.media_refusals[kind] = None
            if reason := packed.media_refusals[kind]:
                return Refusal(reason)
            filler = int(ordinary_tokens(model, 1))
            if not images:
                return _from_embeddings(model, arguments["inputs_embeds"], mask, filler)
            if self._encoder is None or self._state != prepared.read_state():
                self._state, self._encoder = prepared.read_state(), ImageEncoder(model, packed)
            return _from_images(self._encoder, arguments, mask, images, filler)
        except NotPageable as refusal:
            reason = f"the model is given {kind}, and {refusal}"
            if not isinstance(refusal, Unfit):
                packed.media_refusals[kind] = reason
            return Refusal(reason)


def _from_embeddings(model: PreTrainedModel, embeddings: Tensor, mask: Tensor, filler: int) -> Prompts:
    like = model.get_input_embeddings()(torch.full((1, 1), filler, device=embeddings.device))
    if (embeddings.shape[2:], embeddings.dtype) != (like.shape[2:], like.dtype):
        raise Unfit("they differ in width or dtype from its own", "Make them with get_input_embeddings()")
    rows = [row.detach()[keep.to(row.device)][None] for row, keep in zip(embeddings, mask, strict=True)]
    media = {index: Media(np.arange(row.shape[1]), Embeddings(row)) for index, row in enumerate(rows)}
    return Prompts([[filler] * row.shape[1] for row in rows], media)


def _from_images(encoder: ImageEncoder, arguments: dict[str, Any], mask: Tensor, images: Any, filler: int) -> Prompts:
    given = {name: arguments[name].cpu() for name in ("input_ids", *TOKEN_TYPES) if arguments.get(name) is not None}
    positions = padded_positions(mask) if arguments.get("position_ids") is None else arguments["position_ids"].cpu()
    given |= {"attention_mask": mask.long(), "position_ids": positions.expand(*positions.shape[:-2], *mask.shape)}
    rows = [{name: x[..., row : row + 1, keep] for name, x in given.items()} for row, keep in enumerate(mask)]
    prompts = Prompts([], {})
    for index, (row, found) in enumerate(zip(rows, encoder.encode(images, rows), strict=True)):
        tokens, axes = row["input_ids"][0], row["position_ids"][:, 0].numpy() if positions.ndim == 3 else None
        if found is not None:
            prompts.media[index] = Media(found[0].nonzero()[:, 0].numpy(), found[1], axes)
        elif axes is not None and (axes != np.arange(len(tokens))).any():
            raise Unfit("a row of text has positions other than its count", "Leave position_ids to generate")
        prompts.tokens.append((tokens if found is None else tokens.masked_fill(found[0], filler)).tolist())
    return prompts
