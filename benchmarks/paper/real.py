"""The real engine on a real model, one step at a time."""

import time
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from scipy.optimize import nnls
from transformers import AutoModelForCausalLM

import hf_paged
from benchmarks.paper.simulator import Costs, Work
from benchmarks.paper.workloads import Query
from hf_paged.core.types import StepPlan
from hf_paged.patches.batching import start
from hf_paged.patches.continuous import Submission
from hf_paged.patches.interception import Intercept
from hf_paged.patches.lookup import require_runtime


def load(name: str) -> Any:
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16).eval()
    model.generation_config.eos_token_id = None  # every output has the length that its query asks for
    return model


class RealServer:
    """Each query is one `generate` call. Past the `deadline`, on `time.monotonic`, a step raises `TimeoutError`."""

    def __init__(self, model: Any, deadline: float = float("inf"), num_beams: int = 1, **options: Any) -> None:
        hf_paged.enable(model, prefix_cache=False, progress=False, **options)
        snapshot = require_runtime(model).snapshot()
        if isinstance(snapshot, str):
            raise hf_paged.UnsupportedError(snapshot)
        self.generate = partial(model.generate, do_sample=False, num_beams=num_beams)
        self.engine, self.scheduler, self.deadline = snapshot.engine, snapshot.engine.scheduler, deadline
        self.submissions: list[Submission] = []  # dropping one would abort it
        self.work: list[Work] = []
        self.step_seconds: list[float] = []
        self.add_seconds: list[float] = []
        commit = self.scheduler.commit

        def record(plan: StepPlan) -> None:
            self.work.append(Work.of(plan))
            commit(plan)

        self.scheduler.commit = record  # type: ignore[method-assign]

    def add(self, query: Query) -> tuple[Sequence[int], float]:
        began, ids = time.perf_counter(), torch.tensor([query.prompt])
        call = partial(self.generate, ids, attention_mask=torch.ones_like(ids), max_new_tokens=query.output_length)
        submission = start(call, Intercept(batched_only=True)).submission
        if submission is None:
            raise hf_paged.UnsupportedError("this model does not take the continuous route")
        self.submissions.append(submission)
        self.add_seconds.append(time.perf_counter() - began)
        return submission.outputs[0], self.add_seconds[-1]

    def step(self) -> float:
        if time.monotonic() > self.deadline:
            raise TimeoutError
        began = time.perf_counter()
        self.engine.advance(lambda: False)
        seconds = time.perf_counter() - began
        if len(self.step_seconds) < len(self.work):  # a step that only preempts has no forward
            self.step_seconds.append(seconds)
        for submission in self.submissions:
            if submission.call.error is not None:
                raise submission.call.error
        self.submissions = [submission for submission in self.submissions if not submission.done]
        return seconds

    def fit_costs(self) -> Costs:
        """Non-negative least squares over the steps since the last fit."""
        terms = np.array([(1, *work) for work in self.work], dtype=float)
        step, row, token, slot = nnls(terms, np.array(self.step_seconds))[0].tolist()
        costs = Costs(step, row, token, slot, float(np.mean(self.add_seconds)))
        self.work, self.step_seconds, self.add_seconds = [], [], []
        return costs
