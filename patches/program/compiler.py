"""Gives the modules of a view their programs, once for each state of autocast, and counts the fused weights."""

import functools
import gc
import logging
from collections.abc import Callable

import torch
from torch import Tensor, nn

from hf_paged.engine.call_watcher import without_collection
from hf_paged.engine.forward_batch import AutocastState
from hf_paged.errors import is_out_of_memory
from hf_paged.kernels.fused import Weight
from hf_paged.patches.model.foreign import is_foreign_class
from hf_paged.patches.model.packed import Fusion, PackedForward
from hf_paged.patches.model.view import walk
from hf_paged.patches.program import assembler
from hf_paged.patches.program.emitter import Instruction
from hf_paged.patches.program.graph import LOGITS, TOKENS, Graph, find_graphs
from hf_paged.patches.program.invariance import is_invariant
from hf_paged.patches.program.linears import FusedLinear
from hf_paged.patches.program.maker import ProgramMaker
from hf_paged.patches.program.quantized import QuantizedParts
from hf_paged.patches.program.recording import Call, Recorder
from hf_paged.patches.program.replay import Replay

logger = logging.getLogger("hf_paged")


class Compiler:
    """Its caller keeps other compiling threads out."""

    def __init__(
        self,
        copy_root: Callable[[], PackedForward],  # with new objects for all the modules
        input_ids: Tensor,
        num_axes: int,  # of a position
        maker: ProgramMaker,
    ) -> None:
        self.modules, self.copy_root, self.input_ids, self.maker = maker.modules, copy_root, input_ids, maker
        self.num_axes = num_axes
        self.replays: dict[nn.Module, Replay] = {}
        self.is_on = True
        for module in maker.linears:
            module.forward = FusedLinear(module, maker.fusions)

    def compile(self, autocast: AutocastState) -> Fusion:
        try:
            # Its many short-lived objects would set off a collection of the whole process.
            return without_collection(lambda: self._compile(autocast)) if self.is_on else Fusion()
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
        self.is_on = False
        for replay in self.replays.values():
            replay.programs = []
        for module in self.maker.linears:
            vars(module).pop("forward", None)

    def _compile(self, autocast: AutocastState) -> Fusion:
        graphs, recorded, ran, read = self._find_graphs(autocast)
        gc.collect(0)  # the recordings, so that the programs take their memory
        maker, invariant = self.maker, False
        for graph in graphs:
            module = graph.signature.module
            if module not in maker.linears and module not in maker.within_mixers and has_own_copy(module):
                instructions = self._install(graph, autocast)
                read.update(id(_parameter_of(weight)) for weight in assembler.weights_of(instructions))
                if instructions and module is self.modules[0]:
                    invariant = is_invariant(instructions, maker.fusions, recorded)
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
        maker = self.maker
        eager, weights = maker.unrecordable(), maker.weights()
        opaque = eager | maker.mixers.keys()
        first, second = (self._record(eager, weights, autocast, *sizes) for sizes in zip(TOKENS, LOGITS, strict=True))
        graphs = list(find_graphs(first, first.calls[0], second.calls[0]))
        recorded: dict[object, list[Call]] = {module: [] for module in eager - opaque}
        for call in (*first.calls, *second.calls):
            recorded.get(call.module, []).append(call)
        called = [c.module for call in first.calls if call.module in eager for c in call.body if isinstance(c, Call)]
        called += [inner for module in maker.mixers.keys() & eager for inner in walk(module)]
        read = {id(p) for module in maker.linears.intersection(called) for p in module._parameters.values()}
        # A table of embeddings is looked up and not read through, and an encoder of images has not run.
        ran = maker.within_mixers | {call.module for call in first.calls}
        return graphs, recorded, {module for module in ran if not isinstance(module, nn.Embedding)}, read

    def _record(
        self, eager: set[nn.Module], weights: list[dict[str, Weight]], autocast: AutocastState, tokens: int, logits: int
    ) -> Recorder:
        recorder, root = Recorder(eager, self.maker.device), self.copy_root()

        def prepare() -> Callable[[], object]:
            places = torch.arange(tokens, device=self.input_ids.device)
            positions = places.repeat(self.num_axes, 1, 1) if self.num_axes else places[None].clone()
            inputs = self.input_ids[None, :tokens].clone(), positions, places[-logits:].clone()
            return functools.partial(root.forward, *inputs)

        self.maker.record(recorder, root, weights, autocast, prepare)
        return recorder

    def _install(self, graph: Graph, autocast: AutocastState) -> list[Instruction]:
        """Return the instructions of its program, if it gets one."""
        if (made := self.maker.make(graph, autocast)) is None:
            return []
        if (module := graph.signature.module) not in self.replays:
            replay = Replay(module.forward, self.maker.device, self.maker.is_repeatable(module), [])
            module.forward = self.replays[module] = replay
        self.replays[module].programs = [*self.replays[module].programs, made[0]]
        return made[1]


def _parameter_of(weight: Weight) -> object:
    return weight.table.layer.weight if isinstance(weight.table, QuantizedParts) else weight.table[weight.name]


def may_get_program(module: nn.Module) -> bool:
    """Whether a module with no children gets a copy in the view. Those with buffers may keep state, and are shared."""
    return bool(module._parameters) and not module._buffers and not is_foreign_class(type(module))


def has_own_copy(module: nn.Module) -> bool:
    return bool(module._modules) or may_get_program(module)
