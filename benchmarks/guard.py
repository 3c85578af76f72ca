"""What the checks for a changed model cost: in one call, and under threads that make short calls."""

import random
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any
from unittest import mock

import torch

import hf_paged
from benchmarks import report, workloads
from hf_paged.patches.runtime import require_runtime

THREADS, CALLS, ROUNDS_OF_ONE = 16, 96, 21


def seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def generate(model: Any, prompt: list[int], count: int) -> None:
    ids = torch.tensor([prompt], device=model.device)
    model.generate(ids, attention_mask=torch.ones_like(ids), min_new_tokens=count, max_new_tokens=count)


def one_call(model: Any) -> dict[str, float]:
    """In milliseconds. Each part runs after a call, which leaves the CPU's caches as a real check finds them."""
    runtime = require_runtime(model)
    parts: dict[str, Callable[[], object]] = {
        "Checks of each call": runtime.prepare,
        "A pass over the weights": runtime.guard.read_values,
        "A call of one token": lambda: generate(model, [5], 1),
        "A call of 11": lambda: generate(model, [5], 11),
    }
    times: dict[str, list[float]] = {name: [] for name in parts}
    for _ in range(ROUNDS_OF_ONE):
        for name, work in parts.items():
            generate(model, [5], 1)
            times[name].append(1e3 * seconds(work))
    medians = {name: statistics.median(own) for name, own in times.items()}
    medians["A decode step"] = (medians.pop("A call of 11") - medians["A call of one token"]) / 10
    return medians


def under_threads(model: Any, prompts: list[list[int]], rounds: int) -> list[float]:
    """The rate of each round, as a share of that with no checks at all. Each call makes 4 to 16 tokens."""
    runtime, counts = require_runtime(model), random.Random(0).choices(range(4, 17), k=len(prompts))

    def run() -> float:
        with ThreadPoolExecutor(THREADS) as threads:
            return seconds(lambda: list(threads.map(generate, [model] * len(prompts), prompts, counts)))

    shares = []
    for _ in range(rounds):
        hf_paged.release(model)
        checked = run()
        hf_paged.release(model)
        prepared = runtime.prepare()
        with (
            mock.patch.multiple(
                runtime, check_generate=lambda: None, prepare_after_check=mock.Mock(return_value=prepared)
            ),
            mock.patch.object(runtime.guard, "is_private", True),
        ):
            shares.append(run() / checked)
    return shares


def main() -> None:
    parser = report.parser(__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    model, tokenizer = report.load(arguments)
    results: dict[str, Any] = one_call(report.enable(model))
    print(report.table(["", "ms"], [[name, f"{value:.1f}"] for name, value in results.items()]))
    texts = [" ".join(text.split()[:12]) for text in workloads.instructions(arguments.data, CALLS)]
    chats = tokenizer.apply_chat_template(workloads.as_chats(texts), add_generation_prompt=True, return_dict=True)
    for name, prompts in {
        "chats": chats["input_ids"],
        "plain": tokenizer([f"{t} {t}" for t in texts]).input_ids,
    }.items():
        shares = results[f"{THREADS} threads, {name}"] = under_threads(model, prompts, arguments.rounds)
        print(f"{THREADS} threads, {name}: {statistics.median(shares):.0%} of the rate with no checks", shares)
    report.save(arguments, results)


if __name__ == "__main__":
    main()
