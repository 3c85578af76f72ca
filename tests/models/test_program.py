"""A model's own program is recorded, fused and replayed, and gives what the model's code gives."""

import copy
import functools
import logging

import peft
import pytest
import torch
import transformers
from peft import LoraConfig, get_peft_model

import hf_paged
from hf_paged.kernels.cpu import launcher
from hf_paged.kernels.cpu.launcher import TableLauncher
from hf_paged.patches.probe.probe import relative_error
from hf_paged.patches.program import lowering
from hf_paged.patches.runtime import unwrap
from tests.support.models import assert_route, assert_same, batch, check, count_fallbacks, fused_modules, pair, tiny

LOGITS = {"return_dict_in_generate": True, "output_logits": True}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
DENSE = ["llama", "gemma3_text", "phi3", "olmo2", "gpt2", "gpt_neox", "cohere", "granite", "glm4"]


def with_lora(model=None, **settings):
    config = LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False, **settings)
    return get_peft_model(model or tiny(), config).eval()


def family(name, **settings):
    if name == "lora":
        return with_lora(tiny(**settings))
    return tiny(name, **(EXPERTS if name == "qwen3_moe" else {}) | settings)


def check_fused(stock, paged, share=1.0):
    for arguments in (batch(9, 4), batch(1), batch(40, 3, 17)):
        check(stock, paged, **arguments)
        check(stock, paged, "lockstep", **arguments, **LOGITS)
    assert hf_paged.stats(paged).fused == pytest.approx(share, abs=0.02)
    assert count_fallbacks(paged) == 0


def logits_error(model, exact, sequences):
    """Against float32, on the same tokens, through a `PagedCache` if the model is enabled."""
    cache = hf_paged.PagedCache(model) if "generate" in vars(unwrap(model)) else None
    with torch.no_grad():
        actual = model(input_ids=sequences, past_key_values=cache).logits
        with torch.autocast("cpu", enabled=False):
            return float(relative_error(actual.flatten(0, 1), exact(input_ids=sequences).logits.flatten(0, 1)).median())


@pytest.mark.sweep
@pytest.mark.parametrize("name", [*DENSE, "lora", "qwen3_moe"])
def test_a_family_is_one_program(name):
    stock, paged = pair(family(name))
    check_fused(stock, paged)
    assert not any("forward" in vars(module) for module in list(unwrap(paged).modules())[1:])


@pytest.mark.sweep
@pytest.mark.parametrize("name", [*DENSE, "lora", "qwen3_moe"])
def test_a_step_takes_a_few_launches_however_deep(name, monkeypatch):
    _, paged = pair(family(name, num_hidden_layers=6))
    paged.generate(**batch(3), max_new_tokens=1)
    launches, launch = [], TableLauncher.__call__
    monkeypatch.setattr(TableLauncher, "__call__", lambda *arguments: launches.append(1) or launch(*arguments))
    paged.generate(**batch(3, seed=1), max_new_tokens=1)
    assert_route(paged, "continuous")
    assert 1 <= len(launches) <= 3


@pytest.mark.sweep
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("name", [*DENSE[:6], "lora", "qwen3_moe"])
def test_half_precision_is_as_near_to_float32_as_stocks(name, dtype):
    stock, paged = pair(family(name, initializer_range=0.1).to(dtype))
    exact, sequences = copy.deepcopy(stock).float(), batch(40, 40)["input_ids"]
    assert logits_error(paged, exact, sequences) <= 1.1 * logits_error(stock, exact, sequences)
    assert_route(paged, "lockstep")
    assert hf_paged.stats(paged).fused > 0.98
    assert count_fallbacks(paged) == 0


@pytest.mark.sweep
@pytest.mark.parametrize("weights", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", ["llama", "gpt2", "lora", "qwen3_moe"])
def test_autocast_keeps_the_program(name, weights):
    model = tiny(initializer_range=0.1).to(weights)
    stock, paged = pair(with_lora(model) if name == "lora" else family(name, initializer_range=0.1).to(weights))
    exact, sequences = copy.deepcopy(stock).float(), batch(40, 40)["input_ids"]
    with torch.autocast("cpu", torch.bfloat16):
        assert logits_error(paged, exact, sequences) <= 1.1 * logits_error(stock, exact, sequences)
        assert_route(paged, "lockstep")
        assert hf_paged.stats(paged).fused > 0.98
    assert count_fallbacks(paged) == 0
    if weights == torch.float32:
        check_fused(stock, paged)


def test_lora_is_followed_through_training_switching_and_merging():
    models = pair(with_lora())

    def train(model):
        for name, parameter in model.named_parameters():
            parameter.data.mul_(1.5 if "lora_B" in name else 1)

    def add_another(model):
        torch.manual_seed(1)
        model.add_adapter("other", LoraConfig(r=2, lora_alpha=5, target_modules=["q_proj"], init_lora_weights=False))
        model.eval().set_adapter("other")

    for change in (train, lambda m: m.merge_adapter(), lambda m: m.unmerge_adapter(), add_another):
        list(map(change, models))
        check_fused(*models)
    with models[0].disable_adapter(), models[1].disable_adapter():
        check_fused(*models)


@pytest.mark.parametrize("name", ["llama", "gpt2"])
def test_a_step_is_one_launch_and_a_prompts_last_mlp_runs_for_one_token(name, monkeypatch):
    _, paged = pair(tiny(name))
    links, run = [], launcher._Link.run
    monkeypatch.setattr(launcher._Link, "run", lambda self, addresses: links.append(self) or run(self, addresses))
    paged.generate(**batch(9), max_new_tokens=6, eos_token_id=999)
    assert_route(paged, "continuous")
    assert len(links) == hf_paged.stats(paged).steps == 6 and len(set(links)) == 2
    table = links[0]._table
    assert links[0].key[1:3] == (9, 1)
    assert sum(linear.x in table.selected for linear in table.linears) == {"llama": 5, "gpt2": 4}[name]


def test_a_routers_exact_ties_are_broken_as_stock_breaks_them():
    models = pair(family("qwen3_moe", num_experts=16, num_experts_per_tok=3, norm_topk_prob=True))
    check_fused(*models)
    for model in models:
        model.model.layers[0].mlp.gate.weight.data.zero_()
    check(*models, "lockstep", **batch(9, 4), **LOGITS)
    assert count_fallbacks(models[1]) == 0 and hf_paged.stats(models[1]).invariant


def test_an_adapter_that_mixes_tokens_steps_down_while_its_weights_are_still_zero():
    config = peft.LilyConfig(r=4, target_modules=["q_proj", "v_proj"])
    stock, paged = pair(get_peft_model(tiny(), config).eval())
    check(stock, paged, "cache", **batch(9, 4))
    assert "mixes tokens" in hf_paged.stats(paged).reason


def test_a_model_that_runs_only_under_autocast():
    model = tiny(initializer_range=0.1).bfloat16()
    for name, module in model.named_modules():
        module.to(torch.float32 if "norm" in name else None)
    stock, paged = pair(model)
    exact, sequences = copy.deepcopy(stock).float(), batch(40, 40)["input_ids"]
    with torch.autocast("cpu", torch.bfloat16):
        assert logits_error(paged, exact, sequences) <= 1.1 * logits_error(stock, exact, sequences)
        paged.generate(**batch(9, 4), max_new_tokens=2)
    assert_route(paged, "continuous")
    assert hf_paged.stats(paged).fused == 1


def test_a_model_that_was_built_in_inference_mode():
    with torch.inference_mode():
        check_fused(*pair())


def test_a_scale_that_is_a_tensor_is_not_baked_in():
    model = tiny()
    model.model.layers[0].self_attn.scaling = torch.tensor(0.1)
    models = pair(model)
    for each in models:
        each.model.layers[0].self_attn.scaling.fill_(0.9)
    check(*models, "cache", **batch(9, 4))


def test_a_forward_without_positions_numbers_tokens_as_the_model_does():
    stock, paged = pair(tiny("roberta", is_decoder=True))
    check(stock, paged, **batch(9, 4))
    inputs = {"input_ids": batch(9)["input_ids"]}
    with torch.no_grad():
        assert_same(paged(**inputs, past_key_values=hf_paged.PagedCache(paged)).logits, stock(**inputs).logits)
    assert_route(paged, "cache")


def test_tied_weights_that_come_apart():
    models = pair(tiny(tie_word_embeddings=True))
    check_fused(*models)
    for model in models:
        model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.flip(0))
    check_fused(*models)


def test_an_unknown_operation_costs_only_itself():
    check_fused(*pair(tiny(hidden_act="mish")))
    stock, paged = pair(tiny("olmo", clip_qkv=0.5))
    check_fused(stock, paged)
    assert fused_modules(paged) == {"PackedForward"}


def test_weights_that_are_not_contiguous_go_to_torch():
    model = tiny()
    model.lm_head.weight.data = model.lm_head.weight.data.T.contiguous().T
    used = sum(parameter.numel() for name, parameter in model.named_parameters() if "embed" not in name)
    check_fused(*pair(model), share=1 - model.lm_head.weight.numel() / used)


def test_a_wrong_program_costs_the_fusions_and_not_the_route(monkeypatch, caplog):
    monkeypatch.setitem(lowering.FUNCTIONS, "silu", "tanh")
    with caplog.at_level(logging.WARNING, "hf_paged"):
        stock, paged = pair()
    assert "runs unfused" in caplog.text
    check(stock, paged, **batch(9, 4))
    assert hf_paged.stats(paged).fused == 0


def test_a_users_module_runs_its_own_code_and_the_rest_stays_fused():
    class Clamped(transformers.models.llama.modeling_llama.LlamaMLP):
        def forward(self, x):
            return super().forward(x).clamp(max=0.5)

    model = tiny()
    for layer in model.model.layers:
        layer.mlp.__class__ = Clamped
    stock, paged = pair(model)
    check_fused(stock, paged)
    assert fused_modules(paged) == {"PackedForward"}


def test_blocks_within_a_users_module_keep_their_programs():
    class Tapped(torch.nn.Module):
        def __init__(self, layers):
            super().__init__()
            self.layers = layers

        def forward(self, x, **arguments):
            first = self.layers[0](x, **arguments)
            return self.layers[1](first, **arguments) + first

    model = tiny()
    model.model.layers = torch.nn.ModuleList([Tapped(model.model.layers)])
    stock, paged = pair(model)
    assert "LlamaDecoderLayer" in fused_modules(paged)
    check(stock, paged, **batch(9, 4))


@pytest.mark.sweep
@pytest.mark.parametrize("change", ["nothing", "logits", "logits in place", "embeddings", "positions"])
def test_a_forward_of_the_users_own_is_never_skipped(change):
    """None of these changes shows on the probe's short input."""

    class Decoder(transformers.LlamaModel):
        def forward(self, input_ids=None, position_ids=None, inputs_embeds=None, **arguments):
            x = self.embed_tokens(input_ids)
            return super().forward(
                inputs_embeds=x.clamp(max=1e4) if change == "embeddings" else x,
                position_ids=position_ids.clamp(max=15) if change == "positions" else position_ids,
                **arguments,
            )

    class Model(transformers.LlamaForCausalLM):
        @functools.wraps(transformers.LlamaForCausalLM.forward)
        def forward(self, **arguments):
            output = super().forward(**arguments)
            if change.startswith("logits"):
                output.logits = output.logits.clamp(max=1e4) if change == "logits" else output.logits.clamp_(max=1e4)
            return output

    model = tiny()
    model.__class__, model.model.__class__ = Model, Decoder
    stock, paged = pair(model)
    assert "LlamaDecoderLayer" in fused_modules(paged)
    check(stock, paged, **batch(19, 4))
