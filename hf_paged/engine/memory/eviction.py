"""PagedEviction: a KV budget drops the tokens with the lowest ratio of value norm to key norm. It is lossy.

The first block and the newest one always stay. Models lean on both, and their scores do not show it.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from hf_paged.core.eviction import EvictingTables
from hf_paged.core.types import Prune, Sequence
from hf_paged.engine.memory.layer_group import GroupMemory
from hf_paged.kernels.interface import LayerKV


def token_scores(memory: GroupMemory, blocks: list[int]) -> Tensor:
    """The norm of each token's value over that of its key, averaged over heads and layers: `[blocks, block_size]`."""
    layers = [layer_scores(*(pool[blocks].float().norm(dim=-1) for pool in pools)).cpu() for pools in _by_token(memory)]
    return torch.stack(memory.world.gather(torch.stack(layers).mean(0))).mean(0)


def layer_scores(key_norms: Tensor, value_norms: Tensor) -> Tensor:
    """Combine the heads, which are the last dimension."""
    return (value_norms / key_norms.clamp_min(1e-12)).mean(-1)


def tokens_to_keep(scores: Tensor, count: int, block_size: int) -> Tensor:
    scores = scores.clone()
    scores[:block_size] = scores[-block_size:] = torch.inf
    return scores.topk(count).indices.sort().values


def block_to_evict(scores: list[float]) -> int:
    return min(range(1, len(scores) - 1), key=scores.__getitem__)


def prune(memory: GroupMemory, plan: Prune, block_size: int) -> None:
    scores = token_scores(memory, list(plan.sources)).flatten()[: plan.num_tokens]
    kept = tokens_to_keep(scores, plan.num_kept, block_size)
    places = torch.arange(plan.num_kept, device="cpu")
    source = torch.tensor(plan.sources, device="cpu")[kept // block_size], kept % block_size
    target = torch.tensor(plan.targets, device="cpu")[places // block_size], places % block_size
    for pools in _by_token(memory):
        for pool in pools:
            pool[target] = pool[source]


def evict_if_due(memory: GroupMemory, tables: EvictingTables, sequence: Sequence) -> None:
    """Drop the lowest-scoring block of a sequence whose newest block has just filled up past the budget."""
    if sequence.num_computed == tables.next_eviction(sequence) and sequence.num_computed > sequence.num_prompt_tokens:
        table, scores = sequence.tables[tables.full_group], sequence.block_scores
        scores += token_scores(memory, table[len(scores) :]).mean(-1).tolist()
        tables.evict_block(sequence, block_to_evict(scores))


def _by_token(memory: GroupMemory) -> Iterator[LayerKV]:
    return (layer.backend.by_token(kv) for layer, kv in zip(memory.layers, memory.kv, strict=True))
