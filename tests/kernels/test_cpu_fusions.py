"""The CPU fusions against their plain forms, which are computed in float64."""

from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from hf_paged.kernels.cpu import launch, tuning
from hf_paged.kernels.cpu.backend import CpuBackend
from hf_paged.kernels.cpu.fusions import CpuFusions
from hf_paged.kernels.cpu.toolchain.library import Target
from hf_paged.kernels.fused import FUNCTIONS, MismatchError
from tests.kernels import operations
from tests.kernels.cpu_support import check_linear, native, spec_for
from tests.kernels.operations import DTYPES, PLAIN, Maker, assert_close, check, check_blocks, some, term, whole


@pytest.fixture(params=[1, 2], ids="{} threads".format)
def threads(request, monkeypatch):
    monkeypatch.setattr("hf_paged.kernels.cpu.launcher.num_threads", lambda: request.param)
    monkeypatch.setattr("hf_paged.kernels.cpu.launcher.MIN_PARALLEL_WORK", 0)


@pytest.mark.sweep
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("transposed", [False, True])
def test_linear(dtype, transposed, threads):
    check_linear(native(dtype), transposed)


@pytest.mark.sweep
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_int8_weights(dtype, threads):
    def side_by_side(make):  # which may share their packed rows only if the same build reads them
        x = make.rows(128)
        return [make.int8_linear(x, 64), make.linear(x, 128), make.int8_linear(x, 192), make.int8_linear(x, 64, True)]

    check_linear(native(dtype), is_int8=True)
    check(native(dtype), 40, side_by_side)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("transposed", [False, True])
def test_experts(dtype, transposed, threads):
    for count in (1, 7, 40, 300):  # the last gives an expert more than one block of rows
        for sizes in ((40, 72), (128, 64), (5, 3)):
            check(
                native(dtype),
                count,
                partial(operations.both_projections_of_experts, transposed=transposed, sizes=sizes),
            )


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("build", [operations.every_norm, operations.every_combination, operations.every_ranking])
def test_operations_within_a_row(dtype, build, threads):
    for count in (1, 5):
        check(native(dtype), count, build)


@pytest.mark.parametrize("function", FUNCTIONS)
def test_activations_hold_over_a_wide_range(function):
    check(native(), 1, partial(operations.every_function, function=function), slack=0.05)


@pytest.mark.sweep
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("extras", [False, True])
@pytest.mark.parametrize("lengths", [[(1, 900)], [(1, 20), (150, 170), (1, 1), (9, 9)]])
@pytest.mark.parametrize(("heads", "size", "hidden"), [((6, 2, 64), 96, 160), ((2, 2, 6), 20, 11)])
def test_decoder_blocks(dtype, extras, lengths, heads, size, hidden, threads):
    check_blocks(native(dtype), spec_for(*heads, dtype), size, hidden, lengths, extras)


@settings(max_examples=150, deadline=None, derandomize=True)
@given(seed=st.integers(0, 2**32), count=st.sampled_from([1, 2, 13, 50]))
def test_any_table_keeps_its_buffers_and_threads_apart(seed, count):
    """Buffers are used again, barriers are left out and sums become epilogues, all by who reads what."""

    def build(make):
        rng = np.random.default_rng(seed)
        made = [make.rows(96), make.rows(96)]
        for kind in rng.integers(0, 7, 14).tolist():
            x, y, z = (made[-index] for index in rng.integers(1, min(5, len(made)) + 1, 3))
            if kind < 3:
                made.append(make.linear(x, 96, bias=kind == 0, transposed=kind == 1))
            elif kind == 3:
                made.append(make.norm(x))
            elif kind == 4:
                made.append(make.combine(term(whole(x), scale=0.5), term(whole(y))))
            elif kind == 5:
                made.append(make.combine(term(whole(x, "tanh"), whole(y)), term(whole(z))))
            else:
                made.append(make.combine(term(some(x, np.arange(96)[::-1]))))
        return list(dict.fromkeys([made[-1], made[rng.integers(2, len(made))]]))

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("hf_paged.kernels.cpu.launcher.num_threads", lambda: 2)
        check(native(), count, build, slack=10)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_outputs_round_as_torch_does(dtype):
    x = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype)[:, None]
    x = x[~(x.abs() < 1e-30)][:, None]  # NaN and infinities stay
    actual = native(dtype).product(tuning.linear_of(torch.full((1, 1), 1.5, dtype=dtype)), 1)(x)
    torch.testing.assert_close(actual, (x.float() * 1.5).to(dtype), atol=0, rtol=0, equal_nan=True)


def test_weights_are_read_in_place():
    make = Maker(torch.float32, 3)
    run, step = make.compile(native(), make.linear(make.rows(16), 8)), operations.step_on([], None)
    assert run(step)[0].all()
    make.weights[0].zero_()
    assert not run(step)[0].any()


@pytest.mark.parametrize("change", [lambda t: t.T.contiguous().T, lambda t: t[:, :-1], lambda t: t.to("meta")])
def test_what_the_kernels_cannot_read_is_a_mismatch(change):
    make = Maker(torch.float32, 3)
    run = make.compile(native(), make.linear(make.rows(16), 8))
    make.operations[0].weight.table["weight"] = change(make.weights[0])
    with pytest.raises(MismatchError, match="the weight"):
        run()


def test_the_default_device_has_no_effect(monkeypatch):
    monkeypatch.setattr(tuning, "torch_may_lead", lambda target: True)
    make, exact = Maker(torch.float32, 8), Maker(torch.float32, 8, is_exact=True)
    run = make.compile(CpuFusions(CpuBackend(), torch.float32), make.linear(make.rows(512), 256))
    with torch.device("meta"):
        (actual,) = run()
    assert_close(actual, exact.compile(PLAIN, exact.linear(exact.rows(512), 256))()[0], torch.float32)


def test_a_timed_choice_is_remembered_and_followed(monkeypatch, tmp_path):
    spec = spec_for(2, 1, 8, torch.float32)
    check_blocks(native(), spec, 16, 32, [(20, 20)], False)  # loads the kernels before the cache moves
    timings, products, linear = [], [], torch.nn.functional.linear
    monkeypatch.setenv("HF_PAGED_CACHE", str(tmp_path))
    monkeypatch.setattr("hf_paged.kernels.cpu.fusions.MIN_TIMED_WEIGHT", 0)
    monkeypatch.setattr(tuning, "torch_may_lead", lambda target: True)
    monkeypatch.setattr(tuning, "time_product", lambda *args: timings.append(args) or b"torch")
    monkeypatch.setattr(torch.nn.functional, "linear", lambda x, *rest: products.append(x.dtype) or linear(x, *rest))
    for _ in range(2):
        check_blocks(CpuFusions(CpuBackend(), torch.float32), spec, 16, 16, [(20, 20)], False)
    sizes = [linear.sizes for linear, *_ in timings]
    assert len(sizes) == len(set(sizes)) > 1
    assert products.count(torch.float32) == 2 * 2 * 7


@pytest.mark.parametrize(
    ("triple", "features", "is_timed"),
    [("x86_64", "+avx512bf16,-amx-tile", False), ("x86_64", "+avx512bf16,+amx-tile", True), ("aarch64", "+neon", True)],
)
def test_torch_is_timed_only_where_it_may_have_other_instructions(monkeypatch, tmp_path, triple, features, is_timed):
    monkeypatch.setenv("HF_PAGED_CACHE", str(tmp_path))
    monkeypatch.setattr(tuning, "time_product", lambda linear, *_: b"torch" if linear.sizes[1] == 1001 else b"native")
    fusions = CpuFusions(CpuBackend(Target(triple, "generic", features, 16, 32)), torch.float32)
    odd, even = (tuning.linear_of(torch.ones(200, inputs)) for inputs in (1001, 1008))
    assert fusions.prefers_torch(odd, 64) == is_timed
    assert not fusions.prefers_torch(even, 64)


@pytest.mark.parametrize(
    ("parallel", "serial", "theirs", "winner"),
    [(1, 2, 9, b"native"), (1, 2, 0.9, b"native"), (1, 2, 0.3, b"torch"), (6, 2, 3, None)],
)
def test_a_race_on_a_busy_machine_has_no_winner(monkeypatch, parallel, serial, theirs, winner):
    monkeypatch.setattr(tuning, "_seconds", lambda function, *_: {2: parallel, 1: serial, torch.mm: theirs}[function])
    monkeypatch.setattr(tuning.launch, "num_threads", lambda: 2)
    assert tuning.time_product(tuning.linear_of(torch.ones(8, 8)), 16, lambda linear, threads: threads) == winner


def test_a_race_times_no_conversion_on_torchs_threads(monkeypatch):
    dtypes = []

    def product(linear, threads, pairs=None):
        return lambda x: dtypes.append((threads, pairs, x.dtype)) or x

    def seconds(function, *arguments):
        function(*arguments)
        return 1

    monkeypatch.setattr(tuning, "_seconds", seconds)
    monkeypatch.setattr(tuning.launch, "num_threads", lambda: 2)
    tuning.time_pairs(product)
    tuning.time_product(tuning.linear_of(torch.ones(8, 8, dtype=torch.bfloat16)), 16, product)
    assert set(dtypes) == {(*run, torch.float32) for run in [(1, False), (1, True), (1, None), (2, None)]}


@pytest.mark.parametrize(
    ("launches", "usable"),
    [
        ([(0.01, 7.9)] * 30, 8),
        ([(0.01, 7.5)] * 11, 7),
        ([(0.01, 3.0)] * 11, 3),
        ([(0.01, 0.2)] * 11, 1),
        ([(0.001, 1.0)] * 300, 8),  # a thread takes a while to wake
        ([(5.0, 1.0)], 8),
    ],
)
def test_threads_step_back_while_cores_are_taken(monkeypatch, launches, usable):
    cores = launch.Cores()
    monkeypatch.setattr(launch, "time", SimpleNamespace(monotonic=lambda: 10.0))
    for seconds, had in launches:
        cores.note(8, seconds, had * seconds)
    assert cores.usable(8) == usable
    launch.time.monotonic = lambda: 10.0 + launch.LIMIT_SECONDS
    assert cores.usable(8) == 8


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("count", [1, 7, 8, 40, 300])
def test_fewer_threads_give_the_same_bits(monkeypatch, dtype, count):
    monkeypatch.setattr("hf_paged.kernels.cpu.launcher.num_threads", lambda: 3)
    make = Maker(dtype, count)
    x = make.rows(320)
    run = make.compile(native(dtype), make.linear(x, 448), make.linear(x, 64, transposed=True), make.linear(x, 7))
    results = []
    for usable in (3, 2, 1):
        monkeypatch.setattr(launch.Cores, "usable", lambda *args, usable=usable: usable)
        results.append(torch.cat(run(), 1))
    assert all(torch.equal(result, results[0]) for result in results)
