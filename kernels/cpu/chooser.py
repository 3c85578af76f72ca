"""Launches the kernel that chooses tokens."""

from array import array
from ctypes import addressof

import numpy as np
import torch
from torch import Tensor

from hf_paged.core.blocks import ceil_div
from hf_paged.kernels.cpu.launch import Workspace, address, alias, in_memory, num_threads
from hf_paged.kernels.cpu.native import args
from hf_paged.kernels.cpu.toolchain.loader import Kernel
from hf_paged.kernels.interface import Draws

MIN_PARALLEL_SCORES = 2**16


def choose(kernel: Kernel, dtype: torch.dtype, scores: Tensor, draws: Draws | None = None) -> Tensor | None:
    """A `Chooser`, given the kernel that was built for `dtype`."""
    scores = alias(scores)
    rows, width = scores.shape
    if not (in_memory(scores) and scores.dtype in (dtype, torch.float32) and width and scores.stride(1) == 1):
        return None
    segments = ceil_div(width, args.SEGMENT)
    threads = min(rows, num_threads()) if rows * width >= MIN_PARALLEL_SCORES else 1
    space = Workspace(threads, 2 * (segments * (args.SEGMENT + 1) + 1))  # scores, weights, and two for each segment
    tokens = array("i", bytes(4 * rows))
    source = (address(scores), None) if scores.dtype == dtype else (None, address(scores))
    bits, warpers = array("i"), (1.0, 0, 1.0, 0.0)
    if draws is not None:
        if len(draws.bits) != rows:
            raise ValueError(f"There are {len(draws.bits)} draws for {rows} rows of scores.")
        bits.extend([part for each in draws.bits for part in divmod(each, 1 << args.LOW_BITS)])
        top_k = draws.top_k if draws.top_k and draws.top_k < width else 0
        warpers = 1 / draws.temperature, top_k, 1.0 if draws.top_p is None else draws.top_p, draws.min_p or 0.0
    arrays = tokens.buffer_info()[0], bits.buffer_info()[0] if bits else None
    choose_args = args.ChooseArgs(space.team, rows, width, segments, *source, scores.stride(0), *arrays, *warpers)
    space.run(kernel, addressof(choose_args))
    return torch.from_numpy(np.array(tokens, np.int64))
