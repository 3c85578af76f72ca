"""A user's code runs as written: on the kernels if it computes token by token, and down a route otherwise."""

import argparse
import array
import collections
import contextlib
import cProfile
import functools
import gc
import inspect
import logging
import pstats
import queue
import sys
import threading
import types
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch
import transformers
import typing_extensions
from accelerate.hooks import ModelHook, add_hook_to_module
from torch import nn
from torch.overrides import TorchFunctionMode
from transformers import AttentionInterface, AttentionMaskInterface, masking_utils
from transformers.cache_utils import DynamicLayer
from transformers.integrations import moe, sdpa_attention
from transformers.models.llama import modeling_llama

import hf_paged
from hf_paged.patches.guard import structure
from hf_paged.patches.model.tokens import ordinary_tokens
from tests.support.models import another_thread, assert_route, batch, check, padded, pair, prompts, tiny

SCORED = {"return_dict_in_generate": True, "output_logits": True}
LONG = batch(90, 9)
VECTOR = torch.randn(32, generator=torch.Generator().manual_seed(0)) * 3


def check_on_kernels(stock, paged):
    check(stock, paged, **LONG)
    return check(stock, paged, "lockstep", **LONG, **SCORED).sequences


class Wrapper(nn.Module):
    def __init__(self, inner, edit):
        super().__init__()
        self.inner, self.edit = inner, edit

    def forward(self, *args, **kwargs):
        return self.edit(self, self.inner(*args, **kwargs))


def wrapped(edit):
    model = tiny()
    model.model.layers[0] = Wrapper(model.model.layers[0], edit)
    return model


def best_keys(module, query, key, value, attention_mask, scaling, **_):
    key, value = (states.repeat_interleave(query.shape[1] // key.shape[1], 1) for states in (key, value))
    scores = query @ key.mT * scaling
    causal = torch.ones(scores.shape[-2:], dtype=torch.bool).tril(key.shape[2] - query.shape[2])
    scores = scores.masked_fill(~(causal if attention_mask is None else attention_mask), -1e30)
    least = scores.topk(min(16, key.shape[2])).values[..., -1:]
    return (scores.masked_fill(scores < least, -1e30).softmax(-1) @ value).transpose(1, 2), None


def short_sighted_mask(**arguments):
    causal = arguments.pop("mask_function")
    arguments["allow_is_causal_skip"] = False
    return masking_utils.sdpa_mask(**arguments, mask_function=lambda b, h, q, k: causal(b, h, q, k) & (q - k < 30))


def clipping(function):
    def clipped(query, key, value, *args, **kwargs):
        return function(query, key, value.clamp(max=1e4 if key.shape[2] < 30 else 0.5), *args, **kwargs)

    return clipped


@pytest.mark.sweep
@pytest.mark.parametrize("how", ["a new name", "sdpa's name", "a mask", "a helper", "torch's function"])
@pytest.mark.parametrize("enable_first", [False, True])
def test_attention_of_the_users_own(how, enable_first, monkeypatch):
    models = pair() if enable_first else (tiny(), tiny())
    dense = models[0].generate(**LONG, max_new_tokens=12)
    if how == "a new name":
        monkeypatch.setitem(AttentionInterface._global_mapping, "best_keys", best_keys)
        monkeypatch.setitem(AttentionMaskInterface._global_mapping, "best_keys", masking_utils.sdpa_mask)
        for model in models:
            model.set_attn_implementation("best_keys")
    elif how == "sdpa's name":
        monkeypatch.setitem(transformers.modeling_utils.ALL_ATTENTION_FUNCTIONS._local_mapping, "sdpa", best_keys)
    elif how == "a mask":
        monkeypatch.setitem(AttentionMaskInterface._global_mapping, "sdpa", short_sighted_mask)
    elif how == "a helper":
        repeat = sdpa_attention.repeat_kv
        monkeypatch.setattr(sdpa_attention, "repeat_kv", lambda x, n: repeat(x, n) * (1 if x.shape[2] < 30 else -1))
    else:
        monkeypatch.setattr(
            nn.functional, "scaled_dot_product_attention", clipping(nn.functional.scaled_dot_product_attention)
        )
    if not enable_first:
        hf_paged.enable(models[1])
    assert not torch.equal(check(*models, "cache", **LONG), dense)


def test_experts_of_the_users_own(monkeypatch):
    scale = SimpleNamespace(value=1.0)

    def experts(module, x, *routing):
        return moe.batched_mm_experts_forward(module, x, *routing) * scale.value

    monkeypatch.setitem(moe.ExpertsInterface._global_mapping, "scaled", experts)
    model = tiny("mixtral", num_local_experts=2, num_experts_per_tok=1)
    model.config._experts_implementation_internal = "scaled"
    models = pair(model)
    before, scale.value = check_on_kernels(*models), -2.0
    assert not torch.equal(check_on_kernels(*models), before)


def test_a_built_in_experts_function_that_is_replaced_after_a_call(monkeypatch):
    models = pair(tiny("mixtral", num_local_experts=2, num_experts_per_tok=1))
    before, table = check_on_kernels(*models), moe.ExpertsInterface._global_mapping
    for name, function in list(table.items()):
        monkeypatch.setitem(table, name, lambda *arguments, function=function: -2 * function(*arguments))
    assert not torch.equal(check_on_kernels(*models), before)


def test_a_subclass_that_prepares_its_own_inputs():
    class Restarting(transformers.LlamaForCausalLM):
        def prepare_inputs_for_generation(self, input_ids, **kwargs):
            inputs = super().prepare_inputs_for_generation(input_ids, **kwargs)
            places = torch.arange(input_ids.shape[1])
            starts = (places * (input_ids == 96)).cummax(1).values
            return inputs | {"position_ids": (places - starts)[:, -inputs["input_ids"].shape[1] :]}

    model, inputs = tiny(), padded([[*prompts(9)[0], 96, *prompts(5)[0]]])
    model.__class__ = Restarting
    stock, paged = pair(model)
    assert not torch.equal(check(stock, paged, "stock", **inputs), tiny().generate(**inputs, max_new_tokens=12))
    assert "Restarting.prepare_inputs_for_generation" in hf_paged.stats(paged).reason


def passing(function, edit):
    @functools.wraps(function)
    def patched(*args, **kwargs):
        return edit(function(*args, **kwargs))

    return patched


STEPPING_DOWN = {
    "the loop": (transformers.GenerationMixin, "_sample", lambda ids: ids.flip(1), "stock"),
    "the cache": (DynamicLayer, "update", lambda kv: (kv[0], kv[1].round()), "stock"),
    "a processor": (transformers.RepetitionPenaltyLogitsProcessor, "__call__", lambda s: s.roll(1), "lockstep"),
    "their list": (transformers.LogitsProcessorList, "__call__", lambda s: s.roll(1), "cache"),
    "a criterion": (transformers.EosTokenCriteria, "__call__", torch.logical_not, "lockstep"),
}


@pytest.mark.sweep
@pytest.mark.parametrize("what", STEPPING_DOWN)
def test_patches_of_generation_itself(what, monkeypatch):
    models, (owner, name, edit, route) = pair(), STEPPING_DOWN[what]
    before = check(*models, **batch(9, 4), repetition_penalty=1.3)
    monkeypatch.setattr(owner, name, passing(getattr(owner, name), edit))
    after = check(*models, route, **batch(9, 4), repetition_penalty=1.3)
    assert after.tolist() != before.tolist()


STRENGTH = 0.0


def steering(where):
    """An edit of hidden states, and a function that sets how strong it is."""
    space, table, tensor, strength = SimpleNamespace(vector=0 * VECTOR), {"a": [0.0]}, 0 * VECTOR, 0.0
    hidden = collections.UserDict(value=0.0)  # no inventory looks inside this

    def set_closure(value):
        nonlocal strength
        strength = value

    return {
        "a namespace": (lambda _, x: x + space.vector, lambda value: setattr(space, "vector", value * VECTOR)),
        "a dict": (lambda _, x: x + table["a"][0] * VECTOR, lambda value: table["a"].__setitem__(0, value)),
        "a tensor": (lambda _, x: x + tensor, lambda value: tensor.data.copy_(value * VECTOR)),
        "a closure": (lambda _, x: x + strength * VECTOR, set_closure),
        "a global": (lambda _, x: x + STRENGTH * VECTOR, lambda value: globals().update(STRENGTH=value)),
        "out of sight": (lambda _, x: x + hidden["value"] * VECTOR, lambda value: hidden.update(value=value)),
        "rare tokens": (
            lambda _, x: x + (x[..., :1] > 9) * space.vector,
            lambda value: setattr(space, "vector", value * VECTOR),
        ),
    }[where]


@pytest.mark.sweep
@pytest.mark.parametrize(
    "where", ["a namespace", "a dict", "a tensor", "a closure", "a global", "out of sight", "rare tokens"]
)
def test_steering_whose_strength_changes_between_calls(where, monkeypatch):
    monkeypatch.setattr(structure, "SETTLED_CALLS", 0)  # so that each strength gets the prefix cache
    edit, set_strength = steering(where)
    stock, paged, outputs = wrapped(edit), hf_paged.enable(wrapped(edit), block_size=4), []
    for strength in (0.0, 3.0, 0.0):
        set_strength(strength)
        cached = hf_paged.stats(paged).cached_tokens
        outputs.append(check_on_kernels(stock, paged).tolist())
        assert hf_paged.stats(paged).cached_tokens > cached  # by the second call of the same strength
    assert outputs[0] == outputs[2] != outputs[1]


@pytest.mark.parametrize("where", ["a tensor", "out of sight"])
def test_steering_that_keeps_changing_where_only_a_trial_forward_shows_it(where):
    edit, set_strength = steering(where)
    stock, paged, outputs = wrapped(edit), hf_paged.enable(wrapped(edit), block_size=4), set()
    for strength, route in [(0.0, "continuous"), (3.0, "continuous"), (-2.0, "lockstep"), (1.0, "lockstep")]:
        set_strength(strength)
        outputs.add(str(check(stock, paged, route, **LONG).tolist()))
    assert len(outputs) == 4
    assert hf_paged.stats(paged).probes == 2


class PerToken(nn.Module):
    def __init__(self, inner, holder, table_of):
        super().__init__()
        self.inner, self.weight, self.holder, self.table_of = inner, inner.weight, holder, table_of

    def forward(self, ids):
        return self.inner(ids) * torch.as_tensor(self.table_of(self.holder))[ids][..., None]


TABLES = {
    "a long list": (lambda: [1.0] * 5000, lambda holder: holder),
    "an array": (lambda: array.array("f", [1.0] * 500), lambda holder: holder),
    "a library's object": (lambda: argparse.Namespace(table=torch.ones(500)), lambda holder: holder.table),
    "deep down": (lambda: [[[[[[[[1.0] * 500]]]]]]], lambda holder: holder[0][0][0][0][0][0][0]),
    "no pickle": (lambda: argparse.Namespace(table=[1.0] * 500, f=lambda: 0), lambda holder: holder.table),
}


@pytest.mark.parametrize("kind", TABLES)
def test_a_table_that_is_edited_where_no_trial_token_looks(kind):
    (make, table_of), stock, paged = TABLES[kind], tiny(), tiny()
    for model in (stock, paged):
        model.model.embed_tokens = PerToken(model.model.embed_tokens, make(), table_of).eval()
    inputs, trial = batch(40), ordinary_tokens(stock, 4).tolist()
    first = check(stock, hf_paged.enable(paged), **inputs)
    check(stock, paged, **inputs)
    assert hf_paged.stats(paged).cached_tokens == (0 if kind == "no pickle" else 32)
    for model in (stock, paged):
        for token in set(inputs["input_ids"][0, :20].tolist()) - set(trial):
            table_of(model.model.embed_tokens.holder)[token] = -3.0
    assert not torch.equal(check(stock, paged, **inputs), first)


def keep_last(wrapper, x):
    wrapper.last = x
    return x


def counting():
    count = 0

    def edit(_, x):
        nonlocal count
        count += 1
        return x

    return edit, lambda _: count


def queueing():
    items = queue.Queue()
    return lambda _, x: [items.put(x), x][1], lambda _: items.qsize()


def recording(store, add):
    return lambda _, x: [add(store, x), x][1], lambda _: list(store)


SIDE_EFFECTS = {
    "an attribute": lambda: (keep_last, lambda wrapper: getattr(wrapper, "last", torch.zeros(())).tolist()),
    "a closure": counting,
    "a list": lambda: recording([], lambda store, x: store.append(x.shape)),
    "a long list": lambda: recording([0] * 5000, lambda store, x: store.append(x.shape)),
    "a queue": queueing,
    "a mock": lambda: (spy := mock.Mock(side_effect=lambda _, x: x), lambda _: spy.call_count),
    "a tensor": lambda: recording(torch.zeros(1), lambda store, x: store.add_(x.shape[1])),
}


@pytest.mark.sweep
@pytest.mark.parametrize("company", [contextlib.nullcontext, another_thread])
@pytest.mark.parametrize("effect", SIDE_EFFECTS)
def test_code_with_side_effects_leaves_what_it_leaves_in_stock(effect, company):
    (stock_edit, stock_read), (edit, read) = SIDE_EFFECTS[effect](), SIDE_EFFECTS[effect]()
    with company():
        stock, paged = wrapped(stock_edit), hf_paged.enable(wrapped(edit))
    for _ in range(3):
        assert read(paged.model.layers[0]) == stock_read(stock.model.layers[0])
        check(stock, paged, "cache", **batch(9, 4), max_new_tokens=3)


def test_code_that_prints_is_not_run_by_the_probe(capsys):
    stock, paged = pair(wrapped(lambda _, x: print(tuple(x.shape)) or x))
    check(stock, paged, "cache", **batch(9, 4), max_new_tokens=2)
    assert capsys.readouterr().out == "(2, 9, 32)\n(2, 1, 32)\n" * 2


def test_code_that_logs_steps_down_only_if_its_log_is_on(caplog):
    logger = logging.getLogger("activations")
    model = wrapped(lambda _, x: logger.info("%d", len(x)) or x)
    check(*pair(model), **batch(9, 4))
    with caplog.at_level(logging.INFO, "activations"):
        check(*pair(model), "cache", **batch(9, 4), max_new_tokens=2)
    assert [record.message for record in caplog.records if record.name == "activations"] == ["2"] * 4


def test_code_that_reads_its_threads_own_state():
    local = threading.local()
    check(*pair(wrapped(lambda _, x: x + getattr(local, "strength", 0.0) * VECTOR)), "cache", **batch(9, 4))


def guarded(_, x):
    assert x.isfinite().all()
    assert x.shape == (len(x), x.shape[1], 32)
    return x.nan_to_num() if x.isnan().any() else x * 2


def test_checks_of_shapes_and_for_nan_stay_on_the_kernels():
    check_on_kernels(*pair(wrapped(guarded)))


@pytest.mark.sweep
@pytest.mark.parametrize("name", ["model", "model.layers.0", "model.layers.1.self_attn", "model.embed_tokens"])
def test_a_wrapper_that_closes_over_the_old_forward(name):
    def wrap(module):
        old = module.forward
        module.forward = lambda *args, **kwargs: old(*args, **kwargs)

    models = pair()
    for model in models:
        wrap(model.get_submodule(name))
    check_on_kernels(*models)


def test_a_wrapper_around_the_embeddings():
    model = tiny()
    model.model.embed_tokens = Wrapper(model.model.embed_tokens, lambda _, x: x + VECTOR)
    check_on_kernels(*pair(model))


def add_at(place):
    def edit(_, x):
        x = x.clone()
        x[:, place] += 1e-4 * VECTOR
        return x

    return edit


# None of these shows in the numbers of a short probe.
NOT_PER_TOKEN = {
    "the last token": add_at(-1),
    "from a place on": add_at(slice(50, None)),
    "up to a place": add_at(slice(None, 50)),
    "the last tokens": add_at(slice(-16, None)),
    "past a length": lambda _, x: x + VECTOR if x.shape[1] > 20 else x,
    "at a length": lambda _, x: x + VECTOR if x.size(1) == 90 else x,
    "a bound of the length": lambda wrapper, x: add_at(slice(min(16, x.shape[1])))(wrapper, x),
    "a mask of places": lambda _, x: x + (torch.arange(x.shape[1]) >= 20)[:, None] * VECTOR,
    "a gate on the mean": lambda _, x: x + (x.mean(1, keepdim=True) > 99) * VECTOR,
    "noise from NumPy": lambda _, x: x + 0 * np.random.rand(),
    "prompts alone": lambda _, x: x + 1e-4 if x.shape[1] > 1 else x,
    "a mean behind a gate of zero": lambda _, x: x + 0 * x.mean(1, keepdim=True),
    "the token before": lambda _, x: x + 1e-5 * x.roll(1, 1),
    "noise": lambda _, x: x + 1e-6 * torch.randn_like(x),
}


@pytest.mark.sweep
@pytest.mark.parametrize("edit", NOT_PER_TOKEN)
def test_code_that_does_not_go_token_by_token(edit):
    np.random.seed(0)
    stock, state = wrapped(NOT_PER_TOKEN[edit]).eval(), torch.get_rng_state()
    _, paged = pair(stock)
    assert torch.equal(torch.get_rng_state(), state)
    assert np.random.rand() == np.random.RandomState(0).rand()
    check(stock, paged, "cache", **LONG, **SCORED)


def test_a_forward_that_counts_tokens():
    class Counting(transformers.LlamaModel):
        def forward(self, input_ids, position_ids, **arguments):
            return super().forward(input_ids, position_ids=position_ids + 9 * (input_ids == 96).cumsum(1), **arguments)

    model = tiny()
    model.model.__class__ = Counting
    check(*pair(model), "cache", **padded([[5, 96, 7, 8], [9, 10]]))


def remote_llama(monkeypatch):
    """Llama's own source, as a model hub's code is loaded."""
    module = types.ModuleType("transformers_modules.remote.modeling")
    module.__package__, module.__file__ = modeling_llama.__package__, modeling_llama.__file__
    monkeypatch.setitem(sys.modules, module.__name__, module)
    exec(compile(inspect.getsource(modeling_llama), module.__file__, "exec"), vars(module))
    model = module.LlamaForCausalLM(tiny().config).eval()
    model.load_state_dict(tiny().state_dict())
    return model


def test_remote_code_stays_on_the_kernels(monkeypatch):
    stock, paged = pair(remote_llama(monkeypatch))
    assert check_on_kernels(stock, paged).tolist() == check_on_kernels(*pair()).tolist()
    assert hf_paged.stats(paged).cached_tokens


class FusedSwiGLU(torch.autograd.Function):
    @staticmethod
    def forward(ctx, gate, up):
        ctx.shape = gate.shape
        return (gate * gate.sigmoid()).mul_(up)


def swiglu(self, x):
    return self.down_proj(FusedSwiGLU.apply(self.gate_proj(x), self.up_proj(x)))


def model_forward(self, input_ids=None, attention_mask=None, position_ids=None, logits_to_keep=0, **arguments):
    output = self.model(input_ids=input_ids, attention_mask=attention_mask, position_ids=position_ids, **arguments)
    kept = slice(-logits_to_keep, None) if isinstance(logits_to_keep, int) else logits_to_keep
    fields = {name: value for name, value in output.items() if name != "last_hidden_state"}
    logits = 2 * self.lm_head(output.last_hidden_state[:, kept, :])
    return transformers.modeling_outputs.CausalLMOutputWithPast(logits=logits, **fields)


@pytest.mark.parametrize("target", ["classes", "instances"])
def test_patches_in_ligers_style_stay_on_the_kernels(target, monkeypatch):
    models = tiny(), tiny()
    if target == "classes":
        monkeypatch.setattr(modeling_llama.LlamaMLP, "forward", swiglu)
        monkeypatch.setattr(modeling_llama.LlamaForCausalLM, "forward", model_forward)
    for model in models if target == "instances" else ():
        model.forward = types.MethodType(model_forward, model)
        for layer in model.model.layers:
            layer.mlp.forward = types.MethodType(swiglu, layer.mlp)
    check_on_kernels(models[0], hf_paged.enable(models[1]))


def test_a_wrapper_around_our_forward_acts_once():
    def doubled(output):
        return type(output)(**{**output, "logits": output.logits * 2})

    models = pair()
    for model in models:
        model.forward = passing(model.forward, doubled)
    check(*models, **batch(9, 4), repetition_penalty=1.3)
    check(*models, "cache", **batch(9, 4), **SCORED)


def test_a_hook_of_accelerates_kind():
    class Steering(ModelHook):
        strength = 0.0

        def post_forward(self, module, output):
            return output + self.strength * VECTOR

    models, hook = pair(), Steering()
    for model in models:
        add_hook_to_module(model.model.layers[0].mlp, hook)
    before, hook.strength = check_on_kernels(*models), 2.0
    assert not torch.equal(check_on_kernels(*models), before)


def test_a_hook_that_claims_to_be_a_librarys():
    models = pair()
    for model in models:
        hook = functools.wraps(transformers.PreTrainedModel.get_decoder)(lambda module, args, output: output * 2)
        model.model.layers[0].mlp.register_forward_hook(hook)
    check(*models, "lockstep", **batch(9, 4))


def test_a_librarys_own_hook_within_a_block_runs():
    models = pair()
    check_on_kernels(*models)
    hook = types.FunctionType(passing.__code__.replace(), vars(transformers.modeling_utils))  # only its globals count
    hook.__code__ = (lambda module, args, output: output * 3).__code__
    for model in models:
        model.model.layers[0].self_attn.v_proj.register_forward_hook(hook)
    check_on_kernels(*models)


def test_the_collectors_callbacks_and_a_profiler_are_no_part_of_a_model():
    phases, thresholds = [], gc.get_threshold()
    gc.callbacks.append(lambda phase, _: phases.append(phase))
    gc.set_threshold(50)
    try:
        with cProfile.Profile() as profiler:
            check(*pair(), **batch(9, 4))
    finally:
        gc.callbacks.pop()
        gc.set_threshold(*thresholds)
    assert phases
    assert gc.isenabled()
    assert "assert_route" in {name for _, _, name in pstats.Stats(profiler).stats}


def test_a_torch_function_mode():
    class Relu(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            return args[0].relu() if func is nn.functional.silu else func(*args, **(kwargs or {}))

    models = pair()
    before = check(*models, **batch(21))
    with Relu():
        assert not torch.equal(check(*models, "stock", **batch(21)), before)
    with torch.device("cpu"):
        assert torch.equal(check(*models, **batch(21)), before)


def compile_forward(model, backend):
    model.forward = torch.compile(model.forward, backend=backend, fullgraph=True)


def compile_layers(model, backend):
    model.model.layers[0] = torch.compile(model.model.layers[0], backend=backend)
    model.model.layers[1].compile(backend=backend)


COMPILES = {
    "forward": compile_forward,
    "module": lambda model, backend: model.compile(backend=backend),
    "layers": compile_layers,
    "generate": lambda model, backend: setattr(model, "generate", torch.compile(model.generate, backend=backend)),
}


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("what", "enable_first"), [*((what, first) for what in list(COMPILES)[:3] for first in (0, 1)), ("generate", 1)]
)
def test_compile_never_traces_our_code(what, enable_first):
    torch.compiler.reset()
    graphs, stock, paged = [], tiny(), hf_paged.enable(tiny()) if enable_first else tiny()
    COMPILES[what](paged, lambda graph, _: graphs.append(graph) or graph.forward)
    check_on_kernels(stock, paged if enable_first else hf_paged.enable(paged))
    assert not graphs
    if what == "forward":
        check(stock, paged, "stock", **padded(prompts(4, 3), "right"), max_new_tokens=1)
        assert graphs
        assert_route(paged, "stock")


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_librarys_decorator_does_not_hide_code_that_picks_tokens_by_place():
    @typing_extensions.deprecated("old")
    def steer(x):
        x = x.clone()
        x[:, 50:] *= -3
        return x

    class Steered(torch.nn.Sequential):
        def forward(self, x):
            return steer(self[0](x))

    model = tiny()
    model.model.layers[0].mlp = Steered(model.model.layers[0].mlp).eval()
    check(*pair(model), "cache", None, **batch(30, 30, 30), max_new_tokens=4)


@pytest.mark.parametrize("held_in", ["a closure", "a partial", "an object"])
def test_a_lambda_as_the_forward_of_a_decoder_layer(held_in):
    def replace_forward(layer):
        old, holder = layer.forward, SimpleNamespace(old=layer.forward)
        if held_in == "a closure":
            layer.forward = lambda *args, **kwargs: old(*args, **kwargs) * 1.5
        elif held_in == "a partial":
            layer.forward = functools.partial(old)
        else:
            layer.forward = lambda *args, **kwargs: holder.old(*args, **kwargs) * 1.5

    stock, paged = pair()
    for model in (stock, paged):
        replace_forward(model.model.layers[0])
    check(stock, paged, "cache" if held_in == "an object" else "continuous", **LONG)
    assert held_in != "an object" or "<lambda> reaches a module or its old forward" in hf_paged.stats(paged).reason
