"""The official client gets stock's answers, on the engine and on a slower route."""

import asyncio
import json
from concurrent.futures import ThreadPoolExecutor

import fastapi
import jsonschema
import openai
import pydantic
import pytest
import torch
from transformers import T5Config, T5ForConditionalGeneration

import hf_paged
from tests.server.support import (
    CONTINUOUS,
    TOKENIZER,
    Running,
    chat_ids,
    force,
    hosting,
    serving,
    stock_ids,
    stock_text,
)
from tests.support.models import EOS, text_model
from tests.text.test_adapters import adapted, using

TEXTS = [f"user {number} asks{' more' * number}" for number in range(16)]


@pytest.fixture(scope="module", params=["auto", "cache"])
def server(request):
    with serving(route=request.param) as running:
        yield running
        running.wait_until_idle()
        assert running.routes == (CONTINUOUS if request.param == "auto" else {("", "cache")})


def joined(chunks, count=1):
    texts = [""] * count
    for choice in (choice for chunk in chunks for choice in chunk.choices):
        texts[choice.index] += choice.text if hasattr(choice, "text") else choice.delta.content or ""
    return texts


@pytest.mark.sweep
def test_sixteen_users_at_once(server):
    expected = [stock_text(server.stock, chat_ids(text), 40) for text in TEXTS]
    with ThreadPoolExecutor(16) as threads:
        replies = list(threads.map(lambda text: server.chat(text, max_tokens=40), TEXTS))
    assert [reply.choices[0].message.content for reply in replies] == expected

    async def ask(client, text):
        settings = {"model": "default", "temperature": 0, "max_completion_tokens": 40, "stream": True}
        stream = await client.chat.completions.create(messages=[{"role": "user", "content": text}], **settings)
        return joined([chunk async for chunk in stream])[0]

    async def ask_all():
        async with server.async_client() as client:
            return await asyncio.gather(*(ask(client, text) for text in TEXTS))

    assert asyncio.run(ask_all()) == expected
    assert server.routes != CONTINUOUS or hf_paged.stats(server.model).peak_running > 1


@pytest.mark.sweep
@pytest.mark.parametrize("stream", [False, True])
def test_prompts_of_each_form(server, stream):
    ids = TOKENIZER(["one", "another"]).input_ids
    one, another = (stock_text(server.stock, each, 16) for each in ids)
    for prompt in ("one", ids[0], ["one", "another"], ids):
        expected = [one, one, another, another][: 2 if prompt in ("one", ids[0]) else 4]
        reply = server.complete(prompt, n=2, stream=stream)
        assert joined(reply if stream else [reply], len(expected)) == expected


def test_usage_and_cached_tokens(server):
    prompt, options = "a long prefix that both share, ", {"include_usage": True}
    first = server.complete(prompt + "x", max_tokens=3)
    *chunks, last = server.complete(prompt + "y", max_tokens=3, stream=True, stream_options=options)
    assert (first.usage.prompt_tokens, first.usage.completion_tokens, first.usage.total_tokens) == (32, 3, 35)
    assert first.choices[0].finish_reason == chunks[-1].choices[0].finish_reason == "length" and not last.choices
    cached = [each.usage.prompt_tokens_details.cached_tokens for each in (first, last)]
    assert cached == [0, 28 if server.routes == CONTINUOUS else 0]


@pytest.mark.parametrize("route", ["auto", "cache"])
def test_a_stop_string_is_never_shown(route):
    force(model := text_model(), "Né à 🌍: the END of it")
    with serving(model, route=route) as server:
        for stop, expected in (("END", "Né à 🌍: the "), (["of", "🌍: t"], "Né à "), ("it!", "Né à 🌍: the END of it")):
            whole = server.chat(max_tokens=60, stop=stop).choices[0]
            assert (whole.message.content, whole.finish_reason) == (expected, "stop")
            assert joined(server.chat(max_tokens=60, stop=stop, stream=True)) == [expected]
        assert server.chat(max_tokens=60, stop="END").usage.completion_tokens == len("Né à 🌍: the END".encode())


def test_samples_and_seeds(server):
    def texts(**settings):
        return joined([server.complete(temperature=1.5, n=3, **settings)], 3)

    first = texts(seed=5)
    assert len(set(first)) == 3 and first == texts(seed=5) != texts(seed=6) and texts() != texts()
    assert joined(server.complete(temperature=1.5, n=3, seed=5, stream=True), 3) == first
    assert set(texts(top_p=0.0)) == set(texts(extra_body={"top_k": 1})) == {stock_text(server.stock, "one", 16)}


@torch.no_grad()
def test_logprobs_and_echo(server):
    prompt = TOKENIZER("a prompt").input_ids
    ids = prompt + stock_ids(server.stock, prompt, 5)
    logprobs = server.stock(torch.tensor([ids])).logits[0, :-1].log_softmax(-1)
    expected = logprobs[range(len(ids) - 1), ids[1:]].tolist()
    for count in (0, 5):
        echoed = server.complete("a prompt", max_tokens=count, echo=True, logprobs=2).choices[0]
        assert echoed.text.startswith("a prompt") and echoed.logprobs.text_offset[:8] == list(range(8))
        assert echoed.logprobs.token_logprobs == pytest.approx([None, *expected[: 7 + count]], abs=1e-4)
        best = [max(each.values()) for each in echoed.logprobs.top_logprobs[1:]]
        assert best == pytest.approx(logprobs.amax(-1)[: 7 + count].tolist(), abs=1e-4)
    chunks = server.complete("a prompt", max_tokens=5, logprobs=0, stream=True)
    streamed = [value for chunk in chunks for value in chunk.choices[0].logprobs.token_logprobs]
    assert streamed == pytest.approx(expected[7:], abs=1e-4)
    choice = server.chat(logprobs=True, top_logprobs=3).choices[0]
    entries = choice.logprobs.content
    assert bytes(byte for each in entries for byte in each.bytes).decode(errors="replace") == choice.message.content
    assert all(len(each.top_logprobs) == 3 and each.top_logprobs[0].token == each.token for each in entries)


def test_a_worker_that_outruns_the_event_loop_loses_nothing(server, monkeypatch):
    submit, expected = ThreadPoolExecutor.submit, server.complete("a prompt", max_tokens=5).choices[0].text

    def submit_and_wait(executor, *args, **kwargs):
        future = submit(executor, *args, **kwargs)
        if executor._thread_name_prefix == "hf_paged.loop":
            future.exception(timeout=30)
        return future

    monkeypatch.setattr(ThreadPoolExecutor, "submit", submit_and_wait)
    assert server.complete("a prompt", max_tokens=5).choices[0].text == expected


def test_bias_and_penalties(server):
    letter = TOKENIZER("a").input_ids[0]
    assert server.complete(logit_bias={str(letter): 100}).choices[0].text == "a" * 16
    assert server.complete(logit_bias={str(EOS): 100}).choices[0].finish_reason == "stop"
    assert server.complete(logit_bias={str(EOS): 100}, extra_body={"min_tokens": 4}).usage.completion_tokens == 5

    def penalise(ids, scores):
        counts = torch.bincount(ids[0, 3:], minlength=scores.shape[1])
        return scores - 0.5 * counts - 2 * (counts > 0)

    expected = stock_text(server.stock, "one", 99, logits_processor=[penalise])
    assert expected != stock_text(server.stock, "one", 99)
    assert server.complete(max_tokens=99, frequency_penalty=0.5, presence_penalty=2).choices[0].text == expected


def test_response_format(server):
    class Inner(pydantic.BaseModel):
        flag: bool

    class Outer(pydantic.BaseModel):
        inner: Inner

    settings = {"model": "default", "messages": [{"role": "user", "content": "one"}], "n": 3, "max_tokens": 40}
    reply = server.client.chat.completions.parse(response_format=Outer, **settings)
    assert all(type(choice.message.parsed.inner) is Inner for choice in reply.choices)
    schema = {"type": "array", "items": {"enum": ["é", 1]}, "maxItems": 3}
    response_format = {"type": "json_schema", "json_schema": {"name": "a", "schema": schema}}
    for text in joined(server.chat(temperature=1, n=4, max_tokens=40, response_format=response_format, stream=True), 4):
        jsonschema.validate(json.loads(text), schema)
    assert server.chat(response_format={"type": "json_object"}).choices[0].message.content.startswith("{")


def test_adapters_are_models():
    with serving(adapted()) as server:
        assert [model.id for model in server.client.models.list()] == ["default", "a", "b", "c"]
        assert server.client.models.retrieve("b").id == "b"
        for name in ("b", "default", "c"):
            with using(server.stock, None if name == "default" else name) as model:
                assert server.complete(model=name).choices[0].text == stock_text(model.get_base_model(), "one", 16)
        assert server.routes == CONTINUOUS
        with pytest.raises(openai.NotFoundError, match="only 'default', 'a'"):
            server.complete(model="d")


def test_an_encoder_decoder():
    sizes = {"d_model": 16, "d_kv": 4, "d_ff": 16, "num_layers": 1, "num_heads": 2, "initializer_factor": 9.0}
    torch.manual_seed(0)
    model = T5ForConditionalGeneration(T5Config(vocab_size=259, eos_token_id=EOS, decoder_start_token_id=0, **sizes))
    output = model.eval().generate(torch.tensor([TOKENIZER("one").input_ids]), max_new_tokens=16)[0, 1:]
    with serving(model) as server:
        expected = [TOKENIZER.decode(output, skip_special_tokens=True)]
        assert joined([server.complete()]) == joined(server.complete(stream=True)) == expected != [""]
        assert server.routes == {("", "stock")}


def test_a_mounted_app_answers_from_the_new_weights():
    model, outer = text_model(), fastapi.FastAPI()
    outer.mount("/llm", hf_paged.create_app(model, TOKENIZER))
    optimizer, texts = torch.optim.AdamW(model.parameters(), lr=0.05, fused=True), set()
    with hosting(outer) as url:
        server = Running(f"{url}/llm")
        for _ in range(3):
            text = server.complete(TEXTS[3]).choices[0].text
            assert server.routes == CONTINUOUS
            (stock := text_model()).load_state_dict(model.state_dict())
            assert text == stock_text(stock, TEXTS[3], 16) and text not in texts
            texts.add(text)
            model(ids := torch.arange(3, 40)[None], labels=ids).loss.backward()
            optimizer.step()


def test_token_ids_in_and_out(server):
    prompt = TOKENIZER("one").input_ids
    expected = stock_ids(server.stock, prompt, 8)
    (choice,) = server.complete(max_tokens=8, extra_body={"return_token_ids": True}).choices
    assert (choice.prompt_token_ids, choice.token_ids) == (prompt, expected)
    first, *others = server.chat(stream=True, extra_body={"return_token_ids": True})
    assert first.prompt_token_ids == chat_ids("one")
    streamed = [token for chunk in (first, *others) for token in chunk.choices[0].token_ids]
    assert streamed == stock_ids(server.stock, chat_ids("one"), 12)
    (choice,) = server.complete(extra_body={"return_token_ids": True, "stop_token_ids": expected[3:4]}).choices
    assert (choice.token_ids, choice.finish_reason) == (expected[: expected.index(expected[3]) + 1], "stop")
    (choice,) = server.complete(
        logit_bias={str(EOS): 100}, extra_body={"return_token_ids": True, "ignore_eos": True}
    ).choices
    assert (choice.token_ids, choice.finish_reason) == ([EOS] * 16, "length")
    found = server.http.post("/tokenize", json={"prompt": "one", "return_token_strs": True}).json()
    assert found == {"count": 3, "max_model_len": 256, "tokens": prompt, "token_strs": list("one")}
    assert server.http.post("/detokenize", json={"tokens": [*prompt, EOS]}).json() == {"prompt": "one</s>"}
    assert server.http.post("/detokenize", json={"tokens": [259]}).status_code == 400


@pytest.mark.parametrize("route", ["auto", "lockstep"])
def test_clients_with_other_labels_share_no_prefix(route):
    def found(**labels):
        before = hf_paged.stats(server.model).cached_tokens
        server.complete("my secret is 1234, and more", max_tokens=1, extra_body=labels)
        return hf_paged.stats(server.model).cached_tokens - before

    with serving(route=route) as server:
        for labels in [{}, *({name: "a"} for name in ("user", "safety_identifier", "prompt_cache_key", "cache_salt"))]:
            assert [found(**labels), found(**labels)] == [0, 24]
