"""The CUDA virtual memory calls, against a stand-in on host memory that enforces NVIDIA's documented rules."""

import contextlib
import ctypes
import enum
import gc
import sys
from types import SimpleNamespace

import pytest
import torch

import hf_paged
from hf_paged.engine.memory import cuda_pages, virtual
from hf_paged.engine.memory.pages import HostReservation
from tests.support.models import batch, check, pair, tiny

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the stand-in is built on Linux's mmap")
PAGE = 8192
GPU = torch.device("cuda", 0)
Status = enum.IntEnum("Status", {"CUDA_SUCCESS": 0, "CUDA_ERROR_OUT_OF_MEMORY": 2})
OK = Status.CUDA_SUCCESS


class FakeDriver:
    """Mapping and unmapping fill a page with NaN, so KV that is written too early or read too late shows."""

    CUresult = Status
    CUdevice_attribute = SimpleNamespace(CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED=102)
    CUmemAllocationType = SimpleNamespace(CU_MEM_ALLOCATION_TYPE_PINNED=1)
    CUmemLocationType = SimpleNamespace(CU_MEM_LOCATION_TYPE_DEVICE=1)
    CUmemAccess_flags = SimpleNamespace(CU_MEM_ACCESS_FLAGS_PROT_READWRITE=3)
    CUmemAllocationGranularity_flags = SimpleNamespace(CU_MEM_ALLOC_GRANULARITY_MINIMUM=0)
    CUmemAllocationProp = CUmemAccessDesc = staticmethod(lambda: SimpleNamespace(location=SimpleNamespace()))

    def __init__(self):
        self.reserved, self.handles, self.mapped, self.accessible = {}, {}, {}, set()
        self.supported, self.max_pages = True, 10**6

    def cuDeviceGet(self, ordinal):
        return OK, ordinal

    def cuDeviceGetAttribute(self, attribute, device):
        return OK, int(self.supported)

    def cuMemGetAllocationGranularity(self, properties, option):
        return OK, PAGE

    def cuMemAddressReserve(self, size, alignment, hint, flags):
        assert size % PAGE == hint == flags == 0 and alignment.bit_count() <= 1
        host = HostReservation(size + PAGE)
        base = -(-host.bytes.data_ptr() // PAGE) * PAGE
        self.reserved[base] = size, host
        return OK, base

    def cuMemCreate(self, size, properties, flags):
        assert size % PAGE == flags == 0 and properties.type == properties.location.type == 1
        if len(self.mapped) >= self.max_pages:
            return Status.CUDA_ERROR_OUT_OF_MEMORY, None
        handle = object()
        self.handles[handle] = size
        return OK, handle

    def cuMemMap(self, address, size, offset, handle, flags):
        assert address % PAGE == offset == flags == 0 and size == self.handles[handle] and address not in self.mapped
        assert any(base <= address <= base + length - size for base, (length, _) in self.reserved.items())
        self.mapped[address] = size
        ctypes.memset(address, 255, size)
        return (OK,)

    def cuMemRelease(self, handle):
        del self.handles[handle]
        return (OK,)

    def cuMemSetAccess(self, address, size, descriptions, count):
        assert self.mapped[address] == size and len(descriptions) == count and descriptions[0].flags == 3
        self.accessible.add(address)
        return (OK,)

    def cuMemUnmap(self, address, size):
        assert self.mapped.pop(address) == size, "only a whole mapping can be unmapped"
        self.accessible.remove(address)
        ctypes.memset(address, 255, size)
        return (OK,)

    def cuMemAddressFree(self, base, size):
        assert self.reserved.pop(base)[0] == size and not any(base <= page < base + size for page in self.mapped)
        return (OK,)


@pytest.fixture
def driver(monkeypatch):
    fake, view = FakeDriver(), cuda_pages.view_bytes
    monkeypatch.setattr(cuda_pages, "load_driver", lambda: fake)
    monkeypatch.setattr(cuda_pages, "view_bytes", lambda address, size, _: view(address, size, torch.device("cpu")))
    monkeypatch.setattr(torch.cuda, "synchronize", lambda _: None)
    monkeypatch.setattr(torch.cuda, "device", contextlib.nullcontext)
    monkeypatch.setattr(virtual, "reserve", lambda size, _: cuda_pages.CudaReservation(size, GPU))
    yield fake
    while gc.collect():  # the values of a weak dictionary go one pass after their keys
        pass
    assert not (fake.reserved or fake.handles or fake.mapped)


def test_pages_come_and_go_and_a_view_keeps_them(driver):
    pages = cuda_pages.CudaReservation(10 * PAGE - 1, GPU)
    pages.commit(0, 2 * PAGE)
    view = pages.bytes[PAGE : 2 * PAGE].fill_(7)
    pages.commit(PAGE, 4 * PAGE)
    pages.decommit(3 * PAGE, 10 * PAGE)
    del pages
    gc.collect()
    assert len(driver.accessible) == 3 and (view == 7).all()


@pytest.mark.parametrize("options", [{}, {"num_blocks": 40, "preemption": "swap"}], ids=str)
def test_generate_touches_only_mapped_pages(driver, monkeypatch, options):
    monkeypatch.setattr(virtual, "MAX_IDLE_BYTES", 0)  # unmap as early as can be
    monkeypatch.setattr(virtual, "AHEAD_TOKENS", 0)
    stock, paged = pair(tiny("gemma2", sliding_window=6, head_dim=40), backend="virtual", **options)
    for call in ({}, {"num_beams": 3}):
        check(stock, paged, backend="virtual", **batch(9, 21, 1, 16, 20), **call)
    hf_paged.release(paged)
    assert driver.reserved and not driver.mapped


def test_a_full_device_is_a_capacity_error(driver):
    stock, paged = pair(backend="virtual")
    driver.max_pages = 0
    with pytest.raises(hf_paged.CapacityError, match="out of memory"):
        paged.generate(**batch(5), max_new_tokens=2)
    driver.max_pages = 100
    check(stock, paged, backend="virtual", **batch(5))


def test_a_driver_without_the_calls_is_refused(driver):
    driver.supported = False
    with pytest.raises(hf_paged.UnsupportedError, match="no virtual memory management"):
        pair(backend="virtual")


def test_missing_bindings_name_the_package(monkeypatch):
    monkeypatch.setitem(sys.modules, "cuda.bindings.driver", None)
    with pytest.raises(hf_paged.UnsupportedError, match="pip install cuda-bindings"):
        virtual.SparseArena(1, PAGE, GPU)


def test_the_stand_in_matches_the_real_bindings():
    real = pytest.importorskip("cuda.bindings.driver")
    for name, member in vars(FakeDriver).items():
        if name.startswith("cu"):
            parameters = getattr(real, name).__doc__.partition("\n")[0].count(",") + 1
            assert parameters == member.__code__.co_argcount - 1, name
        elif isinstance(member, SimpleNamespace):
            assert all(getattr(getattr(real, name), key) == value for key, value in vars(member).items())
    for description in (real.CUmemAllocationProp(), real.CUmemAccessDesc()):
        location = description.location  # a view, not a copy
        location.type, location.id = real.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE, 3
        assert description.location.id == 3
