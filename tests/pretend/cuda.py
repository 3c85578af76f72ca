"""What Python code asks of `torch.cuda`: devices, streams, graphs, generators and pinned memory."""

import contextlib
import functools
import itertools
from types import SimpleNamespace

import torch
import torch.utils._device
from torch.multiprocessing.reductions import StorageWeakRef

from tests.pretend import operators
from tests.pretend.machine import (
    NUM_DEVICES,
    Event,
    Stream,
    current_stream,
    default_streams,
    device_index,
    enqueue,
    machine,
    synchronize,
    thread,
)

# KiB for one program
SHARED_MEMORY = {(7, 0): 96, (7, 5): 64, (8, 0): 163, (8, 6): 99, (8, 9): 99, (9, 0): 227, (12, 0): 99}


class DefaultGenerator:
    """As in torch 2.11, a capture marks the generator's state until it ends well. No other work may draw meanwhile."""

    def __init__(self, state=None):
        self.state = state or SimpleNamespace(capturing=False)

    def graphsafe_get_state(self):
        return DefaultGenerator(self.state)

    def graphsafe_set_state(self, other):
        self.state = other.state

    def clone_state(self):
        return DefaultGenerator()


generators = tuple(DefaultGenerator() for _ in range(NUM_DEVICES))
_captures = []  # those under way, on any thread


class Graph:
    """It replays its operators on the memory that they used in the capture."""

    def __init__(self):
        self.nodes = []
        self.owned = {}  # what was allocated in the capture, by address
        self.borrowed = {}  # all other memory that it uses, which it does not keep alive
        self.written = set()
        self.invalid = False
        self.device = None

    def add(self, node, reads, writes):
        for tensor in (*reads, *writes):
            storage = tensor.untyped_storage()
            if (tensor.is_cuda or tensor.ndim) and storage.data_ptr() not in self.owned:
                self.borrowed[storage.data_ptr()] = StorageWeakRef(storage)
        self.written |= operators.addresses(writes)
        self.nodes.append(node)

    def replay(self):
        machine.counts["replays"] += 1
        if any(reference.expired() for reference in self.borrowed.values()):
            raise AssertionError("a graph uses memory that has been freed")
        enqueue(self.device, self.borrowed.keys(), self.written | self.owned.keys(), "a replay")
        with torch.inference_mode(), torch.autocast("cpu", enabled=False):
            for node in self.nodes:
                node()


@contextlib.contextmanager
def capture(graph, pool=None, stream=None, capture_error_mode="global"):
    if _captures:
        raise AssertionError("two captures are under way at once")
    synchronize()
    machine.counts["captures"] += 1
    graph.device, state = thread.device, generators[thread.device].state
    state.capturing = True
    _captures.append(graph)
    with use_stream(stream or Stream()):
        thread.capture = graph
        try:
            yield
        finally:
            thread.capture = None
            _captures.remove(graph)
            if graph.invalid:
                machine.counts["failed captures"] += 1
                raise RuntimeError("CUDA error: operation failed due to a previous error during capture")
            state.capturing = False


def _check_draw():
    if generators[thread.device].state.capturing and thread.capture is None:
        raise RuntimeError("Offset increment outside graph capture encountered unexpectedly.")


class UseDevice:
    def __init__(self, device):
        self.index = device_index(device)

    def __enter__(self):
        self.before, thread.device = thread.device, self.index

    def __exit__(self, *_):
        thread.device = self.before


@contextlib.contextmanager
def use_stream(stream):
    before = current_stream(stream.device)
    with UseDevice(stream.device):
        thread.streams[stream.device.index] = stream
        try:
            yield
        finally:
            thread.streams[stream.device.index] = before


def properties(device=None):
    major, minor = machine.capability
    return SimpleNamespace(
        name="Pretend GPU",
        major=major,
        minor=minor,
        multi_processor_count=132,
        total_memory=machine.memory,
        shared_memory_per_block_optin=SHARED_MEMORY[machine.capability] << 10,
        memory_clock_rate=2_619_000,
        memory_bus_width=5120,
        is_integrated=False,
    )


def _allocated(device=None):
    return machine.allocated[device_index(device)]


def _reset_peak(device=None):
    machine.peak[device_index(device)] = _allocated(device)


def _ignore(*_, **__):
    pass


def install():
    vars(torch.cuda).update(
        is_available=lambda: True,
        is_initialized=lambda: True,
        is_bf16_supported=lambda *_, **__: True,
        _lazy_init=_ignore,
        _is_in_bad_fork=lambda: False,
        device_count=lambda: NUM_DEVICES,
        device=UseDevice,
        current_device=lambda: thread.device,
        set_device=lambda device: setattr(thread, "device", device_index(device)),
        get_device_properties=properties,
        get_device_capability=lambda device=None: machine.capability,
        get_device_name=lambda device=None: properties().name,
        Stream=Stream,
        Event=Event,
        stream=use_stream,
        current_stream=current_stream,
        default_stream=lambda device=None: default_streams[device_index(device)],
        synchronize=synchronize,
        CUDAGraph=Graph,
        graph=capture,
        graph_pool_handle=itertools.count().__next__,
        is_current_stream_capturing=lambda: thread.capture is not None,
        mem_get_info=lambda device=None: (machine.memory - _allocated(device), machine.memory),
        memory_allocated=_allocated,
        memory_reserved=_allocated,
        max_memory_allocated=lambda device=None: machine.peak[device_index(device)],
        reset_peak_memory_stats=_reset_peak,
        empty_cache=_ignore,
        # The devices draw from the host's generator.
        default_generators=generators,
        manual_seed_all=_ignore,
        get_rng_state=lambda device=None: torch.get_rng_state(),
        set_rng_state=_ignore,
    )
    vars(torch._C).update(
        _cuda_set_sync_debug_mode=lambda mode: setattr(machine, "sync_debug_mode", mode),
        _cuda_get_sync_debug_mode=lambda: machine.sync_debug_mode,
        _host_emptyCache=lambda: setattr(machine, "pinned", 0),
    )
    operators.random_draw.append(_check_draw)
    _replace_generator()
    _replace_pinning()
    torch.Tensor.record_stream = _ignore
    deepcopy = torch.Tensor.__deepcopy__  # which would copy a storage by the CUDA allocator
    torch.Tensor.__deepcopy__ = lambda x, memo: memo.setdefault(id(x), x.clone()) if x.is_cuda else deepcopy(x, memo)


def _replace_generator():
    real = torch.Generator

    class OnAnyDevice(type):
        def __call__(cls, device="cpu"):
            return real()

        def __instancecheck__(cls, value):
            return isinstance(value, real)

    torch.Generator = OnAnyDevice("Generator", (), {})


def _replace_pinning():
    def without_pinning(factory):
        @functools.wraps(factory)
        def create(*args, pin_memory=False, **kwargs):
            tensor = factory(*args, **kwargs)
            return pin(tensor) if pin_memory else tensor

        return create

    def pin(tensor):
        if not tensor.is_cpu:
            raise RuntimeError("Only dense CPU tensors can be pinned")
        machine.pinned += tensor.nbytes
        return tensor

    torch.utils._device._device_constructors()  # remembers the real factories, to which a default device applies
    for name in ("empty", "zeros", "tensor"):
        setattr(torch, name, without_pinning(getattr(torch, name)))
    torch.Tensor.pin_memory = lambda tensor: pin(tensor.clone())
