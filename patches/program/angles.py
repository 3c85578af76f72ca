"""Finds where a graph turns positions into the angles of a rotation."""

from collections import defaultdict

import torch

from hf_paged.patches.program.graph import Value, values_in
from hf_paged.patches.program.recording import Node
from hf_paged.patches.program.rewrites import name_of

TOWARDS_ANGLES = {"_to_copy", "reshape", "expand", "transpose", "clone", "mul", "bmm", "cat"}


def casts_to_angles(nodes: list[Node]) -> set[Node]:
    """Find the casts of positions that lead only to cosines and sines, by steps that can all be fused."""
    readers: dict[Value, list[Node]] = defaultdict(list)
    for node in nodes:
        for value in values_in((node.args, node.kwargs)):
            readers[value].append(node)

    def leads_there(node: Node) -> bool:
        if name_of(node) in ("cos", "sin"):
            return True
        output = node.outputs[0] if name_of(node) in TOWARDS_ANGLES else None
        is_exact = output is not None and output.dtype == torch.float32 and output.row_axis is not None
        return is_exact and bool(readers[node.outputs[0]]) and all(map(leads_there, readers[node.outputs[0]]))

    casts = (node for node in nodes if name_of(node) == "_to_copy" and node.args[0].dtype == torch.int64)
    return set(filter(leads_there, casts))
