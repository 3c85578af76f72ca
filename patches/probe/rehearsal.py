"""Runs a scratch copy of a model first, so that no forward of the probe leaves a trace on the model itself.

Layers of any library may keep state: bitsandbytes repacks its weights at a first forward in eval mode, and an observer
or a batch norm learns from every input.
"""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch._ops import OpOverload
from torch.utils._pytree import tree_leaves
from transformers import PreTrainedModel

from hf_paged.engine.forward_batch import AutocastState, autocast_as, autocast_state
from hf_paged.errors import NotPageable, is_out_of_memory
from hf_paged.kernels.checksum import checksums
from hf_paged.kernels.draws import OwnGenerator
from hf_paged.kernels.fused import FLOATS, PLAIN_TENSORS
from hf_paged.patches import compat
from hf_paged.patches.model.attention import run_with
from hf_paged.patches.model.dropout import NoDropout, without_dropout
from hf_paged.patches.model.inventory import IGNORED, PLAIN, Inventory
from hf_paged.patches.model.tokens import input_device, ordinary_tokens
from hf_paged.patches.model.view import leaving_no_trace, make_view, walk
from hf_paged.patches.probe.audit import Audit
from hf_paged.patches.probe.operators import draws_random_numbers
from hf_paged.patches.probe.side_effects import memory_of

LENGTHS = 2, 5
MAX_COPIED = 1 << 16  # elements. The copy shares the memory of a larger tensor, and may not write to it
CALL_EVAL = "Call model.eval() to generate"
FREEZE = "To use the kernels, freeze it while you generate, as model.eval() does for a batch norm"


def first_forward_changes(model: PreTrainedModel, inventory: Inventory) -> bool:
    """Raise `NotPageable` if every forward changes the model, or draws random numbers other than by dropout."""
    if model.config.is_encoder_decoder or compat.other_sharding(model):
        return False  # the probe refuses these without a forward
    scratch, audit = scratch_copy(model, "eager"), Audit(inventory)
    with trial(scratch, inventory):
        before = _states(scratch)
        for length in LENGTHS:
            try:
                with Sandbox(scratch) as sandbox:
                    audit.run(lambda: _forward(scratch, length), sandbox.written)  # noqa: B023
            except Exception as error:
                if isinstance(error, NotPageable) or is_out_of_memory(error):
                    raise
            if sandbox.generators and audit.foreign:
                raise draws_random_numbers(list(audit.foreign)[-1])
            if sandbox.generators:
                raise NotPageable("it draws random numbers other than by dropout", CALL_EVAL)
            after = _states(scratch)
            if not (changed := [module for module in before if before[module] != after.get(module)]):
                return length != LENGTHS[0]
            before = after
    raise _keeps_state(changed[0])


def run_first_forward(model: PreTrainedModel) -> None:
    """Change the model as the call that is about to run would: in the same mode, and under its autocast."""
    with torch.no_grad(), without_dropout(model):
        _forward(make_view(model, None), LENGTHS[0])


@contextmanager
def trial(model: PreTrainedModel, inventory: Inventory) -> Iterator[NoDropout]:
    """The state in which all forwards of the probe run."""
    autocast = probed_autocast(inventory)
    with leaving_no_trace(model), autocast_as(autocast, dict(autocast)), without_dropout(model) as dropout:
        yield dropout


def probed_autocast(inventory: Inventory) -> AutocastState:
    """A model of several dtypes may run only under autocast, so it is probed under each state. Others, under none."""
    if not (state := autocast_state(("cpu", "cuda"))):
        return ()
    weights = inventory.parameters()
    if len({weight.dtype for weight in weights} & set(FLOATS)) < 2:
        return ()
    return tuple((kind, dtype) for kind, dtype in state if kind in {weight.device.type for weight in weights})


def scratch_copy(model: PreTrainedModel, attention: str | None) -> PreTrainedModel:
    """A view with modules, tensor objects and layers' state of its own. Run it in a `Sandbox`."""
    scratch, copies = make_view(model, attention, copies=lambda _: True), dict[int, Any]()
    with torch.inference_mode(False):
        for module in walk(scratch):
            state, package = vars(module), type(module).__module__.partition(".")[0]
            names = state.keys() - IGNORED | {name for name in ("_parameters", "_buffers") if state[name]}
            state.update({name: _duplicate(state[name], package, copies) for name in names})
    return scratch


class Sandbox(OwnGenerator):
    """Stops a scratch copy before it writes to the memory that it shares with the model."""

    def __init__(self, scratch: nn.Module) -> None:
        super().__init__()
        self.written: set[int] = set()
        tensors = ((module, tensor) for module in walk(scratch) for tensor in _state_of(module))
        self._shared = {memory_of(each): module for module, each in tensors if _is_dense(each) and not _is_small(each)}

    def __torch_dispatch__(self, func: OpOverload, types: object, args: Any = (), kwargs: Any = None) -> Any:
        if func._schema.is_mutable:
            given = dict(zip((each.name for each in func._schema.arguments), args, strict=False)) | (kwargs or {})
            names = (each.name for each in func._schema.arguments if each.alias_info and each.alias_info.is_write)
            for tensor in filter(_is_dense, tree_leaves(list(map(given.get, names)))):
                if (module := self._shared.get(memory_of(tensor))) is not None:
                    raise _keeps_state(module)
                self.written.add(memory_of(tensor))
        return super().__torch_dispatch__(func, types, args, kwargs)


def _forward(view: PreTrainedModel, length: int) -> None:
    ids = ordinary_tokens(view, sum(LENGTHS))[None, -length:].to(input_device(view))
    run_with(None, lambda: view(input_ids=ids, attention_mask=torch.ones_like(ids), use_cache=False), view)


def _duplicate(value: Any, package: str, copies: dict[int, Any]) -> Any:
    """Follow tensors, containers, and the objects of a layer's own package, such as a quantizer's state."""
    if id(value) in copies:
        return copies[id(value)][1]
    kind = type(value)
    if kind is dict:
        return {key: _duplicate(item, package, copies) for key, item in value.items()}
    if kind is list:
        return [_duplicate(item, package, copies) for item in value]
    if _is_dense(value):
        data = value.data.clone() if _is_small(value) else value.data
        clone = Tensor._make_subclass(kind, data, value.requires_grad and not data.is_inference())
    elif package != "transformers" and kind.__module__.startswith(f"{package}.") and _is_record(value):
        clone = copy.copy(value)
    else:
        return value
    copies[id(value)] = value, clone
    vars(clone).update(_duplicate(vars(value), package, copies))
    return clone


def _is_record(value: object) -> bool:
    return hasattr(value, "__dict__") and not callable(value) and not isinstance(value, Tensor)


def _states(scratch: nn.Module) -> dict[nn.Module, list[object]]:
    held = {module: _state_of(module) for module in walk(scratch)}
    small = {id(each): each for state in held.values() for each in state if _is_dense(each) and _is_small(each)}
    sums = dict(zip(small, checksums(list(small.values())), strict=True))
    return {
        module: [sums.get(id(each), memory_of(each)) if _is_dense(each) else repr(each) for each in state]
        for module, state in held.items()
    }


def _state_of(module: nn.Module) -> list[Any]:
    """The attributes of Transformers' own modules are bookkeeping."""
    values = [*compat.stored(module._parameters).values(), *compat.stored(module._buffers).values()]
    if not type(module).__module__.startswith("transformers."):
        values += [value for name, value in vars(module).items() if name not in IGNORED]
    return [value for value in values if type(value) in PLAIN or _is_dense(value)]


def _is_dense(value: object) -> bool:
    if not isinstance(value, Tensor) or value.is_meta or value.is_quantized or value.layout is not torch.strided:
        return False
    return type(value) in PLAIN_TENSORS or (nn.Parameter in type(value).__mro__ and type(value.data) is Tensor)


def _is_small(tensor: Tensor) -> bool:
    return tensor.numel() <= MAX_COPIED


def _keeps_state(module: nn.Module) -> NotPageable:
    return NotPageable(f"its {type(module).__name__} updates itself at each forward", FREEZE)
