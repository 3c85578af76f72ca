"""A recurrent layer of a `PagedCache`: Transformers' own, which has no tensors while its state is with the engine."""

import copy
import functools
import weakref
from typing import Any

from transformers import Cache
from transformers.cache_utils import CacheLayerMixin

from hf_paged.errors import PagedError

CONTENT = {"conv_states", "recurrent_states", "has_previous_state", "keys", "values"}
CONTENT |= {"is_conv_states_initialized", "is_recurrent_states_initialized"}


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
            state["_hidden"].update({name: state.pop(name) for name in CONTENT if name in state})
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

    def stock(self) -> Any:
        """Return a copy of the stock layer within, which is empty while the state is with the engine."""
        layer: Any = object.__new__(type(self).__bases__[1])
        own = {
            name: value for name, value in vars(self).items() if name not in ("_cache", "_hidden", "length_in_place")
        }
        vars(layer).update(copy.deepcopy(own | self._hidden))
        return layer


@functools.cache
def _mixed_into(kind: type) -> type:
    return type(kind.__name__, (StateLayer, kind), {})
