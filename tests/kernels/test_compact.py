"""Latent layers, int8 pools and 4-bit weights, on each backend that has them."""

from dataclasses import replace

import pytest
import torch

from hf_paged.kernels.conformance import check_backend, check_copy, make_problem
from hf_paged.kernels.cpu.backend import CpuBackend
from hf_paged.kernels.interface import LayerSpec, Scoring
from hf_paged.kernels.selection import load_backend
from tests.kernels.cpu_support import check_codes, check_compact_layouts, native
from tests.kernels.operations import check

LAYOUTS = [{"is_latent": True}, {"is_int8": True}, {"is_latent": True, "is_int8": True}]
GPU = torch.device("cuda" if torch.cuda.is_available() else "cpu")


def backend_and_spec(name, *sizes, dtype=torch.float32, **layout):
    on_gpu = name in ("triton", "sdpa") and pytest.importorskip("triton")
    return load_backend(name), LayerSpec(*sizes, dtype, GPU if on_gpu else torch.device("cpu"), **layout)


@pytest.mark.parametrize("layout", LAYOUTS, ids=str)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_cpu_attention(dtype, layout):
    check_compact_layouts(CpuBackend(), dtype, **layout)


@pytest.mark.parametrize("layout", LAYOUTS, ids=str)
@pytest.mark.parametrize("name", ["reference", "triton", "sdpa"])
def test_other_backends(name, layout):
    for sizes, dtype, scoring in [
        ((4, 1, 6, 20), torch.float32, Scoring(0.2)),
        ((4, 2, 16, 16), torch.float16, Scoring(0.2, 30, 6.0)),
    ]:
        backend, spec = backend_and_spec(name, *sizes, dtype=dtype, **layout)
        for lengths in ([(1, 70), (19, 19), (9, 75)], [(1, 70), (1, 1)]):
            check_backend(backend, spec, 4, lengths, scoring)
        check_copy(backend, spec, 4)


@pytest.mark.parametrize("name", ["cpu", "reference", "triton"])
def test_int8_rounds_each_head_to_the_nearest_step_and_keeps_nan(name):
    backend, spec = backend_and_spec(name, 2, 2, 20, 20, is_int8=True)
    problem = make_problem(backend, replace(spec, is_int8=False), 4, [(6, 6)])
    key, value, pool = problem.key * 1000, problem.value / 1000, make_problem(backend, spec, 4, [(6, 6)])
    key[3, 0], key[4, 1, 7], value[5, 0, 19] = 0, torch.nan, torch.inf
    backend.write(pool.kv, key, value, pool.batch)
    keys, values, scales = (each[pool.batch.slots // 4, pool.batch.slots % 4] for each in backend.by_token(pool.kv))
    for given, codes, scale in zip((key, value), (keys, values), scales.split(1, -1), strict=True):
        is_finite, step = given.isfinite().all(-1), given.abs().amax(-1, keepdim=True) / 127
        assert ((codes * scale - given).abs() <= 0.5001 * step)[is_finite].all()
        assert not (codes * scale)[~is_finite].isfinite().any()


@pytest.mark.parametrize("kind", ["codes", "nested", "tiled_codes"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_codes(dtype, kind):
    check_codes(native(dtype), kind)


@pytest.mark.parametrize("count", [1, 5, 140])
def test_a_product_for_each_head(count):
    def build(make):
        return [
            make.heads(make.rows(5 * 24), 5, 56, 0, 24, transposed=True),
            make.heads(make.rows(5 * 70), 5, 56, 24, 56),
        ]

    check(native(), count, build)
