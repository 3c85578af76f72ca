"""What a `TextGenerator` is to a pickler: the whole model for a worker, and a digest for a `datasets` fingerprint."""

import copy
import sys
from collections import OrderedDict
from itertools import chain
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn

from hf_paged.patches.compat import CONFIG_HASH, detach_capturing
from hf_paged.patches.install import PagedGenerate
from hf_paged.patches.model.view import make_view, walk
from hf_paged.patches.runtime import installed, unwrap

LARGE = 1000  # entries: a vocabulary, or its merges


def portable(target: Any) -> Any:
    """A stand-in that pickles to the same bytes in every process. A generation config holds a hash that does not."""
    stand_in = make_view(target, attention=None, keeps_compile=True)
    for module in walk(stand_in):
        if module._modules:  # the others are shared with the model
            _forget_own_methods(module)
            detach_capturing(module)
        if "generation_config" in vars(module) and module.generation_config is not None:
            module.generation_config = copy.copy(module.generation_config)
            vars(module.generation_config).pop(CONFIG_HASH, None)
    if patch := installed(unwrap(target)):
        model = unwrap(stand_in)
        model.generate = model._hf_paged = PagedGenerate(model, patch.options, patch.previous)
    return stand_in


def _forget_own_methods(module: nn.Module) -> None:
    """PEFT's `generate` swaps a method for a while, and then leaves the usual one behind as an attribute."""
    for name in [name for name, value in vars(module).items() if isinstance(value, MethodType)]:
        method = vars(module).pop(name)
        if getattr(module, name, None) != method:
            vars(module)[name] = method


class PickledState(dict[str, Any]):
    """Pickles as a plain dict. `datasets` hashes that by copying every weight, and in Python, so it gets a shortcut.

    The shortcut is only for the pickler that `datasets` keeps for hashing, whose output is never loaded. If a release
    of `datasets` has moved that one, fingerprints are slower but still right.
    """

    def __init__(self, state: dict[str, Any]) -> None:
        super().__init__(state)
        if register := getattr(sys.modules.get("datasets.utils._dill"), "pklregister", None):
            register(PickledState)(_save_for_hashing)

    def __reduce__(self) -> Any:
        return dict, (), None, None, iter(self.items())


def _save_for_hashing(pickler: Any, state: PickledState) -> None:
    pickler.persistent_id = _summary
    pickler.save(dict(state))


def _summary(value: Any) -> Any:
    """What stands for a bulky value, from all of its bytes. None leaves a value to the pickler."""
    if type(value) in (Tensor, nn.Parameter):
        if value.layout != torch.strided or value.is_meta:
            return None
        if value.is_quantized:
            return str(value.dtype), value.dequantize()
        data = value.detach().resolve_conj().resolve_neg().cpu().contiguous().view(-1).view(torch.uint8)
        return f"{value.dtype} {tuple(value.shape)} {_digest(data.numpy())}"
    if isinstance(value, Tensor) and hasattr(value, "__tensor_flatten__"):  # quantized, in ordinary tensors
        names, settings = value.__tensor_flatten__()
        return type(value).__name__, repr(settings), [(name, getattr(value, name)) for name in names]
    if type(value) is OrderedDict and not value:
        return "empty"  # a module has a dozen tables of hooks
    if type(value) in (dict, list) and len(value) >= LARGE:
        entries = list(value.items()) if type(value) is dict else value
        if {*map(type, entries)} == {tuple} and {*map(type, chain.from_iterable(entries))} <= {str, int}:
            lines = sorted(map(repr, entries)) if type(value) is dict else map(repr, entries)
            return f"{type(value).__name__} {_digest(''.join(lines).encode())}"
    return None


def _digest(data: Any) -> str:
    import xxhash  # which `datasets` brings

    return str(xxhash.xxh3_128_hexdigest(data))
