"""The usual set-ups of a GPU's users get stock's tokens from the kernels, with fusions and graphs."""

import contextlib
import copy
import logging
import random

import pytest
import torch
from accelerate.utils import convert_outputs_to_fp32
from peft import LoraConfig, get_peft_model

import hf_paged
from hf_paged.kernels.triton.passes import Plan
from hf_paged.patches.runtime import unwrap
from tests import sweep
from tests.gpu.support import ENDLESS, check, graphs_of, on_gpu, pair
from tests.support import models
from tests.support.flash_attn import use_flash_attention
from tests.support.models import FAMILIES, tiny

FEW_TOKENS = ENDLESS | {"max_new_tokens": 5}


def assert_fused_and_replayed(paged):
    assert hf_paged.stats(paged).fused == 1 and graphs_of(unwrap(paged))
    assert models.count_fallbacks(paged) == 0


@pytest.mark.parametrize("family", ["llama", "gemma2"])
def test_flash_attention_2(family, monkeypatch):
    stock, paged = pair(use_flash_attention(tiny(family, **FAMILIES[family]).half(), monkeypatch))
    check(stock, paged, **on_gpu(9, 3, 14), **FEW_TOKENS)
    assert_fused_and_replayed(paged)


def test_a_window_that_flash_attention_is_not_told_of(monkeypatch):
    model = tiny("phimoe", sliding_window=64, num_local_experts=2, num_experts_per_tok=2)
    stock, paged = pair(use_flash_attention(model.half(), monkeypatch))
    check(stock, paged, **on_gpu(20), **FEW_TOKENS)
    check(stock, paged, "cache", None, **on_gpu(150), **FEW_TOKENS)


def with_two_adapters(model, targets):
    torch.manual_seed(1)
    config = LoraConfig(r=4, lora_alpha=32, target_modules=targets, init_lora_weights=False)
    model = get_peft_model(model, config, adapter_name="a")
    model.add_adapter("b", copy.deepcopy(config))
    return model.eval()


def test_adapters_on_the_head_in_a_bucket_with_as_many_rows_as_tokens():
    stock, paged = pair(with_two_adapters(tiny(), ["q_proj", "lm_head"]))
    check(stock, paged, **on_gpu(4, 3, 5, 4), **FEW_TOKENS, adapter_names=["a", "b", "__base__", "b"])
    assert any(bucket.rows == bucket.tokens and not bucket.is_decode for bucket in graphs_of(unwrap(paged)))


def test_adapters_within_a_mixer_are_not_mixed():
    stock, paged = pair(with_two_adapters(sweep.shrink("lfm2")[0], ["in_proj"]))
    arguments = on_gpu(3, 7, 5) | FEW_TOKENS | {"adapter_names": ["a", "b", "__base__"]}
    assert torch.equal(paged.generate(**arguments), stock.generate(**arguments))
    assert hf_paged.stats(paged).route in ("cache", "stock")


@pytest.mark.parametrize("interprets", [False, True])
def test_float16_on_a_t4(interprets, interpret, machine, monkeypatch, fresh_selection):
    monkeypatch.setattr(machine, "capability", (7, 5))
    interpret(interprets)
    attend, longest = Plan.attend, set()
    monkeypatch.setattr(Plan, "attend", lambda *given: longest.add(given[3].max_query_len) or attend(*given))
    stock, paged = pair(tiny(num_hidden_layers=1).half())
    check(stock, paged, **on_gpu(9, 3), **FEW_TOKENS)
    assert_fused_and_replayed(paged)
    assert longest == {1}, "prompts go to SDPA"


@pytest.mark.parametrize("family", ["llama", "gemma2", "gpt_oss"])
def test_attention_that_fails_its_check_costs_neither_fusions_nor_graphs(family, monkeypatch, fresh_selection):
    monkeypatch.setattr(Plan, "attend", lambda plan, query, *_: torch.zeros_like(query))
    with pytest.warns(RuntimeWarning, match="the slower 'sdpa'"):
        stock, paged = pair(tiny(family, **FAMILIES[family]))
        models.check(stock, paged, "continuous", "sdpa", **on_gpu(9, 3, 14), **FEW_TOKENS)
    assert_fused_and_replayed(paged)


def test_fusions_that_fail_their_check_cost_neither_attention_nor_graphs(monkeypatch, fresh_selection):
    monkeypatch.setattr("hf_paged.kernels.triton.fusions.TritonFusions.compile", None)
    with pytest.warns(RuntimeWarning, match="fusions"):
        stock, paged = pair()
        models.check(stock, paged, "continuous", "triton", **on_gpu(9, 3), **FEW_TOKENS)
    assert graphs_of(paged) and not hf_paged.stats(paged).fused


def policy(lora_dropout, checkpoints, is_wrapped, enables):
    """A model as TRL and Accelerate leave it. With no `lora_dropout`, all its weights train, in float32."""
    model = tiny().to(torch.float32 if lora_dropout is None else torch.bfloat16).cuda()
    model = hf_paged.enable(model, speculate=False) if enables else model
    if lora_dropout is not None:
        torch.manual_seed(0)
        lora = LoraConfig(r=4, target_modules="all-linear", lora_dropout=lora_dropout, init_lora_weights=False)
        model = get_peft_model(model, lora)
    if checkpoints:
        model.gradient_checkpointing_enable()
    if is_wrapped:
        model.forward = convert_outputs_to_fp32(torch.autocast("cuda", torch.bfloat16)(model.forward))
    return model.train()


@contextlib.contextmanager
def rollout(model, checkpoints, is_wrapped):
    if checkpoints:
        model.gradient_checkpointing_disable()
    with torch.no_grad(), torch.autocast("cuda", torch.bfloat16, enabled=not is_wrapped):
        yield
    if checkpoints:
        model.gradient_checkpointing_enable()


GRPO = {
    "LoRA": (0.0, False, True),
    "LoRA with checkpointing": (0.0, True, True),
    "LoRA with dropout": (0.05, True, True),
    "LoRA under the caller's autocast": (0.0, False, False),
    "all weights in float32": (None, True, True),
}


@pytest.mark.parametrize("setup", GRPO)
def test_rollouts_replay_the_same_graphs_between_optimizer_steps(setup, machine, caplog):
    _, *habits = GRPO[setup]
    model, counts = policy(*GRPO[setup], enables=True), []
    optimizer = torch.optim.SGD([parameter for parameter in model.parameters() if parameter.requires_grad], 0.01)
    prompts = on_gpu(4)["input_ids"].repeat(32, 1)
    for _ in range(4):
        machine.counts.clear()
        with rollout(model, *habits), caplog.at_level(logging.WARNING, "hf_paged"):
            completions = model.generate(input_ids=prompts, do_sample=True, **FEW_TOKENS)
        counts.append((machine.counts["captures"], machine.counts["replays"]))
        models.assert_route(model, "continuous", "triton")
        assert model(input_ids=completions[:2], labels=completions[:2]).loss.requires_grad
        for parameter in optimizer.param_groups[0]["params"]:  # the pretend device has no backward
            parameter.grad = torch.randn_like(parameter)
        optimizer.step()
    assert counts[2:] == [(0, 5)] * 2
    assert not [record for record in caplog.records if record.name == "hf_paged"]


@pytest.mark.parametrize("setup", ["LoRA under the caller's autocast", "all weights in float32"])
@pytest.mark.parametrize("fuses", [True, False])
def test_graphs_under_autocast_read_the_weights_as_they_are_now(setup, fuses, monkeypatch):
    if not fuses:  # autocast then casts the weights itself
        monkeypatch.setattr("hf_paged.patches.probe.assembly.select_fusions", lambda *_: None)
    _, *habits = GRPO[setup]
    stock, paged = (policy(*GRPO[setup], enables) for enables in (False, True))
    held, prompts = [], on_gpu(4, 7)
    for _ in range(3):
        with rollout(paged, *habits):
            tokens, logits = models.with_logits(paged, **prompts, **FEW_TOKENS)
        models.assert_route(paged, "continuous", "triton")
        with rollout(stock, *habits):
            expected = stock(input_ids=tokens[1:, :-1]).logits[0, -len(logits) :].float()
        assert (torch.stack(logits)[:, 1] - expected).norm() < 0.05 * expected.norm()
        held.append(copy.copy(graphs_of(unwrap(paged))))
        for parameter in (*stock.parameters(), *paged.parameters()):
            if parameter.requires_grad and parameter.ndim == 2:
                parameter.detach().copy_(parameter.detach().flip(0))
    assert held[1] and list(map(id, held[1].values())) == list(map(id, held[2].values()))


def test_a_servers_mixed_load_is_replayed(machine):
    """Requests arrive while others decode, so that about every other step holds a prompt."""
    stock, paged = pair(max_batch_tokens=64)
    draw, calls = random.Random(0), []
    for index in range(40):
        arguments = on_gpu(draw.randint(2, 90), seed=index) | ENDLESS | {"max_new_tokens": draw.randint(2, 14)}
        calls.append((arguments, models.submit(paged, "triton", **arguments)))
        for _ in range(draw.randint(0, 3)):
            calls[-1][1].handle.step()
    results = [call.output() for _, call in calls]
    replays = machine.counts["replays"] - machine.counts["captures"]  # each capture is checked with one
    assert replays >= 0.9 * hf_paged.stats(paged).steps and machine.counts["captures"] < 20
    assert {bucket.is_decode for bucket in graphs_of(paged)} == {True, False}
    for (arguments, _), result in zip(calls, results, strict=True):
        assert torch.equal(result, stock.generate(**arguments))


@pytest.mark.parametrize("family", ["llama", "gemma2"])
def test_mixed_steps_on_the_kernels_themselves(family, interpret):
    stock, paged = pair(tiny(family, **FAMILIES[family]), max_batch_tokens=20)
    check(stock, paged, **on_gpu(2), max_new_tokens=1)
    hf_paged.release(paged)
    interpret()
    check(stock, paged, **on_gpu(3, 30, 5), **ENDLESS | {"max_new_tokens": 2})
    assert not all(bucket.is_decode for bucket in graphs_of(paged))
