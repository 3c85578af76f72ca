"""Runs a view with an attention that keeps tokens apart, to see whether anything else in the model mixes them."""

from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from hf_paged.patches.model.assembly import input_device, ordinary_tokens
from hf_paged.patches.model.operators import Lengths, Operators
from hf_paged.patches.model.packed import ATTENTION_NAME, PackedModel, run_view
from hf_paged.patches.model.survey import NotPageable
from hf_paged.patches.model.view import make_view

AUDITED_LENGTH = 13  # which is hardly ever the size of another dimension
PER_TOKEN = "To use the kernels, make it compute each token from that token alone"


def run_each_token_alone(
    model: PreTrainedModel, packed: PackedModel, length: int, poisoned: int | None = None
) -> tuple[Operators, Tensor]:
    view, ids = make_view(model, ATTENTION_NAME), ordinary_tokens(model, length)[None].to(input_device(model))
    positions = torch.arange(length, device=ids.device)[None]
    everything = list(range(length)) if packed.is_spread else positions[0].clone()
    arguments = {"use_cache": False} | ({"logits_to_keep": everything} if packed.selects_logits else {})
    with Operators((ids, positions), poisoned) as operators, Lengths(operators):
        logits = run_view(view, _EachTokenAlone(), ids, positions, **arguments).logits[0]
    return operators, logits


def check_tokens_stay_apart(model: PreTrainedModel, packed: PackedModel) -> None:
    """One token becomes NaN. That shows any mixing, even through weights that are still too small to matter."""
    with suppress(AssertionError, ValueError, FloatingPointError, RuntimeError):  # the model's own guard against NaN
        _, logits = run_each_token_alone(model, packed, AUDITED_LENGTH, poisoned=AUDITED_LENGTH // 2)
        if int(logits.isnan().any(-1).sum()) > 1:
            raise NotPageable("it mixes tokens outside its attention, or gives NaN", PER_TOKEN, rests_on_weights=True)


def has_additions(model: PreTrainedModel) -> bool:
    """Whether another library has put modules into it, such as adapters or fake quantizers."""
    return not all(type(module).__module__.startswith(("torch.nn.", "transformers.")) for module in model.modules())


class _EachTokenAlone:
    """An attention that lets no token see another, and passes a token's NaN on."""

    def attend(self, module: nn.Module, query: Tensor, key: Tensor, value: Tensor, arguments: dict[str, Any]) -> Tensor:
        own = (value + 0 * key[..., :1]).repeat_interleave(query.shape[1] // value.shape[1], dim=1) + 0 * query[..., :1]
        return own[0].transpose(0, 1).contiguous()
