"""The sums of `checksum.sum_in_torch` in one launch, which reads each byte once."""

import functools

import torch
from torch import Tensor

import triton
import triton.language as tl
from hf_paged.kernels.triton.launcher import Launcher
from hf_paged.kernels.triton.pool import load_pointer
from hf_paged.kernels.triton.runtime import ELEMENTS_PER_PROGRAM, loop_range


@triton.jit
def _mixed(x: tl.tensor, MULTIPLIER: tl.constexpr) -> tl.tensor:
    x = x * MULTIPLIER
    return x ^ ((x >> 32) & 0xFFFFFFFF)


@triton.jit
def checksum_kernel(
    pieces: tl.tensor, sums: tl.tensor, FIRST: tl.constexpr, SECOND: tl.constexpr, TILE: tl.constexpr
) -> None:
    """`pieces` has the address of each piece, and the number of its words."""
    piece = tl.program_id(0)
    words, count = load_pointer(pieces + 2 * piece, tl.int32, True), tl.load(pieces + 2 * piece + 1).to(tl.int32)
    total = tl.zeros([TILE], tl.int64)
    for start in loop_range(0, count, TILE):
        places = start + tl.arange(0, TILE)
        x = tl.load(words + places, places < count, 0).to(tl.int64) & 0xFFFFFFFF
        total += tl.where(places < count, _mixed(_mixed(x | (places.to(tl.int64) << 32), FIRST), SECOND), 0)
    tl.store(sums + piece, tl.sum(total))


@functools.cache
def _launcher(device: torch.device, first: int, second: int) -> Launcher:
    return Launcher(checksum_kernel, device, FIRST=first, SECOND=second, TILE=ELEMENTS_PER_PROGRAM, num_warps=8)


def sum_pieces(tensors: list[Tensor], piece_bytes: int, multipliers: tuple[int, int]) -> Tensor:
    device = tensors[0].device
    pieces = [
        (words.data_ptr() + start, min(piece_bytes, words.nbytes - start) // 4)
        for words in tensors
        for start in range(0, words.nbytes, piece_bytes)
    ]
    table = torch.tensor(pieces, device="cpu", pin_memory=device.type == "cuda").to(device, non_blocking=True)
    sums = table.new_empty(len(pieces))
    _launcher(device, *multipliers)((len(pieces), 1, 1), pieces=table, sums=sums)
    return sums
