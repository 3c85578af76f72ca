"""Mixed requests from many threads on tiny models in tight pools, while things go wrong on purpose.

python -m benchmarks.soak --requests 100000 --output docs/results/soak.json

A request is one prompt, and a call holds up to 16. The seed fixes the calls and the weights, but not how the threads
interleave, and so not which call an injected failure hits.
"""

import argparse
import copy
import faulthandler
import gc
import json
import logging
import random
import sys
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any
from unittest import mock

import psutil
import torch
from torch import Tensor
from transformers import AutoConfig, AutoModelForCausalLM, LlavaConfig, LlavaForConditionalGeneration

import hf_paged
from benchmarks.engines import stream_tokens
from hf_paged.engine.forward_batch import ForwardBatch
from hf_paged.engine.memory.arena import MappedArena, TensorArena
from hf_paged.patches.compat import CACHE

logger = logging.getLogger("soak")
VOCAB, PAD, EOS = 97, 0, 2
IMAGE, IMAGE_TOKENS = VOCAB - 1, 4
NUM_MODELS = 4  # the last one sees images
BLOCK_SIZE, NUM_BLOCKS = 4, 160
TOP_K = 3
TIE = 1e-4  # scores this close may be ranked either way
HANG_SECONDS = 120  # for one round
INJECTED = "injected by the soak"
# The kinds of call: how often each is drawn, and the most prompts in one.
KINDS = {
    "greedy": (36, 16),
    "penalty": (8, 16),
    "sample": (12, 16),
    "beam": (5, 3),
    "images": (10, 16),
    "lockstep": (4, 16),
    "cache": (2, 2),
    "two turns": (3, 1),
    "stream": (6, 1),
    "closed stream": (6, 1),
    "interrupted": (4, 1),
    "raising streamer": (3, 4),
    "raising processor": (3, 16),
    "oversized": (1, 4),
}


class CallbackError(Exception):
    pass


EXPECTED_ERRORS = {
    "interrupted": KeyboardInterrupt,
    "raising streamer": CallbackError,
    "raising processor": CallbackError,
    "oversized": hf_paged.CapacityError,
}


@dataclass(frozen=True)
class Order:
    """One call to make."""

    kind: str
    model: int
    prompts: list[list[int]]
    new_tokens: int
    compared: bool
    images: tuple[int, ...] = ()  # the seed of each prompt's

    def arguments(self) -> dict[str, Any]:
        width = max(map(len, self.prompts))
        ids = torch.tensor([[PAD] * (width - len(prompt)) + prompt for prompt in self.prompts])
        settings: dict[str, dict[str, Any]] = {
            "penalty": {"no_repeat_ngram_size": 2},
            "sample": {"do_sample": True, "top_k": TOP_K, "num_return_sequences": 2},
            "beam": {"num_beams": 3},
            "lockstep": {"logits_processor": [lambda _, scores: scores.roll(1, -1)]},
            "cache": {"output_attentions": True, "return_dict_in_generate": True},
        }
        inputs = {"input_ids": ids, "attention_mask": (ids != PAD).long(), "max_new_tokens": self.new_tokens}
        if self.images:
            pixels = [torch.randn(3, 8, 8, generator=torch.Generator().manual_seed(seed)) for seed in self.images]
            inputs["pixel_values"] = torch.stack(pixels)
        return inputs | settings.get(self.kind, {})


class Fuse:
    """A streamer or a logits processor that raises when it is called for the second time."""

    def __init__(self, error: type[BaseException]) -> None:
        self.error, self.calls = error, 0

    def __call__(self, _: Tensor, scores: Tensor | None = None) -> Tensor | None:
        self.calls += 1
        if self.calls == 2:
            raise self.error
        return scores

    put = __call__

    def end(self) -> None:
        pass


@dataclass
class Report:
    requests: Counter[str] = field(default_factory=Counter)  # by kind
    outcomes: Counter[str] = field(default_factory=Counter)  # of requests
    injected: Counter[str] = field(default_factory=Counter)
    engine: Counter[str] = field(default_factory=Counter)
    resident_mib: list[float] = field(default_factory=list)  # after each round
    problems: list[str] = field(default_factory=list)

    @property
    def growth_mib(self) -> float:
        """Over the second half of the rounds, when caches are warm."""
        return round(self.resident_mib[-1] - self.resident_mib[(len(self.resident_mib) - 1) // 2], 1)


def make_models(seed: int) -> list[tuple[Any, Any]]:
    """Stock and enabled copies of a plain model, one with a window, one with a delta rule, and a hybrid with a tower.

    By turns, they recompute and swap.
    """
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "initializer_range": 0.3}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 8}
    tokens = {"vocab_size": VOCAB, "pad_token_id": PAD, "bos_token_id": 1, "eos_token_id": EOS}
    window = {"use_sliding_window": True, "sliding_window": 9, "max_window_layers": 1}
    delta_rule = {
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 4,
        "layer_types": ["linear_attention", "full_attention"],
    }
    delta_rule |= {"linear_key_head_dim": 8, "linear_value_head_dim": 8}
    variants: dict[str, Any] = {
        "llama": {},
        "qwen2": window,
        "qwen3_5_text": delta_rule,
        "lfm2": {"full_attn_idxs": [1]},
    }
    *configs, text = (AutoConfig.for_model(name, **sizes | heads | tokens | own) for name, own in variants.items())
    vision = AutoConfig.for_model("clip_vision_model", **sizes, num_attention_heads=2, image_size=8, patch_size=4)
    torch.manual_seed(seed)
    models = [AutoModelForCausalLM.from_config(config) for config in configs]
    models.append(
        LlavaForConditionalGeneration(LlavaConfig(vision_config=vision, text_config=text, image_token_index=IMAGE))
    )
    options: dict[str, Any] = {"block_size": BLOCK_SIZE, "num_blocks": NUM_BLOCKS, "progress": False}
    preemptions: list[Any] = ["recompute", "swap"] * 2
    return [
        (stock.eval(), hf_paged.enable(copy.deepcopy(stock), preemption=preemption, **options))
        for stock, preemption in zip(models, preemptions, strict=True)
    ]


def draw_orders(rng: random.Random, prefixes: list[list[int]], count: int, compared: float) -> list[Order]:
    orders = []
    while count:
        kind = rng.choices(list(KINDS), [weight for weight, _ in KINDS.values()])[0]
        prompts = [
            rng.choice(prefixes) + rng.choices(range(3, IMAGE), k=rng.randint(1, 12))
            for _ in range(min(count, rng.randint(1, KINDS[kind][1])))
        ]
        if kind == "oversized":
            prompts[-1] = [3] * (BLOCK_SIZE * NUM_BLOCKS + 1)
        model, images = rng.randrange(NUM_MODELS), tuple(rng.randrange(3) for _ in prompts if kind == "images")
        if images:
            model, prompts = (
                NUM_MODELS - 1,
                [[*prompt[:-1][:2], *[IMAGE] * IMAGE_TOKENS, *prompt] for prompt in prompts],
            )
        orders.append(Order(kind, model, prompts, rng.randint(2, 12), rng.random() < compared, images))
        count -= len(prompts)
    return orders


def serve(model: Any, order: Order) -> Tensor | BaseException:
    """Make a call, and return its sequences or what it raised."""
    arguments = order.arguments()
    generate = partial(model.generate, **arguments)
    try:
        if order.kind == "raising processor":
            return generate(logits_processor=[Fuse(CallbackError)], min_new_tokens=2)
        if order.kind in ("interrupted", "raising streamer"):
            return generate(streamer=Fuse(EXPECTED_ERRORS[order.kind]))
        if order.kind in ("stream", "closed stream"):
            settings = {name: value for name, value in arguments.items() if name not in ("input_ids", "attention_mask")}
            stream = stream_tokens(model, order.prompts[0], settings)
            tokens = islice(stream, None if order.kind == "stream" else 1)
            del stream  # so that it is closed by being dropped
            return torch.tensor([order.prompts[0] + list(tokens)])
        if order.kind == "two turns":
            first = generate(max_new_tokens=1, return_dict_in_generate=True)
            if first.sequences[0, -1] == EOS:
                return first.sequences
            mask, rest = torch.ones_like(first.sequences), order.new_tokens - 1
            return model.generate(first.sequences, attention_mask=mask, max_new_tokens=rest, **{CACHE: first[CACHE]})
        result = generate()
        return getattr(result, "sequences", result)
    except BaseException as error:
        return error


def agrees(stock: Any, order: Order, actual: Tensor) -> bool:
    arguments = order.arguments()
    width = arguments["input_ids"].shape[1]
    if order.kind == "sample":
        return _is_among_top_k(stock, arguments["attention_mask"].repeat_interleave(2, 0), actual)
    if order.kind == "beam":
        return torch.equal(actual, stock.generate(**arguments))
    if order.kind == "closed stream":
        arguments["max_new_tokens"] = 1
    expected = stock.generate(**arguments | {"return_dict_in_generate": True, "output_scores": True})
    for row, (ours, theirs) in enumerate(zip(actual.tolist(), expected.sequences.tolist(), strict=True)):
        if ours != theirs:
            first = next((i for i, (a, b) in enumerate(zip(ours, theirs, strict=False)) if a != b), -1)
            scores = expected.scores[first - width][row] if first >= width else None
            if scores is None or not abs(scores[theirs[first]] - scores[ours[first]]) < TIE:
                return False
    return True


@torch.no_grad()
def _is_among_top_k(stock: Any, prompt_mask: Tensor, actual: Tensor) -> bool:
    """Samples cannot equal stock's, but each must be a token that stock could have drawn."""
    width = prompt_mask.shape[1]
    new = actual[:, width:]
    mask = torch.cat([prompt_mask, torch.ones_like(new)], dim=1)
    logits = stock(actual, attention_mask=mask, position_ids=(mask.cumsum(1) - 1).clamp_min(0)).logits
    logits = logits[:, width - 1 : -1]
    possible = logits.gather(2, new[..., None])[..., 0] >= logits.topk(TOP_K).values[..., -1] - TIE
    ended = (new == EOS).cumsum(1) > (new == EOS).long()
    return bool(torch.where(ended, new == PAD, possible).all())


def judge(stock: Any, order: Order, result: Tensor | BaseException) -> str | None:
    """The outcome of a call, or None if it is one that must not happen."""
    if isinstance(result, hf_paged.CapacityError) and INJECTED in str(result.__cause__):
        return "CapacityError from a failed allocation"
    if order.kind in EXPECTED_ERRORS:
        return "raised its own error" if isinstance(result, EXPECTED_ERRORS[order.kind]) else None
    if isinstance(result, BaseException):
        return None
    if order.compared:
        return "agreed with stock" if agrees(stock, order, result) else None
    return "returned, not compared"


@contextmanager
def failing_allocations(rng: random.Random, injected: Counter[str]) -> Iterator[None]:
    """Growing a pool fails now and then, and so does a forward, when some of its layers have written their KV."""

    def flaky(function: Callable[..., Any], name: str, chance: Callable[..., float]) -> Callable[..., Any]:
        def wrapper(*args: Any) -> Any:
            if rng.random() < chance(*args):
                injected[name] += 1
                raise torch.OutOfMemoryError(INJECTED)
            return function(*args)

        return wrapper

    def when_growing(arena: Any, count: int) -> float:
        return 0.05 * (count > len(arena.rows))

    with (
        mock.patch.object(ForwardBatch, "layer", flaky(ForwardBatch.layer, "forward", lambda *_: 0.003)),
        mock.patch.object(MappedArena, "resize", flaky(MappedArena.resize, "pool", when_growing)),
        mock.patch.object(TensorArena, "resize", flaky(TensorArena.resize, "pool", when_growing)),
    ):
        yield


@torch.no_grad()
def update_weights(stock: Any, paged: Any, untracked: bool) -> None:
    """As an optimizer does it, or through `.data`, which leaves no trace in a tensor's version."""
    for theirs, ours in zip(stock.parameters(), paged.parameters(), strict=True):
        theirs.mul_(0.95).add_(torch.randn_like(theirs), alpha=0.1)
        (ours.data if untracked else ours).copy_(theirs)


def soak(requests: int, rounds: int, threads: int = 16, seed: int = 0, compared: float = 0.1) -> Report:
    rng, faults, report = random.Random(seed), random.Random(seed + 1), Report()
    pairs = make_models(seed)
    # They outlive every weight update, so that stale KV in the prefix cache would be found.
    prefixes = [rng.choices(range(3, IMAGE), k=length) for length in (0, 0, 4, 7, 12, 18)]
    with ThreadPoolExecutor(threads) as pool:
        for index in range(rounds):
            orders = draw_orders(rng, prefixes, (requests + index) // rounds, compared)
            faulthandler.dump_traceback_later(HANG_SECONDS, exit=True, file=sys.__stderr__ or sys.stderr)
            with failing_allocations(faults, report.injected):
                results = list(pool.map(lambda order: serve(pairs[order.model][1], order), orders))
            faulthandler.cancel_dump_traceback_later()
            for order, result in zip(orders, results, strict=True):
                outcome = judge(pairs[order.model][0], order, result)
                report.requests[order.kind] += len(order.prompts)
                report.outcomes[outcome or "wrong"] += len(order.prompts)
                if outcome is None:
                    report.problems.append(f"round {index}: {order.kind} on model {order.model} gave {result!r}")
            del results, result
            gc.collect()
            for stock, paged in pairs:
                if leaked := hf_paged.stats(paged).blocks_in_use:
                    report.problems.append(f"round {index}: {leaked} blocks leaked")
                update_weights(stock, paged, untracked=index % 2 == 1)
            report.resident_mib.append(round(psutil.Process().memory_info().rss / 2**20, 1))
            logger.info("round %d: %s MiB, %d problems", index, report.resident_mib[-1], len(report.problems))
    for _, paged in pairs:
        hf_paged.release(paged)
        stats = hf_paged.stats(paged)
        for name in ("generated_tokens", "cached_tokens", "preemptions", "swapped_blocks"):
            report.engine[name] += getattr(stats, name)
        if stats.committed_bytes:
            report.problems.append(f"{stats.committed_bytes} bytes are still committed after release")
    return report


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--requests", type=int, default=100_000)
    parser.add_argument("--rounds", type=int, default=50, help="the weights change after each")
    parser.add_argument("--threads", type=int, default=16)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--compared", type=float, default=0.1, help="the share of calls that is compared with stock")
    parser.add_argument("--max-growth", type=float, default=16, help="MiB, over the second half of the rounds")
    parser.add_argument("--output", type=Path)
    args = parser.parse_args()
    logging.basicConfig(format="%(message)s")
    logger.setLevel(logging.INFO)
    logging.getLogger("hf_paged").setLevel(logging.ERROR)
    report = soak(args.requests, args.rounds, args.threads, args.seed, args.compared)
    if report.growth_mib > args.max_growth:
        report.problems.append(f"resident memory grew by {report.growth_mib} MiB")
    settings = {name: getattr(args, name) for name in ("rounds", "threads", "seed", "compared")}
    text = json.dumps(settings | vars(report) | {"growth_mib": report.growth_mib}, indent=1)
    print(text)
    if args.output:
        args.output.write_text(text + "\n")
    sys.exit(bool(report.problems))


if __name__ == "__main__":
    main()
