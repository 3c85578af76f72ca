"""Tiny random models, and comparisons with stock."""

import contextlib
import copy
import re
import threading
from contextlib import contextmanager
from unittest import mock

import torch
from tokenizers import Tokenizer, decoders
from tokenizers.models import BPE
from tokenizers.pre_tokenizers import ByteLevel
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

import hf_paged
from hf_paged.engine import assistant, speculation
from hf_paged.engine.decoding import sample
from hf_paged.patches.generate.submitter import Submitter
from hf_paged.patches.runtime import require_runtime

VOCAB = 97
PAD, EOS = 0, 2
FAMILIES = {
    "llama": {},
    "gpt2": {},
    "mistral": {"sliding_window": 4},
    "gemma2": {"sliding_window": 5, "attn_logit_softcapping": 1.5, "attention": "eager"},
    "gpt_oss": {"sliding_window": 5, "num_local_experts": 2, "num_experts_per_tok": 1},
}


def tiny(model_type="llama", seed=0, attention=None, **settings):
    """The weights are large, or greedy tokens would hardly depend on attention."""
    sizes = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "max_position_embeddings": 256}
    if model_type != "gpt2":
        sizes |= {"intermediate_size": 48, "num_key_value_heads": 2, "head_dim": 8}
    tokens = {"vocab_size": VOCAB, "pad_token_id": PAD, "bos_token_id": 1, "eos_token_id": EOS}
    config = AutoConfig.for_model(model_type, **sizes | tokens | {"initializer_range": 0.3} | settings)
    torch.manual_seed(seed)
    return AutoModelForCausalLM.from_config(config, attn_implementation=attention).eval()


def pair(model=None, **options):
    """A stock model, and an enabled copy of it. Drafts depend on timing, so a test asks for them."""
    stock = model or tiny()
    return stock, hf_paged.enable(copy.deepcopy(stock), **{"block_size": 4, "speculate": False} | options)


@contextlib.contextmanager
def always_drafting():
    """Make drafts count as free, so that every guess is verified."""
    with (
        mock.patch.object(speculation.StepCost, "per_token", 1e-30),
        mock.patch.object(speculation, "MIN_GAIN", 0.0),
        mock.patch.object(speculation, "SEARCH_SHARE", 1e9),
        mock.patch.object(speculation, "SEARCH_COST", 0.0),
        mock.patch.object(speculation, "MAX_NEEDED_CHANCE", 1e9),
        mock.patch.object(speculation, "FULL_BATCH", 10**6),
        mock.patch.object(assistant.Assistant, "step_share", property(lambda _: 0, lambda *_: None), create=True),
    ):
        yield


def prompts(*lengths, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return [torch.randint(3, VOCAB, (length,), generator=generator).tolist() for length in lengths]


def padded(rows, side="left", pad=PAD):
    width = max(map(len, rows))

    def fill(row, value):
        padding = [value] * (width - len(row))
        return padding + row if side == "left" else row + padding

    return {
        "input_ids": torch.tensor([fill(row, pad) for row in rows]),
        "attention_mask": torch.tensor([fill([1] * len(row), 0) for row in rows]),
    }


def batch(*lengths, seed=0):
    return padded(prompts(*lengths, seed=seed))


def assert_route(model, route, backend="cpu"):
    stats = hf_paged.stats(model)
    assert (stats.route, stats.backend) == (route, backend if route in ("continuous", "lockstep") else None), (
        stats.reason
    )
    assert stats.reason is None or re.search(r"\S\. [A-Z]\w* \S", stats.reason), f"no remedy in: {stats.reason}"


def assert_same(actual, expected):
    assert type(actual) is type(expected)
    if isinstance(expected, dict):
        assert list(actual) == list(expected)
        for name in set(expected) - {"cache", "past_key_values"}:
            assert_same(actual[name], expected[name])
    elif isinstance(expected, tuple):
        assert len(actual) == len(expected)
        for ours, theirs in zip(actual, expected, strict=True):
            assert_same(ours, theirs)
    else:
        torch.testing.assert_close(actual, expected, atol=3e-4, rtol=1e-4)


def check(stock, paged, route="continuous", backend="cpu", **arguments):
    """Make one call on both models, and require the same output by the given route."""
    if "max_length" not in arguments:
        arguments.setdefault("max_new_tokens", 12)
    torch.manual_seed(0)
    expected = stock.generate(**arguments)
    torch.manual_seed(0)
    actual = paged.generate(**arguments)
    assert_route(paged, route, backend)
    assert_same(actual, expected)
    return actual


def with_logits(model, **arguments):
    """The tokens of a greedy call, and the `[steps, rows, vocabulary]` logits that route `continuous` chose them by."""
    seen, choose = {}, sample._choose

    def note(logits, choices):
        for choice in choices:  # those after a wrong draft are made again
            seen.setdefault(choice.position, {})[choice.row] = logits[choice.logit_row].float()
        return choose(logits, choices)

    with mock.patch.object(sample, "_choose", note):
        tokens = model.generate(**arguments)
    return tokens, [torch.stack([step[row] for row in sorted(step)]) for step in seen.values()]


def submit(model, backend="cpu", **arguments):
    """Hand a call to the engine, as another caller would, without running a step."""
    call = Submitter(model).submit(arguments)
    assert_route(model, "continuous", backend)
    return call


class Streamer:
    def __init__(self):
        self.seen = []

    def put(self, tokens):
        self.seen.append((tokens.dtype, tokens.tolist()))

    def end(self):
        self.seen.append("end")


def replays(model):
    return require_runtime(model).prepare().packed.compiler.replays


def fused_modules(model):
    """The classes of the modules that have a program. That of `PackedForward` is the whole model's."""
    return {type(module).__name__ for module, replay in replays(model).items() if replay.programs}


def count_fallbacks(model):
    """How often a module with a program has had to run its own code instead."""
    return sum(replay.num_fallbacks for replay in replays(model).values())


def byte_tokenizer(pad=False):
    """One token for each byte, so most characters of most scripts span several."""
    vocab = {token: index for index, token in enumerate(["<pad>", "<s>", "</s>", *sorted(ByteLevel.alphabet())])}
    core = Tokenizer(BPE(vocab, []))
    core.pre_tokenizer, core.decoder = ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    tokens = {"bos_token": "<s>", "eos_token": "</s>"} | ({"pad_token": "<pad>"} if pad else {})
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=core, padding_side="left", **tokens)
    tokenizer.chat_template = (
        "{% for m in messages %}<s>{{ m.role }}: {{ m.content }}</s>{% endfor %}"
        "{% if add_generation_prompt %}<s>assistant: {% endif %}"
    )
    return tokenizer


def text_model(**settings):
    return tiny(vocab_size=259, **settings)


@contextmanager
def another_thread():
    """One that does nothing, so that a test can play its part at an exact moment."""
    done = threading.Event()
    thread = threading.Thread(target=done.wait)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()
