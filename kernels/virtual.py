"""vAttention: each sequence's KV is contiguous in address space, so PyTorch's own SDPA reads it where it lies."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from hf_paged.core.blocks import ceil_div
from hf_paged.kernels.interface import Batch, LayerKV, Scoring, TokenMajorBackend
from hf_paged.kernels.reference import dense_attention


class Span(NamedTuple):
    """What one sequence reads."""

    queries: slice
    blocks: slice | Tensor  # a slice gives a view
    tokens: slice  # within those blocks
    mask: Tensor | None  # None where it is plainly causal


class VirtualBackend(TokenMajorBackend):
    """Reads consecutive blocks in place. Any other table gives the same results, but is gathered at every call."""

    name = "virtual"
    contiguous_sequences = True

    def attend(self, query: Tensor, kv: LayerKV, batch: Batch, scoring: Scoring) -> Tensor:
        name = self.name, scoring.window
        if name not in batch.plans:
            batch.plans[name] = _plan(batch, scoring.window)
        output = query.new_zeros(*query.shape[:2], kv.values.shape[-1])
        with torch.autocast(query.device.type, enabled=False):
            for span in batch.plans[name]:
                keys, values = (pool[span.blocks].flatten(0, 1)[span.tokens] for pool in kv)
                output[span.queries] = _attend(query[span.queries], keys, values, span.mask, scoring)
        return output


def _plan(batch: Batch, window: int | None) -> list[Span]:
    spans, size, device = [], batch.block_size, batch.slots.device
    starts, tables = batch.query_starts.tolist(), batch.block_tables.tolist()
    for row, length in enumerate(batch.context_lens.tolist()):
        new = starts[row + 1] - starts[row]
        if not (length and new):  # a padding row
            continue
        first = max(0, length - new - window + 1) if window else 0
        table, seen = tables[row][first // size : ceil_div(length, size)], length - first
        consecutive = table == list(range(table[0], table[0] + len(table)))
        blocks = slice(table[0], table[-1] + 1) if consecutive else torch.tensor(table, device=device)
        mask = None
        if new > 1 and (seen > new or (window or seen) < seen):
            mask = torch.ones(new, seen, dtype=torch.bool, device=device).tril_(seen - new)
            mask.triu_(seen - new - (window or seen) + 1)
        spans.append(Span(slice(starts[row], starts[row + 1]), blocks, slice(first % size, first % size + seen), mask))
    return spans


def _attend(query: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None, scoring: Scoring) -> Tensor:
    """For one sequence. All are `[tokens, heads, dim]`."""
    if scoring.softcap or scoring.sinks is not None:  # SDPA has neither
        return dense_attention(query, keys, values, scoring)
    keys, values = keys.transpose(0, 1)[None], values.transpose(0, 1)[None]
    if len(query) == 1:
        # The query heads of one KV head become rows, so its keys are read once for all of them.
        rows = query.unflatten(1, (keys.shape[1], -1))
        return scaled_dot_product_attention(rows, keys, values, scale=scoring.scale).flatten(1, 2)
    heads = scaled_dot_product_attention(
        query.transpose(0, 1)[None], keys, values, mask, is_causal=mask is None, scale=scoring.scale, enable_gqa=True
    )
    return heads[0].transpose(0, 1)
