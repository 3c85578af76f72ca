"""Models with recurrent or convolution state get stock's answers on the kernels, whatever becomes of their rows."""

import copy
import functools
import pickle
from types import MethodType

import pytest
import torch
import transformers
from peft import LoraConfig, get_peft_model
from transformers import DynamicCache

import hf_paged
from hf_paged.engine.forward_batch import ForwardBatch
from hf_paged.kernels.cpu.launcher import TableLauncher
from hf_paged.kernels.fused import MismatchError
from hf_paged.patches.compat import CACHE
from hf_paged.patches.model.mixers import MixerForward
from hf_paged.patches.probe.probe import relative_error
from tests import sweep
from tests.support.models import assert_route, assert_same, batch, check, padded, pair, prompts, with_logits

TUNED = ["qwen3_5_text", "qwen3_5_moe_text", "qwen3_5 with its tower", "qwen3_next", "lfm2"]
TYPES = [*TUNED, "nemotron_h", "bamba", "jamba", "granitemoehybrid", "falcon_h1", "mamba2"]
ENDLESS = {"eos_token_id": 999, "max_new_tokens": 10}
SCORED = {"return_dict_in_generate": True, "output_logits": True}


@functools.cache
def _shrunk(name):
    return sweep.shrink(name.split()[0], images=" " in name, text_only=True)[0]


def hybrid(name="qwen3_5_text"):
    if name == "mamba2" and CACHE != "cache":
        pytest.skip("this Transformers hands a model with no attention its cache by another name")
    if name == "nemotron_h" and transformers.__version__.startswith("5.17."):
        pytest.skip("this Transformers clamps the time step of a prompt and not that of a token, so it is refused")
    return copy.deepcopy(_shrunk(name))


@pytest.mark.sweep
@pytest.mark.parametrize("name", TYPES)
def test_tokens_and_logits_in_a_roomy_pool_and_in_tight_ones(name):
    stock, arguments = hybrid(name), batch(23, 1, 9, 14, 2) | ENDLESS
    expected = stock.generate(**arguments, **SCORED)
    tight = {"num_blocks": 2 if name == "mamba2" else 15, "max_batch_tokens": 7}
    for options in ({}, tight | {"preemption": "swap"}, tight | {"preemption": "recompute"}):
        _, paged = pair(stock, **options)
        tokens, logits = with_logits(paged, **arguments)
        assert_route(paged, "continuous")
        assert_same((tokens, *logits), (expected.sequences, *expected.logits))
        stats = hf_paged.stats(paged)
        assert stats.peak_blocks <= options.get("num_blocks", 99) and stats.blocks_in_use == 0
        if options and name != "mamba2":  # whose rows never grow
            assert stats.preemptions and bool(stats.swapped_blocks) == (options["preemption"] == "swap")
    check(stock, paged, "lockstep", **arguments, **SCORED)


@pytest.mark.sweep
@pytest.mark.parametrize("name", TUNED)
def test_the_common_mixers_run_as_stages(name, monkeypatch):
    stock, paged = pair(hybrid(name), max_batch_tokens=5)
    monkeypatch.setattr(MixerForward, "_run_step", None)
    check(stock, paged, **batch(12, 3))
    assert hf_paged.stats(paged).fused > 0.99


@pytest.mark.sweep
@pytest.mark.parametrize("name", ["qwen3_5_text", "lfm2", "mamba2"])
@pytest.mark.parametrize(
    "options", [{}, {"backend": "reference"}, {"num_blocks": 22, "preemption": "recompute"}], ids=str
)
def test_beams_and_samples_copy_the_state(name, options):
    stock, paged = pair(hybrid(name), **options)
    arguments = batch(21, 5, 9) | ENDLESS | {"backend": options.get("backend", "cpu"), "num_return_sequences": 3}
    check(stock, paged, **arguments, num_beams=3)
    check(stock, paged, **arguments, do_sample=True, top_k=1)
    torch.manual_seed(0)
    drawn = paged.generate(**batch(21), **ENDLESS, do_sample=True, top_k=3, num_return_sequences=4)
    ranked = stock(drawn).logits[:, 20:-1].topk(3).indices
    assert len(drawn.unique(dim=0)) > 1 and (ranked == drawn[:, 21:, None]).any(-1).all()


@pytest.mark.parametrize("name", ["qwen3_5_text", "mamba2"])
def test_a_shared_prefix_is_computed_once(name):
    stock, paged = pair(hybrid(name))
    (shots,), questions = prompts(41, seed=1), prompts(*[5, 22, 9] * 3)
    check(stock, paged, **padded([shots + question for question in questions[:6]]), max_new_tokens=3)
    assert hf_paged.stats(paged).cached_tokens == 5 * 40
    for number, question in enumerate(questions[6:], 6):  # and by later calls
        check(stock, paged, **padded([shots + question]), max_new_tokens=3)
        assert hf_paged.stats(paged).cached_tokens == number * 40


def test_a_shared_checkpoint_outlasts_those_at_the_ends_of_prompts():
    stock, paged = pair(hybrid(), max_running=4)
    paged._hf_paged.runtime.prepare().engine.scheduler.tables.states.max_cached = 2
    (shots,) = prompts(40, seed=1)
    check(stock, paged, **padded([shots + question for question in prompts(*[20] * 30)]), max_new_tokens=2)
    assert hf_paged.stats(paged).cached_tokens == 29 * 40


def test_the_next_turn_starts_from_the_end_of_the_last_prompt_until_the_weights_change():
    models = stock, paged = pair(hybrid())
    first = check(stock, paged, **batch(30), **ENDLESS)
    second = padded([first[0].tolist() + prompts(6, seed=1)[0]])
    check(stock, paged, **second, **ENDLESS)
    assert hf_paged.stats(paged).cached_tokens == 28
    for model in models:
        model.model.layers[0].linear_attn.A_log.data -= 3
    check(stock, paged, **second, **ENDLESS)
    assert hf_paged.stats(paged).cached_tokens == 28


def test_states_count_towards_the_budget():
    stock, paged = pair(hybrid(), max_kv_memory="64KiB")
    check(stock, paged, **batch(*[9] * 12), **ENDLESS)
    stats = hf_paged.stats(paged)
    assert 1 < stats.peak_running < 6 and stats.committed_bytes <= 64 << 10
    with pytest.raises(hf_paged.CapacityError, match="max_kv_memory"):
        hf_paged.enable(paged, max_kv_memory="8KiB").generate(**batch(2), **ENDLESS)


@pytest.mark.sweep
@pytest.mark.parametrize("name", ["qwen3_5_text", "jamba", "falcon_h1", "mamba2"])
@torch.no_grad()
def test_a_cache_goes_on_forks_rewinds_and_gives_up_its_tensors(name):
    stock, paged = pair(hybrid(name))
    ids, cache = batch(30, 30)["input_ids"], hf_paged.PagedCache(paged)
    whole = stock(ids, use_cache=False).logits

    def go_on(model, cache, start, end, route="lockstep"):
        assert_same(model(ids[:, start:end], **{CACHE: cache}).logits, whole[:, start:end])
        assert route is None or hf_paged.stats(paged).route == route

    for start, end in ((0, 19), (19, 20), (20, 26)):
        go_on(paged, cache, start, end)
    assert cache.get_seq_length() == 26
    fork = copy.deepcopy(cache)
    go_on(paged, fork, 26, 30)
    cache.crop(-4)
    go_on(paged, cache, 22, 27)
    plain = pickle.loads(pickle.dumps(cache))
    assert type(plain) is DynamicCache and b"hf_paged" not in pickle.dumps(plain)
    go_on(stock, plain, 27, 28, None)
    go_on(paged, cache, 27, 28)
    assert_same(cache.layers[0].conv_states[0], plain.layers[0].conv_states[0])
    go_on(paged, cache, 28, 29, "cache")


@pytest.mark.parametrize(
    "failure", [torch.OutOfMemoryError("out of memory"), MismatchError("a weight has moved")], ids=repr
)
def test_a_step_that_fails_after_updating_states_is_not_repeated_on_them(failure, monkeypatch):
    stock, paged = pair(hybrid())
    real, calls = TableLauncher.__call__, []

    def failing(launcher, *arguments):
        outputs = real(launcher, *arguments)
        calls.extend(launcher.table.recurrences[:1])
        if launcher.table.recurrences and len(calls) == 4:
            raise failure
        return outputs

    monkeypatch.setattr(TableLauncher, "__call__", failing)
    check(stock, paged, **batch(9, 4), **ENDLESS)
    assert len(calls) >= 4


def test_another_requests_failure_costs_only_time(monkeypatch):
    stock, paged = pair(hybrid("bamba"))
    real, calls = ForwardBatch.layer, []

    def failing(step, index):
        calls.append(index)
        if len(calls) == 40:
            raise torch.OutOfMemoryError("out of memory")
        return real(step, index)

    monkeypatch.setattr(ForwardBatch, "layer", failing)
    check(stock, paged, **batch(9, 4), **ENDLESS)
    assert len(calls) > 40


def test_a_router_full_of_ties():
    model = hybrid("qwen3_next")
    for layer in model.model.layers:
        layer.mlp.gate.weight.data.zero_()
    stock, paged = pair(model)
    check(stock, paged, **batch(9, 4))
    assert hf_paged.stats(paged).computed_tokens == 9 + 4 + 2 * 11


def with_own_mixers(forward):
    """LFM2 with a user's class in place of its short convolution. The weights are too small for numbers to tell."""
    model = hybrid("lfm2")
    mixers = [layer.conv for layer in model.model.layers if hasattr(layer, "conv")]
    kind = type("OwnMixer", (type(mixers[0]),), {"forward": forward, "__module__": __name__})
    for mixer in mixers:
        mixer.__class__ = kind
    return model


def running_sum(resumes=True, leak=0.0, weight=0.3):
    def forward(self, hidden_states, **arguments):
        cache, mask = arguments.get(CACHE), arguments["attention_mask"]
        x = self.in_proj(hidden_states)[..., : hidden_states.shape[2]] * (1 if mask is None else mask[..., None])
        state = None if cache is None else cache.layers[self.layer_idx].recurrent_states[0]
        sums = x.cumsum(1)
        if state is not None and (resumes or x.shape[1] == 1):
            sums = sums + state[:, None] + (leak * state.mean(0) if leak else 0)
        if cache is not None:
            cache.update_recurrent_state(sums[:, -1], self.layer_idx)
        return self.out_proj(x + weight * sums)

    return forward


@pytest.mark.parametrize("resumes", [True, False])
def test_a_users_mixer_runs_through_its_own_forward(resumes):
    stock, paged = pair(with_own_mixers(running_sum(resumes)), max_batch_tokens=5)
    check(stock, paged, **batch(23, 3))
    assert paged._hf_paged.runtime.prepare().packed.layers[-1].kind.resumes == resumes


def test_a_lost_state_is_found_however_little_it_matters():
    _, paged = pair(with_own_mixers(running_sum(resumes=False, weight=1e-9)))
    assert not paged._hf_paged.runtime.prepare().packed.layers[-1].kind.resumes


def test_a_state_that_leaks_between_rows_is_found_however_little_it_matters():
    stock, paged = pair(with_own_mixers(running_sum(leak=1e-9)))
    check(stock, paged, "cache", **batch(9, 3))
    assert "leaks between rows" in hf_paged.stats(paged).reason


def test_a_patch_of_one_mixer_is_honoured():
    models = stock, paged = pair(hybrid())
    check(stock, paged, **batch(9, 3))
    for model in models:
        mixer = model.model.layers[0].linear_attn
        mixer.forward = MethodType(lambda self, *a, **k: -2 * type(self).forward(self, *a, **k), mixer)
    check(stock, paged, **batch(9, 3))


def test_lora_on_the_mixers():
    config = LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False)
    stock, paged = pair(get_peft_model(hybrid(), config).eval(), max_batch_tokens=6)
    check(stock, paged, **batch(14, 3))
    assert hf_paged.stats(paged).fused > 0.99


@pytest.mark.parametrize("name", ["qwen3_5_text", "lfm2"])
@torch.no_grad()
def test_half_precision_is_as_close_to_the_exact_logits_as_stocks(name):
    stock, paged = pair(hybrid(name).bfloat16())
    ids, cache = batch(24, 24)["input_ids"], hf_paged.PagedCache(paged)
    ours = torch.cat([paged(part, **{CACHE: cache}).logits for part in ids.split([9, 7, *[1] * 8], dim=1)], dim=1)
    assert_route(paged, "lockstep")
    exact = copy.deepcopy(stock).float()(ids).logits.flatten(0, 1)
    errors = [relative_error(logits.flatten(0, 1), exact).mean() for logits in (ours, stock(ids).logits)]
    assert errors[0] <= errors[1]


@pytest.mark.parametrize("name", ["lfm2", "bamba"])
def test_padding_that_reaches_the_state_is_found_however_little_it_matters(name, caplog):
    model = hybrid(name)
    for path, module in model.named_modules():
        if path.endswith(".in_proj"):
            module.bias = torch.nn.Parameter(torch.zeros(module.out_features))
    models = stock, paged = pair(model)
    check(stock, paged, **batch(20, 3))
    for size in (1e-4, 1.0):
        for path, bias in (each for model in models for each in model.named_parameters()):
            if path.endswith(".in_proj.bias"):
                bias.data.fill_(size)
        check(stock, paged, "cache", **batch(20, 3))
        assert "padding reaches" in hf_paged.stats(paged).reason
        check(stock, paged, **batch(9, 9))
    assert "unfused" not in caplog.text


def test_a_limit_that_only_chunks_have_is_found():
    stock, paged = pair(hybrid("zamba2"))
    assert_same(paged.generate(**batch(9, 3), **ENDLESS), stock.generate(**batch(9, 3), **ENDLESS))
    assert hf_paged.stats(paged).route == "stock" and "Zamba2MambaMixer" in hf_paged.stats(paged).reason


@pytest.mark.parametrize("name", ["qwen3_5_text", "falcon_h1"])
def test_a_gathered_cache_repeats_selects_and_starts_again(name):
    stock, paged = pair(hybrid(name))
    ids, cache = batch(9, 9, 9)["input_ids"], hf_paged.PagedCache(paged)
    whole = stock(ids, use_cache=False).logits
    paged(ids[:2, :8], **{CACHE: cache})
    assert_route(paged, "cache")
    cache.batch_repeat_interleave(2)
    cache.batch_select_indices(torch.tensor([3, 0, 1]))
    assert_same(paged(ids[[1, 0, 0], 8:], **{CACHE: cache}).logits, whole[[1, 0, 0], 8:])
    cache.reset()
    assert_same(paged(ids[2:], **{CACHE: copy.deepcopy(cache)}).logits, whole[2:])


def test_what_stays_off_the_kernels():
    stock, paged = pair(hybrid())
    holed = batch(9, 9)
    holed["attention_mask"][0, 4] = 0
    check(stock, paged, "cache", **holed)
    assert "holes" in hf_paged.stats(paged).reason
    check(stock, hf_paged.enable(paged, backend="virtual"), "cache", **batch(9, 3))
    with pytest.raises(hf_paged.UnsupportedError, match="recurrent layers"):
        hf_paged.enable(paged, kv_budget=64).generate(**batch(9), max_new_tokens=2)
