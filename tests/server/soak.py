"""Mixed requests with disconnects, slow readers, costly or bad bodies and overload: python -m tests.server.soak 5000"""

import asyncio
import functools
import json
import random
import sys
from collections import Counter
from unittest import mock

import httpx
import psutil

import hf_paged
from tests.server.support import CONTINUOUS, SLOW_SCHEMA, TOKENIZER, as_chat, chat_ids, serving, stock_ids

USERS, QUEUE, LONGEST = 32, 48, 48
PROMPTS = [f"{'a shared start, ' * (number % 4)}then {number}" for number in range(24)]
MALFORMED = [b"{", b"\xff", b"[" * 999, b'{"prompt": [999]}', b'{"prompt": "a", "n": 0}', b'{"prompt": "a", "x": 1}']
COSTLY = [
    {"prompt": "a", "response_format": {"type": "json_schema", "json_schema": {"schema": SLOW_SCHEMA}}},
    {"prompt": [5] * 250, "echo": True, "logprobs": 20, "n": 128},
    {"prompt": "\U0001f30d" * 2**20},
    {"prompt": "a" * 2_000_000},
    {"prompt": ["a"] * 8, "n": 128},
]
REFUSED = MALFORMED * 3 + [json.dumps(body, ensure_ascii=False).encode() for body in COSTLY]
KINDS = ["whole"] * 3 + ["stream"] * 3 + ["slow", "disconnect", "sampled", "malformed"]


class Soak:
    def __init__(self, server):
        self.server, self.counts = server, Counter()
        self.samples = {}  # the first answer to each seeded request, which came alone

    @functools.cache  # noqa: B019
    def greedy(self, prompt, is_chat):
        return stock_ids(self.server.stock, chat_ids(prompt) if is_chat else prompt, LONGEST)

    def prepare(self):
        for prompt in PROMPTS:
            self.greedy(prompt, False), self.greedy(prompt, True)
            choices = self.server.complete(prompt, temperature=1, seed=1, n=3, max_tokens=20).choices
            self.samples[prompt] = [choice.text for choice in choices]

    async def ask(self, client, rng):
        kind, prompt, is_chat = rng.choice(KINDS), rng.choice(PROMPTS), rng.random() < 0.5
        body = {"temperature": 0, "max_tokens": rng.randint(1, LONGEST), "n": rng.randint(1, 2)}
        text = TOKENIZER.decode(self.greedy(prompt, is_chat)[: body["max_tokens"]], skip_special_tokens=True)
        if rng.random() < 0.3:
            body["stop"] = rng.choice("aeiou0123")
            text = text.partition(body["stop"])[0]
        expected = [text] * body["n"]
        if kind == "sampled":
            is_chat, body, expected = (
                False,
                {"temperature": 1, "seed": 1, "n": 3, "max_tokens": 20},
                self.samples[prompt],
            )
        body |= {"messages": as_chat(prompt)} if is_chat else {"prompt": prompt}
        body["user"] = rng.choice("abc")
        body["stream"] = kind in ("stream", "slow", "disconnect")
        data = rng.choice(REFUSED) if kind == "malformed" else json.dumps(body)
        texts = [""] * len(expected)
        async with client.stream("POST", f"/v1/{'chat/' * is_chat}completions", content=data) as response:
            if response.status_code == 429:
                await asyncio.sleep(0.1)
                return "overload"
            assert response.status_code == (400 if kind == "malformed" else 200), await response.aread()
            if kind in ("malformed", "disconnect"):
                return kind
            async for line in response.aiter_lines():
                await asyncio.sleep(0.01 * (kind == "slow"))
                for choice in json.loads(line.removeprefix("data: "))["choices"] if "{" in line else ():
                    message = choice.get("message") or choice.get("delta") or {}
                    texts[choice["index"]] += choice.get("text") or message.get("content") or ""
        assert texts == expected, body
        return kind

    async def run(self, seeds):
        async def user(client):
            for seed in seeds:
                while (kind := await self.ask(client, random.Random(seed))) == "overload":
                    self.counts[kind] += 1
                self.counts[kind] += 1

        async with httpx.AsyncClient(base_url=self.server.url, timeout=120, trust_env=False) as client:
            await asyncio.gather(*(user(client) for _ in range(USERS)))
        self.server.wait_until_idle()


def soak(count, parts=1):
    """Return how the requests ended, and the process's memory in MiB after each part of them."""
    with mock.patch("hf_paged.server.MAX_QUEUE", QUEUE), serving(num_blocks=160) as server:
        (work := Soak(server)).prepare()
        memory = []
        for part in range(parts):
            asyncio.run(work.run(iter(range(part, count, parts))))
            memory.append(psutil.Process().memory_info().rss >> 20)
        stats = hf_paged.stats(server.model)
        assert server.routes == CONTINUOUS and not stats.blocks_in_use
    return dict(work.counts, preemptions=stats.preemptions), memory


if __name__ == "__main__":
    print(*soak(int(sys.argv[1]), parts=5), sep="\n")
