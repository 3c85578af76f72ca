"""The state of the pretend devices: their memory, their streams, and counts of what was asked of them.

Everything runs at once on the host, so order is kept by vector clocks. Using memory that another stream has touched,
with no wait in between, raises `RaceError`. A download that does not block holds garbage until the host has waited.
"""

import sys
import threading
import warnings
import weakref
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

import torch

NUM_DEVICES = 2


class RaceError(AssertionError):
    pass


@dataclass
class Machine:
    # What a test may set
    capability: tuple = (9, 0)
    memory: int = 80 << 30  # of each device
    has_float64: bool = True
    interprets: bool = False  # run Triton's kernels in its interpreter, rather than their PyTorch forms
    before_operator: object = None  # called with the name of each, so that it can raise
    # What it may read
    syncs: Counter = field(default_factory=Counter)  # by source line and cause
    counts: Counter = field(default_factory=Counter)  # operators, kernels, captures, failed captures and replays
    allocated: Counter = field(default_factory=Counter)  # bytes, by device index
    peak: Counter = field(default_factory=Counter)
    pinned: int = 0  # bytes that the pinned allocator has taken, and keeps until it is emptied
    sync_debug_mode: int = 0


machine = Machine()
installed = False
lock = threading.RLock()


@dataclass
class Allocation:
    size: int
    device: int
    written: dict = field(default_factory=dict)  # the time of the last write on each stream
    read: dict = field(default_factory=dict)


allocations = {}  # the live ones, by address
host_clock = Counter()  # how far the host knows each stream to have got
downloads = []  # those under way: a stream, its time, and what completes the copy


class Stream:
    def __init__(self, device=None, **_):
        self.device = torch.device("cuda", device_index(device))
        self.clock = Counter()  # the times of all streams that this one's work comes after

    def record_event(self, event=None):
        event = event or Event()
        event.record(self)
        return event

    def wait_event(self, event):
        with lock:
            self.clock |= event.clock

    def wait_stream(self, other):
        self.wait_event(other.record_event())

    def synchronize(self):
        sync("stream.synchronize", self.clock)


class Event:
    def __init__(self, *_, **__):
        self.clock = Counter()

    def record(self, stream=None):
        with lock:
            self.clock = (stream or current_stream()).clock.copy()

    def wait(self, stream=None):
        (stream or current_stream()).wait_event(self)

    def synchronize(self):
        sync("event.synchronize", self.clock, debuggable=False)


class _ThreadState(threading.local):
    def __init__(self):
        self.device = 0
        self.streams = {}
        self.capture = None


thread = _ThreadState()


def device_index(device=None):
    if isinstance(device, int):
        return device
    index = torch.device(device or "cuda").index
    return thread.device if index is None else index


default_streams = [Stream(index) for index in range(NUM_DEVICES)]
_streams = weakref.WeakSet(default_streams)


def current_stream(device=None):
    index = device_index(device)
    return thread.streams.get(index, default_streams[index])


def allocate(storage, device):
    size = storage.nbytes()
    with lock:
        if machine.allocated[device] + size > machine.memory:
            raise torch.OutOfMemoryError(f"CUDA out of memory. Tried to allocate {size} bytes on a pretend device")
        machine.allocated[device] += size
        machine.peak[device] = max(machine.peak[device], machine.allocated[device])
        allocation = allocations[storage.data_ptr()] = Allocation(size, device)
    weakref.finalize(storage, _free, storage.data_ptr(), allocation).atexit = False


def _free(address, allocation):
    with lock:
        machine.allocated[allocation.device] -= allocation.size
        if allocations.get(address) is allocation:
            del allocations[address]


def enqueue(device, reads, writes, what):
    """Put work that uses the allocations at these addresses on the device's current stream."""
    stream = current_stream(device)
    with lock:
        _streams.add(stream)
        stream.clock[stream] += 1
        for address in {*reads, *writes} & allocations.keys():
            allocation, is_write = allocations[address], address in writes
            for other, time in (*allocation.written.items(), *(allocation.read.items() if is_write else ())):
                if max(stream.clock[other], host_clock[other]) < time:
                    raise RaceError(f"{what} at {_caller()} does not wait for another stream's use of its memory")
            (allocation.written if is_write else allocation.read)[stream] = stream.clock[stream]
    return stream


def sync(cause, clock, debuggable=True):
    """The host waits until the streams have reached `clock`. torch's debug mode misses events and whole devices."""
    if thread.capture is not None:
        thread.capture.invalid = True
        raise RuntimeError(f"CUDA error: operation not permitted when stream is capturing ({cause} at {_caller()})")
    if machine.sync_debug_mode and debuggable:
        warnings.warn("called a synchronizing CUDA operation", stacklevel=2)
    with lock:
        machine.syncs[f"{_caller()} {cause}"] += 1
        host_clock.__ior__(clock)
        pending, downloads[:] = downloads[:], []
        for download in pending:
            stream, time, complete = download
            if time <= host_clock[stream]:
                complete()
            else:
                downloads.append(download)


def synchronize(device=None):
    index = device_index(device)
    clock = Counter({stream: stream.clock[stream] for stream in _streams if stream.device.index == index})
    sync("torch.cuda.synchronize", clock, debuggable=False)


def _caller():
    frame = sys._getframe()
    while frame:
        package = frame.f_globals.get("__name__", "").partition(".")[0]
        if package in ("hf_paged", "transformers", "accelerate"):
            return f"{package}/{Path(frame.f_code.co_filename).name}:{frame.f_lineno}"
        frame = frame.f_back
    return "the caller"
