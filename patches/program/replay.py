"""Runs a module's program in place of its forward, whenever it is called as it was when that was recorded."""

import logging
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor
from torch.utils._pytree import TreeSpec, tree_flatten, tree_unflatten

from hf_paged.engine.forward_batch import autocast_as, autocast_state
from hf_paged.errors import StateLostError, is_out_of_memory
from hf_paged.kernels.fused import PLAIN_TENSORS, MismatchError, Rows, Weight
from hf_paged.kernels.segments import FusedSegment
from hf_paged.patches.model.attention import StandIn, current_handler
from hf_paged.patches.model.packed import PagedHandler
from hf_paged.patches.program.graph import Signature, Size, Value, values_in
from hf_paged.patches.program.recording import Node

logger = logging.getLogger("hf_paged")

LEAVES = {Tensor, bool, int, float, str, type(None)}
Units = dict[tuple[int, int], int]  # the numbers of tokens and of logits


class Run(NamedTuple):
    handler: PagedHandler
    units: Units
    device_types: list[str]


class Action(NamedTuple):
    inputs: Sequence[Hashable]
    outputs: Sequence[Hashable]
    compute: Callable[[list[Tensor], Run], Sequence[Any]]


class Program(NamedTuple):
    signature: Signature
    actions: list[Action]
    finished: list[list[Hashable]]  # after each action


class Replay:
    """A module's forward. It has a program for each of the module's calls, under each state of autocast."""

    def __init__(
        self, forward: Callable[..., Any], device: torch.device, is_repeatable: bool, programs: list[Program]
    ) -> None:
        self.forward = forward
        self.is_repeatable = is_repeatable  # it updates no recurrent state
        self.device_types = [device.type]
        self.programs = programs
        self.num_fallbacks = 0
        self._last: tuple[object, object, Program | None, Units] = None, None, None, {}

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        handler = cast(PagedHandler, current_handler.get())
        leaves, form = _flattened(args, kwargs)
        facts = form, handler.count, autocast_state(self.device_types), list(map(_facts, leaves))
        last, programs, program, units = self._last
        if form is None or facts != last or programs is not self.programs:  # most calls are like the one before
            program, units = self._find(tree_flatten((args, kwargs))[1], leaves, handler)
            self._last = facts, self.programs, program, units
        if program is not None:
            try:
                with autocast_as((), self.device_types):  # its casts are in the program
                    return _run(program, leaves, Run(handler, dict(units), self.device_types))
            except (MismatchError, RuntimeError, IndexError) as error:
                if is_out_of_memory(error) or isinstance(error, StateLostError):
                    raise
                level = logging.DEBUG if self.is_repeatable else logging.WARNING
                name = type(program.signature.module).__name__
                logger.log(level, "hf_paged: running the code of %s, as %s", name, error)
                if not self.is_repeatable:
                    self.programs = [other for other in self.programs if other is not program]
                    raise StateLostError from error
                handler.count = facts[1]  # to store the same keys and values again does no harm
        self.num_fallbacks += 1
        return self.forward(*args, **kwargs)

    def _find(self, spec: TreeSpec, leaves: list[Any], handler: PagedHandler) -> tuple[Program | None, Units]:
        autocast = autocast_state(self.device_types)
        for program in self.programs:
            signature, run = program.signature, Run(handler, {}, self.device_types)
            is_in_turn = not signature.attentions or signature.attentions.start == handler.count
            is_alike = is_in_turn and signature.autocast == autocast and signature.input_spec == spec
            if is_alike and _matches(signature.inputs, leaves, run):
                return program, run.units
        return None, {}


def _flattened(args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[list[Any], object]:
    """Return the leaves, and something that is equal for equal structures, or None. Torch's own way takes longer."""
    leaves: list[Any] = []
    form: list[object] = [len(args), *kwargs]
    for value in (*args, *kwargs.values()):
        form.append(len(value) if type(value) is tuple else None)
        leaves += value if type(value) is tuple else (value,)
    if all(type(leaf) in LEAVES or isinstance(leaf, StandIn) for leaf in leaves):
        return leaves, form
    return tree_flatten((args, kwargs))[0], None


def _facts(leaf: Any) -> object:
    kind = type(leaf)
    return (leaf.dtype, leaf.shape, leaf.device) if kind is Tensor else (kind, leaf) if kind in LEAVES else kind


def _run(program: Program, leaves: list[Any], run: Run) -> Any:
    signature, count = program.signature, run.handler.count
    values = {value: leaf for value, leaf in zip(signature.inputs, leaves, strict=True) if isinstance(value, Value)}
    tensors = cast(dict[Hashable, Tensor], values)
    for (inputs, outputs, compute), finished in zip(program.actions, program.finished, strict=True):
        tensors.update(zip(outputs, compute([tensors[key] for key in inputs], run), strict=True))
        for key in finished:
            del tensors[key]
    run.handler.count = count + len(signature.attentions)
    results = [_laid_out(values[x], x) if isinstance(x, Value) else _filled(x, [], run) for x in signature.outputs]
    return tree_unflatten(results, signature.output_spec)


def _matches(expected: Sequence[Any], actual: Sequence[Any], run: Run) -> bool:
    """Compare leaves or sizes, and learn the numbers of tokens and of logits from them."""
    if len(expected) != len(actual):
        return False
    for wanted, given in zip(expected, actual, strict=True):
        if isinstance(wanted, Value):
            is_alike = type(given) in PLAIN_TENSORS and (given.dtype, given.device) == (wanted.dtype, wanted.device)
            is_alike = is_alike and _matches(wanted.shape, given.shape, run)
        elif isinstance(wanted, Size):
            is_alike = type(given) is int and given > 0
            is_alike = is_alike and given == wanted.factor * run.units.setdefault(wanted.unit, given // wanted.factor)
        else:
            is_alike = type(given) is type(wanted) and (isinstance(given, StandIn) or given == wanted)
        if not is_alike:
            return False
    return True


def _filled(tree: Any, tensors: list[Tensor], run: Run) -> Any:
    """Put numbers in for sizes, and for values the tensors, which it takes from the end of the list."""
    kind = type(tree)
    if kind is Value:
        return tensors.pop()
    if kind is Size:
        if tree.unit not in run.units:
            raise MismatchError("its arguments do not tell the size of the batch")
        return tree.factor * run.units[tree.unit]
    if kind is tuple:
        return [_filled(item, tensors, run) for item in tree]
    return {name: _filled(item, tensors, run) for name, item in tree.items()} if kind is dict else tree


def _laid_out(tensor: Tensor, value: Value) -> Tensor:
    return tensor.contiguous() if value.is_contiguous else tensor


def origin_action(value: Value, origin: Weight | Tensor) -> Action:
    def look_up(tensors: list[Tensor], run: Run) -> list[Any]:
        found = [origin.table.get(origin.name) if isinstance(origin, Weight) else origin]
        if not _matches([value], found, run):
            raise MismatchError("a weight has been replaced by another kind of tensor")
        return found

    return Action([], [value], look_up)


def segment_action(segment: FusedSegment, count: Size) -> Action:
    def compute(tensors: list[Tensor], run: Run) -> list[Tensor]:
        return segment(tensors, _filled(count, [], run), run.handler.step)

    return Action(segment.inputs, segment.outputs, compute)


def import_action(value: Value, rows: Rows) -> Action:
    axis = value.row_axis

    def compute(tensors: list[Tensor], run: Run) -> list[Tensor]:
        return [(tensors[0].movedim(axis, 0) if axis else tensors[0]).reshape(-1, rows.width).contiguous()]

    return Action([value], [rows], compute)


def export_action(rows: Rows, value: Value) -> Action:
    axis = cast(int, value.row_axis)
    shape = -1, *value.row_shape[:axis], *value.row_shape[axis + 1 :]

    def compute(tensors: list[Tensor], run: Run) -> list[Tensor]:
        tensor = tensors[0].to(value.dtype).view(shape)
        return [tensor.movedim(0, axis) if axis else tensor]

    return Action([rows], [value], compute)


def torch_action(node: Node) -> Action:
    target, is_in_place = node.target, hasattr(node.target, "_schema") and node.target._schema.is_mutable

    def compute(tensors: list[Tensor], run: Run) -> Sequence[Any]:
        if is_in_place:  # others may still read the tensor as it was
            tensors[0] = tensors[0].clone(memory_format=torch.contiguous_format)
        tensors.reverse()
        result = target(*_filled(node.args, tensors, run), **_filled(node.kwargs, tensors, run))
        return result if isinstance(result, tuple | list) else [result]

    return Action(list(values_in((node.args, node.kwargs))), node.outputs, compute)


def module_action(node: Node) -> Action:
    """Call an eager module. It gets copies, which it may write to, and its results must be of the recorded kind."""
    signature: Signature = node.target
    inputs = list(values_in(node.args))
    places = [place for place, output in enumerate(signature.outputs) if isinstance(output, Value)]

    def compute(tensors: list[Tensor], run: Run) -> list[Tensor]:
        copies = [_laid_out(tensor.clone(), value) for tensor, value in zip(tensors, inputs, strict=True)]
        args, kwargs = tree_unflatten(_filled(node.args, copies[::-1], run), signature.input_spec)
        if signature.attentions:
            run.handler.count = signature.attentions.start
        before = run.handler.count
        with autocast_as(signature.autocast, run.device_types):
            leaves, spec = tree_flatten(signature.module.forward(*args, **kwargs))
        is_alike = spec == signature.output_spec and _matches(signature.outputs, leaves, run)
        if not is_alike or run.handler.count != before + len(signature.attentions):
            raise MismatchError(f"{type(signature.module).__name__} has returned another kind of result")
        return [leaves[place] for place in places]

    return Action(inputs, [signature.outputs[place] for place in places], compute)
