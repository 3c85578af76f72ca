"""Launches kernels at little cost to the host.

At each ordinary launch, Triton binds and inspects every argument to find the compiled kernel. Most never change.
"""

import threading
from collections.abc import Hashable
from typing import Any

import torch

from hf_paged.kernels.triton.runtime import INTERPRETED
from triton.runtime import driver

Grid = tuple[int, int, int]

# The interpreter keeps its position in the grid in a global, and patches `triton.language` while it runs.
_interpreter_lock = threading.Lock()
_INTERPRETS = bool(INTERPRETED)


class Launcher:
    """A kernel on one device, with its last arguments and its options fixed. Each launch gives the first, in order."""

    def __init__(self, kernel: Any, device: torch.device, **constants: Any) -> None:
        is_any_gpu = device.type == "cuda" and device.index is None
        self._kernel, self._index = kernel, torch.cuda.current_device() if is_any_gpu else device.index
        self._constants = {"enable_fp_fusion": True, **constants}  # Triton's own default depends on its version
        self._last = [constants[name] for name in kernel.arg_names if name in constants]
        self._compiled: dict[Hashable, Any] = {}

    def __call__(self, grid: Grid, **first: Any) -> None:
        if _INTERPRETS:
            with _interpreter_lock:
                self._launch_through_triton(grid, first)
        elif self._index is not None and self._index != torch.cuda.current_device():
            with torch.cuda.device(self._index):  # Triton takes the current device, wherever the tensors are
                self(grid, **first)
        elif (compiled := self._compiled.get(key := _specialization(given := first.values()))) is None:
            self._compiled[key] = self._launch_through_triton(grid, first)
        else:
            stream, hooks = driver.active.get_current_stream(self._index), (None, None, None)
            compiled.run(*grid, stream, compiled.function, compiled.packed_metadata, *hooks, *given, *self._last)

    def _launch_through_triton(self, grid: Grid, first: dict[str, Any]) -> Any:
        assert list(first) == self._kernel.arg_names[: len(first)]
        return self._kernel[grid](**first, **self._constants)


def _specialization(arguments: Any) -> Hashable:
    """All that Triton may compile into a kernel, of integers, tensors, their tuples and None."""
    kinds: list[Any] = []
    for value in arguments:
        kind = type(value)
        if kind is int:
            kinds.append(value == 1 or (value >> 31, value % 16 == 0))
        elif value is None or kind is tuple:
            kinds.append(value and _specialization(value))
        else:
            kinds.append((value.dtype,) if value.data_ptr() % 16 else value.dtype)
    return tuple(kinds)
