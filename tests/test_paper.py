"""The machinery of the paper's experiments, and the figures that need no clock."""

import json
import random
import time

import pytest

from benchmarks.paper import blocks, measured, simulated, workloads
from benchmarks.paper.policies import PAGED, SYSTEMS, Buddy
from benchmarks.paper.real import RealServer
from benchmarks.paper.report import Report
from benchmarks.paper.serving import crossing, serve
from benchmarks.paper.simulator import Costs, Setup, SimulatedServer, Work, simulate
from benchmarks.paper.workloads import Query, closed_loop, poisson, synthetic
from tests.support.models import tiny

TICKS = Setup(Costs(step=1, row=0, token=0, slot=0), slots=64, longest=32)


@pytest.fixture
def model():
    return tiny(vocab_size=30_000, hidden_size=8, eos_token_id=None)


def test_lengths_have_the_papers_means():
    queries = synthetic("sharegpt", 200)
    assert sum(len(query.prompt) for query in queries) / 200 == pytest.approx(161, abs=1)
    assert sum(query.output_length for query in queries) / 200 == pytest.approx(338, abs=1)


def test_buddy_ranges_never_overlap_and_merge_again():
    rng, buddy, held = random.Random(0), Buddy(15_700), []
    for _ in range(300):
        if found := buddy.allocate(wanted := rng.randint(1, 2048)):
            assert found[0] // 2 < wanted <= found[0]
            held.append(found)
        else:
            buddy.release(*held.pop(rng.randrange(len(held))))
        end = 0
        for size, start in sorted([*held, *buddy.free], key=lambda each: each[1]):
            assert start == end
            end += size
        assert end == 15_700
    for found in held:
        buddy.release(*found)
    assert buddy.free == Buddy(15_700).free


@pytest.mark.parametrize(("system", "ends"), list(zip(SYSTEMS, ([2, 6, 9], [2, 6, 5], *[[2, 6, 3]] * 3), strict=True)))
def test_who_waits_under_each_policy(system, ends):
    run = simulate(TICKS, system, [Query([1] * 4, length) for length in (2, 6, 3)])
    assert [ticket.times[-1] for ticket in run.tickets] == ends


def test_the_clock():
    run = simulate(TICKS, PAGED, [Query([1], 2, 10.0, follow_up=Query([1], 4, 5.0)), Query([1], 2, 10.5)])
    assert [ticket.times for ticket in run.tickets] == [[11, 12], [12, 13], [18, 19, 20, 21]]
    assert run.normalized_latency == pytest.approx((1 + 1.25 + 1) / 3)
    assert simulate(TICKS, PAGED, closed_loop([Query([1], 2)] * 6, users=2)).mean_batch == 2


def test_the_sustained_rate():
    assert crossing({1: 0.0, 2: 0.05, 3: 0.15}, 0.1) == pytest.approx(2.5)
    assert crossing({1: 0.0}, 0.1) is crossing({1: 0.2}, 0.1) is None
    setup = Setup(Costs(0.02, 0, 0, 0), slots=512, longest=256)
    curves = simulated.sweep_all(setup, ["Orca (Max)", PAGED], poisson(synthetic("sharegpt", 60, shrink=16)), 1)
    assert simulated.sustained(curves[PAGED]) > 2 * simulated.sustained(curves["Orca (Max)"])


def test_at_least_96_percent_of_allocated_slots_hold_tokens():
    run = simulate(Setup(), PAGED, synthetic("sharegpt", 100))
    assert 96 <= blocks.occupancy(run, Setup().slots)["Of allocated (%)"] < 100


def test_samples_share_their_prompt():
    # One step is counted, at which four samples hold the same two blocks.
    assert blocks.saved_by_sharing(SimulatedServer(Setup(), width=4), [Query([1] * 32, 2)]) == 75


def test_a_second_turn_finds_the_first_in_the_cache():
    server = SimulatedServer(Setup(prefix_cache=True))
    serve(server, workloads.conversations(None, 4))
    assert server.scheduler.counters.cached_tokens > 0.7 * server.scheduler.counters.prompt_tokens


def test_the_simulator_takes_the_engines_steps(model, monkeypatch):
    setup, queries = Setup(slots=192, max_batch_tokens=64), synthetic("sharegpt", 12, shrink=8)
    real = RealServer(model, num_blocks=12, block_size=16, max_batch_tokens=64, preemption="recompute")
    serve(real, queries)
    steps: list[Work] = []
    monkeypatch.setattr(Costs, "seconds", lambda _, work: steps.append(work) or 1.0)
    simulate(setup, PAGED, queries)
    assert steps == real.work and real.scheduler.counters.preemptions


def test_costs_are_recovered_from_steps(model):
    server, costs = RealServer(model), Costs(0.01, 0.002, 0.001, 1e-6, 0.5)
    serve(server, closed_loop(synthetic("alpaca", 6, shrink=4), users=3))
    server.step_seconds, server.add_seconds = [costs.seconds(work) for work in server.work], [0.5]
    assert server.fit_costs() == pytest.approx(costs)


@pytest.mark.system
def test_the_timed_experiments_write_every_table(model, tmp_path, monkeypatch):
    for name, value in {"USERS": (1, 4), "LOADS": (0.8,), "BLOCK_SIZES": (1, 256), "ABLATION_CONTEXT": 20}.items():
        monkeypatch.setattr(measured, name, value)
    monkeypatch.setattr(measured.Measurements, "affordable", lambda *_: 2)
    measured.measured(Report(tmp_path), model, time.monotonic() + 600)
    assert len(json.loads((tmp_path / "measured.json").read_text())["tables"]) == 6
    assert len(list(tmp_path.glob("*.png"))) == 3


@pytest.mark.system
def test_the_timed_experiments_stop_at_their_deadline(model, tmp_path):
    with pytest.raises(SystemExit, match="Time ran out"):
        measured.measured(Report(tmp_path), model, time.monotonic())
