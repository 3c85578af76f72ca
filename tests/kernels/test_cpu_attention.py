"""The CPU backend against dense attention."""

import dataclasses
import multiprocessing
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch

from hf_paged.kernels.conformance import Problem, check_backend, make_problem
from hf_paged.kernels.cpu.attention_tasks import AttentionTasks
from hf_paged.kernels.cpu.backend import NO_WINDOW, CpuBackend
from hf_paged.kernels.cpu.threads import num_threads
from hf_paged.kernels.interface import LayerKV, LayerSpec, Scoring
from hf_paged.kernels.reference import ReferenceBackend
from tests.kernels.cpu_support import MIXED, check_same_attention

BACKEND = CpuBackend()
DTYPES = (torch.float32, torch.bfloat16, torch.float16)
SCORING = Scoring(0.125)


def spec_for(heads: int, kv_heads: int, key_dim: int, value_dim: int, dtype: torch.dtype = torch.float32) -> LayerSpec:
    return LayerSpec(heads, kv_heads, key_dim, value_dim, dtype, torch.device("cpu"))


def written(spec: LayerSpec, lengths: list[tuple[int, int]], block_size: int = 16) -> Problem:
    problem = make_problem(BACKEND, spec, block_size, lengths)
    BACKEND.write(problem.kv, problem.key, problem.value, problem.batch)
    return problem


def attend(problem: Problem, scoring: Scoring = SCORING) -> torch.Tensor:
    return BACKEND.attend(problem.query, problem.kv, problem.batch, scoring)


def reference(problem: Problem, scoring: Scoring = SCORING) -> torch.Tensor:
    kv = LayerKV(*(pool.transpose(1, 2).contiguous() for pool in BACKEND.by_token(problem.kv)))
    return ReferenceBackend().attend(problem.query, kv, problem.batch, scoring)


@pytest.fixture(params=[1, 3])
def threads(request: pytest.FixtureRequest) -> Iterator[int]:
    before = torch.get_num_threads()
    torch.set_num_threads(request.param)
    yield request.param
    torch.set_num_threads(before)


@pytest.mark.sweep
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    "heads",
    [
        (9, 3, 64, 64),
        (2, 2, 80, 80),
        (8, 1, 96, 96),
        (4, 2, 128, 128),
        (2, 1, 256, 256),
        (2, 2, 192, 128),
        (16, 1, 24, 8),
        (4, 2, 4, 4),
        (3, 3, 12, 21),
        (200, 1, 8, 8),
    ],
)
def test_head_shapes(dtype: torch.dtype, heads: tuple[int, int, int, int]) -> None:
    check_backend(BACKEND, spec_for(*heads, dtype), 16, MIXED, Scoring(heads[2] ** -0.5))


@pytest.mark.parametrize("block_size", [2**n for n in range(9)])
@pytest.mark.parametrize("window", [None, 1, 37, 200])
def test_block_sizes_and_windows(block_size: int, window: int | None) -> None:
    check_backend(BACKEND, spec_for(4, 2, 32, 16), block_size, MIXED, Scoring(0.2, window))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("lengths", [MIXED, [(1, 3000)], [(40, 2000)]])
@pytest.mark.parametrize("window", [None, 700])
def test_softcap_and_sinks_with_split_contexts(
    threads: int, dtype: torch.dtype, lengths: list[tuple[int, int]], window: int | None
) -> None:
    sinks = torch.tensor([-torch.inf, 0.0, 6.0, 200.0], dtype=dtype)
    check_backend(BACKEND, spec_for(4, 2, 32, 32, dtype), 16, lengths, Scoring(0.5, window, 3.0, sinks))


def test_a_long_context_is_split_over_threads() -> None:
    batch = make_problem(BACKEND, spec_for(1, 1, 4, 4), 16, [(1, 3000)]).batch
    assert AttentionTasks(batch, NO_WINDOW, 1, 1, threads=1).plan.num_tasks == 1
    assert AttentionTasks(batch, NO_WINDOW, 1, 1, threads=4).plan.num_tasks >= 4


@pytest.mark.parametrize("block_size", [4, 16, 64])
@pytest.mark.parametrize("window", [None, 300])
def test_shared_prefixes(threads: int, block_size: int, window: int | None) -> None:
    lengths = [(1, 257 + 3 * row) for row in range(70)] + [(5, 400), (1, 128), (1, 30)]
    problem = written(spec_for(6, 2, 16, 16), lengths, block_size)
    tables = problem.batch.block_tables
    tables[:-1, : 128 // block_size] = tables[0, : 128 // block_size].clone()
    for first, end in [(0, 2), (10, 40)]:  # two groups share more
        tables[first:end, : 256 // block_size] = tables[first, : 256 // block_size].clone()
    scoring = Scoring(0.25, window, sinks=torch.linspace(-1, 4, 6))
    torch.testing.assert_close(attend(problem, scoring), reference(problem, scoring))
    spans = np.reshape(AttentionTasks(problem.batch, window or NO_WINDOW, 3, 2, threads=1).arrays["spans"], (-1, 5))
    readers = [end - first for _, start, _, first, end in spans if start == 0]
    assert max(readers) >= 15


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_query_has_the_same_bits_however_its_keys_are_divided(dtype: torch.dtype) -> None:
    check_same_attention(BACKEND, dtype)


def test_large_scores() -> None:
    check_backend(BACKEND, spec_for(2, 1, 16, 16), 16, MIXED, Scoring(10.0))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("where", ["query", "key", "value"])
@pytest.mark.parametrize("new", [1, 20])
def test_nan_in_a_real_input_reaches_only_its_sequence(threads: int, dtype: torch.dtype, where: str, new: int) -> None:
    problem = make_problem(BACKEND, spec_for(1, 1, 16, 16, dtype), 16, [(new, 900), (new, 50)])
    getattr(problem, where)[0] = torch.nan
    BACKEND.write(problem.kv, problem.key, problem.value, problem.batch)
    for scoring in (SCORING, Scoring(0.125, softcap=5.0)):
        assert torch.equal(attend(problem, scoring).isnan(), reference(problem, scoring).isnan())
        assert attend(problem, scoring)[0].isnan().all()


def test_padding_and_strided_inputs() -> None:
    problem = make_problem(BACKEND, spec_for(2, 2, 8, 8), 16, [(20, 30), (1, 1)])
    problem.batch.slots[-1] = -1
    batch = dataclasses.replace(problem.batch, query_starts=torch.tensor([0, 20, 20], dtype=torch.int32))
    query, key, value = (
        x.transpose(0, 1).contiguous().transpose(0, 1) for x in (problem.query, problem.key, problem.value)
    )
    BACKEND.write(problem.kv, key, value, batch)
    assert problem.kv.keys[batch.block_tables[1, 0]].isnan().all()
    output = BACKEND.attend(query, problem.kv, batch, SCORING)
    torch.testing.assert_close(output[:20], reference(problem)[:20])
    assert not output[20].any()


def test_offsets_past_32_bits(tmp_path: Path) -> None:
    problem = make_problem(BACKEND, spec_for(2, 1, 16, 16, torch.bfloat16), 16, [(20, 20)])
    stride, path = 2**31, tmp_path / "sparse"
    memory = torch.from_file(str(path), shared=True, size=2 * stride + 512, dtype=torch.bfloat16)
    path.unlink()
    far = LayerKV(*(memory.as_strided((3, 1, 16, 16), (stride, 256, 16, 1), offset) for offset in (0, 256)))
    for kv in (far, problem.kv):
        BACKEND.write(kv, problem.key, problem.value, problem.batch)
    assert torch.equal(attend(dataclasses.replace(problem, kv=far)), attend(problem))


@pytest.mark.parametrize(
    ("field", "value", "message"),
    [
        ("block_tables", -1, "does not cover"),
        ("block_tables", 99, "the pool has"),
        ("context_lens", 99, "does not cover"),
        ("context_lens", 1, "does not cover"),
        ("slots", 9999, "the pool has"),
    ],
)
def test_a_bad_batch_never_reaches_a_kernel(field: str, value: int, message: str) -> None:
    problem = make_problem(BACKEND, spec_for(2, 1, 8, 8), 16, [(2, 20)])
    getattr(problem.batch, field)[0] = value
    with pytest.raises(ValueError, match=message):
        BACKEND.write(problem.kv, problem.key, problem.value, problem.batch)
        attend(problem)


def test_tensors_that_do_not_suit_the_pool_are_refused() -> None:
    problem = written(spec_for(4, 2, 8, 8), [(2, 20)])
    for query in (problem.query.half(), problem.query[..., :4], problem.query[:, :3], problem.query[:1]):
        with pytest.raises(ValueError):
            BACKEND.attend(query, problem.kv, problem.batch, SCORING)
    assert not BACKEND.supports(spec_for(4, 2, 8, 8, torch.float64))


def test_calls_from_several_threads() -> None:
    problems = [written(spec_for(4, 2, 16, 16), [(1, 500 + n), (30, 60 + n)]) for n in range(3)]
    with ThreadPoolExecutor(3) as pool:
        outputs = list(pool.map(attend, problems * 10))
    for output, problem in zip(outputs, problems * 10, strict=True):
        torch.testing.assert_close(output, reference(problem))


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_runs_alone(threads: int) -> None:
    problem = written(spec_for(2, 1, 16, 16), [(1, 900)])
    expected = attend(problem)

    def child() -> None:
        assert num_threads() == 1
        assert torch.equal(attend(problem), expected)

    process = multiprocessing.get_context("fork").Process(target=child, daemon=True)
    process.start()
    process.join(60)
    assert process.exitcode == 0
