"""The launches of a dense layer. Layers that are alike have the same constants, and so share their binaries."""

import functools
from collections.abc import Mapping, Sequence
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hf_paged.kernels.fused import Attention, Combine, Factor, Norm, Rows, Step, Term
from hf_paged.kernels.interface import Backend
from hf_paged.kernels.plain import attend_rows
from hf_paged.kernels.triton.elementwise import combine_kernel, norm_kernel, store_kernel
from hf_paged.kernels.triton.launcher import Launcher
from hf_paged.kernels.triton.pool import Layout, addresses_of
from hf_paged.kernels.triton.runtime import ELEMENTS_PER_PROGRAM, ceil_div, padded


def addends(combine: Combine) -> list[Rows] | None:
    """Its two sources, if it is their plain sum, as a residual is."""
    factors = [term.factors[0] for term in combine.terms if len(term.factors) == term.scale == 1]
    plain = [f.source for f in factors if f.is_in_order and not (f.function or f.offset or f.source.is_shared)]
    return plain if len(plain) == len(combine.terms) == 2 else None


class Normalization:
    """A norm. Given two `addends`, the same launch first makes its input as their sum."""

    def __init__(self, norm: Norm, device: torch.device, addends: Sequence[Rows] = ()) -> None:
        self.inputs: Sequence[Rows] = addends or [norm.x]
        self.outputs: Sequence[Rows] = [norm.output, norm.x] if addends else [norm.output]
        width = padded(norm.size)
        self._norm, self._tile_rows = norm, ceil_div(ELEMENTS_PER_PROGRAM, width)
        self._launcher = Launcher(
            norm_kernel,
            device,
            eps=float(norm.eps),
            weight_offset=float(norm.weight_offset),
            IS_CENTERED=norm.is_centered,
            WEIGHT_ROWS=norm.weight.shape.numel() // norm.size if norm.weight else 1,
            SIZE=norm.size,
            WIDTH=width,
            TILE_ROWS=self._tile_rows,
            num_warps=min(max(width // 512, 4), 16),
        )

    def __call__(self, tensors: list[Tensor], count: int, step: Step) -> list[Tensor]:
        norm, x, adds = self._norm, tensors[0], len(tensors) > 1
        results = [x.new_empty((count, rows.width), dtype=rows.dtype) for rows in self.outputs]
        num_rows = x.numel() // norm.size
        self._launcher(
            (ceil_div(num_rows, self._tile_rows), 1, 1),
            output=results[0],
            x=x,
            addend=tensors[1] if adds else None,
            total=results[1] if adds else None,
            weight=norm.weight and norm.weight.read_in(step),
            bias=norm.bias and norm.bias.read_in(step),
            num_rows=num_rows,
        )
        return results


def _recipe(combines: Sequence[Combine], device: torch.device) -> tuple[list[Rows], dict[str, Any]]:
    """The sources of these combines, and the constants by which a kernel computes them."""
    terms = [[term for term in combine.terms if term.factors and term.scale] for combine in combines]
    factors = [factor for own in terms for term in own for factor in term.factors]
    tables = {factor.columns.tobytes(): factor.columns for factor in factors if not factor.is_in_order}
    starts = dict(zip(tables, accumulate(map(len, tables.values()), initial=0), strict=False))
    scales = ([0.0] * (len(term.factors) - 1) + [float(term.scale)] for own in terms for term in own)
    sources = list(dict.fromkeys(rows for combine in combines for rows in combine.sources))
    return sources, {
        "columns": torch.from_numpy(np.concatenate(list(tables.values()))).to(device) if tables else None,
        "SOURCES": tuple(sources.index(factor.source) for factor in factors),
        "STRIDES": tuple(0 if factor.source.is_shared else factor.source.width for factor in factors),
        "TABLES": tuple(-1 if factor.is_in_order else starts[factor.columns.tobytes()] for factor in factors),
        "FUNCTIONS": tuple(factor.function or "" for factor in factors),
        "OFFSETS": tuple(float(factor.offset) for factor in factors),
        "SCALES": tuple(scale for own in scales for scale in own),
        "BOUNDS": tuple(accumulate((sum(len(term.factors) for term in own) for own in terms), initial=0)),
        "CONSTANTS": tuple(float(sum(term.scale for term in each.terms if not term.factors)) for each in combines),
        "WIDTHS": tuple(combine.output.width for combine in combines),
        "TILE": min(padded(max(combine.output.width for combine in combines)), ELEMENTS_PER_PROGRAM // 2),
    }


class Combination:
    def __init__(self, combine: Combine, device: torch.device) -> None:
        sources, constants = _recipe([combine], device)
        self.inputs: Sequence[Rows] = sources
        self.outputs: Sequence[Rows] = [combine.output]
        self._num_tiles = ceil_div(combine.output.width, constants["TILE"])
        self._launcher = Launcher(combine_kernel, device, **constants)

    def __call__(self, tensors: list[Tensor], count: int, step: Step) -> list[Tensor]:
        output = tensors[0].new_empty((count, self.outputs[0].width), dtype=self.outputs[0].dtype)
        self._launcher((count, self._num_tiles, 1), output=output, sources=tuple(tensors))
        return [output]


class StoreAndAttend:
    """An attention whose queries, keys and values come from `combines`. One launch makes them, and stores the KV."""

    def __init__(
        self, attention: Attention, combines: Mapping[Rows, Combine], backend: Backend, device: torch.device
    ) -> None:
        own = [combines.get(rows) or _copy(rows) for rows in attention.sources[:3]]
        sources, constants = _recipe(own, device)
        self.inputs: Sequence[Rows] = [*sources, *attention.sources[3:]]
        self.outputs: Sequence[Rows] = [attention.output]
        self._attention, self._backend, self._num_sources = attention, backend, len(sources)
        self._num_tiles = sum(ceil_div(width, constants["TILE"]) for width in constants["WIDTHS"])
        self._launcher = functools.cache(lambda pool: Launcher(store_kernel, device, **pool.constants, **constants))

    def __call__(self, tensors: list[Tensor], count: int, step: Step) -> list[Tensor]:
        attention, spec = self._attention, self._attention.spec
        kv, batch = step.layer(attention.layer)
        query = tensors[0].new_empty((count, spec.num_heads, spec.query_dim), dtype=spec.dtype)
        self._launcher(Layout.of(kv, query))(
            (count, self._num_tiles, 1),
            query=query,
            addresses=addresses_of(kv),
            slots=batch.slots,
            sources=tuple(tensors[: self._num_sources]),
        )
        return [attend_rows(attention, self._backend, query, tensors[-1], kv, batch)]


def _copy(rows: Rows) -> Combine:
    return Combine(rows, (Term(1.0, (Factor(rows, np.arange(rows.width, dtype=np.int32)),)),))
