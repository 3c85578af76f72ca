"""The launches of plain matrix products. With few rows, several share one; otherwise each is PyTorch's."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from hf_paged.errors import is_out_of_memory
from hf_paged.kernels.fused import Linear, Rows, Step
from hf_paged.kernels.selection import warn_once
from hf_paged.kernels.triton import checks
from hf_paged.kernels.triton.launcher import Launcher
from hf_paged.kernels.triton.products import products_kernel
from hf_paged.kernels.triton.runtime import ceil_div, describe_gpu, padded

# One program goes through a product's whole depth, which sets the least time of a launch. On an H100:
DEPTH_PER_LAUNCH = 3200  # that it covers in the time of one of PyTorch's launches
BYTES_PER_DEPTH = 4800  # that the whole GPU reads while it covers one number
MAX_LONE_BYTES = 2**25  # PyTorch reads a larger weight at the memory's speed
WIDE = 8192  # columns: with more, several programs share each multiprocessor


class ProductTile(NamedTuple):
    rows: int
    columns: int
    depth: int  # in numbers of two bytes
    warps: int
    stages: int

    def depth_for(self, linear: Linear) -> int:
        widest = max(each.dtype.itemsize for each in (linear.x, linear.weight, linear.output))
        most = 64 if linear.output.dtype == torch.float32 else self.depth  # which takes more registers
        return min(2 * self.depth // widest, most, padded(linear.sizes[1], 16))


def tiles_for(linears: Sequence[Linear]) -> list[ProductTile]:
    """For the numbers of rows at which one launch beats PyTorch's, whose kernels also divide a product's depth."""
    num_bytes = sum(linear.weight.shape.numel() * linear.weight.dtype.itemsize for linear in linears)
    depth = max(linear.sizes[1] * (4 if linear.output.dtype == torch.float32 else 1) for linear in linears)
    if depth > DEPTH_PER_LAUNCH * len(linears) + num_bytes / BYTES_PER_DEPTH:
        return []
    width = sum(linear.output.width for linear in linears)
    if width > WIDE:
        few, more = ProductTile(16, 32, 128, 4, 3), ProductTile(64, 64, 64, 4, 6)
    else:
        has_float32 = any(linear.output.dtype == torch.float32 for linear in linears)
        few = ProductTile(16, 32 if width >= WIDE / 2 else 16, 256, 4, 4)
        more = ProductTile(64, 16 if has_float32 else 32, 128, 4, 4)
    if len(linears) == 1:
        return [few] if num_bytes <= MAX_LONE_BYTES else []
    return [few, more]


class Products:
    """Products none of which needs another's result."""

    def __init__(self, linears: Sequence[Linear], dtype: torch.dtype, device: torch.device) -> None:
        """`dtype` is the model's. Exact float32 is left to PyTorch."""
        self.inputs: Sequence[Rows] = [linear.x for linear in linears]
        self.outputs: Sequence[Rows] = [linear.output for linear in linears]
        self._linears = linears
        is_half = dtype.itemsize == 2 or all(rows.dtype.itemsize == 2 for rows in self.outputs)
        tiles = tiles_for(linears) if is_half and describe_gpu(device).has_tensor_cores else []
        self._launchers = {tile: self._launcher(tile, device) for tile in tiles}
        try:
            for tile in tiles:
                checks.check_products(linears, self._multiply, tile.rows)
        except Exception as error:
            if is_out_of_memory(error):
                raise
            self._launchers = {}
            warn_once("the kernel for products failed its self-check, so PyTorch does them", device, error)

    def __call__(self, tensors: list[Tensor], count: int, step: Step) -> list[Tensor]:
        return self._multiply(self._linears, tensors, count, step)

    def _multiply(self, linears: Sequence[Linear], tensors: list[Tensor], count: int, step: Step) -> list[Tensor]:
        weights = [linear.weight.read_in(step) for linear in linears]
        biases = [linear.bias.read_in(step) if linear.bias else None for linear in linears]
        for tile, launcher in self._launchers.items():
            if count <= tile.rows:
                results = [tensors[0].new_empty((count, rows.width), dtype=rows.dtype) for rows in self.outputs]
                launcher(
                    (sum([ceil_div(rows.width, tile.columns) for rows in self.outputs]), 1, 1),
                    outputs=tuple(results),
                    inputs=tuple(tensors),
                    weights=tuple(weights),
                    biases=tuple([weights[0] if bias is None else bias for bias in biases]),
                    num_rows=count,
                )
                return results
        return list(map(_in_torch, linears, tensors, weights, biases))

    def _launcher(self, tile: ProductTile, device: torch.device) -> Launcher:
        linears = self._linears
        return Launcher(
            products_kernel,
            device,
            HAS_BIAS=tuple(linear.bias is not None for linear in linears),
            IS_TRANSPOSED=tuple(linear.is_transposed for linear in linears),
            OUTPUTS=tuple(linear.sizes[0] for linear in linears),
            INPUTS=tuple(linear.sizes[1] for linear in linears),
            TILE_COLUMNS=tile.columns,
            TILE_DEPTHS=tuple(map(tile.depth_for, linears)),
            TILE_ROWS=tile.rows,
            num_warps=tile.warps,
            num_stages=tile.stages,
            maxnreg=255,  # or else the assembler may spill a few, to make room for programs that shared memory bars
        )


def _in_torch(linear: Linear, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    dtype = linear.output.dtype
    if not (x.dtype is weight.dtype is dtype and (bias is None or bias.dtype is dtype)):
        x, weight, bias = x.to(dtype), weight.to(dtype), None if bias is None else bias.to(dtype)
    return functional.linear(x, weight.mT if linear.is_transposed else weight, bias)
