"""Chooses the backend for a layer. A tuned one must first agree with the reference on this machine."""

import functools
import importlib
import logging
import textwrap
import traceback
import warnings
from contextlib import nullcontext
from dataclasses import replace
from typing import TYPE_CHECKING, cast

import llvmlite.binding
import torch

from hf_paged.errors import UnsupportedError, is_out_of_memory
from hf_paged.kernels.conformance import check_backend, check_copy, check_dropout, check_fusions, check_sampling_kernel
from hf_paged.kernels.draws import OwnGenerator
from hf_paged.kernels.interface import Backend, LayerSpec, Scoring
from hf_paged.kernels.segments import Fusions

if TYPE_CHECKING:
    from hf_paged.kernels.triton.backend import TritonBackend

# Imported on demand: each brings a compiler with it.
BACKENDS = {
    "cpu": "cpu.backend:CpuBackend",
    "triton": "triton.backend:TritonBackend",
    "sdpa": "triton.sdpa:SdpaBackend",
    "flex": "flex:FlexBackend",
    "virtual": "virtual:VirtualBackend",
    "reference": "reference:ReferenceBackend",
}
FUSIONS = {"cpu": "cpu.fusions:CpuFusions", "triton": "triton.fusions:TritonFusions"}
FASTEST = {"cpu": "cpu", "cuda": "triton"}  # by device type

logger = logging.getLogger("hf_paged")
reported: set[str] = set()  # the causes of a fallback that this process has told its user of


def _load(path: str) -> type:
    module, name = path.split(":")
    return getattr(importlib.import_module(f"hf_paged.kernels.{module}"), name)


@functools.cache
def load_backend(name: str) -> Backend:
    try:
        return _load(BACKENDS[name])()
    except (ImportError, OSError, RuntimeError) as error:
        raise UnsupportedError(f"backend={name!r} cannot run here: {error}. Use backend='auto'") from error


@functools.cache
def select_backend(
    wanted: str,
    spec: LayerSpec,
    block_size: int,
    window: int | None = None,
    softcap: bool = False,
    sinks: bool = False,
    dropout: bool = False,
) -> Backend:
    """`window` and what follows are the layer's, so that the check runs the kernels that the layer will."""
    name = FASTEST.get(spec.device.type) if wanted == "auto" else wanted
    if name is None:
        cause = f"there are no paged kernels for {spec.device.type} devices. Move the model to a CUDA GPU or the CPU"
        return _fall_back("reference", cause)
    if name not in FASTEST.values():
        if not load_backend(name).supports(spec):
            raise UnsupportedError(f"backend={name!r} does not run {spec.dtype} on {spec.device}. Use backend='auto'")
        return load_backend(name)

    scoring = _scoring(spec, window, softcap, sinks, dropout)
    if (obstacle := _obstacle(name, spec, block_size, scoring)) is None:
        return load_backend(name)
    if wanted != "auto" and isinstance(obstacle, str):
        raise UnsupportedError(f"backend={name!r} cannot run here: {obstacle}, or use backend='auto'")
    if wanted != "auto" and isinstance(obstacle, UnsupportedError):
        raise obstacle
    slower = "sdpa" if name == "triton" and _obstacle("sdpa", spec, block_size, scoring) is None else "reference"
    if isinstance(obstacle, str):
        return _fall_back(slower, obstacle)
    warn_once(f"backend {name!r} failed its self-check, so attention uses the slower {slower!r}", spec.device, obstacle)
    return load_backend(slower)


@functools.cache
def select_fusions(wanted: str, backend: Backend, spec: LayerSpec, block_size: int) -> Fusions | None:
    """Triton's go with any attention. The CPU's are built into one program with their own."""
    name = FASTEST.get(spec.device.type) if wanted == "auto" else wanted
    if name not in FUSIONS or (name == "cpu" and backend.name != name):
        return None
    try:
        if name == "triton" and cast("TritonBackend", load_backend(name)).why_no_kernels(spec):
            return None
        fusions = _fusions(name, backend, spec.dtype)
        with torch.autocast(spec.device.type, enabled=False):
            check_fusions(fusions, spec, block_size)
    except Exception as error:
        if is_out_of_memory(error):
            raise
        if _missing_software(error) is None:  # of which the choice of attention has told
            warn_once(f"the fusions of backend {name!r} failed their self-check, and are off", spec.device, error)
        return None
    return fusions


@functools.cache
def _fusions(name: str, backend: Backend, dtype: torch.dtype) -> Fusions:
    return _load(FUSIONS[name])(backend, dtype)


def _obstacle(name: str, spec: LayerSpec, block_size: int, scoring: Scoring) -> str | Exception | None:
    """Why a tuned backend cannot serve a layer: a cause with its remedy, or the error of its self-check."""
    try:
        if cause := _why_unsupported(name, spec):
            return cause
        with (
            torch.autocast(spec.device.type, enabled=False),
            OwnGenerator() if scoring.dropout else nullcontext(),
            torch._C.DisableTorchFunction(),  # the probe has a mode on that takes dropout out
        ):
            _self_check(name, spec, block_size, scoring)
    except Exception as error:
        if is_out_of_memory(error):
            raise
        return _missing_software(error) or error
    return None


def _why_unsupported(name: str, spec: LayerSpec) -> str | None:
    backend = load_backend(name)
    if name != "cpu":
        return cast("TritonBackend", backend).why_unsupported(spec)
    try:
        llvmlite.binding.check_jit_execution()
    except OSError:  # the first call of a kernel would end the process
        return "this process may not make memory executable. Allow that, as with MemoryDenyWriteExecute=no in systemd"
    if backend.supports(spec):
        return None
    return (
        f"the CPU kernels do not run {spec.dtype} on this {spec.device.type} device. "
        "Load the model in float32 or bfloat16 on an x86-64 or ARM64 CPU"
    )


def _scoring(spec: LayerSpec, window: int | None, softcap: bool, sinks: bool, dropout: bool) -> Scoring:
    """A cap and sinks that change a random problem's result by far more than the tolerance. Dropout changes nothing."""
    logits = torch.linspace(4, 1, spec.num_heads, device="cpu").to(spec.dtype).to(spec.device) if sinks else None
    return Scoring(spec.query_dim**-0.5, window, 1.5 if softcap else None, logits, 1e-30 if dropout else 0.0)


def _self_check(name: str, spec: LayerSpec, block_size: int, scoring: Scoring) -> None:
    backend = load_backend(name)
    for planner, lengths, shared in backend.self_check_steps(spec, block_size):
        longest = max(context for _, context in lengths)
        window = scoring.window and min(scoring.window, max(longest * 4 // 5, 1))  # a wider one would hide nothing
        check_backend(planner, spec, block_size, lengths, replace(scoring, window=window), shared)
        if scoring.dropout and not shared:
            check_dropout(planner, spec, block_size, lengths[0][0], scoring)
    check_copy(backend, spec, block_size)
    check_sampling_kernel(backend, spec)


def _missing_software(error: Exception) -> str | None:
    """What to install, if that is all that the error says."""
    if isinstance(error.__cause__, ModuleNotFoundError) and error.__cause__.name == "triton":
        return "Triton is not installed. Run `pip install triton` on Linux, or in WSL on Windows"
    modules = {frame.f_globals.get("__name__") for frame, _ in traceback.walk_tb(error.__traceback__)}
    if "triton.runtime.build" in modules or "Failed to find C compiler" in str(error):
        return (
            "Triton cannot build its launcher, which needs a C compiler and Python's headers. "
            "Install them, as with `apt install gcc python3-dev`"
        )
    return None


def _fall_back(name: str, cause: str) -> Backend:
    if cause not in reported:
        reported.add(cause)
        logger.warning("hf_paged: attention uses the slower %r backend, because %s.", name, cause)
    return load_backend(name)


def warn_once(failure: str, device: torch.device, error: Exception) -> None:
    if failure in reported:
        return
    detail = textwrap.shorten(f"{type(error).__name__}: {error}", 400)  # which also puts it on one line
    remedy = "Update PyTorch and hf_paged, and report this line if it stays"
    warnings.warn(f"hf_paged: {failure}. {remedy}. On {device}: {detail}", RuntimeWarning, stacklevel=3)
    reported.add(failure)
