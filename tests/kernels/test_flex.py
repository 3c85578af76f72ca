"""The FlexAttention backend. Compiling is slow, so the default tests share one layer: two compilations in all."""

from collections.abc import Sequence
from dataclasses import replace

import pytest
import torch
from torch._dynamo.utils import counters
from torch._inductor import config

from hf_paged import UnsupportedError
from hf_paged.kernels import flex
from hf_paged.kernels.conformance import check_backend, make_problem
from hf_paged.kernels.flex import FlexBackend
from hf_paged.kernels.interface import LayerKV, LayerSpec, Scoring
from tests.support.marks import compiles
from tests.support.sweeps import slow

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
BACKEND = FlexBackend()
SPEC = LayerSpec(6, 2, 32, 16, torch.float32, DEVICE)
SCORING = Scoring(0.25, softcap=2.0)
MIXED = [(1, 70), (45, 45), (1, 1), (9, 75), (1, 32)]


@compiles
def test_a_long_run_is_right_and_compiles_twice() -> None:
    """One test, so that parallel test workers do not each pay for the compilations."""
    before = counters["stats"]["unique_graphs"]
    steps: list[Sequence[tuple[int, int]]] = [[(2, 2)], [(1, 3)], MIXED, [(200, 700)], [(1, 1)], [(16, 16), (2, 48)]]
    steps += [[(1, 5 + 13 * row) for row in range(num_seqs)] for num_seqs in (2, 3, 8, 33)]
    for lengths in steps:
        for window in (None, 1, 20, 50):
            check_backend(BACKEND, SPEC, 16, lengths, replace(SCORING, window=window))
    check_a_contiguous_pool_with_padding_rows()
    assert counters["stats"]["unique_graphs"] - before <= 2


def check_a_contiguous_pool_with_padding_rows() -> None:
    problem = make_problem(BACKEND, SPEC, 16, MIXED)
    BACKEND.write(problem.kv, problem.key, problem.value, problem.batch)
    kv = LayerKV(*(pool.contiguous() for pool in problem.kv))
    before = kv.values.clone()
    expected = BACKEND.attend(problem.query, problem.kv, problem.batch, replace(SCORING, window=20))
    expected[0] = 0
    batch = replace(problem.batch, plans={})
    batch.context_lens[0], batch.block_tables[0] = 0, -1
    with torch.autocast(DEVICE.type):
        actual = BACKEND.attend(problem.query, kv, batch, replace(SCORING, window=20))
    torch.testing.assert_close(actual, expected)
    assert torch.equal(kv.values[before.isfinite()], before[before.isfinite()])


@slow
@compiles
@pytest.mark.parametrize(
    ("heads", "kv_heads", "key_dim", "value_dim", "dtype", "block_size"),
    [
        (9, 3, 64, 64, torch.bfloat16, 16),
        (4, 4, 80, 80, torch.float16, 32),
        (8, 1, 192, 128, torch.float32, 256),
        (2, 2, 256, 256, torch.bfloat16, 1),
        (4, 2, 12, 12, torch.float32, 4),
    ],
    ids=str,
)
def test_other_layers(
    heads: int, kv_heads: int, key_dim: int, value_dim: int, dtype: torch.dtype, block_size: int
) -> None:
    if DEVICE.type == "cuda" and min(block_size, value_dim) < 16:
        pytest.skip("too small for the GPU kernel")
    spec = LayerSpec(heads, kv_heads, key_dim, value_dim, dtype, DEVICE)
    for lengths in (MIXED, [(300, 600), (1, 600)]):
        for window in (None, 20):
            check_backend(BACKEND, spec, block_size, lengths, Scoring(key_dim**-0.5, window))


def test_sinks_are_refused() -> None:
    with pytest.raises(UnsupportedError, match="sinks"):
        check_backend(BACKEND, SPEC, 16, MIXED, Scoring(0.25, sinks=torch.zeros(6, device=DEVICE)))


def test_small_blocks_are_refused_on_a_gpu() -> None:
    with pytest.raises(UnsupportedError, match="block_size >= 16"):
        BACKEND.block_shapes(replace(SPEC, device=torch.device("cuda")), 8)


def test_a_missing_compiler_names_the_remedy() -> None:
    flex._require_cpp_compiler.cache_clear()
    with config.patch({"cpp.cxx": ("no-such-compiler",)}), pytest.raises(RuntimeError, match=r"no C\+\+ compiler.*CXX"):
        check_backend(BACKEND, replace(SPEC, device=torch.device("cpu")), 16, MIXED, SCORING)
