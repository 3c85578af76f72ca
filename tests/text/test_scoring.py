"""Scores equal those of a stock forward, and a shared context is computed once."""

import pytest
import torch
import transformers

import hf_paged
from hf_paged import Score, TextGenerator
from tests import sweep
from tests.support.models import assert_route, byte_tokenizer, pair, text_model

TOKENIZER = byte_tokenizer()
CONTEXT = "The capital of France is"
PAIRS = [
    (CONTEXT, " Paris"),
    ("Hi", "!"),
    (CONTEXT, " a city on the Seine, which"),
    ("", "x y"),
    (CONTEXT, "?"),
    ("Hi", ""),
]


@torch.no_grad()
def expected_score(model, context, continuation, tokenizer=TOKENIZER, **arguments):
    before, tokens = tokenizer(context).input_ids or [1], tokenizer(continuation).input_ids
    logprobs = model(torch.tensor([before + tokens]), **arguments).logits[0, len(before) - 1 : -1].log_softmax(-1)
    values = logprobs[range(len(tokens)), tokens].tolist()
    return Score(
        pytest.approx(sum(values), abs=5e-4), pytest.approx(values, abs=1e-4), logprobs.argmax(-1).tolist() == tokens
    )


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"max_batch_tokens": 5, "prefix_cache": False},
        {"num_blocks": 14, "preemption": "recompute"},
        {"max_running": 2},
        {"route": "cache"},
    ],
    ids=str,
)
def test_scores_equal_a_stock_forwards(options):
    stock, paged = pair(text_model(), **options)
    scores = TextGenerator(paged, TOKENIZER).score(*zip(*PAIRS, strict=True))
    assert_route(paged, "stock" if "route" in options else "continuous")
    assert scores == [expected_score(stock, *each) for each in PAIRS]
    assert hf_paged.stats(paged).blocks_in_use == hf_paged.stats(paged).generated_tokens == 0


@pytest.mark.parametrize("name", ["llama", "qwen3_5_text"])
def test_a_context_is_computed_once_to_its_last_token(name):
    model = sweep.shrink(name)[0]
    model.resize_token_embeddings(259)
    stock, paged = pair(model, prefix_cache=False)
    choices = ["A", "B", "yes", "never"]
    assert TextGenerator(paged, TOKENIZER).score(CONTEXT + "?", choices) == [
        expected_score(stock, CONTEXT + "?", c) for c in choices
    ]
    assert hf_paged.stats(paged).computed_tokens == len(CONTEXT) + 1 + 2 + 4


def test_the_greedy_continuation_and_a_chat():
    generator, chat = TextGenerator(text_model(), TOKENIZER, max_new_tokens=1), [{"role": "user", "content": "Hi"}]
    prompt, text = next((p, t) for p in map(str, range(99)) if (t := generator.generate(p)).isalnum())
    assert generator.score(prompt, text).is_greedy
    expected = generator.score("<s>user: Hi</s><s>assistant: ", "Yes").token_logprobs
    assert generator.score(chat, "Yes").token_logprobs == pytest.approx(expected, abs=1e-4)


def test_an_encoder_decoder():
    config = transformers.T5Config(vocab_size=259, d_model=16, d_kv=4, d_ff=16, num_layers=1, decoder_start_token_id=0)
    model, ids = (
        transformers.T5ForConditionalGeneration(config).eval(),
        TOKENIZER(["abc", "def"], return_tensors="pt").input_ids,
    )
    loss = model(ids[:1], labels=ids[1:]).loss.item()
    assert TextGenerator(model, TOKENIZER).score("abc", "def").logprob == pytest.approx(-3 * loss, abs=1e-4)


def test_bad_input():
    generator = TextGenerator(pair(text_model(), num_blocks=8)[1], TOKENIZER)
    with pytest.raises(ValueError, match="2 contexts for 3 continuations"):
        generator.score(["a", "b"], ["c"] * 3)
    with pytest.raises(TypeError, match="continuation of row 1"):
        generator.score("a", ["b", None])
    with pytest.raises(hf_paged.CapacityError, match="row 1"):
        generator.score("a", ["b", "c" * 99])
    assert generator.score([], []) == []
