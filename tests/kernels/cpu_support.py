"""What the tests of the CPU kernels share: seeded weights, and checks against the plain forms in float64."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from hf_paged.kernels.conformance import make_problem
from hf_paged.kernels.cpu.backend import CpuBackend
from hf_paged.kernels.cpu.fusions import CpuFusions
from hf_paged.kernels.fused import Activation, DecoderBlock, Fusions, GatedMLP, Linear, Norm
from hf_paged.kernels.interface import LayerKV, LayerSpec, Scoring
from hf_paged.kernels.reference import ReferenceBackend

MIXED = [(1, 1), (1, 700), (150, 150), (3, 40), (70, 300), (1, 16), (2, 129)]
TOLERANCE = {torch.float32: 2e-5, torch.bfloat16: 1e-2, torch.float16: 2e-3}
PLAIN = Fusions(ReferenceBackend())


class Maker:
    """Seeded weights of one dtype."""

    def __init__(self, dtype: torch.dtype) -> None:
        self.dtype, self.generator = dtype, torch.Generator().manual_seed(0)

    def normal(self, *shape: int, scale: float = 1.0) -> Tensor:
        return (torch.randn(shape, generator=self.generator) * scale).to(self.dtype)

    def linear(self, inputs: int, outputs: int, bias: bool = False, transposed: bool = False) -> Linear:
        weight = self.normal(outputs, inputs, scale=inputs**-0.5)
        return Linear(weight.T.contiguous().T if transposed else weight, self.normal(outputs) if bias else None)

    def norm(self, size: int, weight_offset: bool = False) -> Norm:
        return Norm(self.normal(size, scale=0.2) + (0 if weight_offset else 1), 1e-5, weight_offset)

    def mlp(self, size: int, hidden: int, activation: Activation = "silu", bias: bool = False) -> GatedMLP:
        gate, up = self.linear(size, hidden, bias), self.linear(size, hidden, bias)
        return GatedMLP(gate, up, self.linear(hidden, size, bias), activation)

    def block(self, size: int, hidden: int, spec: LayerSpec, extras: bool = False) -> DecoderBlock:
        dim = spec.key_dim
        queries, keys = spec.num_heads * dim, spec.num_kv_heads * dim
        return DecoderBlock(
            attention_norm=self.norm(size, extras),
            query=self.linear(size, queries, extras),
            key=self.linear(size, keys, extras),
            value=self.linear(size, keys, extras),
            query_norm=self.norm(dim) if extras else None,
            key_norm=self.norm(dim) if extras else None,
            output=self.linear(queries, size, extras),
            mlp_norm=self.norm(size, extras),
            mlp=self.mlp(size, hidden, "gelu_tanh" if extras else "silu", extras),
            head_dim=dim,
            scoring=Scoring(dim**-0.5, 40, 8.0, self.normal(spec.num_heads)) if extras else Scoring(dim**-0.5),
        )


def exact(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.double()
    if isinstance(value, tuple):
        return type(value)(*map(exact, value))
    if dataclasses.is_dataclass(value):
        return type(value)(**{name: exact(field) for name, field in vars(value).items()})
    return value


def assert_close(actual: Tensor, expected: Tensor, dtype: torch.dtype, slack: float = 1.0) -> None:
    assert actual.dtype == dtype
    tolerance = TOLERANCE[dtype] * slack
    torch.testing.assert_close(actual.double(), expected, atol=tolerance, rtol=tolerance, equal_nan=True)


def native(backend: CpuBackend | None = None) -> CpuFusions:
    """Fusions that use the kernels even on a machine where torch is faster."""
    fusions = CpuFusions(backend or CpuBackend())
    fusions.prefers_torch = lambda *args: False
    fusions.prefers_pairs = lambda *args: True  # in a build that has them
    return fusions


def check_linear(fusions: CpuFusions, dtype: torch.dtype, transposed: bool) -> None:
    make = Maker(dtype)
    for inputs, outputs in [(1, 1), (12, 7), (64, 48), (72, 203), (2100, 40), (16, 5000), (1120, 144), (3, 64)]:
        layer = make.linear(inputs, outputs, bias=outputs % 3 != 0, transposed=transposed)
        for rows in [0, *range(1, 15), 31, 64, 300]:
            x = make.normal(rows, inputs)
            assert_close(fusions.linear(x, layer), PLAIN.linear(exact(x), exact(layer)), dtype)


def check_block(
    fusions: CpuFusions, spec: LayerSpec, size: int, hidden: int, lengths: Sequence[tuple[int, int]], extras: bool
) -> None:
    make, backend = Maker(spec.dtype), fusions.backend
    blocks = [make.block(size, hidden, spec, extras) for _ in range(2)]
    problem = make_problem(backend, spec, 16, lengths, blocks[0].scoring.window)
    rows = len(problem.query)
    x, angles = make.normal(rows, size), make.normal(rows, spec.key_dim, scale=3)
    cos, sin, before = angles.cos(), angles.sin(), x.clone()
    for block in blocks:  # the second reuses what the first left in the batch
        kv = LayerKV(*(pool.clone() for pool in problem.kv))
        plain_kv = LayerKV(*(pool.transpose(1, 2).double().contiguous() for pool in backend.by_token(kv)))
        expected = PLAIN.decoder_block(exact(x), exact(block), exact(cos), exact(sin), plain_kv, problem.batch)
        assert_close(fusions.decoder_block(x, block, cos, sin, kv, problem.batch), expected, spec.dtype, slack=4)
        for actual, wanted in zip(backend.by_token(kv), PLAIN.backend.by_token(plain_kv), strict=True):
            assert_close(actual, wanted, spec.dtype, slack=4)
    assert torch.equal(x, before)


def spec_for(heads: int, kv_heads: int, dim: int, dtype: torch.dtype) -> LayerSpec:
    return LayerSpec(heads, kv_heads, dim, dim, dtype, torch.device("cpu"))
