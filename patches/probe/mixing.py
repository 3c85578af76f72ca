"""Runs a view whose attention and mixers keep tokens apart, to see whether anything else in the model mixes them."""

import functools
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only
from transformers import PreTrainedModel

from hf_paged.errors import NotPageable
from hf_paged.patches.model.attention import run_view
from hf_paged.patches.model.foreign import is_foreign_class
from hf_paged.patches.model.mixers import MixerForward, mixer_of, picked
from hf_paged.patches.model.packed import PackedModel
from hf_paged.patches.model.tokens import input_device, ordinary_tokens
from hf_paged.patches.model.view import walk
from hf_paged.patches.probe.operators import Lengths, Operators

AUDITED_LENGTH = 13  # which is hardly ever the size of another dimension
PER_TOKEN = "To use the kernels, make it compute each token from that token alone"


def run_each_token_alone(
    model: PreTrainedModel, packed: PackedModel, length: int, poisoned: int | None = None
) -> tuple[Operators, Tensor]:
    view, ids = packed.new_view(), ordinary_tokens(model, length)[None].to(input_device(model))
    positions = torch.arange(length, device=ids.device)[None]
    everything = list(range(length)) if packed.is_spread else positions[0].clone()
    arguments = {"use_cache": False} | ({"logits_to_keep": everything} if packed.selects_logits else {})
    exempt = foreign_mixers(view)
    for module in walk(view) if poisoned is not None else ():
        if forward := mixer_of(module):
            module.forward = functools.partial(_mix_each_token_alone, forward, length)
    with Operators((ids, positions), poisoned, exempt) as operators, Lengths(operators):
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


def foreign_mixers(view: nn.Module) -> set[type]:
    """The classes of mixers that a user or a hub has written. To mix tokens is their job, and has had its own trial."""
    return {type(module) for module in walk(view) if mixer_of(module) and is_foreign_class(type(module))}


def _mix_each_token_alone(forward: MixerForward, length: int, *args: Any, **kwargs: Any) -> Any:
    output, _ = forward.run(picked((args, kwargs), length, lambda x: x.transpose(0, 1)), None)
    return tree_map_only(Tensor, lambda x: x.transpose(0, 1), output)


class _EachTokenAlone:
    """An attention that lets no token see another, and passes a token's NaN on."""

    def attend(self, module: nn.Module, query: Tensor, key: Tensor, value: Tensor, arguments: dict[str, Any]) -> Tensor:
        own = (value + 0 * key[..., :1]).repeat_interleave(query.shape[1] // value.shape[1], dim=1) + 0 * query[..., :1]
        return own[0].transpose(0, 1).contiguous()
