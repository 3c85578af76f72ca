"""Decides at each call of a module whether a program may stand for it, or its own code must run."""

from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple, cast

from torch import Tensor, nn

from hf_paged.engine.forward_batch import ForwardBatch
from hf_paged.errors import PagedError
from hf_paged.kernels.fused import Step
from hf_paged.kernels.segments import Fusions
from hf_paged.patches.hooks.copies import USE_CACHE_ROUTE, LiveCopy
from hf_paged.patches.hooks.step import RecordedStep, attention_settings
from hf_paged.patches.hooks.watch import Watch
from hf_paged.patches.model.attention import current_handler
from hf_paged.patches.model.packed import AttentionCall, PagedHandler
from hf_paged.patches.program.compiler import has_own_copy
from hf_paged.patches.program.linears import FusedLinear
from hf_paged.patches.program.replay import Replay

CHANGED = f"a hook or a wrapper has changed how the model attends, in the middle of a step. {USE_CACHE_ROUTE}"


class HookedHandler(PagedHandler):
    def __init__(self, recorded: RecordedStep, batch: ForwardBatch, cuts: list["Cut"]) -> None:
        super().__init__(recorded.packed.calls, batch, 0)
        self.recorded, self.cuts = recorded, cuts
        self.ahead: deque[tuple[int, Any]] = deque()  # the places of calls that a program has done, with their results

    def next_call(self, module: nn.Module) -> AttentionCall:
        uses = self.recorded.attentions
        if self.count >= len(uses) or getattr(vars(module).get("forward"), "place", None) != uses[self.count].place:
            raise PagedError(CHANGED)
        self.count += 1
        return self.calls[self.count - 1]

    def attend(self, module: nn.Module, query: Tensor, key: Tensor, value: Tensor, arguments: dict[str, Any]) -> Tensor:
        output = super().attend(module, query, key, value, arguments)
        if attention_settings(arguments) != self.recorded.attentions[self.count - 1].settings:
            raise PagedError(CHANGED)
        return output


class _Results(NamedTuple):
    """Of a module's own code, where a program would have returned those of several calls."""

    first: Any


class Cut(LiveCopy):
    """For a decode step. One program does as many calls in a row as no code of the user's can come between."""

    def __init__(self, module: nn.Module, clones: dict[nn.Module, nn.Module], place: int, watch: Watch) -> None:
        super().__init__(module, clones)
        self.place, self.watch = place, watch
        self._fused: dict[tuple[RecordedStep, int], Callable[..., Any]] = {}  # by the number of calls that follow

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        handler = cast(HookedHandler, current_handler.get())
        if handler.ahead:
            place, result = handler.ahead.popleft()
            if place != self.place:
                raise PagedError(CHANGED)
            return result
        if (addresses := self.watch.read()) is None:
            return self.run_own_code(*args, **kwargs)
        followers = []
        for place in () if self.watch.has_own_hooks else handler.recorded.followers(self.place):
            if (more := handler.cuts[place].watch.read()) is None or handler.cuts[place].watch.has_own_hooks:
                break
            followers.append(place)
            addresses += more
        if (key := (handler.recorded, len(followers))) not in self._fused:
            self._fused[key] = self._fuse(*key)
        scratch, outer = handler.batch.scratch, handler.step
        if scratch.get(self, (None,))[0] != addresses:
            scratch[self] = addresses, {}
        handler.step = Step(outer.layer, scratch[self][1], (), outer.plans)
        try:
            results = self._fused[key](*args, **kwargs)
        finally:
            handler.step = outer
        if not followers or isinstance(results, _Results):
            return results.first if followers else results
        handler.ahead.extend(zip(followers, results[1:], strict=True))
        return results[0]

    def _fuse(self, recorded: RecordedStep, num_followers: int) -> Callable[..., Any]:
        def run_alone(*args: Any, **kwargs: Any) -> _Results:
            return _Results(self._fuse_alone(recorded)(*args, **kwargs))

        if not num_followers:
            return self._fuse_alone(recorded)
        is_repeatable = not recorded.maker.mixers
        return Replay(run_alone, recorded.maker.device, is_repeatable, recorded.programs(self.place, num_followers))

    def _fuse_alone(self, recorded: RecordedStep) -> Callable[..., Any]:
        if (recorded, 0) not in self._fused:
            maker, fused = recorded.maker, cast(Callable[..., Any], self.run_own_code)
            if (module := maker.modules[self.place]) in maker.linears:
                fused = FusedLinear(self.clone, maker.fusions)
            elif module not in maker.within_mixers and has_own_copy(module):
                fused = Replay(fused, maker.device, maker.is_repeatable(module), recorded.programs(self.place))
            self._fused[recorded, 0] = fused
        return self._fused[recorded, 0]


class PromptLinear(LiveCopy):
    """For a prompt, in which only the products of linear layers are left to the kernels."""

    def __init__(self, module: nn.Module, clones: dict[nn.Module, nn.Module], watch: Watch, fusions: Fusions) -> None:
        super().__init__(module, clones)
        self.watch, self._fused = watch, FusedLinear(self.clone, fusions)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self.watch.read() is None:
            return self.run_own_code(*args, **kwargs)
        return self._fused.run(Step(cast(Any, None), {}), *args, **kwargs)
