"""The errors that hf_paged raises of its own, and how it knows a lack of memory."""

import re
from dataclasses import dataclass

import torch

NO_REMEDY = "No setting changes that, and only speed is lost"
OUT_OF_MEMORY = re.compile(  # what is raised as a plain RuntimeError: by CPUs, Windows, MPS, CUDA's libraries and XPU
    "can't allocate memory|not enough memory|out of memory|_ALLOC_FAILED|OUT_OF_DEVICE_MEMORY"
)


class PagedError(RuntimeError):
    """The base of hf_paged's errors."""


class CapacityError(PagedError):
    """The work does not fit in the KV memory that it may use."""


class UnsupportedError(PagedError):
    """The options ask for something that this model, call or machine cannot do."""


class StateLostError(PagedError):
    """A step cannot be finished or repeated, as it has updated some recurrent states. Its rows are computed again."""


class RowError(Exception):
    """An error that one prompt of a call has caused. A client that batches calls can renumber it."""

    def __init__(self, row: int, detail: str) -> None:
        super().__init__(row, detail)
        self.row, self.detail = row, detail

    def __str__(self) -> str:
        return f"row {self.row} {self.detail}"


class BadRowError(RowError, ValueError):
    """The model cannot take this row."""


class RowTooLongError(BadRowError):
    """The row has more tokens than the model has positions."""


class RowCapacityError(RowError, CapacityError):
    """This row alone does not fit."""


class InvalidScoresError(RowError, RuntimeError):
    """No token can be sampled for this row."""


class NotPageable(Exception):
    """Says why a model cannot run on the paged kernels, and what its user can do."""

    def __init__(self, cause: str, remedy: str = NO_REMEDY, rests_on_weights: bool = False) -> None:
        self.cause, self.remedy = cause, remedy
        self.rests_on_weights = rests_on_weights  # so that other weights deserve another probe

    def __str__(self) -> str:
        return f"{self.cause}. {self.remedy}"


@dataclass(frozen=True)
class Refusal:
    """Returned in place of a result that the model or the call rules out. It is no error: a slower route runs."""

    reason: str  # the cause, and then the remedy


@dataclass(frozen=True)
class NeedsStockShapes(Refusal):
    """The user's code must see each step as stock has it. The kernels may still do all that lies between."""


def is_out_of_memory(error: BaseException) -> bool:
    if isinstance(error, MemoryError | torch.OutOfMemoryError):
        return True
    return (
        isinstance(error, RuntimeError) and not isinstance(error, PagedError) and bool(OUT_OF_MEMORY.search(str(error)))
    )
