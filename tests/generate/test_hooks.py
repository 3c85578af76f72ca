"""Hooks, hidden states and wrappers see what they see in stock, while the kernels decode."""

import contextvars
import copy
import gc
import pickle
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.nn.utils import prune
from transformers import DynamicCache, pipeline

import hf_paged
from hf_paged import TextGenerator
from hf_paged.kernels.cpu.launcher import TableLauncher
from hf_paged.patches.compat import CACHE, cache_argument
from hf_paged.patches.guard import structure
from tests import hooked, sweep
from tests.generate.test_cache import Both
from tests.support import ties
from tests.support.models import (
    FAMILIES,
    assert_route,
    assert_same,
    batch,
    byte_tokenizer,
    check,
    pair,
    text_model,
    tiny,
)

SCORED = {"return_dict_in_generate": True, "output_logits": True, "eos_token_id": 999}
VECTOR = torch.linspace(-1, 1, 32)
TEXTS = ["one", "a much longer prompt than the others", "two", "a fourth"]


def steer(module, args, output):
    return output + VECTOR


def with_hook(hook=steer, name="model.layers.0", model=None, is_before=False, **options):
    models = pair(model, **options)
    for each in models:
        module = each.get_submodule(name)
        (module.register_forward_pre_hook if is_before else module.register_forward_hook)(hook)
    return models


@pytest.mark.sweep
@pytest.mark.parametrize("seed", range(4 * len(hooked.FAMILIES)))
def test_drawn_hooks(seed):
    assert ties.TIE not in hooked.run_setup(seed)


def test_layers_between_hooks_run_as_one_table(monkeypatch):
    stock, paged = with_hook(name="model.layers.3", model=tiny(num_hidden_layers=8))
    check(stock, paged, "lockstep", **batch(9, 4), **SCORED)
    tables, launch = [], TableLauncher.__call__
    monkeypatch.setattr(TableLauncher, "__call__", lambda own, *a: tables.append(own.table) or launch(own, *a))
    paged.generate(**batch(9, 4), max_new_tokens=2)
    assert [len(table.attentions) for table in tables if table.attentions] == [3, 1, 4]
    assert hf_paged.stats(paged).fused > 0.99


def test_a_model_that_has_hooks_when_it_is_enabled_is_probed_once_and_unseen():
    stock, calls = tiny(), []
    handle = stock.model.layers[0].mlp.register_forward_hook(lambda *a: calls.append(a[2].shape[1]))
    paged = hf_paged.enable(copy.deepcopy(stock))
    check(stock, paged, "lockstep", **batch(9, 4), max_new_tokens=3, **SCORED)
    assert calls == [9, 1, 1] * 2
    del stock.model.layers[0].mlp._forward_hooks[handle.id], paged.model.layers[0].mlp._forward_hooks[handle.id]
    check(stock, paged, **batch(9, 4))
    assert hf_paged.stats(paged).probes == 1


def test_the_kv_of_a_hooked_call_is_not_found_again():
    models = pair()
    handles = [model.model.layers[0].register_forward_hook(steer) for model in models]
    check(*models, "lockstep", **batch(20), **SCORED)
    for handle in handles:
        handle.remove()
    check(*models, **batch(20))
    assert hf_paged.stats(models[1]).cached_tokens == 0


@pytest.mark.parametrize(
    ("model", "name", "options", "cause"),
    [
        (tiny, "model.layers.1", {"with_kwargs": True}, "must see the attention mask"),
        (lambda: tiny("gpt2"), "transformer.h.0", {}, "must see the"),
        (lambda: tiny(attention="eager"), "model.layers.1.self_attn", {}, "must see the attention weights"),
        (tiny, "model", {}, "must see the cache"),
    ],
)
def test_what_the_kernels_lack_steps_down(model, name, options, cause):
    models = pair(model())
    for each in models:
        each.get_submodule(name).register_forward_hook(lambda *_: None, **options)
    check(*models, "cache", **batch(9, 4))
    assert cause in hf_paged.stats(models[1]).reason


def test_a_hook_on_every_module_and_one_of_pruning_step_down():
    models = pair()
    with nn.modules.module.register_module_forward_hook(lambda *_: None):
        check(*models, "cache", **batch(9, 4))
    for model in models:
        prune.l1_unstructured(model.model.layers[0].mlp.up_proj, "weight", 0.5)
    for _ in range(3):
        check(*models, "cache", **batch(9, 4))
    assert hf_paged.stats(models[1]).probes == 1


def test_an_error_of_a_hook_is_raised_as_it_is_and_once():
    calls = []

    def fail(module, args, output):
        calls.append(output.shape[1])
        if len(calls) == 3:
            raise RuntimeError("mine")

    stock, paged = pair()
    with paged.model.layers[1].mlp.register_forward_hook(fail), pytest.raises(RuntimeError, match=r"^mine$"):
        paged.generate(**batch(9, 4), max_new_tokens=5)
    assert calls == [9, 1, 1]
    check(stock, paged, **batch(9, 4))


def changing_for_a_moment(model, change):
    """The first layer's hook changes the last layer, and the hook on the head undoes that."""
    undo = []
    model.model.layers[0].register_forward_hook(lambda *_: undo.append(change(model.model.layers[-1])))
    model.lm_head.register_forward_hook(lambda *_: (undo.pop()(), None)[1])


def setting(owner, name, value):
    old = getattr(owner, name)
    setattr(owner, name, value)
    return lambda: setattr(owner, name, old)


@pytest.mark.parametrize(
    "change",
    [
        lambda layer: layer.mlp.register_forward_hook(steer).remove,
        lambda layer: setting(layer.input_layernorm, "variance_epsilon", 5.0),
        lambda layer: setting(layer.mlp.up_proj.weight, "data", -layer.mlp.up_proj.weight.data),
        lambda layer: setting(layer.mlp.down_proj, "bias", nn.Parameter(VECTOR)),
        lambda layer: setting(layer.mlp, "act_fn", nn.Tanh()),
        lambda layer: layer.mlp.up_proj.weight.data.neg_().neg_,
    ],
    ids=["a hook", "an attribute", "a weight", "a bias", "a module", "a weight's values"],
)
def test_a_hook_may_change_the_model_within_a_step(change):
    models = pair(tiny(num_hidden_layers=3))
    for model in models:
        changing_for_a_moment(model, change)
    check(*models, "lockstep", **batch(9, 4), **SCORED)


def test_a_hook_that_changes_the_attention_within_a_step_gets_an_error():
    stock, paged = pair()
    for model in (stock, paged):
        changing_for_a_moment(model, lambda layer: setting(layer.self_attn, "scaling", 1.0))
    with pytest.raises(hf_paged.PagedError, match="route='cache'"):
        paged.generate(**batch(9, 4), max_new_tokens=3)
    check(stock, hf_paged.enable(paged, route="cache"), "cache", **batch(9, 4))


def test_what_a_hook_keeps_on_its_module_costs_no_probe():
    def keep(module, args, output):
        module.captured, module.times = output, getattr(module, "times", 0) + 1

    stock, paged = with_hook(keep)
    for _ in range(3):
        check(stock, paged, "lockstep", **batch(9, 4), **SCORED)
    assert_same(paged.model.layers[0].captured, stock.model.layers[0].captured)
    assert (paged.model.layers[0].times, hf_paged.stats(paged).probes) == (stock.model.layers[0].times, 1)


def test_a_hook_may_run_the_model_and_keep_state_in_its_context():
    depth, models = contextvars.ContextVar("depth", default=0), pair()
    counts = []
    for model in models:

        def lens(module, args, output, model=model):
            if depth.set(depth.get() + 1).old_value != -1 and output.shape[0] == 2:
                inner = model.generate(**batch(3), max_new_tokens=2, eos_token_id=999)
                return output + model(inner).logits[0, -1, :32] + model.lm_head(output)[..., :32]

        model.model.layers[0].register_forward_hook(lens)
        depth.set(0)
        counts.append((model.generate(**batch(9, 4), max_new_tokens=4, **SCORED), depth.get()))
    assert_route(models[1], "lockstep")
    assert_same(counts[1][0], counts[0][0])
    assert counts[0][1] == counts[1][1]


def test_threads_see_their_own_batches():
    def by_size(module, args, output):
        return output + VECTOR * len(output)

    stock, paged = with_hook(by_size)

    def run(model, rows):
        return model.generate(**batch(*range(3, 3 + rows)), max_new_tokens=20, **SCORED)

    with ThreadPoolExecutor(3) as threads:
        for rows, actual in enumerate(threads.map(run, [paged] * 3, (1, 2, 3)), 1):
            assert_same(actual, run(stock, rows))
    assert hf_paged.stats(paged).steps == 3 * 19


@pytest.mark.parametrize("family", ["llama", "mistral", "lfm2", "mamba2"])
def test_a_hand_written_loop(family):
    model = tiny(family, **FAMILIES[family]) if family in FAMILIES else sweep.shrink(family)[0]
    if cache_argument(model) != CACHE:
        pytest.skip("in this Transformers the model has a name of its own for its cache")
    both = Both(*with_hook(lambda *a: a[2] * 1.5, f"{model.base_model_prefix}.layers.0", model))
    for length in (9, 1, 1, 3, 1):
        both.feed(2, length)
    both.do("reorder_cache", torch.tensor([1, 1, 0]))
    both.feed(3, 1, output_hidden_states=True)
    restored = pickle.loads(pickle.dumps(both.caches[1]))
    both.feed(3, 1)
    both.caches[1] = copy.deepcopy(both.caches[1])
    both.feed(3, 1)
    assert_route(both.models[1], "lockstep")
    assert hf_paged.stats(both.models[1]).steps == 6
    assert (type(restored), restored.get_seq_length()) == (DynamicCache, 16)
    for expected, actual in zip(*(cache.layers for cache in both.caches), strict=True):
        if hasattr(expected, "keys"):
            assert_same((actual.keys, actual.values), (expected.keys, expected.values))


def test_a_second_turn_over_the_returned_cache():
    models, turns = with_hook(), []
    for model in models:
        first = model.generate(**batch(9, 4), max_new_tokens=4, **SCORED)
        ids = torch.cat([first.sequences, batch(3, 3, seed=1)["input_ids"]], 1)
        mask = torch.cat([batch(9, 4)["attention_mask"], torch.ones(2, 7, dtype=torch.long)], 1)
        turns.append(model.generate(ids, attention_mask=mask, max_new_tokens=4, **{CACHE: first[CACHE]}, **SCORED))
    assert_same(turns[1], turns[0])
    assert_route(models[1], "lockstep")


def test_a_kept_cache_makes_room_and_a_batch_that_cannot_fit_says_so():
    stock, paged = with_hook(max_kv_memory=16 * 1024)
    kept = [model.generate(**batch(30), max_new_tokens=9, **SCORED) for model in (stock, paged)]
    check(stock, paged, "lockstep", **batch(40), **SCORED)
    more = [
        m.generate(o.sequences, max_new_tokens=3, **{CACHE: o[CACHE]})
        for m, o in zip((stock, paged), kept, strict=True)
    ]
    assert_same(more[1], more[0])
    with pytest.raises(hf_paged.CapacityError, match="max_kv_memory"):
        paged.generate(**batch(40, 40), max_new_tokens=3)


def test_gradients_reach_a_steering_vector():
    vector = VECTOR.clone().requires_grad_()
    _, paged = with_hook(lambda *a: a[2] + vector)
    cache = hf_paged.PagedCache(paged.requires_grad_(False))
    with torch.no_grad():
        paged(**batch(9), **{CACHE: cache})
    paged(batch(1)["input_ids"], **{CACHE: cache}).logits.sum().backward()
    assert vector.grad.any()


class Steered(nn.Module):
    def __init__(self, layer, strength):
        super().__init__()
        self.layer, self.strength, self.vector = layer, strength, VECTOR.clone()

    def forward(self, *args, **kwargs):
        return self.layer(*args, **kwargs) + self.strength * self.vector


@pytest.mark.parametrize(
    "change",
    [
        lambda layers, value: setattr(layers[0], "strength", value),
        lambda layers, value: layers[0].vector.fill_(value),
        lambda layers, value: layers.__setitem__(0, Steered(layers[0].layer, value)),
    ],
    ids=["an attribute", "in place", "a new wrapper"],
)
def test_a_wrapper_that_keeps_changing_is_probed_again_only_once_it_has_settled(change, monkeypatch):
    monkeypatch.setattr(structure, "SETTLED_CALLS", 2)
    model = tiny()
    model.model.layers[0] = Steered(model.model.layers[0], 1.0)
    models = pair(model)
    for step in range(5):
        for each in models:
            change(each.model.layers, step * 0.3)
        check(*models, "lockstep" if step else "continuous", **batch(9, 4))
    assert hf_paged.stats(models[1]).probes == 2
    check(*models, "lockstep", **batch(9, 4), **SCORED)
    check(*models, "continuous", **batch(9, 4))


def shapes_seen(model):
    shapes = []
    model.model.norm.register_forward_hook(lambda *a: shapes.append(tuple(a[2].shape[:2])))
    return shapes


@pytest.mark.parametrize(
    "more", [{}, {"num_return_sequences": 2}, {"num_beams": 2}, {"presence_penalty": 1.0}], ids=str
)
def test_a_text_generator_batches_rows_with_seeds_and_logprobs(more):
    _, paged = with_hook(model=text_model())
    generator = TextGenerator(paged, byte_tokenizer(), max_new_tokens=6, do_sample=True, logprobs=2, **more)
    seeds, shapes = [{"seed": seed} for seed in range(len(TEXTS))], shapes_seen(paged)
    together = generator.generate(TEXTS, seeds)
    assert_route(paged, "lockstep")
    assert {rows for rows, _ in shapes} == {len(TEXTS) * more.get("num_return_sequences", more.get("num_beams", 1))}
    for text, seed, actual in zip(TEXTS, seeds, together, strict=True):
        (expected,) = generator.generate([text], [seed])
        for ours, theirs in zip(
            *([each] if hasattr(each, "text") else each for each in (actual, expected)), strict=True
        ):
            assert ours.token_ids == theirs.token_ids
            assert ours.logprobs == pytest.approx(theirs.logprobs, abs=1e-3)


def test_score_batches_and_each_row_ends_in_the_last_column():
    def at_the_end(module, args, output):
        output[:, -1] += VECTOR

    _, paged = with_hook(at_the_end, model=text_model())
    generator, shapes = TextGenerator(paged, byte_tokenizer()), shapes_seen(paged)
    contexts, endings = ["the first context", "the second one", "another context"], [" one", " and two", " 3"]
    together = generator.score(contexts, endings)
    assert shapes == [(2, 21), (1, 16)]
    for context, ending, actual in zip(contexts, endings, together, strict=True):
        assert actual.token_logprobs == pytest.approx(generator.score(context, ending).token_logprobs, abs=1e-3)


def test_a_pipeline_shows_a_hook_the_batches_of_stock():
    results = []
    for model in (models := with_hook(model=text_model())):
        pipe, shapes = pipeline("text-generation", model, tokenizer=byte_tokenizer(pad=True)), shapes_seen(model)
        results.append((pipe(TEXTS, batch_size=3, max_new_tokens=4, do_sample=False), shapes))
    assert results[0] == results[1]
    assert_route(models[1], "lockstep")


def test_hidden_states_that_the_config_asks_for_come_once():
    stock, paged = pair(tiny(output_hidden_states=True))
    check(stock, paged, "lockstep", **batch(5, 9), return_dict_in_generate=True, output_hidden_states=True)
    assert len(paged(**batch(5)).hidden_states) == 3


def test_a_hook_may_be_the_first_to_ask_for_hidden_states():
    models, lengths = pair(), []
    for model in models:

        def ask(module, args, output, model=model):
            if output.shape[1] == 9:
                lengths.append(len(model(**batch(2), output_hidden_states=True).hidden_states))

        model.model.embed_tokens.register_forward_hook(ask)
    check(*models, "lockstep", **batch(5, 9), return_dict_in_generate=True, output_hidden_states=True)
    assert lengths == [3, 3]


def test_a_first_call_under_autocast_shows_a_hook_nothing_else():
    _, paged = pair()
    shapes = shapes_seen(paged)
    with torch.autocast("cpu", torch.bfloat16):
        paged.generate(**batch(5, 9), max_new_tokens=2, eos_token_id=None)
    assert_route(paged, "lockstep")
    assert shapes == [(2, 9), (2, 1)]


def test_a_removed_hook_is_let_go_with_what_it_has_captured():
    _, paged = pair()
    captured = []
    with paged.model.layers[0].mlp.register_forward_hook(lambda *shown, kept=captured: kept.append(shown[2])):
        paged.generate(**batch(5), max_new_tokens=2)
    assert_route(paged, "lockstep")
    last = weakref.ref(captured[-1])
    del captured
    gc.collect()
    assert last() is None


def test_a_hook_that_is_given_the_mask_of_tokens_steps_down():
    model = tiny("opt", word_embed_proj_dim=32, ffn_dim=48, init_std=0.3)
    check(*with_hook(lambda *_: None, "model.decoder.embed_positions", model), "cache", **batch(5, 9))


class Moody(Steered):
    trick = None

    def forward(self, *args, **kwargs):
        if self.trick:
            kwargs["attention_mask"] = None if self.trick == "drop" else kwargs["attention_mask"].clone()
        output = super().forward(*args, **kwargs)
        if "patch" in vars(self):
            output = output + self.patch
            del self.patch
        return output


def changing_wrappers():
    model = tiny()
    model.model.layers[0] = Moody(model.model.layers[0], 1.0)
    models = pair(model)
    for step in range(3):
        for each in models:
            each.model.layers[0].note = step
        check(*models, "lockstep" if step else "continuous", **batch(9, 4))
    return models


def test_a_changing_wrapper_may_delete_an_attribute():
    models = changing_wrappers()
    for each in models:
        each.model.layers[0].patch = 3 * VECTOR
    check(*models, "lockstep", **batch(9, 4), **SCORED)


@pytest.mark.parametrize("trick", ["drop", "clone"])
def test_a_changing_wrapper_that_starts_to_meddle_with_the_mask_is_refused(trick):
    _, paged = changing_wrappers()
    paged.model.layers[0].trick = trick
    with pytest.raises(hf_paged.PagedError, match="route='cache'"):
        paged.generate(**batch(9, 4), max_new_tokens=3)
