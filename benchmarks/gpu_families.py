"""The part of `benchmarks.gpu` for other families at their published sizes, each against stock on the same weights."""

import gc
import importlib.util
from dataclasses import replace
from typing import Any

import torch

from benchmarks import report
from benchmarks.gpu_measuring import Pairs, Task, guarded, measure_one_batch, measure_ours, random_model
from benchmarks.gpu_traffic import all_traffic
from hf_paged.session.pickling import portable

FAMILIES = "Qwen3.5-9B", "Qwen3-30B-A3B", "DeepSeek-V2-Lite", "Gemma-3-4B"
NF4 = "Llama-8B in NF4"
NEW_TOKENS = 64


def in_nf4(model: Any) -> Any:
    """As Transformers loads it: all but the head."""
    from bitsandbytes.nn import Linear4bit, Params4bit

    for parent in list(model.model.modules()):
        for name, dense in parent.named_children():
            if type(dense) is torch.nn.Linear:
                layer = Linear4bit(
                    dense.in_features, dense.out_features, False, model.dtype, False, "nf4", device="meta"
                )
                codes: Any = Params4bit(
                    dense.weight.data, False, quant_type="nf4", compress_statistics=False, module=layer
                )
                layer.weight = codes.to(dense.weight.device)
                setattr(parent, name, layer)
    return model.eval()


def run_families(task: Task) -> None:
    traffic, pairs = all_traffic(task.scale), Pairs(task)
    names = FAMILIES[-1:] if task.rehearsal else FAMILIES + (NF4,) * bool(importlib.util.find_spec("bitsandbytes"))
    for index, name in enumerate(names):
        stock = in_nf4(random_model(task, "Llama-8B")) if name == NF4 else random_model(task, name)
        paged, slots_left = report.enable(portable(stock)), 4 * (len(names) - index)
        for workload in ("single", "instruct"):
            own = traffic[workload]
            own = replace(own, output_lengths=[min(length, NEW_TOKENS) for length in own.output_lengths])
            guarded(measure_ours, paged, own, pairs.slot(f"{name}, {workload}", "ours", 1 / slots_left))
            guarded(measure_one_batch, stock, own, pairs.slot(f"{name}, {workload}", "peer", 1 / (slots_left - 1)))
            slots_left -= 2
        del stock, paged
        gc.collect()
        torch.cuda.empty_cache()
