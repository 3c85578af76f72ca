"""Moves the choice of the tokens whose logits are wanted to just after the last attention.

What follows that works token by token. So for the other tokens of a prompt, most of the last layer is never computed.
"""

from typing import Any

from hf_paged.kernels.fused import Combine, Linear, Lookup, Norm, Operation, Ranking, Rows, Term, is_selection
from hf_paged.patches.program.emitter import Fused, Instruction, ToRows, ToTensor
from hf_paged.patches.program.graph import values_in
from hf_paged.patches.program.recording import Node


def selecting_early(instructions: list[Instruction]) -> list[Instruction]:
    places = [i for i, each in enumerate(instructions) if isinstance(each, Fused) and is_selection(each.operation)]
    if len(places) != 1:
        return instructions
    start = end = places[0]
    chosen, later = instructions[end], instructions[end + 1 :]
    assert isinstance(chosen, Fused) and isinstance(chosen.operation, Lookup)
    while start and _may_be_passed(instructions[start - 1]):
        start -= 1
    tail = [each.operation for each in instructions[start:end] if isinstance(each, Fused)]
    made, (output, ids, table) = {operation.output for operation in tail}, chosen.operation
    read_later = {rows for each in later if isinstance(each, Fused) for rows in each.operation.sources}
    read_later.update(each.rows for each in later if isinstance(each, ToTensor))
    if not isinstance(table, Rows) or table not in made or ids in made or not made.isdisjoint(read_later):
        return instructions
    sources = [rows for operation in tail for rows in operation.sources if rows not in made and not rows.is_shared]
    names = {rows: Rows(rows.width, rows.dtype) for rows in sources}
    moved: list[Operation] = [Lookup(new, ids, rows) for rows, new in names.items()]
    moved += [_renamed(operation, names | {table: output}) for operation in tail]
    others = [each for each in instructions[start:end] if not isinstance(each, Fused)]
    return [*instructions[:start], *others, *(Fused(operation, chosen.num_rows) for operation in moved), *later]


def _may_be_passed(instruction: Instruction) -> bool:
    if isinstance(instruction, Fused):
        return isinstance(instruction.operation, Linear | Norm | Combine | Ranking)
    if isinstance(instruction, Node):
        return all(value.is_fixed for value in values_in(instruction.outputs))
    return isinstance(instruction, ToRows)


def _renamed(operation: Operation, names: dict[Rows, Rows]) -> Operation:
    fields: dict[str, Any] = {
        name: names.get(value, value) for name, value in operation._asdict().items() if isinstance(value, Rows)
    }
    if isinstance(operation, Combine):
        fields["terms"] = tuple(
            Term(
                term.scale,
                tuple(factor._replace(source=names.get(factor.source, factor.source)) for factor in term.factors),
            )
            for term in operation.terms
        )
    return operation._replace(**fields)
