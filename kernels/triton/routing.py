"""The launches of a mixture of experts: the router's choice, one sort of it, and each projection."""

from collections.abc import Sequence

import torch
from torch import Tensor

from hf_paged.kernels.fused import Linear, Ranking, Rows, Step
from hf_paged.kernels.plain import plain_linear
from hf_paged.kernels.triton import checks
from hf_paged.kernels.triton.launcher import Launcher
from hf_paged.kernels.triton.linears import ProductTile
from hf_paged.kernels.triton.products import experts_kernel, sort_kernel
from hf_paged.kernels.triton.runtime import Gpu, ceil_div, describe_gpu, padded

SORT_TILE = 256


class TopK:
    """The values and the places of a row's largest, from one search."""

    def __init__(self, rankings: Sequence[Ranking]) -> None:
        self.inputs: Sequence[Rows] = [rankings[0].x]
        self.outputs: Sequence[Rows] = [ranking.output for ranking in rankings]
        self._rankings = rankings

    def __call__(self, tensors: list[Tensor], count: int, step: Step) -> list[Tensor]:
        values, places = tensors[0].topk(self.outputs[0].width)
        return [places if each.kind == "places" else values.to(each.output.dtype) for each in self._rankings]


class Sorting:
    """Makes the choices' order by expert, and where in it each expert's begin."""

    def __init__(self, choices: Rows, num_experts: int, device: torch.device) -> None:
        self.inputs: Sequence[Rows] = [choices]
        self.outputs: Sequence[Rows] = [Rows(choices.width, torch.int32), Rows(num_experts + 2, torch.int32, True)]
        self._launcher = Launcher(sort_kernel, device, EXPERTS=num_experts, TILE=SORT_TILE)

    def __call__(self, tensors: list[Tensor], count: int, step: Step) -> list[Tensor]:
        choices, num_starts = tensors[0], self.outputs[1].width
        order, starts = (choices.new_empty(size, dtype=torch.int32) for size in (choices.numel(), num_starts))
        self._launcher((num_starts, 1, 1), order=order, starts=starts, choices=choices, count=choices.numel())
        return [order, starts]


def tiles_for(dtype: torch.dtype, gpu: Gpu) -> list[ProductTile]:
    """For a few choices of each expert, and for many. With no tensor cores, many go to PyTorch, which has them."""
    if not gpu.has_tensor_cores:
        return [ProductTile(16, 32, 32, 4, 3)]
    if dtype == torch.float32:
        return [ProductTile(16, 64, 64, 4, 3), ProductTile(64, 64, 64, 4, 3)]
    many = ProductTile(128, 128, 64, 4 if gpu.capability[0] == 9 else 8, 3)
    return [ProductTile(16, 64, 128, 4, 4), many]


class Experts:
    def __init__(self, linear: Linear, sorting: Sorting, device: torch.device) -> None:
        self.inputs: Sequence[Rows] = [linear.x, *sorting.inputs, *sorting.outputs]
        self.outputs: Sequence[Rows] = [linear.output]
        self._linear, self._num_experts = linear, linear.weight.shape[0]
        self._tiles = tiles_for(linear.output.dtype, describe_gpu(device))
        self._launchers = {tile: self._launcher(tile, sorting.inputs[0].width, device) for tile in self._tiles}

        def project(x: Tensor, choices: Tensor, step: Step) -> list[Tensor]:
            order, starts = sorting([choices], len(x), step)
            return [self._project(tile, x, order, starts) for tile in self._tiles]

        checks.check_experts(linear, project)

    def __call__(self, tensors: list[Tensor], count: int, step: Step) -> list[Tensor]:
        x, choices, order, starts = tensors
        few, *many = self._tiles
        if choices.numel() <= few.rows * self._num_experts:
            return [self._project(few, x, order, starts)]
        return [self._project(many[0], x, order, starts) if many else plain_linear(self._linear, tensors, count, step)]

    def _project(self, tile: ProductTile, x: Tensor, order: Tensor, starts: Tensor) -> Tensor:
        linear, count = self._linear, order.numel()
        x = x.to(linear.output.dtype)
        output = x.new_empty((x.shape[0], linear.output.width))
        weight, bias = linear.weight.read(), linear.bias and linear.bias.read()
        most_tiles = min(count, count // tile.rows + self._num_experts + 1)
        grid = most_tiles * ceil_div(linear.sizes[0], tile.columns), 1, 1
        self._launchers[tile](grid, output=output, x=x, weight=weight, bias=bias, order=order, starts=starts)
        return output

    def _launcher(self, tile: ProductTile, choices_per_token: int, device: torch.device) -> Launcher:
        linear, (outputs, inputs) = self._linear, self._linear.sizes
        return Launcher(
            experts_kernel,
            device,
            CHOICES_PER_INPUT=choices_per_token * inputs // linear.x.width,
            IS_TRANSPOSED=linear.is_transposed,
            EXPERTS=self._num_experts,
            EXPERTS_WIDTH=padded(self._num_experts + 1),
            OUTPUTS=outputs,
            INPUTS=inputs,
            TILE_ROWS=tile.rows,
            TILE_COLUMNS=tile.columns,
            TILE_DEPTH=tile.depth_for(linear),
            num_warps=tile.warps,
            num_stages=tile.stages,
        )
