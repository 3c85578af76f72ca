"""Lays consecutive operations out as a table of stages, which one parallel region runs.

A table is made once. Whatever differs between launches, such as an address or the number of rows, is a `Symbol` in
it, which a launcher fills into a copy. All rows are float32, and each stage runs the build for its weight's dtype.
"""

import ctypes
import struct
from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import replace
from itertools import accumulate, dropwhile
from typing import Any, NamedTuple

import numpy as np
import torch

from hf_paged.kernels.cpu import backend
from hf_paged.kernels.cpu.epilogues import Projection, Stage
from hf_paged.kernels.cpu.launch import padded
from hf_paged.kernels.cpu.native import args
from hf_paged.kernels.cpu.toolchain import library
from hf_paged.kernels.cpu.toolchain.loader import Kernel
from hf_paged.kernels.fused import (
    ABSENT,
    Attention,
    Combine,
    Convolution,
    DeltaRule,
    Factor,
    Function,
    Linear,
    Lookup,
    Media,
    Norm,
    Ranking,
    Rows,
    Term,
    Weight,
    is_selection,
)
from hf_paged.kernels.recurrent import L2_EPS
from hf_paged.kernels.segments import last_uses

FUNCTIONS: dict[Function | None, int] = {
    None: 0,
    "silu": args.SILU,
    "gelu": args.GELU,
    "gelu_tanh": args.GELU_TANH,
    "tanh": args.TANH,
    "sigmoid": args.SIGMOID,
    "relu": args.RELU,
    "reciprocal": args.RECIPROCAL,
    "softplus": args.SOFTPLUS,
    "sin": args.SIN,
    "cos": args.COS,
}
FORMAT_FIELDS = "scales", "code", "scale_places", "scale_code", "scale_offset"  # in the order of a format's parts
RANKINGS = {"softmax": args.SOFTMAX, "values": args.VALUES, "places": args.PLACES}
FLAGS_WORD = ctypes.sizeof(args.TableArgs) // 8  # of a table: its stages report there


class Symbol(NamedTuple):
    """The number at `index` of one of the lists that a launch provides, plus `offset`."""

    group: str
    index: int  # type: ignore[assignment]
    offset: int = 0


# In the order in which they are listed. The first hold for as long as a link does, and the others for one launch.
LINK_GROUPS, LAUNCH_GROUPS = ("link", "buffers", "weights"), ("tensors", "attention", "states")
STATE_FIELDS = tuple(args.States.__annotations__)
TABLE, TEAM, TOKENS, SELECTED, PARTS, SHARED = (Symbol("link", index) for index in range(6))
FLAGS = TABLE._replace(offset=8 * FLAGS_WORD)


class Relocations(NamedTuple):
    """Which of a list of numbers is added to which word of a table."""

    words: np.ndarray
    indices: np.ndarray


class Table:
    def __init__(
        self,
        operations: Sequence[Stage],
        outputs: Sequence[Rows],
        final: Sequence[Rows],
        target: library.Target,
        dtype: torch.dtype,
    ) -> None:
        """Only `final` outputs may be rounded. `dtype` is the KV pool's, whose build runs the stages with no weight."""
        made = {operation.output for operation in operations}
        read = dict.fromkeys(rows for operation in operations for rows in operation.sources)
        self.inputs = [rows for rows in read if rows not in made]
        self.outputs = outputs
        self.selected = _selected_rows(operations)
        self.output_dtypes = [torch.float32] * len(outputs)
        self.buffer_widths: list[int] = []
        self.weights: dict[Weight, int] = {}  # each with its number
        self.attentions: list[Attention] = []
        self.recurrences: list[Convolution | DeltaRule] = []
        own = (each.linear if isinstance(each, Projection) else each for each in operations)
        self.linears = [operation for operation in own if isinstance(operation, Linear)]
        self.work = sum(each.weight.shape.numel() for each in self.linears) + sum(o.output.width for o in operations)
        self.entry_point = library.load(target, dtype).run_table

        self._target, self.dtype, self._final = target, dtype, set(final) - read.keys()
        self._places = {rows: Symbol("tensors", index) for index, rows in enumerate([*self.inputs, *outputs])}
        self._memory = bytearray(8 * FLAGS_WORD + 8)
        self._symbols: list[tuple[int, Symbol]] = []  # by word
        self._columns: dict[bytes, np.ndarray] = {}
        self._stages: list[dict[str, Any]] = []
        self._unfinished: list[tuple[set[Hashable], set[Hashable]]] = []  # what is read and written since the last wait
        self._packed: tuple[Rows, int] | None = None  # the rows in the shared room, and the kernel that packed
        self._lay_out(operations)
        stages = self._add_structs(args.Stage, self._stages)
        self._fill(0, args.TableArgs, {"team": TEAM, "stages": stages, "num_stages": len(self._stages)})

        self.template = np.frombuffer(bytes(self._memory), np.int64)
        self.at_link = self._relocations(LINK_GROUPS, 6, len(self.buffer_widths))
        self.at_launch = self._relocations(LAUNCH_GROUPS, len(self.inputs) + len(outputs), 4 * len(self.attentions))
        del self._memory, self._symbols, self._stages, self._unfinished

    def _relocations(self, groups: Sequence[str], *sizes: int) -> Relocations:
        starts = dict(zip(groups, accumulate(sizes, initial=0), strict=True))
        own = [(word, starts[symbol.group] + symbol.index) for word, symbol in self._symbols if symbol.group in starts]
        return Relocations(*np.array(own, np.int64).reshape(-1, 2).T.copy())

    def _count(self, output: Rows) -> Symbol:
        return SELECTED if output in self.selected else TOKENS

    def _lay_out(self, operations: Sequence[Stage]) -> None:
        """Give each result a buffer, and add its stages."""
        free: dict[int, list[Symbol]] = defaultdict(list)
        linears = [each.linear for each in operations if isinstance(each, Projection)]
        followers = iter(linears[1:] + linears[:1])
        all_finished = last_uses([operation.sources for operation in operations], [*self.inputs, *self.outputs])
        for operation, finished in zip(operations, all_finished, strict=True):
            output = operation.output
            if isinstance(operation, Projection):  # an epilogue reads each number just before it writes there
                spare = [r for r in (operation.times, operation.plus) if r in finished and r is not operation.linear.x]
                if spare and spare[0] and output not in self._places:
                    finished.remove(spare[0])
                    self._places[output] = self._places[spare[0]]
            if output not in self._places:
                if not free[output.width]:
                    free[output.width].append(Symbol("buffers", len(self.buffer_widths)))
                    self.buffer_widths.append(output.width)
                self._places[output] = free[output.width].pop()
            match operation:
                case Projection():
                    self._add_projection(operation, next(followers))
                case Linear():
                    self._add_experts(operation)
                case Norm():
                    self._add_norm(operation)
                case Combine():
                    self._add_combine(operation)
                case Ranking():
                    self._add_ranking(operation)
                case Attention():
                    self._add_attention(operation)
                case Convolution() | DeltaRule():
                    self._add_recurrence(operation)
                case Lookup():
                    self._add_lookup(operation)
                case Media():  # a step that has any is divided here
                    whole = Factor(operation.x, np.arange(output.width, dtype=np.int32))
                    self._add_combine(Combine(output, (Term(1.0, (whole,)),)))
            for rows in finished:
                free[rows.width].append(self._places[rows])

    def _add_projection(self, projection: Projection, following: Linear) -> None:
        output, linear, function, scale, times, plus = projection
        # Logits are large, so they are written once, in the dtype that the caller wants.
        is_final = output is linear.output and output in self._final
        is_narrow = is_final and output.dtype == linear.dtype
        if is_narrow:
            self.output_dtypes[self.outputs.index(output)] = output.dtype
        fields = {
            "layer": self._layer(linear),
            "rows": self._count(output),
            "x": linear.x,
            "times": times,
            "plus": plus,
        }
        fields |= {"narrow_output" if is_narrow else "output": output, "function": FUNCTIONS[function], "scale": scale}
        kernel = library.load(
            replace(self._target, format=linear.format.kind if linear.format else ""), linear.dtype
        ).linear
        fields |= {"shared": SHARED, "is_packed": self._packed == (linear.x, kernel.address)}
        fields |= {"following": self._layer(following)}
        self._packed = linear.x, kernel.address
        self._add_stage(kernel, args.LinearArgs, fields, projection.sources, [output])

    def _add_experts(self, linear: Linear) -> None:
        """The heads of a weight are experts that every row takes."""
        heads, (outputs, inputs) = linear.heads, linear.sizes
        count, num_choices = heads.count if heads else linear.weight.shape[0], linear.output.width // outputs
        fields = {
            "layer": self._layer(linear),
            "num_experts": count,
            "expert_start": heads.start * linear.weight.shape[1] if heads else 0,
            "expert_stride": linear.weight.shape.numel() // count,
            "rows": self._count(linear.output),
            "choices": linear.choices,
            "num_choices": num_choices,
            "choices_per_input": num_choices * inputs // linear.x.width,
            "x": linear.x,
            "output": linear.output,
        }
        kernel = library.load(self._target, linear.weight.dtype).experts
        self._add_stage(kernel, args.ExpertsArgs, fields, linear.sources, [linear.output])

    def _layer(self, linear: Linear) -> dict[str, Any]:
        outputs, inputs = linear.sizes
        fields = {"weight": linear.weight, "bias": linear.bias, "outputs": outputs, "inputs": inputs}
        if linear.format is None:
            return fields | {"transposed": linear.is_transposed}
        parts = dict(zip(FORMAT_FIELDS, linear.format.parts, strict=False))
        return fields | parts | {"transposed": linear.format.kind == "tiled_codes"}

    def _add_norm(self, norm: Norm) -> None:
        weight_size = norm.weight.shape.numel() if norm.weight else norm.size
        fields = norm._asdict() | {"rows": self._count(norm.output), "width": norm.x.width, "weight_size": weight_size}
        kernel = library.load(self._target, norm.weight.dtype if norm.weight else self.dtype).norm
        self._add_stage(kernel, args.NormArgs, fields, norm.sources, [norm.output])

    def _add_combine(self, combine: Combine) -> None:
        terms = [
            {
                "scale": term.scale,
                "factors": self._add_structs(args.Factor, [self._factor(factor) for factor in term.factors]),
                "num_factors": len(term.factors),
            }
            for term in combine.terms
        ]
        fields = {"rows": self._count(combine.output), "width": combine.output.width, "output": combine.output}
        fields |= {"terms": self._add_structs(args.Term, terms), "num_terms": len(terms)}
        kernel = library.load(self._target, self.dtype).combine
        self._add_stage(kernel, args.CombineArgs, fields, combine.sources, [combine.output])

    def _factor(self, factor: Factor) -> dict[str, Any]:
        source = factor.source
        fields = {"source": source, "stride": 0 if source.is_shared else source.width, "is_in_runs": True}
        if not factor.is_in_order:
            columns = np.full(padded(factor.columns.size), ABSENT, np.int32)
            columns[: factor.columns.size] = factor.columns
            columns = self._columns.setdefault(columns.tobytes(), columns)  # layers share them, and so the cache does
            vectors = columns.reshape(-1, self._target.lanes)
            runs = np.where(vectors[:, :1] == ABSENT, ABSENT, vectors[:, :1] + np.arange(self._target.lanes))
            fields |= {"columns": columns.ctypes.data, "is_in_runs": bool((vectors == runs).all())}
        return fields | {"function": FUNCTIONS[factor.function], "offset": factor.offset}

    def _add_ranking(self, ranking: Ranking) -> None:
        output, x, kind = ranking
        fields = {
            "kind": RANKINGS[kind],
            "rows": self._count(output),
            "width": x.width,
            "output_width": output.width,
            "x": x,
        }
        fields |= {"output": output, "flags": FLAGS}
        kernel = library.load(self._target, self.dtype).ranking
        self._add_stage(kernel, args.RankingArgs, fields, [x], [output])

    def _add_lookup(self, lookup: Lookup) -> None:
        output, ids, table = lookup
        fields = {"rows": self._count(output), "width": output.width, "ids": ids, "output": output, "flags": FLAGS}
        if isinstance(table, Weight):
            fields, dtype = fields | {"table": table, "table_rows": table.shape[0]}, table.dtype
        else:
            fields, dtype = fields | {"wide_table": table, "table_rows": TOKENS}, self.dtype
        self._add_stage(library.load(self._target, dtype).lookup, args.LookupArgs, fields, lookup.sources, [output])

    def _add_attention(self, attention: Attention) -> None:
        spec = attention.spec
        kernels = backend.pool_kernels(self._target, spec.dtype, spec.is_int8)
        pool, plan, slots, seed = (Symbol("attention", 4 * len(self.attentions) + index) for index in range(4))
        self.attentions.append(attention)
        fields: dict[str, Any]
        if attention.new is not None:
            key, value = attention.new
            fields = {"pool": pool, "key": _heads(key, spec.key_dim), "value": _heads(value, spec.value_dim)}
            fields |= {"slots": slots, "tokens": TOKENS}
            self._add_stage(kernels.write, args.WriteArgs, fields, attention.new, ["pool"])
        fields = {
            "pool": pool,
            "plan": plan,
            "query": _heads(attention.query, spec.query_dim),
            "is_latent": spec.is_latent,
            "group": spec.num_heads // spec.num_kv_heads,
            **backend.scoring_fields(attention.scoring),
            "sinks": attention.sinks,
            "parts": PARTS,
            "wide_output": attention.output,
            "seed": seed,
        }
        self._add_stage(kernels.attend, args.AttendArgs, fields, [attention.query, "pool"], [attention.output, PARTS])

    def _add_recurrence(self, operation: Convolution | DeltaRule) -> None:
        first = len(STATE_FIELDS) * len(self.recurrences)
        self.recurrences.append(operation)
        fields = {name: value for name, value in operation._asdict().items() if isinstance(value, Rows | Weight)}
        sizes: dict[str, Any] = {"states": {name: Symbol("states", first + i) for i, name in enumerate(STATE_FIELDS)}}
        kind: type[ctypes.Structure]
        if isinstance(operation, Convolution):
            kernel, kind = library.load(self._target, operation.weight.dtype).convolution, args.ConvolutionArgs
            sizes |= zip(("taps", "width"), operation.state_shape, strict=True)
        else:
            kernel, kind = library.load(self._target, self.dtype).delta_rule, args.DeltaRuleArgs
            sizes |= zip(("heads", "key_dim", "value_dim"), operation.state_shape, strict=True)
            sizes |= {"key_heads": operation.key.width // sizes["key_dim"], "eps": L2_EPS}
        self._add_stage(kernel, kind, fields | sizes, operation.sources, [operation.output])

    def _add_stage(
        self,
        kernel: Kernel,
        kind: type[ctypes.Structure],
        fields: dict[str, Any],
        reads: Sequence[Hashable],
        writes: Sequence[Hashable],
    ) -> None:
        """A stage waits for those whose memory it shares."""
        read, written = ({self._places.get(each, each) for each in group} for group in (reads, writes))  # type: ignore[call-overload]
        waits = any(read & wrote or written & (had_read | wrote) for had_read, wrote in self._unfinished)
        self._unfinished = [*([] if waits else self._unfinished), (read, written)]
        own_args = self._add_structs(kind, [fields | {"team": TEAM}])
        self._stages.append({"kernel": kernel.address, "args": own_args, "waits": waits})

    def _add_structs(self, kind: type[ctypes.Structure], array: list[dict[str, Any]]) -> Symbol:
        start, size = len(self._memory), ctypes.sizeof(kind)
        self._memory += bytes(size * len(array))
        for index, fields in enumerate(array):
            self._fill(start + index * size, kind, fields)
        return TABLE._replace(offset=start)

    def _fill(self, start: int, kind: type[ctypes.Structure], fields: dict[str, Any]) -> None:
        for name, value in fields.items():
            place = start + getattr(kind, name).offset
            if isinstance(value, Weight):
                value = Symbol("weights", self.weights.setdefault(value, len(self.weights)))
            elif isinstance(value, Rows):
                value = self._places[value]
            if isinstance(value, Symbol):
                self._symbols.append((place // 8, value))
                value = value.offset
            if isinstance(value, dict):
                self._fill(place, kind.__annotations__[name], value)
            elif kind.__annotations__[name] is float:
                self._memory[place : place + 4] = bytes(ctypes.c_float(value))
            elif value is not None:
                struct.pack_into("q", self._memory, place, value)


def _heads(rows: Rows, dim: int) -> dict[str, Any]:
    return {"wide": rows, "token_stride": rows.width, "head_stride": dim}


def _selected_rows(operations: Sequence[Stage]) -> set[Rows]:
    """Those that have a row for each selected token, and not for each token."""
    later = list(dropwhile(lambda operation: not is_selection(operation), operations))
    read = (each.sources[:1] if is_selection(each) else each.sources for each in later)
    return {operation.output for operation in later}.union(*read)
