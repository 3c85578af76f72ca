"""Generated tokens per second, prefill included, against stock `generate`, `generate_batch` and OpenVINO GenAI."""

import copy
import statistics
import sys
from collections.abc import Callable, Mapping
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

import torch

from benchmarks import floor, report, workloads
from benchmarks.engines import OpenVino, Run, generate, run_generate_batch, run_paged, run_stock
from benchmarks.workloads import Workload

PEERS = ("stock", "generate_batch", "openvino")


def compare(
    stock: Any,
    paged: Any,
    workload: Workload,
    batch_sizes: list[int],
    rounds: int,
    seconds: float,
    others: Mapping[str, Callable[[Workload], Run]],
    peers: tuple[str, ...] = PEERS,
) -> dict[str, list[Run]]:
    """Engines take turns. One that has had its `seconds` sits out the later rounds."""
    engines: dict[str, Callable[[], Run]] = {"hf_paged": partial(run_paged, paged, workload)}
    engines |= {name: partial(run, workload) for name, run in others.items()}
    if "stock" in peers:
        samples = workload.settings.get("num_return_sequences", 1) * workload.settings.get("num_beams", 1)
        sizes = sorted({min(max(1, size // samples), len(workload.prompts)) for size in batch_sizes})
        trials = {size: run_stock(stock, workload, size, seconds / 8) for size in sizes} if len(sizes) > 1 else {}
        print(
            workload.name, "stock trials:", {size: round(run.rate, 1) for size, run in trials.items()}, file=sys.stderr
        )
        best = max(sizes, key=lambda size: trials[size].rate if trials else 0)
        engines["stock"] = partial(run_stock, stock, workload, best, seconds)
        if "generate_batch" in peers and "num_beams" not in workload.settings:
            share = min(1.0, seconds / 4 * trials[best].share / trials[best].seconds) if trials else 1.0
            engines["generate_batch"] = partial(
                run_generate_batch, stock, workload, share, 512 if stock.device.type == "cpu" else 4096
            )
    runs: dict[str, list[Run]] = {name: [] for name in engines}
    for _ in range(rounds):
        for name, engine in engines.items():
            if name == "hf_paged" or sum(run.seconds for run in runs[name]) < seconds / 4:
                torch.manual_seed(0)
                runs[name].append(engine())
                print(workload.name, name, runs[name][-1], file=sys.stderr)
    return runs


def floor_seconds(model: Any, workload: Workload, tokens: int, bandwidth: float, flops: float) -> float:
    """What the linear layers alone must take: each step reads the weights, and each distinct token is multiplied."""
    head = model.get_output_embeddings().weight.numel()
    body = model.num_parameters(exclude_embeddings=True) - (0 if model.config.tie_word_embeddings else head)
    ordered = sorted(workload.prompts)
    distinct = sum(len(b) - _common(a, b) for a, b in zip([[], *ordered], ordered, strict=False))
    decoded = tokens * workload.settings.get("num_beams", 1)
    steps = workload.max_new_tokens if len(ordered) > 1 else tokens
    reading = steps * (body + head) * model.dtype.itemsize / bandwidth
    return max(2 * (body * distinct + (body + head) * decoded) / flops, reading)


def _common(first: list[int], second: list[int]) -> int:
    return next(
        (i for i, (a, b) in enumerate(zip(first, second, strict=False)) if a != b), min(len(first), len(second))
    )


def main() -> None:
    parser = report.parser(__doc__)
    parser.add_argument(
        "--workloads", nargs="+", choices=workloads.STANDARD + workloads.EXTRA, default=workloads.STANDARD
    )
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=PEERS)
    parser.add_argument("--batch-sizes", nargs="+", type=int, default=[1, 4, 16, 32, 64], help="rows, tried for stock")
    parser.add_argument("--backend", default="auto")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=400, help="after which a run of stock stops at a batch's end")
    parser.add_argument("--openvino", nargs=2, type=Path, metavar=("PYTHON", "EXPORTED_MODEL"))
    arguments = parser.parse_args()

    stock, tokenizer = report.load(arguments)
    paged = report.enable(copy.deepcopy(stock), backend=arguments.backend)
    others = (
        {"openvino": OpenVino(*arguments.openvino).run} if arguments.openvino and "openvino" in arguments.peers else {}
    )
    print(report.machine())
    results, rows = {}, []
    for name in arguments.workloads:
        workload = workloads.build(name, tokenizer, arguments.data)
        generate(stock, Workload("warm-up", [], 2), [[5, 6]])
        generate(paged, Workload("warm-up", [], 3), [prompt[:64] for prompt in workload.prompts])
        settings = arguments.batch_sizes, arguments.rounds, arguments.seconds
        before = floor.measure()  # and after: on a shared machine the limits drift too
        runs = compare(stock, paged, workload, *settings, others, tuple(arguments.peers))
        bandwidth, flops = map(statistics.mean, zip(before, floor.measure(), strict=True))
        rates = {engine: statistics.median(run.rate for run in own) for engine, own in runs.items()}
        tokens = runs["hf_paged"][0].tokens
        ceiling = (
            tokens / floor_seconds(stock, workload, tokens, bandwidth, flops) if stock.device.type == "cpu" else None
        )
        results[name] = {"rates": rates, "ceiling": ceiling, "runs": {e: list(map(asdict, r)) for e, r in runs.items()}}
        results[name] |= {"bytes_per_second": bandwidth, "flops_per_second": flops}
        ours = rates["hf_paged"]
        cells = [f"{rates[peer]:.4g} ({ours / rates[peer]:.2f}x)" if peer in rates else "" for peer in PEERS]
        rows.append([name, f"{ours:.4g}", *cells, f"{ceiling:.4g}" if ceiling else ""])
        report.save(arguments, results)
    print(report.table(["tokens/s", "hf_paged", *PEERS, "at the floor"], rows))


if __name__ == "__main__":
    main()
