"""A recurrent layer of a `PagedCache`: Transformers' own, which has no tensors while its state is with the engine."""

import copy
import functools
import weakref
from typing import Any

import torch
from transformers import Cache
from transformers.cache_utils import CacheLayerMixin

from hf_paged.errors import PagedError
from hf_paged.patches.compat import STATE_CONTENT, STATE_FIELDS, STATE_LENGTH, WINDOW_TENSOR

OWN_FIELDS = {"_cache", "_hidden", "length_in_place"}


class StateLayer:
    """Mixed into the class of such a layer. To read its content switches the cache over to the gathered state."""

    length_in_place = 0

    @staticmethod
    def of(layer: CacheLayerMixin, cache: Cache) -> "StateLayer":
        """Take over the content of a stock layer."""
        own: StateLayer = object.__new__(_mixed_into(layer.__class__))
        vars(own).update(vars(layer), _cache=weakref.ref(cache), _hidden={})
        return own

    def hold(self, length: int) -> None:
        """Stand for this many columns that the engine has, or with none, be the stock layer again."""
        state, self.length_in_place = vars(self), length
        if length:
            state["_hidden"].update({name: state.pop(name) for name in STATE_CONTENT if name in state})
        else:
            state.update(state["_hidden"], _hidden={})

    def __getattr__(self, name: str) -> Any:
        if name not in vars(self).get("_hidden", ()):
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
        if (cache := self._cache()) is None:
            raise PagedError("this layer's PagedCache is gone, and its state with it: keep the cache in a variable")
        cache._start_gathering()
        return vars(self)[name]

    def get_seq_length(self) -> Any:
        return self.length_in_place or super().get_seq_length()  # type: ignore[misc]

    @property
    def is_understood(self) -> bool:
        """Whether we know all that a step would change in it."""
        known = STATE_FIELDS | STATE_CONTENT | OWN_FIELDS | {WINDOW_TENSOR}
        return vars(self).keys() <= known and not vars(self).get("record_past")

    @property
    def num_columns(self) -> int:
        """1 if it keeps no count."""
        return self.length_in_place or int(vars(self).get(STATE_LENGTH, 1))

    def count_columns(self, length: int) -> None:
        if (count := vars(self).get(STATE_LENGTH)) is not None:
            with torch.inference_mode(False):
                vars(self)[STATE_LENGTH] = torch.full_like(count, length)

    def stock(self) -> Any:
        """Return a copy of the stock layer within, which is empty while the state is with the engine."""
        layer: Any = object.__new__(type(self).__bases__[1])
        own = {name: value for name, value in vars(self).items() if name not in OWN_FIELDS}
        vars(layer).update(copy.deepcopy(own | self._hidden))
        return layer


@functools.cache
def _mixed_into(kind: type) -> type:
    return type(kind.__name__, (StateLayer, kind), {})
