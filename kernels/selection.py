"""Chooses the backend for a layer. A tuned one must first agree with the reference on this machine."""

import functools
import importlib
import logging
import textwrap
import traceback
import warnings
from typing import TYPE_CHECKING, cast

import torch

from hf_paged.errors import UnsupportedError, is_out_of_memory
from hf_paged.kernels.conformance import check_backend, check_chooser, check_copy, check_fusions
from hf_paged.kernels.fused import Fusions
from hf_paged.kernels.interface import Backend, LayerSpec, Scoring

if TYPE_CHECKING:
    from hf_paged.kernels.triton.backend import TritonBackend

# Imported on demand: each brings a compiler with it.
BACKENDS = {
    "cpu": "cpu.backend:CpuBackend",
    "triton": "triton.backend:TritonBackend",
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
) -> Backend:
    """`window`, `softcap` and `sinks` are the layer's, so that the check runs the kernels that the layer will."""
    name = FASTEST.get(spec.device.type) if wanted == "auto" else wanted
    if name is None:
        cause = f"there are no paged kernels for {spec.device.type} devices. Move the model to a CUDA GPU or the CPU"
        return _fall_back(cause)
    if name not in FASTEST.values():
        if not load_backend(name).supports(spec):
            raise UnsupportedError(f"backend={name!r} does not run {spec.dtype} on {spec.device}. Use backend='auto'")
        return load_backend(name)

    try:
        obstacle = _why_unsupported(name, spec)
        if obstacle is None:
            _self_check(name, spec, block_size, _scoring(spec, window, softcap, sinks))
            return load_backend(name)
    except Exception as error:
        if is_out_of_memory(error):
            raise
        obstacle = _missing_software(error)
        if obstacle is None:
            if wanted != "auto" and isinstance(error, UnsupportedError):
                raise
            _warn_once(f"backend {name!r} failed its self-check, so attention uses the slower 'reference'", spec, error)
            return load_backend("reference")
    if wanted != "auto":
        raise UnsupportedError(f"backend={name!r} cannot run here: {obstacle}, or use backend='auto'")
    return _fall_back(obstacle)


@functools.cache
def select_fusions(backend: Backend, spec: LayerSpec, block_size: int) -> Fusions | None:
    if backend.name not in FUSIONS:
        return None
    try:
        fusions = _fusions(backend, spec.dtype)
        with torch.autocast(spec.device.type, enabled=False):
            check_fusions(fusions, spec, block_size)
    except Exception as error:
        if is_out_of_memory(error):
            raise
        _warn_once(f"the fusions of backend {backend.name!r} failed their self-check, and are off", spec, error)
        return None
    return fusions


@functools.cache
def _fusions(backend: Backend, dtype: torch.dtype) -> Fusions:
    return _load(FUSIONS[backend.name])(backend, dtype)


def _why_unsupported(name: str, spec: LayerSpec) -> str | None:
    backend = load_backend(name)
    if name == "triton":
        return cast("TritonBackend", backend).why_unsupported(spec)
    if backend.supports(spec):
        return None
    return (
        f"the CPU kernels do not run {spec.dtype} on this {spec.device.type} device. "
        "Load the model in float32 or bfloat16 on an x86-64 or ARM64 CPU"
    )


def _scoring(spec: LayerSpec, window: int | None, softcap: bool, sinks: bool) -> Scoring:
    """A cap and sinks that change the result of a random problem by far more than the tolerance."""
    logits = torch.linspace(4, 1, spec.num_heads, device="cpu").to(spec.dtype).to(spec.device) if sinks else None
    return Scoring(spec.key_dim**-0.5, window, 1.5 if softcap else None, logits)


def _self_check(name: str, spec: LayerSpec, block_size: int, scoring: Scoring) -> None:
    backend = load_backend(name)
    if name == "triton":
        steps = cast("TritonBackend", backend).self_check_steps(spec, block_size)
    else:
        steps = [([(5, block_size + 7), (1, 2 * block_size + 1)], 0), ([(1, block_size + 2)], 0)]
    with torch.autocast(spec.device.type, enabled=False):
        for lengths, shared in steps:
            check_backend(backend, spec, block_size, lengths, scoring, shared)
        check_copy(backend, spec, block_size)
        check_chooser(backend, spec)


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


def _fall_back(cause: str) -> Backend:
    if cause not in reported:
        reported.add(cause)
        logger.warning("hf_paged: attention uses the slower 'reference' backend, because %s.", cause)
    return load_backend("reference")


def _warn_once(failure: str, spec: LayerSpec, error: Exception) -> None:
    if failure in reported:
        return
    detail = textwrap.shorten(f"{type(error).__name__}: {error}", 400)  # which also puts it on one line
    remedy = "Update PyTorch and hf_paged, and report this line if it stays"
    warnings.warn(f"hf_paged: {failure}. {remedy}. On {spec.device}: {detail}", RuntimeWarning, stacklevel=3)
    reported.add(failure)
