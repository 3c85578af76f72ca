"""Records what some modules are given, what they return, and which torch operations they use in between."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves


@dataclass
class Trace:
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    output: Any = None
    operations: set[str] = field(default_factory=set)
    used_outside: bool = False  # whether an operation outside all traced modules takes its output


@dataclass
class Recording:
    traces: dict[nn.Module, list[Trace]] = field(default_factory=dict)
    top: list[tuple[nn.Module, Trace]] = field(default_factory=list)  # those within no other, in order
    outside: set[str] = field(default_factory=set)  # the operations on floating-point tensors between those


_open: ContextVar[tuple[Trace, ...]] = ContextVar("hf_paged_traces", default=())
_recording: ContextVar[Recording | None] = ContextVar("hf_paged_recording", default=None)
FOREIGN = "foreign code"  # counts as an operation, which no fused form has


def note_foreign_code() -> None:
    """Keep the modules that are running from being fused or skipped, so that this code runs as written."""
    if (recording := _recording.get()) is not None:
        for operations in [trace.operations for trace in _open.get()] or [recording.outside]:
            operations.add(FOREIGN)


@contextmanager
def tracing(modules: list[nn.Module]) -> Iterator[Recording]:
    recording = Recording()

    def traced(module: nn.Module, forward: Callable[..., Any]) -> Callable[..., Any]:
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            trace = Trace(args, kwargs)
            recording.traces.setdefault(module, []).append(trace)
            if not _open.get():
                recording.top.append((module, trace))
            with _opened((*_open.get(), trace)):
                trace.output = forward(*args, **kwargs)
            return trace.output

        return wrapper

    for module in modules:
        module.forward = traced(module, module.forward)
    token = _recording.set(recording)
    try:
        with _Operations(recording):
            yield recording
    finally:
        _recording.reset(token)
        for module in modules:
            del module.forward


def unrecorded() -> Any:
    """For our own work within a traced module."""
    return _opened((Trace((), {}),))


@contextmanager
def _opened(traces: tuple[Trace, ...]) -> Iterator[None]:
    token = _open.set(traces)
    try:
        yield
    finally:
        _open.reset(token)


class _Operations(TorchFunctionMode):
    def __init__(self, recording: Recording) -> None:
        super().__init__()
        self.recording = recording

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        if not _open.get():
            inputs = {id(leaf): leaf for leaf in tree_leaves((args, kwargs))}
            if any(isinstance(leaf, Tensor) and leaf.is_floating_point() for leaf in inputs.values()):
                self.recording.outside.add(name)
            for _, trace in self.recording.top:
                trace.used_outside |= trace.output is not None and id(trace.output) in inputs
        for trace in _open.get():
            trace.operations.add(name)
        return func(*args, **(kwargs or {}))
