"""Records a copy of a view, and makes programs of the graphs in those recordings."""

import functools
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import replace
from types import MethodType
from typing import Any, cast

import torch
from torch import Tensor, nn

from hf_paged.engine.forward_batch import AutocastState
from hf_paged.engine.memory.layer_group import Layer
from hf_paged.kernels.draws import OwnGenerator
from hf_paged.kernels.fused import PLAIN_TENSORS, Attention, MismatchError, Rows, Weight
from hf_paged.kernels.interface import LayerSpec
from hf_paged.kernels.plain import expert_linear
from hf_paged.kernels.segments import Fusions
from hf_paged.patches import compat
from hf_paged.patches.model.adapters import GatedForward
from hf_paged.patches.model.attention import run_with, with_media
from hf_paged.patches.model.embeddings import MediaForward
from hf_paged.patches.model.foreign import is_foreign_hook
from hf_paged.patches.model.mixers import Arguments, MixerForward, as_packed, mixer_of
from hf_paged.patches.model.packed import AttentionCall
from hf_paged.patches.model.view import is_training, leaving_no_trace, walk
from hf_paged.patches.program import assembler
from hf_paged.patches.program.emitter import Fused, Instruction
from hf_paged.patches.program.graph import Graph
from hf_paged.patches.program.inlining import can_inline, run_inlined
from hf_paged.patches.program.linears import is_plain_linear
from hf_paged.patches.program.lowering import Lowering
from hf_paged.patches.program.quantized import RecordedQuantized, is_readable, quantized_weights
from hf_paged.patches.program.recording import Recorder, recording
from hf_paged.patches.program.replay import Program
from hf_paged.patches.program.rewrites import Rewriter
from hf_paged.patches.program.selection import selecting_early


class ProgramMaker:
    """For a view that has no programs yet, and whose layers all run on one device."""

    def __init__(
        self,
        modules: list[nn.Module],
        foreign: set[nn.Module],  # those that run foreign code
        calls: Sequence[AttentionCall],
        layers: Sequence[Layer],
        fusions: Fusions,
    ) -> None:
        self.modules, self.foreign, self.calls, self.layers, self.fusions = modules, foreign, calls, layers, fusions
        self.device = layers[0].spec.device
        self.mixers = {module: forward.mixer for module in modules if (forward := mixer_of(module))}
        self.within_mixers = {inner for module in self.mixers for inner in walk(module)[1:]}
        self._inlines: dict[object, bool] = {}  # for each kind of mixer
        plain = [module for module in modules if is_plain_linear(module, fusions.dtypes)]
        # One that has not run yet would run the same foreign code, such as a patch of its class.
        self.linears = set(plain) if foreign.isdisjoint(plain) else set()
        quantized = set(filter(is_readable, modules))
        self.quantized = quantized if fusions.reads_quantized and foreign.isdisjoint(quantized) else set()

    def unrecordable(self) -> set[nn.Module]:
        return self.foreign | {module for module in self.modules if not _has_plain_tensors(module)} - self.quantized

    def weights(self) -> list[dict[str, Weight]]:
        return [
            _weights(module) | (quantized_weights(module) if module in self.quantized else {})
            for module in self.modules
        ]

    def record(
        self,
        recorder: Recorder,
        root: nn.Module,
        weights: list[dict[str, Weight]],
        autocast: AutocastState,
        prepare: Callable[[], Callable[[], object]],  # makes the inputs, and returns the forward on them
    ) -> None:
        """`root` has new objects for all the modules. Each place of a tied weight gets a tensor, as it may come to."""
        kind = self.device.type
        with (
            leaving_no_trace(root),
            OwnGenerator() if is_training(root) else nullcontext(),
            torch.autocast(kind, dict(autocast).get(kind), bool(autocast), cache_enabled=False),
        ):
            for module, clone, own in zip(self.modules, walk(root), weights, strict=True):
                _declare_tensors(recorder, clone, own)
                _take_out_hooks(clone)
                is_experts = module not in recorder.eager and compat.is_standard_experts(clone)
                forward = functools.partial(_experts, recorder, clone) if is_experts else clone.forward
                if module in self.quantized:
                    forward = RecordedQuantized(recorder, clone, own)
                elif isinstance(forward, MediaForward):
                    forward = replace(forward, combine=functools.partial(_with_media, recorder))
                elif isinstance(forward, GatedForward):
                    forward = replace(forward, gates=functools.partial(_gates, recorder, forward.gates))
                elif isinstance(forward, MixerForward):
                    forward = functools.partial(self._mix, recorder, module, clone, forward)
                clone.forward = recorder.wrap(module, forward)
            work = prepare()
            with recording(recorder):
                run_with(recorder, work, root)
        if recorder.num_attentions != len(self.calls):
            raise MismatchError("it calls its attention another number of times")

    def _mix(
        self, recorder: Recorder, module: nn.Module, clone: nn.Module, forward: MixerForward, *args: Any, **kwargs: Any
    ) -> Any:
        def as_node(*node: Any) -> Tensor:
            if recorder.innermost is not module:  # that one might be eager, and would then run with no state
                recorder.eager.add(module)
            return recorder.as_one_node(*node)

        def mix(arguments: Arguments) -> Any:
            kind = type(module), tuple(state[2:] for state in forward.mixer.states), *map(type, walk(module))
            is_plain = module not in recorder.eager and forward.forward == MethodType(type(clone).forward, clone)
            if is_plain and kind not in self._inlines:
                with recorder.aside():
                    self._inlines[kind] = can_inline(clone, forward.mixer, arguments, self.fusions)
            if is_plain and self._inlines[kind]:
                return run_inlined(clone, forward.mixer, arguments, as_node)
            recorder.eager.add(module)
            with recorder.aside():
                return forward.run(arguments, None)[0]

        return as_packed(mix, (args, kwargs))

    def make(self, graph: Graph, autocast: AutocastState) -> tuple[Program, list[Instruction]] | None:
        """Return None if nothing in the graph would be fused."""
        dtypes = {torch.float32, *(layer.spec.dtype for layer in self.layers), *dict(autocast).values()}
        rewriter = Rewriter(dtypes)
        graph = rewriter.rewrite(graph)
        # A tie in a fused router has its segment run again, which states do not bear.
        ranks = not self.mixers or self.fusions.dtype != torch.float32
        lowering = Lowering(rewriter, self.fusions, self._attention, ranks)
        instructions = selecting_early(assembler.needed(lowering.lower(graph), graph))
        if not any(isinstance(instruction, Fused) for instruction in instructions):
            return None
        return assembler.assemble(instructions, graph, self.fusions, self.device), instructions

    def is_repeatable(self, module: nn.Module) -> bool:
        """Whether it updates no recurrent state."""
        return self.mixers.keys().isdisjoint(walk(module))

    def _attention(
        self, number: int, output: Rows, query: Rows, key: Rows, value: Rows, sinks: Rows | None
    ) -> Attention:
        call = self.calls[number]
        new, spec = (key, value) if call.writes else None, cast(LayerSpec, self.layers[call.layer].spec)
        backend = self.layers[call.layer].backend
        return Attention(output, query, new, call.layer, spec, replace(call.scoring, sinks=None), sinks, backend)


def _weights(module: nn.Module) -> dict[str, Weight]:
    return {
        name: Weight.at(table, name)
        for table in (module._parameters, module._buffers)
        for name, tensor in table.items()
        if type(tensor) in PLAIN_TENSORS
    }


def _declare_tensors(recorder: Recorder, clone: nn.Module, weights: dict[str, Weight]) -> None:
    for kind in ("_parameters", "_buffers"):
        if vars(clone)[kind]:
            table = vars(clone)[kind] = dict(vars(clone)[kind])
            for name in table.keys() & weights.keys():
                data, requires_grad = table[name].data, table[name].requires_grad and not table[name].is_inference()
                table[name] = nn.Parameter(data, requires_grad) if kind == "_parameters" else data
                recorder.declare(table[name], weights[name])
    for value in vars(clone).values():
        if type(value) in PLAIN_TENSORS:
            recorder.declare(value, value)


def _take_out_hooks(clone: nn.Module) -> None:
    """The user's hooks must not see a recording."""
    compat.detach_capturing(clone)
    for name in ("_forward_hooks", "_forward_pre_hooks"):
        table = vars(clone)[name] = vars(clone)[name].copy()
        for key in [key for key, hook in table.items() if is_foreign_hook(hook)]:
            del table[key]


def _has_plain_tensors(module: nn.Module) -> bool:
    tensors = (tensor for table in (module._parameters, module._buffers) for tensor in table.values())
    return all(t is None or (type(t) in PLAIN_TENSORS and t.layout == torch.strided) for t in tensors)


def _with_media(recorder: Recorder, hidden: Tensor, depth: int) -> Tensor:
    return recorder.as_one_node(with_media, (hidden, depth), hidden.clone)


def _gates(recorder: Recorder, gates: Callable[[int], Tensor], count: int) -> Tensor:
    return recorder.as_one_node(gates, (count,), lambda: gates(count))


def _experts(recorder: Recorder, module: Any, x: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    """Transformers' interface for experts, with each projection as one node, and the module's own gate between."""

    def project(inputs: Tensor, name: str) -> Tensor:
        weight, bias = getattr(module, name), getattr(module, f"{name}_bias") if module.has_bias else None
        if torch.is_autocast_enabled(x.device.type):
            inputs = inputs.to(torch.get_autocast_dtype(x.device.type))
        args = inputs, top_k_index, weight.transpose(-2, -1) if module.is_transposed else weight, bias
        return recorder.as_one_node(expert_linear, args, lambda: expert_linear(*args))

    hidden = project(x[:, None], "gate_up_proj" if module.has_gate else "up_proj")
    outputs = project(compat.apply_gate(module, hidden), "down_proj")
    return (compat.apply_post_expert_norm(module, outputs, top_k_index) * top_k_weights[..., None]).sum(1).to(x.dtype)
