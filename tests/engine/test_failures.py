"""Bad input gets a clear error, no block stays held, and the next call is right."""

import gc

import pytest
import torch

import hf_paged
from hf_paged.engine.forward_batch import BatchKey
from hf_paged.engine.memory import budget
from tests.support.models import VOCAB, batch, check, padded, pair, tiny

ENDLESS = {"eos_token_id": 999}


def assert_recovers(stock, paged, route="continuous"):
    assert hf_paged.stats(paged).blocks_in_use == 0
    check(stock, paged, route, **batch(6, 3), max_new_tokens=4)


@pytest.mark.parametrize(
    "options",
    [
        {"block_size": 12},
        {"block_size": 512},
        {"num_blocks": 0},
        {"num_blocks": True},
        {"max_running": 1.5},
        {"max_kv_memory": "lots"},
        {"max_kv_memory": -5},
        {"num_blocks": 4, "max_kv_memory": "1GiB"},
        {"backend": "cuda"},
        {"route": "stock"},
        {"preemption": None},
        {"prefix_cache": "yes"},
        {"progress": "never"},
        {"kv_budget": 3},
    ],
    ids=str,
)
def test_invalid_options_leave_the_model_untouched(options):
    model = tiny()
    before = dict(vars(model))
    with pytest.raises(ValueError, match=next(iter(options))):
        hf_paged.enable(model, **options)
    assert vars(model) == before


def test_a_backend_that_cannot_run_the_model_leaves_it_untouched():
    model = tiny().double()
    before = dict(vars(model))
    with pytest.raises(hf_paged.UnsupportedError, match="float64"):
        hf_paged.enable(model, backend="cpu")
    assert vars(model) == before


@pytest.mark.parametrize("target", ["gpt2", None, torch.nn.Linear(2, 2), tiny().model])
def test_only_models_that_generate(target):
    with pytest.raises(TypeError, match="AutoModelForCausalLM"):
        hf_paged.enable(target)


@pytest.mark.parametrize("route", ["auto", "lockstep"])
@pytest.mark.parametrize("cap", [{"num_blocks": 5}, {"max_kv_memory": "5KiB"}], ids=str)
def test_a_prompt_that_can_never_fit(cap, route):
    stock, paged = pair(route=route, **cap)
    with pytest.raises(hf_paged.CapacityError, match=f"row 1 .* 40 tokens.* 10 blocks.*Raise {next(iter(cap))}"):
        paged.generate(**batch(3, 40), max_new_tokens=2)
    assert hf_paged.stats(paged).computed_tokens == 0
    assert_recovers(stock, paged, "continuous" if route == "auto" else route)


@pytest.mark.sweep
@pytest.mark.parametrize("route", ["auto", "lockstep", "cache"])
@pytest.mark.parametrize("cap", [{"num_blocks": 6}, {"max_kv_memory": 6 * 1024}], ids=str)
def test_a_sequence_that_outgrows_the_pool(cap, route):
    stock, paged = pair(route=route, **cap)
    name = "continuous" if route == "auto" else route
    eos = int(stock.generate(**batch(3), max_new_tokens=5)[0, -1])
    check(stock, paged, name, **batch(3), max_new_tokens=10**6, eos_token_id=eos)
    with pytest.raises(hf_paged.CapacityError, match=next(iter(cap))):
        paged.generate(**batch(3), max_new_tokens=200, **ENDLESS)
    assert hf_paged.stats(paged).committed_bytes <= 6 * 1024
    assert_recovers(stock, paged, name)


@pytest.mark.parametrize(
    ("rows", "message"),
    [([[3], [4, VOCAB]], "row 1 .* token id 97"), ([[-1]], "token id -1"), ([[3], []], "row 1 is empty")],
)
def test_bad_rows(rows, message):
    stock, paged = pair()
    with pytest.raises(ValueError, match=message):
        paged.generate(**padded(rows), max_new_tokens=2)
    assert_recovers(stock, paged)


def test_positions_past_a_learned_table():
    stock, paged = pair(tiny("gpt2", max_position_embeddings=20))
    check(stock, paged, **batch(15), max_new_tokens=6, **ENDLESS)
    for length in (15, 21):
        with pytest.raises(ValueError, match="20 positions"):
            paged.generate(**batch(length), max_new_tokens=7, **ENDLESS)
    assert_recovers(stock, paged)


def test_a_processor_that_raises():
    def processor(input_ids, scores):
        if input_ids.shape[1] > 9:
            raise KeyError("step 2")
        return scores

    stock, paged = pair()
    with pytest.raises(KeyError, match="step 2") as held:
        paged.generate(**batch(9, 4), logits_processor=[processor], max_new_tokens=5)
    assert_recovers(stock, paged)
    assert held.traceback  # and with it the frames of the call


@pytest.mark.sweep
@pytest.mark.parametrize("route", ["auto", "lockstep"])
@pytest.mark.parametrize("error", [KeyboardInterrupt, ZeroDivisionError])
@pytest.mark.parametrize("step", [0, 3])
def test_a_forward_that_fails_leaves_no_half_written_prefix(error, step, route, monkeypatch):
    stock, paged = pair(route=route)
    run, steps = BatchKey.run, iter(range(99))

    def failing(*arguments):
        if next(steps) == step:
            raise error
        return run(*arguments)

    monkeypatch.setattr(BatchKey, "run", failing)
    with pytest.raises(error):
        paged.generate(**batch(20, 9), max_new_tokens=12)
    assert hf_paged.stats(paged).blocks_in_use == 0
    check(stock, paged, "continuous" if route == "auto" else route, **batch(20, 9))


def test_running_out_of_memory_shrinks_the_step(monkeypatch):
    stock, paged = pair()
    run, limit = BatchKey.run, [6]

    def limited(context, step):
        if step.input_ids.numel() > limit[0]:
            raise torch.OutOfMemoryError
        return run(context, step)

    monkeypatch.setattr(BatchKey, "run", limited)
    check(stock, paged, **batch(20, 9))
    limit[0] = 0
    with pytest.raises(hf_paged.CapacityError, match="out of memory"):
        paged.generate(**batch(20, 9), max_new_tokens=2)
    limit[0] = 99
    assert_recovers(stock, paged)


def test_models_share_one_budget(monkeypatch):
    gc.collect()
    for owner in budget.other_owners(None):
        owner.reclaim()
    monkeypatch.setenv("HF_PAGED_MEMORY", "16KiB")
    models = [pair(tiny(seed=seed)) for seed in range(2)]
    for stock, paged in models * 2:
        check(stock, paged, **batch(45), **ENDLESS)
        assert sum(hf_paged.stats(model).committed_bytes for _, model in models) <= 16 * 1024
    with pytest.raises(hf_paged.CapacityError, match="HF_PAGED_MEMORY"):
        paged.generate(**batch(70), max_new_tokens=1)
    monkeypatch.setenv("HF_PAGED_MEMORY", "plenty")
    with pytest.raises(ValueError, match="HF_PAGED_MEMORY"):
        hf_paged.enable(tiny())


@pytest.mark.parametrize(
    ("folder", "files"),
    [
        ("jobs", {"memory.max": "1000", "memory.current": "700", "memory.stat": "anon 5\ninactive_file 100"}),
        (
            "memory/jobs/7",
            {"memory.limit_in_bytes": "1000", "memory.usage_in_bytes": "700", "memory.stat": "total_inactive_file 100"},
        ),
    ],
    ids=["v2", "v1"],
)
def test_the_limit_of_a_container_is_read(folder, files, tmp_path):
    (tmp_path / folder).mkdir(parents=True)
    for name, text in files.items():
        (tmp_path / folder / name).write_text(text)
    (tmp_path / "memory.max").write_text("max")
    (tmp_path / "cgroup").write_text("0::/jobs/7\n")
    assert list(budget.container_limits(tmp_path, tmp_path / "cgroup")) == [(400, 1000)]


def test_the_pool_stays_inside_the_limit_of_a_container(monkeypatch):
    gc.collect()  # the pools of earlier tests' models count too
    stock, paged = pair()
    account = paged._hf_paged.runtime.account
    monkeypatch.setattr(budget, "container_limits", lambda: [(20_000 - account.committed(), 20_000)])
    check(stock, paged, **batch(*[20] * 8), **ENDLESS)
    stats = hf_paged.stats(paged)
    assert stats.committed_bytes <= 20_000
    assert stats.preemptions
