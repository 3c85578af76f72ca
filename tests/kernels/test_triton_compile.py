"""Compile and launch the Triton kernels for real GPUs, with no GPU, and inspect the machine code.

The interpreter is chosen at import, so the tests compile in a process without it. That process makes ordinary calls to
the backend over a driver that does nothing: what it compiles and launches is what a GPU would get.
"""

import json
import multiprocessing
import os
import re
import subprocess
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from itertools import accumulate, product
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import pytest
import torch

triton = pytest.importorskip("triton")

from benchmarks import host  # noqa: E402
from benchmarks.null_driver import SHARED_MEMORY, null_gpu  # noqa: E402
from hf_paged.kernels.checksum import sum_in_triton  # noqa: E402
from hf_paged.kernels.fused import FUNCTIONS  # noqa: E402
from hf_paged.kernels.interface import Batch, LayerKV, LayerSpec, Scoring  # noqa: E402
from hf_paged.kernels.triton import backend, checksum, fusions, launcher, passes, pool, sdpa, tiling  # noqa: E402
from tests.kernels import operations  # noqa: E402
from tests.kernels.test_recurrent import convolution, delta_rule  # noqa: E402
from tests.support.sweeps import SLOW, slow  # noqa: E402

pytestmark = pytest.mark.xdist_group("compiler")  # one worker sets up the module's fixture

WITH_TENSOR_CORES = [arch for arch in SHARED_MEMORY if arch >= 80]
HEAD_SIZES = (64, 128, 256, 512)
FEW_BYTES = 64  # of spills in a thread, tolerated outside the default cases


class Case(NamedTuple):
    heads: int
    kv_heads: int
    key_dim: int
    value_dim: int
    dtype: torch.dtype
    options: bool = False  # window, softcap and sinks
    block_size: int = 16

    def __str__(self) -> str:
        return " ".join(map(str, self))


LLAMA = Case(32, 8, 128, 128, torch.bfloat16)
T4_QWEN = Case(12, 2, 128, 128, torch.float16)
CASES = [
    LLAMA,
    Case(9, 3, 64, 64, torch.float16),
    Case(16, 8, 256, 256, torch.bfloat16, options=True),
    Case(12, 12, 64, 64, torch.float32),
]
NO_SPILLS = set(CASES)
if SLOW:
    CASES += [
        Case(32, 32, 80, 80, torch.float16),
        Case(32, 32, 96, 96, torch.bfloat16),
        Case(16, 16, 192, 128, torch.bfloat16),
        Case(8, 1, 256, 256, torch.bfloat16),
        Case(32, 1, 128, 128, torch.bfloat16),
        Case(71, 1, 64, 64, torch.bfloat16),
        Case(64, 8, 64, 64, torch.bfloat16, options=True),
        Case(4, 2, 12, 12, torch.float16, block_size=4),
        Case(4, 2, 4, 4, torch.float32, block_size=4),
        Case(32, 8, 128, 128, torch.float32),
        Case(16, 8, 256, 256, torch.float32, options=True),
        LLAMA._replace(options=True),
        LLAMA._replace(block_size=1),
        LLAMA._replace(block_size=256),
    ]


def empty(*shape: int, dtype: torch.dtype) -> torch.Tensor:
    return torch.empty(shape, dtype=dtype, device="meta")


def make_step(case: Case, query_lens: list[int], context_len: int) -> tuple[LayerKV, Batch]:
    """The batch's tensors are slices of one buffer, so their alignment varies with the lengths."""
    dims = case.key_dim, case.value_dim
    kv = LayerKV(*(empty(64, case.kv_heads, case.block_size, dim, dtype=case.dtype) for dim in dims))
    num_seqs, width = len(query_lens), -(-context_len // case.block_size)
    sizes = [num_seqs + 1, num_seqs, num_seqs * width, sum(query_lens)]
    starts, lens, tables, slots = torch.empty(sum(sizes), dtype=torch.int32).split(sizes)
    return kv, Batch(starts, lens, tables.view(num_seqs, width), slots, case.block_size, max(query_lens), context_len)


def run_step(case: Case, query_lens: list[int], context_len: int, shared_prefix_len: int = 0) -> None:
    kv, batch = make_step(case, query_lens, context_len)
    query, key, value = (
        empty(sum(query_lens), *shape, dtype=case.dtype)
        for shape in [(case.heads, case.key_dim), (case.kv_heads, case.key_dim), (case.kv_heads, case.value_dim)]
    )
    scoring = Scoring(0.1, 4096, 50.0, empty(case.heads, dtype=case.dtype)) if case.options else Scoring(0.1)
    if shared_prefix_len:
        scoring = replace(scoring, window=None)  # which would rule the prefix form out
    backend.TritonBackend().write(kv, key, value, batch)
    backend.TritonBackend().attend(query, kv, replace(batch, shared_prefix_len=shared_prefix_len), scoring)


def run_every_kind_of_step(case: Case) -> None:
    run_decode_steps(case)
    run_step(case, [1] * 1024 + [512], 512)
    run_step(case, [32], 8192)
    kv, _ = make_step(case, [1], 1)
    for count in (1, 3, 16):
        backend.TritonBackend().copy_blocks([kv] * count, *torch.zeros(2, count, dtype=torch.int64))


def run_decoder_blocks(case: Case) -> None:
    forms = fusions.TritonFusions(backend.TritonBackend(), case.dtype)
    kv, batch = make_step(case, [1] * 3, 100)
    for extras in (False, True):
        make = operations.Maker(case.dtype, 3, "meta")
        output = make.blocks(4096, 14336, LayerSpec(*case[:5], make.device), extras)
        make.compile(forms, output)(operations.step_on([kv, kv], batch))


def run_other_operations(case: Case) -> None:
    forms = fusions.TritonFusions(backend.TritonBackend(), case.dtype)
    # With no tensor cores, many rows go to PyTorch.
    counts = (3, 300) if backend.describe_gpu(torch.device("meta")).has_tensor_cores else (3,)
    for count, transposed in product(counts, (False, True)):
        make = operations.Maker(case.dtype, count, "meta")
        outputs = operations.both_projections_of_experts(make, transposed, (2048, 768))
        outputs += [operations.every_function(make, function) for function in FUNCTIONS]
        outputs += operations.products_with_adapters(make, 2048)
        make.compile(forms, *outputs, *operations.every_norm(make), *operations.every_combination(make))()


def run_decode_steps(case: Case) -> None:
    run_step(case, [1] * 1024, 512)
    run_step(case, [1], 8192)
    run_step(case, [1] * 64, 1024, shared_prefix_len=512)


def run_sdpa(case: Case) -> None:
    kv, batch = make_step(case, [1] * 3, 100)
    kv = LayerKV(*(torch.zeros_like(pool, device="cpu") for pool in kv))
    sdpa.SdpaBackend().attend(torch.zeros(3, case.heads, case.key_dim, dtype=case.dtype), kv, batch, Scoring(0.1))


def run_states(case: Case) -> None:
    for dtype in (case.dtype, torch.float32):
        pool, slots = empty(8, 32, 128, 128, dtype=dtype), empty(3, dtype=torch.int32)
        states = backend.TritonBackend().read_states(LayerKV(pool, pool), slots)
        backend.TritonBackend().write_states(LayerKV(pool, pool), slots, states)


def run_recurrences(case: Case) -> None:
    """Of Qwen3.5's sizes."""
    forms, (_, batch) = fusions.TritonFusions(backend.TritonBackend(), case.dtype), make_step(case, [1] * 3, 100)
    for operation in (convolution(8192, 4, True, case.dtype, "meta"), delta_rule(16, 32, 128, 128)):
        states = empty(8, *operation.state_shape, dtype=torch.float32)
        segment = forms.compile([operation], [operation.output], states.device)
        inputs = [empty(3, rows.width, dtype=case.dtype) for rows in segment.inputs]
        segment(inputs, 3, operations.step_on([LayerKV(states, states)], batch))


def run_with_dropout(case: Case) -> None:
    for query_len in (1, 300):
        kv, batch = make_step(case, [query_len], 512)
        query = empty(query_len, case.heads, case.key_dim, dtype=case.dtype)
        backend.TritonBackend().attend(query, kv, batch, Scoring(0.1, dropout=0.1))


def run_compact_layouts(case: Case, layouts: Any = ((True, False), (False, True), (True, True))) -> None:
    """A latent layer has DeepSeek's sizes."""
    for (is_latent, is_int8), query_len in product(layouts, (1, 300)):
        own = Case(16, 1, 64, 512, case.dtype) if is_latent else case
        spec, kernels = LayerSpec(*own[:5], torch.device("meta"), is_latent, is_int8), backend.TritonBackend()
        kv = LayerKV(*(empty(64, *shape, dtype=dtype) for shape, dtype in kernels.layout(spec, own.block_size)))
        shapes = (own.heads, spec.query_dim), (own.kv_heads, own.key_dim), (own.kv_heads, own.value_dim)
        query, key, value = (empty(query_len, *shape, dtype=own.dtype) for shape in shapes)
        kernels.write(kv, key, value, batch := make_step(own, [query_len], 512)[1])
        kernels.attend(query, kv, batch, Scoring(0.1))


def run_one_compact_layout(case: Case) -> None:
    run_compact_layouts(case, [(True, True)])


def run_checksum(case: Case) -> None:
    sum_in_triton([empty(3 << 20, dtype=torch.int32), empty(5, dtype=torch.int32)])


def describe(kernel: Any) -> dict[str, Any]:
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        Path(file.name).write_bytes(kernel.asm["cubin"])
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True)
    resources = dict(re.findall(r"(\w+):(\d+)", usage))
    ptx = kernel.asm["ptx"]
    return {
        "kernel": kernel.name,
        "registers": int(resources["REG"]),
        "spilled": int(resources["STACK"]),
        "shared": kernel.metadata.shared,
        "product": "wgmma" if "wgmma.mma_async" in ptx else "mma" if "mma.sync" in ptx else None,
        "pipelined": "cp.async" in ptx,
        "vectorized": "st.global.v4" in ptx,
    }


def run_largest_tiles(case: Case) -> None:
    """The forms that need the most shared memory. Only the widest heads bring the others near the limit."""
    run_step(case, [32], 8192)
    if case.key_dim == max(HEAD_SIZES):
        run_step(case, [1], 8192)
        run_step(case._replace(dtype=torch.float32), [1], 8192)


def run_other_lengths(case: Case) -> None:
    for num_seqs in (1, 2, 3, 16, 17, 200):
        for longest_query in (1, 2, 16, 333):
            for context_len in accumulate([longest_query, 15, 1, 700, 30000]):
                run_step(case, [1] * (num_seqs - 1) + [longest_query], context_len, context_len // 32 * 16)


def forget_launchers() -> None:
    """They hold the kernels of the last architecture."""
    for kept in (
        backend._launcher,
        backend._writer,
        passes._attention,
        passes._merge,
        sdpa._gather,
        checksum._launcher,
    ):
        kept.cache_clear()


def compile_for(arch: int, case: Case, *works: Callable[[Case], None]) -> list[dict[str, Any]]:
    """Describe each distinct kernel, with the work that first needed it."""
    kernels, launch = {}, launcher.Launcher._launch_through_triton

    def note(self: launcher.Launcher, grid: launcher.Grid, first: dict[str, Any]) -> Any:
        compiled, arguments = launch(self, grid, first), first | self._constants
        if compiled not in kernels:
            kernels[compiled] = {"work": work.__name__, "mode": arguments.get("MODE"), **describe(compiled)}
        if "MODE" in arguments:
            tile = tiling.Tile(*(arguments[name] for name in ("TILE_ROWS", "TILE_KEYS", "num_warps", "num_stages")), 1)
            sizes = (arguments[name] for name in ("HEADS", "KV_HEADS", "KEY_DIM", "VALUE_DIM"))
            layout = arguments["IS_LATENT"], arguments["scale_block_stride"] is not None
            spec = LayerSpec(*sizes, arguments["query"].dtype, arguments["query"].device, *layout)
            bound = tiling.shared_bytes(tile, spec, backend.TritonBackend().gpu(spec))
            kernels[compiled] |= {"tile": tile[:4], "bound": bound}
        return compiled

    forget_launchers()
    with null_gpu(arch) as gpu, mock.patch.object(launcher.Launcher, "_launch_through_triton", note):
        for work in works:
            counts = [gpu.launches]
            for _ in range(2):  # the second time, from the kernels that were kept
                work(case)
                counts.append(gpu.launches)
            assert counts[2] - counts[1] == counts[1] - counts[0] > 0
    return list(kernels.values())


Compiler = Callable[..., list[dict[str, Any]]]


@pytest.fixture(scope="module")
def process() -> Iterator[ProcessPoolExecutor]:
    """One that has no interpreter."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        with mock.patch.dict(os.environ, TRITON_INTERPRET="0", TRITON_DISABLE_LINE_INFO="1"):
            process.submit(os.getpid).result()  # starts the process
        yield process


@pytest.fixture
def compiler(process: ProcessPoolExecutor) -> Compiler:
    """With `pytest -s`, each kernel is printed."""

    def compile_and_print(arch: int, case: Case, *works: Callable[[Case], None]) -> list[dict[str, Any]]:
        kernels = process.submit(compile_for, arch, case, *works).result()
        for kernel in kernels:
            print(json.dumps({"arch": arch, "case": str(case), **kernel}))
        return kernels

    return compile_and_print


def assert_all_fit(kernels: list[dict[str, Any]], arch: int) -> None:
    assert kernels
    for kernel in kernels:
        assert kernel["shared"] <= kernel.get("bound", SHARED_MEMORY[arch]) <= SHARED_MEMORY[arch], kernel


@pytest.mark.sweep
@pytest.mark.parametrize("case", CASES, ids=str)
@pytest.mark.parametrize("arch", [80, 90])
def test_the_machine_code(compiler: Compiler, arch: int, case: Case) -> None:
    kernels = compiler(arch, case, run_every_kind_of_step, *([run_other_lengths] if case == LLAMA else []))
    assert_all_fit(kernels, arch)
    assert {kernel["mode"] for kernel in kernels} >= {None, "ragged"}  # the largest groups have no other form
    for kernel in kernels:
        assert kernel["spilled"] <= (0 if case in NO_SPILLS else FEW_BYTES), kernel
        if case.dtype == torch.float32:
            assert kernel["product"] is None, f"tensor cores would round to TF32: {kernel}"
        elif kernel["mode"]:
            assert kernel["product"] == ("wgmma" if arch == 90 and kernel["mode"] != "decode" else "mma")
            assert kernel["pipelined"], kernel
    if case == LLAMA:
        assert Counter(kernel["mode"] for kernel in kernels) == {"decode": 2, "ragged": 2, "prefix": 1, None: 3}
        assert all(kernel["vectorized"] for kernel in kernels if kernel["kernel"] in ("write_kernel", "copy_kernel"))
        assert all(kernel["work"] != "run_other_lengths" for kernel in kernels), "new lengths caused a compilation"


@pytest.mark.sweep
@pytest.mark.parametrize("arch", WITH_TENSOR_CORES)
def test_latents_and_int8_fit(compiler: Compiler, arch: int) -> None:
    kernels = compiler(arch, LLAMA, run_compact_layouts)
    assert_all_fit(kernels, arch)
    assert all(kernel["spilled"] <= FEW_BYTES for kernel in kernels), kernels


def test_on_each_triton_every_kernel_compiles_and_launches(compiler: Compiler) -> None:
    works = run_every_kind_of_step, run_decoder_blocks, run_other_operations, run_states, run_sdpa, run_with_dropout
    kernels = compiler(90, LLAMA, *works, run_recurrences, run_one_compact_layout, run_checksum)
    assert_all_fit(kernels, 90)
    sources = "".join(path.read_text() for path in Path(backend.__file__).parent.glob("*.py"))
    assert {kernel["kernel"] for kernel in kernels} == set(re.findall(r"^def (\w+_kernel)\(", sources, re.MULTILINE))
    assert_all_fit(compiler(75, T4_QWEN, run_decode_steps, run_decoder_blocks), 75)


def count_launches() -> dict[str, dict[str, float]]:
    with null_gpu() as gpu:
        forget_launchers()
        return host.eager(gpu, rounds=1)


def test_on_each_triton_a_forward_of_32_layers_takes_few_launches(process: ProcessPoolExecutor) -> None:
    assert 32 * 12 <= process.submit(count_launches).result()["hf_paged"]["launches"] <= 430


def kernels_for_varied_arguments() -> list[bool]:
    """For each launch, whether the launcher ran the very kernel that Triton would have."""
    tensors = [torch.empty(64, dtype=dtype)[start:] for dtype in (torch.half, torch.float) for start in (0, 1)]
    agrees, ran, run = [], [], triton.compiler.CompiledKernel.run
    spy = property(lambda self: ran.append(self) or run.fget(self))
    with null_gpu(), mock.patch.object(triton.compiler.CompiledKernel, "run", spy):
        states = launcher.Launcher(
            pool.states_kernel, torch.device("cpu"), ALIGNED=True, WRITES=False, SIZE=64, TILE=64
        )
        for tensor, stride in list(product(tensors, (3, 1, 16, 0, 1 << 32, 17))) * 2:
            first = {"addresses": torch.zeros(2).long(), "slots": torch.zeros(1).int(), "states": tensor}
            states((1, 1, 1), **first, block_stride=stride)
            agrees.append(ran[-1] is states._launch_through_triton((1, 1, 1), first | {"block_stride": stride}))
    return agrees


def test_on_each_triton_a_kept_kernel_is_the_one_that_triton_would_choose(process: ProcessPoolExecutor) -> None:
    assert set(process.submit(kernels_for_varied_arguments).result()) == {True}


def test_moving_states(compiler: Compiler) -> None:
    kernels = compiler(90, LLAMA, run_states)
    assert len(kernels) == 4 and all(kernel["vectorized"] and not kernel["spilled"] for kernel in kernels)


@pytest.mark.parametrize("arch", [80, 90, pytest.param(86, marks=slow), pytest.param(120, marks=slow)])
def test_the_fusions(compiler: Compiler, arch: int) -> None:
    kernels = compiler(arch, LLAMA, run_decoder_blocks, run_other_operations, run_recurrences)
    assert_all_fit(kernels, arch)
    assert not any(kernel["spilled"] for kernel in kernels)
    assert all(kernel["product"] for kernel in kernels if kernel["kernel"] in ("experts_kernel", "products_kernel"))


@pytest.mark.parametrize("case", [T4_QWEN, CASES[1]], ids=str)
def test_float16_on_a_t4(compiler: Compiler, case: Case) -> None:
    kernels = compiler(75, case, run_decode_steps, *([run_decoder_blocks, run_other_operations] * (case == T4_QWEN)))
    assert_all_fit(kernels, 75)
    assert {kernel["mode"] for kernel in kernels} == {None, "decode", "prefix"}
    assert not any(kernel["spilled"] for kernel in kernels)


def test_gathering_for_sdpa(compiler: Compiler) -> None:
    (kernel,) = compiler(90, LLAMA, run_sdpa)
    assert kernel["vectorized"] and not kernel["spilled"]


def test_attention_with_dropout(compiler: Compiler) -> None:
    assert_all_fit(compiler(90, LLAMA, run_with_dropout), 90)


@pytest.mark.parametrize("head_size", HEAD_SIZES)
@pytest.mark.parametrize("arch", WITH_TENSOR_CORES)
def test_the_largest_tiles_fit(compiler: Compiler, arch: int, head_size: int) -> None:
    case = LLAMA._replace(key_dim=head_size, value_dim=head_size)
    assert_all_fit(compiler(arch, case, run_largest_tiles), arch)


@pytest.mark.skipif(not SLOW, reason="set HF_PAGED_SLOW_TESTS=1")
@pytest.mark.parametrize("arch", WITH_TENSOR_CORES)
@pytest.mark.parametrize("head_size", HEAD_SIZES)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float16], ids=str)
def test_every_form_fits(compiler: Compiler, arch: int, head_size: int, dtype: torch.dtype) -> None:
    for options in (False, True):
        case = Case(32, 8, head_size, head_size, dtype, options)
        kernels = compiler(arch, case, run_every_kind_of_step, *([] if options else [run_decoder_blocks]))
        assert {kernel["mode"] for kernel in kernels} == {None, "decode", "ragged", "prefix"}
        assert_all_fit(kernels, arch)
