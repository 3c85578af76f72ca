"""Records one forward as a tree of module calls, whose leaves are ATen operations.

A module is *eager* if a recording cannot stand for its own code: that reads a value on the host, draws random
numbers, writes through a view other than a slice, or computes with tensors that torch cannot see into.
Attention is a single node.
"""

import functools
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch._ops import OpOverload
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import TreeSpec, tree_flatten, tree_unflatten

from hf_paged.engine.forward_batch import AutocastState, autocast_state
from hf_paged.kernels.fused import PLAIN_TENSORS, Weight
from hf_paged.patches.model.attention import attention_dtype

ATTENTION = "attention"  # the target of a node whose arguments are the call's number, query, key, value and sinks
# These hand a tensor's memory to code that no operator stands for.
HOST_READS = {"tolist", "numpy", "data_ptr", "untyped_storage", "storage", "__array__", "__dlpack__", "__repr__"}
UNRECORDABLE_TAGS = {
    torch.Tag.data_dependent_output,
    torch.Tag.nondeterministic_seeded,
    torch.Tag.inplace_view,
    torch.Tag.dynamic_output_shape,
}


@dataclass(eq=False)
class Memory:
    """What a tensor shares with its views."""

    born: int
    is_lasting: bool  # it outlives the forward
    is_blank: bool = False  # made by `empty`, and not written to by any operator
    writes: int = 0
    writers: list["Call"] = field(default_factory=list)  # those that were open at the last write


@dataclass(eq=False)
class Traced:
    """A tensor between two writes. Time counts these."""

    shape: torch.Size
    dtype: torch.dtype
    device: torch.device
    is_contiguous: bool
    memory: Memory
    writes: int
    last_read: int = 0
    origin: Weight | Tensor | None = None  # if the forward did not make it
    slice_of: tuple[weakref.ref[Tensor], tuple[Any, ...]] | None = None  # a tensor, and the arguments of `slice`


@dataclass(eq=False)
class Node:
    target: Any
    args: Any  # a tuple, with a `Traced` for each tensor
    kwargs: dict[str, Any]
    outputs: list[Any]


@dataclass(eq=False)
class Call:
    module: nn.Module
    autocast: AutocastState
    inputs: tuple[list[Any], TreeSpec]  # of its arguments and keyword arguments
    lifetime: range
    attentions: range
    outputs: tuple[list[Any], TreeSpec] = field(init=False)
    body: list["Node | Call"] = field(default_factory=list)
    writes_to_inputs: bool = False


class Recorder(TorchDispatchMode):
    """Also the attention handler of the forward that it records."""

    def __init__(self, eager: set[nn.Module], device: torch.device) -> None:
        super().__init__()
        self.eager = eager  # which it adds to
        self.traced: list[Traced] = []
        self.calls: list[Call] = []  # in the order of their start
        self.num_attentions = 0
        self._device_types = [device.type]
        self._open: list[Call] = []
        self._by_id: dict[int, tuple[weakref.ref[Tensor], Traced]] = {}  # to hold the tensors would hold cast weights
        self._paused = _Pause()

    def declare(self, tensor: Tensor, origin: Weight | Tensor) -> None:
        """Make known a tensor that the forward finds in a module."""
        self._add(tensor, is_lasting=True).origin = origin

    def wrap(self, module: nn.Module, forward: Callable[..., Any]) -> Callable[..., Any]:
        """Return a forward whose calls are recorded as those of `module`."""

        def recorded(*args: Any, **kwargs: Any) -> Any:
            if self.calls and not self._open:
                return forward(*args, **kwargs)
            leaves, spec = tree_flatten((args, kwargs))
            with self._paused:
                inputs = [self._read(leaf) if isinstance(leaf, Tensor) else leaf for leaf in leaves]
            start, first_attention = len(self.traced), self.num_attentions
            call = Call(module, autocast_state(self._device_types), (inputs, spec), range(start, start), range(0))
            self.calls.append(call)
            if self._open:
                self._open[-1].body.append(call)
            self._open.append(call)
            try:
                result = self._finish(call, forward(*args, **kwargs))
            finally:
                self._open.pop()
            call.lifetime, call.attentions = range(start, len(self.traced)), range(first_attention, self.num_attentions)
            return result

        return recorded

    def _finish(self, call: Call, result: Any) -> Any:
        """Each output gets a tensor of its own: what the module passed through this time, it may change the next."""
        leaves, spec = tree_flatten(result)
        made, has_changed = set(self.traced[call.lifetime.start :]), False
        for index, leaf in enumerate(leaves):
            if isinstance(leaf, Tensor) and self._known(leaf) not in made:
                leaves[index], has_changed = leaf.detach(), True
            elif isinstance(leaf, Tensor):
                made.discard(self._known(leaf))
        with self._paused:
            call.outputs = [self._find(leaf) if isinstance(leaf, Tensor) else leaf for leaf in leaves], spec
        if any(isinstance(output, Traced) and output.memory.is_blank for output in call.outputs[0]):
            self.eager.add(call.module)
        return tree_unflatten(leaves, spec) if has_changed else result

    def attend(self, module: nn.Module, query: Tensor, key: Tensor, value: Tensor, arguments: dict[str, Any]) -> Tensor:
        def stand_in() -> Tensor:
            own = value.transpose(1, 2).flatten(0, 1).repeat_interleave(query.shape[1] // value.shape[1], dim=1)
            return own.to(attention_dtype(value)).contiguous()

        self.num_attentions += 1
        return self.as_one_node(
            ATTENTION, (self.num_attentions - 1, query, key, value, arguments.get("s_aux")), stand_in
        )

    def as_one_node(self, target: Any, args: tuple[Any, ...], compute: Callable[[], Tensor]) -> Tensor:
        if not self._open:
            return compute()
        with self._paused:
            inputs, result = self._read_all(args), compute()
            self._open[-1].body.append(Node(target, inputs, {}, [self._add(result)]))
        return result

    @contextmanager
    def aside(self) -> Iterator[None]:
        """Record nothing of what runs meanwhile, not even the calls of modules."""
        outer, self._open = self._open, []
        try:
            yield
        finally:
            self._open = outer

    @property
    def is_recording(self) -> bool:
        return bool(self._open)

    @property
    def innermost(self) -> nn.Module:
        return self._open[-1].module

    def note_host_read(self, tensor: Tensor) -> None:
        if self._open and not self._paused.guards:
            with self._paused:
                self._read(tensor)
            self.eager.add(self._open[-1].module)

    def __torch_dispatch__(self, func: OpOverload, types: object, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self._paused.guards or not self._open:
            return func(*args, **kwargs)
        with self._paused:
            if func is torch.ops.aten.lift_fresh.default:  # a literal, as of `torch.tensor([1, 2])`
                self.declare(args[0], args[0].clone())
                func = torch.ops.aten.clone.default
            if types or not _is_recordable(func, args) or self._has_stranger(args):
                self.eager.add(self._open[-1].module)
            node = Node(func, self._read_all(args), self._read_all(kwargs), [])
            result = func(*args, **kwargs)
            self._add_outputs(node, result)
            if func is torch.ops.aten.slice.Tensor:
                node.outputs[0].slice_of = weakref.ref(args[0]), node.args
            elif _facts(func).writes and isinstance(node.args[0], Traced):
                self._write_back(node.args[0], node.outputs[0])
        return result

    def _add_outputs(self, node: Node, result: Any) -> None:
        call, facts = self._open[-1], _facts(node.target)
        shares = node.target.is_view or facts.writes
        memory = node.args[0].memory if shares and node.args and isinstance(node.args[0], Traced) else None
        if memory is not None and node.target is torch.ops.aten.copy_.default:
            memory.is_blank = False
        if not node.target.is_view and _has_blank(node.args):
            self.eager.add(call.module)  # a kernel that torch does not know may have filled it
        if "empty" in node.target.__name__:
            memory = Memory(len(self.traced), is_lasting=False, is_blank=True)
        elif memory is not None and not node.target.is_view:
            memory.writes, memory.writers = memory.writes + 1, list(self._open)
            # A module that writes to a buffer of its own is eager, and those around it need not be.
            given = (leaf for each in self._open for leaf in each.inputs[0] if isinstance(leaf, Traced))
            is_own = memory.is_lasting and all(leaf.memory is not memory for leaf in given)
            for each in () if is_own else self._open:
                each.writes_to_inputs |= memory.born < each.lifetime.start
            if memory.is_lasting:
                self.eager.add(call.module)
        for output in result if isinstance(result, tuple | list) else [result]:
            node.outputs.append(self._add(output, memory) if isinstance(output, Tensor) else None)
            if output is not None and not isinstance(output, Tensor):
                self.eager.add(call.module)
        call.body.append(node)

    def _write_back(self, before: Traced, after: Traced | None) -> None:
        """Record a write to a slice as a new value of the tensor that it was cut from."""
        while before.slice_of is not None and (tensor := before.slice_of[0]()) is not None:
            whole: Traced = before.slice_of[1][0]
            bounds = before.slice_of[1][1:]
            if self._known(tensor) != whole:
                return
            whole.last_read, part, before, after = len(self.traced), after, whole, self._add(tensor, whole.memory)
            self._open[-1].body.append(Node(torch.ops.aten.slice_scatter.default, (whole, part, *bounds), {}, [after]))

    def _has_stranger(self, args: Any) -> bool:
        if isinstance(args, tuple | list):
            return any(map(self._has_stranger, args))
        return isinstance(args, Tensor) and (self._known(args) is None or type(args) not in PLAIN_TENSORS)

    def _read_all(self, value: Any) -> Any:
        if isinstance(value, Tensor):
            return self._read(value)
        if isinstance(value, dict):
            return {name: self._read_all(item) for name, item in value.items()}
        return tuple(map(self._read_all, value)) if isinstance(value, tuple | list) else value

    def _read(self, tensor: Tensor) -> Traced:
        traced = self._find(tensor)
        traced.last_read = len(self.traced)
        return traced

    def _find(self, tensor: Tensor) -> Traced:
        traced = self._known(tensor) or self._add(tensor, is_lasting=True)
        if traced.writes != traced.memory.writes:  # it has changed through another view
            writers = traced.memory.writers
            calls = writers[-1:] if writers == self._open else [*writers, *self._open]
            self.eager.update(call.module for call in calls)
            traced = self._add(tensor, traced.memory)
        return traced

    def _add(self, tensor: Tensor, memory: Memory | None = None, is_lasting: bool = False) -> Traced:
        memory = memory or Memory(len(self.traced), is_lasting)
        is_contiguous = tensor.layout == torch.strided and tensor.is_contiguous()
        traced = Traced(tensor.shape, tensor.dtype, tensor.device, is_contiguous, memory, memory.writes)
        self._by_id[id(tensor)] = weakref.ref(tensor), traced
        self.traced.append(traced)
        return traced

    def _known(self, tensor: Tensor) -> Traced | None:
        reference, traced = self._by_id.get(id(tensor), (None, None))
        return traced if reference is not None and reference() is tensor else None


class _Pause:
    """Keeps the recorder's own work, and a single node's, out of the recording."""

    def __init__(self) -> None:
        self.guards: list[Any] = []

    def __enter__(self) -> None:
        self.guards.append(torch._C.DisableTorchFunction())
        self.guards[-1].__enter__()

    def __exit__(self, *error: Any) -> None:
        self.guards.pop().__exit__(*error)


@contextmanager
def recording(recorder: Recorder) -> Iterator[None]:
    with _HostReads(recorder), recorder:
        yield


class _HostReads(TorchFunctionMode):
    def __init__(self, recorder: Recorder) -> None:
        super().__init__()
        self.recorder = recorder

    def __torch_function__(self, func: Callable[..., Any], types: object, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__name__", "") in HOST_READS and isinstance(args[0], Tensor):
            self.recorder.note_host_read(args[0])
        return func(*args, **(kwargs or {}))


class _Facts(NamedTuple):
    is_recordable: bool
    writes: bool  # to its first argument


@functools.cache
def _facts(func: OpOverload) -> _Facts:
    schema, tags = func._schema, set(func.tags)
    if func is torch.ops.aten.index.Tensor:  # unless it is given a mask
        tags.discard(torch.Tag.dynamic_output_shape)
    is_odd = func.__name__.startswith("as_strided") or any(each.is_write for each in schema.arguments[1:])
    return _Facts(tags.isdisjoint(UNRECORDABLE_TAGS) and not is_odd, schema.is_mutable)


def _is_recordable(func: OpOverload, args: Any) -> bool:
    if func is torch.ops.aten.index.Tensor and any(
        i is not None and i.dtype in (torch.bool, torch.uint8) for i in args[1]
    ):
        return False
    return _facts(func).is_recordable and (not _facts(func).writes or isinstance(args[0], Tensor))


def _has_blank(args: Any) -> bool:
    return any(map(_has_blank, args)) if type(args) is tuple else type(args) is Traced and args.memory.is_blank
