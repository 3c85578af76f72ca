"""The routes on which Transformers' own loop runs, against stock on the very same batch."""

import copy
import statistics
from functools import partial
from typing import Any

import hf_paged
from benchmarks import report, workloads
from benchmarks.engines import generate, timed

# For each batch: its rows, their new tokens, and further arguments.
BATCHES: dict[str, tuple[int, int, dict[str, Any]]] = {
    "1 row": (1, 48, {}),
    "16 rows": (16, 32, {}),
    "4 rows, 4 beams": (4, 24, {"num_beams": 4}),
}
CASES = {"route='lockstep'": "lockstep", "route='cache'": "cache"}


def main() -> None:
    parser = report.parser(__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    stock, tokenizer = report.load(arguments)
    models = {"stock": stock}
    models |= {case: report.enable(copy.deepcopy(stock), route=route) for case, route in CASES.items()}
    prompts, results = workloads.build("instruct", tokenizer, arguments.data).prompts, {}
    for name, (rows, new_tokens, settings) in BATCHES.items():
        workload = workloads.Workload(name, prompts[:rows], new_tokens, {"min_new_tokens": new_tokens} | settings)
        rates: dict[str, list[float]] = {case: [] for case in models}
        for _ in range(1 + arguments.rounds):  # the first warms up
            for case, model in models.items():
                hf_paged.release(model)
                rates[case].append(timed(partial(generate, model, workload, workload.prompts)).rate)
        results[name] = {case: statistics.median(own[1:]) for case, own in rates.items()}
    routes = {case: hf_paged.stats(models[case]).route for case in CASES}
    lines = [[case, routes[case], *(f"{r[case] / r['stock']:.2f}" for r in results.values())] for case in CASES]
    print(report.table(["Times stock", "Route", *BATCHES], lines))
    report.save(arguments, {"routes": routes, "tokens_per_second": results})


if __name__ == "__main__":
    main()
