"""Each argument and each kind of model gets stock's result, on the route that it should."""

import copy
import functools
import logging

import pytest
import torch
import transformers
from peft import LoraConfig, PromptTuningConfig, get_peft_model
from transformers import DynamicCache, GenerationConfig

import hf_paged
from hf_paged.patches.compat import LOOPS
from hf_paged.patches.probe.probe import relative_error
from hf_paged.patches.route import KNOWN_FIELDS
from tests import sweep
from tests.differential import Recorder
from tests.support.models import (
    VOCAB,
    Streamer,
    assert_route,
    batch,
    byte_tokenizer,
    check,
    padded,
    pair,
    prompts,
    text_model,
    tiny,
)

AS_DICT = {"return_dict_in_generate": True}
ARGUMENTS = {
    "continuous": [
        {"forced_bos_token_id": 5, "forced_eos_token_id": 7},
        {"bad_words_ids": [[2]]},  # EOS alone, which leaves none
        {"use_cache": False},
        {"prefill_chunk_size": 3},
        {"cache_implementation": "dynamic"},
        {"generation_config": GenerationConfig(num_beams=2, max_new_tokens=12)},
        {"logits_processor": [transformers.NoRepeatNGramLogitsProcessor(1)]},
        {"do_sample": True, "top_h": 1e-3},
        batch(9) | {"prompt_lookup_num_tokens": 3},
        batch(9) | {"assistant_model": tiny(seed=3)},
    ],
    "lockstep": [
        AS_DICT | {"output_scores": True},
        AS_DICT | {"output_hidden_states": True},
        {"max_time": 1e6},
        {"prefix_allowed_tokens_fn": lambda row, ids: [3 + row, 9, 10]},
        {"watermarking_config": transformers.WatermarkingConfig()},
        {"guidance_scale": 1.5},
    ],
    "cache": [
        AS_DICT | {"output_attentions": True},
        padded(prompts(9, 4), "right"),
        {"position_ids": torch.arange(9).repeat(2, 1) * 2},
        batch(9) | {"prompt_lookup_num_tokens": 3, "max_time": 1e6},
    ],
    "stock": [
        {"cache_implementation": "static"},
        {"use_cache": False, "max_time": 1e6},
        {"custom_generate": lambda model, input_ids, **_: input_ids},
    ],
}


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("route", "arguments"),
    [pytest.param(route, a, id=f"{route}-{list(a)[-1]}") for route, cases in ARGUMENTS.items() for a in cases],
)
def test_arguments(route, arguments):
    stock, paged = pair(tiny(attention="eager"))
    check(stock, paged, route, **batch(9, 4) | arguments)
    stats = hf_paged.stats(paged)
    assert (stats.reason is None) == (route == "continuous")
    assert stats.blocks_in_use == 0


def test_every_generation_field_and_mode_is_classified():
    assert {name for name in vars(GenerationConfig()) if not name.startswith("_")} <= KNOWN_FIELDS
    built_in = transformers.generation.utils.GENERATION_MODES_MAPPING
    assert {mode.value: loop for mode, loop in built_in.items() if "/" not in loop} == LOOPS


def test_an_unknown_field_lowers_the_route():
    config = GenerationConfig(max_new_tokens=12)
    config.a_field_of_the_future = 3
    check(*pair(), "lockstep", **batch(9, 4), generation_config=config)


def test_stock_refusals_are_kept():
    _, paged = pair()
    with pytest.raises(ValueError, match="no_such_argument"):
        paged.generate(**batch(4), no_such_argument=1)
    with pytest.raises(ValueError, match="streamer"):
        paged.generate(**batch(4), num_beams=2, streamer=Streamer())


def test_strict_refuses_only_the_stock_route_and_the_reason_is_logged_once(caplog):
    stock, paged = pair(strict=True)
    with pytest.raises(hf_paged.UnsupportedError, match="DynamicCache"):
        paged.generate(**batch(4), past_key_values=DynamicCache())
    with caplog.at_level(logging.INFO, "hf_paged"):
        for _ in range(2):
            check(stock, paged, "cache", **padded(prompts(9, 4), "right"))
    assert [r.getMessage() for r in caplog.records if r.name == "hf_paged"] == [
        "hf_paged: taking route 'cache', as the batch is padded on the right. Load the tokenizer with "
        "padding_side='left'"
    ]


def test_inputs_embeds_with_max_length():
    stock, paged = pair()
    check(stock, paged, inputs_embeds=torch.randn(2, 5, 32), max_length=8)
    check(stock, paged, "cache", inputs_embeds=torch.randn(2, 5, 32), max_length=8, return_dict_in_generate=True)


def test_no_input_at_all():
    check(*pair())


def test_holes_in_the_mask():
    inputs = batch(12, 9)
    inputs["attention_mask"][0, 3:5] = 0
    check(*pair(), "continuous", **inputs)
    check(*pair(tiny("mistral", sliding_window=8)), "cache", **inputs)


@pytest.mark.parametrize("num_beams", [1, 3])
def test_stop_strings(num_beams):
    stock, paged = pair(text_model())
    tokenizer = byte_tokenizer(pad=True)
    inputs = tokenizer(["a b c", "hello there"], return_tensors="pt", padding=True)
    stops = {"stop_strings": list("abcdefghijklmnopqrstuvwxyz0123456789"), "tokenizer": tokenizer}
    output = check(stock, paged, **inputs, **stops, num_beams=num_beams, max_new_tokens=40)
    assert output.shape[1] < 11 + 40


@pytest.mark.sweep
@pytest.mark.parametrize("num_beams", [1, 2])
@pytest.mark.parametrize("preemption", ["recompute", "swap"])
def test_callbacks_see_exactly_stock_calls_under_preemption(preemption, num_beams):
    stock, paged = pair(num_blocks=8, preemption=preemption)
    seen = []
    for model in (stock, paged):
        recorder = Recorder()
        callbacks = {"logits_processor": [recorder.process], "stopping_criteria": [recorder.stop]}
        seen.append(
            (
                model.generate(**batch(9, 4, 12, 11), **callbacks, num_beams=num_beams, max_new_tokens=10).tolist(),
                recorder.seen,
            )
        )
    assert seen[0] == seen[1]
    assert_route(paged, "lockstep")
    assert hf_paged.stats(paged).preemptions


@pytest.mark.parametrize(("lengths", "route"), [((9,), "continuous"), ((9, 4), "lockstep")])
def test_streamers(lengths, route):
    models, streamers = pair(), (Streamer(), Streamer())
    for model, streamer in zip(models, streamers, strict=True):
        model.generate(**batch(*lengths), streamer=streamer, max_new_tokens=7)
    assert streamers[0].seen == streamers[1].seen
    assert_route(models[1], route)


def test_hooks_of_the_user_see_stock_shapes_and_those_of_transformers_do_not_count():
    stock, paged = pair()
    shapes = {stock: [], paged: []}
    handles = [
        model.model.layers[1].mlp.register_forward_hook(lambda _, args, out, seen=seen: seen.append(out.shape))
        for model, seen in shapes.items()
    ]
    check(stock, paged, "lockstep", **batch(9, 4))
    assert shapes[stock] == shapes[paged]
    for handle in handles:
        handle.remove()
    paged(**batch(3), output_hidden_states=True)
    paged.enable_input_require_grads()
    check(stock, paged, "continuous", **batch(9, 4))


@pytest.mark.parametrize("enable_first", [True, False])
def test_a_forward_that_the_user_has_wrapped_sees_stock_shapes(enable_first):
    model, shapes = hf_paged.enable(tiny()) if enable_first else tiny(), []
    inner = model.forward

    @functools.wraps(inner)
    def forward(**arguments):
        shapes.append(tuple(arguments["input_ids"].shape))
        return inner(**arguments)

    model.forward = forward
    check(tiny(), model if enable_first else hf_paged.enable(model), "cache", **batch(9, 4), max_new_tokens=2)
    assert shapes == [(2, 9), (2, 1)]


@pytest.mark.parametrize("enable_first", [True, False])
def test_lora_stays_on_the_kernels(enable_first):
    def wrap(model):
        torch.manual_seed(0)
        return get_peft_model(model, LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False)).eval()

    stock = wrap(tiny())
    paged = wrap(hf_paged.enable(tiny())) if enable_first else hf_paged.enable(wrap(tiny()))
    assert not torch.equal(check(stock, paged, **batch(9, 4)), tiny().generate(**batch(9, 4), max_new_tokens=12))
    check(stock, paged, **batch(9, 4), adapter_names=["default", "__base__"])
    check(stock, paged, "continuous", **batch(9, 4))
    check(stock.merge_and_unload(), paged.merge_and_unload(), **batch(9, 4))


def test_prompt_tuning():
    stock = get_peft_model(tiny(), PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3)).eval()
    check(*pair(stock), "stock", **batch(9, 4))


def test_train_mode():
    stock = tiny().train()
    stock.gradient_checkpointing_enable()
    stock, paged = pair(stock)
    paged.gradient_checkpointing_enable()
    expected, actual = (model.generate(**batch(9, 4), max_new_tokens=12) for model in (stock, paged))
    assert torch.equal(actual, expected)
    # On Transformers 5.17, checkpointed layers drop their cache. Only stock's own attention can match that.
    keeps_cache = torch.equal(expected, tiny().generate(**batch(9, 4), max_new_tokens=12))
    assert_route(paged, "continuous" if keeps_cache else "cache")
    assert paged.training and paged.is_gradient_checkpointing
    check(*pair(tiny().train()), "continuous", **batch(9, 4))


def test_an_encoder_decoder():
    config = transformers.T5Config(
        vocab_size=VOCAB, d_model=16, d_kv=4, d_ff=16, num_layers=1, decoder_start_token_id=0
    )
    check(*pair(transformers.T5ForConditionalGeneration(config).eval()), "stock", **batch(6, 6))


LONG_ROPE = {"short_factor": [1.0] * 4, "long_factor": [9.0] * 4, "original_max_position_embeddings": 16}
LENGTH_DEPENDENT = {
    "dynamic": {"max_position_embeddings": 16, "rope_parameters": {"rope_type": "dynamic", "factor": 4.0}},
    "longrope": {"rope_parameters": {"rope_type": "longrope", "factor": 16.0} | LONG_ROPE},
    "llama4": {"model_type": "llama4_text", "floor_scale": 16, "no_rope_layers": [1, 0], "intermediate_size_mlp": 16}
    | {"num_local_experts": 2, "attn_scale": 3.0},
}


@pytest.mark.sweep
@pytest.mark.parametrize("kind", LENGTH_DEPENDENT)
def test_models_that_change_past_some_length(kind):
    stock, paged = pair(tiny(**copy.deepcopy(LENGTH_DEPENDENT[kind])))
    check(stock, paged, "continuous", **batch(9, 2), max_new_tokens=5)
    check(stock, paged, "cache", **batch(14, 2), max_new_tokens=14)
    check(stock, paged, "continuous", **batch(9, 2), max_new_tokens=5)


def test_an_unknown_attention_argument_lowers_the_route():
    class Attention(transformers.models.llama.modeling_llama.LlamaAttention):
        def forward(self, *args, **kwargs):
            return super().forward(*args, **kwargs, novelty=torch.ones(1))

    model = tiny()
    model.model.layers[1].self_attn.__class__ = Attention
    stock, paged = pair(model)
    check(stock, paged, "cache", **batch(9, 4))
    assert "novelty" in hf_paged.stats(paged).reason


def test_logits_far_from_zero_do_not_cost_a_model_its_route_in_half_precision():
    spread = torch.randn(2, 500, generator=torch.Generator().manual_seed(0))
    far = spread - 50
    assert relative_error(far * 1.01, far, half_precision=True).max() < 0.02 < relative_error(far * 1.01, far).min()
    assert relative_error(far + spread.flip(0) / 2, far, half_precision=True).min() > 0.4
    assert relative_error(spread + 0.5, spread, half_precision=True).min() > 0.4


ON_KERNELS = """mixtral qwen2_moe qwen3_moe gemma3_text gemma3n_text gemma4_text phi phi3 gpt_neox opt olmo olmo2
    granite glm4 gpt_oss deepseek_v2 deepseek_v3 stablelm nemotron phimoe gemma3 gemma4 gemma4_unified
    olmo_hybrid"""
ELSEWHERE = {
    "bloom": "cache",
    "bart": "cache",
    "recurrent_gemma": "cache",
    "gpt_neo": "cache",
    "rwkv": "stock",
    "zamba2": "stock",
}


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("kind", "route"), [*((kind, "continuous") for kind in ON_KERNELS.split()), *ELSEWHERE.items()]
)
def test_model_types(kind, route):
    result = sweep.examine(kind)
    assert (result.route, result.backend) == (route, "cpu" if route == "continuous" else None), result.reason
    assert result.right
    assert result.fused >= (sweep.WELL_FUSED if route == "continuous" else 0)
