"""One launch for each norm, each sum of products and each projection of experts. Other products stay with PyTorch."""

import functools

import numpy as np
import torch
from torch import Tensor

from hf_paged.kernels.fused import Combine, Form, Fusions, Linear, Norm, Operation, Step
from hf_paged.kernels.triton.backend import ELEMENTS_PER_PROGRAM
from hf_paged.kernels.triton.elementwise import combine_kernel, norm_kernel
from hf_paged.kernels.triton.experts import experts_kernel
from hf_paged.kernels.triton.runtime import ceil_div, launch, padded

FEW_CHOICES = 16  # for each expert, on average. With no more, the smallest tile of rows does


class TritonFusions(Fusions):
    def form(self, operation: Operation, device: torch.device) -> Form:
        match operation:
            case Norm():
                return functools.partial(_norm, operation)
            case Combine():
                return _Combination(operation, device)
            case Linear() if operation.choices is not None:
                return functools.partial(_experts, operation)
        return super().form(operation, device)


def _norm(norm: Norm, tensors: list[Tensor], count: int, step: Step) -> Tensor:
    (x,), width = tensors, padded(norm.size)
    output = x.new_empty(count, norm.output.width, dtype=norm.output.dtype)
    num_rows, tile_rows = x.numel() // norm.size, ceil_div(ELEMENTS_PER_PROGRAM, width)
    launch(
        norm_kernel,
        (ceil_div(num_rows, tile_rows),),
        x.device,
        output=output,
        x=x,
        weight=norm.weight and norm.weight.read(),
        bias=norm.bias and norm.bias.read(),
        eps=float(norm.eps),
        weight_offset=float(norm.weight_offset),
        num_rows=num_rows,
        IS_CENTERED=norm.is_centered,
        WEIGHT_ROWS=norm.weight.shape.numel() // norm.size if norm.weight else 1,
        SIZE=norm.size,
        WIDTH=width,
        TILE_ROWS=tile_rows,
        num_warps=min(max(width // 512, 4), 16),
    )
    return output


class _Combination:
    """Layers that combine alike have the same constants, and so share one compiled kernel."""

    def __init__(self, combine: Combine, device: torch.device) -> None:
        terms = [term for term in combine.terms if term.factors and term.scale]
        factors = [factor for term in terms for factor in term.factors]
        tables = {factor.columns.tobytes(): factor.columns for factor in factors if not factor.is_in_order}
        self.output = combine.output
        self.places = [combine.sources.index(factor.source) for factor in factors]
        self.arguments = {
            "STRIDES": tuple(0 if factor.source.is_shared else factor.source.width for factor in factors),
            "TABLES": tuple(-1 if f.is_in_order else list(tables).index(f.columns.tobytes()) for f in factors),
            "FUNCTIONS": tuple(factor.function or "" for factor in factors),
            "OFFSETS": tuple(float(factor.offset) for factor in factors),
            "SCALES": tuple(scale for term in terms for scale in [0.0] * (len(term.factors) - 1) + [float(term.scale)]),
            "columns": torch.from_numpy(np.stack(list(tables.values()))).to(device) if tables else None,
            "CONSTANT": float(sum(term.scale for term in combine.terms if not term.factors)),
            "WIDTH": combine.output.width,
        }

    def __call__(self, tensors: list[Tensor], count: int, step: Step) -> Tensor:
        width = self.output.width
        output = tensors[0].new_empty(count, width, dtype=self.output.dtype)
        tile = min(padded(width), ELEMENTS_PER_PROGRAM // 2)
        sources = tuple(tensors[place] for place in self.places)
        grid = count, ceil_div(width, tile)
        launch(combine_kernel, grid, output.device, output=output, sources=sources, TILE=tile, **self.arguments)
        return output


def _experts(linear: Linear, tensors: list[Tensor], count: int, step: Step) -> Tensor:
    x, choices = tensors[0].to(linear.output.dtype), tensors[1].flatten()
    num_experts, (outputs, inputs) = linear.weight.shape[0], linear.sizes
    experts, order = choices.sort()
    starts = torch.searchsorted(experts, torch.arange(num_experts + 1, dtype=experts.dtype, device=x.device))
    output, tile_columns = x.new_zeros(count, linear.output.width), 64
    launch(
        experts_kernel,
        (ceil_div(outputs, tile_columns), num_experts),
        x.device,
        output=output,
        x=x,
        weight=linear.weight.read(),
        bias=linear.bias and linear.bias.read(),
        order=order,
        starts=starts,
        CHOICES_PER_INPUT=len(choices) * inputs // x.numel(),
        IS_TRANSPOSED=linear.is_transposed,
        OUTPUTS=outputs,
        INPUTS=inputs,
        TILE_ROWS=16 if len(choices) <= FEW_CHOICES * num_experts else 64,
        TILE_COLUMNS=tile_columns,
        TILE_DEPTH=32 if x.dtype == torch.float32 else 64,
    )
    return output
