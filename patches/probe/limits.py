"""The lengths at which a model changes its behaviour, which no short probe can see."""

from collections.abc import Iterator
from typing import Any

from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel

from hf_paged.errors import NotPageable
from hf_paged.patches.model.attention_trace import AttentionTrace

STATIC_ROPE = {"default", "linear", "yarn", "llama3", "proportional"}


def learned_positions(model: PreTrainedModel) -> int | None:
    """The number of positions, if the model looks them up in a table."""
    limit = getattr(model.config.get_text_config(decoder=True), "max_position_embeddings", None)
    for name, module in model.get_decoder().named_modules():
        is_table = isinstance(module, nn.Embedding) and ("pos" in name.rpartition(".")[2] or name.endswith("wpe"))
        if is_table and limit is not None and module.num_embeddings >= limit:
            return int(limit)
    return None


def rope_limits(model: PreTrainedModel) -> Iterator[int]:
    """The lengths past which a rotary embedding rescales itself."""
    config = model.config.get_text_config(decoder=True)
    for rope in _rope_settings(config):
        if rope.get("rope_type", "default") not in STATIC_ROPE or "long_mscale" in rope:
            original = rope.get("original_max_position_embeddings") or config.max_position_embeddings
            yield min(original, config.max_position_embeddings)


def exact_lengths(
    model: PreTrainedModel, trace: AttentionTrace, cache_layers: list[Any], reads_cache_length: bool
) -> dict[int, str]:
    """Padded lengths past which a row's result depends on the rest of its batch, or on its padding."""
    config = model.config.get_text_config(decoder=True)
    limits = dict.fromkeys(rope_limits(model), "its RoPE follows the batch's largest position")
    ropes = list(_rope_settings(config))
    if reads_cache_length:
        starts = [getattr(config, "floor_scale", None), *(r.get("original_max_position_embeddings") for r in ropes)]
        if not any(starts):
            raise NotPageable("its forward reads the length of the cache")
        limits[min(filter(None, starts)) - 1] = "it scales attention by the length of the cache"
    # Stock's cache can drop tokens that the mask would let through.
    attending = [layer for layer in cache_layers if hasattr(layer, "keys")]
    for layer, (_, window) in zip(attending, trace.layers, strict=False):
        kept = getattr(layer, "sliding_window", None)
        if kept is not None and (window is None or kept < window):
            limits.setdefault(kept, "its cache and its mask disagree about the sliding window")
    return limits


def _rope_settings(config: PreTrainedConfig) -> Iterator[dict[str, Any]]:
    settings = getattr(config, "rope_parameters", None) or getattr(config, "rope_scaling", None) or {}
    nested = [value for value in settings.values() if isinstance(value, dict)]  # one for each kind of layer
    for rope in nested or [settings]:
        yield {"rope_type": rope.get("type", "default"), **rope}
