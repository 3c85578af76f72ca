"""Launches the kernel that chooses tokens."""

from array import array
from ctypes import addressof

import numpy as np
import torch
from torch import Tensor

from hf_paged.core.blocks import ceil_div
from hf_paged.kernels.cpu.launch import Workspace, address, alias, in_memory
from hf_paged.kernels.cpu.native import args
from hf_paged.kernels.cpu.threads import num_threads
from hf_paged.kernels.cpu.toolchain.loader import Kernel
from hf_paged.kernels.interface import MAX_TEMPERATURE, Draws

MIN_PARALLEL_SCORES = 2**16


def choose(kernel: Kernel, dtype: torch.dtype, scores: Tensor, draws: Draws | None = None) -> Tensor | None:
    """A `SamplingKernel`, given the kernel that was built for `dtype`."""
    scores = alias(scores)
    (rows, width), warpers = scores.shape, draws.warpers if draws else ()
    if not (in_memory(scores) and width) or any(each.temperature > MAX_TEMPERATURE for each in warpers):
        return None
    if draws is not None and not len(draws.bits) == len(warpers) == rows:
        raise ValueError(f"There are {len(draws.bits)} draws for {rows} rows of scores.")
    if scores.dtype not in (dtype, torch.float32) or scores.stride(1) != 1:
        scores = scores.float().contiguous()
    # All threads or one: OpenMP would end those that a smaller team leaves out, and start them again for the next.
    threads = num_threads() if rows > 1 and rows * width >= MIN_PARALLEL_SCORES else 1
    segments = ceil_div(width, args.SEGMENT)
    space = Workspace(threads, 2 * segments * (args.SEGMENT + 1) + 2)  # as `choosing.choose` lays it out
    tokens = array("i", bytes(4 * rows))
    bits = array("i", [part for each in (draws.bits if draws else ()) for part in divmod(each, 1 << args.LOW_BITS)])
    settings = array("f", [x for t, k, top_p, min_p in warpers for x in (1 / t, k if k < width else 0, top_p, min_p)])
    choose_args = args.ChooseArgs(
        space.team,
        rows,
        width,
        segments,
        scores=address(scores) if scores.dtype == dtype else None,
        wide_scores=None if scores.dtype == dtype else address(scores),
        stride=scores.stride(0),
        tokens=tokens.buffer_info()[0],
        bits=bits.buffer_info()[0] if bits else None,
        warpers=settings.buffer_info()[0] if settings else None,
    )
    space.run(kernel, addressof(choose_args))
    return torch.from_numpy(np.array(tokens, np.int64))
