"""The part of `benchmarks.gpu` for three usual set-ups: RL rollouts, a server's load, and a T4's kernels."""

import importlib.util
from dataclasses import replace
from typing import Any
from unittest import mock

import torch

from benchmarks import report
from benchmarks.gpu_measuring import Pairs, Task, guarded, measure_one_batch, measure_ours, random_model
from benchmarks.gpu_traffic import Traffic, all_traffic
from hf_paged.engine.cuda import buckets
from hf_paged.kernels.triton import backend, linears, runtime
from hf_paged.session.pickling import portable

SHAPE = "Qwen2.5-1.5B"
ROLLOUTS = {"grpo": 0.0, "grpo with dropout": 0.05}


def as_policy(model: Any, dropout: float) -> Any:
    """As TRL has it in a rollout: with LoRA, in train mode."""
    from peft import LoraConfig, get_peft_model

    return get_peft_model(model, LoraConfig(r=16, target_modules="all-linear", lora_dropout=dropout)).train()


def run_setups(task: Task) -> None:
    traffic, slot = all_traffic(task.scale), Pairs(task).slot
    lengths = {name: 2 * getattr(traffic["sample"], name) for name in ("prompt_lengths", "output_lengths")}
    rollouts = replace(traffic["sample"], name="grpo", **lengths)
    for case, dropout in ROLLOUTS.items() if importlib.util.find_spec("peft") else ():
        stock = random_model(task, SHAPE)
        stock, paged = as_policy(portable(stock), dropout), as_policy(report.enable(stock), dropout)
        with torch.autocast("cuda", torch.bfloat16):
            guarded(measure_ours, paged, rollouts, slot(case, "ours", 1 / 5))
            guarded(measure_one_batch, stock, rollouts, slot(case, "peer", 1 / 7))

    # So few rows run at once that prompts keep joining those that decode. The peer runs such steps eagerly.
    load = Traffic("mixed", traffic["instruct"].prompt_lengths, traffic["fewshot"].prompt_lengths * 2)
    load = replace(load, output_lengths=load.output_lengths[: len(load.prompt_lengths)])
    paged = report.enable(random_model(task, SHAPE), max_running=max(1, 16 // task.scale))
    guarded(measure_ours, paged, load, slot("mixed steps", "ours", 1 / 4))
    with mock.patch.object(buckets, "MAX_MIXED_TOKENS", 0):
        guarded(measure_ours, paged, load, slot("mixed steps", "peer", 1 / 3))

    # This GPU runs the tiles, and the SDPA for prompts, that a T4 gets.
    stock = random_model(task, SHAPE).half()
    as_t4 = runtime.describe_gpu(stock.device)._replace(capability=(7, 5), shared_memory=64 * 1024)
    with (
        mock.patch.object(backend, "describe_gpu", lambda device: as_t4),
        mock.patch.object(linears, "describe_gpu", lambda device: as_t4),
    ):
        guarded(measure_ours, report.enable(portable(stock)), traffic["single"], slot("as a T4", "ours", 1 / 2))
    guarded(measure_one_batch, stock, traffic["single"], slot("as a T4", "peer", 0.8))
