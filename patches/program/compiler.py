"""Gives the modules of a view their programs, once for each state of autocast, and counts the fused weights."""

import functools
import gc
import logging
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import replace
from types import MethodType
from typing import Any, cast

import torch
from torch import Tensor, nn

from hf_paged.engine.call_watcher import without_collection
from hf_paged.engine.forward_batch import AutocastState
from hf_paged.engine.memory.layer_group import Layer
from hf_paged.errors import is_out_of_memory
from hf_paged.kernels.draws import OwnGenerator
from hf_paged.kernels.fused import PLAIN_TENSORS, Attention, MismatchError, Rows, Weight
from hf_paged.kernels.interface import LayerSpec
from hf_paged.kernels.plain import expert_linear
from hf_paged.kernels.segments import Fusions
from hf_paged.patches import compat
from hf_paged.patches.model.adapters import GatedForward
from hf_paged.patches.model.attention import run_with, with_media
from hf_paged.patches.model.embeddings import MediaForward
from hf_paged.patches.model.foreign import is_foreign_class
from hf_paged.patches.model.mixers import MixerForward, mixer_of
from hf_paged.patches.model.packed import AttentionCall, Fusion, PackedForward
from hf_paged.patches.model.view import is_training, leaving_no_trace, walk
from hf_paged.patches.program import assembler
from hf_paged.patches.program.emitter import Fused, Instruction
from hf_paged.patches.program.graph import LOGITS, TOKENS, Graph, find_graphs
from hf_paged.patches.program.inlining import can_inline, run_inlined
from hf_paged.patches.program.int8 import Int8Parts, RecordedInt8, int8_weights, is_int8_linear
from hf_paged.patches.program.invariance import is_invariant
from hf_paged.patches.program.linears import FusedLinear, is_plain_linear
from hf_paged.patches.program.lowering import Lowering
from hf_paged.patches.program.recording import Call, Recorder, recording
from hf_paged.patches.program.replay import Replay
from hf_paged.patches.program.rewrites import Rewriter
from hf_paged.patches.program.selection import selecting_early

logger = logging.getLogger("hf_paged")


class Compiler:
    """For a view whose layers all run on one device. Its caller keeps other compiling threads out."""

    def __init__(
        self,
        root: PackedForward,
        copy_root: Callable[[], PackedForward],  # with new objects for all the modules
        input_ids: Tensor,
        num_axes: int,  # of a position
        foreign: set[nn.Module],  # the modules that run foreign code
        calls: Sequence[AttentionCall],
        layers: Sequence[Layer],
        fusions: Fusions,
    ) -> None:
        self.modules, self.copy_root, self.input_ids, self.foreign = walk(root), copy_root, input_ids, foreign
        self.calls, self.layers, self.fusions, self.device = calls, layers, fusions, layers[0].spec.device
        self.num_axes = num_axes
        self._mixers = {module: forward.mixer for module in self.modules if (forward := mixer_of(module))}
        self._within_mixers = {inner for module in self._mixers for inner in walk(module)[1:]}
        self._inlines: dict[object, bool] = {}  # for each kind of mixer
        self.replays: dict[nn.Module, Replay] = {}
        self._is_on = True
        plain = [module for module in self.modules if is_plain_linear(module, fusions.dtypes)]
        # One that has not run yet would run the same foreign code, such as a patch of its class.
        self._linears = set(plain) if foreign.isdisjoint(plain) else set()
        int8 = set(filter(is_int8_linear, self.modules))
        self._int8 = int8 if fusions.reads_int8 and foreign.isdisjoint(int8) else set()
        for module in self._linears:
            module.forward = FusedLinear(module, fusions)

    def compile(self, autocast: AutocastState) -> Fusion:
        try:
            # Its many short-lived objects would set off a collection of the whole process.
            return without_collection(lambda: self._compile(autocast)) if self._is_on else Fusion()
        except Exception as error:
            if is_out_of_memory(error):
                raise
            logger.warning("hf_paged: the model runs unfused, as its forward cannot be recorded: %r", error)
            return Fusion()

    @property
    def has_fallen_back(self) -> bool:
        root = self.replays.get(self.modules[0])
        return root is None or root.num_fallbacks > 0

    def turn_off(self) -> None:
        self._is_on = False
        for replay in self.replays.values():
            replay.programs = []
        for module in self._linears:
            vars(module).pop("forward", None)

    def _compile(self, autocast: AutocastState) -> Fusion:
        graphs, recorded, ran, read = self._find_graphs(autocast)
        gc.collect(0)  # the recordings, so that the programs take their memory
        dtypes = {torch.float32, *(layer.spec.dtype for layer in self.layers), *dict(autocast).values()}
        invariant = False
        for graph in graphs:
            module = graph.signature.module
            if module not in self._linears and module not in self._within_mixers and _is_own(module):
                instructions = self._install(graph, Rewriter(dtypes))
                read.update(id(weight.table[weight.name]) for weight in assembler.weights_of(instructions))
                if instructions and module is self.modules[0]:
                    invariant = is_invariant(instructions, self.fusions, recorded)
        read.update(id(module.weight) for module in self._int8 if id(Int8Parts(module)["qdata"]) in read)
        used = [
            p for m in self.modules for p in m._parameters.values() if p is not None and (m in ran or id(p) in read)
        ]
        sizes = {id(parameter): parameter.numel() for parameter in used}
        return Fusion(sum(size for key, size in sizes.items() if key in read) / max(1, sum(sizes.values())), invariant)

    def _find_graphs(
        self, autocast: AutocastState
    ) -> tuple[list[Graph], dict[object, list[Call]], set[nn.Module], set[int]]:
        """Also return the calls of eager modules that hide nothing, the modules whose weights count, and the ids of
        the weights that eager code has fused."""
        unreadable = {module for module in self.modules if not _has_plain_tensors(module)} - self._int8
        eager = self.foreign | unreadable
        opaque = eager | self._mixers.keys()
        weights = [_weights(module) | (int8_weights(module) if module in self._int8 else {}) for module in self.modules]
        first, second = (self._record(eager, weights, autocast, *sizes) for sizes in zip(TOKENS, LOGITS, strict=True))
        graphs = list(find_graphs(first, first.calls[0], second.calls[0]))
        recorded: dict[object, list[Call]] = {module: [] for module in eager - opaque}
        for call in (*first.calls, *second.calls):
            recorded.get(call.module, []).append(call)
        called = [c.module for call in first.calls if call.module in eager for c in call.body if isinstance(c, Call)]
        called += [inner for module in self._mixers.keys() & eager for inner in walk(module)]
        read = {id(p) for module in self._linears.intersection(called) for p in module._parameters.values()}
        # A table of embeddings is looked up and not read through, and an encoder of images has not run.
        ran = self._within_mixers | {call.module for call in first.calls}
        return graphs, recorded, {module for module in ran if not isinstance(module, nn.Embedding)}, read

    def _record(
        self, eager: set[nn.Module], weights: list[dict[str, Weight]], autocast: AutocastState, tokens: int, logits: int
    ) -> Recorder:
        """Record a copy, in which each place of a tied weight has a tensor of its own, as it may come to."""
        recorder, root = Recorder(eager, self.device), self.copy_root()
        kind = self.device.type
        with (
            leaving_no_trace(root),
            OwnGenerator() if is_training(root) else nullcontext(),
            torch.autocast(kind, dict(autocast).get(kind), bool(autocast), cache_enabled=False),
        ):
            for module, clone, own in zip(self.modules, walk(root), weights, strict=True):
                _declare_tensors(recorder, clone, own)
                is_experts = module not in eager and compat.is_standard_experts(clone)
                forward = functools.partial(_experts, recorder, clone) if is_experts else clone.forward
                if module in self._int8:
                    forward = RecordedInt8(recorder, clone, own)
                elif isinstance(forward, MediaForward):
                    forward = replace(forward, combine=functools.partial(_with_media, recorder))
                elif isinstance(forward, GatedForward):
                    forward = replace(forward, gates=functools.partial(_gates, recorder, forward.gates))
                elif isinstance(forward, MixerForward):
                    forward = functools.partial(self._mix, recorder, module, clone, forward)
                clone.forward = recorder.wrap(module, forward)
            places = torch.arange(tokens, device=self.input_ids.device)
            positions = places.repeat(self.num_axes, 1, 1) if self.num_axes else places[None].clone()
            inputs = self.input_ids[None, :tokens].clone(), positions, places[-logits:].clone()
            with recording(recorder):
                run_with(recorder, lambda: root.forward(*inputs))
        if recorder.num_attentions != len(self.calls):
            raise MismatchError("it calls its attention another number of times")
        return recorder

    def _mix(
        self, recorder: Recorder, module: nn.Module, clone: nn.Module, forward: MixerForward, *args: Any, **kwargs: Any
    ) -> Any:
        def as_node(*node: Any) -> Tensor:
            if recorder.innermost is not module:  # that one might be eager, and would then run with no state
                recorder.eager.add(module)
            return recorder.as_one_node(*node)

        kind = type(module), tuple(state[2:] for state in forward.mixer.states), *map(type, walk(module))
        is_plain = module not in recorder.eager and forward.forward == MethodType(type(clone).forward, clone)
        if is_plain and kind not in self._inlines:
            with recorder.aside():
                self._inlines[kind] = can_inline(clone, forward.mixer, (args, kwargs), self.fusions)
        if is_plain and self._inlines[kind]:
            return run_inlined(clone, forward.mixer, (args, kwargs), as_node)
        recorder.eager.add(module)
        with recorder.aside():
            return forward(*args, **kwargs)

    def _install(self, graph: Graph, rewriter: Rewriter) -> list[Instruction]:
        """Return the instructions of its program, if it gets one."""
        graph = rewriter.rewrite(graph)
        # A tie in a fused router has its segment run again, which states do not bear.
        ranks = not self._mixers or self.fusions.dtype != torch.float32
        lowering = Lowering(rewriter, self.fusions, self._attention, ranks)
        instructions, module = selecting_early(assembler.needed(lowering.lower(graph), graph)), graph.signature.module
        if not any(isinstance(instruction, Fused) for instruction in instructions):
            return []
        program = assembler.assemble(instructions, graph, self.fusions, self.device)
        if module not in self.replays:
            is_repeatable = self._mixers.keys().isdisjoint(walk(module))
            module.forward = self.replays[module] = Replay(module.forward, self.device, is_repeatable)
        self.replays[module].programs.append(program)
        return instructions

    def _attention(
        self, number: int, output: Rows, query: Rows, key: Rows, value: Rows, sinks: Rows | None
    ) -> Attention:
        call = self.calls[number]
        new, spec = (key, value) if call.writes else None, cast(LayerSpec, self.layers[call.layer].spec)
        backend = self.layers[call.layer].backend
        return Attention(output, query, new, call.layer, spec, replace(call.scoring, sinks=None), sinks, backend)


def may_get_program(module: nn.Module) -> bool:
    """Whether a module with no children gets a copy in the view. Those with buffers may keep state, and are shared."""
    return bool(module._parameters) and not module._buffers and not is_foreign_class(type(module))


def _is_own(module: nn.Module) -> bool:
    return bool(module._modules) or may_get_program(module)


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
