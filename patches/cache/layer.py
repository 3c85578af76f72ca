"""One layer of a `PagedCache` as a model's own attention sees it: it behaves as `DynamicLayer` does."""

import weakref
from typing import Any

import torch
from torch import Tensor
from transformers import Cache
from transformers.cache_utils import DynamicLayer

from hf_paged.engine.memory.gathered import GatheredRows, as_dtype
from hf_paged.errors import PagedError
from hf_paged.patches.compat import WINDOW_TENSOR


class PagedLayer(DynamicLayer):
    def __init__(self, cache: Cache, rows: GatheredRows) -> None:
        self._cache = weakref.ref(cache)
        self._rows = rows
        self._dtypes: tuple[torch.dtype, torch.dtype] | None = None
        self.is_initialized = False
        self.is_sliding = rows.window is not None
        self.record_past = False
        self.is_passing_through = False  # its KV is on its way to another pool
        self.length_in_place = 0  # while the cache's KV is with the engine
        if rows.window is not None:
            self.sliding_window = rows.window
            setattr(self, WINDOW_TENSOR, torch.tensor(rows.window))

    @property
    def rows(self) -> GatheredRows:
        if self.length_in_place:
            if (cache := self._cache()) is None:
                raise PagedError("this layer's PagedCache is gone, and its KV with it: keep the cache in a variable")
            cache._start_gathering()
        return self._rows

    @property
    def keys(self) -> Tensor | None:
        return self._visible()[0] if self.rows.length else None

    @keys.setter
    def keys(self, keys: Tensor) -> None:
        self._replace(keys, self._visible()[1])

    @property
    def values(self) -> Tensor | None:
        return self._visible()[1] if self.rows.length else None

    @values.setter
    def values(self, values: Tensor) -> None:
        self._replace(self._visible()[0], values)

    def lazy_initialization(self, key_states: Tensor, value_states: Tensor) -> None:
        self.dtype, self.device, self.is_initialized = key_states.dtype, key_states.device, True

    @torch.compiler.disable
    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        rows, first = self.rows, self._first_visible()
        self.lazy_initialization(key_states, value_states)
        new = key_states.dtype, value_states.dtype
        old = self._dtypes if self._dtypes and rows.length else new
        if new != old:
            new = torch.promote_types(old[0], new[0]), torch.promote_types(old[1], new[1])  # as `torch.cat` does
        self._dtypes = new
        with rows.gathered_pool.lock:
            if self.is_passing_through or key_states.shape[:3] != value_states.shape[:3] or new != old:
                # Blocks hold as many keys as values, in one dtype. A few models keep other things in their cache.
                pairs = zip(rows.read(rows.first), (key_states, value_states), strict=True) if rows.length else None
                rows.device = key_states.device
                rows.replace(*([torch.cat(pair, dim=2) for pair in pairs] if pairs else (key_states, value_states)))
                keys, values = rows.read(first)
            else:
                keys, values = rows.append(key_states, value_states, first)
            if self.is_sliding and not self.record_past:
                rows.expire()
        if rows.index == 0:
            rows.gathered_pool.counters.computed_tokens += len(key_states) * key_states.shape[2]
        return as_dtype(keys, new[0]), as_dtype(values, new[1])

    def fill(self, keys: Tensor, values: Tensor, length: int) -> None:
        """Hold these as the last of so many columns."""
        self.lazy_initialization(keys, values)
        self._rows.first = length - keys.shape[2]
        self._rows.replace(keys, values)

    def get_seq_length(self) -> int:
        return self.length_in_place or self._rows.length

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        first = self._first_visible()
        return self.get_seq_length() - first + query_length, first

    def get_max_length(self) -> int:
        return self._rows.window or -1

    def activate_past_recording(self, **kwargs: Any) -> None:
        self.record_past = True

    def crop(self, tokens_to_remove: int) -> None:
        rows = self.rows
        length = cropped_length(rows.length, tokens_to_remove)
        if rows.window and max(0, length - rows.window + 1) < rows.first:
            raise RuntimeError("cannot crop back past the sliding window: call activate_past_recording() beforehand")
        rows.truncate(length)
        rows.expire()

    def reset(self) -> None:
        old = self._rows
        old.close()
        self._rows = GatheredRows(old.gathered_pool, old.owner, old.index, old.window)
        self.length_in_place, self.is_initialized, self.is_passing_through = 0, False, False

    def reorder_cache(self, beam_idx: Tensor) -> None:
        self.batch_select_indices(beam_idx)

    def batch_repeat_interleave(self, repeats: int) -> None:
        self.batch_select_indices(torch.arange(self.rows.num_rows).repeat_interleave(repeats))

    def batch_select_indices(self, indices: Any) -> None:
        if (rows := self.rows).length:
            rows.select(row_numbers(rows.num_rows, indices))

    def fork(self, cache: Cache, owner: object) -> "PagedLayer":
        clone = PagedLayer(cache, self._rows.fork(owner))
        clone.__dict__.update({name: value for name, value in vars(self).items() if name not in ("_cache", "_rows")})
        return clone

    def _first_visible(self) -> int:
        return max(0, self.get_seq_length() - self._rows.window + 1) if self._rows.window else 0

    def _visible(self) -> tuple[Tensor, Tensor]:
        """Their reader may edit them in place, so until the next update these very tensors are the layer's content."""
        rows = self.rows
        keys, values = rows.read(rows.first)
        if self._dtypes:
            keys, values = keys.to(self._dtypes[0]), values.to(self._dtypes[1])
        rows.replace(keys, values)
        return rows.read(self._first_visible())

    def _replace(self, keys: Tensor, values: Tensor) -> None:
        self._rows.first = self._first_visible()
        self._rows.replace(keys, values)


def cropped_length(length: int, tokens_to_remove: int) -> int:
    """A positive argument means what it means to the installed `DynamicLayer`: an error, or the length to keep."""
    if tokens_to_remove <= 0:
        return max(0, length + int(tokens_to_remove))
    stock = DynamicLayer()
    stock.update(torch.empty(1, 1, length, 1), torch.empty(1, 1, length, 1))
    stock.crop(tokens_to_remove)
    return int(stock.get_seq_length())


def row_numbers(count: int, indices: Any) -> list[int]:
    """Resolve anything that indexes a tensor's rows."""
    return torch.arange(count, device="cpu")[indices.cpu() if isinstance(indices, Tensor) else indices].tolist()
