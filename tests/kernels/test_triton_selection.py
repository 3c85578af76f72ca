"""What the self-check reaches, and what a user is told when the Triton kernels cannot be used."""

import logging
import sys
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from itertools import product
from typing import Any

import pytest
import torch

pytest.importorskip("triton")

from triton.runtime.build import compile_module_from_src

from hf_paged.errors import UnsupportedError
from hf_paged.kernels import selection
from hf_paged.kernels.interface import Batch, LayerSpec
from hf_paged.kernels.selection import select_backend, select_fusions
from hf_paged.kernels.triton import attention, runtime
from hf_paged.kernels.triton import backend as backend_module
from hf_paged.kernels.triton.backend import TritonBackend
from hf_paged.kernels.triton.fusions import TritonFusions
from hf_paged.kernels.triton.runtime import Gpu
from hf_paged.kernels.triton.tiling import plan_passes
from tests.kernels.launches import intercept, launch

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
SPEC = LayerSpec(2, 1, 16, 16, torch.float16, DEVICE)
H100, L4, T4 = Gpu(132, (9, 0), 227 * 1024), Gpu(58, (8, 9), 99 * 1024), Gpu(40, (7, 5), 64 * 1024)


@pytest.fixture(autouse=True)
def fresh_process(monkeypatch: pytest.MonkeyPatch) -> Iterator[None]:
    """Nothing has been selected or reported, and "auto" means Triton on an H100."""
    monkeypatch.setitem(selection.FASTEST, "cpu", "triton")
    monkeypatch.setattr(selection, "reported", set())
    use_gpu(monkeypatch, H100)
    select_backend.cache_clear()
    select_fusions.cache_clear()
    yield
    select_backend.cache_clear()
    select_fusions.cache_clear()


def use_gpu(monkeypatch: pytest.MonkeyPatch, gpu: Gpu) -> None:
    monkeypatch.setattr(backend_module, "describe_gpu", lambda device: gpu)


def fail_with(monkeypatch: pytest.MonkeyPatch, owner: type, method: str, error: Exception) -> None:
    def fail(*arguments: Any) -> None:
        raise error

    monkeypatch.setattr(owner, method, fail)


def assert_falls_back(caplog: pytest.LogCaptureFixture, spec: LayerSpec, words: str, to: str = "reference") -> None:
    """Layers of two shapes get a slower backend, with one line for both. Asking for Triton raises the same cause."""
    for layer in (spec, replace(spec, num_heads=4, key_dim=spec.key_dim + 16)):
        assert select_backend("auto", layer, 16).name == to
    (record,) = caplog.records
    assert (record.name, record.levelno) == ("hf_paged", logging.WARNING)
    assert words in record.getMessage()
    assert "\n" not in record.getMessage()
    with pytest.raises(UnsupportedError, match=words):
        select_backend("triton", spec, 16)


@pytest.mark.system
def test_the_check_launches_every_kernel_with_the_layers_options(monkeypatch: pytest.MonkeyPatch) -> None:
    forms = set()

    def record(kernel: Any, *where: Any, **arguments: Any) -> None:
        if mode := arguments.get("MODE"):
            forms.add((mode, "whole" if arguments["log_sums"] is None else "split"))
            assert arguments["softcap"]
            assert (arguments["sinks"] is None) == (mode == "prefix")
        else:
            forms.add(kernel.fn.__name__)
        launch(kernel, *where, **arguments)

    intercept(monkeypatch, record)
    assert select_backend("auto", SPEC, 16, softcap=True, sinks=True).name == "triton"
    attention = {*product(["decode", "ragged"], ["whole", "split"]), ("prefix", "split")}
    assert forms == {*attention, "write_kernel", "merge_kernel", "copy_kernel"}


@pytest.mark.parametrize("gpu", [H100, L4], ids=["H100", "L4"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_no_step_needs_a_form_that_the_check_misses(
    monkeypatch: pytest.MonkeyPatch, gpu: Gpu, dtype: torch.dtype
) -> None:
    use_gpu(monkeypatch, gpu)
    backend = TritonBackend()

    def forms(spec: LayerSpec, window: int | None, planner: Any, lengths: Any, shared: int) -> set[Any]:
        (query_lens, contexts), unread = zip(*lengths, strict=True), torch.empty(len(lengths), device="meta")
        batch = Batch(unread, unread, unread, unread, 16, max(query_lens), max(contexts), shared)
        plan = plan_passes(spec, batch, sum(query_lens), window, backend.tiles(spec), planner.gpu(spec))
        splits = [(one, sum(each.splits for each in passes) > 1) for passes in plan for one in passes]
        return {(one.mode, is_split, bool(one.short_len)) for one, is_split in splits}

    steps = [
        ([(1, context)] * others + [(new, context)], shared)
        for others, new, context, shared in product((0, 1, 300), (1, 2, 5, 17, 99), (100, 9000), (0, 512))
        if shared < context
    ]
    for group, kv_heads, window, block_size in product((1, 2, 4, 24, 71), (1, 8, 32), (None, 128, 4096), (1, 16, 256)):
        spec = LayerSpec(group * kv_heads, kv_heads, 128, 128, dtype, DEVICE)
        checked = set().union(*(forms(spec, window, *step) for step in backend.self_check_steps(spec, block_size)))
        assert set().union(*(forms(spec, window, backend, *step) for step in steps)) <= checked, (
            spec,
            window,
            block_size,
        )


@pytest.mark.system
@pytest.mark.sweep
@pytest.mark.parametrize("broken", ["merge_kernel", "copy_kernel", "prefix", "ragged", "softcap", "sinks"])
def test_a_broken_form_fails_the_check_with_one_line(monkeypatch: pytest.MonkeyPatch, broken: str) -> None:
    def sabotage(kernel: Any, *where: Any, **arguments: Any) -> None:
        if broken in arguments:
            arguments[broken] = None
        launch(kernel, *where, **arguments)
        if broken in (kernel.fn.__name__, arguments.get("MODE")) and "output" in arguments:
            arguments["output"].mul_(1.5)

    intercept(monkeypatch, sabotage)
    slower = "reference" if broken == "copy_kernel" else "sdpa"
    if broken == "copy_kernel":
        monkeypatch.setattr(TritonBackend, "copy_blocks", lambda *arguments: None)
    with pytest.warns(RuntimeWarning, match="^hf_paged: backend.*self-check") as caught:
        for spec in (SPEC, replace(SPEC, num_heads=1)):
            assert select_backend("auto", spec, 16, softcap=True, sinks=True).name == slower
    (message,) = (str(warning.message) for warning in caught if "hf_paged" in str(warning.message))
    assert "\n" not in message


@pytest.mark.system
@pytest.mark.skipif(DEVICE.type == "cuda", reason="it watches the interpreter")
def test_the_check_goes_round_every_loop_of_every_form(monkeypatch: pytest.MonkeyPatch) -> None:
    rounds: Counter[Any] = Counter()  # the most that one program made

    def counting(*bounds: Any) -> Iterator[Any]:
        local = sys._getframe(1).f_locals
        loop = local.get("MODE"), "whole" if local["log_sums"] is None else "split", local.get("MASKED")
        for count, start in enumerate(runtime.loop_range(*bounds), 1):
            rounds[loop] = max(rounds[loop], count)
            yield start

    monkeypatch.setattr(attention, "loop_range", counting)
    assert select_backend("auto", SPEC, 16).name == "triton"
    unmasked = [("ragged", "whole", 0), ("ragged", "split", 0), ("prefix", "split", 0)]
    masked = [(mode, parts, 1) for mode in ("ragged", "decode") for parts in ("whole", "split")]
    assert {loop for loop, count in rounds.items() if count > 1} >= {*unmasked, *masked, (None, "split", None)}


@pytest.mark.system
@pytest.mark.sweep
@pytest.mark.parametrize("fault", [{"dropout": 1e-30}, {"seed": torch.ones(1, dtype=torch.int64, device=DEVICE)}])
def test_broken_dropout_fails_the_check(monkeypatch: pytest.MonkeyPatch, fault: dict[str, Any]) -> None:
    intercept(
        monkeypatch, lambda kernel, grid, **given: launch(kernel, grid, **given | (fault if "seed" in given else {}))
    )
    with pytest.warns(RuntimeWarning, match="dropout"):
        assert select_backend("auto", SPEC, 16, dropout=True).name == "sdpa"


def test_an_old_gpu(monkeypatch: pytest.MonkeyPatch, caplog: pytest.LogCaptureFixture) -> None:
    use_gpu(monkeypatch, T4._replace(capability=(7, 0)))
    assert_falls_back(caplog, SPEC, "compute capability 7.0")


def test_a_t4_runs_float16_and_asks_for_it(monkeypatch: pytest.MonkeyPatch, caplog: pytest.LogCaptureFixture) -> None:
    use_gpu(monkeypatch, T4)
    assert select_backend("auto", SPEC, 16).name == "triton"
    assert_falls_back(caplog, replace(SPEC, dtype=torch.bfloat16), "Load the model in float16")


@pytest.mark.system
def test_too_little_shared_memory(monkeypatch: pytest.MonkeyPatch, caplog: pytest.LogCaptureFixture) -> None:
    use_gpu(monkeypatch, L4._replace(shared_memory=16 * 1024))
    assert_falls_back(caplog, replace(SPEC, key_dim=256), "shared memory", to="sdpa")


@pytest.mark.system
def test_heads_that_are_too_wide(caplog: pytest.LogCaptureFixture) -> None:
    assert_falls_back(caplog, replace(SPEC, key_dim=576), "head sizes up to 512", to="sdpa")


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"dtype": torch.float64}, "float64"),
        ({"device": torch.device("mps")}, "mps"),
        ({"device": torch.device("xpu", 0)}, "xpu"),
    ],
)
def test_unsupported_layers(caplog: pytest.LogCaptureFixture, change: dict[str, Any], words: str) -> None:
    assert_falls_back(caplog, replace(SPEC, **change), words)


@pytest.mark.system
def test_attention_and_fusions_are_lost_apart(monkeypatch: pytest.MonkeyPatch) -> None:
    with monkeypatch.context() as patch, pytest.warns(RuntimeWarning, match="the slower 'reference'"):
        fail_with(patch, TritonBackend, "write", RuntimeError("a miscompile"))
        assert (backend := select_backend("auto", SPEC, 16)).name == "reference"
        assert isinstance(select_fusions("auto", backend, SPEC, 16), TritonFusions)
    assert select_fusions("reference", backend, SPEC, 16) is None

    fail_with(monkeypatch, TritonFusions, "compile", RuntimeError("a miscompile"))
    assert (backend := select_backend("auto", SPEC, 32)).name == "triton"
    with pytest.warns(RuntimeWarning, match="fusions"):
        assert select_fusions("auto", backend, SPEC, 32) is None


def test_no_triton(monkeypatch: pytest.MonkeyPatch, caplog: pytest.LogCaptureFixture) -> None:
    for name in [name for name in sys.modules if name.startswith("hf_paged.kernels.triton.")]:
        monkeypatch.delitem(sys.modules, name)
    monkeypatch.setitem(sys.modules, "triton", None)
    monkeypatch.setattr(selection, "load_backend", selection.load_backend.__wrapped__)
    assert_falls_back(caplog, SPEC, "Triton is not installed")


def test_no_c_compiler(monkeypatch: pytest.MonkeyPatch, caplog: pytest.LogCaptureFixture, tmp_path: Any) -> None:
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    intercept(monkeypatch, lambda *_, **__: compile_module_from_src("#include <none.h>", "stub"))
    assert_falls_back(caplog, SPEC, "C compiler")


def test_asking_for_the_reference_is_not_a_fallback(caplog: pytest.LogCaptureFixture) -> None:
    assert select_backend("reference", SPEC, 16).name == "reference"
    assert not caplog.records


@pytest.mark.system
@pytest.mark.sweep
@pytest.mark.parametrize("error", [torch.OutOfMemoryError(), RuntimeError("Triton Error [CUDA]: out of memory")])
def test_running_out_of_memory_is_not_remembered(monkeypatch: pytest.MonkeyPatch, error: Exception) -> None:
    with monkeypatch.context() as patch, pytest.raises(type(error)):
        fail_with(patch, TritonBackend, "attend", error)
        select_backend("auto", SPEC, 16)
    backend = select_backend("auto", SPEC, 16)
    assert backend.name == "triton"
    with monkeypatch.context() as patch, pytest.raises(type(error)):
        fail_with(patch, TritonFusions, "compile", error)
        select_fusions("auto", backend, SPEC, 16)
    assert isinstance(select_fusions("auto", backend, SPEC, 16), TritonFusions)
