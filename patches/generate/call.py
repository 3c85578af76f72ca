"""A `generate` call as Transformers has prepared it, and how it looks its settings up."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from transformers import Cache, GenerationConfig, LogitsProcessorList, PreTrainedModel, StoppingCriteriaList

from hf_paged.patches import compat
from hf_paged.patches.model.foreign import is_foreign, is_foreign_class
from hf_paged.patches.model.padding import token_mask


@dataclass(frozen=True)
class GenerateCall:
    """A call as Transformers hands it to a decoding loop. Rows are already repeated for beams and samples."""

    input_ids: Tensor
    processors: LogitsProcessorList
    criteria: StoppingCriteriaList
    config: GenerationConfig
    loop: str
    loop_arguments: dict[str, Any]
    model_arguments: dict[str, Any]  # without the cache
    cache: Cache | None
    owns_cache: bool  # False if the user gave it
    images: dict[str, Any]  # the arguments for a vision tower, if they were kept from Transformers. They are as given

    @cached_property
    def host_ids(self) -> Tensor:
        return self.input_ids.cpu()

    @cached_property
    def mask(self) -> Tensor:
        return token_mask(self.model_arguments.get("attention_mask"), *self.prompt_shape)

    @cached_property
    def eos(self) -> list[int]:
        """Read once, as a value that is still on a GPU costs a sync."""
        return [] if (tokens := compat.eos_tokens(self.config)) is None else tokens.tolist()

    @property
    def embeddings(self) -> Tensor | None:
        return self.model_arguments.get("inputs_embeds")

    @property
    def prompt_shape(self) -> tuple[int, ...]:
        """With `inputs_embeds`, `input_ids` may have no columns."""
        return self.input_ids.shape if self.embeddings is None else self.embeddings.shape[:2]

    @property
    def has_foreign_streamer(self) -> bool:
        streamer = self.loop_arguments.get("streamer")
        return streamer is not None and (is_foreign_class(type(streamer)) or is_foreign(streamer.put))

    @property
    def assistant_model(self) -> Any:
        """Prompt lookup goes before it, as in stock."""
        return None if self.config.prompt_lookup_num_tokens else self.loop_arguments.get("assistant_model")

    @property
    def repeats(self) -> int:
        return int(max(self.config.num_beams, self.config.num_return_sequences))


def generation_setting(model: PreTrainedModel, arguments: dict[str, Any], name: str, default: Any = None) -> Any:
    """Look a setting up as `generate` does: in its arguments, in their config, and in the model's."""
    configs = arguments.get("generation_config"), model.generation_config
    values = [arguments.get(name), *(getattr(config, name, None) for config in configs)]
    return next((value for value in values if value is not None), default)


def eos_tokens(model: PreTrainedModel, arguments: dict[str, Any]) -> list[int]:
    """To `generate`, an argument of None means that there are none."""
    tokens = arguments.get("eos_token_id", generation_setting(model, arguments, "eos_token_id"))
    return [] if tokens is None else torch.as_tensor(tokens, device="cpu").flatten().tolist()
