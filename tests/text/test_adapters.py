"""Rows with different LoRA adapters share a step, and each gets what its adapter gives alone."""

import contextlib
import copy

import pytest
import torch
from peft import LoraConfig, get_peft_model

import hf_paged
from hf_paged import TextGenerator
from tests.support.models import assert_route, batch, byte_tokenizer, check, pair, text_model
from tests.text.test_scoring import expected_score
from tests.text.test_settings import stock_tokens

NAMES = ["b", "a", "__base__", "c", "b"]
PROMPT = "the same long prompt for every adapter"


def adapted(model=None, **more):
    settings = {"task_type": "CAUSAL_LM", "init_lora_weights": False}
    model = get_peft_model(
        model or text_model(), LoraConfig(r=4, target_modules="all-linear", **settings), adapter_name="a"
    )
    model.add_adapter("b", LoraConfig(r=2, lora_alpha=9, target_modules=["q_proj", "down_proj", "lm_head"], **settings))
    model.add_adapter("c", LoraConfig(r=8, target_modules=["v_proj"], **settings | more))
    return model.eval()


@contextlib.contextmanager
def using(model, name):
    model = copy.deepcopy(model)
    if name not in (None, "__base__"):
        model.set_adapter(name)
    with model.disable_adapter() if name == "__base__" else contextlib.nullcontext():
        yield model


def check_rows(stock, paged, names, route="continuous", **settings):
    generator = TextGenerator(paged, byte_tokenizer(), max_new_tokens=8, details=True, **settings)
    results = generator.generate([PROMPT] * len(names), [{"adapter": name} for name in names])
    assert_route(paged, route)
    for name, result in zip(names, results, strict=True):
        with using(stock, name) as model:
            assert result.token_ids == stock_tokens(model.get_base_model(), PROMPT, max_new_tokens=8, **settings), name
    return results


@pytest.mark.parametrize("options", [{}, {"backend": "reference", "max_batch_tokens": 9}], ids=str)
def test_adapter_names(options):
    stock, paged = pair(adapted(), **options)
    inputs, backend = batch(9, 4, 9, 9, 9), options.get("backend", "cpu")
    inputs["input_ids"][2:] = inputs["input_ids"][0]
    output = check(stock, paged, backend=backend, **inputs, adapter_names=NAMES)
    assert len(output.unique(dim=0)) == 4 and hf_paged.stats(paged).fused >= 0.99 * (backend == "cpu")
    check(stock, paged, backend=backend, **inputs, adapter_names=NAMES, num_beams=2)
    check(stock, paged, "cache", **inputs, adapter_names=NAMES, return_dict_in_generate=True)
    check(stock, paged, "cache", **inputs, adapter_names=NAMES, max_time=1e6)
    check(stock, paged, backend=backend, **inputs)
    assert not any(module._forward_pre_hooks for module in paged.modules())


def test_rows_share_a_step_and_each_adapter_has_its_own_prefixes():
    stock, paged = pair(adapted())
    results = check_rows(stock, paged, [None, *NAMES])
    assert len({result.text for result in results}) == 4 and hf_paged.stats(paged).peak_running == 6
    before = hf_paged.stats(paged).cached_tokens
    check_rows(stock, paged, ["c", "__base__"])
    assert hf_paged.stats(paged).cached_tokens == before + 2 * 36 and paged.active_adapter == "a"


def test_training_and_switching_between_calls():
    models = stock, paged = pair(adapted())
    check_rows(stock, paged, [None, "c"])
    for model in models:
        model.set_adapter("b")
        with torch.no_grad():
            model.get_base_model().model.layers[0].self_attn.v_proj.lora_B["c"].weight.mul_(-3)
    check_rows(stock, paged, [None, "c", "a"])


@pytest.mark.parametrize("more", [{"use_dora": True}, {"modules_to_save": ["norm"]}], ids=str)
def test_an_adapter_that_cannot_be_mixed_runs_alone(more):
    model = adapted(**more)
    for name, weight in model.named_parameters():
        weight.data *= 1.5 if "magnitude" in name or "modules_to_save" in name else 1
    stock, paged = pair(model)
    check_rows(stock, paged, [None, "c", "__base__", "b"], "stock")
    assert "plain LoRA" in hf_paged.stats(paged).reason


def test_settings_that_need_transformers_loop():
    check_rows(*pair(adapted()), ["b", "__base__"], "stock", max_time=1e6)


@pytest.mark.parametrize("route", ["auto", "cache"])
def test_scores_and_streams(route):
    stock, paged = pair(adapted(), route=route)
    generator = TextGenerator(paged, byte_tokenizer(), max_new_tokens=6)
    with using(stock, "b") as model:
        assert generator.score("one", " two", adapter="b") == expected_score(model, "one", " two")
    assert "".join(generator.stream("one", adapter="b")) == generator.generate("one", adapter="b")


def test_unknown_and_merged_adapters():
    _, paged = pair(adapted())
    generator = TextGenerator(paged, byte_tokenizer(), max_new_tokens=2)
    with pytest.raises(ValueError, match=r"row 1 .* no adapter 'd': the model has only 'a', 'b', 'c'"):
        generator.generate(["one"] * 2, [{"adapter": "a"}, {"adapter": "d"}])
    paged.merge_adapter()
    with pytest.raises(ValueError, match="unmerge_adapter"):
        generator.generate("one", adapter="b")
