"""Notices when a model has changed, cheaply enough to ask at every call."""

import hashlib
import os
from collections import defaultdict
from collections.abc import Hashable
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig

SAMPLE_SIZE = 32  # values read from each parameter and buffer
PLAIN = {bool, int, float, str, type(None), torch.dtype, torch.device}
# Attributes that no forward depends on, or that are covered elsewhere.
IGNORED = set(vars(nn.Module())) - {"training"} | {
    "_hf_paged",
    "_replicate_for_data_parallel",
    "generate",
    "generation_config",
    "_is_hf_initialized",
    "_gradient_checkpointing_func",
    "_require_grads_hook",
    "_require_grads_hooks",
    "_output_capturing_hooks_installed",
}


def structure(modules: list[nn.Module]) -> tuple[tuple[int, ...], tuple[Hashable, ...]]:
    """The identity of the modules, and all else about them but their hooks and the values of their tensors."""
    settings = []
    configs: dict[int, Hashable] = {}
    for module in modules:
        state = vars(module)
        settings.append(
            (
                type(module),
                *[(name, _describe(state[name], configs)) for name in state if name not in IGNORED],
                *[(p.dtype, p.device, type(p)) for p in state["_parameters"].values() if p is not None],
            )
        )
    return tuple(map(id, modules)), tuple(settings)


def weights_digest(modules: list[nn.Module]) -> bytes:
    """Sees any tracked write and any dense edit. An edit of a few values through `.data` is not seen."""
    facts: list[Any] = []
    samples = defaultdict(list)
    try:
        with torch.no_grad():
            for module in modules:
                for tensor in (*module._parameters.values(), *module._buffers.values()):
                    if tensor is None or tensor.is_meta or not tensor.numel():
                        continue
                    # Some buffers are rewritten with the same values by every forward.
                    if isinstance(tensor, nn.Parameter) and not tensor.is_inference():
                        facts.append((id(tensor), tensor._version))
                    local = tensor.to_local() if hasattr(tensor, "to_local") else tensor
                    facts.append(local.data_ptr())  # CUDA graphs hold addresses
                    samples[local.dtype, local.device].append(_sample(local))
            digest = hashlib.sha256(repr(facts).encode())
            by_device = defaultdict(list)
            for (_, device), parts in samples.items():
                by_device[device].append(torch.cat(parts).view(torch.uint8))
            for parts in by_device.values():
                digest.update(torch.cat(parts).cpu().numpy().tobytes())
    except (RuntimeError, TypeError, NotImplementedError):
        return os.urandom(32)  # a kind of tensor that cannot be read counts as always changed
    return digest.digest()


def walk(model: nn.Module) -> list[nn.Module]:
    """As `model.modules()`, without building names."""
    modules = [model]
    seen = {id(model)}
    for module in modules:
        for child in module._modules.values():
            if child is not None and id(child) not in seen:
                seen.add(id(child))
                modules.append(child)
    return modules


def _sample(tensor: Tensor) -> Tensor:
    count = tensor.numel()
    if tensor.is_contiguous():
        stride = max(1, count // SAMPLE_SIZE - 1) | 1  # odd, so that the sample is not one column
        return tensor.as_strided((min(SAMPLE_SIZE, (count - 1) // stride + 1),), (stride,))
    return tensor.take(
        torch.linspace(0, count - 1, SAMPLE_SIZE, dtype=torch.float64, device="cpu").long().to(tensor.device)
    )


def _describe(value: Any, configs: dict[int, Hashable], depth: int = 0) -> Hashable:
    if type(value) in PLAIN:
        return value
    if isinstance(value, PreTrainedConfig):
        if id(value) not in configs:
            configs[id(value)] = None
            configs[id(value)] = _describe(vars(value), configs)
        return configs[id(value)]
    if depth < 3 and isinstance(value, dict):
        return tuple([(key, _describe(item, configs, depth + 1)) for key, item in value.items()])
    if depth < 3 and isinstance(value, list | tuple | set):
        return tuple([_describe(item, configs, depth + 1) for item in value])
    if isinstance(value, Tensor):
        return id(value), 0 if value.is_inference() else value._version
    return id(value.__func__ if isinstance(value, MethodType) else value)
