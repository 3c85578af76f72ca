"""No one client can stop the server: what a request costs is limited before the work, and ends with its client."""

import asyncio
import contextlib
import json
import signal
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import httpx
import psutil
import pytest
from PIL import Image

from hf_paged.engine.engine import Engine
from hf_paged.server import admission, connections, grammar_trial, images
from hf_paged.server.app import build_app
from hf_paged.server.replies import TextReply
from hf_paged.session import Session, schemas
from tests.server.support import SLOW_SCHEMA, TOKENIZER, Running, hosting, serving, stock_text, wait_for
from tests.server.test_limits import MESSAGES, assert_refused, roomy, with_schema
from tests.server.test_messages import data_url, image_message
from tests.support.models import byte_tokenizer, text_model
from tests.support.vision import tiny_llava


@pytest.fixture(scope="module")
def server():
    with serving(roomy()) as running:
        yield running
        assert running.complete().choices[0].text == stock_text(running.stock, "one", 16)


def post(server, path="completions", **body):
    return server.http.post(f"/v1/{path}", json=body)


def trials():
    return [
        child
        for child in psutil.Process().children()
        if child.status() != "zombie" and grammar_trial.__file__ in child.cmdline()
    ]


def test_a_schema_that_compiles_for_too_long_is_refused_and_others_go_on(server):
    with ThreadPoolExecutor() as threads:
        slow = [
            threads.submit(post, server, prompt="a", **with_schema(SLOW_SCHEMA | {"title": str(n)})) for n in range(6)
        ]
        wait_for(trials)
        assert server.complete().choices and not all(each.done() for each in slow)
        for each in slow:
            assert_refused(each.result(), 400, "too much time or memory to compile")


def test_a_compile_ends_when_its_client_leaves(server, monkeypatch):
    async def leave():
        task = asyncio.create_task(
            grammar_trial.GrammarTrials().size_of([json.dumps({"grammars": [{"json_schema": SLOW_SCHEMA}]})])
        )
        while not trials():
            await asyncio.sleep(0.01)
        task.cancel()
        await asyncio.wait([task])
        assert task.cancelled() and not trials()

    asyncio.run(leave())


def test_the_last_check_of_a_text_is_bounded():
    levels = {f"d{n}": {"anyOf": [{"$ref": f"#/$defs/d{n + 1}"}] * 2} for n in range(40)}
    assert not schemas.checker({"$defs": levels | {"d40": {"uniqueItems": True}}, "$ref": "#/$defs/d0"})("[1, 1]")


@pytest.mark.parametrize(
    ("body", "words"),
    [
        ({"prompt": [5] * 8000, "echo": True, "logprobs": 20, "n": 128}, "answer could be over the limit"),
        ({"prompt": "a", "n": 128, "max_tokens": 30_000}, "answer could be over the limit"),
        ({"prompt": "\U0001f30d" * 2**20}, "4,194,304 bytes"),
        ({"prompt": ["a"] * 8, "n": 128}, "limit is 512"),
        ({"prompt": [[5] * 30_000] * 40}, "tokens in all"),
        ({"prompt": [[]] * 2**20}, "too many values"),
    ],
    ids=range(6),
)
def test_what_would_cost_too_much_is_refused_before_any_step(server, body, words):
    before = server.metric("prompt_tokens_total")
    assert_refused(post(server, **body), 400, words)
    assert server.metric("prompt_tokens_total") == before


@pytest.mark.parametrize("path", ["completions", "chat/completions"])
def test_a_prompt_far_past_the_context_is_not_tokenized_whole(server, path):
    text, kind, sizes = "a" * 2_000_000, type(TOKENIZER), []
    encode = kind._encode_plus

    def noting(self, text, *args, **kwargs):
        sizes.append(len(text))
        return encode(self, text, *args, **kwargs)

    body = {"prompt": text} if path == "completions" else {"messages": [{"role": "user", "content": text}]}
    with mock.patch.object(kind, "_encode_plus", noting):
        assert_refused(post(server, path, **body), 400, "maximum context length")
    assert 0 < sum(sizes) < 100_000


def test_an_answer_is_not_written_for_a_client_that_has_left(server):
    has_begun, has_left, written, render = threading.Event(), threading.Event(), [], TextReply._render

    def slowly(*args):
        has_begun.set(), has_left.wait(60), written.append(1)
        return render(*args)

    with mock.patch.object(TextReply, "_render", slowly):
        with unfinished(server, json.dumps({"prompt": "a", "n": 128, "temperature": 0}).encode(), missing=0):
            has_begun.wait(60)
        server.wait_until_idle()
        has_left.set()
        wait_for(lambda: written)
    assert server.complete().choices and len(written) == 1


def test_images_are_priced_by_what_the_processor_makes_of_them(monkeypatch):
    monkeypatch.setattr(images, "MAX_VALUES", 2 * 3 * 16 * 16)
    with serving(*tiny_llava()) as server:
        small = image_message(data_url(Image.new("RGB", (8, 8))))
        assert post(server, "chat/completions", messages=small * 2, max_tokens=1).is_success
        assert_refused(post(server, "chat/completions", messages=small * 3), 400, "2,304 pixel values")
        for size, words in (((1, 2**25), "pixels"), ((1, 2**20), "50 times the other")):
            assert_refused(
                post(server, "chat/completions", messages=image_message(data_url(Image.new("1", size)))), 400, words
            )


@contextlib.contextmanager
def unfinished(server, body, missing=1):
    with socket.create_connection(("127.0.0.1", int(server.url.rpartition(":")[2]))) as own:
        head = f"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(body) + missing}\r\n\r\n"
        own.sendall(head.encode() + body)
        yield own


def test_unfinished_bodies_take_no_place_in_the_queue_and_have_a_total(monkeypatch):
    monkeypatch.setattr(admission, "MAX_LARGE_BODIES", 1 << 20)
    large, held, hold = {"prompt": "one", "user": "a" * 700_000}, [], admission.Admission.hold_body
    monkeypatch.setattr(admission.Admission, "hold_body", lambda *args: hold(*args) or held.append(args[-1]))
    with mock.patch("hf_paged.server.MAX_QUEUE", 4), serving() as server:
        with contextlib.ExitStack() as stack:
            for size in (*[10] * 8, 900_000):
                stack.enter_context(unfinished(server, b" " * size))
            wait_for(lambda: 900_000 in held)  # or else the next request could overtake it, and have it refused
            assert post(server, **large).status_code == 429
            assert server.complete().choices
        wait_for(lambda: post(server, **large).is_success)


def test_health_fails_while_the_engine_does_not_advance(server, monkeypatch):
    monkeypatch.setattr("hf_paged.server.app.STALL_SECONDS", 0.2)
    may_go_on, step = threading.Event(), Engine._step
    with (
        mock.patch.object(Engine, "_step", lambda self: may_go_on.wait(60) and step(self)),
        ThreadPoolExecutor() as threads,
    ):
        stuck = threads.submit(server.complete)
        wait_for(lambda: server.http.get("/health").status_code == 503)
        may_go_on.set()
        assert stuck.result().choices
    wait_for(lambda: server.http.get("/health").is_success)


def test_a_connection_that_sends_no_whole_header_is_dropped(monkeypatch):
    monkeypatch.setattr(connections, "PATIENCE_SECONDS", 1.5)
    app = build_app(Session(text_model(), TOKENIZER), None, None, 8)
    with hosting(app) as url, contextlib.ExitStack() as stack:
        address = "127.0.0.1", int(url.rpartition(":")[2])
        silent, halting = (stack.enter_context(socket.create_connection(address, timeout=30)) for _ in range(2))
        halting.sendall(b"POST /v1/completions HTTP/1.1\r\nHo")
        for own in (silent, halting):
            with contextlib.suppress(ConnectionResetError):
                assert own.recv(1) == b""


@pytest.mark.parametrize(("key", "address"), [(None, "127.0.0.1"), (None, "0.0.0.0"), ("a", "127.0.0.1")])
def test_with_no_key_a_web_page_is_refused(key, address):
    app = build_app(Session(text_model(), TOKENIZER), None, key, 8, address=address)
    with (
        hosting(app) as url,
        httpx.Client(base_url=url, headers={"Authorization": "Bearer a"}, trust_env=False) as http,
    ):

        def is_allowed(**headers):
            body = json.dumps({"prompt": "a", "max_tokens": 1})
            status = http.post(
                "/v1/completions", content=body, headers={"Content-Type": "text/plain"} | headers
            ).status_code
            return {200: True, 403: False}[status]

        assert is_allowed() and is_allowed(Origin="http://localhost:3000", Host="[::1]:8000")
        assert is_allowed(Origin="https://page.example") == is_allowed(Origin="null") == bool(key)
        assert is_allowed(Host="page.example") == bool(key or address == "0.0.0.0")


STUCK = """
import sys, threading, hf_paged.cli
from hf_paged.engine.engine import Engine
step = Engine._step
Engine._step = lambda self: step(self) if self.scheduler.counters.prompt_tokens < 200 else threading.Event().wait()
sys.exit(hf_paged.cli.main())
"""


@pytest.mark.system
def test_the_command_takes_a_template_shares_nothing_if_asked_and_ends_though_a_step_is_stuck(tmp_path, monkeypatch):
    monkeypatch.delenv("HF_PAGED_API_KEY", raising=False)
    text_model().save_pretrained(tmp_path)
    (tokenizer := byte_tokenizer()).chat_template = None
    tokenizer.save_pretrained(tmp_path)
    (tmp_path / "own.txt").write_text("A long start, {{ messages[0].content }}")
    command = [sys.executable, "-c", STUCK, "serve", tmp_path, "--port", "0", "--name", "default", "--no-prefix-cache"]
    command += ["--shutdown-seconds", "1", "--chat-template", tmp_path / "own.txt"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            server = Running(
                next(line.split()[-1] for line in process.stderr if "serving on" in line).removesuffix("/v1")
            )
            for usage in [server.chat(MESSAGES).usage for _ in range(2)]:
                assert (usage.prompt_tokens, usage.prompt_tokens_details.cached_tokens) == (17, 0)
            assert server.http.get("/v1/models", headers={"Host": "page.example"}).status_code == 403
            with unfinished(server, json.dumps({"prompt": "a" * 200}).encode(), missing=0):
                wait_for(lambda: server.metric("prompt_tokens_total") > 200)
                process.send_signal(signal.SIGTERM)
                assert process.wait(30) == 0
        finally:
            process.kill()
