"""Runs one workload, read from standard input, on OpenVINO GenAI. Loading and a warm-up are not timed."""

import json
import sys
import time
from typing import Any

import numpy as np
import openvino
import openvino_genai


def main() -> None:
    workload = json.load(sys.stdin)
    settings = workload["settings"]
    scheduler = openvino_genai.SchedulerConfig()
    scheduler.enable_prefix_caching, scheduler.max_num_batched_tokens, scheduler.cache_size = True, 512, 2
    # With no bf16 instructions it computes in fp32, as hf_paged does. Its default 8-bit KV would be lossy.
    has_bf16 = "BF16" in openvino.Core().get_property("CPU", "OPTIMIZATION_CAPABILITIES")
    compute, kv = ("bf16", "bf16") if has_bf16 else ("f32", "f16")
    properties = {"INFERENCE_PRECISION_HINT": compute, "KV_CACHE_PRECISION": kv}
    properties["INFERENCE_NUM_THREADS"] = workload["threads"]
    pipeline = openvino_genai.ContinuousBatchingPipeline(sys.argv[1], scheduler, "CPU", properties)
    config = pipeline.get_config()
    config.do_sample, config.num_beams = settings["do_sample"], settings.get("num_beams", 1)
    config.temperature, config.top_p = settings.get("temperature", 1.0), settings.get("top_p", 1.0)
    config.num_return_sequences = settings.get("num_return_sequences", 1)

    def run(prompts: list[list[int]], max_new_tokens: int) -> Any:
        config.max_new_tokens = max_new_tokens
        config.min_new_tokens = min(max_new_tokens, settings.get("min_new_tokens", 0))
        inputs = [openvino.Tensor(np.array([prompt], dtype=np.int64)) for prompt in prompts]
        return pipeline.generate(inputs, [config] * len(prompts))

    run([[100 + row] * 40 for row in range(min(8, len(workload["prompts"])))], 4)
    start = time.perf_counter()
    results = run(workload["prompts"], workload["max_new_tokens"])
    seconds = time.perf_counter() - start
    tokens = sum(len(ids) for result in results for ids in result.m_generation_ids)
    print(json.dumps({"tokens": tokens, "seconds": seconds, "setting": f"{compute} arithmetic, {kv} KV"}))


if __name__ == "__main__":
    main()
