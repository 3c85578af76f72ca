"""Assembles a graph's instructions into a program: consecutive fused operations become one segment."""

from collections.abc import Hashable, Iterator

import torch

from hf_paged.kernels.fused import Attention, Lookup, Rows, Weight, is_selection
from hf_paged.kernels.segments import Fusions, last_uses
from hf_paged.patches.program import replay
from hf_paged.patches.program.emitter import Fused, Instruction, ToRows, ToTensor
from hf_paged.patches.program.graph import Graph, Signature, Value, values_in
from hf_paged.patches.program.recording import Node
from hf_paged.patches.program.replay import Action, Program


def needed(instructions: list[Instruction], graph: Graph) -> list[Instruction]:
    wanted: set[Hashable] = set(values_in(graph.signature.outputs))
    kept = []
    for instruction in reversed(instructions):
        is_attention = isinstance(instruction, Fused) and isinstance(instruction.operation, Attention)
        if is_attention or _calls_module(instruction) or not wanted.isdisjoint(_outputs(instruction)):
            wanted.update(_inputs(instruction))
            kept.append(instruction)
    return kept[::-1]


def assemble(instructions: list[Instruction], graph: Graph, fusions: Fusions, device: torch.device) -> Program:
    groups = list(_with_segments(instructions))
    later: set[Hashable] = set()  # what the groups after this one read
    actions: list[Action] = []
    for group in reversed(groups):
        if isinstance(group, list):
            operations = [fused.operation for fused in group]
            segment = fusions.compile(operations, [each.output for each in operations if each.output in later], device)
            actions.append(replay.segment_action(segment, group[0].num_rows))
        elif isinstance(group, ToRows):
            actions.append(replay.import_action(*group))
        elif isinstance(group, ToTensor):
            actions.append(replay.export_action(*group))
        else:
            actions.append(replay.module_action(group) if _calls_module(group) else replay.torch_action(group))
        later.update(actions[-1].inputs)
    actions.reverse()
    results = list(values_in(graph.signature.outputs))
    actions = list(_with_origins(actions, results))
    return Program(graph.signature, actions, last_uses([action.inputs for action in actions], results))


def weights_of(instructions: list[Instruction]) -> Iterator[Weight]:
    """Yield the weights that fused operations read through."""
    for instruction in instructions:
        if isinstance(instruction, Fused) and not isinstance(instruction.operation, Lookup):
            yield from (field for field in instruction.operation if isinstance(field, Weight))
        elif isinstance(instruction, ToRows) and isinstance(instruction.value.origin, Weight):
            yield instruction.value.origin


def _with_segments(instructions: list[Instruction]) -> Iterator[list[Fused] | Node | ToRows | ToTensor]:
    """A torch call ends a segment only if it needs a result of that. Otherwise it goes first."""
    segment: list[Fused] = []
    made: set[Rows] = set()
    for instruction in instructions:
        if isinstance(instruction, Fused):
            ends = bool(segment) and not _goes_on(segment, instruction)
        else:
            ends = _calls_module(instruction) or not made.isdisjoint(_inputs(instruction))
        if ends and segment:
            yield segment
            segment, made = [], set()
        if isinstance(instruction, Fused):
            segment.append(instruction)
            made.add(instruction.operation.output)
        else:
            yield instruction
    if segment:
        yield segment


def _goes_on(segment: list[Fused], fused: Fused) -> bool:
    """The number of rows may change once in a segment, at a selection."""
    if is_selection(fused.operation) and not is_selection(segment[-1].operation):
        return not any(is_selection(each.operation) for each in segment)
    return fused.num_rows == segment[-1].num_rows


def _with_origins(actions: list[Action], results: list[Value]) -> Iterator[Action]:
    """Weights and constants are looked up just before their first use."""
    known: set[Hashable] = set()
    for action in [*actions, None]:
        for value in results if action is None else action.inputs:
            if isinstance(value, Value) and value.origin is not None and value not in known:
                known.add(value)
                yield replay.origin_action(value, value.origin)
        if action is not None:
            yield action


def _calls_module(instruction: Instruction) -> bool:
    return isinstance(instruction, Node) and isinstance(instruction.target, Signature)


def _inputs(instruction: Instruction) -> list[Value] | list[Rows]:
    if isinstance(instruction, Node):
        return list(values_in((instruction.args, instruction.kwargs)))
    if isinstance(instruction, Fused):
        return instruction.operation.sources
    return [instruction.value] if isinstance(instruction, ToRows) else [instruction.rows]


def _outputs(instruction: Instruction) -> list[Value] | list[Rows]:
    if isinstance(instruction, Node):
        return list(values_in(instruction.outputs))
    if isinstance(instruction, Fused):
        return [instruction.operation.output]
    return [instruction.rows] if isinstance(instruction, ToRows) else [instruction.value]
