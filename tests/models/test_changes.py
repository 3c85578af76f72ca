"""A model that changes between calls, or within one, gives what a stock copy with the same changes gives."""

import contextlib
import copy
import functools
import gc
import subprocess
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
from torch import nn
from transformers import DynamicCache
from transformers.models.llama import modeling_llama

import hf_paged
from tests.support.models import (
    VOCAB,
    assert_route,
    batch,
    byte_tokenizer,
    check,
    fused_modules,
    padded,
    pair,
    prompts,
    submit,
    text_model,
    tiny,
)

ENDLESS = {"eos_token_id": 999}
SCORED = {"return_dict_in_generate": True, "output_logits": True}


def check_logits(stock, paged, **inputs):
    inputs = inputs or batch(21, 9)
    check(stock, paged, **inputs)
    check(stock, paged, "lockstep", **inputs, **SCORED)


def both(models, change):
    with torch.no_grad():
        for model in models:
            torch.manual_seed(1)
            change(model)


@pytest.mark.sweep
@pytest.mark.parametrize("blank", [0.0, 1.0, torch.nan])
@pytest.mark.parametrize("family", ["llama", "qwen3", "gemma", "granite", "glm", "helium", "olmo2", "cohere", "gpt2"])
def test_weights_that_are_loaded_after_enable(family, blank):
    stock = tiny(family, **({"residual_multiplier": 0.5} if family == "granite" else {}))
    paged = copy.deepcopy(stock)
    both([paged], lambda model: [parameter.fill_(blank) for parameter in model.parameters()])
    hf_paged.enable(paged, block_size=4).load_state_dict(stock.state_dict())
    check_logits(stock, paged)


def test_a_block_without_rotation_whose_output_starts_at_zero():
    stock = tiny("smollm3", no_rope_layers=[1, 0])
    paged = copy.deepcopy(stock)
    paged.model.layers[1].self_attn.o_proj.weight.data.zero_()
    hf_paged.enable(paged).load_state_dict(stock.state_dict())
    check_logits(stock, paged)


def test_a_gain_that_starts_at_one():
    class Gained(modeling_llama.LlamaMLP):
        def forward(self, x):
            return super().forward(x) * self.gain

    model = tiny()
    for layer in model.model.layers:
        layer.mlp.__class__, layer.mlp.gain = Gained, nn.Parameter(torch.ones(32))
    models = pair(model)
    check_logits(*models)
    both(models, lambda model: [layer.mlp.gain.uniform_(0.5, 2) for layer in model.model.layers])
    check_logits(*models)


def test_blank_weights_do_not_keep_a_llama_from_being_fused():
    model = tiny()
    both([model], lambda model: [parameter.zero_() for parameter in model.parameters()])
    assert fused_modules(hf_paged.enable(model)) == {"PackedForward"}


def test_a_head_that_is_replaced_twice():
    models = pair()
    for _ in range(6):
        check(*models, **batch(9))
        for _ in range(2):
            weight = torch.randn(VOCAB, 32)
            for model in models:
                model.lm_head = None
                model.lm_head = nn.Linear(32, VOCAB, bias=False)
                model.lm_head.weight.data.copy_(weight)


def relu_mlp(self, x):
    return self.down_proj(self.gate_proj(x).relu() * self.up_proj(x))


PATCHES = {
    "a class": (modeling_llama.LlamaMLP, "forward", relu_mlp),
    "a method's code": (modeling_llama.LlamaMLP.forward, "__code__", relu_mlp.__code__),
    "a global": (modeling_llama, "rotate_half", lambda x: x.flip(-1)),
    "a function of torch": (nn.functional, "silu", lambda x, inplace=False: x.relu()),
    "one of torch for another": (torch, "rsqrt", torch.reciprocal),
    "every linear": (nn.Linear, "forward", lambda self, x: nn.functional.linear(x, self.weight).tanh()),
    "a method of tensors": (torch.Tensor, "cos", torch.Tensor.tanh),
}


@pytest.mark.sweep
@pytest.mark.parametrize("patch", PATCHES)
def test_a_patch_after_enable_and_its_undoing(patch, monkeypatch):
    models = pair()
    before = check(*models, **batch(21))
    with monkeypatch.context() as patcher:
        patcher.setattr(*PATCHES[patch])
        assert not torch.equal(check(*models, **batch(21)), before)
        check_logits(*models)
    assert torch.equal(check(*models, **batch(21)), before)


def train_embeddings(model):
    """Most rows get no gradient, and so stay as they are."""
    weight = model.get_input_embeddings().weight
    weight.grad = torch.zeros_like(weight)
    weight.grad[prompts(21)[0][2], 5] = 1.0
    torch.optim.AdamW([weight], lr=2.0, weight_decay=0.0, fused=True).step()


def prune_mlp(model):
    for mlp in (layer.mlp for layer in model.model.layers):
        for linear in (mlp.gate_proj, mlp.up_proj):
            linear.weight.data = linear.weight.data[:20]
        mlp.down_proj.weight.data = mlp.down_proj.weight.data[:, :20]


EDITS = {
    "a fused optimizer": train_embeddings,
    "a row through data": lambda model: model.get_input_embeddings().weight.data[prompts(21)[0][2]].normal_(),
    "a column through data": lambda model: model.model.layers[0].mlp.down_proj.weight.data[:, 17].normal_(0, 9),
    "a value of a norm": lambda model: model.model.layers[0].input_layernorm.weight.data[11].fill_(9),
    "pruning": prune_mlp,
    "a transpose": lambda model: setattr(w := model.model.layers[0].self_attn.q_proj.weight, "data", w.data.T),
    "a new bias": lambda model: setattr(model.model.layers[0].self_attn.v_proj, "bias", nn.Parameter(torch.randn(16))),
    "the config": lambda model: setattr(model.config, "num_hidden_layers", 1),
    "the class": lambda model: setattr(model.model.layers[0].mlp.act_fn, "__class__", nn.Tanh),
    "the order": lambda model: setattr(model.model.layers[0], "mlp", model.model.layers[1].mlp),
}


@pytest.mark.sweep
@pytest.mark.parametrize("edit", EDITS)
def test_edits(edit):
    models = pair()
    check(*models, **batch(21))
    both(models, EDITS[edit])
    check(*models, **batch(21))
    assert hf_paged.stats(models[1]).cached_tokens == 0
    check_logits(*models)
    assert hf_paged.stats(models[1]).cached_tokens


def test_training_another_model_keeps_the_prefixes():
    models = pair()
    check(*models, **batch(21))
    train_embeddings(tiny())
    copy.deepcopy(models[1])(**batch(3), output_hidden_states=True)
    check(*models, **batch(21))
    assert hf_paged.stats(models[1]).cached_tokens == 20


@pytest.mark.parametrize("place", [slice(None), 7])
def test_edits_of_a_model_that_was_made_in_inference_mode(place):
    with torch.inference_mode():
        models = pair()
        check(*models, **batch(21))
        both(models, lambda model: model.get_input_embeddings().weight[prompts(21)[0][2], place].add_(5))
        check_logits(*models, **batch(21))


class Callback:
    """A streamer and a logits processor that runs some functions, one at each step."""

    def __init__(self, actions):
        self.actions, self.step = actions, 0

    def put(self, _):
        self.actions.get(self.step, bool)()
        self.step += 1

    def end(self):
        pass

    def __call__(self, input_ids, scores):
        self.put(None)
        return scores


@pytest.mark.sweep
@pytest.mark.parametrize("route", ["continuous", "lockstep"])
@pytest.mark.parametrize("in_place", [False, True])
def test_weights_that_a_callback_swaps_and_restores(in_place, route):
    models, outputs = pair(), []
    for model in models:
        own, other = ([p.data.clone() if in_place else p.data for p in m.parameters()] for m in (model, tiny(seed=5)))

        def load(values, model=model):
            for parameter, value in zip(model.parameters(), values, strict=True):
                parameter.data.copy_(value) if in_place else setattr(parameter, "data", value)

        callback = Callback({2: functools.partial(load, other), 12: functools.partial(load, own)})
        arguments = {"streamer": callback} if route == "continuous" else {"logits_processor": [callback]}
        outputs.append(model.generate(**batch(9), **ENDLESS, **arguments, max_new_tokens=16))
    assert torch.equal(*outputs)
    assert_route(models[1], route)
    check_logits(*models, **padded(outputs[0].tolist()))


def test_weights_that_are_swapped_and_restored_around_a_step_of_another_call():
    stock, paged = pair(text_model())
    pieces = hf_paged.TextGenerator(paged, byte_tokenizer(), max_new_tokens=30, **ENDLESS).stream("a long prompt")
    own = [parameter.data for parameter in paged.parameters()]
    next(pieces)
    for values in ([parameter.data for parameter in text_model(seed=5).parameters()], own):
        for parameter, value in zip(paged.parameters(), values, strict=True):
            parameter.data = value
        next(pieces)
    pieces.close()
    check_logits(stock, paged, **padded([byte_tokenizer()("a long prompt!").input_ids]))
    assert hf_paged.stats(paged).cached_tokens == 12  # by the second of those two calls


@pytest.mark.parametrize("edit", ["pruning", "the class", "the order"])
def test_a_streamer_that_changes_the_model(edit):
    models = pair()
    streamers = [Callback({4: functools.partial(EDITS[edit], model)}) for model in models]
    expected, actual = (
        m.generate(**batch(9), streamer=s, max_new_tokens=9) for m, s in zip(models, streamers, strict=True)
    )
    assert torch.equal(actual, expected)
    assert_route(models[1], "continuous")


def test_a_streamer_that_takes_the_model_off_the_kernels_gets_an_error():
    _, paged = pair()
    streamer = Callback({4: lambda: paged.model.norm.register_forward_hook(lambda *_: None)})
    with pytest.raises(hf_paged.PagedError, match=r"streamer has changed the model.*forward hook"):
        paged.generate(**batch(9), streamer=streamer, max_new_tokens=9, **ENDLESS)
    assert hf_paged.stats(paged).blocks_in_use == 0


def test_pruning_while_a_stream_is_half_read():
    models = pair(text_model())
    pieces = hf_paged.TextGenerator(models[1], byte_tokenizer(), max_new_tokens=99, **ENDLESS).stream("one")
    next(pieces)
    both(models, prune_mlp)
    check_logits(*models)


def test_settings_that_are_equal_again_in_another_container():
    models = pair(tiny("gemma2", sliding_window=3, attention="eager"))
    for types in (None, "edit", ["sliding_attention", "full_attention"]):
        for model in models:
            if types == "edit":
                model.config.layer_types[0] = "full_attention"
                model.model.layers[0].self_attn.sliding_window = None
            elif types:
                model.config.layer_types = types[:]
                model.model.layers[0].self_attn.sliding_window = 3
        check(*models, **batch(21))


def test_a_rope_that_has_grown_is_left_as_it_is():
    models = pair(tiny(max_position_embeddings=16, rope_parameters={"rope_type": "dynamic", "factor": 4.0}))
    for length, route in ((60, "cache"), (25, "cache"), (3, "continuous"), (25, "cache")):
        check(*models, route, **batch(length), **ENDLESS, max_new_tokens=9)
        both(models, EDITS["a new bias"])  # for which it is probed again
        models[1].model.layers[0].self_attn.scaling = models[0].model.layers[0].self_attn.scaling = 1 / length


@pytest.mark.parametrize("change", ["a hook", "a patch"])
def test_a_change_that_another_thread_makes_and_undoes_during_a_call(change):
    stock, paged = pair(tiny("gpt2"))
    call = submit(paged, **batch(21), max_new_tokens=2)
    with contextlib.ExitStack() as stack:
        if change == "a hook":
            stack.callback(paged.transformer.wte.register_forward_hook(lambda *a: -a[2]).remove)
        else:
            stack.enter_context(mock.patch.object(nn.LayerNorm, "forward", lambda self, x: x.roll(1, 1)))
            paged.generate(**batch(2), max_new_tokens=1)
        with ThreadPoolExecutor(1) as thread:
            thread.submit(call.handle.wait).result()
    check_logits(stock, paged, **batch(21))


def test_replaced_weights_are_not_kept_alive():
    models = pair()
    check(*models, **batch(9))
    old = weakref.ref(models[1].model.layers[0].mlp.up_proj.weight.untyped_storage())
    both(models, lambda model: model.load_state_dict(tiny(seed=5).state_dict(), assign=True))
    gc.collect()
    assert old() is None
    torch.utils.swap_tensors(models[1].lm_head.weight, nn.Parameter(models[0].lm_head.weight.data.clone()))
    check(*models, **batch(9))


@pytest.mark.parametrize("family", ["llama", "mistral"])
@pytest.mark.parametrize("copied", [False, True])
def test_edits_of_a_caches_tensors(copied, family):
    results = []
    for model in pair(tiny(family, **({"sliding_window": 45} if family == "mistral" else {}))):
        cache = hf_paged.PagedCache(model) if hasattr(model, "_hf_paged") else DynamicCache(config=model.config)
        with torch.no_grad():
            model(batch(60)["input_ids"], past_key_values=cache)
            keys = cache.layers[1].keys
            cache.layers[0].values[:, :, 10:50] = 0
            twin = copy.deepcopy(cache)
            keys.mul_(-1)
            steps = [model(batch(2)["input_ids"], past_key_values=twin if copied else cache) for _ in range(2)]
        results.append([step.logits for step in steps])
    torch.testing.assert_close(*results, atol=3e-4, rtol=1e-4)


@pytest.mark.system
def test_weights_that_another_thread_keeps_replacing():
    script = """
import threading
from tests.support.models import batch, check, pair, tiny
stock, paged = pair(tiny(hidden_size=512, intermediate_size=2048))
stop = threading.Event()
def churn():
    while not stop.is_set():
        for parameter in paged.parameters():
            parameter.data = parameter.data.clone()
thread = threading.Thread(target=churn)
thread.start()
try:
    for _ in range(3):
        check(stock, paged, **batch(9, 4), max_new_tokens=20, eos_token_id=999)
finally:
    stop.set()
    thread.join()
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=300)
    assert result.returncode == 0, result.stderr
