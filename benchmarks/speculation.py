"""The default, which drafts where that pays, against `speculate=False`."""

import copy
import statistics
from dataclasses import replace
from typing import Any

import torch

import hf_paged
from benchmarks import report, workloads
from benchmarks.engines import Run, run_paged
from benchmarks.workloads import COPYING, STANDARD, Workload


def run(model: Any, workload: Workload) -> Run:
    """The prompts of a copying workload are sent one at a time."""
    torch.manual_seed(0)
    batches = [[prompt] for prompt in workload.prompts] if workload.name in COPYING else [workload.prompts]
    runs = [run_paged(model, replace(workload, prompts=prompts)) for prompts in batches]
    return Run(sum(each.tokens for each in runs), sum(each.seconds for each in runs))


def main() -> None:
    parser = report.parser(__doc__)
    parser.add_argument("--workloads", nargs="+", choices=COPYING + STANDARD, default=COPYING + STANDARD)
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()

    model, tokenizer = report.load(arguments)
    # Both are copies, as weights that are mapped from their file are not aligned, and so a little slower.
    plain, drafting = report.enable(copy.deepcopy(model)), hf_paged.enable(copy.deepcopy(model), progress=False)
    results, rows = {}, []
    for name in arguments.workloads:
        workload = workloads.build(name, tokenizer, arguments.data)
        for each in (plain, drafting):
            run_paged(each, replace(workload, max_new_tokens=2))
        before = hf_paged.stats(drafting)
        rates = [(run(plain, workload).rate, run(drafting, workload).rate) for _ in range(arguments.rounds)]
        after = hf_paged.stats(drafting)
        drafted, accepted = after.drafted_tokens - before.drafted_tokens, after.accepted_tokens - before.accepted_tokens
        results[name] = {"rates without and with": rates, "drafted": drafted, "accepted": accepted}
        ratio = statistics.median(with_drafts / without for without, with_drafts in rates)
        share = accepted / (after.generated_tokens - before.generated_tokens)
        rows.append([name, f"{ratio:.2f}", f"{share:.0%}", f"{accepted / drafted:.0%}" if drafted else ""])
        report.save(arguments, results)
    print(report.table(["", "Times the rate without", "Tokens that were drafts", "Drafts accepted"], rows))


if __name__ == "__main__":
    main()
