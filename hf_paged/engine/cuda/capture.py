"""Captures a forward in a CUDA graph, without harm to the rest of the process."""

import functools
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from types import FrameType
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from hf_paged.engine.call_watcher import watch_calls, without_collection
from hf_paged.errors import is_out_of_memory

Forward = Callable[[], object]
SYNC_WARNING = "called a synchronizing CUDA operation"

_lock = threading.RLock()  # torch allows one capture at a time in a process


class HostSyncError(Exception):
    """A forward waits for the device, or reads host memory, so a graph cannot hold it."""


class _Capturer:
    """A device's one stream for captures, and the one memory pool of its graphs, which all run on the engine's stream.

    cuBLAS takes its workspace in a capture, and so from that pool, and other code may free it under the graphs that
    use it. The pool's memory stays valid for as long as one of its graphs lives, so the first is kept for good.
    """

    def __init__(self, device: torch.device) -> None:
        self.device, self.stream = device, torch.cuda.Stream(device)
        self.pool = torch.cuda.graph_pool_handle()
        self._first: dict[Any, Any] = {}  # by pool

    def __call__(self, forward: Forward, draws: bool) -> Forward:
        graph = torch.cuda.CUDAGraph()
        try:
            # The outer stream context restores the current stream even if the capture's own exit raises.
            with (
                torch.cuda.stream(torch.cuda.current_stream(self.device)),
                _spare_random_state(self.device, draws) as restore,
                torch.cuda.graph(graph, self.pool, self.stream, capture_error_mode="thread_local"),
            ):
                restore()
                forward()
        except BaseException as error:
            if self.pool not in self._first or not is_out_of_memory(error):  # it may have ended, or still be recording
                self.pool = torch.cuda.graph_pool_handle()
            raise
        self._first.setdefault(self.pool, graph)
        return graph.replay


_capturer = functools.cache(_Capturer)


def capture(forward: Forward, device: torch.device, is_rehearsed: bool = False, draws: bool = False) -> Forward:
    """Return what replays `forward`. If that `draws` random numbers, each replay draws new ones.

    It runs first outside the capture, as a capture that fails can break the process. That run is watched closely, and
    so slowly, unless the same code `is_rehearsed` on other sizes.
    """
    find_sync = _find_reported_sync if is_rehearsed else _find_sync
    with _lock, torch.cuda.device(device):
        if cause := find_sync(forward) and find_sync(forward):  # a first run may have more to set up
            raise HostSyncError(cause)
        return without_collection(lambda: _capturer(device)(forward, draws))  # to destroy an old graph would break it


@contextmanager
def fresh_casts() -> Iterator[None]:
    """Autocast keeps its casts of weights. A graph must make its own, or it would miss the next optimizer step."""
    was_enabled = torch.is_autocast_cache_enabled()
    torch.set_autocast_cache_enabled(False)
    torch.clear_autocast_cache()  # an autocast that decorates the forward turns its cache on again
    try:
        yield
    finally:
        torch.clear_autocast_cache()
        torch.set_autocast_cache_enabled(was_enabled)


def keeping_random_state(device: torch.device, enabled: bool) -> AbstractContextManager[None]:
    """Afterwards, the same numbers are drawn again."""
    return torch.random.fork_rng([device]) if enabled else nullcontext()


def empty_cache(also_pinned: bool = False) -> None:
    """Hand what torch's allocators hold idle back to the system. That must not happen during a capture."""
    if torch.cuda.is_initialized():
        with _lock:
            torch.cuda.empty_cache()
            if also_pinned:
                getattr(torch._C, "_host_emptyCache", bool)()  # it has no public name before torch 2.12


@contextmanager
def _spare_random_state(device: torch.device, draws: bool) -> Iterator[Callable[[], None]]:
    """Up to torch 2.12 a capture locks the default generator's state, and for good if it fails. Draws then raise.

    So a capture begins on a copy of the state, and the function puts the state back. A graph that `draws` must be
    bound to the state itself, and the copy takes its place if the capture fails.
    """
    generators = torch.cuda.default_generators[device.index : device.index + 1]
    states = [generator.graphsafe_get_state() for generator in generators]
    copies = [generator.clone_state() for generator in generators]

    def use(chosen: list[torch.Generator]) -> None:
        for generator, state in zip(generators, chosen, strict=True):
            generator.graphsafe_set_state(state)

    try:
        use(states if draws else copies)
        yield functools.partial(use, states)
    except BaseException as error:
        use(copies if draws and not is_out_of_memory(error) else states)
        raise


def _find_reported_sync(forward: Forward) -> str | None:
    causes: list[str] = []
    with _reporting_syncs(causes):
        forward()
    return causes[0] if causes else None


def _find_sync(forward: Forward) -> str | None:
    """Run a forward, and name the first thing in it that a graph cannot hold. No one detector sees them all."""
    causes: list[str] = []

    def on_event(frame: FrameType, event: str, _: Any) -> None:
        if event == "call" and frame.f_code.co_name == "synchronize":
            causes.append("a call of synchronize")

    with _reporting_syncs(causes), _HostTraffic(causes):
        watch_calls(forward, on_event)
    return causes[0] if causes else None


class _HostTraffic(TorchDispatchMode):
    """Sees operators whose result the host must wait for, and copies to or from the host, also those that do not."""

    def __init__(self, causes: list[str]) -> None:
        super().__init__()
        self.causes = causes

    def __torch_dispatch__(self, func: OpOverload, types: object, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        tensors = [leaf for leaf in tree_leaves((args, kwargs, result)) if isinstance(leaf, Tensor)]
        if any(tensor.is_cuda for tensor in tensors):
            name = func.overloadpacket.__name__
            if name in ("_local_scalar_dense", "equal", "nonzero", "lift_fresh") or (
                any(tensor.is_cpu and (tensor.ndim or "copy" in name) for tensor in tensors)
            ):
                self.causes.append(f"aten.{name}")
        return result


@contextmanager
def _reporting_syncs(causes: list[str]) -> Iterator[None]:
    """torch's own detector also sees into operators. It is for the whole process, so other threads' syncs pass."""
    if not hasattr(torch._C, "_cuda_set_sync_debug_mode"):
        yield
        return
    me, mode, show = threading.get_ident(), torch.cuda.get_sync_debug_mode(), warnings.showwarning

    def on_warning(message: Any, *rest: Any, **named: Any) -> None:
        if SYNC_WARNING not in str(message):
            show(message, *rest, **named)
        elif threading.get_ident() == me:
            causes.append("a sync within an operator")

    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Synchronization debug mode")
        warnings.filterwarnings("always", f".*{SYNC_WARNING}")
        warnings.showwarning = on_warning
        try:
            torch.cuda.set_sync_debug_mode("warn")
            yield
        finally:
            torch.cuda.set_sync_debug_mode(mode)
