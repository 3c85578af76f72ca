"""The errors that hf_paged raises of its own, and how it knows a lack of memory."""

import re

import torch

OUT_OF_MEMORY = re.compile(  # what is raised as a plain RuntimeError: by CPUs, Windows, MPS, CUDA's libraries and XPU
    "can't allocate memory|not enough memory|out of memory|_ALLOC_FAILED|OUT_OF_DEVICE_MEMORY"
)


class PagedError(RuntimeError):
    """The base of hf_paged's errors."""


class CapacityError(PagedError):
    """The work does not fit in the KV memory that it may use."""


class UnsupportedError(PagedError):
    """The options ask for something that this model, call or machine cannot do."""


def is_out_of_memory(error: BaseException) -> bool:
    if isinstance(error, MemoryError | torch.OutOfMemoryError):
        return True
    return (
        isinstance(error, RuntimeError) and not isinstance(error, PagedError) and bool(OUT_OF_MEMORY.search(str(error)))
    )
