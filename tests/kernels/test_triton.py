"""The Triton backend against dense attention: on CUDA where there is one, and in the interpreter otherwise."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import pytest
import torch
from torch import Tensor

pytest.importorskip("triton")

from triton.runtime.errors import OutOfResources

from hf_paged.kernels.conformance import TOLERANCE, Problem, check_backend, check_copy, make_problem, with_addresses
from hf_paged.kernels.interface import Backend, Batch, LayerKV, LayerSpec, Scoring
from hf_paged.kernels.reference import ReferenceBackend
from hf_paged.kernels.triton import backend as backend_module
from hf_paged.kernels.triton.backend import TritonBackend
from hf_paged.kernels.triton.runtime import Gpu
from hf_paged.kernels.triton.tiling import Pass, choose_tiles, plan_passes, shared_bytes
from tests.kernels.launches import intercept, launch

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
DTYPES = [torch.float32, torch.float16, torch.bfloat16]
BACKEND = TritonBackend()
H100 = Gpu(132, (9, 0), 227 * 1024)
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
    monkeypatch.setattr(backend_module, "describe_gpu", lambda device: H100)


@pytest.fixture
def launches(monkeypatch: pytest.MonkeyPatch) -> list[tuple[Any, tuple[int, ...], dict[str, Any]]]:
    """The kernel, the grid and the arguments of each launch."""
    made = []

    def record(kernel: Any, grid: tuple[int, ...], **arguments: Any) -> None:
        made.append((kernel, grid, arguments))
        launch(kernel, grid, **arguments)

    intercept(monkeypatch, record)
    return made


def plan(query_lens: list[int], gpu: Gpu = H100, host: bool = False) -> list[Pass]:
    """The passes for Llama-8B's heads. The batch's device tensors cannot be read."""
    spec, unread = layer(32, 8, 128), torch.empty(len(query_lens), device="meta")
    batch = Batch(unread, unread, unread, unread, 16, max(query_lens), 8192)
    if host:
        batch = replace(batch, host=replace(batch, query_starts=torch.tensor([0, *query_lens]).cumsum(0)))
    merged = plan_passes(spec, batch, sum(query_lens), None, choose_tiles(spec, gpu), gpu)
    return [one for passes in merged for one in passes]


def test_supported_layers() -> None:
    assert all(BACKEND.supports(layer(dtype=dtype)) for dtype in DTYPES)
    assert not BACKEND.supports(layer(dtype=torch.float64))
    assert not BACKEND.supports(replace(layer(), device=torch.device("meta")))
    assert BACKEND.supports(layer(dim=512))
    assert not BACKEND.supports(layer(dim=576, value_dim=512))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_tiles_follow_shared_memory(dtype: torch.dtype) -> None:
    spec = layer(32, 8, 256, dtype=dtype)
    for kibibytes in (227, 163, 99, 64, 52):
        gpu = H100._replace(shared_memory=kibibytes * 1024)
        assert all(shared_bytes(tile, spec, gpu) <= gpu.shared_memory for tile in choose_tiles(spec, gpu))
    assert choose_tiles(spec, H100._replace(shared_memory=16 * 1024)) is None


def test_a_refused_tile_is_replaced_for_good(monkeypatch: pytest.MonkeyPatch) -> None:
    refused, most_rows = [], 32

    def refuse(kernel: Any, grid: tuple[int, ...], **arguments: Any) -> None:
        if "MODE" in arguments and arguments["TILE_ROWS"] > most_rows:
            refused.append(arguments["TILE_ROWS"])
            raise OutOfResources(2, 1, "shared memory")
        launch(kernel, grid, **arguments)

    intercept(monkeypatch, refuse)
    backend = TritonBackend()
    check_backend(backend, layer(), 16, MIXED, Scoring(0.25))
    assert refused
    refused.clear()
    check_backend(backend, layer(), 16, MIXED, Scoring(0.25))
    assert not refused
    most_rows = 0
    with pytest.raises(OutOfResources):
        check_backend(backend, layer(), 16, MIXED, Scoring(0.25))


@pytest.mark.sweep
@pytest.mark.parametrize("lengths", [MIXED, DECODE], ids=["mixed", "decode"])
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_dtypes(dtype: torch.dtype, lengths: list[tuple[int, int]]) -> None:
    check_backend(BACKEND, layer(dtype=dtype), 16, lengths, Scoring(0.25))


@pytest.mark.sweep
@pytest.mark.parametrize(("heads", "kv_heads"), [(2, 2), (9, 3), (7, 1), (24, 1), (71, 1)])
def test_head_groups(heads: int, kv_heads: int) -> None:
    for lengths in ([(1, 20), (21, 30)], [(1, 20), (1, 3)]):
        check_backend(BACKEND, layer(heads, kv_heads), 16, lengths, Scoring(0.25))


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("dim", "value_dim"),
    [(4, 4), (8, 8), (12, 12), (64, 64), (80, 80), (96, 96), (128, 128), (256, 256), (192, 128), (512, 512)],
)
def test_head_sizes(dim: int, value_dim: int) -> None:
    check_backend(BACKEND, layer(dim=dim, value_dim=value_dim), 16, [(1, 40), (10, 12)], Scoring(dim**-0.5))


@pytest.mark.sweep
@pytest.mark.parametrize("block_size", [1, 2, 4, 8, 32, 64, 128, 256])
def test_block_sizes(block_size: int) -> None:
    check_backend(BACKEND, layer(), block_size, [(10, block_size + 15), (1, 9)], Scoring(0.25))


@pytest.mark.sweep
@pytest.mark.parametrize("window", [1, 5, 40, 1000])
@pytest.mark.parametrize("lengths", [MIXED, DECODE], ids=["mixed", "decode"])
def test_windows(lengths: list[tuple[int, int]], window: int) -> None:
    check_backend(BACKEND, layer(2, 1, dtype=torch.float32), 4, lengths, Scoring(0.25, window))


@pytest.mark.sweep
@pytest.mark.parametrize("options", [["softcap"], ["sinks"], ["window", "softcap", "sinks"]], ids="+".join)
def test_prompts_of_several_tiles(options: list[str]) -> None:
    check_backend(BACKEND, layer(3, 1), 16, [(130, 200), (1, 9), (43, 43)], scoring_with(options, 3))


@pytest.mark.sweep
@pytest.mark.usefixtures("large_gpu")
@pytest.mark.parametrize("options", [[], ["softcap", "sinks"]], ids=["plain", "softcap+sinks"])
@pytest.mark.parametrize("lengths", [[(1, 1200), (1, 3)], [(9, 260), (1, 3)]], ids=["decode", "mixed"])
def test_split_keys(lengths: list[tuple[int, int]], options: list[str]) -> None:
    check_backend(BACKEND, layer(2, 1), 16, lengths, scoring_with(options, 2))


@pytest.mark.usefixtures("large_gpu")
def test_split_keys_within_a_window() -> None:
    check_backend(BACKEND, layer(2, 1, dtype=torch.float32), 16, [(9, 500), (1, 3)], Scoring(0.25, window=270))


def test_the_grid_follows_the_work() -> None:
    assert [(one.num_tiles, one.splits) for one in plan([1] * 256)] == [(256, 1)]
    assert plan([1] * 4)[0].splits > plan([1] * 4, H100._replace(multiprocessors=40))[0].splits > 1
    assert plan([1] * 100 + [2048])[0].num_tiles < 200


def test_a_mixed_step_has_a_decode_pass_when_it_may_need_one() -> None:
    for host in (False, True):
        assert [(one.mode, one.tile.rows) for one in plan([1, 2048], host=host)] == [("ragged", 128), ("decode", 16)]
        assert [one.mode for one in plan([2048, 2048], host=host)] == ["ragged"]
    assert [one.mode for one in plan([2048, 100, 100], host=True)] == ["ragged"]
    assert plan([1] + [512] * 99, host=True)[1].splits > plan([1] * 99 + [512], host=True)[1].splits


@pytest.mark.sweep
@pytest.mark.parametrize("options", [[], ["window", "softcap", "sinks"]], ids=["plain", "window+softcap+sinks"])
@pytest.mark.parametrize("context", [60, 300], ids=["whole", "split"])
def test_each_row_of_a_mixed_step_belongs_to_one_pass(
    monkeypatch: pytest.MonkeyPatch, launches: list[Any], context: int, options: list[str]
) -> None:
    monkeypatch.setattr(backend_module, "describe_gpu", lambda device: H100._replace(multiprocessors=4))
    lengths = [(5, 9), (1, context), (40, 45), (4, context - 20), (2, 2)]  # the decode tile holds 4 tokens
    scoring = replace(scoring_with(options, 4), window=280 if options else None)
    check_backend(BACKEND, layer(4, 1), 16, lengths, scoring)

    problem = written(layer(4, 1), 16, lengths)
    launches.clear()
    output = BACKEND.attend(problem.query, problem.kv, problem.batch, scoring)
    ragged, *decode = launches
    assert len(decode) == (1 if context == 60 else 2)
    short = [new <= 4 for new, _ in lengths for _ in range(new)]
    for again, expected in (([ragged], [not is_short for is_short in short]), (decode, short)):
        output.fill_(torch.nan)
        for kernel, grid, arguments in again:
            launch(kernel, grid, **arguments)
        assert output.isfinite().flatten(1).any(1).tolist() == expected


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


@pytest.mark.usefixtures("large_gpu")
def test_the_same_launches_follow_a_pool_that_has_moved(launches: list[Any]) -> None:
    problem = make_problem(BACKEND, layer(2, 1), 16, [(1, 300), (1, 20)])
    old, batch = problem.kv, problem.batch
    expected = LayerKV(*(pool.clone() for pool in old))
    moved = with_addresses(*(pool.new_empty_strided(pool.shape, pool.stride()).copy_(pool) for pool in old))
    sources, targets = batch.block_tables[0, :1].long(), batch.block_tables[1, :1].long()

    def step(backend: Backend, kv: LayerKV) -> Tensor:
        backend.copy_blocks([kv], sources, targets)
        backend.write(kv, problem.key, problem.value, batch)
        return backend.attend(problem.query, kv, batch, Scoring(0.25))

    output = step(BACKEND, old)
    for tensor in (output, *old):
        tensor.fill_(torch.nan)
    old.addresses.copy_(moved.addresses)
    launches[0][2]["addresses"].copy_(moved.addresses)  # a graph would replay the concatenation that made this
    for kernel, grid, arguments in launches:
        launch(kernel, grid, **arguments)

    assert_close(output, step(ReferenceBackend(), expected))
    torch.testing.assert_close(list(moved), list(expected), atol=0, rtol=0, equal_nan=True)
    assert all(pool.isnan().all() for pool in old)


def test_alignment_is_claimed_only_where_it_holds(launches: list[Any]) -> None:
    check_backend(BACKEND, layer(1, 1, dim=8), 1, [(3, 5)], Scoring(0.25))
    check_backend(BACKEND, layer(1, 1, dim=6), 1, [(3, 5)], Scoring(0.25))  # the values start 12 bytes in
    assert [arguments["ALIGNED"] for _, _, arguments in launches] == [True, True, False, False]


def test_a_pool_of_another_dtype_is_refused() -> None:
    problem = make_problem(BACKEND, layer(), 4, [(3, 3)])
    with pytest.raises(ValueError, match="float32"):
        BACKEND.write(problem.kv, problem.key.float(), problem.value, problem.batch)
    with pytest.raises(ValueError, match="float32"):
        BACKEND.attend(problem.query.float(), problem.kv, problem.batch, Scoring(0.25))


def test_copying_blocks_takes_one_launch_for_each_shape(launches: list[Any]) -> None:
    specs = [layer(), layer(dim=192, value_dim=72), layer(), layer(1, 1, 3, dtype=torch.float32), layer()]
    kvs = [written(spec, 16, [(1, 70)]).kv for spec in specs]
    kvs[2].keys.neg_()
    kvs[4] = LayerKV(*kvs[4])  # with no table of addresses
    expected = [LayerKV(*(pool.clone() for pool in kv)) for kv in kvs]
    sources, targets = torch.tensor([[2, 0], [2, 4], [5, 1]], device=DEVICE).unbind(1)
    ReferenceBackend().copy_blocks(expected, sources, targets)
    launches.clear()
    BACKEND.copy_blocks(kvs, sources, targets)
    BACKEND.copy_blocks(kvs, sources[:0], targets[:0])
    assert len(launches) == len({(pool.shape[1:], pool.stride(0)) for kv in kvs for pool in kv})
    for actual, wanted in zip(kvs, expected, strict=True):
        torch.testing.assert_close(list(actual), list(wanted), atol=0, rtol=0, equal_nan=True)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_copying_blocks_in_each_dtype(dtype: torch.dtype) -> None:
    check_copy(BACKEND, layer(dim=8, value_dim=24, dtype=dtype), 4)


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
    BACKEND.copy_blocks([spread], *torch.tensor([[2], [0]], device=DEVICE))
    for pool in spread:
        torch.testing.assert_close(pool[0], pool[2], atol=0, rtol=0, equal_nan=True)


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


@pytest.mark.parametrize("shape", [(3, 7), (2, 40, 64)])
def test_states_move_between_the_pool_and_rows(shape: tuple[int, ...]) -> None:
    pool, new = torch.randn(5, *shape, device=DEVICE), torch.randn(3, *shape, device=DEVICE)
    kv, before = with_addresses(pool, pool), pool.clone()
    slots = torch.tensor([3, -1, 1], dtype=torch.int32, device=DEVICE)
    assert torch.equal(BACKEND.read_states(kv, slots), torch.stack([pool[3], pool[0] * 0, pool[1]]))
    BACKEND.write_states(kv, slots, new)
    assert torch.equal(pool, torch.stack([before[0], new[2], before[2], new[0], before[4]]))
