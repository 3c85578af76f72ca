"""A real server on loopback, in a thread of the test's process, and what stock makes of a request."""

import asyncio
import contextlib
import re
import socket
import threading
import time

import httpx
import openai
import torch

import hf_paged
from hf_paged.patches.runtime import require_runtime
from hf_paged.server.connections import BoundedServer
from tests.support.models import byte_tokenizer, pair, text_model

TOKENIZER = byte_tokenizer()
SLOW_SCHEMA = {"patternProperties": {f"^p{number}_[a-z]+$": {"type": "string"} for number in range(1000)}}
CONTINUOUS = {("cpu", "continuous")}


class Running:
    def __init__(self, url, stock=None, model=None):
        self.url, self.stock, self.model = url, stock, model
        self.http = httpx.Client(base_url=url, timeout=120, trust_env=False)
        self.client = openai.OpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0)

    def async_client(self):
        return openai.AsyncOpenAI(base_url=f"{self.url}/v1", api_key="none", max_retries=0)

    def complete(self, prompt="one", **settings):
        return self.client.completions.create(prompt=prompt, **{"model": "default", "temperature": 0} | settings)

    def chat(self, messages="one", **settings):
        settings = {"model": "default", "temperature": 0, "max_tokens": 12} | settings
        return self.client.chat.completions.create(messages=as_chat(messages), **settings)

    def metric(self, name):
        lines = self.http.get("/metrics").text.splitlines()
        return next(float(line.split()[-1]) for line in lines if line.startswith(f"hf_paged_{name} "))

    @property
    def routes(self):
        """Of all its answers, each with its backend."""
        return set(re.findall(r'answers_total{backend="(.*)",route="(.*)"}', self.http.get("/metrics").text))

    def wait_until_idle(self):
        wait_for(
            lambda: not self.metric("sequences_accepted") and not require_runtime(self.model).glance().blocks_in_use
        )


@contextlib.contextmanager
def hosting(app):
    """Yield its URL."""
    listener = socket.create_server(("127.0.0.1", 0), backlog=2048)
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    server = BoundedServer(app, shutdown_seconds=5)
    thread = threading.Thread(target=lambda: asyncio.run(server.serve([listener])), daemon=True)
    thread.start()
    try:
        yield f"http://127.0.0.1:{listener.getsockname()[1]}"
    finally:
        server.should_exit = True
        thread.join()


@contextlib.contextmanager
def serving(model=None, tokenizer=TOKENIZER, api_key=None, **options):
    stock, paged = pair(model or text_model(), **options)
    with hosting(hf_paged.create_app(paged, tokenizer, api_key=api_key)) as url:
        running = Running(url, stock, paged)
        with running.http, running.client:
            yield running


def as_chat(messages):
    return [{"role": "user", "content": messages}] if isinstance(messages, str) else messages


def chat_ids(messages, tokenizer=TOKENIZER, **arguments):
    return tokenizer.apply_chat_template(as_chat(messages), add_generation_prompt=True, **arguments).input_ids


def stock_ids(stock, prompt, count, **settings):
    ids = torch.tensor([TOKENIZER(prompt).input_ids if isinstance(prompt, str) else prompt])
    output = stock.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=count, **settings)
    return output[0, ids.shape[1] :].tolist()


def stock_text(stock, prompt, count, **settings):
    return TOKENIZER.decode(stock_ids(stock, prompt, count, **settings), skip_special_tokens=True)


def wait_for(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def force(model, text, tokenizer=TOKENIZER):
    """Make a model write this and end. No segment of 12 tokens may come twice in it, and the chat must end in ": "."""
    start, tokens = tokenizer(": ").input_ids, [*tokenizer(text).input_ids, tokenizer.eos_token_id]
    ids = start + tokens
    ends = range(len(start) + 1, len(ids) + 1)
    runs = [ids[max(0, end - 13) : end] for end in ends]
    model.generation_config.sequence_bias = [[run, 1e3 * len(run)] for run in runs]
