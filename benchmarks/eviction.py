"""What `kv_budget` costs and saves on real text, beside the full cache and the first tokens plus a window.

python -m benchmarks.eviction --data DIR

Each long `.txt` file under DIR gives a prompt, and then the text that is scored, which meets the very evictions that
decoding it would. Without `--data`, the texts are chapters of the Python reference that ship with Python.

For recall, a made-up document states a number far from its end, and then asks for it. Only those documents count that
the full cache gets right.
"""

import argparse
import random
import statistics
from contextlib import ExitStack
from itertools import accumulate, chain
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer

import hf_paged
from benchmarks.decoding import MIB, decode_rate, forward, report
from hf_paged.engine.memory import eviction, kv_cache

BLOCK_SIZE = 16
DECODE_STEPS = 2 * BLOCK_SIZE  # so that their mean includes evictions
TOKEN_SCORES = eviction.token_scores
THINGS = ["barn", "boat", "cellar", "garden", "kitchen", "library", "mill", "shop", "stable", "tower", "wagon", "well"]
COLOURS = ["black", "blue", "brown", "green", "grey", "red", "white", "yellow"]
DOINGS = ["was painted", "stood empty", "was sold", "was mended", "was visited", "was locked", "was flooded"]
SEASONS = ["spring", "summer", "autumn", "winter"]


def drop_oldest(memory: Any, plan: Any) -> None:
    for pool in (pool for kv in memory.kv for pool in kv):
        pool[list(plan.blocks[1:-2])] = pool[list(plan.blocks[2:-1])]


# What each policy replaces in `hf_paged.engine.memory.eviction`, or in `kv_cache` beside it.
POLICIES: dict[str, dict[str, Any]] = {
    "kv_budget": {},
    "window": {  # the first block, and the newest tokens
        "tokens_to_keep": lambda scores, count, size: torch.cat(
            [torch.arange(size), torch.arange(len(scores))[size - count :]]
        ),
        "evict": drop_oldest,
    },
    "one choice for all layers": {"token_scores": lambda *a: TOKEN_SCORES(*a).mean(0).expand(len(a[0].layers), -1, -1)},
}


def load_texts(data: Path | None, tokenizer: Any, count: int, length: int) -> dict[str, list[int]]:
    texts = {path.name: path.read_text("utf-8") for path in sorted(data.rglob("*.txt"))} if data else topics
    # Indentation and line breaks would be most of what is predicted.
    encoded = ((name, tokenizer(" ".join(text.split()), verbose=False).input_ids) for name, text in texts.items())
    long = [(name, tokens[:length]) for name, tokens in encoded if len(tokens) >= length]
    if not long:
        raise SystemExit(f"no .txt file has {length} tokens: give other --data, or lower --prompt and --scored")
    return dict(long[:count])


def losses(model: Any, tokens: Tensor, cache: Any, start: int) -> Tensor:
    """Feed the tokens from `start` on but the last, in parts as the logits are large, and score what follows each."""
    parts = zip(tokens[:, start:-1].split(128, 1), tokens[:, start + 1 :, None].split(128, 1), strict=True)
    logits = ((forward(model, given, cache, given.shape[1]).float(), following) for given, following in parts)
    return torch.cat([-each.log_softmax(-1).gather(2, following) for each, following in logits], 1)


def make_documents(tokenizer: Any, count: int, length: int) -> list[tuple[list[int], str]]:
    """Each with its answer. The fact lies at evenly spaced places in the first half."""
    rng, documents = random.Random(0), []
    for index in range(count):
        choices = (map(rng.choice, (COLOURS, THINGS, DOINGS, SEASONS)) for _ in range(length // 8))
        sentences = [" The {} {} {} last {}.".format(*each) for each in choices]
        filler = tokenizer(sentences).input_ids
        filler = filler[: sum(total <= length - 32 for total in accumulate(map(len, filler)))]
        answer, question = str(rng.randrange(1000, 10000)), " The secret number of the safe is"
        filler.insert(3 + index * len(filler) // (2 * count), tokenizer(f"{question} {answer}.").input_ids)
        documents.append(([*chain(*filler), *tokenizer(question).input_ids], answer))
    return documents


def recalled(model: Any, tokenizer: Any, documents: list[tuple[list[int], str]]) -> list[tuple[list[int], str]]:
    inputs = tokenizer.pad({"input_ids": [tokens for tokens, _ in documents]}, padding_side="left", return_tensors="pt")
    texts = tokenizer.batch_decode(model.generate(**inputs, max_new_tokens=6, do_sample=False)[:, -6:])
    return [document for document, text in zip(documents, texts, strict=True) if document[1] in text]


def measure(model: Any, tokens: Tensor, prompt: int, budget: int | None) -> dict[str, float]:
    hf_paged.enable(model, block_size=BLOCK_SIZE, kv_budget=budget, prefix_cache=False, speculate=False, progress=False)
    cache, end = hf_paged.PagedCache(model), tokens.shape[1] - DECODE_STEPS
    forward(model, tokens[:, :prompt], cache)
    perplexity = float(losses(model, tokens[:, : end + 1], cache, prompt).mean().exp())
    rate = decode_rate(model, tokens[:, end:], cache, statistics.mean)
    hf_paged.release(model)
    stats = hf_paged.stats(model)
    block_mib = stats.committed_bytes / stats.blocks_in_use / MIB
    return {
        "perplexity": perplexity,
        "decode": rate,
        "mib": stats.blocks_in_use * block_mib,
        "peak_mib": stats.peak_blocks * block_mib,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--budgets", nargs="+", type=int, default=[256, 512])
    parser.add_argument("--policies", nargs="+", choices=POLICIES, default=list(POLICIES))
    parser.add_argument("--texts", type=int, default=2, help="how many, as one batch")
    parser.add_argument("--prompt", type=int, default=1152, help="tokens")
    parser.add_argument("--scored", type=int, default=640, help="tokens")
    parser.add_argument("--documents", type=int, default=16, help="for recall, each as long as a prompt")
    parser.add_argument("--output", default="docs/results/eviction.json")
    args = parser.parse_args()
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    texts = load_texts(args.data, tokenizer, args.texts, args.prompt + args.scored + DECODE_STEPS)
    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.bfloat16)
    runs: list[dict[str, Any]] = []
    documents = make_documents(tokenizer, args.documents, args.prompt)
    for budget, policy in [(None, "full cache"), *((b, p) for b in args.budgets for p in args.policies)]:
        with ExitStack() as stack:
            for name, function in POLICIES.get(policy, {}).items():
                stack.enter_context(patch.object(kv_cache if name == "evict" else eviction, name, function))
            result = measure(model, torch.tensor(list(texts.values())), args.prompt, budget)
            right = recalled(model, tokenizer, documents)
        runs.append({"policy": policy, "budget": budget, "recalled": f"{len(right)} of {len(documents)}", **result})
        documents = documents if budget else right
    table = [
        ["Policy", "Budget", "Recalled", "Perplexity", "Decode, tokens/s", "KV at the end, MiB", "KV at its peak, MiB"]
    ]
    for run in runs:
        figures = f"{run['perplexity']:.2f}", f"{run['decode']:.1f}", f"{run['mib']:.1f}", f"{run['peak_mib']:.1f}"
        table.append([run["policy"], str(run["budget"] or ""), run["recalled"], *figures])
    report(args, {"texts": list(texts), "runs": runs}, table)


if __name__ == "__main__":
    main()
