"""The Triton backend against dense attention: on CUDA where there is one, and in the interpreter otherwise."""

from collections.abc import Sequence
from dataclasses import replace

import pytest
import torch
from torch import Tensor

pytest.importorskip("triton")

from hf_paged.kernels.conformance import TOLERANCE, Problem, check_backend, make_problem
from hf_paged.kernels.interface import Batch, LayerKV, LayerSpec, Scoring
from hf_paged.kernels.reference import ReferenceBackend
from hf_paged.kernels.triton import backend as backend_module
from hf_paged.kernels.triton.backend import TritonBackend
from hf_paged.kernels.triton.runtime import Gpu
from hf_paged.kernels.triton.tiling import plan_passes

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
DTYPES = [torch.float32, torch.float16, torch.bfloat16]
BACKEND = TritonBackend()
MIXED = [(1, 70), (19, 19), (1, 1), (9, 75)]
DECODE = [(1, 70), (1, 1), (1, 33)]


def layer(
    heads: int = 4, kv_heads: int = 2, dim: int = 16, value_dim: int | None = None, dtype: torch.dtype = torch.float16
) -> LayerSpec:
    return LayerSpec(heads, kv_heads, dim, value_dim or dim, dtype, DEVICE)


def scoring_with(options: Sequence[str], heads: int) -> Scoring:
    return Scoring(
        0.25,
        window=150 if "window" in options else None,
        softcap=1.5 if "softcap" in options else None,
        sinks=torch.linspace(-1, 6, heads, device=DEVICE) if "sinks" in options else None,
    )


def written(spec: LayerSpec, block_size: int, lengths: Sequence[tuple[int, int]]) -> Problem:
    problem = make_problem(BACKEND, spec, block_size, lengths)
    BACKEND.write(problem.kv, problem.key, problem.value, problem.batch)
    return problem


def assert_close(actual: Tensor, expected: Tensor) -> None:
    tolerance = TOLERANCE.get(expected.dtype, 5e-5)
    torch.testing.assert_close(actual, expected, atol=tolerance, rtol=tolerance)


@pytest.fixture
def large_gpu(monkeypatch: pytest.MonkeyPatch) -> None:
    """Plan as for an H100, which splits the keys of a small batch."""
    monkeypatch.setattr(backend_module, "describe_gpu", lambda device: Gpu(132, hopper=True))


def test_supported_layers() -> None:
    assert all(BACKEND.supports(layer(dtype=dtype)) for dtype in DTYPES)
    assert not BACKEND.supports(layer(dtype=torch.float64))
    assert not BACKEND.supports(replace(layer(), device=torch.device("meta")))


@pytest.mark.parametrize("lengths", [MIXED, DECODE], ids=["mixed", "decode"])
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_dtypes(dtype: torch.dtype, lengths: list[tuple[int, int]]) -> None:
    check_backend(BACKEND, layer(dtype=dtype), 16, lengths, Scoring(0.25))


@pytest.mark.parametrize(("heads", "kv_heads"), [(2, 2), (9, 3), (7, 1), (24, 1), (71, 1)])
def test_head_groups(heads: int, kv_heads: int) -> None:
    for lengths in ([(1, 20), (21, 30)], [(1, 20), (1, 3)]):
        check_backend(BACKEND, layer(heads, kv_heads), 16, lengths, Scoring(0.25))


@pytest.mark.parametrize(
    ("dim", "value_dim"), [(4, 4), (8, 8), (12, 12), (64, 64), (80, 80), (96, 96), (128, 128), (256, 256), (192, 128)]
)
def test_head_sizes(dim: int, value_dim: int) -> None:
    check_backend(BACKEND, layer(dim=dim, value_dim=value_dim), 16, [(1, 40), (10, 12)], Scoring(dim**-0.5))


@pytest.mark.parametrize("block_size", [1, 2, 4, 8, 32, 64, 128, 256])
def test_block_sizes(block_size: int) -> None:
    check_backend(BACKEND, layer(), block_size, [(10, block_size + 15), (1, 9)], Scoring(0.25))


@pytest.mark.parametrize("window", [1, 5, 40, 1000])
@pytest.mark.parametrize("lengths", [MIXED, DECODE], ids=["mixed", "decode"])
def test_windows(lengths: list[tuple[int, int]], window: int) -> None:
    check_backend(BACKEND, layer(2, 1, dtype=torch.float32), 4, lengths, Scoring(0.25, window))


@pytest.mark.parametrize("options", [["softcap"], ["sinks"], ["window", "softcap", "sinks"]], ids="+".join)
def test_prompts_of_several_tiles(options: list[str]) -> None:
    check_backend(BACKEND, layer(3, 1), 16, [(130, 200), (1, 9), (43, 43)], scoring_with(options, 3))


@pytest.mark.usefixtures("large_gpu")
@pytest.mark.parametrize("options", [[], ["softcap", "sinks"]], ids=["plain", "softcap+sinks"])
@pytest.mark.parametrize("lengths", [[(1, 1200), (1, 3)], [(9, 260), (1, 3)]], ids=["decode", "mixed"])
def test_split_keys(lengths: list[tuple[int, int]], options: list[str]) -> None:
    check_backend(BACKEND, layer(2, 1), 16, lengths, scoring_with(options, 2))


@pytest.mark.usefixtures("large_gpu")
def test_split_keys_within_a_window() -> None:
    check_backend(BACKEND, layer(2, 1, dtype=torch.float32), 16, [(9, 500), (1, 3)], Scoring(0.25, window=270))


def test_the_grid_follows_the_work() -> None:
    def grid(num_seqs: int, num_tokens: int, max_query_len: int, multiprocessors: int) -> tuple[int, int]:
        unread = torch.empty(num_seqs, device="meta")
        batch = Batch(unread, unread, unread, unread, 16, max_query_len, 8192)
        (only,) = plan_passes(layer(32, 8, 128), batch, num_tokens, None, Gpu(multiprocessors, hopper=True))
        return only.num_tiles, only.splits

    assert grid(256, 256, 1, 132) == (256, 1)
    assert grid(4, 4, 1, 132)[1] > grid(4, 4, 1, 40)[1] > 1
    assert grid(101, 100 + 2048, 2048, 132)[0] < 200


@pytest.mark.usefixtures("large_gpu")
@pytest.mark.parametrize("options", [[], ["softcap", "sinks"], ["window"]], ids=["plain", "softcap+sinks", "window"])
def test_shared_prefix(options: list[str]) -> None:
    problem = written(layer(4, 1), 16, [(1, 257), (2, 300), (1, 270)])
    tables, scoring = problem.batch.block_tables, scoring_with(options, 4)
    tables[1:, :16] = tables[0, :16]
    expected = ReferenceBackend().attend(problem.query, problem.kv, problem.batch, scoring)
    if not scoring.window:
        tables[1:, :16] = 0  # a block of NaN: the prefix must be read once, through the first table
    batch = replace(problem.batch, shared_prefix_len=256)
    assert_close(BACKEND.attend(problem.query, problem.kv, batch, scoring), expected)


@pytest.mark.usefixtures("large_gpu")
@pytest.mark.parametrize("max_context_len", [40, 400])
@pytest.mark.parametrize("options", [[], ["window", "sinks"]], ids=["plain", "window+sinks"])
def test_padding_rows_and_a_loose_bound(options: list[str], max_context_len: int) -> None:
    problem = make_problem(BACKEND, layer(2, 1), 16, [(1, 40), (1, 7), (1, 1)])
    batch, scoring = replace(problem.batch, max_context_len=max_context_len), scoring_with(options, 2)
    batch.slots[1], batch.context_lens[1], batch.block_tables[1] = -1, 0, -1
    expected_kv = LayerKV(*(pool.clone() for pool in problem.kv))
    ReferenceBackend().write(expected_kv, problem.key, problem.value, batch)
    BACKEND.write(problem.kv, problem.key, problem.value, batch)
    torch.testing.assert_close(list(problem.kv), list(expected_kv), atol=0, rtol=0, equal_nan=True)

    actual = BACKEND.attend(problem.query, problem.kv, batch, scoring)
    batch.context_lens[1] = 1  # the reference has no padding rows
    assert_close(actual[::2], ReferenceBackend().attend(problem.query, problem.kv, batch, scoring)[::2])
    assert not actual[1].any()


def test_strided_inputs() -> None:
    problem = make_problem(BACKEND, layer(), 4, [(10, 14), (1, 6)])
    query, key, value = (
        x.transpose(0, 1).contiguous().transpose(0, 1) for x in (problem.query, problem.key, problem.value)
    )
    batch = replace(problem.batch, block_tables=problem.batch.block_tables.repeat(1, 2)[:, :4])
    BACKEND.write(problem.kv, key, value, batch)
    actual = BACKEND.attend(query, problem.kv, batch, Scoring(0.25))
    ReferenceBackend().write(problem.kv, problem.key, problem.value, batch)
    assert actual.is_contiguous()
    assert_close(actual, ReferenceBackend().attend(problem.query, problem.kv, batch, Scoring(0.25)))


def test_offsets_past_32_bits() -> None:
    problem = make_problem(BACKEND, layer(), 4, [(7, 7)])
    size = problem.kv.keys[0].numel()
    memory = torch.empty(2**31 + 2 * size, dtype=torch.float16, device=DEVICE)  # on a CPU, only touched pages exist
    shape, strides = problem.kv.keys.shape, (2**30, *problem.kv.keys.stride()[1:])
    spread = LayerKV(memory.as_strided(shape, strides), memory.as_strided(shape, strides, size))
    BACKEND.write(spread, problem.key, problem.value, problem.batch)
    ReferenceBackend().write(problem.kv, problem.key, problem.value, problem.batch)
    expected = ReferenceBackend().attend(problem.query, problem.kv, problem.batch, Scoring(0.25))
    assert_close(BACKEND.attend(problem.query, spread, problem.batch, Scoring(0.25)), expected)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_a_cuda_graph_follows_new_lengths() -> None:
    problem = written(layer(8, 2, 64), 16, [(1, 900), (1, 500)])
    arguments = problem.query, problem.kv, problem.batch, Scoring(0.125)
    BACKEND.attend(*arguments)  # compiles
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        output = BACKEND.attend(*arguments)
    problem.batch.context_lens.sub_(450)
    graph.replay()
    assert_close(output, ReferenceBackend().attend(*arguments))


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_a_device_other_than_the_current_one() -> None:
    check_backend(BACKEND, replace(layer(), device=torch.device("cuda", 1)), 16, MIXED, Scoring(0.25))
