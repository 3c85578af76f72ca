"""Padded batches: whether one can be packed exactly, and the checks that its rows must pass first."""

from typing import Any

import torch
from torch import Tensor

from hf_paged.errors import CapacityError
from hf_paged.patches.packed import PackedModel
from hf_paged.patches.runtime import Snapshot

PACKABLE = {
    "input_ids",
    "attention_mask",
    "position_ids",
    "use_cache",
    "logits_to_keep",
    "return_dict",
    "cache_position",
    "tokenizer",  # which Transformers' loop hands on to a model that ignores it
}


def token_mask(attention_mask: Tensor | None, rows: int, width: int) -> Tensor:
    if attention_mask is None:
        return torch.ones(rows, width, dtype=torch.bool, device="cpu")
    return attention_mask.cpu() != 0


def padded_positions(mask: Tensor) -> Tensor:
    return (mask.cumsum(1) - 1).masked_fill(~mask, 0)


def unpad(input_ids: Tensor, mask: Tensor) -> list[list[int]]:
    ids, keep = input_ids.cpu().numpy(), mask.numpy()
    return [row[columns].tolist() for row, columns in zip(ids, keep, strict=True)]


def why_not_packable(packed: PackedModel, arguments: dict[str, Any], mask: Tensor, new: int, length: int) -> str | None:
    """For the `arguments` of a forward on the last `new` columns of `mask`, which may grow to `length` columns."""
    for name, value in arguments.items():
        if name not in PACKABLE and not _is_absent(name, value):
            return _describe_argument(name)
    for limit, reason in packed.limits.items():
        if length > limit:
            return f"the batch may grow past {limit} tokens, where {reason}. Lower max_new_tokens to stay under that"
    given, positions = arguments.get("attention_mask"), arguments.get("position_ids")
    if given is not None and not ((given == 0) | (given == 1)).all():
        return "attention_mask holds values other than 0 and 1. Pass the mask that the tokenizer gives"
    if not isinstance(arguments.get("logits_to_keep", 0), int):
        return "logits_to_keep is a tensor. Pass a number"
    if positions is None:
        if not mask.all():
            return "a padded batch comes without position_ids. Pass attention_mask.cumsum(1) - 1 as those"
    elif positions.shape not in ((len(mask), new), (1, new)):
        return "position_ids are not one number for each token. Leave them to generate"
    elif ((positions.cpu() != padded_positions(mask)[:, -new:]) & mask[:, -new:]).any():
        return "position_ids are not the count of each row's tokens. Leave them to generate"
    if any(layer.window for layer in packed.layers) and (mask[:, :-1] & ~mask[:, 1:]).any():
        return "the attention mask has holes, which count towards a sliding window. Pad on the left only"
    return None


def _describe_argument(name: str) -> str:
    """Transformers has by now turned a user's images or audio into arguments with names of its own."""
    if name.startswith(("mm_", "pixel_", "image_", "video_", "audio_", "input_features")):
        return "the prompt has images, video or audio. Put the rows that are text alone in a call of their own"
    if name in ("output_attentions", "output_hidden_states"):
        return f"{name} is set. Turn it off if you do not need it"
    return f"the model is given {name}. Leave that out if you do not need it"


def _is_absent(name: str, value: Any) -> bool:
    """A vision-language model gets these two for plain text as well."""
    if name == "mm_encoder_outputs" and isinstance(value, dict):
        return all(output is None for output in value.values())
    if name == "mm_token_type_ids" and isinstance(value, Tensor):
        return not value.any()
    return value is None or value is False


def check_rows(snapshot: Snapshot, tokens: list[list[int]], lengths: list[int]) -> None:
    """Refuse, before any work, new `tokens` that would bring rows to these `lengths`."""
    size, limit = snapshot.packed.vocab_size, snapshot.packed.max_positions
    for row, new in enumerate(tokens):
        if new and not 0 <= min(new) <= max(new) < size:
            token = min(new) if min(new) < 0 else max(new)
            raise ValueError(
                f"row {row} holds the token id {token}, but the model's vocabulary is 0 to {size - 1}: use "
                "the model's own tokenizer, or call resize_token_embeddings"
            )
    longest = max(lengths)
    row = lengths.index(longest)
    if limit is not None and longest > limit:
        raise ValueError(f"row {row} has {longest} tokens, but this model has learned {limit} positions: shorten it")
    if budget := snapshot.engine.spec.kv_budget:  # only a first prompt is held whole
        lengths = [n if n == len(new) else min(n, budget) for n, new in zip(lengths, tokens, strict=True)]
    refusal = None
    try:
        snapshot.engine.capacity.check_prompt(lengths.index(max(lengths)), max(lengths))
    except CapacityError as error:
        refusal = str(error)
    if refusal := snapshot.engine.world.any(refusal):  # each rank has its own budget
        raise CapacityError(refusal)
