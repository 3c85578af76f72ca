"""Finds the modules of a view that equal a fused operation, and swaps them.

A module qualifies by behaviour. On the survey's input it must use only the smooth operations below, which rules out
clamps and thresholds that a short input would not reach, and give the plain form's result bit for bit.
"""

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from hf_paged.kernels.fused import Activation, DecoderBlock, Fusions, GatedMLP, Linear, Norm
from hf_paged.kernels.interface import Backend, Scoring
from hf_paged.kernels.reference import dense_attention
from hf_paged.patches.chains import Blocks, find_chains, fits, flat, fuse_chain
from hf_paged.patches.survey import AttentionCall
from hf_paged.patches.tracing import Trace
from hf_paged.patches.view import shallow_copy

SMOOTH = {"linear", "add", "mul", "neg", "pow", "mean", "rsqrt", "silu", "gelu", "cat"}
SHAPING = {
    "__get__",
    "__getitem__",
    "__len__",
    "view",
    "reshape",
    "transpose",
    "unsqueeze",
    "contiguous",
    "to",
    "float",
    "type_as",
}
ACTIVATIONS: tuple[Activation, ...] = ("silu", "gelu_tanh")


class Fused(NamedTuple):
    chains: list[Blocks]
    norms: set[nn.Module]


def candidates(view: nn.Module) -> list[nn.Module]:
    """The modules to trace. The view gets its own copy of each leaf that may be swapped."""
    for parent in list(view.modules()):
        for name, child in parent._modules.items():
            if child is not None and (_is_linear(child) or _is_norm(child)) and _is_untouched(child):
                parent._modules[name] = shallow_copy(child)
    return [m for m in view.modules() if (_is_norm(m) or _is_mlp(m) or _is_block(m)) and _is_untouched(m)]


def fuse(view: nn.Module, traces: dict[nn.Module, list[Trace]], calls: list[AttentionCall], fusions: Fusions) -> Fused:
    """Swap the forwards of a view whose layers all run on one device, on the backend of `fusions`."""
    plain = Fusions(cast(Backend, _DenseAttention()))
    scorings = {call.module: call.scoring for call in calls if sum(c.layer == call.layer for c in calls) == 1}
    linears = {module for module in view.modules() if _is_linear(module) and _is_untouched(module)}
    traces = {m: ts for m, ts in traces.items() if all(_is_smooth(trace) for trace in ts)}
    centred: dict[nn.Module, bool] = {}
    activations: dict[nn.Module, Activation] = {}
    blocks: Blocks = {}

    def equals(module: nn.Module, form: Callable[[Tensor, Trace], Tensor]) -> bool:
        try:
            return all(torch.equal(form(flat(t.args[0]), t), flat(t.output)) for t in traces[module])
        except (RuntimeError, KeyError, TypeError, ValueError):  # the form does not even fit its shapes
            return False

    for module in filter(_is_norm, traces):
        for kind in (False, True):
            if equals(module, lambda x, _: plain.rms_norm(x, _norm(module, kind))):  # noqa: B023
                centred[module] = kind
    for module in filter(_is_mlp, traces):
        for activation in ACTIVATIONS:
            if module not in activations and equals(module, lambda x, _: plain.gated_mlp(x, _mlp(module, activation))):  # noqa: B023
                activations[module] = activation
    for module in filter(_is_block, traces):

        def describe(module: Any = module) -> DecoderBlock:
            return _block(module, centred, activations[module.mlp], scorings[module.self_attn])

        def form(x: Tensor, trace: Trace, describe: Callable[[], DecoderBlock] = describe) -> Tensor:
            cos, sin = map(flat, trace.kwargs["position_embeddings"])
            if not (cos.dtype == x.dtype and describe().scoring.sinks is None):
                raise TypeError
            return plain.decoder_block(x, describe(), cos, sin, cast(Any, None), cast(Any, None))

        if equals(module, form):
            blocks[module] = describe
    chains = find_chains(blocks, traces)
    for chain in chains:
        fuse_chain(chain, fusions)
    for module, activation in activations.items():
        module.forward = _fused(module, fusions.gated_mlp, lambda m, a=activation: _mlp(m, a), module.gate_proj)  # type: ignore[misc]
    for module, kind in centred.items():
        module.forward = _fused(module, fusions.rms_norm, lambda m, k=kind: _norm(m, k), module)  # type: ignore[misc]
    for module in linears:
        module.forward = _fused(module, fusions.linear, _linear, module)
    return Fused(chains, set(centred))


def _fused(module: nn.Module, kernel: Callable[..., Tensor], describe: Callable[[Any], Any], first: Any) -> Any:
    def forward(x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        if args or kwargs or not fits(x, first._parameters["weight"]):
            return type(module).forward(module, x, *args, **kwargs)
        return kernel(flat(x), describe(module)).view(*x.shape[:-1], -1)

    return forward


class _DenseAttention:
    """The survey's attention, in the place of a backend."""

    def write(self, kv: None, key: Tensor, value: Tensor, batch: None) -> None:
        self.new = SimpleNamespace(key=key.contiguous(), value=value.contiguous())

    def attend(self, query: Tensor, kv: None, batch: None, scoring: Scoring) -> Tensor:
        return dense_attention(query.contiguous(), self.new.key, self.new.value, scoring).contiguous()


def _is_smooth(trace: Trace) -> bool:
    tensors = len(trace.args) == 1 and isinstance(trace.args[0], Tensor) and isinstance(trace.output, Tensor)
    return tensors and trace.operations <= SMOOTH | SHAPING and trace.output.dtype == trace.args[0].dtype


def _is_untouched(module: nn.Module) -> bool:
    """With plain, resident weights of one dtype, and nothing of anybody's on the way to its submodules."""
    inner = list(module.modules())
    parameters = [p for m in inner for p in m._parameters.values() if p is not None]
    return (
        all(type(p) is nn.Parameter and p.is_contiguous() and not p.is_meta for p in parameters)
        and len({(p.dtype, p.device) for p in parameters}) == 1
        and parameters[0].dtype in (torch.float32, torch.float16, torch.bfloat16)
        and not any("forward" in vars(m) for m in inner)
    )


def _is_linear(module: Any) -> bool:
    return type(module) in (nn.Linear, Conv1D) and "weight" in module._parameters


def _is_norm(module: Any) -> bool:
    own = [name for name, parameter in module._parameters.items() if parameter is not None]
    return own == ["weight"] and module.weight.ndim == 1 and not module._modules and _eps(module) is not None


def _is_mlp(module: Any) -> bool:
    return all(_is_linear(module._modules.get(name)) for name in ("gate_proj", "up_proj", "down_proj"))


def _is_block(module: Any) -> bool:
    if set(module._modules) != {"input_layernorm", "self_attn", "post_attention_layernorm", "mlp"}:
        return False
    return all(_is_linear(module.self_attn._modules.get(f"{name}_proj")) for name in "qkvo")


def _eps(module: nn.Module) -> float | None:
    return vars(module).get("variance_epsilon", vars(module).get("eps"))


def _linear(module: Any) -> Linear:
    weight = module._parameters["weight"]
    return Linear(weight.T if type(module) is Conv1D else weight, module._parameters.get("bias"))


def _norm(module: Any, centred: bool) -> Norm:
    return Norm(module._parameters["weight"], cast(float, _eps(module)), centred)


def _mlp(module: Any, activation: Activation) -> GatedMLP:
    return GatedMLP(_linear(module.gate_proj), _linear(module.up_proj), _linear(module.down_proj), activation)


def _block(module: Any, centred: dict[nn.Module, bool], activation: Activation, scoring: Scoring) -> DecoderBlock:
    def norm(owner: Any) -> Any:
        return None if owner is None else _norm(owner, centred[owner])

    attention = module.self_attn
    return DecoderBlock(
        attention_norm=norm(module.input_layernorm),
        query=_linear(attention.q_proj),
        key=_linear(attention.k_proj),
        value=_linear(attention.v_proj),
        query_norm=norm(attention._modules.get("q_norm")),
        key_norm=norm(attention._modules.get("k_norm")),
        output=_linear(attention.o_proj),
        mlp_norm=norm(module.post_attention_layernorm),
        mlp=_mlp(module.mlp, activation),
        head_dim=vars(attention)["head_dim"],
        scoring=scoring,
    )
