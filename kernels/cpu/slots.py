"""Copies of a batch's slots for the kernels, which stay as they were checked."""

from array import array

import numpy as np

from hf_paged.kernels.interface import Batch


class TokenSlots:
    """Where the keys and values of each new token go."""

    def __init__(self, batch: Batch) -> None:
        self.slots = array("i", batch.slots.tolist())
        self.last_block = max(self.slots, default=-1) // batch.block_size

    def advance(self, batch: Batch) -> bool:
        memoryview(self.slots)[:] = array("i", batch.slots.tolist())  # which can neither grow nor move it
        self.last_block = max(self.slots) // batch.block_size
        return True


class StateSlots:
    """Where the recurrent state of each sequence is, and which tokens are its own."""

    def __init__(self, batch: Batch) -> None:
        tensors = batch.query_starts, batch.context_lens, batch.slots
        starts, self._lengths, slots = self._arrays = [np.array(tensor.numpy(), np.int32) for tensor in tensors]
        is_valid = len(starts) - 1 == len(self._lengths) == len(slots) and min(*np.diff(starts), *slots, starts[0]) >= 0
        self.num_tokens, self.last_block = starts[-1] if is_valid else None, slots.max()
        self.symbols = len(slots), *(each.ctypes.data for each in self._arrays)

    def advance(self, batch: Batch) -> bool:
        self._lengths += 1
        return True
