"""The CPU fusions against their plain forms, which are computed in float64."""

from pathlib import Path

import pytest
import torch
from torch import Tensor

from hf_paged.kernels.conformance import make_problem
from hf_paged.kernels.cpu import tuning
from hf_paged.kernels.cpu.backend import CpuBackend
from hf_paged.kernels.cpu.fusions import CpuFusions, torch_linear
from hf_paged.kernels.fused import Activation, GatedMLP, Linear
from tests.kernels.cpu_support import PLAIN, Maker, assert_close, check_block, check_linear, exact, native, spec_for

DTYPES = (torch.float32, torch.bfloat16, torch.float16)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("transposed", "threads"), [(False, 1), (True, 1), (False, 2), (True, 2)])
def test_linear(dtype: torch.dtype, transposed: bool, threads: int, monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setattr("hf_paged.kernels.cpu.fusions.num_threads", lambda: threads)
    check_linear(native(), dtype, transposed)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("weight_offset", [False, True])
def test_rms_norm(dtype: torch.dtype, weight_offset: bool) -> None:
    make = Maker(dtype)
    for rows, size in [(1, 3), (5, 20), (70, 576)]:
        x, norm = make.normal(rows, size, scale=30), make.norm(size, weight_offset)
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
    monkeypatch.setattr("hf_paged.kernels.cpu.fusions.MIN_TIMED_WEIGHT", 0)
    monkeypatch.setattr(tuning, "race", lambda *args: timings.append(args) or b"torch")
    monkeypatch.setattr(CpuFusions, "_prepare_launch", None)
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
    assert tuning.race(torch.ones(8, 8), 16, native()._native_linear, torch_linear) == winner
