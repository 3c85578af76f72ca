"""Keeps the result of the probe for as long as all that it depended on stays the same, and probes again if not."""

import logging
import operator
import weakref
from collections import deque
from dataclasses import dataclass, replace
from enum import Enum, auto

import torch
from torch.utils.hooks import RemovableHandle
from transformers import PreTrainedModel

from hf_paged.engine.ranks import World
from hf_paged.engine.turns import has_other_threads
from hf_paged.errors import NO_REMEDY, NeedsStockShapes, NotPageable, Refusal
from hf_paged.options import Options
from hf_paged.patches.guard.weights import Weights
from hf_paged.patches.hooks.model import HookedModel, HookedStep
from hf_paged.patches.model.foreign import describe_hook, is_foreign
from hf_paged.patches.model.inventory import Inventory
from hf_paged.patches.model.outline import Omissions, Outline
from hf_paged.patches.model.packed import PackedModel
from hf_paged.patches.model.view import without_hooks
from hf_paged.patches.probe.audit import Audit
from hf_paged.patches.probe.probe import probe, probe_mixing, trial_logits
from hf_paged.patches.probe.rehearsal import first_forward_changes, probed_autocast, run_first_forward

logger = logging.getLogger("hf_paged")

MAX_RESULTS = 4  # training loops switch between a few states: train and eval, adapters on and off
RECENT_CALLS, TOO_MANY_PROBES = 20, 6
SETTLED_CALLS = 16  # with no change of its wrappers, after which a model is worth another probe
POSTPONED = Refusal("the model's first forward changes its layers. It is probed at its first call")
DISTURBED = Refusal(
    "another thread changed the model while it was being probed. Make one call while it is at rest, or the next call "
    "probes it again"
)
CHANGING = NeedsStockShapes(
    "the state of a wrapper module keeps changing. Leave it as it is for a while to get continuous batching again"
)
CHANGED_IN_CALL = Refusal("a hook or a callback has changed the model during the call. Change it between calls")
RECURRING = (
    "hf_paged: the model was probed in %d of its last %d calls, which makes them slow. Its modules, attributes or code "
    "keep changing, or its weights fail the probe. Keep a value that changes in a hook or on a wrapper module, or "
    "use enable(model, route='cache')"
)


class Depth(Enum):
    """What a check is for, and so how much it may run of the model."""

    ENABLE = auto()  # nothing that would change the model
    CALL = auto()
    STEP = auto()  # within a call: no trial forward, and no reading of weights


@dataclass(eq=False)
class ProbeResult:
    outcome: PackedModel | Refusal
    audit: Audit
    model: Inventory
    code: Inventory
    outline: Outline
    settings: list[object]
    trial_logits: bytes | None = None  # of a model with foreign code, whose state no inventory can list in full
    rests_on: list[int] | None = None  # the places of weights whose change deserves another probe. None is all
    checksum: object = None  # of those
    mixing: PackedModel | Refusal | None = None  # the same model with each row's own adapter, once that is asked for
    hooked: HookedModel | None = None  # likewise
    is_repeat: bool = False  # if only wrappers had changed since an earlier probe

    def code_is_unchanged(self) -> bool:
        if not self.code.is_intact():
            code = Inventory.of_code(self.audit.code, self.audit.classes, self.model)
            if code.key != self.code.key:
                return False
            self.code = code
        return True


class ProbeResults:
    """For one model. Its caller keeps other threads out."""

    def __init__(self, model: PreTrainedModel, options: Options, world: World) -> None:
        self.model, self.options, self.world = model, options, world
        self.count = 0  # of probes
        self._inventory: Inventory | None = None
        self._last_failure: object = None
        self._last_hooked: weakref.ref[ProbeResult] | None = None
        self._trial_logits: bytes | None = None  # the last ones
        self._state: object = None  # of a model whose wrappers keep changing
        self._calls_in_state = 0
        self._results: list[ProbeResult] = []
        self._recent: deque[bool] | None = deque(maxlen=RECENT_CALLS)  # whether each probed; None after the warning

    def inventory(self) -> Inventory:
        if self._inventory is None or not self._inventory.is_intact():
            self._inventory = Inventory.of_model(self.model)
        return self._inventory

    def current(self, depth: Depth, despite_hooks: bool) -> ProbeResult | Refusal:
        """Find a result that holds, or probe the model. A refusal is for this call alone."""
        inventory = self.inventory()
        if refusal := self.world.any(_refuse_hooks(inventory)):
            return (self._find(inventory) if despite_hooks else None) or refusal
        found = self._find(inventory)
        holds = not self.world.any(found is None) and found is not None and (depth is Depth.STEP or self._holds(found))
        earlier = self._find_outlined(depth) if not holds and depth is Depth.CALL and self.world.size == 1 else None
        is_repeat = earlier is not None and bool(earlier.outline.wrappers)
        if is_repeat and earlier and earlier.is_repeat and not self._has_settled(inventory, found):
            return earlier.outcome if isinstance(earlier.outcome, Refusal) else CHANGING
        if depth is Depth.CALL or not holds:
            self._warn_if_recurring(not holds)
        if holds and found is not None:
            return found
        self._results = [other for other in self._results if other is not found]
        return self._probe_anew(depth, is_repeat)

    def outlined(self, depth: Depth) -> ProbeResult | Refusal:
        """As `current`, for the model less its hooks and the state of its wrappers."""
        if (result := self._find_outlined(depth)) is not None or depth is not Depth.CALL:
            return result or CHANGED_IN_CALL
        self._warn_if_recurring(True)
        return self._probe_anew(depth)

    def hooked(self, depth: Depth, hidden_states: object) -> HookedStep | Refusal:
        """Return the model as it decodes with its hooks and wrappers as they are. That takes no probe of those."""
        last = self._last_hooked and self._last_hooked()
        is_same = depth is Depth.STEP and last and last.hooked and last.hooked.seems_unchanged and last.code.is_intact()
        result = last if last and is_same else self.outlined(depth)
        if isinstance(result, Refusal):
            return result
        if isinstance(packed := result.outcome, Refusal):
            return packed
        if packed.compiler is None or not packed.compiler.is_on or packed.has_dropout:
            return Refusal(f"hooks and hidden states need a fused model on one device, with no dropout. {NO_REMEDY}")
        self._last_hooked = weakref.ref(result)
        result.hooked = result.hooked or HookedModel(self.model, packed, result.outline)
        return result.hooked.step(result.outline, packed.current_autocast(), hidden_states)

    def mixing(self, packed: PackedModel) -> PackedModel | Refusal:
        """Return the form of a probed model in which each row has its own adapter."""
        result = next((result for result in self._results if result.outcome is packed), None)
        if result is None or packed.has_dropout:
            return Refusal("the rows have their own adapters, and the model is in training. Call model.eval()")
        if result.mixing is None:
            self.count += 1
            before = _values(result.model)
            with self.world.bounded():
                try:
                    mixing = probe_mixing(self.model, self.options, self.world, Audit(self.inventory()))
                    result.mixing = replace(mixing, address_watch=packed.address_watch)
                except NotPageable as refusal:
                    if self.world.any(before is not None and before != _values(result.model)):
                        return DISTURBED
                    result.mixing = Refusal(f"the rows have their own adapters, and {refusal}")
        return result.mixing

    def _find(self, inventory: Inventory) -> ProbeResult | None:
        settings = _settings(inventory)
        for result in reversed(self._results):
            is_same = result.model is inventory or result.model.key == inventory.key
            if is_same and result.settings == settings and result.code_is_unchanged():
                result.model = inventory
                return result
        return None

    def _find_outlined(self, depth: Depth) -> ProbeResult | None:
        for result in reversed(self._results):
            outline = result.outline if result.outline.is_intact() else Outline(self.model, result.outline.omissions)
            is_same = outline is result.outline or outline.key == result.outline.key
            if is_same and result.settings == _settings(outline) and result.code_is_unchanged():
                result.outline = outline
                return result if depth is Depth.STEP or self._has_its_weights(result) else None
        return None

    def _has_its_weights(self, result: ProbeResult) -> bool:
        return result.rests_on == [] or Weights(result.model).checksum(result.rests_on) == result.checksum

    def _holds(self, result: ProbeResult) -> bool:
        if self.world.any(not self._has_its_weights(result)):
            return False
        self._trial_logits = result.trial_logits and trial_logits(self.model, result.model)
        return result.trial_logits is None or not self.world.any(self._trial_logits != result.trial_logits)

    def _has_settled(self, inventory: Inventory, found: ProbeResult | None) -> bool:
        state = inventory.key, found and self._trial_logits
        self._state, self._calls_in_state = state, self._calls_in_state + 1 if state == self._state else 0
        return self._calls_in_state >= SETTLED_CALLS

    def _probe_anew(self, depth: Depth, is_repeat: bool = False) -> ProbeResult | Refusal:
        with self.world.bounded():
            # What the probe's own forwards leave behind looks like a disturbance, but only the first time.
            result = self._probe(depth) or self._probe(depth) or DISTURBED
        if isinstance(result, ProbeResult):
            result.is_repeat = is_repeat
            # A view of other modules would keep their weights alive.
            same = [other for other in self._results if other.model.modules == result.model.modules]
            self._results = [*same[1 - MAX_RESULTS :], result]
        return result

    def _probe(self, depth: Depth) -> ProbeResult | Refusal | None:
        """Return None if the model has changed meanwhile, in a way that may have misled the probe."""
        before = self.inventory()
        audit, settings, values = Audit(before), _settings(before), None
        outcome: PackedModel | Refusal
        fault, rests_on_weights = None, False
        hooks = before.hooks
        model = without_hooks(self.model) if hooks else self.model
        try:
            if self.world.any(first_forward_changes(model, before)):
                if depth is Depth.ENABLE:
                    return POSTPONED
                run_first_forward(model)
                before = self.inventory()
                audit, settings = Audit(before), _settings(before)
            values = _values(before)
            outcome, fault = probe(model, self.options, self.world, audit)
        except NotPageable as refusal:
            outcome = Refusal(f"this model is not on the paged kernels: {refusal}")
            rests_on_weights = refusal.rests_on_weights
        self.count += 1
        outcome = self.world.any(outcome if isinstance(outcome, Refusal) else None) or outcome
        after = self.inventory()
        attentions = [call.module for call in outcome.calls] if isinstance(outcome, PackedModel) else []
        outline = Outline(self.model, Omissions.of(after.modules, audit.code, attentions))
        code = Inventory.of_code(audit.code, audit.classes, after)
        result = ProbeResult(outcome, audit, after, code, outline, _settings(after))
        weights = Weights(after)
        result.rests_on = (
            weights.blank_places() if isinstance(outcome, PackedModel) else None if rests_on_weights else []
        )
        result.checksum = weights.checksum(result.rests_on)
        # A comparison that has passed holds, whatever happened to the weights meanwhile.
        has_failed = isinstance(outcome, Refusal) or fault is not None
        is_same = (before.key, hooks, settings) == (after.key, after.hooks, result.settings)
        is_same &= not has_failed or values is None or values == _values(after)
        if rests_on_weights or fault:  # an edit may have been undone since. A true failure comes again, to the digit
            is_same &= self._last_failure == (fault or outcome)
            self._last_failure = fault or outcome
        if self.world.any(audit.is_disturbed or (has_other_threads() and not is_same)):
            return None
        if fault is not None:
            logger.warning("hf_paged: the model runs unfused, since with fusions %s. Please report this", fault)
        if isinstance(outcome, PackedModel) and self.world.any(audit.has_foreign_code):
            result.trial_logits = trial_logits(model, after)
        return result

    def _warn_if_recurring(self, probes: bool) -> None:
        if self._recent is not None:
            self._recent.append(probes)
            if sum(self._recent) >= TOO_MANY_PROBES:
                logger.warning(RECURRING, sum(self._recent), len(self._recent))
                self._recent = None


def _refuse_hooks(inventory: Inventory) -> Refusal | None:
    """A library's own hooks set weights or pick adapters, so with those the kernels could do little."""
    for hook in inventory.hooks:
        if hook.module is None or not is_foreign(hook.function):
            return Refusal(describe_hook(hook.function, hook.module))
    return next((NeedsStockShapes(describe_hook(hook.function, hook.module)) for hook in inventory.hooks), None)


def _values(inventory: Inventory) -> object:
    """Changes if another thread edits a weight or adds a hook. None if there is no other thread."""
    if not has_other_threads():
        return None
    weights = Weights(inventory)
    return weights.versions(), weights.checksum(), RemovableHandle.next_id


def _settings(inventory: Inventory) -> list[object]:
    """Torch's own, and all about the parameters but their values and addresses. Buffers may regrow as a model runs."""
    precisions = torch.backends.cuda.matmul.fp32_precision, torch.backends.mkldnn.matmul.fp32_precision  # type: ignore[attr-defined]
    tensors = inventory.parameters()
    layouts = list(map(operator.attrgetter("__class__", "dtype", "device", "shape"), tensors))
    strides = [tensor.stride() for tensor in tensors if tensor.layout is torch.strided]
    return [torch.get_default_dtype(), *precisions, probed_autocast(inventory), layouts, strides]
