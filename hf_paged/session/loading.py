"""Loads what a session was given by name."""

import os
from typing import Any

import torch
import transformers
from transformers import PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase
from transformers.models.auto import modeling_auto

from hf_paged.patches.runtime import unwrap

HUB_SETTINGS = ("revision", "token", "cache_dir", "trust_remote_code", "local_files_only", "subfolder")
MISTRAL = "MistralCommonBackend"  # which `AutoTokenizer` prefers if mistral-common is installed


def load_model(name: str, model_kwargs: dict[str, Any], rank: int | None) -> Any:
    gpus = torch.cuda.device_count()
    sharded = {"distributed_config", "tp_plan", "tp_size"} & set(model_kwargs)
    placement = {"device_map": f"cuda:{(rank or 0) % gpus}"} if gpus and not sharded else {}
    config, _ = PreTrainedConfig.get_config_dict(name, **_hub_settings(model_kwargs))  # empty for an adapter
    kind = transformers.AutoModelForSeq2SeqLM if config.get("is_encoder_decoder") else transformers.AutoModelForCausalLM
    if "vision_config" in config and config["model_type"] in modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES:
        kind = transformers.AutoModelForImageTextToText
    return kind.from_pretrained(name, **placement | model_kwargs)


def load_beside(kind: str, given: Any, model: PreTrainedModel, model_kwargs: dict[str, Any]) -> Any:
    """Return the "tokenizer" or the "processor" that was given, or load it: by default, from the model's place."""
    if given is not None and not isinstance(given, str | os.PathLike):
        return given
    name = given or (model if isinstance(model, str) else unwrap(model).name_or_path)
    if not name:
        raise ValueError(f"this model was not loaded by name, so pass its {kind} too")
    loader = transformers.AutoTokenizer if kind == "tokenizer" else transformers.AutoProcessor
    settings = {} if given else _hub_settings(model_kwargs)
    loaded = loader.from_pretrained(name, **settings)
    if type(loaded).__name__ == MISTRAL:
        return loader.from_pretrained(name, **settings, mistral_format=False)
    return loaded


def with_template(tokenizer: PreTrainedTokenizerBase) -> Any:
    """Return a tokenizer that chats and grammars can use, or raise."""
    if type(tokenizer).__name__ == MISTRAL:
        raise ValueError(
            f"a {MISTRAL} has no chat template, and no vocabulary that grammars can read. Load the tokenizer with "
            "mistral_format=False, or leave it out"
        )
    return tokenizer


def sees_images(model: PreTrainedModel) -> bool:
    return "image" in unwrap(model).input_modalities


def has_text_form(model: PreTrainedModel) -> bool:
    """Whether it also loads as a plain language model, whose tokenizer has a chat template for text."""
    return not sees_images(model) or unwrap(model).config.model_type in modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES


def _hub_settings(model_kwargs: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in model_kwargs.items() if key in HUB_SETTINGS}
