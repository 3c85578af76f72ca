"""A paged KV cache, PagedAttention kernels and continuous batching for the Transformers model you already have."""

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
