"""Draws a model, options, a batch and arguments from a seed, and compares `generate` with stock.

For a long run: python -m tests.differential 5000
"""

import copy
import functools
import logging
import random
import re
import sys
import warnings
from collections import Counter

import torch
from transformers import DynamicCache

import hf_paged
from hf_paged.patches.compat import penalises_every_sample
from tests import sweep
from tests.support.models import EOS, PAD, VOCAB, always_drafting, assert_same, padded, tiny
from tests.support.ties import TIE, is_rounding_tie
from tests.support.vision import MOST_REPEATED_IMAGES, with_images

MODELS = {
    "llama": {},
    "gpt2": {},
    "qwen3": {},
    "mistral": {"sliding_window": 5},
    "gemma2": {"sliding_window": 6, "attn_logit_softcapping": 2.0, "attention": "eager"},
}
HYBRIDS = ("qwen3_5_text", "lfm2", "jamba")
WITH_IMAGES = ("llava", "qwen3_5")
CALLS_PER_SETUP = 5  # they share a pool and a prefix cache


@functools.cache
def models(name, device):
    stock = (tiny(name, **MODELS[name]) if name in MODELS else sweep.shrink(name, name in WITH_IMAGES)[0]).to(device)
    return stock, copy.deepcopy(stock)


class Recorder:
    """A stateful processor and criterion, which notes all that it is shown."""

    def __init__(self):
        self.seen = []

    def process(self, input_ids, scores):
        self.seen.append(input_ids.tolist())
        return scores.roll(len(self.seen) % 3, dims=1)

    def stop(self, input_ids, scores, **_):
        self.seen.append(input_ids.tolist())
        return input_ids[:, -1] % 11 == 0


def draw_options(rng):
    block_size = rng.choice([1, 2, 4, 8, 16])
    return {
        "block_size": block_size,
        "num_blocks": rng.choice([None, None, 400 // block_size, 80 // block_size + 14]),
        "max_batch_tokens": rng.choice([None, None, 3, 16]),
        "max_running": rng.choice([None, None, 1, 3]),
        "prefix_cache": rng.random() < 0.8,
        "preemption": rng.choice(["auto", "swap", "recompute"]),
        "backend": rng.choice(["cpu", "cpu", "cpu", "reference"]),
        "route": rng.choice(["auto"] * 10 + ["lockstep", "cache"]),
        "speculate": "auto" if block_size in (1, 4, 16) else False,
    }


def draw_call(rng, stem, model):
    def tokens(count):
        return [rng.randrange(3, VOCAB) for _ in range(count)]

    rows = [stem[: rng.choice([0, 0, 5, 12, 20])] + tokens(rng.randint(1, 8)) for _ in range(rng.randint(1, 4))]
    rows += rows[: rng.choice([0, 0, 1])]
    pad, side = rng.choice([PAD, EOS]), "right" if rng.random() < 0.04 else "left"
    if model.config.model_type in WITH_IMAGES:
        several = (2, 0)[:MOST_REPEATED_IMAGES]
        rows = [[*row[:-1][:4], rng.choice([(), (0,), (0,), (1,), several]), *row[:-1][4:], row[-1]] for row in rows]
        call = with_images(model, rows, side, pad) | {"pad_token_id": pad}
    else:
        call = padded(rows, side, pad) | {"pad_token_id": pad}
    width, new = call["input_ids"].shape[1], rng.randint(1, 10)
    if width > 2 and rng.random() < 0.06 and call["attention_mask"][0, -1] and "pixel_values" not in call:
        call["attention_mask"][0, rng.randrange(width - 1)] = 0
    call |= rng.choice([{"max_new_tokens": new}] * 3 + [{"max_length": width + new}])
    optional = {
        "eos_token_id": (0.5, lambda: [EOS, *tokens(rng.choice([1, 9]))]),
        "repetition_penalty": (0.15, lambda: rng.choice([0.7, 1.6])),
        "encoder_repetition_penalty": (0.05, lambda: 1.8),
        "no_repeat_ngram_size": (0.1, lambda: rng.randint(1, 3)),
        "encoder_no_repeat_ngram_size": (0.05, lambda: rng.randint(1, 2)),
        "min_new_tokens": (0.1, lambda: rng.randint(1, new)),
        "min_length": (0.05, lambda: width + rng.randint(0, new)),
        "bad_words_ids": (0.08, lambda: [tokens(rng.randint(1, 2)) for _ in range(20)]),
        "sequence_bias": (0.08, lambda: [[tokens(rng.randint(1, 2)), rng.uniform(-4, 4)] for _ in range(10)]),
        "suppress_tokens": (0.08, lambda: tokens(20)),
        "begin_suppress_tokens": (0.05, lambda: tokens(30)),
        "forced_eos_token_id": (0.05, lambda: EOS),
        "exponential_decay_length_penalty": (0.05, lambda: (2, 1.4)),
        "renormalize_logits": (0.05, lambda: True),
        "remove_invalid_values": (0.05, lambda: True),
        "return_dict_in_generate": (0.3, lambda: True),
        "output_scores": (0.2, lambda: True),
        "output_logits": (0.1, lambda: True),
        "output_hidden_states": (0.03, lambda: True),
        "use_cache": (0.03, lambda: False),
        "prefix_allowed_tokens_fn": (0.03, lambda: lambda row, ids: list(range(row + len(ids), VOCAB, 2))),
    }
    call |= {name: value() for name, (chance, value) in optional.items() if rng.random() < chance}
    if "pixel_values" in call and "use_cache" in call:  # stock would take a generated image token for an image
        call["suppress_tokens"] = [*call.get("suppress_tokens", ()), model.config.image_token_id]
    mode = rng.random()
    if mode < 0.3:
        call["num_beams"] = rng.randint(2, 4)
        call["num_return_sequences"] = rng.randint(1, call["num_beams"])
        call["length_penalty"] = rng.choice([1.0, 0.0, 2.0, -1.0])
        call["early_stopping"] = rng.choice([False, True, "never"])
    elif mode < 0.4:  # sampling that has one outcome, whatever the random stream
        only = rng.choice([{"top_k": 1}, {"top_p": 1e-4}, {"min_p": 1.0}])
        call |= only | {"do_sample": True, "temperature": 0.7, "num_return_sequences": rng.randint(1, 3)}
    elif mode < 0.47:  # scores bring stock's own random stream with them
        call |= {"do_sample": True, "typical_p": 0.9, "return_dict_in_generate": True, "output_scores": True}
    elif mode < 0.52 and "pixel_values" not in call:
        call.pop("mm_token_type_ids", None)
        call["inputs_embeds"] = model.get_input_embeddings()(call.pop("input_ids").to(model.device)).detach()
        call.pop("encoder_repetition_penalty", None), call.pop("encoder_no_repeat_ngram_size", None)
    elif mode < 0.57 and len(rows) == 1 and call.get("use_cache", True) and model.config.model_type in MODELS:
        call["prompt_lookup_num_tokens"] = 3
    return call, rng.choice([None] * 20 + ["processor", "criterion", "cache"])


def fastest_route(call, extra, options, model):
    """What docs/slow.md promises for a drawn call."""
    mask, has_cache = call["attention_mask"].bool(), call.get("use_cache", True) or "inputs_embeds" in call
    if extra == "cache" and call.get("use_cache", True):
        return "stock"
    has_holes = bool((mask[:, :-1] & ~mask[:, 1:]).any())
    gathers = not mask[:, -1].all() or ("output_hidden_states" in call and options["backend"] == "reference")
    counts_holes = getattr(model.config, "sliding_window", None) or model.config.model_type in (*HYBRIDS, "qwen3_5")
    has_media = {"inputs_embeds", "pixel_values"} & set(call)
    gathers = gathers or (has_media and has_cache and call.get("return_dict_in_generate"))
    if gathers or options["route"] == "cache" or (has_holes and counts_holes):
        return "cache" if has_cache else "stock"
    is_scored = call.get("return_dict_in_generate") and {"output_scores", "output_logits"} & set(call)
    has_callback = extra in ("processor", "criterion") or "prefix_allowed_tokens_fn" in call
    is_repeated = max(call.get("num_beams", 1), call.get("num_return_sequences", 1)) > 1
    is_uneven = "encoder_repetition_penalty" in call and is_repeated and not penalises_every_sample()
    if is_scored or has_callback or is_uneven or options["route"] == "lockstep" or "output_hidden_states" in call:
        return ("cache" if has_media or "prompt_lookup_num_tokens" in call else "lockstep") if has_cache else "stock"
    return "continuous"


def outcome(model, call, extra, seed):
    recorder, call = Recorder(), dict(call)
    if extra == "processor":
        call["logits_processor"] = [recorder.process]
    elif extra == "criterion":
        call["stopping_criteria"] = [recorder.stop]
    elif extra == "cache" and call.get("use_cache", True):
        call["past_key_values"] = DynamicCache(config=model.config)
    torch.manual_seed(seed)
    try:
        return model.generate(**call), recorder.seen
    except Exception as error:
        return error, None


@always_drafting()
def run_setup(seed, device="cpu"):
    """Make `CALLS_PER_SETUP` draws, and return what became of each."""
    rng = random.Random(seed)
    stock, paged = models(rng.choice([*MODELS, *HYBRIDS, *WITH_IMAGES]), device)
    options, stem = draw_options(rng), [rng.randrange(3, VOCAB) for _ in range(20)]
    if device == "cuda" and options["backend"] == "cpu":
        options["backend"] = "triton"
    hf_paged.enable(paged, **options)
    results = []
    for _ in range(CALLS_PER_SETUP):
        call, extra = draw_call(rng, stem, stock)
        call = {name: value.to(device) if torch.is_tensor(value) else value for name, value in call.items()}
        (expected, shown), (actual, seen) = outcome(stock, call, extra, seed), outcome(paged, call, extra, seed)
        stats = hf_paged.stats(paged)
        try:
            if isinstance(expected, Exception):
                assert isinstance(actual, type(expected))
                results.append("refused, as by stock")
            elif isinstance(actual, hf_paged.CapacityError) and (
                stats.route == "cache" or re.search("beams|hidden states", str(actual))
            ):
                assert options["num_blocks"]
                results.append("too large for the drawn pool")
            elif isinstance(actual, Exception):
                raise actual
            else:
                assert stats.route == fastest_route(call, extra, options, stock), stats.reason
                assert stats.backend == (options["backend"] if stats.route in ("continuous", "lockstep") else None)
                assert stats.peak_blocks <= (options["num_blocks"] or stats.peak_blocks)
                try:
                    assert_same(actual, expected)
                    assert seen == shown
                    results.append(stats.route)
                except AssertionError:
                    again = functools.partial(outcome, stock, call, extra, seed)
                    if not is_rounding_tie(lambda: again()[0], actual, "num_beams" in call):  # noqa: B023
                        raise
                    results.append(TIE)
        except Exception as error:
            raise AssertionError(
                f"seed {seed}: {stock.config.model_type} {options} {call} {extra} {expected}"
            ) from error
        del actual
    return results


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    counts = Counter()
    for setup in range(int(sys.argv[1]) // CALLS_PER_SETUP):
        try:
            counts.update(run_setup(setup))
        except AssertionError as difference:
            counts["DIFFERENT"] += 1
            print(difference, repr(difference.__cause__), sep="\n", flush=True)
    print(dict(counts))
    sys.exit(bool(counts["DIFFERENT"]))
