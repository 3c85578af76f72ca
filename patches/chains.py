"""Runs consecutive fused decoder blocks as one call. For a lone user, the Python between them is much of a step."""

from collections.abc import Callable
from typing import Any, cast

import torch
from torch import Tensor, nn

from hf_paged.kernels.fused import DecoderBlock, Fusions
from hf_paged.patches.attention import current_pass
from hf_paged.patches.packed import PackedPass
from hf_paged.patches.tracing import Trace

Blocks = dict[Any, Callable[[], DecoderBlock]]  # each module, and what describes its weights as they are now


def find_chains(blocks: Blocks, traces: dict[nn.Module, list[Trace]], may_join: bool) -> list[Blocks]:
    """Runs of blocks in which each hands its output to the next and to nothing else, under one rotation and window."""
    chains: list[Blocks] = []
    last: Trace | None = None
    for module, describe in blocks.items():
        trace, *again = traces[module]
        follows = (
            may_join
            and last is not None
            and not again
            and trace.args[0] is last.output
            and not last.used_outside
            and trace.kwargs["position_embeddings"] is last.kwargs["position_embeddings"]
            and trace.kwargs.get("attention_mask") is last.kwargs.get("attention_mask")
            and describe().scoring.window == next(iter(chains[-1].values()))().scoring.window
        )
        if not follows:
            chains.append({})
        chains[-1][module] = describe
        last = None if again else trace
    return chains


def fuse_chain(chain: Blocks, fusions: Fusions) -> None:
    """The first block does the work of all, and the others pass its result on."""
    first, *others = chain
    attentions = [block.self_attn for block in chain]
    table = first.input_layernorm._parameters

    def forward(x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        if not fits(x, table["weight"]):
            for block in chain:
                x = type(block).forward(block, x, *args, **kwargs)
            return x
        handler = cast(PackedPass, current_pass.get())
        scratch = handler.step.scratch
        if first not in scratch or scratch[first][0] is not handler.addresses:
            scratch[first] = handler.addresses, [describe() for describe in chain.values()]
        cos, sin = map(flat, kwargs["position_embeddings"])
        layers = [handler.next_call(attention).layer for attention in attentions]
        kvs, (_, batch) = [handler.step.store.kv(layer) for layer in layers], handler.step.layer(layers[0])
        return fusions.decoder_blocks(x[0].contiguous(), scratch[first][1], cos, sin, kvs, batch)[None]

    first.forward = forward
    for block in others:
        block.forward = lambda x, *_, **__: x


def fits(x: Tensor, weight: Tensor) -> bool:
    return x.dtype == weight.dtype and x.numel() > 0 and not torch.is_autocast_enabled(x.device.type)


def flat(x: Tensor) -> Tensor:
    return x.reshape(-1, x.shape[-1]).contiguous()
