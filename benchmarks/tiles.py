"""Time other tile sizes, warps and stages for each form of the Triton attention kernel, on Llama-8B's heads.

python -m benchmarks.tiles [--seconds SECONDS] [--json FILE]
TRITON_INTERPRET=1 python -m benchmarks.tiles --device cpu --small
"""

import argparse
import json
import time
from collections.abc import Iterator
from itertools import product
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from triton.errors import TritonError
from triton.runtime.errors import OutOfResources

from benchmarks import kernel
from benchmarks.kernel import BLOCK_SIZE, LLAMA_8B_HEADS, Case
from hf_paged.kernels.conformance import TOLERANCE, make_problem, with_addresses
from hf_paged.kernels.interface import Batch, LayerKV, LayerSpec, Scoring
from hf_paged.kernels.reference import dense_attention
from hf_paged.kernels.triton.backend import TritonBackend
from hf_paged.kernels.triton.passes import Form, Plan
from hf_paged.kernels.triton.tiling import Tile, Tiles

CASES = (
    Case("decode", 64, 1, 2048),
    Case("ragged", 4, 2048, 2048),
    Case("prefix", 64, 1, 2064, shared=2048),
)
SMALL_CASES = (Case("decode", 2, 1, 40), Case("ragged", 1, 9, 30), Case("prefix", 2, 1, 260, shared=256))
SMALL_HEADS = (4, 1, 16)


def attend_in_tiles(tiles: Tiles, query: Tensor, kv: LayerKV, batch: Batch, scoring: Scoring) -> Tensor:
    form = Form.of(query, kv, scoring)
    plan = Plan(form, batch, len(query), tiles, TritonBackend().gpu(form.spec))
    return plan.attend(query, kv, batch, scoring.sinks)


def candidates(form: str, default: Tile) -> list[Tile]:
    """The default, and then the others, those that differ least from it first: a sweep may run out of time."""
    rows = (default.rows,) if form == "decode" else (32, 64, 128)
    sizes = product(rows, (16, 32, 64, 128), (2, 4, 8) if form == "decode" else (4, 8), (2, 3, 5, 7))
    tiles = {default, *(Tile(*size, default.resident) for size in sizes)}

    def distance(tile: Tile) -> tuple[int, float, Tile]:
        ratios = [max(new, old) / min(new, old) for new, old in zip(tile, default, strict=True)]
        return sum(ratio > 1 for ratio in ratios), sum(ratios), tile

    return sorted(tiles, key=distance)


def _trials(spec: LayerSpec, case: Case, small: bool) -> Iterator[dict[str, Any]]:
    """Check and time one candidate after another. The time is that of a whole call, with its merge."""
    backend, scoring = TritonBackend(), Scoring(spec.key_dim**-0.5)
    problem = make_problem(backend, spec, BLOCK_SIZE, [(case.new, case.context)] * case.sequences, shared=case.shared)
    backend.write(problem.kv, problem.key, problem.value, problem.batch)
    queries = problem.query.split(case.new)
    expected = torch.cat(
        [dense_attention(q, k, v, scoring) for q, (k, v) in zip(queries, problem.contexts, strict=True)]
    )
    read = sum(pool.nbytes for pool in problem.kv) * (1 - case.shared / case.context * (1 - 1 / case.sequences))
    copies = 1 if small else 2 if case.new > 1 else min(8, 1 + int(kernel.COLD_BYTES / read))
    pools = [with_addresses(*(pool.clone() for pool in problem.kv)) for _ in range(copies)]

    def attend(tiles: Tiles) -> list[Tensor]:
        return [attend_in_tiles(tiles, problem.query, kv, problem.batch, scoring) for kv in pools]

    def trial(tiles: Tiles) -> dict[str, Any]:
        try:
            actual = attend(tiles)[0]
        except OutOfResources:
            return {"status": "does not fit"}
        except (TritonError, RuntimeError) as error:  # an unusual tile can crash a pass of the compiler
            return {"status": "failed", "error": str(error)[-300:]}
        if not torch.allclose(actual, expected, atol=TOLERANCE[spec.dtype], rtol=TOLERANCE[spec.dtype]):
            return {"status": "wrong"}
        seconds = kernel.medians({"paged": lambda: attend(tiles)}, spec.device, rounds=1 if small else 9)["paged"]
        return {"status": "timed", "ms": seconds / copies * 1e3}

    default, decoding = backend.tiles(spec), case.name == "decode"
    for tile in candidates(case.name, default.small if decoding else default.large)[: 3 if small else None]:
        tiles = default._replace(small=tile) if decoding else default._replace(large=tile)
        yield {"tile": tile._asdict(), **trial(tiles)}


@torch.inference_mode()
def run(device: str, seconds: float, small: bool = False) -> dict[str, Any]:
    """The forms take turns, and after their defaults no trial starts once `seconds` have passed.

    `small` is a rehearsal for Triton's interpreter, whose times mean nothing. The result can be written as JSON.
    """
    deadline = time.monotonic() + seconds
    heads, kv_heads, dim = SMALL_HEADS if small else LLAMA_8B_HEADS
    spec = LayerSpec(heads, kv_heads, dim, dim, torch.bfloat16, torch.device(device))
    cases = SMALL_CASES if small else CASES
    sweeps = {case.name: _trials(spec, case, small) for case in cases}
    trials = {form: [next(sweep)] for form, sweep in sweeps.items()}
    while sweeps and time.monotonic() < deadline:
        form = min(sweeps, key=lambda form: len(trials[form]))
        if trial := next(sweeps[form], None):
            trials[form].append(trial)
        else:
            del sweeps[form]

    def summary(case: Case) -> dict[str, Any]:
        own = trials[case.name]
        best = min((trial for trial in own if "ms" in trial), key=lambda trial: trial["ms"], default=None)
        complete = case.name not in sweeps
        return {"case": case._asdict(), "default": own[0], "best": best, "complete": complete, "trials": own}

    return {
        "device": torch.cuda.get_device_name(spec.device) if spec.device.type == "cuda" else "Triton's interpreter",
        "heads": [heads, kv_heads, dim],
        "forms": {case.name: summary(case) for case in cases},
    }


def table(report: dict[str, Any]) -> str:
    def describe(trial: dict[str, Any] | None) -> str:
        if trial is None:
            return "none"
        result = f"{trial['ms']:.3f} ms" if "ms" in trial else trial["status"]
        return "{rows}, {keys}, {warps}, {stages}: ".format(**trial["tile"]) + result

    lines = [
        f"{report['device']}; a tile is rows, keys, warps, stages",
        f"{'form':8}{'default':30}{'best':30}{'tried':>6}{'too large':>11}{'wrong':>7}{'failed':>8}",
    ]
    for form, sweep in report["forms"].items():
        statuses = [trial["status"] for trial in sweep["trials"]]
        lines.append(
            f"{form:8}{describe(sweep['default']):30}{describe(sweep['best']):30}{len(statuses):6}"
            f"{statuses.count('does not fit'):11}{statuses.count('wrong'):7}{statuses.count('failed'):8}"
            + ("" if sweep["complete"] else "  out of time")
        )
    return "\n".join(lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--seconds", type=float, default=300)
    parser.add_argument("--small", action="store_true", help="rehearse on a tiny problem")
    parser.add_argument("--json", type=Path, metavar="FILE")
    arguments = parser.parse_args()
    if arguments.device.startswith("cuda") and not torch.cuda.is_available():
        parser.error("there is no CUDA device. To try the script itself, see --help")
    report = run(arguments.device, arguments.seconds, arguments.small)
    print(table(report))
    if arguments.json:
        arguments.json.write_text(json.dumps(report, indent=2) + "\n")


if __name__ == "__main__":
    main()
