"""A text-generation pipeline batches continuously, and returns what the stock one does."""

import itertools

import pytest
import transformers
from datasets import Dataset
from transformers import pipeline
from transformers.pipelines.pt_utils import KeyDataset

import hf_paged
from hf_paged.patches.generate import progress
from tests.support.models import assert_route, batch, byte_tokenizer, pair, text_model

TEXTS = ["one", "a much longer prompt than the others", "", "नमस्ते 🌍", "one"]
CHATS = [[{"role": "user", "content": text}] for text in TEXTS]
PREFILLED = [[*chat, {"role": "assistant", "content": "Well"}] for chat in CHATS]
GREEDY = {"do_sample": False, "max_new_tokens": 8}


def pipelines(pad=False, **options):
    models = pair(text_model(), **options)
    return [pipeline("text-generation", model=model, tokenizer=byte_tokenizer(pad), device="cpu") for model in models]


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("inputs", "arguments"),
    [
        (TEXTS, {}),
        (CHATS, {}),
        (PREFILLED, {}),
        (TEXTS, {"return_full_text": False}),
        (CHATS, {"return_full_text": False}),
        (TEXTS, {"return_tensors": True}),
        (TEXTS, {"prefix": "P: ", "repetition_penalty": 1.5}),
        (TEXTS, {"num_beams": 3, "num_return_sequences": 2}),
        (TEXTS, {"max_new_tokens": None, "max_length": 45}),
        (TEXTS[:2] * 3, {"batch_size": 4}),
    ],
)
def test_results_equal_stock(inputs, arguments):
    stock, paged = pipelines(pad="batch_size" in arguments)
    assert paged(inputs, **GREEDY | arguments) == stock(inputs, **GREEDY | arguments)
    assert_route(paged, "continuous")
    stats = hf_paged.stats(paged)
    assert stats.peak_running >= len(set(map(str, inputs)))
    assert stats.blocks_in_use == 0


def test_one_prompt_a_dataset_and_a_slower_route():
    stock, paged = pipelines()
    assert paged("one", **GREEDY) == stock("one", **GREEDY)
    dataset = KeyDataset(Dataset.from_dict({"text": TEXTS}), "text")
    results = paged(dataset, **GREEDY, batch_size=4)
    assert len(results)
    assert list(results) == list(stock(dataset, **GREEDY))
    assert hf_paged.stats(paged).peak_running == len(TEXTS)
    assert paged(TEXTS, **GREEDY, max_time=1e6) == stock(TEXTS, **GREEDY)
    assert_route(paged, "lockstep")


def test_a_generator_is_read_with_bounded_look_ahead():
    stock, paged = pipelines(max_running=4)
    counter = itertools.count()
    results = iter(paged((str(number) for number in counter), **GREEDY))
    assert [next(results) for _ in range(3)] == stock(["0", "1", "2"], **GREEDY)
    assert next(counter) <= 3 + 2 * 4
    assert_route(paged, "continuous")
    del results
    assert hf_paged.stats(paged).blocks_in_use == 0


def test_an_error_comes_out_in_its_place():
    stock, paged = pipelines()
    results = iter(paged((text for text in ["one", None]), **GREEDY))
    assert next(results) == stock("one", **GREEDY)
    assert_route(paged, "continuous")
    with pytest.raises(TypeError):
        next(results)


def test_enabling_the_pipeline_itself():
    stock, _ = pipelines()
    expected = stock(TEXTS, **GREEDY)
    assert hf_paged.enable(stock) is stock
    assert stock(TEXTS, **GREEDY) == expected
    assert_route(stock, "continuous")
    assert hf_paged.stats(stock).peak_running == len(TEXTS)
    assert hf_paged.disable(stock)(TEXTS, **GREEDY) == expected


@pytest.mark.parametrize("route", ["auto", "lockstep"])
def test_progress(route, capsys, monkeypatch):
    def shown(**options):
        pair(route=route, **options)[1].generate(**batch(5, 3), max_new_tokens=4)
        return capsys.readouterr().err

    transformers.utils.logging.enable_progress_bar()
    assert "Generating" not in shown()
    monkeypatch.setattr(progress, "DELAY_SECONDS", 0.0)
    assert "tokens/s, pool" in shown()
    assert "Generating" not in shown(progress=False)
    transformers.utils.logging.disable_progress_bar()
    try:
        assert "Generating" not in shown(progress=True)
    finally:
        transformers.utils.logging.enable_progress_bar()
