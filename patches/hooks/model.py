"""A model whose hooks and wrappers run as they are, and are never judged. All that lies between them is fused.

A decode step has stock's shape. A module runs its own code if a hook or a wrapper is within it, and else its program.
So what a hook is shown has been made by the model's own code, and goes back into that. A prompt runs the model's own
code throughout, but for the products of linear layers.
"""

from contextvars import copy_context
from dataclasses import dataclass
from typing import Any, NamedTuple, cast

from torch import Tensor, nn

from hf_paged.engine.call_watcher import without_collection
from hf_paged.engine.forward_batch import AutocastState, ForwardBatch
from hf_paged.errors import NotPageable, PagedError, Refusal, is_out_of_memory
from hf_paged.patches.hooks.copies import LiveCopy
from hf_paged.patches.hooks.cuts import CHANGED, Cut, HookedHandler, PromptLinear
from hf_paged.patches.hooks.step import RecordedStep
from hf_paged.patches.hooks.watch import Skeleton, Watch
from hf_paged.patches.model.attention import EmptyCache, MaskUsedError, current_handler, current_view
from hf_paged.patches.model.foreign import describe_hook
from hf_paged.patches.model.outline import Outline
from hf_paged.patches.model.packed import PackedModel
from hf_paged.patches.model.view import make_view, walk
from hf_paged.patches.program.compiler import Compiler
from hf_paged.patches.program.maker import ProgramMaker


class Views(NamedTuple):
    """The forwards of the copies of a model's modules, by place."""

    for_steps: list[Cut]
    for_prompts: list[LiveCopy]
    wrappers: list[int]


@dataclass(frozen=True)
class HookedStep:
    """Runs forwards of a model with the hooks that it now has. Its caller runs those on the model itself."""

    recorded: RecordedStep
    views: Views

    @property
    def packed(self) -> PackedModel:
        return self.recorded.packed

    def decode(self, batch: ForwardBatch, input_ids: Tensor, positions: Tensor, past: int) -> Any:
        cuts = self.views.for_steps
        handler, view = HookedHandler(self.recorded, batch, cuts), cuts[0].clone
        for place in self.views.wrappers:
            cuts[place].refresh()
        arguments = self.recorded.arguments(view, input_ids, positions, EmptyCache(past))
        context = copy_context()  # so that not even an interrupt leaves these two set
        context.run(current_handler.set, handler)
        context.run(current_view.set, view)
        try:
            output = context.run(view.forward, **arguments)
        except MaskUsedError as error:
            raise PagedError(CHANGED) from error
        finally:
            for variable, value in context.items():
                if variable not in (current_handler, current_view) and variable.get(context) is not value:
                    variable.set(value)  # as a hook has set it
        if handler.count != len(handler.calls) or handler.ahead:
            raise PagedError(CHANGED)
        return output

    def view_for_prompts(self) -> nn.Module:
        for copy in self.views.for_prompts:
            copy.refresh()
        return self.views.for_prompts[0].clone


class HookedModel:
    """For a model that has passed the probe, and any with the same outline. Its caller keeps other threads out."""

    def __init__(self, model: nn.Module, packed: PackedModel, outline: Outline) -> None:
        self._model, self._packed = model, packed
        self._watches = [Watch(module, outline.omissions) for module in walk(model)]
        self._recorded: dict[tuple[AutocastState, str], RecordedStep | Refusal] = {}
        self._steps: dict[RecordedStep, HookedStep | Refusal] = {}  # for the hooks of `_outline`
        self._outline, self._skeleton = outline, Skeleton(model)
        view, probed = packed.view_of(model), cast(Compiler, packed.compiler).maker
        clones = dict(zip(walk(model), walk(view), strict=True))
        foreign = {clone for clone, own in zip(walk(view), probed.modules[1:], strict=True) if own in probed.foreign}
        foreign |= {view} if probed.modules[0] in probed.foreign else set()
        foreign |= {clones[wrapper] for wrapper in outline.wrappers if wrapper in clones}
        self._maker = ProgramMaker(walk(view), foreign, packed.calls, packed.layers, probed.fusions)
        self._views = self._make_views(view, outline)

    @property
    def seems_unchanged(self) -> bool:
        """Since the last `step`. This is enough between two steps, as each program is checked before it runs."""
        return self._skeleton.is_intact()

    def step(self, outline: Outline, autocast: AutocastState, hidden_states: Any) -> HookedStep | Refusal:
        if not self.seems_unchanged or outline is not self._outline:
            self._outline, self._steps, before, self._skeleton = outline, {}, self._skeleton, Skeleton(self._model)
            if self._skeleton.parts != before.parts:  # as when a wrapper has been replaced by another
                self._views = self._make_views(self._packed.view_of(self._model), outline)
        if (key := (autocast, repr(hidden_states))) not in self._recorded:
            self._recorded[key] = self._record(autocast, hidden_states)
        if isinstance(recorded := self._recorded[key], Refusal):
            return recorded
        if recorded not in self._steps:
            self._steps[recorded] = self._judge(recorded) or HookedStep(recorded, self._views)
        return self._steps[recorded]

    def _make_views(self, paged: nn.Module, outline: Outline) -> Views:
        modules, maker = walk(self._model), self._maker
        plain = make_view(self._model, None, copies=lambda _: True)
        for_steps, for_prompts = (dict(zip(modules, walk(view), strict=True)) for view in (paged, plain))
        views = Views([], [], [place for place, module in enumerate(modules) if module in outline.wrappers])
        for place, (module, watch) in enumerate(zip(modules, self._watches, strict=True)):
            views.for_steps.append(Cut(module, for_steps, place, watch))
            if maker.modules[place] in maker.linears:
                views.for_prompts.append(PromptLinear(module, for_prompts, watch, maker.fusions))
            else:
                views.for_prompts.append(LiveCopy(module, for_prompts))
        return views

    def _record(self, autocast: AutocastState, hidden_states: Any) -> RecordedStep | Refusal:
        try:
            return without_collection(
                lambda: RecordedStep(self._model, self._packed, self._maker, autocast, hidden_states)
            )
        except Exception as error:
            if is_out_of_memory(error):
                raise
            cause = error if isinstance(error, NotPageable) else NotPageable(f"a step fails with {error!r}")
            return Refusal(f"this model cannot show its activations on the kernels: {cause}")

    def _judge(self, recorded: RecordedStep) -> Refusal | None:
        places = {module: place for place, module in enumerate(walk(self._model))}
        for hook in self._outline.hooks:
            if hook.module is None or hook.module not in places:
                return Refusal(describe_hook(hook.function, hook.module))
            if places[hook.module] and (lacking := recorded.lacking(hook, places[hook.module])):
                return Refusal(describe_hook(hook.function, hook.module, lacking))
        return None
