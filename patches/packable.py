"""Says whether the arguments of a forward leave its rows as the kernels take them: tokens, numbered from zero."""

from typing import Any

from torch import Tensor

from hf_paged.patches.model.packed import PackedModel
from hf_paged.patches.model.padding import padded_positions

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


def why_not_packable(packed: PackedModel, arguments: dict[str, Any], mask: Tensor, new: int, length: int) -> str | None:
    """Judge the `arguments` of a forward on the last `new` columns of `mask`, which may grow to `length` columns."""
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
    if positions is not None and positions.ndim == 3 and packed.num_axes:
        if len(positions) not in (1, packed.num_axes) or (positions != positions[:1]).any():
            return "position_ids differ between their axes, as they do after an image. Leave out the cache"
        positions = positions[0]
    if positions is None:
        if not packed.counts_from_zero:
            return "the model numbers its tokens in a way of its own. Pass position_ids, as generate does"
        if packed.takes_positions and not mask.all():
            return "a padded batch comes without position_ids. Pass attention_mask.cumsum(1) - 1 as those"
    elif positions.shape not in ((len(mask), new), (1, new)):
        return "position_ids are not one number for each token. Leave them to generate"
    elif ((positions.cpu() != padded_positions(mask)[:, -new:]) & mask[:, -new:]).any():
        return "position_ids are not the count of each row's tokens. Leave them to generate"
    if packed.counts_padding and not mask.all():
        return "padding reaches this model's recurrent state, and so changes its answers. Use hf_paged.TextGenerator"
    if (packed.widest_window or packed.has_mixers) and (mask[:, :-1] & ~mask[:, 1:]).any():
        counter = "a recurrent state" if packed.has_mixers else "a sliding window"
        return f"the attention mask has holes, which count towards {counter}. Pad on the left only"
    return None


def _describe_argument(name: str) -> str:
    """Transformers has by now turned a user's images or audio into arguments with names of its own."""
    if name.startswith(("mm_", "pixel_", "image_", "video_", "audio_", "input_features")):
        return "the prompt has video, audio, or images that are not pixel_values. Give other rows their own call"
    return f"the model is given {name}. Leave that out if you do not need it"


def _is_absent(name: str, value: Any) -> bool:
    """A vision-language model gets these two for plain text as well."""
    if name == "mm_encoder_outputs" and isinstance(value, dict):
        return all(output is None for output in value.values())
    if name == "mm_token_type_ids" and isinstance(value, Tensor):
        return not value.any()
    return value is None or value is False
