"""Below `continuous`, a `TextGenerator` still batches its rows, and its counts and progress stay true."""

import asyncio
import copy
import functools
import threading

import pytest
import torch
from peft import IA3Config, LoraConfig, get_peft_model
from transformers import pipeline

import hf_paged
from hf_paged import TextGenerator
from hf_paged.patches.generate.progress import Progress
from hf_paged.session import async_driver
from tests.support.models import assert_route, batch, byte_tokenizer, pair, text_model, tiny

TEXTS = ["one", "a much longer prompt than the others", "two", "a fourth"]
ROUTES = {
    "continuous": {},
    "lockstep": {"max_time": 1e6},
    "cache": {"output_attentions": True},
    "stock": {"cache_implementation": "static"},
}


def alone(model, text, **settings):
    tokenizer = byte_tokenizer()
    inputs = tokenizer(text, return_tensors="pt")
    output = model.generate(**inputs, tokenizer=tokenizer, **settings)
    return tokenizer.decode(output[0, inputs.input_ids.shape[1] :], skip_special_tokens=True)


def count_batches(model):
    sizes, generate = [], model.generate
    model.generate = lambda **arguments: sizes.append(len(arguments["input_ids"])) or generate(**arguments)
    return sizes


@pytest.mark.sweep
@pytest.mark.parametrize("route", ["lockstep", "cache", "stock"])
@pytest.mark.parametrize(
    ("settings", "batches"),
    [
        ({}, [4]),
        ({"repetition_penalty": 1.7}, [4]),
        ({"num_beams": 2}, [4]),
        ({"stop_strings": list("abcdefghijklmnopqrstuvwxyz")}, [4]),
        ({"no_repeat_ngram_size": 1}, [2, 1, 1]),
        ({"max_new_tokens": None, "max_length": 40}, [2, 1, 1]),
    ],
    ids=str,
)
def test_rows_are_batched_and_get_their_own_answers(settings, batches, route):
    stock, paged = pair(text_model())
    settings, sizes = {"max_new_tokens": 8} | settings | ROUTES[route], count_batches(paged)
    assert TextGenerator(paged, byte_tokenizer()).generate(TEXTS, **settings) == [
        alone(stock, t, **settings) for t in TEXTS
    ]
    assert_route(paged, route)
    assert sizes == batches


def test_a_model_that_sees_its_padding_gets_none():
    def hook(module, arguments, output):
        return output + output.roll(1, 1) * (torch.arange(output.shape[1]) > 0)[:, None]

    stock, paged = pair(text_model())
    for model in (stock, paged):
        model.model.embed_tokens.forward = lambda ids, m=model.model.embed_tokens: hook(m, (), m.weight[ids])
    generator = TextGenerator(paged, byte_tokenizer(), max_new_tokens=8)
    assert generator.generate(TEXTS) == [alone(stock, text, max_new_tokens=8) for text in TEXTS]
    assert_route(paged, "cache")
    assert hf_paged.stats(paged).peak_running == 2


def identity(input_ids, scores):
    return scores


def ends_in(token):
    return lambda input_ids, scores, **_: input_ids[:, -1] == token


def second_token(model, text):
    return int(model.generate(**byte_tokenizer()(text, return_tensors="pt"), max_new_tokens=2)[0, -1])


@pytest.mark.sweep
@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("samples", [1, 2])
def test_an_eos_that_is_ordinary_text_is_kept(samples, route):
    stock, paged = pair(text_model())
    settings = {"max_new_tokens": 8, "eos_token_id": second_token(stock, "one")}
    expected = [alone(stock, text, **settings) for text in TEXTS]
    settings |= ROUTES[route] | {"do_sample": True, "top_k": 1, "num_return_sequences": samples}
    texts = TextGenerator(paged, byte_tokenizer()).generate(TEXTS, **settings)
    assert texts == [text if samples == 1 else [text] * 2 for text in expected]
    assert_route(paged, route)


@pytest.mark.sweep
@pytest.mark.parametrize("num_beams", [1, 2])
@pytest.mark.parametrize("eos", [2, None])
@pytest.mark.parametrize("for_each_row", [True, False])
def test_a_criterion_ends_only_its_own_row(for_each_row, eos, num_beams):
    stock, paged = pair(text_model(eos_token_id=eos))
    each = ends_in(second_token(stock, "one"))
    criterion = each if for_each_row else lambda *arguments, **_: bool(each(*arguments)[0])
    settings = {"max_new_tokens": 8, "stopping_criteria": [criterion], "num_beams": num_beams}
    texts = TextGenerator(paged, byte_tokenizer()).generate(TEXTS, **settings)
    assert texts == [alone(stock, text, **settings) for text in TEXTS]
    assert_route(paged, "lockstep")


def test_a_whole_batch_that_can_change_the_texts_is_warned_of():
    generator = TextGenerator(text_model(), byte_tokenizer(), logits_processor=[identity])
    with pytest.warns(UserWarning, match="one padded batch"):
        generator.generate(TEXTS, max_length=40)


def test_a_criterion_that_ends_a_whole_batch_is_warned_of():
    generator = TextGenerator(hf_paged.enable(text_model()), byte_tokenizer())
    callbacks = {
        "logits_processor": [lambda _, scores: scores],
        "stopping_criteria": [lambda ids, _: ids.shape[1] > 4],
    }
    with pytest.warns(UserWarning, match="one padded batch"):
        generator.generate(["ab", "cd"], max_new_tokens=6, **callbacks)


def test_a_model_that_mixes_its_rows_gets_them_one_by_one():
    def mix(ids, module):
        return module.weight[ids] + module.weight[ids].mean(0)

    stock, paged = pair(text_model())
    for model in (stock, paged):
        model.model.embed_tokens.forward = functools.partial(mix, module=model.model.embed_tokens)
    generator = TextGenerator(paged, byte_tokenizer(), max_new_tokens=4, eos_token_id=999)
    assert generator.generate(TEXTS) == [alone(stock, text, max_new_tokens=4, eos_token_id=999) for text in TEXTS]
    assert_route(paged, "cache")
    assert hf_paged.stats(paged).peak_running == 1


@pytest.mark.parametrize("route", ["lockstep", "cache"])
def test_a_long_row_that_ends_early_does_not_pass_the_positions(route):
    stock, paged = pair(tiny("gpt2", vocab_size=259, max_position_embeddings=40), route=route)
    settings = {"max_new_tokens": 12, "eos_token_id": second_token(stock, TEXTS[1])}
    assert TextGenerator(paged, byte_tokenizer()).generate(TEXTS, **settings) == [
        alone(stock, t, **settings) for t in TEXTS
    ]


def test_a_generate_of_the_users_own_gets_no_further_argument():
    def generate(input_ids, attention_mask, max_new_tokens, tokenizer, return_dict_in_generate):
        return type(model).generate(model, input_ids, attention_mask=attention_mask, max_new_tokens=max_new_tokens)

    model = text_model()
    model.generate = generate
    texts = TextGenerator(model, byte_tokenizer(), max_new_tokens=4).generate(TEXTS)
    assert texts == [alone(text_model(), text, max_new_tokens=4) for text in TEXTS]
    assert_route(model, "stock")


def test_a_stateful_processor_sees_one_whole_batch():
    def force_by_row(input_ids, scores):
        shapes.append(tuple(input_ids.shape))
        wanted = torch.tensor(tokenizer("wxyz").input_ids)
        return scores.index_put((torch.arange(4), wanted), torch.tensor(1e9))

    shapes, tokenizer = [], byte_tokenizer()
    generator = TextGenerator(text_model(), tokenizer, paged_options={"max_running": 2}, max_new_tokens=3)
    assert generator.generate(TEXTS, logits_processor=[force_by_row]) == ["www", "xxx", "yyy", "zzz"]
    assert shapes == [(4, 36), (4, 37), (4, 38)]
    assert_route(generator._source, "lockstep")


def test_a_batch_that_does_not_fit_is_split_and_an_error_names_its_row():
    stock, paged = pair(text_model(), route="cache", num_blocks=12)
    generator = TextGenerator(paged, byte_tokenizer(), max_new_tokens=8)
    assert generator.generate(TEXTS) == [alone(stock, text, max_new_tokens=8) for text in TEXTS]
    _, paged = pair(tiny("gpt2", vocab_size=259, max_position_embeddings=40))
    for route in ("continuous", "lockstep"):
        with pytest.raises(ValueError, match=r"row 1 of column 'prompt' has .* 40 positions"):
            generator = TextGenerator(paged, byte_tokenizer(), max_new_tokens=8, eos_token_id=999, **ROUTES[route])
            generator({"prompt": TEXTS})


def test_a_wrapper_on_generate_runs_once_for_each_call():
    stock, paged = pair(text_model())
    sizes, settings = count_batches(paged), {"max_new_tokens": 8, "do_sample": False}
    pipes = [pipeline("text-generation", model=m, tokenizer=byte_tokenizer(), device="cpu") for m in (stock, paged)]
    assert pipes[1](TEXTS, **settings) == pipes[0](TEXTS, **settings)
    assert TextGenerator(paged, byte_tokenizer()).generate(TEXTS, **settings) == [
        alone(stock, t, **settings) for t in TEXTS
    ]
    assert sizes == [1, 1, 1, 1, 4]
    assert_route(paged, "continuous")


@pytest.mark.parametrize(
    "kind", [functools.partial(LoraConfig, init_lora_weights=False), IA3Config], ids=["lora", "ia3"]
)
def test_a_pipeline_over_an_adapter_batches_continuously(kind):
    stock = get_peft_model(text_model(), kind(task_type="CAUSAL_LM")).eval()
    paged = hf_paged.enable(copy.deepcopy(stock))
    pipes = [pipeline("text-generation", model=m, tokenizer=byte_tokenizer(), device="cpu") for m in (stock, paged)]
    assert pipes[1](TEXTS, max_new_tokens=8, do_sample=False) == pipes[0](TEXTS, max_new_tokens=8, do_sample=False)
    assert_route(paged, "continuous")
    assert hf_paged.stats(paged).peak_running == len(TEXTS)


@pytest.mark.parametrize("route", ROUTES)
def test_counts_leave_out_padding_and_ended_rows(route):
    stock, paged = pair()
    arguments = batch(5, 9) | {"max_new_tokens": 6}
    first, second = stock.generate(**arguments, eos_token_id=999)[:, 9:].tolist()
    eos = next(token for token in first if token not in second)
    paged.generate(**arguments, eos_token_id=eos, tokenizer=byte_tokenizer(), **ROUTES[route])
    assert_route(paged, route)
    stats = hf_paged.stats(paged)
    assert (stats.prompt_tokens, stats.generated_tokens) == (14, first.index(eos) + 1 + 6)


@pytest.mark.parametrize("route", ROUTES)
def test_there_is_one_progress_bar_and_it_ends_at_the_totals(route, monkeypatch):
    shown, update = [], Progress.update

    def recording(bar, finished, count_tokens):
        update(bar, finished, count_tokens)
        if bar._bar is not None:
            shown.append((bar._bar.total, finished, count_tokens()))

    monkeypatch.setattr(Progress, "update", recording)
    generator = TextGenerator(text_model(), byte_tokenizer(), paged_options={"progress": True}, **ROUTES[route])
    generator.generate(TEXTS, max_new_tokens=5, eos_token_id=999)
    assert {total for total, _, _ in shown} == {4}
    assert shown == sorted(shown) and len(set(shown)) >= 5
    assert shown[-1] == (4, 4, 20)


@pytest.mark.sweep
@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("method", ["agenerate", "astream"])
def test_stats_shows_the_route_after_an_async_call(method, route):
    stock, paged = pair(text_model())
    generator = TextGenerator(paged, byte_tokenizer(), max_new_tokens=8, **ROUTES[route])

    async def main():
        if method == "agenerate":
            return await generator.agenerate("one")
        return "".join([piece async for piece in generator.astream("one")])

    assert asyncio.run(main()) == alone(stock, "one", max_new_tokens=8)
    assert_route(paged, route)


def test_async_calls_share_one_thread_and_one_batch():
    stock, paged = pair(text_model())
    generator, texts = TextGenerator(paged, byte_tokenizer(), max_new_tokens=8), [str(n) for n in range(60)]
    before, counts = threading.active_count(), []

    async def stream(text):
        return "".join([counts.append(threading.active_count()) or piece async for piece in generator.astream(text)])

    async def main():
        calls = [*map(generator.agenerate, texts[:30]), *map(stream, texts[30:]), generator.agenerate([None])]
        return await asyncio.gather(*calls, return_exceptions=True)

    *results, error = asyncio.run(main())
    assert results == [alone(stock, text, max_new_tokens=8) for text in texts]
    assert isinstance(error, TypeError)
    assert max(counts) <= before + 1
    assert hf_paged.stats(paged).peak_running > 30


def test_a_short_async_call_goes_on_while_a_large_one_is_prepared(monkeypatch):
    monkeypatch.setattr(async_driver, "SLICE_SECONDS", 0.0)
    generator = TextGenerator(text_model(), byte_tokenizer(), max_new_tokens=4)

    async def main():
        large = asyncio.ensure_future(generator.agenerate(["a prompt"] * 5000))
        await asyncio.sleep(0)
        await generator.agenerate("one")
        stats = hf_paged.stats(generator._source)
        large.cancel()
        await asyncio.gather(large, return_exceptions=True)
        return stats

    assert asyncio.run(main()).prompt_tokens == len("one")
