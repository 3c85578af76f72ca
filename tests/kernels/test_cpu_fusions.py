"""The CPU fusions against their plain forms, which are computed in float64."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import pytest
import torch
from torch import Tensor

from hf_paged.kernels.conformance import make_problem
from hf_paged.kernels.cpu import tuning
from hf_paged.kernels.cpu.backend import CpuBackend
from hf_paged.kernels.cpu.fusions import CpuFusions
from hf_paged.kernels.fused import Activation, DecoderBlock, Fusions, GatedMLP, Linear, Norm
from hf_paged.kernels.interface import LayerKV, LayerSpec, Scoring
from hf_paged.kernels.reference import ReferenceBackend

DTYPES = (torch.float32, torch.bfloat16, torch.float16)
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

    def norm(self, size: int, centred: bool = False) -> Norm:
        return Norm(self.normal(size, scale=0.2) + (0 if centred else 1), 1e-5, centred)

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
    fusions.tuner.prefers_torch = lambda *args: False
    fusions.tuner.prefers_pairs = lambda *args: True  # in a build that has them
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


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("transposed", "threads"), [(False, 1), (True, 1), (False, 2), (True, 2)])
def test_linear(dtype: torch.dtype, transposed: bool, threads: int, monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setattr("hf_paged.kernels.cpu.fusions.num_threads", lambda: threads)
    check_linear(native(), dtype, transposed)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("centred", [False, True])
def test_rms_norm(dtype: torch.dtype, centred: bool) -> None:
    make = Maker(dtype)
    for rows, size in [(1, 3), (5, 20), (70, 576)]:
        x, norm = make.normal(rows, size, scale=30), make.norm(size, centred)
        assert_close(native().rms_norm(x, norm), PLAIN.rms_norm(exact(x), exact(norm)), dtype)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("activation", ["silu", "gelu_tanh"])
def test_gated_mlp(dtype: torch.dtype, activation: Activation) -> None:
    make = Maker(dtype)
    for rows, size, hidden in [(1, 64, 128), (7, 10, 37), (200, 48, 700)]:
        x, mlp = make.normal(rows, size), make.mlp(size, hidden, activation, bias=rows > 1)
        assert_close(native().gated_mlp(x, mlp), PLAIN.gated_mlp(exact(x), exact(mlp)), dtype)


@pytest.mark.parametrize("activation", ["silu", "gelu_tanh"])
def test_activations_hold_over_a_wide_range(activation: Activation) -> None:
    one = Linear(torch.ones(1, 1), None)
    mlp = GatedMLP(one, Linear(torch.zeros(1, 1), torch.ones(1)), one, activation)
    x = torch.cat([torch.linspace(-120, 120, 2001), torch.tensor([-1e9, 1e9, torch.nan])])[:, None]
    assert_close(native().gated_mlp(x, mlp), PLAIN.gated_mlp(exact(x), exact(mlp)), torch.float32, slack=0.05)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("extras", [False, True])
@pytest.mark.parametrize("lengths", [[(1, 900)], [(1, 20), (150, 170), (1, 1), (9, 9)]])
@pytest.mark.parametrize(("heads", "size", "hidden"), [((6, 2, 64), 96, 160), ((2, 2, 6), 20, 11)])
def test_decoder_block(
    dtype: torch.dtype, extras: bool, lengths: list[tuple[int, int]], heads: tuple[int, ...], size: int, hidden: int
) -> None:
    check_block(native(), spec_for(*heads, dtype), size, hidden, lengths, extras)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_outputs_round_as_torch_does(dtype: torch.dtype) -> None:
    x = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype)[:, None]
    x = x[~(x.abs() < 1e-30)][:, None]  # NaN and infinities stay
    layer = Linear(torch.full((1, 1), 1.5, dtype=dtype), None)
    torch.testing.assert_close(native().linear(x, layer), (x.float() * 1.5).to(dtype), atol=0, rtol=0, equal_nan=True)


def test_weights_are_read_in_place() -> None:
    make, fusions, spec = Maker(torch.float32), native(), spec_for(2, 1, 8, torch.float32)
    block, problem = make.block(16, 32, spec), make_problem(fusions.backend, spec, 16, [(3, 3)])
    x, angles = make.normal(3, 16), make.normal(3, 8)
    arguments = x, block, angles.cos(), angles.sin(), problem.kv, problem.batch
    assert not torch.equal(fusions.decoder_block(*arguments), x)
    block.output.weight.zero_()
    block.mlp.down.weight.zero_()
    assert torch.equal(fusions.decoder_block(*arguments), x)


def test_what_the_kernels_cannot_read_takes_the_plain_form() -> None:
    make, fusions = Maker(torch.float32), native()
    x, layer = make.normal(3, 16), make.linear(16, 8)
    strided = Linear(make.normal(8, 32)[:, ::2], None)
    for inputs, weights in [(x, strided), (make.normal(16, 3).T, layer), (x[None], layer), (exact(x), exact(layer))]:
        assert torch.equal(fusions.linear(inputs, weights), PLAIN.linear(inputs, weights))
    with pytest.raises(RuntimeError, match="shapes"):
        fusions.linear(make.normal(3, 15), layer)


def test_defaults_and_autocast_have_no_effect() -> None:
    make, fusions = Maker(torch.float32), CpuFusions(CpuBackend())
    x, layer = make.normal(8, 512), make.linear(512, 256)
    with torch.device("meta"), torch.autocast("cpu"):
        actual = fusions.linear(x, layer)
    assert_close(actual, PLAIN.linear(exact(x), exact(layer)), torch.float32)


def test_a_timed_choice_is_remembered_and_followed(monkeypatch: pytest.MonkeyPatch, tmp_path: Path) -> None:
    spec = spec_for(2, 1, 8, torch.float32)
    check_block(native(), spec, 16, 32, [(20, 20)], False)  # loads the kernels before the cache moves
    timings = []
    monkeypatch.setenv("HF_PAGED_CACHE", str(tmp_path))
    monkeypatch.setattr(tuning, "MIN_TIMED_WEIGHT", 0)
    monkeypatch.setattr(tuning, "race", lambda *args: timings.append(args) or b"torch")
    monkeypatch.setattr(CpuFusions, "_prepare", None)
    monkeypatch.setattr(CpuFusions, "_native_linear", None)
    for _ in range(2):
        check_block(CpuFusions(CpuBackend()), spec, 16, 16, [(20, 20)], False)
    assert len(timings) == 1


@pytest.mark.parametrize(
    ("parallel", "serial", "theirs", "winner"),
    [(1, 2, 9, b"native"), (1, 2, 0.9, b"native"), (1, 2, 0.3, b"torch"), (6, 2, 3, None)],
)
def test_a_race_on_a_busy_machine_has_no_winner(
    monkeypatch: pytest.MonkeyPatch, parallel: float, serial: float, theirs: float, winner: bytes | None
) -> None:
    def seconds(function: object, x: Tensor, layer: Linear, threads: int | None = None) -> float:
        return {2: parallel, 1: serial, None: theirs}[threads]

    monkeypatch.setattr(tuning, "_seconds", seconds)
    monkeypatch.setattr(tuning.launch, "num_threads", lambda: 2)
    assert tuning.race(torch.ones(8, 8), 16, native()._native_linear) == winner
