"""Reads the tensors that a model's forward depends on: their versions and addresses, or all of their bytes."""

import pickle
from collections.abc import Iterable, Iterator
from itertools import chain
from types import SimpleNamespace

import torch
import xxhash
from torch import Tensor

from hf_paged.errors import is_out_of_memory
from hf_paged.kernels.checksum import checksums
from hf_paged.kernels.fused import PLAIN_TENSORS
from hf_paged.patches import compat
from hf_paged.patches.model.inventory import Inventory


class Weights:
    """Parameters, buffers, and the tensors and arrays among attributes, closures and globals.

    It holds the tensors of this moment, so it must not be kept.
    """

    def __init__(self, *inventories: Inventory) -> None:
        self._inventories = inventories
        self.tracked = _dense(chain.from_iterable((*each.parameters(), *each.tensors) for each in inventories))
        # Some buffers are rewritten with the same values by every forward, so their versions say nothing.
        self.tensors = self.tracked + _dense(chain.from_iterable(each.buffers() for each in inventories))

    def versions(self) -> list[int]:
        """They show most edits at no cost. Those through `.data`, NumPy or a fused optimizer leave them as they are."""
        return [0 if tensor.is_inference() else tensor._version for tensor in self.tracked]

    def addresses(self) -> list[int]:
        try:
            return list(map(Tensor.data_ptr, self.tensors))
        except RuntimeError:
            return list(map(id, self.tensors))

    def checksum(self, places: Iterable[int] | None = None) -> object:
        """Of every byte, or of the tensors at these places in `tensors`. None if any cannot be read."""
        try:
            if places is not None:
                return checksums([self.tensors[place] for place in places])
            distinct = {id(tensor): tensor for tensor in self.tensors}  # tied weights are read once
            present = [tensor for tensor in distinct.values() if not tensor.is_meta]
            modules = (module for each in self._inventories for module in each.modules)
            offloaded = [checksums([tensor]) for module in modules for tensor in compat.offloaded_tensors(module)]
            if len(present) + len(offloaded) < len(distinct):
                return None
            arrays = [xxhash.xxh3_64_digest(array.tobytes()) for each in self._inventories for array in each.arrays]
            return checksums(present), offloaded, arrays, [(each.dtype, each.shape, each.stride()) for each in present]
        except (RuntimeError, TypeError, LookupError, BufferError, OSError):
            return None

    def unlisted_checksum(self) -> bytes | None:
        """Of the data that only foreign code can read, and no inventory lists. None if it cannot be pickled."""
        digest = xxhash.xxh3_64()
        try:
            pickle.dump([each.unlisted for each in self._inventories], SimpleNamespace(write=digest.update))
        except Exception:
            return None
        return digest.digest()

    def blank_places(self) -> list[int]:
        """Of the parameters that are still constant, or not finite. They can hide a fault from the probe.

        The zeros of a new LoRA hide nothing, as its layers are products like any other.
        """
        model = self._inventories[0]
        exempt = set(map(id, compat.lora_outputs(model.modules)))
        parameters = enumerate(self.tensors[: len(_dense(model.parameters()))])
        return [place for place, tensor in parameters if id(tensor) not in exempt and _is_blank(tensor)]


def _is_blank(tensor: Tensor) -> bool:
    if tensor.is_meta or not tensor.numel():
        return False
    try:
        low, high = (tensor.data.view(torch.uint8) if tensor.itemsize == 1 else tensor.data).aminmax()
        is_gain = tensor.ndim == 1 or tensor.numel() == 1
        return not (low.isfinite() & high.isfinite() & ((low < high) | ((low != 0) & is_gain)))
    except (RuntimeError, TypeError) as error:
        if is_out_of_memory(error):
            raise
        return False


def _dense(tensors: Iterable[Tensor]) -> list[Tensor]:
    """The ordinary tensors that hold the values of these, which may be quantized or sharded."""
    tensors = list(tensors)
    return tensors if set(map(type, tensors)) <= set(PLAIN_TENSORS) else list(chain.from_iterable(map(_parts, tensors)))


def _parts(tensor: Tensor) -> Iterator[Tensor]:
    if hasattr(tensor, "__tensor_flatten__"):
        inner = (getattr(tensor, name) for name in tensor.__tensor_flatten__()[0])
        yield from _dense(part for part in inner if isinstance(part, Tensor))
    else:
        yield tensor
