"""Finds the modules of a view that equal a fused operation, and swaps them.

A module qualifies by behaviour. It must run no foreign code, and use only the smooth operations below, which rules out
clamps and thresholds that a short input would not reach. Then it must give the plain form's result bit for bit, on
random weights and inputs: its own weights may be zeros or ones for now, which match anything.
"""

import functools
import itertools
from collections.abc import Callable, Container, Iterator
from types import SimpleNamespace
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers.pytorch_utils import Conv1D

from hf_paged.errors import is_out_of_memory
from hf_paged.kernels.fused import Activation, Fusions
from hf_paged.kernels.interface import Backend, Scoring
from hf_paged.kernels.reference import dense_attention
from hf_paged.patches.compat import shallow_copy
from hf_paged.patches.model import foreign
from hf_paged.patches.model.fused_modules import (
    Blocks,
    describe_block_copy,
    describe_linear,
    describe_mlp,
    describe_norm,
    flat,
    fuse_chain,
    fused_forward,
    norm_epsilon,
)
from hf_paged.patches.model.packed import run_with
from hf_paged.patches.model.survey import Survey
from hf_paged.patches.model.tracing import FOREIGN, Recording, Trace

ALLOWED_OPS = {"linear", "add", "mul", "neg", "pow", "mean", "rsqrt", "silu", "gelu", "cat"}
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
ACTIVATIONS: dict[Activation, str] = {"silu": "silu", "gelu_tanh": "gelu"}  # each with torch's name for it
RANDOM_PERIOD = 65_521  # a prime, so that the rows of a weight that repeats it all differ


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


def fuse(
    view: nn.Module, recording: Recording, leaves: Container[nn.Module], survey: Survey, fusions: Fusions
) -> Fused:
    """Swap the forwards of a view whose layers all run on one device, on the backend of `fusions`."""
    if not _has_plain_linears():
        return Fused([], set())
    plain, calls = Fusions(cast(Backend, _DenseAttention())), list(survey.calls)
    scorings = {call.module: call.scoring for call in calls if sum(c.layer == call.layer for c in calls) == 1}
    linears = {module for module in view.modules() if _is_linear(module) and _is_untouched(module)}
    traces = {m: ts for m, ts in recording.traces.items() if m not in leaves and all(map(_is_smooth, ts))}
    weight_offsets: dict[nn.Module, bool] = {}
    activations: dict[nn.Module, Activation] = {}
    blocks: Blocks = {}
    trials = _Trials(traces, survey.fresh())

    def mlp_form(activation: Activation, clone: Any, x: Tensor, _: dict[str, Any]) -> Tensor:
        return plain.gated_mlp(x, describe_mlp(clone, activation))

    for module in filter(_is_norm, traces):
        for kind in (False, True):
            if trials.equal(module, lambda clone, x, _: plain.rms_norm(x, describe_norm(clone, kind))):  # noqa: B023
                weight_offsets[module] = kind
    for module in filter(_is_mlp, traces):
        for activation, operation in ACTIVATIONS.items():
            is_used = all(operation in trace.operations for trace in traces[module])
            if is_used and trials.equal(module, functools.partial(mlp_form, activation)):
                activations[module] = activation
    for module in filter(_is_block, traces):
        describe = functools.partial(describe_block_copy, module, weight_offsets, activations, scorings)

        def form(clone: Any, x: Tensor, arguments: dict[str, Any], describe: Any = describe) -> Tensor:
            cos, sin = map(flat, arguments["position_embeddings"])
            if not (cos.dtype == x.dtype and describe(clone).scoring.sinks is None):
                raise TypeError
            return plain.decoder_block(x, describe(clone), cos, sin, cast(Any, None), cast(Any, None))

        if trials.equal(module, form):
            blocks[module] = functools.partial(describe, module)
    chains = find_chains(blocks, traces, may_join=FOREIGN not in recording.outside)
    for chain in chains:
        fuse_chain(chain, fusions)
    for module, activation in activations.items():
        module.forward = fused_forward(
            module, fusions.gated_mlp, functools.partial(describe_mlp, activation=activation), module.gate_proj
        )
    for module, kind in weight_offsets.items():
        module.forward = fused_forward(
            module, fusions.rms_norm, functools.partial(describe_norm, weight_offset=kind), module
        )
    for module in linears:
        module.forward = fused_forward(module, fusions.linear, describe_linear, module)
    return Fused(chains, set(weight_offsets))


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


class _Trials:
    """Compares a module with a plain form, on a clone with random weights. All clones' matrices share one buffer."""

    def __init__(self, traces: dict[nn.Module, list[Trace]], survey: Survey) -> None:
        self.traces, self.survey = traces, survey
        self._generator = torch.Generator().manual_seed(0)
        self._buffers: dict[tuple[torch.dtype, torch.device], Tensor] = {}

    def equal(self, module: nn.Module, form: Callable[[Any, Tensor, dict[str, Any]], Tensor]) -> bool:
        try:
            return all(self._equal_once(module, trace, form) for trace in self.traces[module])
        except (RuntimeError, KeyError, TypeError, ValueError) as error:  # the form does not even fit its shapes
            if is_out_of_memory(error):
                raise
            return False

    def _equal_once(self, module: nn.Module, trace: Trace, form: Callable[..., Tensor]) -> bool:
        x, arguments = self._like(trace.args[0]), dict(trace.kwargs)
        if "position_embeddings" in arguments:
            arguments["position_embeddings"] = tuple(map(self._like, arguments["position_embeddings"]))
        clone = self._twin(module, x.shape[-1], itertools.count(0, 64))
        expected = run_with(self.survey, lambda: clone(x, **arguments))
        return torch.equal(form(clone, flat(x), arguments), flat(expected))

    def _like(self, tensor: Tensor) -> Tensor:
        return torch.randn(tensor.shape, generator=self._generator, device="cpu").to(tensor)

    def _twin(self, module: Any, width: int, offsets: Iterator[int]) -> Any:
        clone = shallow_copy(module)
        for table in ("_parameters", "_buffers"):
            own = vars(module)[table].items()
            vars(clone)[table] = {name: self._weight(tensor, width, next(offsets)) for name, tensor in own}
        clone._modules.update({name: self._twin(child, width, offsets) for name, child in module.named_children()})
        return clone

    def _weight(self, like: Tensor | None, width: int, offset: int) -> Tensor | None:
        if like is None or like.ndim < 2:
            return like if like is None else 1 + self._like(like) / 2
        key, end = (like.dtype, like.device), offset + like.numel()
        if len(self._buffers.get(key, ())) < end:
            period = self._like(like.new_empty(RANDOM_PERIOD)) * width**-0.5
            self._buffers[key] = period.repeat(end // RANDOM_PERIOD + 2)
        return self._buffers[key][offset:end].view(like.shape)


def _has_plain_linears() -> bool:
    """A fused form reads weights in place of calling their modules, so nothing on the way there may be patched."""
    callables = nn.Module.__call__, nn.Module._call_impl, nn.Linear.forward, Conv1D.forward
    names = [getattr(function, "__qualname__", "").partition(".")[0] for function in callables]
    is_own = names == ["Module", "Module", "Linear", "Conv1D"] and functional.linear is torch._C._nn.linear
    return is_own and not any(map(foreign.is_foreign, (*callables, torch.addmm)))


class _DenseAttention:
    """The survey's attention, in the place of a backend."""

    def write(self, kv: None, key: Tensor, value: Tensor, batch: None) -> None:
        self.new = SimpleNamespace(key=key.contiguous(), value=value.contiguous())

    def attend(self, query: Tensor, kv: None, batch: None, scoring: Scoring) -> Tensor:
        return dense_attention(query.contiguous(), self.new.key, self.new.value, scoring).contiguous()


def _is_smooth(trace: Trace) -> bool:
    tensors = len(trace.args) == 1 and isinstance(trace.args[0], Tensor) and isinstance(trace.output, Tensor)
    return tensors and trace.operations <= ALLOWED_OPS | SHAPING and trace.output.dtype == trace.args[0].dtype


def _is_untouched(module: nn.Module) -> bool:
    """With plain, resident weights of one dtype, and nothing of anybody's on the way to its submodules."""
    inner = list(module.modules())
    parameters = [p for m in inner for p in m._parameters.values() if p is not None]
    return (
        all(type(p) is nn.Parameter and p.is_contiguous() and not p.is_meta for p in parameters)
        and len({(p.dtype, p.device) for p in parameters}) == 1
        and parameters[0].dtype in (torch.float32, torch.float16, torch.bfloat16)
        and not any("forward" in vars(m) or foreign.is_hooked(m) for m in inner)
        and not any(isinstance(value, Tensor) for m in inner for value in vars(m).values())
    )


def _is_linear(module: Any) -> bool:
    return type(module) in (nn.Linear, Conv1D) and "weight" in module._parameters


def _is_norm(module: Any) -> bool:
    own = [name for name, parameter in module._parameters.items() if parameter is not None]
    return own == ["weight"] and module.weight.ndim == 1 and not module._modules and norm_epsilon(module) is not None


def _is_mlp(module: Any) -> bool:
    return all(_is_linear(module._modules.get(name)) for name in ("gate_proj", "up_proj", "down_proj"))


def _is_block(module: Any) -> bool:
    if set(module._modules) != {"input_layernorm", "self_attn", "post_attention_layernorm", "mlp"}:
        return False
    return all(_is_linear(module.self_attn._modules.get(f"{name}_proj")) for name in "qkvo")
