"""A paged KV cache, PagedAttention kernels and continuous batching for the Transformers model you already have."""

import importlib
from typing import TYPE_CHECKING, Any

from hf_paged import fork  # noqa: F401  It must see this process before any fork

if TYPE_CHECKING:
    from hf_paged.api import disable, enable, release, stats
    from hf_paged.errors import CapacityError, PagedError, UnsupportedError
    from hf_paged.patches.cache.paged_cache import PagedCache
    from hf_paged.server import create_app
    from hf_paged.statistics import Stats
    from hf_paged.text import Completion, Score, TextGenerator

__all__ = [
    "CapacityError",
    "Completion",
    "PagedCache",
    "PagedError",
    "Score",
    "Stats",
    "TextGenerator",
    "UnsupportedError",
    "create_app",
    "disable",
    "enable",
    "release",
    "stats",
]
_MODULES = "errors", "statistics", "api", "patches.cache.paged_cache", "text", "server"


def __getattr__(name: str) -> Any:
    """Each name is imported on first use, so that `hf-paged --help` need not wait for torch."""
    for module in _MODULES if name in __all__ else ():
        if value := getattr(importlib.import_module(f"hf_paged.{module}"), name, None):
            return globals().setdefault(name, value)
    raise AttributeError(f"module 'hf_paged' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
