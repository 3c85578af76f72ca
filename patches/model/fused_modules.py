"""The forwards that `fusion.py` and `shortcut.py` put into a view. They call fused kernels on the model's weights."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, cast

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from hf_paged.kernels.fused import Activation, DecoderBlock, Fusions, GatedMLP, Linear, Norm
from hf_paged.kernels.interface import Scoring
from hf_paged.patches.model.packed import PagedHandler, current_handler

Blocks = dict[Any, Callable[[], DecoderBlock]]  # each module, and what describes its weights as they are now


def fuse_chain(chain: Blocks, fusions: Fusions) -> None:
    """Run consecutive blocks as one call: the first does the work of all, and the others pass its result on."""
    first, *others = chain
    attentions = [block.self_attn for block in chain]
    norm_parameters = first.input_layernorm._parameters

    def forward(x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        if not fits(x, norm_parameters["weight"]):
            for block in chain:
                x = type(block).forward(block, x, *args, **kwargs)
            return x
        handler = cast(PagedHandler, current_handler.get())
        scratch = handler.batch.scratch
        if first not in scratch or scratch[first][0] is not handler.addresses:
            scratch[first] = handler.addresses, [describe() for describe in chain.values()]
        cos, sin = map(flat, kwargs["position_embeddings"])
        layers = [handler.next_call(attention).layer for attention in attentions]
        kvs, (_, batch) = [handler.batch.kv_cache.kv(layer) for layer in layers], handler.batch.layer(layers[0])
        return fusions.decoder_blocks(x[0].contiguous(), scratch[first][1], cos, sin, kvs, batch)[None]

    first.forward = forward
    for block in others:
        block.forward = lambda x, *_, **__: x


def fits(x: Tensor, weight: Tensor) -> bool:
    return x.dtype == weight.dtype and x.numel() > 0 and not torch.is_autocast_enabled(x.device.type)


def flat(x: Tensor) -> Tensor:
    return x.reshape(-1, x.shape[-1]).contiguous()


def fused_forward(module: nn.Module, kernel: Callable[..., Tensor], describe: Callable[[Any], Any], first: Any) -> Any:
    def forward(x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        if args or kwargs or not fits(x, first._parameters["weight"]):
            return type(module).forward(module, x, *args, **kwargs)
        return kernel(flat(x), describe(module)).view(*x.shape[:-1], -1)

    return forward


@dataclass(frozen=True)
class Shortcut:
    """The forward of a model whose own only hands tensors from one module to the next."""

    embedding: nn.Module
    rotary: nn.Module
    first_block: nn.Module  # which `fuse_chain` has made do the work of all
    norm: nn.Module
    head: nn.Module

    def __call__(self, input_ids: Tensor, position_ids: Tensor, logit_indices: Tensor) -> Tensor:
        x = self.embedding(input_ids)
        x = self.first_block(x, position_embeddings=self.rotary(x, position_ids))
        return self.head(self.norm(x[0].index_select(0, logit_indices)))


# Descriptions of a module's weights as they are now


def norm_epsilon(module: nn.Module) -> float | None:
    return vars(module).get("variance_epsilon", vars(module).get("eps"))


def describe_linear(module: Any) -> Linear:
    weight = module._parameters["weight"]
    return Linear(weight.data.T if type(module) is Conv1D else weight, module._parameters.get("bias"))


def describe_norm(module: Any, weight_offset: bool) -> Norm:
    return Norm(module._parameters["weight"], cast(float, norm_epsilon(module)), weight_offset)


def describe_mlp(module: Any, activation: Activation) -> GatedMLP:
    return GatedMLP(
        describe_linear(module.gate_proj),
        describe_linear(module.up_proj),
        describe_linear(module.down_proj),
        activation,
    )


def describe_block_copy(
    block: Any,
    weight_offsets: dict[nn.Module, bool],
    activations: dict[nn.Module, Activation],
    scorings: dict[nn.Module, Scoring],
    clone: Any,
) -> DecoderBlock:
    """Describe the weights of `clone`, which is `block` or a copy of it, with what is known of the parts of `block`."""
    offsets = {part: weight_offsets.get(own) for part, own in zip(clone.modules(), block.modules(), strict=True)}
    return describe_block(clone, offsets, activations[block.mlp], scorings[block.self_attn])


def describe_block(
    module: Any, weight_offset: dict[nn.Module, bool | None], activation: Activation, scoring: Scoring
) -> DecoderBlock:
    def norm(owner: Any) -> Any:
        if owner is not None and weight_offset[owner] is None:
            raise TypeError
        return None if owner is None else describe_norm(owner, bool(weight_offset[owner]))

    attention = module.self_attn
    return DecoderBlock(
        attention_norm=norm(module.input_layernorm),
        query=describe_linear(attention.q_proj),
        key=describe_linear(attention.k_proj),
        value=describe_linear(attention.v_proj),
        query_norm=norm(attention._modules.get("q_norm")),
        key_norm=norm(attention._modules.get("k_norm")),
        output=describe_linear(attention.o_proj),
        mlp_norm=norm(module.post_attention_layernorm),
        mlp=describe_mlp(module.mlp, activation),
        head_dim=vars(attention)["head_dim"],
        scoring=scoring,
    )
