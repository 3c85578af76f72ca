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
MAX_TEMPERATURE = torch.finfo(torch.float32).max  # past it, stock's division makes all scores equal


def choose(kernel: Kernel, dtype: torch.dtype, scores: Tensor, draws: Draws | None = None) -> Tensor | None:
    """A `Chooser`, given the kernel that was built for `dtype`."""
    scores = alias(scores)
    rows, width = scores.shape
    if not (in_memory(scores) and width) or (draws is not None and draws.temperature > MAX_TEMPERATURE):
        return None
    if draws is not None and len(draws.bits) != rows:
        raise ValueError(f"There are {len(draws.bits)} draws for {rows} rows of scores.")
    if scores.dtype not in (dtype, torch.float32) or scores.stride(1) != 1:
        scores = scores.float().contiguous()
    # All threads or one: OpenMP would end those that a smaller team leaves out, and start them again for the next.
    threads = num_threads() if rows > 1 and rows * width >= MIN_PARALLEL_SCORES else 1
    segments = ceil_div(width, args.SEGMENT)
    space = Workspace(threads, 2 * segments * (args.SEGMENT + 1) + 2)  # as `choosing.choose` lays it out
    tokens = array("i", bytes(4 * rows))
    bits = array("i", [part for each in (draws.bits if draws else ()) for part in divmod(each, 1 << args.LOW_BITS)])
    _, temperature, top_k, top_p, min_p = draws or Draws(())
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
        inverse_temperature=1 / temperature,
        top_k=top_k if top_k and top_k < width else 0,
        top_p=1.0 if top_p is None else top_p,
        min_p=min_p or 0.0,
    )
    space.run(kernel, addressof(choose_args))
    return torch.from_numpy(np.array(tokens, np.int64))
