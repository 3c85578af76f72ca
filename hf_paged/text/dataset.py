"""A batch as `datasets` or Ray Data hands it over: where its rows stand, and how it takes a new column."""

import dataclasses
import sys
from collections.abc import Iterable, Mapping
from types import FrameType
from typing import Any, NamedTuple

import numpy as np
import torch

from hf_paged.session.results import Column
from hf_paged.session.row import Row

MAX_DEPTH = 12  # of a user's functions between `map` and the generator


def places_in_map(count: int) -> list[int] | None:
    """The indices in their dataset of the rows that a `map` is working on. It tells them only if its user asks."""
    frame: FrameType | None = sys._getframe()
    for _ in range(MAX_DEPTH):
        if frame is None:
            break
        if frame.f_code.co_name == "apply_function" and frame.f_globals.get("__name__", "").startswith("datasets."):
            indices = np.atleast_1d(frame.f_locals.get("indices", [])) + frame.f_locals.get("offset", 0)
            if len(indices) in (0, count):
                return list(indices.tolist()) or None
            return [-((int(indices[0]) + 1 << 32) + number) for number in range(count)]  # not one prompt for each row
        frame = frame.f_back
    return None


def of_this_worker(places: Iterable[int]) -> list[int]:
    """Each worker of a `DataLoader` counts its rows from 0, so a shared seed would give them the same samples."""
    worker = torch.utils.data.get_worker_info()
    return [place + (worker.id << 96 if worker else 0) for place in places]


class ColumnLayout(NamedTuple):
    has_details: bool
    is_nested: bool


def layout_of(rows: list[Row], settings: list[Any], earlier: ColumnLayout | None) -> ColumnLayout:
    """All of a column's rows have one type. Arrow gives each row's settings the same keys, so those decide it."""
    names = {name for own in settings if isinstance(own, Mapping) for name in own}
    has_details = bool(names & {"details", "logprobs"}) or any(row.params.settings.has_details for row in rows)
    is_nested = "num_return_sequences" in names or any(row.params.num_samples > 1 for row in rows)
    if earlier and (has_details > earlier.has_details or is_nested > earlier.is_nested):
        raise ValueError(
            "a row asks for details or several samples, but earlier batches have made a column without them: give the "
            "TextGenerator details=True, or a num_return_sequences above 1, for all rows"
        )
    return earlier or ColumnLayout(has_details, is_nested)


def as_column(rows: list[Row], layout: ColumnLayout) -> list[Any]:
    column = Column()
    column.has_details, column.is_nested = layout
    for row in rows:
        values = [dataclasses.asdict(each) if column.has_details else each.text for each in row.completions()]
        column.append(values if column.is_nested else values[0])
    return column if column.has_details or any(row.error for row in rows) else list(column)


def with_column(batch: Any, name: str, values: Any, input_column: str) -> Any:
    """`map` replaces an Arrow table or a DataFrame, and updates a dict."""
    if hasattr(batch, "append_column"):
        return batch.append_column(name, values.__arrow_array__() if isinstance(values, Column) else [values])
    if hasattr(batch, "assign"):
        if isinstance(values, Column) and "pyarrow" in sys.modules:
            values = sys.modules["pandas"].arrays.ArrowExtensionArray(values.__arrow_array__())
        return batch.assign(**{name: values})
    return (dict(batch) if _is_from_ray(batch[input_column]) else {}) | {name: values}


def _is_from_ray(column: Any) -> bool:
    """Ray Data keeps only the columns that are returned. For `datasets`, returning them would undo `remove_columns`."""
    return isinstance(column, np.ndarray) and "ray" in sys.modules and sys.modules["ray"].is_initialized()
