"""The `instruct` prompts through the pipeline, `datasets.map` and threads, beside direct `generate` and stock."""

import copy
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from datasets import Dataset, disable_progress_bars
from transformers import pipeline

import hf_paged
from benchmarks import report, workloads
from benchmarks.engines import generate

NUM_THREADS = 16


def main() -> None:
    parser = report.parser(__doc__, dtype="float32")
    parser.add_argument("--rounds", type=int, default=3, help="of hf_paged; stock, which is slow, runs once")
    parser.add_argument("--batch-sizes", nargs="+", type=int, default=[16, 32, 64], help="for the stock pipeline")
    parser.add_argument("--no-stock", action="store_true", help="compare only the three ways to batch on hf_paged")
    arguments = parser.parse_args()
    disable_progress_bars()
    stock, tokenizer = report.load(arguments)
    paged = report.enable(copy.deepcopy(stock))
    workload = workloads.build("instruct", tokenizer, arguments.data)
    chats = workloads.as_chats(workloads.instructions(arguments.data))
    settings: dict[str, Any] = {"max_new_tokens": workload.max_new_tokens, "do_sample": False}
    pipes = {model: pipeline("text-generation", model=model, tokenizer=tokenizer) for model in (stock, paged)}
    generator, dataset = hf_paged.TextGenerator(paged, tokenizer, **settings), Dataset.from_dict({"prompt": chats})
    by_length = [
        chat for _, chat in sorted(zip(map(len, workload.prompts), chats, strict=True), key=lambda pair: pair[0])
    ]

    def threads() -> int:
        with ThreadPoolExecutor(NUM_THREADS) as pool:
            return sum(pool.map(lambda prompt: generate(paged, workload, [prompt]), workload.prompts[:NUM_THREADS]))

    def stock_pipeline(inputs: list[Any], batch_size: int) -> int:
        outputs = pipes[stock](inputs, batch_size=batch_size, return_full_text=False, **settings)
        counts = (len(tokenizer(output[0]["generated_text"]).input_ids) for output in outputs)
        return sum(min(count + 1, workload.max_new_tokens) for count in counts)

    ours: dict[str, Callable[[], Any]] = {
        "generate": lambda: generate(paged, workload, workload.prompts),
        "pipeline": lambda: pipes[paged](chats, **settings),
        "datasets.map": lambda: dataset.map(generator, batched=True, load_from_cache_file=False),
        f"{NUM_THREADS} threads": threads,
    }
    # One prompt at a time has the same rate however many there are, so those two cases take the first 16.
    theirs: dict[str, Callable[[], int]] = {
        "stock, taking turns": lambda: sum(generate(stock, workload, [p]) for p in workload.prompts[:NUM_THREADS]),
        "stock pipeline, default": lambda: stock_pipeline(chats[:NUM_THREADS], 1),
    }
    for size in arguments.batch_sizes:
        theirs[f"stock pipeline, sorted batches of {size}"] = lambda size=size: stock_pipeline(by_length, size)  # type: ignore[misc]

    if arguments.no_stock:
        theirs.clear()
        del ours[f"{NUM_THREADS} threads"]

    generate(paged, workloads.Workload("warm-up", [], 3), workload.prompts)
    rates: dict[str, list[float]] = {name: [] for name in ours | theirs}
    for turn in range(arguments.rounds):
        for name, function in (ours | theirs if turn == 0 else ours).items():
            hf_paged.release(paged)
            before, start = hf_paged.stats(paged).generated_tokens, time.perf_counter()
            counted = function()
            seconds = time.perf_counter() - start
            rates[name].append(
                (counted if name in theirs else hf_paged.stats(paged).generated_tokens - before) / seconds
            )
    medians = {name: statistics.median(values) for name, values in rates.items()}
    rows = [[name, f"{rate:.1f}", f"{rate / medians['generate']:.0%}"] for name, rate in medians.items()]
    print(report.table(["", "tokens/s", "of direct generate"], rows))
    report.save(arguments, rates)


if __name__ == "__main__":
    main()
