"""The GPU tests and benchmarks in one command, on random weights, with no network and no install.

Each part has a process and a time limit of its own, and leaves the time that it does not use to the later ones. Results
go into the JSON file as they come, beside those of the parts that earlier commands ran on the same kind of machine.

In the ShareGPT-like workload, both prompts (mean 161) and outputs (mean 338) vary in length. An output's length stands
for an EOS, so no engine may sort by it. hf_paged and `generate_batch` end each request at its length. Stock gets
batches sorted by prompt length and runs each until its longest output ends; the tokens after a row's end do not count.

Stock's batch size, and whether it uses cuDNN's attention, are chosen by short trials on shapes that it has not seen.
A rate is the median of up to three rounds, as many as fit. A round of stock may cover only its typical batches, and one
of `generate_batch` that is cut off gives a bound on its rate. The tables say where this happened.
"""

import argparse
import contextlib
import json
import multiprocessing
import os
import sys
import time
import traceback
from collections.abc import Iterator
from datetime import UTC, datetime
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import psutil
import torch

from benchmarks import report
from benchmarks.gpu_measuring import Task
from benchmarks.gpu_parts import PARTS, CannotRehearse

KERNEL_TARGET = 0.8  # of copy bandwidth
RATIO_TARGETS = (("sharegpt", "stock", 5.0), ("sharegpt", "generate_batch", 1.5), ("single", "compile", 1.0))
PEERS = ("stock", "generate_batch", "compile")
REHEARSAL = "A rehearsal on a pretend device, at tiny sizes. These numbers measure nothing."


def work(name: str, deadline: float, rehearsal: bool, pipe: Connection) -> None:
    """Run a part in its own process. Each message updates the part's record."""
    results: dict[str, Any] = {}

    def save(key: str, value: Any) -> None:
        results[key] = value
        pipe.send({"results": results})

    try:
        PARTS[name].run(Task(deadline, rehearsal, save))
    except CannotRehearse as reason:
        pipe.send({"status": "not rehearsed", "reason": str(reason)})
    except Exception as error:
        traceback.print_exc()
        pipe.send({"status": "failed", "reason": f"{type(error).__name__}: {error}"[:1000]})
    else:
        pipe.send({"status": "done"})


def supervise(name: str, seconds: float, rehearsal: bool) -> Iterator[dict[str, Any]]:
    """Start a part and yield the updates to its record. The last one holds its status."""
    # CUDA does not survive a fork. The pretend device does, which saves setting it up for each part.
    context = multiprocessing.get_context("fork") if rehearsal else multiprocessing.get_context("spawn")
    receiver, sender = context.Pipe(duplex=False)
    deadline = time.monotonic() + seconds
    process = context.Process(target=work, args=(name, deadline, rehearsal, sender))
    process.start()
    sender.close()
    try:
        while receiver.poll(max(0, deadline - time.monotonic())):
            update = receiver.recv()
            yield update
            if "status" in update:
                return
        yield {"status": "out of time"}
    except (EOFError, OSError):
        process.join(1)
        yield {"status": "failed", "reason": f"its process ended with code {process.exitcode}"}
    finally:
        if process.is_alive():
            for worker in psutil.Process(process.pid).children(recursive=True):  # pytest's, or the compiler's
                with contextlib.suppress(psutil.NoSuchProcess):
                    worker.kill()
            process.kill()
        process.join()


def results_of(parts: dict[str, Any], name: str) -> dict[str, Any]:
    return dict(parts.get(name, {}).get("results", {}))


def judge(parts: dict[str, Any]) -> list[dict[str, Any]]:
    """Each target with what was measured, or with None where a part is missing."""
    share = results_of(parts, "kernel").get("decode", {}).get("share_of_copy")
    rows = [("decode attention / copy bandwidth", share, KERNEL_TARGET, False)]
    for workload, peer, target in RATIO_TARGETS:
        ours, theirs = (results_of(parts, name).get(workload, {}) for name in ("ours", peer))
        ratio = ours["rate"] / theirs["rate"] if "rate" in ours and "rate" in theirs else None
        rows.append((f"{workload}: hf_paged / {peer}", ratio, target, theirs.get("unfinished", False)))

    def verdict(measured: float | None, target: float, at_least: bool) -> str:
        if measured is None:
            return "not measured"
        if measured >= target:
            return "met"
        return "undecided" if at_least else "missed"

    return [
        {"name": name, "measured": value, "at_least": bound, "target": target, "verdict": verdict(value, target, bound)}
        for name, value, target, bound in rows
    ]


def rate_cell(result: dict[str, Any], ours: dict[str, Any] | None = None) -> str:
    if "rate" not in result:
        return str(result.get("status", ""))
    ratio = f" ({ours['rate'] / result['rate']:.2f}x)" if ours and "rate" in ours else ""
    share = result["runs"][0]["share"]
    notes = [result.get("setting"), f"{share:.0%} of the prompts" if share < 1 else "", f"n={len(result['runs'])}"]
    return f"{'under ' if result['unfinished'] else ''}{result['rate']:.0f}{ratio}; {', '.join(filter(None, notes))}"


def summary(saved: dict[str, Any]) -> str:
    parts = saved["parts"]
    statuses = [
        [name, part["status"], f"{part['seconds']} of {part['limit']}", part.get("reason", "").split("\n")[0][:150]]
        for name, part in parts.items()
    ]
    kernels = [
        [name, f"{case['paged_ms']:.3f}", f"{case['speedup']:.2f}x", f"{case['share_of_copy']:.0%}"]
        for name, case in results_of(parts, "kernel").items()
    ]
    rates = []
    for workload in dict.fromkeys(key for name in ("ours", *PEERS) for key in results_of(parts, name)):
        ours, *peers = (results_of(parts, name).get(workload, {}) for name in ("ours", *PEERS))
        rates.append([workload, rate_cell(ours), *(rate_cell(peer, ours) for peer in peers)])

    def pairs(part: str, peer: str) -> list[list[str]]:
        results = results_of(parts, part).items()
        return [[name, rate_cell(both["ours"]), rate_cell(both.get(peer, {}), both["ours"])] for name, both in results]

    targets = []
    for row in saved["targets"]:
        measured = "" if row["measured"] is None else f"{'over ' if row['at_least'] else ''}{row['measured']:.2f}"
        targets.append([row["name"], measured, row["target"], row["verdict"]])
    tables = [
        (["part", "status", "seconds", "reason"], statuses),
        (["tests", "count"], [list(item) for item in results_of(parts, "tests").get("counts", {}).items()]),
        (["attention", "ms", "against SDPA", "of copy bandwidth"], kernels),
        (["Llama-8B, tokens/s", "hf_paged", *PEERS], rates),
        (["SmolLM2-135M, tokens/s", "hf_paged", "stock"], pairs("small", "stock")),
        (["Qwen-1.5B, tokens/s", "hf_paged", "stock, or eager mixed steps"], pairs("setups", "peer")),
        (["Other families, tokens/s", "hf_paged", "stock"], pairs("families", "peer")),
        (["ratio", "measured", "target", "verdict"], targets),
    ]
    ending = saved["rehearsal"] or str(saved["machine"])
    return "\n\n".join([*(report.table(header, rows) for header, rows in tables if rows), ending])


def write(path: Path, saved: dict[str, Any]) -> None:
    """Replace the file in one move, since the command may be killed at any time."""
    saved["targets"] = judge(saved["parts"])
    if saved["rehearsal"]:
        saved["targets"] = [row | {"verdict": "rehearsal"} for row in saved["targets"]]
    draft = path.with_name(path.name + ".tmp")
    draft.write_text(json.dumps(saved, indent=1) + "\n")
    draft.replace(path)


def run_parts(names: list[str], seconds: float, path: Path, saved: dict[str, Any]) -> None:
    end = time.monotonic() + seconds
    for index, name in enumerate(names):
        start = time.monotonic()
        limit = max(0, end - start) * PARTS[name].seconds / sum(PARTS[later].seconds for later in names[index:])
        started = datetime.now(UTC).isoformat(timespec="seconds")
        record = saved["parts"][name] = {"status": "interrupted", "started": started, "limit": round(limit)}
        for update in supervise(name, limit, bool(saved["rehearsal"])):
            record.update(update, seconds=round(time.monotonic() - start))
            write(path, saved)
        print(f"{name}: {record['status']} after {record['seconds']} s", flush=True)


def main() -> int:
    limits = ", ".join(f"{name} {part.seconds}" for name, part in PARTS.items())
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS), help="always run in this order")
    parser.add_argument("--seconds", type=float, help=f"for all chosen parts; by default the sum of theirs: {limits}")
    parser.add_argument("--json", type=Path, metavar="FILE", help="by default gpu-results.json, or gpu-rehearsal.json")
    parser.add_argument("--rehearse", action="store_true", help="try this script on a pretend device, at tiny sizes")
    arguments = parser.parse_args()
    if arguments.rehearse and "tests.pretend.cuda" not in sys.modules:
        os.execv(sys.executable, [sys.executable, "-m", "tests.pretend", "benchmarks.gpu", *sys.argv[1:]])
    if not torch.cuda.is_available():
        parser.error("there is no CUDA device. To try the script itself, pass --rehearse")

    path = arguments.json or Path("gpu-rehearsal.json" if arguments.rehearse else "gpu-results.json")
    about = {"rehearsal": arguments.rehearse and REHEARSAL, "machine": report.machine()}
    saved: dict[str, Any] = json.loads(path.read_text()) if path.exists() else about | {"parts": {}}
    if any(saved.get(key) != value for key, value in about.items()):
        parser.error(f"{path} is from another kind of machine, so its rates do not compare: name a new file in --json")
    write(path, saved)

    names = [name for name in PARTS if name in arguments.parts]
    run_parts(names, arguments.seconds or sum(PARTS[name].seconds for name in names), path, saved)
    print("\n" + summary(saved))
    tests_failed = "tests" in names and "failures" in results_of(saved["parts"], "tests")  # even if it ran out of time
    return int(tests_failed or any(saved["parts"][name]["status"] == "failed" for name in names))


if __name__ == "__main__":
    sys.exit(main())
