"""A forward that is given a `PagedCache` runs on the engine. Every other forward goes straight through."""

import builtins
import functools
from collections.abc import Callable
from types import FunctionType
from typing import Any

import torch
from transformers import PreTrainedModel

from hf_paged.fork import go_serial_if_forked
from hf_paged.patches.cache.access import (
    forward_hooked,
    forward_in_place,
    implied_mask,
    is_cache_of,
    start_gathering,
    start_hooked,
)
from hf_paged.patches.cache.paged_cache import PagedCache
from hf_paged.patches.compat import CACHE_NAMES
from hf_paged.patches.forward_route import choose_forward_route
from hf_paged.patches.model.attention import current_view
from hf_paged.patches.model.foreign import PREVIOUS
from hf_paged.patches.model.view import uncompiled


def make_forward(model_type: Any) -> Callable[..., Any]:
    """A plain function with the model's signature. It holds no state, so that others can wrap, rebind and copy it."""

    def template(model: PreTrainedModel, *args: Any, **kwargs: Any) -> Any:
        return _ByName.dispatch(model, args, kwargs)

    # `datasets` pickles this function with its globals, so it gets only those that it needs.
    forward = FunctionType(template.__code__, {"__name__": __name__, "__builtins__": builtins, "_ByName": _ByName})
    functools.update_wrapper(forward, model_type.forward)
    forward._is_hf_paged = True  # type: ignore[attr-defined]
    return forward


def dispatch(model: PreTrainedModel, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    cache = kwargs.get("cache", kwargs.get("past_key_values"))
    if isinstance(cache, PagedCache) and is_cache_of(cache, model):
        return _forward_over_cache(model, cache, args, kwargs)
    # A library's wrapper around this forward may be tied to the model, even when it is called on the view.
    view = None if torch.compiler.is_compiling() else current_view.get()
    if view is not None and view._parameters is model._parameters:
        model = view
    previous = model.__dict__.get(PREVIOUS)
    return previous(*args, **kwargs) if previous else type(model).forward(model, *args, **kwargs)


@torch.compiler.disable
def _forward_over_cache(
    model: PreTrainedModel, cache: PagedCache, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    go_serial_if_forked()
    arguments = {name: value for name, value in kwargs.items() if name not in CACHE_NAMES}
    if args:
        arguments["input_ids"] = args[0]
    arguments |= implied_mask(cache, arguments)
    route = choose_forward_route(cache, arguments, len(args))
    if route.prepared is not None:
        return forward_in_place(cache, route.prepared, arguments)
    if route.hooked is not None and route.step_mask is not None:
        return forward_hooked(cache, route.hooked, route.step_mask, arguments)
    if route.hooked is None:
        start_gathering(cache, route.reason)
    else:
        start_hooked(cache, route.reason)
        model = route.hooked.view_for_prompts()
    previous = uncompiled(model.__dict__.get(PREVIOUS))
    return previous(*args, **kwargs) if previous else type(model).forward(model, *args, **kwargs)


class _ByName:
    """A class is pickled by its name alone, whereas a function would bring its own globals along."""

    dispatch = staticmethod(dispatch)
