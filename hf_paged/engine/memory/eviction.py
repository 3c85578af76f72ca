"""PagedEviction (Chitty-Venkata et al., arXiv 2509.04377): each layer drops its tokens with the lowest ratio of value
norm to key norm. It is lossy.

The first block and the newest one always stay. Models lean on both, and their scores do not show it.
"""

import torch
from torch import Tensor

from hf_paged.core.types import Evict, Prune
from hf_paged.engine.memory.layer_group import GroupMemory
from hf_paged.kernels.interface import LayerKV


def token_scores(memory: GroupMemory, blocks: list[int]) -> Tensor:
    """The norm of each token's value over that of its key, averaged over heads: `[layers, blocks, block_size]`."""
    layers = torch.stack([_layer_scores(kv, blocks).cpu() for kv in _by_token(memory)])
    return torch.stack(memory.world.gather(layers)).mean(0)


def _layer_scores(kv: LayerKV, blocks: list[int]) -> Tensor:
    norms = torch.stack([pool[blocks].float().norm(dim=-1) for pool in (kv.keys, kv.values)], -1)
    keys, values = (norms if kv.scales is None else norms * kv.scales[blocks]).unbind(-1)
    return (values / keys.clamp_min(1e-12)).mean(-1)


def tokens_to_keep(scores: Tensor, count: int, block_size: int) -> Tensor:
    scores = scores.clone()
    scores[:block_size] = scores[-block_size:] = torch.inf
    return scores.topk(count).indices.sort().values


def block_to_evict(scores: list[float]) -> int:
    return min(range(1, len(scores) - 1), key=scores.__getitem__)


def prune(memory: GroupMemory, plan: Prune, block_size: int) -> None:
    places = torch.arange(plan.num_kept, device="cpu")
    target = torch.tensor(plan.targets, device="cpu")[places // block_size], places % block_size
    all_scores = token_scores(memory, list(plan.sources)).flatten(1)[:, : plan.num_tokens]
    for kv, scores in zip(_by_token(memory), all_scores, strict=True):
        kept = tokens_to_keep(scores, plan.num_kept, block_size)
        source = torch.tensor(plan.sources, device="cpu")[kept // block_size], kept % block_size
        for pool in kv:
            pool[target] = pool[source]


def evict(memory: GroupMemory, plan: Evict) -> None:
    """Each layer moves what it holds in the block that goes over its own worst block. Attention knows no order."""
    blocks, known = plan.blocks, plan.scores
    known += map(tuple, token_scores(memory, list(blocks[len(known) :])).mean(-1).T.tolist())
    layers = [list(scores) for scores in zip(*known, strict=True)]
    for kv, scores in zip(memory.kv, layers, strict=True):
        if (worst := block_to_evict(scores)) != len(blocks) - 2:
            scores[worst] = scores[-2]
            for pool in kv:
                pool[blocks[worst]] = pool[blocks[-2]]
        del scores[-2]
    known[:] = zip(*layers, strict=True)


def _by_token(memory: GroupMemory) -> list[LayerKV]:
    return [layer.backend.by_token(kv) for layer, kv in zip(memory.layers, memory.kv, strict=True)]
