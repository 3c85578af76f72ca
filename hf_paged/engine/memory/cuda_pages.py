"""A `Reservation` on a GPU, through the virtual memory calls of the CUDA driver. It has not run on hardware."""

import importlib
import weakref
from typing import Any

import torch
from torch import Tensor

from hf_paged.core.blocks import ceil_div


class CudaReservation:
    """Every page is an allocation of its own, because `cuMemUnmap` cannot unmap a part of one."""

    def __init__(self, size: int, device: torch.device) -> None:
        self._driver = driver = load_driver()
        self._device = device
        torch.cuda.synchronize(device)  # by which torch has initialized the driver
        supported = driver.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED
        if not self._call("cuDeviceGetAttribute", supported, self._call("cuDeviceGet", device.index)):
            raise OSError(f"the driver of {device} has no virtual memory management")

        self._properties, self._access = driver.CUmemAllocationProp(), driver.CUmemAccessDesc()
        self._properties.type = driver.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
        self._access.flags = driver.CUmemAccess_flags.CU_MEM_ACCESS_FLAGS_PROT_READWRITE
        for location in (self._properties.location, self._access.location):
            location.type, location.id = driver.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE, device.index

        smallest = driver.CUmemAllocationGranularity_flags.CU_MEM_ALLOC_GRANULARITY_MINIMUM
        self.page_size: int = self._call("cuMemGetAllocationGranularity", self._properties, smallest)
        size = ceil_div(size, self.page_size) * self.page_size
        self._base = int(self._call("cuMemAddressReserve", size, self.page_size, 0, 0))
        self._mapped: set[int] = set()  # the addresses of pages
        self.bytes = view_bytes(self._base, size, device)
        # It watches the storage, which lives as long as any view. At exit the driver cleans up by itself.
        arguments = driver, device, self._base, size, self._mapped, self.page_size
        weakref.finalize(self.bytes.untyped_storage(), _free, *arguments).atexit = False

    def commit(self, start: int, end: int) -> None:
        for address in range(self._base + start, self._base + end, self.page_size):
            if address not in self._mapped:
                self._map(address)

    def decommit(self, start: int, end: int) -> None:
        pages = self._mapped.intersection(range(self._base + start, self._base + end, self.page_size))
        if pages:
            torch.cuda.synchronize(self._device)  # queued kernels may still read them
        for address in pages:
            self._call("cuMemUnmap", address, self.page_size)
            self._mapped.remove(address)

    def _map(self, address: int) -> None:
        try:
            handle = self._call("cuMemCreate", self.page_size, self._properties, 0)
        except torch.OutOfMemoryError:
            torch.cuda.empty_cache()  # what torch holds idle counts as free in our budget
            handle = self._call("cuMemCreate", self.page_size, self._properties, 0)
        try:
            self._call("cuMemMap", address, self.page_size, 0, handle, 0)
        finally:
            self._call("cuMemRelease", handle)  # the memory now lasts as long as its mapping
        self._mapped.add(address)
        self._call("cuMemSetAccess", address, self.page_size, [self._access], 1)

    def _call(self, name: str, *arguments: Any) -> Any:
        """The bindings return a status, and then the result if there is one."""
        with torch.cuda.device(self._device):
            status, *results = getattr(self._driver, name)(*arguments)
        if status == self._driver.CUresult.CUDA_ERROR_OUT_OF_MEMORY and name != "cuMemAddressReserve":
            raise torch.OutOfMemoryError(f"{name} found no memory on {self._device}")
        if status != self._driver.CUresult.CUDA_SUCCESS:
            raise OSError(f"{name} failed with {status.name}")
        return results[0] if results else None


def load_driver() -> Any:
    try:
        return importlib.import_module("cuda.bindings.driver")
    except ImportError as error:
        raise OSError("on a GPU it needs cuda-bindings: pip install cuda-bindings") from error


def view_bytes(address: int, size: int, device: torch.device) -> Tensor:
    """`torch.as_tensor` would ask the driver whose pointer this is, which it cannot say before a page is mapped."""
    storage = torch._C._construct_storage_from_data_pointer(address, device, size)
    return torch.empty(0, dtype=torch.uint8, device=device).set_(storage, 0, (size,), (1,))


def _free(driver: Any, device: torch.device, base: int, size: int, mapped: set[int], page_size: int) -> None:
    with torch.cuda.device(device):
        torch.cuda.synchronize(device)
        for address in mapped:
            driver.cuMemUnmap(address, page_size)
        driver.cuMemAddressFree(base, size)
