"""Requests and when they arrive. Token ids are random: only lengths and shared prefixes matter to a scheduler."""

import csv
import json
import random
from dataclasses import dataclass, replace
from datetime import datetime
from pathlib import Path
from statistics import NormalDist

import numpy as np

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
MAX_LENGTH = 2048  # of a prompt and its output together
MEANS = {"sharegpt": (161, 338), "alpaca": (19, 58), "azure": (750, 240)}  # of prompts and outputs
FILLER = 0  # every token that the simulator generates
THINKING_SECONDS = 5.0


@dataclass(frozen=True)
class Query:
    prompt: list[int]
    output_length: int
    time: float = 0.0  # of its arrival; for a follow-up, counted from the end of the query before it
    follow_up: "Query | None" = None


def lengths(mean: float, longest: int, count: int, rng: random.Random) -> list[int]:
    """Evenly spaced quantiles of a log-normal with sigma 1, cut off at `longest`, scaled to `mean`, and shuffled."""
    values = np.exp([NormalDist().inv_cdf((index + 0.5) / count) for index in range(count)])
    for _ in range(50):
        values = np.minimum(values * mean / values.mean(), longest)
    return rng.sample([max(1, round(value)) for value in values], count)


def tokens(count: int, rng: random.Random) -> list[int]:
    return rng.choices(range(100, 30_000), k=count)


def synthetic(name: str, count: int, shrink: int = 1, prefix_length: int = 0) -> list[Query]:
    """Queries with a data set's mean lengths, divided by `shrink`."""
    rng = random.Random(0)
    prompts, outputs = (lengths(mean / shrink, MAX_LENGTH // 2 // shrink, count, rng) for mean in MEANS[name])
    prefix = tokens(prefix_length, rng)
    return [Query(prefix + tokens(prompt, rng), output) for prompt, output in zip(prompts, outputs, strict=True)]


def poisson(queries: list[Query]) -> list[Query]:
    rng = random.Random(1)
    times = np.cumsum([rng.expovariate(1) for _ in queries]).tolist()
    return [replace(query, time=time) for query, time in zip(queries, times, strict=True)]


def at_rate(queries: list[Query], rate: float) -> list[Query]:
    """FusedSegment the arrival times to a mean of `rate` queries a second."""
    segment = len(queries) / rate / queries[-1].time
    return [replace(query, time=query.time * segment) for query in queries]


def closed_loop(queries: list[Query], users: int) -> list[Query]:
    """Each user sends a query as soon as the last is answered."""
    heads: list[Query | None] = [None] * users
    for index, query in enumerate(queries):
        heads[index % users] = replace(query, time=0.0, follow_up=heads[index % users])
    return [head for head in heads if head is not None]


def azure(data: Path | None, count: int) -> list[Query]:
    """The trace's first requests that fit the baselines' longest reservation, with their own arrival times."""
    if data is None:
        return poisson(synthetic("azure", count))
    with (data / "AzureLLMInferenceTrace_conv.csv").open() as file:
        rows = [(datetime.fromisoformat(t), int(p), int(o)) for t, p, o in list(csv.reader(file))[1:]]
    rows, rng = [row for row in rows if row[1] + row[2] <= MAX_LENGTH][:count], random.Random(0)
    return [Query(tokens(prompt, rng), output, (time - rows[0][0]).total_seconds()) for time, prompt, output in rows]


def conversations(data: Path | None, count: int) -> list[Query]:
    """Two turns as long as MT-Bench's, with ShareGPT-like answers. The second prompt holds the whole first turn."""
    rng = random.Random(0)
    if data is None:
        turns = list(zip(lengths(70, 400, count, rng), lengths(25, 100, count, rng), strict=True))
    else:
        from transformers import AutoTokenizer

        encode = AutoTokenizer.from_pretrained(MODEL).encode
        questions = [row["turns"] for row in read_lines(data / "mt_bench_question.jsonl")]
        turns = [(len(encode(first)), len(encode(second))) for first, second in questions]
    answers, queries = lengths(MEANS["sharegpt"][1], 700, 2 * count, rng), []
    for index in range(count):
        first, second = (tokens(length, rng) for length in turns[index % len(turns)])
        answer = [FILLER] * answers.pop()
        queries.append(Query(first, len(answer), 0.0, Query(first + answer + second, answers.pop(), THINKING_SECONDS)))
    return poisson(queries)


def read_lines(path: Path) -> list[dict]:
    return [json.loads(line) for line in path.read_text().splitlines()]
