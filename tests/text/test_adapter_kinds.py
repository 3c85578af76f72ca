"""Every kind of adapter that PEFT has, active or named, gives PEFT's tokens and scores, or is refused."""

import copy
import dataclasses
import functools

import peft
import pytest
import torch

from hf_paged import TextGenerator
from tests.support.models import assert_route, assert_same, batch, byte_tokenizer, pair, text_model
from tests.text.test_adapters import using

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

PROMPT = "the prompt calls for it here"
INVOCATION = byte_tokenizer()("calls").input_ids
COMMON = {"task_type": "CAUSAL_LM", "target_modules": ["q_proj", "v_proj"], "r": 4, "num_virtual_tokens": 3}
NEEDED = {
    "ADALORA": {"total_step": 9, "inference_mode": True},
    "ADAPTION_PROMPT": {"adapter_len": 2, "adapter_layers": 1, "target_modules": None},
    "BOFT": {"boft_block_size": 4},
    "C3A": {"block_size": 4},
    "FOURIERFT": {"n_frequency": 40},
    "IA3": {"feedforward_modules": []},
    "LN_TUNING": {"target_modules": ["input_layernorm"]},
    "OFT": {"r": 0, "oft_block_size": 4},
    "P_TUNING": {"encoder_hidden_size": 8},
    "ROAD": {"group_size": 4},
    "SHADOW": {"target_modules": None},
    "TRAINABLE_TOKENS": {"target_modules": ["embed_tokens"], "token_indices": INVOCATION},
    "VBLORA": {"vector_length": 4, "num_vectors": 8},
    "WAVEFT": {"n_frequency": 40},
}
LORAS = {
    "activated LoRA": {"alora_invocation_tokens": INVOCATION},
    "DoRA": {"use_dora": True},
    "LoRA with a bias": {"lora_bias": True},
    "LoRA of embeddings": {"target_modules": ["embed_tokens", "v_proj"]},
    "LoRA with tokens": {"trainable_token_indices": INVOCATION},
    "LoRA with a saved head": {"modules_to_save": ["lm_head"]},
}
NEED_MORE_THAN_A_PROMPT = {"XLORA", "POLY", "MULTITASK_PROMPT_TUNING", "CPT"}  # saved experts, task ids or type masks
KINDS = [kind.value for kind in peft.PEFT_TYPE_TO_CONFIG_MAPPING if kind.value not in NEED_MORE_THAN_A_PROMPT]


def config_of(kind):
    config = peft.PEFT_TYPE_TO_CONFIG_MAPPING["LORA" if kind in LORAS else kind]
    known = {field.name for field in dataclasses.fields(config)}
    return config(**{name: value for name, value in COMMON.items() if name in known} | (NEEDED | LORAS).get(kind, {}))


def adapted(kind):
    """With two adapters that have learned something. The first is a plain LoRA, where PEFT allows that."""
    model = peft.get_peft_model(text_model(), config_of("LORA" if kind in LORAS else kind), adapter_name="first")
    model.add_adapter("second", config_of(kind))
    for name in ("second", "first"):
        model.set_adapter(name)
        for parameter in model.parameters():
            if parameter.requires_grad:
                parameter.data += torch.randn_like(parameter) * 0.3
    return model.eval()


@torch.no_grad()
def expected(stock, name):
    with using(stock, name) as model:
        ids = torch.tensor([byte_tokenizer()(PROMPT + " so").input_ids])
        tokens = model.generate(input_ids=ids[:, :-3], attention_mask=torch.ones_like(ids[:, :-3]), max_new_tokens=4)
        logprobs = model(input_ids=ids[:, :-1]).logits[0, -3:].log_softmax(-1).gather(1, ids[0, -3:, None])
    return tokens[0, len(PROMPT) :].tolist(), pytest.approx(float(logprobs.sum()), abs=2e-3)


def actual(paged, name):
    generator = TextGenerator(paged, byte_tokenizer(), max_new_tokens=4, details=True)
    return generator.generate(PROMPT, adapter=name).token_ids, generator.score(PROMPT, " so", adapter=name).logprob


def test_an_activated_lora():
    test_active_and_named("activated LoRA")


@pytest.mark.sweep
@pytest.mark.parametrize("kind", [*KINDS, *list(LORAS)[1:]])
def test_active_and_named(kind):
    stock, paged = pair(adapted(kind))
    frozen = [parameter.requires_grad for parameter in paged.parameters()]
    assert expected(stock, "second") != expected(stock, "__base__")
    for name in (None, "second", "__base__"):
        try:
            assert actual(paged, name) == expected(stock, name)
        except ValueError as refusal:
            assert name is not None and "call set_adapter" in str(refusal) and kind in ("SHADOW", "ADAPTION_PROMPT")
    assert [parameter.requires_grad for parameter in paged.parameters()] == frozen and paged.active_adapter == "first"
    for model in (stock, paged):
        model.set_adapter("second")
    assert actual(paged, None) == expected(stock, None)
    inputs = batch(9, 4) | {"max_new_tokens": 4}
    assert_same(paged.generate(**inputs), stock.generate(**inputs))


def test_an_activated_lora_without_its_wrapper_is_refused():
    model = adapted("activated LoRA")
    generator = TextGenerator(copy.deepcopy(model).get_base_model(), byte_tokenizer(), max_new_tokens=2)
    with pytest.raises(ValueError, match=r"'second' is an activated LoRA.*PeftModel"):
        generator.generate(PROMPT, adapter="second")
    model.set_adapter("second")
    with pytest.raises(ValueError, match=r"'second' is an activated LoRA.*PeftModel"):
        TextGenerator(model.get_base_model(), byte_tokenizer(), max_new_tokens=2).generate(PROMPT)


WRAPPERS = {
    "mixed": lambda model: model,
    "compiled": lambda model: torch.compile(model, backend="eager"),
    "the tuner": lambda model: model.base_model,
}


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_a_named_adapter_under_another_wrapper(wrapper):
    config = functools.partial(peft.LoraConfig, task_type="CAUSAL_LM", init_lora_weights=False, lora_alpha=32)
    stock = peft.get_peft_model(text_model(), config(), adapter_name="first", mixed=wrapper == "mixed")
    stock.add_adapter("second", config(use_dora=True))
    stock.set_adapter("first")
    paged = WRAPPERS[wrapper](copy.deepcopy(stock.eval()))
    with stock.disable_adapter():
        base = expected(stock, None)
    stock.set_adapter("second")
    assert actual(paged, "__base__") == base and actual(paged, "second") == expected(stock, None) != base


def test_disabled_adapters_stay_so_whatever_the_rows_name():
    stock, paged = pair(adapted("LORA"))
    for model in (stock, paged):
        model.disable_adapter_layers()
    inputs = batch(9, 4) | {"max_new_tokens": 4, "adapter_names": ["second", "first"]}
    assert_same(paged.generate(**inputs), stock.generate(**inputs))
    assert_route(paged, "cache")
