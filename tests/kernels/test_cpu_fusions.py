"""The CPU fusions against their plain forms, which are computed in float64."""

from functools import partial

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from hf_paged.kernels.cpu.backend import CpuBackend
from hf_paged.kernels.cpu.fusions import CpuFusions
from hf_paged.kernels.fused import ANGLE_FUNCTIONS, FUNCTIONS, Lookup, MismatchError
from tests.kernels import operations
from tests.kernels.cpu_support import check_linear, check_lookups, check_same_products, multiply, native, spec_for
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
        int8 = partial(make.quantized_linear, "int8")
        return [int8(x, 64), make.linear(x, 128), int8(x, 192), int8(x, 64, True)]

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
    actual = multiply(x, torch.full((1, 1), 1.5, dtype=dtype))
    torch.testing.assert_close(actual, (x.float() * 1.5).to(dtype), atol=0, rtol=0, equal_nan=True)


@pytest.mark.parametrize("dtype", DTYPES)
def test_lookups(dtype, threads):
    check_lookups(native(dtype))


@pytest.mark.parametrize("bad", [-1, 10, 2**40])
def test_an_id_outside_its_table_is_a_mismatch(bad):
    make = Maker(torch.float32, 2)
    run = make.compile(native(), make.add(Lookup, 8, make.given(torch.tensor([[3], [bad]])), make.weight(10, 8)))
    with pytest.raises(MismatchError, match="outside its table"):
        run()


@pytest.mark.parametrize("function", ANGLE_FUNCTIONS)
def test_the_angles_of_far_positions_lose_nothing(function):
    angles = torch.cat([torch.linspace(-7, 7, 999), torch.linspace(0, 2**24, 999), torch.tensor([torch.nan])])[None]
    make = Maker(torch.float32, 1)
    (actual,) = make.compile(native(), make.combine(term(whole(make.given(angles), function))))()
    torch.testing.assert_close(
        actual.double(), ANGLE_FUNCTIONS[function](angles.double()), atol=4e-8, rtol=0, equal_nan=True
    )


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


def test_the_default_device_has_no_effect():
    make, exact = Maker(torch.float32, 8), Maker(torch.float32, 8, is_exact=True)
    run = make.compile(CpuFusions(CpuBackend(), torch.float32), make.linear(make.rows(512), 256))
    with torch.device("meta"):
        (actual,) = run()
    assert_close(actual, exact.compile(PLAIN, exact.linear(exact.rows(512), 256))()[0], torch.float32)


@pytest.mark.parametrize(
    ("dtype", "rows", "count"), [(torch.bfloat16, 20, 14), (torch.bfloat16, 16, 0), (torch.float32, 20, 0)]
)
def test_beside_amx_torch_multiplies_many_rows_of_bfloat16(monkeypatch, dtype, rows, count):
    fusions, products, linear = native(dtype), [], torch.nn.functional.linear
    fusions.has_amx = True
    monkeypatch.setattr("hf_paged.kernels.cpu.fusions.MIN_TORCH_WEIGHT", 0)
    monkeypatch.setattr(torch.nn.functional, "linear", lambda x, *rest: products.append(x.dtype) or linear(x, *rest))
    check_blocks(fusions, spec_for(2, 1, 8, dtype), 16, 16, [(rows, rows)], False)
    assert products.count(dtype) == count


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_row_of_a_product_has_the_same_bits_in_any_batch(dtype):
    check_same_products(native(dtype))
