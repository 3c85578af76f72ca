"""`PagedLM` gives the results of lm-eval's own model."""

import copy

import pytest

pytest.importorskip("lm_eval")

import datasets
from lm_eval.api.instance import Instance
from lm_eval.models.huggingface import HFLM

import hf_paged
from benchmarks.evaluation import evaluate, write_tasks
from hf_paged import evaluation
from hf_paged.evaluation import PagedLM
from tests.support.models import assert_route, byte_tokenizer, text_model

SHOTS = "Q: one?\nA: yes\n\n" * 3


def harnesses(route="auto", **arguments):
    model, arguments = text_model(), {"tokenizer": byte_tokenizer(pad=True), "max_length": 64} | arguments
    return HFLM(model, **arguments), PagedLM(copy.deepcopy(model), paged_options={"route": route}, **arguments)


def requests(kind, *arguments):
    return [Instance(kind, {}, each, index) for index, each in enumerate(arguments)]


@pytest.mark.parametrize("route", ["auto", "cache"])
def test_multiple_choice_and_perplexity(route):
    stock, paged = harnesses(route)
    contexts = [f"{SHOTS}Q: {question}\nA: " for question in ("two?", "a question that is cut on its left?")] + [""]
    choices = requests("loglikelihood", *((context, c) for context in contexts for c in ("yes", "no", "?")))
    (actual, greedy), (expected, wanted) = (zip(*each.loglikelihood(choices), strict=True) for each in (paged, stock))
    assert actual == pytest.approx(expected, abs=1e-3) and greedy == wanted
    texts = requests("loglikelihood_rolling", (SHOTS * 3,), ("short",))
    assert paged.loglikelihood_rolling(texts) == pytest.approx(stock.loglikelihood_rolling(texts), abs=1e-2)
    if route == "auto":
        assert_route(paged.model, "continuous")


def test_generation_with_each_requests_own_stops():
    stock, paged = harnesses()
    (free,) = stock.generate_until(requests("generate_until", ("one", {"until": [], "max_gen_toks": 20})))
    stop = next(character for character in free[3:] if character.isascii())
    calls = requests(
        "generate_until",
        ("one", {"until": [stop], "max_gen_toks": 20}),
        ("one", {"until": ["e" + free[0]], "max_gen_toks": 20}),  # which would match from within the prompt
        (SHOTS * 2, {"until": ["\n\n", "Q:"], "max_gen_toks": 9, "do_sample": False, "temperature": 0.0}),
    )
    assert paged.generate_until(calls) == stock.generate_until(calls)
    assert_route(paged.model, "continuous")
    assert hf_paged.stats(paged.model).peak_running == 3


def test_perplexity_is_batched_and_stored_as_it_goes_and_auto_tries_nothing(monkeypatch):
    _, paged = harnesses(batch_size="auto")
    monkeypatch.setattr(HFLM, "_model_call", None)
    monkeypatch.setattr(evaluation, "TOKENS_AT_ONCE", 100)
    steps = []
    monkeypatch.setattr(paged.cache_hook, "add_partial", lambda *_: steps.append(hf_paged.stats(paged.model).steps))
    texts = [f"{number} is the number of this text" for number in range(12)]
    paged.loglikelihood_rolling(requests("loglikelihood_rolling", *((text,) for text in texts)))
    assert len(steps) == 12 and len(set(steps)) == 3 and hf_paged.stats(paged.model).peak_running >= 4
    paged.loglikelihood(requests("loglikelihood", *((text, " yes") for text in texts)))
    assert len(steps) == 24 and len(set(steps[12:])) > 1


def test_the_command_gives_lm_evals_results(tmp_path, monkeypatch):
    text_model().save_pretrained(tmp_path / "model")
    byte_tokenizer(pad=True).save_pretrained(tmp_path / "model")
    problems = [(f"What is {number} + 1?", f"It is {number + 1}.\n#### {number + 1}") for number in range(12)]
    tasks = write_tasks(tmp_path, problems, num_shots=2, max_new_tokens=8)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    ours, theirs = (evaluate(str(tmp_path / "model"), tasks, tmp_path, *flags) for flags in ([], ["--model", "hf"]))
    assert (ours["config"]["model"], theirs["config"]["model"]) == ("hf-paged", "hf")
    for task in tasks:
        figures = {name: value for name, value in theirs["results"][task].items() if isinstance(value, float)}
        assert figures and {name: ours["results"][task][name] for name in figures} == pytest.approx(figures, rel=1e-4)
    assert ours["texts"] == theirs["texts"] and len(ours["texts"]) == 10
