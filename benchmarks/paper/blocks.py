"""Counts of blocks and slots. They need no clock, and so no quiet machine."""

import random
from pathlib import Path

from benchmarks.paper import workloads
from benchmarks.paper.policies import PAGED, SYSTEMS
from benchmarks.paper.report import Curves, Report, Row
from benchmarks.paper.serving import Run, Server
from benchmarks.paper.simulator import UNLIMITED, Setup, SimulatedServer, simulate
from benchmarks.paper.workloads import Query, at_rate, poisson, synthetic
from hf_paged.options import BLOCK_SIZES

NAMES = {"alpaca": "Alpaca-like", "sharegpt": "ShareGPT-like"}
WIDTHS = (2, 4, 6)
BEAM_PROMPTS = {"alpaca": 8, "sharegpt": 3}
ROOMY = Setup(slots=UNLIMITED, max_running=UNLIMITED)  # a row that waits would count its shared blocks again and again


def occupancy(run: Run, slots: int) -> Row:
    return {
        "Of allocated (%)": 100 * run.filled_slots / run.allocated_slots,
        "Of the pool (%)": 100 * run.filled_slots / (run.full_steps * slots),
        "Batch when full": run.full_batches / run.full_steps,
    }


def memory(report: Report, data: Path | None) -> None:
    """The share of KV memory that holds tokens, and the batch that it allows."""
    setup, queries, rows = Setup(), synthetic("sharegpt", 500), []
    for system, share, batch in zip(SYSTEMS[1:], (20.4, 26.8, 38.2, 96.3), (7.0, 9.8, 13.6, 30.4), strict=True):
        paced = simulate(setup, system, at_rate(poisson(queries), 2.0))
        paper = {"Batch at 2 requests/s": paced.mean_batch, "Paper: share (%)†": share, "Paper: batch": batch}
        rows.append({"System": system} | occupancy(simulate(setup, system, queries), setup.slots) | paper)
    report.save("memory", {"memory": rows}, kind="simulation", slots=setup.slots)


def block_size(report: Report, data: Path | None) -> None:
    """What the block size does to memory. Its effect on the kernels is in `measured`."""
    rows: list[Row] = [{"Block size": size} for size in BLOCK_SIZES]
    shares: Curves = {}
    for name, count in (("sharegpt", 300), ("alpaca", 1500)):
        queries = synthetic(name, count)
        for row, size in zip(rows, BLOCK_SIZES, strict=True):
            share, _, batch = occupancy(simulate(Setup(block_size=size), PAGED, queries), Setup().slots).values()
            shares.setdefault(NAMES[name], {})[size] = share
            row |= {f"{NAMES[name]}: filled (%)": share, f"{NAMES[name]}: batch": batch}
    report.save("block-size", {"block-size": rows}, kind="simulation")
    report.plot("block-size", {"Simulation": shares}, "block size", "allocated slots that hold tokens (%)", log="x")


def saved_by_sharing(server: Server, queries: list[Query]) -> float:
    """The percentage of blocks saved, over all steps, against a copy of its blocks for every sequence."""
    for query in queries:
        server.add(query)
    scheduler, shared, unshared = server.scheduler, 0, 0
    while scheduler.has_work:
        server.step()
        shared += scheduler.tables.num_in_use
        unshared += sum(len(table) for group in scheduler.running for s in group.sequences for table in s.tables)
    return 100 * (1 - shared / unshared)


def sharing(report: Report, data: Path | None) -> None:
    """Blocks saved in parallel sampling, and in beam search, where that depends on a real model's choices."""
    from transformers import AutoTokenizer

    from benchmarks.paper.real import RealServer, load

    model, text = load(workloads.MODEL), workloads.tokens(20_000, random.Random(0))
    if data is not None:
        lines = workloads.read_lines(data / "user_oriented_instructions.jsonl")
        text = AutoTokenizer.from_pretrained(workloads.MODEL).encode("\n".join(row["instruction"] for row in lines))
    rows = []
    for name, paper in zip(NAMES, ("6-10", "16-31"), strict=True):
        servers = (SimulatedServer(ROOMY, width=width) for width in WIDTHS)
        saved = [saved_by_sharing(server, synthetic(name, 100)) for server in servers]
        rows.append(_sharing_row("Parallel sampling", name, saved, paper))
    for name, paper in zip(NAMES, ("38-55", "44-66"), strict=True):
        shapes = enumerate(synthetic(name, BEAM_PROMPTS[name]))
        queries = [Query(text[400 * index :][: len(query.prompt)], query.output_length) for index, query in shapes]
        saved = [saved_by_sharing(RealServer(model, num_beams=width, block_size=16), queries) for width in WIDTHS]
        rows.append(_sharing_row("Beam search", name, saved, paper))
    prompts = "Self-Instruct" if data else "random tokens"
    report.save("sharing", {"sharing": rows}, kind="block counts", model=workloads.MODEL, beam_prompts=prompts)


def _sharing_row(method: str, name: str, saved: list[float], paper: str) -> Row:
    widths = {f"Width {width} (%)": share for width, share in zip(WIDTHS, saved, strict=True)}
    return {"Method": method, "Lengths": NAMES[name]} | widths | {"Paper, widths 2 to 6 (%)": paper}
