"""Recognises a tensor-parallel model, and makes one `generate` call the same call on all of its ranks."""

import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from hashlib import sha256
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig, PreTrainedModel, StoppingCriteriaList

from hf_paged.engine.ranks import Ranks, World
from hf_paged.patches import compat

_worlds: weakref.WeakKeyDictionary[Any, Ranks] = weakref.WeakKeyDictionary()  # by process group


def is_sharded(model: PreTrainedModel) -> bool:
    """Being in a process group says nothing: replicas of a model are in one too, each with its own inputs."""
    size, mesh = compat.sharding(model)
    return size > 1 and mesh is not None


def world_of(model: PreTrainedModel) -> World:
    if compat.missing_names(model) or not is_sharded(model):
        return World()
    _, mesh = compat.sharding(model)
    group = mesh.get_group("tp" if mesh.ndim > 1 else None)
    if group not in _worlds:
        _worlds[group] = Ranks(group, torch.device(mesh.device_type))
    return _worlds[group]


def agree_on_call(world: World, model: PreTrainedModel, arguments: dict[str, Any]) -> None:
    shared = {name: value for name, value in arguments.items() if name != "streamer"}  # often on one rank only
    world.agree("the arguments of generate", lambda: _describe([shared, model.generation_config]))


def run_together(world: World, model: PreTrainedModel, arguments: dict[str, Any], generate: Callable[[], Any]) -> Any:
    """Every rank returns the same tokens, or every rank raises."""
    agree_on_call(world, model, arguments)
    try:
        with world.bounded():
            result = generate()
    except Exception as error:
        world.report(error)
        raise
    world.agree("the result of generate", lambda: _describe(getattr(result, "sequences", result)))
    return result


@contextmanager
def shared_randomness(world: World, model: PreTrainedModel) -> Iterator[None]:
    """Transformers' own loops draw from torch's generators, so the other ranks borrow the state of the first."""
    if world.size == 1:
        yield
        return
    device = model.device
    accelerators = [] if device.type in ("cpu", "meta") else [device]
    module = torch.get_device_module(device) if accelerators else None
    own = [torch.get_rng_state(), *([module.get_rng_state(device)] if module else [])]
    first = [torch.from_numpy(state) for state in world.first([state.numpy() for state in own])]
    # Ranks that were seeded alike stay alike, and the others get their own state back.
    differs = not all(map(torch.equal, own, first))
    with torch.random.fork_rng(accelerators, differs, device_type=device.type if accelerators else "cpu"):
        torch.set_rng_state(first[0])
        if module:
            module.set_rng_state(first[1], device)
        yield


class SharedCriteria(StoppingCriteriaList):
    """A row stops on all ranks once it stops on any: `max_time` reads each rank's own clock."""

    def __init__(self, criteria: list[Any], world: World) -> None:
        super().__init__(criteria)
        self.world = world

    def __call__(self, input_ids: Tensor, scores: object, **kwargs: Any) -> Tensor:
        stops = super().__call__(input_ids, scores, **kwargs)
        self.world.agree("the tokens that they chose", lambda: (input_ids.shape, input_ids[:, -1].tolist()))
        return torch.tensor(self.world.gather(stops.tolist()), device=stops.device).any(dim=0)


def _describe(value: Any) -> object:
    """The same on every rank for equal values: no devices or addresses. Callbacks count by their type."""
    if isinstance(value, Tensor):
        data = value.detach().cpu().contiguous().flatten().view(torch.uint8).numpy()
        return tuple(value.shape), value.dtype, sha256(data.tobytes()).digest()
    if isinstance(value, GenerationConfig):
        return _describe({name: item for name, item in vars(value).items() if not name.startswith("_")})
    if isinstance(value, Mapping):
        return sorted((str(name), _describe(item)) for name, item in value.items())
    if isinstance(value, list | tuple):
        return [_describe(item) for item in value]
    return value if isinstance(value, bool | int | float | str | None) else type(value).__name__
