"""The options of `enable`, checked."""

import re
from dataclasses import dataclass
from numbers import Integral
from typing import Literal, get_args

from hf_paged.pickles import Versioned

BLOCK_SIZES = tuple(2**power for power in range(9))
Preemption = Literal["auto", "recompute", "swap"]
BackendName = Literal["auto", "triton", "cpu", "flex", "virtual", "reference"]
RouteName = Literal["auto", "lockstep", "cache"]
CHOICES = {"preemption": get_args(Preemption), "backend": get_args(BackendName), "route": get_args(RouteName)}
UNITS = {"": 1, "b": 1} | {
    prefix + suffix: base**power
    for power, prefix in enumerate("kmgt", start=1)
    for suffix, base in (("b", 1000), ("ib", 1024))
}


@dataclass(frozen=True)
class Options(Versioned):
    block_size: int | None = None
    num_blocks: int | None = None
    max_kv_memory: int | str | None = None
    max_batch_tokens: int | None = None
    max_running: int | None = None
    prefix_cache: bool = True
    preemption: str = "auto"
    backend: str = "auto"
    route: str = "auto"
    kv_budget: int | None = None
    strict: bool = False
    progress: bool | str = "auto"
    speculate: bool | str = "auto"
    kv_dtype: str | None = None

    def __post_init__(self) -> None:
        for name in ("block_size", "num_blocks", "max_batch_tokens", "max_running", "kv_budget"):
            value = getattr(self, name)
            if value is not None:
                if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < 1:
                    raise ValueError(f"{name} must be a positive integer or None, not {value!r}")
                object.__setattr__(self, name, int(value))
        for name, choices in CHOICES.items():
            if getattr(self, name) not in choices:
                raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, not {getattr(self, name)!r}")
        for name in ("prefix_cache", "strict"):
            if not isinstance(getattr(self, name), bool):
                raise ValueError(f"{name} must be True or False, not {getattr(self, name)!r}")
        if not isinstance(self.progress, bool) and self.progress != "auto":
            raise ValueError(f"progress must be True, False or 'auto', not {self.progress!r}")
        if self.speculate is not False and self.speculate != "auto":
            raise ValueError(f"speculate must be 'auto' or False, not {self.speculate!r}")
        if self.tokens_per_block not in BLOCK_SIZES:
            raise ValueError(f"block_size must be a power of two from 1 to 256, not {self.block_size}")
        if self.max_bytes is not None and self.num_blocks is not None:
            raise ValueError("num_blocks and max_kv_memory both cap the KV cache: give only one")
        if self.kv_budget is not None and self.kv_budget < 2 * self.tokens_per_block:
            raise ValueError(
                f"kv_budget={self.kv_budget} is too small: whole blocks are evicted, so it must be at least two "
                f"blocks ({2 * self.tokens_per_block} tokens). Raise it, or lower block_size"
            )
        if self.kv_dtype not in (None, "int8"):
            raise ValueError(f"kv_dtype must be 'int8', or None for the model's own dtype, not {self.kv_dtype!r}")
        if self.lossy and self.route == "cache":
            raise ValueError(f"route='cache' cannot honour {self.lossy}: drop one of the two")
        if self.kv_dtype and not self.has_compact_pools:
            raise ValueError(f"backend={self.backend!r} cannot honour kv_dtype: drop one of the two")
        if self.kv_budget is not None and self.backend == "virtual":
            raise ValueError("backend='virtual' keeps sequences contiguous, so it cannot honour kv_budget: drop one")

    @property
    def lossy(self) -> str | None:
        """Name an option that only the paged kernels can honour."""
        return "kv_budget" if self.kv_budget else "kv_dtype" if self.kv_dtype else None

    @property
    def has_compact_pools(self) -> bool:
        """Whether the backend stores latents, and int8."""
        return self.backend not in ("flex", "virtual")

    @property
    def tokens_per_block(self) -> int:
        return self.block_size or 16

    @property
    def running_limit(self) -> int:
        return self.max_running or 256

    @property
    def max_bytes(self) -> int | None:
        return None if self.max_kv_memory is None else parse_bytes(self.max_kv_memory, "max_kv_memory")


def parse_bytes(size: object, name: str) -> int:
    match = re.fullmatch(r"\s*(\d+\.?\d*)\s*([a-z]*)\s*", str(size).lower())
    count = int(float(match[1]) * UNITS.get(match[2], 0)) if match else 0
    if count < 1:
        raise ValueError(
            f"{name} must be a positive number of bytes, or a size such as '4GiB' or '500MB', not {size!r}"
        )
    return count


def format_bytes(count: float) -> str:
    for unit in ("GiB", "MiB", "KiB"):
        if count >= UNITS[unit.lower()]:
            return f"{count / UNITS[unit.lower()]:.1f} {unit}"
    return f"{count:.0f} B"
