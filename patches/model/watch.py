"""Remembers whether a model runs on the kernels, for as long as all that the probe depended on stays the same."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from transformers import PreTrainedModel

from hf_paged.engine.ranks import World
from hf_paged.errors import Refusal
from hf_paged.options import Options
from hf_paged.patches.model import fingerprint
from hf_paged.patches.model.audit import Audit
from hf_paged.patches.model.fingerprint import Fingerprint, StepCounter
from hf_paged.patches.model.inventory import Inventory
from hf_paged.patches.model.packed import PackedModel
from hf_paged.patches.model.probe import behaviour, probe, probe_mixing
from hf_paged.patches.model.survey import NotPageable

MAX_VERDICTS = 4  # training loops switch between a few states: train and eval, adapters on and off


@dataclass(eq=False)
class Verdict:
    result: PackedModel | Refusal
    audit: Audit
    model: Inventory
    code: Inventory
    settings: list[Any]
    behaviour: bytes | None = None  # of a model with foreign code, whose state no inventory can list in full
    weights: Fingerprint | None = None  # set where other weights might give another result
    mixing: PackedModel | Refusal | None = None  # the same model with each row's own adapter, once that is asked for

    def code_is_unchanged(self) -> bool:
        if not self.code.is_intact():
            code = Inventory.of_code(self.audit.code, self.audit.classes, self.model)
            if code.key != self.code.key:
                return False
            self.code = code
        return True


class Verdicts:
    """For one model. Its caller keeps other threads out."""

    def __init__(self, model: PreTrainedModel, options: Options, world: World) -> None:
        self.model, self.options, self.world = model, options, world
        self._inventory: Inventory | None = None
        self._verdicts: list[Verdict] = []
        self._steps = StepCounter()

    def inventory(self) -> Inventory:
        if self._inventory is None or not self._inventory.is_intact():
            self._inventory = Inventory.of_model(self.model)
        return self._inventory

    def find(self, inventory: Inventory) -> Verdict | None:
        """One for the model's modules, settings and code as they are now. `inventory` was taken a moment ago."""
        settings = _settings(inventory)
        for verdict in reversed(self._verdicts):
            is_same = verdict.model is inventory or verdict.model.key == inventory.key
            if is_same and verdict.settings == settings and verdict.code_is_unchanged():
                verdict.model = inventory
                return verdict
        return None

    def current(
        self, inventory: Inventory, weights: Fingerprint | None, reruns_foreign_code: bool
    ) -> tuple[Verdict, Fingerprint | None]:
        """Find a verdict that holds, or probe the model. Give `weights` if they were read a moment ago."""
        verdict = self.find(inventory)
        is_outdated = verdict is None
        if verdict is not None and weights is None and (isinstance(verdict.result, PackedModel) or verdict.weights):
            weights = self.fingerprint(verdict)
            is_outdated = verdict.weights not in (None, weights)
        holds = not self.world.any(is_outdated)
        if holds and verdict is not None and verdict.behaviour is not None and reruns_foreign_code:
            holds = not self.world.any(behaviour(self.model, verdict.model) != verdict.behaviour)
        if holds and verdict is not None:
            return verdict, weights
        self._verdicts = [other for other in self._verdicts if other is not verdict]
        verdict = self._probe()
        # A view of other modules would keep their weights alive.
        same = [other for other in self._verdicts if other.model.modules == verdict.model.modules]
        self._verdicts = [*same[1 - MAX_VERDICTS :], verdict]
        return verdict, self.fingerprint(verdict) if isinstance(verdict.result, PackedModel) else None

    def mixing(self, packed: PackedModel) -> PackedModel | Refusal:
        """Return the form of a probed model in which each row has its own adapter."""
        verdict = next((verdict for verdict in self._verdicts if verdict.result is packed), None)
        if verdict is None or packed.has_dropout:
            return Refusal("the rows have their own adapters, and the model is in training. Call model.eval()")
        if verdict.mixing is None:
            with self.world.bounded():
                try:
                    mixing = probe_mixing(self.model, self.options, self.world, Audit(self.inventory()))
                    verdict.mixing = replace(mixing, address_watch=packed.address_watch)
                except NotPageable as refusal:
                    verdict.mixing = Refusal(f"the rows have their own adapters, and {refusal}")
        return verdict.mixing

    def fingerprint(self, verdict: Verdict) -> Fingerprint:
        return fingerprint.take([verdict.model, verdict.code], self._steps)

    def _probe(self) -> Verdict:
        audit, is_tentative = Audit(self.inventory()), False
        result: PackedModel | Refusal
        with self.world.bounded():
            try:
                result = probe(self.model, self.options, self.world, audit)
            except NotPageable as refusal:
                result, is_tentative = (
                    Refusal(f"this model is not on the paged kernels: {refusal}"),
                    refusal.rests_on_weights,
                )
        result = self.world.any(result if isinstance(result, Refusal) else None) or result
        inventory = self.inventory()  # a first forward may leave attributes behind
        code = Inventory.of_code(audit.code, audit.classes, inventory)
        verdict = Verdict(result, audit, inventory, code, _settings(inventory))
        if isinstance(result, PackedModel):
            is_tentative = fingerprint.has_blank_weights(inventory)
            if self.world.any(audit.has_foreign_code):
                verdict.behaviour = behaviour(self.model, inventory)
        if is_tentative:
            verdict.weights = self.fingerprint(verdict)
        return verdict


def _settings(inventory: Inventory) -> list[Any]:
    precisions = torch.backends.cuda.matmul.fp32_precision, torch.backends.mkldnn.matmul.fp32_precision  # type: ignore[attr-defined]
    return [
        torch.get_default_dtype(),
        *precisions,
        fingerprint.probed_autocast(inventory),
        *fingerprint.layouts(inventory),
    ]
