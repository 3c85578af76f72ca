"""The real engine, with a cost model in the place of the forward."""

import os
import sys
from collections import abc
from dataclasses import dataclass
from typing import NamedTuple, Self, cast

import torch
from torch import Tensor

from benchmarks.paper.policies import PAGED, Baseline
from benchmarks.paper.serving import Run, serve
from benchmarks.paper.workloads import FILLER, MAX_LENGTH, Query
from hf_paged.core.types import Counters, SequenceGroup
from hf_paged.engine.decoding.updates import Append, Decision, Finish, Fork, InParts, Update
from hf_paged.engine.engine import Engine, Handle
from hf_paged.engine.forward_batch import BatchKey, ForwardBatch
from hf_paged.engine.memory.budget import Account
from hf_paged.engine.memory.layer_group import Layer
from hf_paged.engine.model_runner import Chunks, ModelRunner
from hf_paged.engine.ranks import World
from hf_paged.engine.request import Decoder, LogitsSlice, Request
from hf_paged.kernels.interface import LayerSpec
from hf_paged.kernels.reference import ReferenceBackend
from hf_paged.options import Options

UNLIMITED = 2**30


class Work(NamedTuple):
    """What one forward does."""

    rows: int
    tokens: int
    slots: int  # of KV, read by attention

    @classmethod
    def of(cls, chunks: Chunks) -> "Work":
        slots = sum(chunk.end for chunk in chunks)
        return cls(len(chunks), slots - sum(chunk.start for chunk in chunks), slots)


class Costs(NamedTuple):
    """Seconds for each."""

    step: float
    row: float
    token: float
    slot: float
    request: float = 0.0

    def seconds(self, work: Work) -> float:
        return self.step + self.row * work.rows + self.token * work.tokens + self.slot * work.slots


# 13 billion half-precision weights and 800 KiB of KV a token, at an assumed 1,555 GB/s and 312 TFLOP/s.
OPT_13B_ON_A100 = Costs(step=26e9 / 1555e9, row=0.0, token=26e9 / 312e12, slot=800 * 1024 / 1555e9)


@dataclass(frozen=True)
class Setup:
    """The defaults are the paper's scale."""

    costs: Costs = OPT_13B_ON_A100
    slots: int = 15_700
    longest: int = MAX_LENGTH
    block_size: int = 16
    max_batch_tokens: int = 4096
    max_running: int = 256
    prefix_cache: bool = False

    def baseline(self, system: str) -> Baseline | None:
        return None if system == PAGED else Baseline(system, self.slots, self.longest)

    def num_blocks(self, system: str) -> int | None:
        """A baseline is limited by its reservations alone."""
        return self.slots // self.block_size if system == PAGED else None


class SimulatedModel:
    vocab_size, max_positions, has_dropout, num_axes, mixes_adapters = sys.maxsize, None, False, 0, False

    def is_invariant(self, autocast: object) -> bool:
        return False

    def addresses(self) -> int:
        return 0

    def __call__(self, batch: ForwardBatch) -> Tensor:
        raise NotImplementedError("the simulated runner computes nothing")


class SimulatedRunner(ModelRunner):
    """Notes what a forward would do. Its one layer keeps a few bytes for each token."""

    def __init__(self, options: Options) -> None:
        layer = Layer(LayerSpec(1, 1, 1, 1, torch.float32, torch.device("cpu")), ReferenceBackend())
        super().__init__([layer], options, Account(), World())
        self.work = Work(0, 0, 0)

    def run(self, chunks: Chunks, pending: Tensor | None = None) -> Tensor:
        self.work = Work.of(chunks)
        return torch.empty(sum(chunk.num_logits for chunk in chunks), 0)


class FillerDecoder(Decoder):
    """Gives each of `width` samples `length` tokens."""

    def __init__(self, width: int, length: int) -> None:
        super().__init__(width)
        self.repeats, self.length = width, length

    def start(self, request: Request, max_rows: int) -> list[SequenceGroup]:
        return [request.new_group(request.prompts[0], request.salt or os.urandom(32), tuple(range(self.repeats)), ())]

    @classmethod
    def decide(cls, items: list[LogitsSlice], logits: Tensor, in_parts: InParts) -> Decision:
        return Decision([], lambda _: [cast(Self, item.request.decoder).fill(item.chunk.group) for item in items])

    def fill(self, group: SequenceGroup) -> Update:
        for row in group.rows:
            self.outputs[row].append(FILLER)
        if len(self.outputs[group.rows[0]]) == self.length:
            return Finish(group, len(group.rows))
        return Append(group, FILLER) if len(group.rows) == 1 else Fork(group, dict.fromkeys(group.rows, FILLER))


class SimulatedServer:
    """A preempted request is recomputed. With a `width`, each prompt is forked into that many samples."""

    def __init__(self, setup: Setup, system: str = PAGED, width: int = 1) -> None:
        self.costs, self.width = setup.costs, width
        self.salt = b"shared" if setup.prefix_cache and system == PAGED else None
        options = Options(
            block_size=setup.block_size,
            num_blocks=setup.num_blocks(system),
            max_batch_tokens=setup.max_batch_tokens,
            max_running=setup.max_running,
            prefix_cache=self.salt is not None,
            preemption="recompute",
        )
        self.runner, self.batch_key = SimulatedRunner(options), BatchKey(SimulatedModel())
        self.engine = Engine(self.runner, Counters())
        self.scheduler = self.engine.scheduler
        self.handles: list[Handle] = []

    def add(self, query: Query) -> tuple[abc.Sequence[int], float]:
        """All queries have one owner, so they are served first come, first served, as in the paper."""
        decoder = FillerDecoder(self.width, query.output_length)
        self.handles.append(self.engine.submit(Request([query.prompt], decoder, self.batch_key, self.salt, PAGED)))
        return decoder.outputs[0], self.costs.request

    def step(self) -> float:
        self.runner.work = Work(0, 0, 0)
        self.engine.advance(lambda: False)
        self.handles = unfinished(self.handles)
        return self.costs.seconds(self.runner.work)


def unfinished(handles: list[Handle]) -> list[Handle]:
    """Leave out the requests that are done, and raise the error of any that has failed."""
    for handle in handles:
        if handle.request.error is not None:
            raise handle.request.error
    return [handle for handle in handles if not handle.request.is_done]


def simulate(setup: Setup, system: str, queries: list[Query]) -> Run:
    return serve(SimulatedServer(setup, system), queries, setup.baseline(system))
