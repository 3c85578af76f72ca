"""What `kv_budget` costs and saves on real text, beside the full cache and the first tokens plus a window.

python -m benchmarks.eviction --data DIR

Each long `.txt` file under DIR gives a prompt, and then the text that is scored, which meets the very evictions that
decoding it would. Without `--data`, the texts are chapters of the Python reference that ship with Python.
"""

import argparse
import statistics
from contextlib import ExitStack
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer

import hf_paged
from benchmarks.decoding import MIB, decode_rate, forward, report
from hf_paged.engine.memory import eviction

BLOCK_SIZE = 16
DECODE_STEPS = 2 * BLOCK_SIZE  # so that their mean includes evictions

# What each policy replaces in `hf_paged.engine.memory.eviction`.
POLICIES: dict[str, dict[str, Any]] = {
    "kv_budget": {},
    "window": {  # the first block, and the newest tokens
        "token_scores": lambda _, blocks: torch.arange(len(blocks) * BLOCK_SIZE).view(-1, BLOCK_SIZE).float(),
        "block_to_evict": lambda _: 1,
    },
    "scores-only": {  # neither the first block nor the newest is spared
        "tokens_to_keep": lambda scores, count, _: scores.topk(count).indices.sort().values,
        "block_to_evict": lambda scores: scores.index(min(scores)),
    },
    "log-mean": {"layer_scores": lambda keys, values: (values / keys).log().mean(-1)},
    "whole-layer": {"layer_scores": lambda keys, values: values.norm(dim=-1) / keys.norm(dim=-1)},
}


def load_texts(data: Path | None, tokenizer: Any, count: int, length: int) -> dict[str, list[int]]:
    texts = {path.name: path.read_text("utf-8") for path in sorted(data.rglob("*.txt"))} if data else topics
    # Indentation and line breaks would be most of what is predicted.
    encoded = ((name, tokenizer(" ".join(text.split()), verbose=False).input_ids) for name, text in texts.items())
    long = [(name, tokens[:length]) for name, tokens in encoded if len(tokens) >= length]
    if not long:
        raise SystemExit(f"no .txt file has {length} tokens: give other --data, or lower --prompt and --scored")
    return dict(long[:count])


def measure(model: Any, tokens: Tensor, prompt: int, budget: int | None) -> dict[str, float]:
    hf_paged.enable(model, block_size=BLOCK_SIZE, kv_budget=budget, prefix_cache=False, speculate=False)
    cache, end, losses = hf_paged.PagedCache(model), tokens.shape[1] - DECODE_STEPS, []
    forward(model, tokens[:, :prompt], cache)
    for start in range(prompt, end, 128):  # in parts, as the logits are large
        stop = min(start + 128, end)
        logits = forward(model, tokens[:, start:stop], cache, stop - start).float()
        losses.append(-logits.log_softmax(-1).gather(2, tokens[:, start + 1 : stop + 1, None]))
    rate = decode_rate(model, tokens[:, end:], cache, statistics.mean)
    hf_paged.release(model)
    stats = hf_paged.stats(model)
    block_mib = stats.committed_bytes / stats.blocks_in_use / MIB
    return {
        "perplexity": float(torch.cat(losses, dim=1).mean().exp()),
        "decode": rate,
        "mib": stats.blocks_in_use * block_mib,
        "peak_mib": stats.peak_blocks * block_mib,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--budgets", nargs="+", type=int, default=[256, 512, 1024])
    parser.add_argument("--policies", nargs="+", choices=POLICIES, default=["kv_budget", "window"])
    parser.add_argument("--texts", type=int, default=2, help="how many, as one batch")
    parser.add_argument("--prompt", type=int, default=1152, help="tokens")
    parser.add_argument("--scored", type=int, default=640, help="tokens")
    parser.add_argument("--output", default="docs/results/eviction.json")
    args = parser.parse_args()
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    texts = load_texts(args.data, tokenizer, args.texts, args.prompt + args.scored + DECODE_STEPS)
    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.bfloat16)
    runs: list[dict[str, Any]] = []
    for budget, policy in [(None, "full cache"), *((b, p) for b in args.budgets for p in args.policies)]:
        with ExitStack() as stack:
            for name, function in POLICIES.get(policy, {}).items():
                stack.enter_context(patch.object(eviction, name, function))
            result = measure(model, torch.tensor(list(texts.values())), args.prompt, budget)
        runs.append({"policy": policy, "budget": budget, **result})
    table = [["Policy", "Budget", "Perplexity", "Decode, tokens/s", "KV at the end, MiB", "KV at its peak, MiB"]]
    for run in runs:
        figures = f"{run['perplexity']:.2f}", f"{run['decode']:.1f}", f"{run['mib']:.1f}", f"{run['peak_mib']:.1f}"
        table.append([run["policy"], str(run["budget"] or ""), *figures])
    report(args, {"texts": list(texts), "runs": runs}, table)


if __name__ == "__main__":
    main()
