"""Finds the modules of a view that equal a fused operation, and swaps them.

A module qualifies by behaviour. It must run no foreign code, and use only the smooth operations below, which rules out
clamps and thresholds that a short input would not reach. Then it must give the plain form's result bit for bit, on
random weights and inputs: its own weights may be zeros or ones for now, which match anything.
"""

import itertools
from collections.abc import Callable, Container, Iterator
from types import SimpleNamespace
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers.pytorch_utils import Conv1D

from hf_paged.errors import is_out_of_memory
from hf_paged.kernels.fused import Activation, DecoderBlock, Fusions, GatedMLP, Linear, Norm
from hf_paged.kernels.interface import Backend, Scoring
from hf_paged.kernels.reference import dense_attention
from hf_paged.patches import foreign
from hf_paged.patches.attention import run_with
from hf_paged.patches.chains import Blocks, find_chains, fits, flat, fuse_chain
from hf_paged.patches.survey import Survey
from hf_paged.patches.tracing import FOREIGN, Recording, Trace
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
    centred: dict[nn.Module, bool] = {}
    activations: dict[nn.Module, Activation] = {}
    blocks: Blocks = {}
    trials = _Trials(traces, survey.fresh())

    for module in filter(_is_norm, traces):
        for kind in (False, True):
            if trials.equal(module, lambda twin, x, _: plain.rms_norm(x, _norm(twin, kind))):  # noqa: B023
                centred[module] = kind
    for module in filter(_is_mlp, traces):
        for activation, operation in ACTIVATIONS.items():
            is_used = all(operation in trace.operations for trace in traces[module])
            if is_used and trials.equal(module, lambda twin, x, _: plain.gated_mlp(x, _mlp(twin, activation))):  # noqa: B023
                activations[module] = activation
    for module in filter(_is_block, traces):

        def describe(weights: Any = module, module: Any = module) -> DecoderBlock:
            kinds = {twin: centred.get(own) for twin, own in zip(weights.modules(), module.modules(), strict=True)}
            return _block(weights, kinds, activations[module.mlp], scorings[module.self_attn])

        def form(twin: Any, x: Tensor, arguments: dict[str, Any], describe: Any = describe) -> Tensor:
            cos, sin = map(flat, arguments["position_embeddings"])
            if not (cos.dtype == x.dtype and describe(twin).scoring.sinks is None):
                raise TypeError
            return plain.decoder_block(x, describe(twin), cos, sin, cast(Any, None), cast(Any, None))

        if trials.equal(module, form):
            blocks[module] = describe
    chains = find_chains(blocks, traces, may_join=FOREIGN not in recording.outside)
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


class _Trials:
    """Compares a module with a plain form, on a twin with random weights. All twins' matrices share one buffer."""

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
        twin = self._twin(module, x.shape[-1], itertools.count(0, 64))
        expected = run_with(self.survey, lambda: twin(x, **arguments))
        return torch.equal(form(twin, flat(x), arguments), flat(expected))

    def _like(self, tensor: Tensor) -> Tensor:
        return torch.randn(tensor.shape, generator=self._generator, device="cpu").to(tensor)

    def _twin(self, module: Any, width: int, offsets: Iterator[int]) -> Any:
        twin = shallow_copy(module)
        for table in ("_parameters", "_buffers"):
            own = vars(module)[table].items()
            vars(twin)[table] = {name: self._weight(tensor, width, next(offsets)) for name, tensor in own}
        twin._modules.update({name: self._twin(child, width, offsets) for name, child in module.named_children()})
        return twin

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
    return tensors and trace.operations <= SMOOTH | SHAPING and trace.output.dtype == trace.args[0].dtype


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
    return Linear(weight.data.T if type(module) is Conv1D else weight, module._parameters.get("bias"))


def _norm(module: Any, centred: bool) -> Norm:
    return Norm(module._parameters["weight"], cast(float, _eps(module)), centred)


def _mlp(module: Any, activation: Activation) -> GatedMLP:
    return GatedMLP(_linear(module.gate_proj), _linear(module.up_proj), _linear(module.down_proj), activation)


def _block(
    module: Any, centred: dict[nn.Module, bool | None], activation: Activation, scoring: Scoring
) -> DecoderBlock:
    def norm(owner: Any) -> Any:
        if owner is not None and centred[owner] is None:
            raise TypeError
        return None if owner is None else _norm(owner, bool(centred[owner]))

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
