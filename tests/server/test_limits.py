"""Bad requests, the key, overload, disconnects, and the command's start and end."""

import json
import logging
import os
import re
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import httpx
import openai
import pytest

from hf_paged import cli
from hf_paged.server import protocol
from hf_paged.session import Session
from tests.server.soak import KINDS, soak
from tests.server.support import TOKENIZER, Running, serving, stock_text, wait_for
from tests.server.test_messages import TOOLS, data_url, image_message
from tests.support.models import text_model
from tests.support.vision import picture

ENDLESS = {"max_tokens": 30_000, "logit_bias": {"70": 100}}
MESSAGES = [{"role": "user", "content": "one"}]


def roomy():
    return text_model(max_position_embeddings=32768)


def with_schema(schema):
    return {"response_format": {"type": "json_schema", "json_schema": {"name": "a", "schema": schema}}}


@pytest.fixture(scope="module")
def server():
    with serving() as running:
        yield running
        assert running.complete().choices[0].text == stock_text(running.stock, "one", 16)
        running.wait_until_idle()


def assert_refused(response, status, words):
    assert response.status_code == status and response.json()["error"].keys() == {"message", "type", "param", "code"}
    assert words in response.json()["error"]["message"]


@pytest.mark.parametrize(
    ("body", "words"),
    [
        ({"prompt": []}, "token ids"),
        ({"prompt": [259]}, "0 to 258"),
        ({"prompt": [[3], [-1]]}, "0 to 258"),
        ({"prompt": [MESSAGES]}, "must be a string"),
        ({"prompt": "\ud800"}, "surrogate"),
        ({"prompt": "a" * 300}, "256"),
        ({"prompt": "a" * 3_000_000}, "limit is 2,097,152"),
        ({"prompt": ["a"] * 9, "n": 128}, "limit is 512"),
        ({"max_tokens": 300}, "maximum context length is 256"),
        ({"max_tokens": 0}, "at least 1"),
        ({"n": 129}, "128"),
        ({"temperature": "1"}, "temperature"),
        ({"logit_bias": {"259": 1}}, "0 to 258"),
        ({"best_of": 2}, "best_of"),
        ({"suffix": "a"}, "suffix"),
        ({"num_beams": 2}, "num_beams is not supported"),
        (with_schema({"$ref": "file:///a.json"}), "cannot be compiled"),
        (with_schema({"type": "sting"}), "cannot be compiled"),
        ({"messages": []}, "messages"),
        ({"messages": [{"role": "user", "content": [1] * 70_000}]}, "65,536 values"),
        ({"messages": [{"role": "user", "content": "a", "name": "a" * 3_000_000}]}, "limit is 2,097,152"),
        ({"min_tokens": 2, "stop": "a"}, "stop string"),
        ({"messages": [{"role": "king", "content": "a"}]}, "role"),
        ({"messages": image_message(data_url(picture(0)))}, "image"),
        ({"messages": MESSAGES, "chat_template": "{{ 1 }}"}, "chat_template is not supported"),
        ({"messages": MESSAGES, "chat_template_kwargs": {"chat_template": "{{ 1 }}"}}, "not an option"),
        ({"messages": MESSAGES, "top_logprobs": 2}, "needs logprobs"),
        ({"messages": MESSAGES, "tools": TOOLS * 2}, "the same name"),
        ({"stop_token_ids": [259]}, "0 to 258"),
        (with_schema({}) | {"ignore_eos": True}, "drop ignore_eos"),
        ({"messages": MESSAGES, "continue_final_message": True, "add_generation_prompt": True}, "add_generation"),
        ({"messages": MESSAGES, "tool_choice": "required"}, "not in tools"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
@pytest.mark.parametrize("stream", [False, True])
def test_a_bad_request_names_its_cause(server, body, words, stream):
    path, body = ("chat/completions", body) if "messages" in body else ("completions", {"prompt": "one"} | body)
    assert_refused(server.http.post(f"/v1/{path}", content=json.dumps(body | {"stream": stream})), 400, words)


def test_a_bad_body_or_path(server):
    for data, words in ((b"{", "not JSON"), (b"\xff", "not JSON"), (b"[]", "body"), (b"[" * 99_999, "nested")):
        assert_refused(server.http.post("/v1/completions", content=data), 400, words)
    assert_refused(server.http.post("/v1/completions", content=b'{"prompt": "a", "top_p": NaN}'), 400, "NaN")
    with mock.patch("hf_paged.server.exchange.MAX_BODY", 100):
        for data in (b" " * 101, iter([b" " * 101])):
            assert_refused(server.http.post("/v1/completions", content=data), 413, "limit")
    assert_refused(server.http.get("/v1/completions"), 405, "POST")
    assert_refused(server.http.get("/v1/embeddings"), 404, "/v1/completions")
    assert_refused(server.http.post("/v1/completions", json={"prompt": "a", "model": "../x"}), 404, "no model")


def test_every_field_of_the_official_client_is_read_or_refused():
    from openai.types import completion_create_params as text
    from openai.types.chat import completion_create_params as chat

    assert text.CompletionCreateParamsBase.__annotations__.keys() <= protocol.TextBody.model_fields.keys()
    for name in chat.CompletionCreateParamsBase.__annotations__.keys() - protocol.ChatBody.model_fields.keys():
        with pytest.raises(protocol.ApiError, match=f"{name} is not supported"):
            protocol.validated(protocol.ChatBody, {"messages": MESSAGES, name: 1})


def test_the_key_guards_all_but_health_and_no_log_has_it_or_a_prompt(monkeypatch, caplog):
    monkeypatch.setenv("HF_PAGED_API_KEY", "open-sesame")
    caplog.set_level(logging.DEBUG, "hf_paged")
    with serving() as server:
        assert server.http.get("/health").status_code == 200
        for path in ("/metrics", "/v1/models", "/v1/models/default"):
            assert_refused(server.http.get(path), 401, "API key")
        with pytest.raises(openai.AuthenticationError):
            server.complete()
        server.client.api_key = "open-sesame"
        secret = "my secret"
        assert server.complete(secret).choices
        with mock.patch.object(Session, "_encode", side_effect=KeyError(secret)), pytest.raises(openai.APIError):
            server.complete(secret)
    assert "KeyError" in caplog.text and "sesame" not in caplog.text and secret not in caplog.text


@pytest.mark.parametrize("route", ["auto", "cache"])
def test_a_disconnect_ends_the_work_and_frees_the_queue(route):
    with mock.patch("hf_paged.server.MAX_QUEUE", 4), serving(roomy(), route=route) as server:
        with server.complete(**ENDLESS, n=2, temperature=1, stream=True) as stream, ThreadPoolExecutor() as threads:
            next(stream)
            assert server.metric("sequences_running") == (2 if route == "auto" else 0)
            second = threads.submit(server.complete, **ENDLESS, n=2, stream=True)
            wait_for(lambda: server.metric("sequences_accepted") == 4)
            with pytest.raises(openai.RateLimitError):
                server.complete()
            stream.close()
            second.result().close()
        server.wait_until_idle()
        with pytest.raises(httpx.ReadTimeout):
            server.http.post("/v1/completions", json={"prompt": "one"} | ENDLESS, timeout=0.3)
        server.wait_until_idle()
        assert server.complete().choices[0].text == stock_text(server.stock, "one", 16)
        assert server.metric("generated_tokens_total") < 30_000
        assert server.metric('requests_total{status="499"}') == 3
        assert server.metric("time_to_first_token_seconds_count") == 1


def test_a_prompt_that_is_being_tokenized_stalls_no_other(server):
    has_begun, may_end, encode = threading.Event(), threading.Event(), Session._encode

    def slowly(self, prompt, *others):
        if prompt.prompt == "huge":
            has_begun.set()
            may_end.wait(60)
        return encode(self, prompt, *others)

    with mock.patch.object(Session, "_encode", slowly), ThreadPoolExecutor() as threads:
        huge = threads.submit(server.complete, "huge")
        has_begun.wait(60)
        assert list(server.complete(stream=True)) and not huge.done()
        may_end.set()
        assert huge.result().choices


@pytest.mark.system
def test_the_command_lets_requests_end_within_a_bound(tmp_path):
    (model := roomy()).save_pretrained(tmp_path)
    TOKENIZER.save_pretrained(tmp_path)
    command = [sys.executable, "-c", "import sys, hf_paged.cli; sys.exit(hf_paged.cli.main())", "serve", str(tmp_path)]
    command += ["--port", "0", "--name", "default", "--shutdown-seconds", "6"]
    environment = {name: value for name, value in os.environ.items() if name != "HF_PAGED_API_KEY"}
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=environment) as process:
        try:
            url = next(line.split()[-1] for line in process.stderr if "serving on" in line)
            assert url.startswith("http://127.0.0.1:")
            server = Running(url.removesuffix("/v1"))
            assert server.complete().choices[0].text == stock_text(model, "one", 16)
            endless = server.complete(**ENDLESS, n=8, temperature=1, stream=True)
            short = server.complete(**ENDLESS | {"max_tokens": 200}, stream=True)
            process.send_signal(signal.SIGTERM)
            assert len("".join(chunk.choices[0].text for chunk in short)) == 200
            with pytest.raises(openai.APIError, match="shutting down"):
                list(endless)
            assert process.wait(60) == 0 and not re.search("Traceback|leaked", process.stderr.read())
        finally:
            process.kill()


def test_the_command_says_why_it_cannot_start_and_warns_of_an_open_door(server, tmp_path, capsys):
    text_model().save_pretrained(tmp_path)
    TOKENIZER.save_pretrained(tmp_path)
    assert cli.main(["serve", str(tmp_path), "--port", server.url.rpartition(":")[2]]) == 2
    assert "another --host or --port" in capsys.readouterr().err
    listener = mock.Mock(getsockname=lambda: ("0.0.0.0", 80))
    with (
        mock.patch("hf_paged.cli.serve._bind", return_value=listener),
        mock.patch("uvicorn.Server.run"),
        mock.patch("signal.signal"),
        mock.patch("gc.freeze"),
    ):
        for key, warns in (([], True), (["--api-key", "a"], False)):
            assert cli.main(["serve", str(tmp_path), *key]) == 0
            assert ("anyone who can reach" in capsys.readouterr().err) == warns


@pytest.mark.system
def test_a_short_soak():
    counts, _ = soak(250)
    assert counts.keys() >= {*KINDS, "overload"}
