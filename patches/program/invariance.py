"""Judges whether a program gives a row the same bits in any batch. Whatever is not known to is taken not to."""

from collections.abc import Iterable

from hf_paged.kernels.segments import Fusions
from hf_paged.patches.model.attention import with_media
from hf_paged.patches.program.emitter import Fused, Instruction
from hf_paged.patches.program.graph import Signature, values_in
from hf_paged.patches.program.lowering import MAX_RANKED
from hf_paged.patches.program.recording import Call, Node
from hf_paged.patches.program.rewrites import RESHAPES, name_of

# Torch's operators, by why an element of their result does not depend on its place in a tensor. Most functions, such as
# `sigmoid`, are not here: torch computes the last elements of a run by another formula.
OPERATORS = {
    "they only move, choose or make up numbers": """
        arange cat clone copy embedding expand fill full full_like gather index index_select masked_fill ones
        ones_like permute repeat scalar_tensor scatter select select_scatter slice slice_scatter split
        split_with_sizes stack t topk transpose unbind where zeros zeros_like""",
    "they are exact, or rounded correctly": """
        _to_copy abs add bitwise_and bitwise_not bitwise_or clamp clamp_max clamp_min div eq floor ge gt le lt maximum
        minimum mul ne neg sub""",
    "the last elements of a run take the same vector code": "cos exp log sin sqrt",
}
INVARIANT = RESHAPES | {name for names in OPERATORS.values() for name in names.split()}
# A rotary embedding that rescales itself finds the largest position, and may compute frequencies. A call that would
# reach the length at which those change never runs on the kernels.
RESCALING = {"max", "_local_scalar_dense", "pow", "reciprocal"}


def is_invariant(instructions: Iterable[Instruction], fusions: Fusions, recorded: dict[object, list[Call]]) -> bool:
    """`recorded` has the calls of those modules of which all operators were seen."""
    for instruction in instructions:
        if isinstance(instruction, Fused) and not fusions.is_invariant(instruction.operation):
            return False
        if isinstance(instruction, Node) and isinstance(instruction.target, Signature):
            calls = recorded.get(instruction.target.module)
            if not calls or not all(_is_invariant_call(call, recorded) for call in calls):
                return False
        elif isinstance(instruction, Node) and not (_is_invariant_node(instruction) or _has_one_shape(instruction)):
            return False
    return True


def _is_invariant_call(call: Call, recorded: dict[object, list[Call]]) -> bool:
    """Of an eager module, such as one that interleaves the angles of several axes."""
    own = RESCALING if hasattr(call.module, "rope_type") else ()
    return call.module in recorded and all(
        _is_invariant_call(each, recorded)
        if isinstance(each, Call)
        else name_of(each) in own or _is_invariant_node(each)
        for each in call.body
    )


def _is_invariant_node(node: Node) -> bool:
    name = name_of(node)
    if name == "sum":  # of a router's few weights, which torch adds up row by row
        x, axes = node.args[0], node.args[1] if len(node.args) > 1 else None
        is_last = axes in ((-1,), (len(x.shape) - 1,))
        return is_last and x.is_contiguous and x.shape[-1] in range(MAX_RANKED + 1)
    if name == "bmm":  # of positions and frequencies, with no sum
        return node.args[0].shape[-1] == 1
    looks_up = node.target is with_media or getattr(node.target, "is_pure", False)  # an image, or an adapter's gate
    return looks_up or (name in INVARIANT and node.kwargs.get("alpha", 1) == 1)


def _has_one_shape(node: Node) -> bool:
    """Whether it has nothing to do with the rows, as a function of a weight has not."""
    return all(value.is_fixed for value in values_in((node.args, node.kwargs, node.outputs)))
