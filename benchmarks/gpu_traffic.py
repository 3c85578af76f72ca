"""The workloads of `benchmarks.gpu`, as lengths for which each round draws new tokens."""

import math
import random
import statistics
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from benchmarks.workloads import Workload

MAX_LENGTH = 1024  # of a prompt, and of an output


@dataclass(frozen=True)
class Traffic:
    """The lengths of a workload. Each round draws new tokens for them, so that every prefix cache is cold."""

    name: str
    prompt_lengths: list[int]  # in rising order
    output_lengths: list[int]
    shared: int = 0  # more tokens, which lead every prompt
    settings: dict[str, Any] = field(default_factory=lambda: {"do_sample": False})

    @property
    def rows_per_prompt(self) -> int:
        return int(self.settings.get("num_return_sequences", 1) * self.settings.get("num_beams", 1))

    @property
    def tokens(self) -> int:
        """Those that count: of beams, only the returned sequence."""
        return int(sum(self.output_lengths) * self.settings.get("num_return_sequences", 1))

    def draw(self, model: Any, seed: str) -> Workload:
        tokens = partial(random.Random(f"{self.name} {seed}").choices, range(1, model.config.vocab_size))
        stem = tokens(k=self.shared)
        prompts = [stem + tokens(k=length) for length in self.prompt_lengths]
        return Workload(self.name, prompts, max(self.output_lengths), self.settings)

    def batches(self, size: int) -> list["Traffic"]:
        """Stock's batches, from the middle length outwards.

        It may have time for only the first. That favours it, as the few longest prompts cost the most in padding.
        """
        starts = range(0, len(self.prompt_lengths), size)
        spans = [slice(start, start + size) for start in sorted(starts, key=lambda s: abs(s - starts[-1] / 2))]
        return [
            replace(self, prompt_lengths=self.prompt_lengths[s], output_lengths=self.output_lengths[s]) for s in spans
        ]


def spread(count: int, mean: int) -> list[int]:
    """Evenly spaced quantiles of an exponential distribution, capped and then stretched to this mean."""
    quantiles = [-math.log(1 - (index + 0.5) / count) for index in range(count)]
    stretch = float(mean)
    for _ in range(20):
        stretch *= mean / statistics.mean(min(MAX_LENGTH, stretch * quantile) for quantile in quantiles)
    return [max(1, min(MAX_LENGTH, round(stretch * quantile))) for quantile in quantiles]


def all_traffic(scale: int) -> dict[str, Traffic]:
    """ShareGPT's mean lengths, and those of the standard workloads."""

    def prompts(count: int, mean: int) -> list[int]:
        return spread(max(min(count, 2), count // scale), max(2, mean // scale))

    def uniform(name: str, count: int, mean: int, output: int, **more: Any) -> Traffic:
        lengths = prompts(count, mean)
        return Traffic(name, lengths, [max(2, output // scale)] * len(lengths), **more)

    # Ordering by multiples of the golden ratio gives any run of neighbouring prompts a typical mix of outputs.
    outputs = prompts(256, 338)
    order = sorted(range(len(outputs)), key=lambda index: index * (1 + math.sqrt(5)) / 2 % 1)
    traffic = [
        Traffic("sharegpt", prompts(256, 161), [outputs[index] for index in order]),
        uniform("single", 1, 84, 128),
        uniform("instruct", 64, 84, 128),
        uniform("fewshot", 32, 64, 32, shared=805 // scale),
        uniform("sample", 8, 84, 64, settings={"do_sample": True, "top_k": 0, "num_return_sequences": 8}),
        uniform("beam", 8, 84, 48, settings={"do_sample": False, "num_beams": 4}),
    ]
    return {each.name: each for each in traffic}
