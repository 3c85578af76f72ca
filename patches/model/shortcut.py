"""Skips the model's own forward where it only hands tensors from one module to the next.

Its wrappers, masks and output classes take a tenth of a lone user's step.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from hf_paged.patches.compat import shallow_copy
from hf_paged.patches.model.foreign import is_bare
from hf_paged.patches.model.fused_modules import Shortcut
from hf_paged.patches.model.fusion import SHAPING, Fused
from hf_paged.patches.model.tracing import FOREIGN, Recording


@contextmanager
def with_own_leaves(view: Any, owned: list[nn.Module]) -> Iterator[dict[nn.Module, nn.Module]]:
    """For a while, gives the view copies of the other leaves around its blocks, which can be traced. Maps them back."""
    owners = [view, *view.children()]
    slots = [(m._modules, name, leaf) for m in owners for name, leaf in m.named_children() if not leaf._modules]
    slots = [(table, name, leaf) for table, name, leaf in slots if "forward" not in vars(leaf) and leaf not in owned]
    for table, name, leaf in slots:
        table[name] = shallow_copy(leaf)
    try:
        yield {table[name]: leaf for table, name, leaf in slots}
    finally:
        for table, name, leaf in slots:
            table[name] = leaf


def find_shortcut(
    view: nn.Module,
    recording: Recording,
    leaves: dict[nn.Module, nn.Module],
    fused: Fused,
    inputs: tuple[Tensor, Tensor, Tensor],
    logits: Tensor,
) -> Shortcut | None:
    """If the traced forward, from these `inputs` of a shortcut to these `logits`, did nothing but what one does."""
    top, (chains, norms) = recording.top, fused
    skipped = view, *(child for child in view.children() if child._modules)
    if len(chains) != 1 or not recording.outside <= SHAPING or not all(map(is_bare, skipped)):
        return None
    if any(FOREIGN in trace.operations for _, trace in top[-2:]):  # which would be given other shapes
        return None
    if [module for module, _ in top[2:-2]] != list(chains[0]):
        return None
    modules = [leaves.get(module, module) for module, _ in top]
    embedding, rotary, first, last, norm, head = (top[index][1] for index in (0, 1, 2, -3, -2, -1))
    input_ids, position_ids, logit_indices = inputs
    links = [
        (embedding, [input_ids]),
        (rotary, [embedding.output, position_ids]),
        (norm, [last.output]),
    ]
    linked = (
        all(list(map(id, (*trace.args, *trace.kwargs.values()))) == list(map(id, given)) for trace, given in links)
        and first.args[0] is embedding.output
        and first.kwargs["position_embeddings"] is rotary.output
        and head.output is logits
    )
    if not (linked and modules[-2] in norms and type(modules[-1]) is nn.Linear and len(head.args) == 1):
        return None
    kept = norm.output[:, logit_indices]
    if not norm.used_outside or head.args[0].dtype != kept.dtype or not torch.equal(head.args[0], kept):
        return None
    return Shortcut(modules[0], modules[1], modules[2], modules[-2], modules[-1])
