"""Keeps work off torch's global generators, which belong to the user and to every other thread."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.utils._python_dispatch import TorchDispatchMode


class OwnGenerator(TorchDispatchMode):
    """Within it, this thread's operators draw from generators of its own, one on each device."""

    def __init__(self, seed: int = 0) -> None:
        super().__init__()
        self.seed = seed
        self.generators: dict[torch.device, torch.Generator] = {}

    def __torch_dispatch__(self, func: OpOverload, types: object, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not draws(func) or kwargs.get("generator") is not None:
            return func(*args, **kwargs)
        device = kwargs.get("device") or (args[0].device if isinstance(args[0], Tensor) else torch.device("cpu"))
        if device not in self.generators:
            self.generators[device] = torch.Generator(device).manual_seed(self.seed)
        generator = self.generators[device]
        if func is torch.ops.aten.native_dropout.default:  # a GPU's fused form, which takes no generator
            kept = torch.empty_like(args[0], dtype=torch.bool).bernoulli_(1 - args[1], generator=generator)
            return args[0] * kept / (1 - args[1] or 1), kept
        return func.overloadpacket(*args, **kwargs | {"generator": generator})


class GeneratorsByRow(TorchDispatchMode):
    """Splits each draw evenly by rows, so that every part gets what its seed would give it alone."""

    def __init__(self, seeds: Sequence[int]) -> None:
        super().__init__()
        self._parts = list(map(OwnGenerator, seeds))

    def __torch_dispatch__(self, func: OpOverload, types: object, args: Any = (), kwargs: Any = None) -> Any:
        if not draws(func) or len(self._parts) == 1:
            return self._parts[0].__torch_dispatch__(func, types, args, kwargs)
        pairs = zip(self._parts, args[0].chunk(len(self._parts)), strict=True)
        results = [part.__torch_dispatch__(func, types, (rows, *args[1:]), kwargs) for part, rows in pairs]
        return args[0] if func._schema.is_mutable else torch.cat(results)


def draws(operator: OpOverload) -> bool:
    """Fused attention has the tag whether or not it drops anything."""
    return torch.Tag.nondeterministic_seeded in operator.tags and "attention" not in operator.overloadpacket.__name__
