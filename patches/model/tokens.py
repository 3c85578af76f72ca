"""What a model takes as its input."""

import torch
from torch import Tensor
from transformers import PreTrainedModel


def ordinary_tokens(model: PreTrainedModel, count: int) -> Tensor:
    """Ordinary token ids, the same on every run."""
    configs = (model.config, model.config.get_text_config(decoder=True))
    special = {v for c in configs for name, v in vars(c).items() if "token_i" in name and isinstance(v, int)}
    ordinary = [token for token in range(min(vocabulary_size(model), 2000)) if token not in special]
    picks = torch.randint(len(ordinary), (count,), generator=torch.Generator().manual_seed(0), device="cpu")
    return torch.tensor(ordinary, device="cpu")[picks]


def _embeddings(model: PreTrainedModel) -> Tensor:
    """The table of token embeddings, also within a user's wrapper."""
    return next(module.weight for module in model.get_input_embeddings().modules() if hasattr(module, "weight"))


def vocabulary_size(model: PreTrainedModel) -> int:
    return _embeddings(model).shape[0]


def input_device(model: PreTrainedModel) -> torch.device:
    device = _embeddings(model).device
    return torch.device("cpu") if device.type == "meta" else device
