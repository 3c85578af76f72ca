"""The launches of a mixture of experts: the router's choice, one sort of it, and each projection."""

from collections.abc import Hashable, Sequence

import torch
from torch import Tensor

from hf_paged.kernels.conformance import check_experts
from hf_paged.kernels.fused import Linear, Ranking, Rows, Step
from hf_paged.kernels.plain import plain_linear
from hf_paged.kernels.triton.experts import experts_kernel
from hf_paged.kernels.triton.launcher import Launcher
from hf_paged.kernels.triton.runtime import ceil_div, describe_gpu

FEW_CHOICES = 16  # for each expert, on average. With no more, the smallest tile of rows does

_checked: set[Hashable] = set()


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
        self.outputs: Sequence[Rows] = [Rows(choices.width, torch.int64), Rows(num_experts + 1, torch.int64, True)]
        self._experts = torch.arange(num_experts + 1, dtype=choices.dtype, device=device)

    def __call__(self, tensors: list[Tensor], count: int, step: Step) -> list[Tensor]:
        experts, order = tensors[0].flatten().sort()
        return [order, torch.searchsorted(experts, self._experts.to(experts.dtype))]


class Experts:
    def __init__(self, linear: Linear, sorting: Sorting, device: torch.device) -> None:
        self.inputs: Sequence[Rows] = [linear.x, *sorting.inputs, *sorting.outputs]
        self.outputs: Sequence[Rows] = [linear.output]
        self._linear, (outputs, inputs), has_tensor_cores = linear, linear.sizes, describe_gpu(device).has_tensor_cores
        columns, depth = (64, 32 if linear.output.dtype == torch.float32 else 64) if has_tensor_cores else (32, 16)
        self._grid = ceil_div(outputs, columns), linear.weight.shape[0], 1
        constants = {
            "CHOICES_PER_INPUT": sorting.inputs[0].width * inputs // linear.x.width,
            "IS_TRANSPOSED": linear.is_transposed,
            "OUTPUTS": outputs,
            "INPUTS": inputs,
            "TILE_COLUMNS": columns,
            "TILE_DEPTH": depth,
        }
        self._few = Launcher(experts_kernel, device, **constants, TILE_ROWS=16)
        self._many = Launcher(experts_kernel, device, **constants, TILE_ROWS=64) if has_tensor_cores else None
        dtypes = linear.output.dtype, linear.weight.dtype, linear.bias and linear.bias.dtype
        if (key := (device, dtypes, *constants.values())) not in _checked:
            self._check(sorting)
            _checked.add(key)

    def __call__(self, tensors: list[Tensor], count: int, step: Step) -> list[Tensor]:
        launcher = self._few if tensors[1].numel() <= FEW_CHOICES * self._grid[1] else self._many
        if launcher is None:  # PyTorch's products use the tensor cores
            return [plain_linear(self._linear, tensors, count, step)]
        return [self._project(launcher, tensors[0], tensors[2], tensors[3])]

    def _project(self, launcher: Launcher, x: Tensor, order: Tensor, starts: Tensor) -> Tensor:
        linear = self._linear
        x = x.to(linear.output.dtype)
        output = x.new_zeros((x.shape[0], linear.output.width))
        weight, bias = linear.weight.read(), linear.bias and linear.bias.read()
        launcher(self._grid, output=output, x=x, weight=weight, bias=bias, order=order, starts=starts)
        return output

    def _check(self, sorting: Sorting) -> None:
        """The kernel is compiled for this model's sizes, and the probe's few tokens would reach only one tile."""

        def project(x: Tensor, choices: Tensor, step: Step) -> list[Tensor]:
            order, starts = sorting([choices], len(x), step)
            return [self._project(launcher, x, order, starts) for launcher in (self._few, self._many) if launcher]

        check_experts(self._linear, project)
