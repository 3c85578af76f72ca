"""The real engine on a real model, one step at a time."""

import time
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from scipy.optimize import nnls
from transformers import AutoModelForCausalLM

import hf_paged
from benchmarks.paper.simulator import Costs, Work, unfinished
from benchmarks.paper.workloads import Query
from hf_paged.core.types import StepPlan
from hf_paged.engine.engine import Handle
from hf_paged.errors import Refusal
from hf_paged.patches.generate.submission import Owner
from hf_paged.patches.generate.submitter import Submitter, one_row


def load(name: str) -> Any:
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16).eval()
    model.generation_config.eos_token_id = None  # every output has the length that its query asks for
    return model


class RealServer:
    """Each query is one `generate` call. Past the `deadline`, on `time.monotonic`, a step raises `TimeoutError`."""

    def __init__(self, model: Any, deadline: float = float("inf"), num_beams: int = 1, **options: Any) -> None:
        hf_paged.enable(model, prefix_cache=False, progress=False, speculate=False, **options)
        self.submitter, self.deadline = Submitter(model, owner=Owner(is_read_ahead=True)), deadline
        prepared = self.submitter.runtime.prepare()
        if isinstance(prepared, Refusal):
            raise hf_paged.UnsupportedError(prepared.reason)
        self.settings = {"do_sample": False, "num_beams": num_beams}
        self.engine, self.scheduler = prepared.engine, prepared.engine.scheduler
        self.handles: list[Handle] = []  # dropping one would abort its request
        self.work: list[Work] = []
        self.step_seconds: list[float] = []
        self.add_seconds: list[float] = []
        commit = self.scheduler.commit

        def record(plan: StepPlan) -> None:
            self.work.append(Work.of(plan.chunks))
            commit(plan)

        self.scheduler.commit = record  # type: ignore[method-assign]

    def add(self, query: Query) -> tuple[Sequence[int], float]:
        began = time.perf_counter()
        call = self.submitter.submit(one_row(query.prompt) | self.settings | {"max_new_tokens": query.output_length})
        if call is None:
            raise hf_paged.UnsupportedError("this model does not take the continuous route")
        self.handles.append(call.handle)
        self.add_seconds.append(time.perf_counter() - began)
        return call.handle.request.decoder.outputs[0], self.add_seconds[-1]

    def step(self) -> float:
        if time.monotonic() > self.deadline:
            raise TimeoutError
        began = time.perf_counter()
        self.engine.advance(lambda: False)
        seconds = time.perf_counter() - began
        if len(self.step_seconds) < len(self.work):  # a step that only preempts has no forward
            self.step_seconds.append(seconds)
        self.handles = unfinished(self.handles)
        return seconds

    def fit_costs(self) -> Costs:
        """Non-negative least squares over the steps since the last fit."""
        terms = np.array([(1, *work) for work in self.work], dtype=float)
        step, row, token, slot = nnls(terms, np.array(self.step_seconds))[0].tolist()
        costs = Costs(step, row, token, slot, float(np.mean(self.add_seconds)))
        self.work, self.step_seconds, self.add_seconds = [], [], []
        return costs
