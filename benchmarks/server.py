"""The `instruct` prompts over HTTP on loopback: beside direct `generate`, and beside `transformers serve`."""

import asyncio
import contextlib
import json
import os
import socket
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import httpx
import numpy as np

from benchmarks import report, workloads
from benchmarks.engines import run_paged

Figures = dict[str, float]
USERS = 60  # at once, beside direct `generate`


def commands(arguments: Any) -> dict[str, list[str]]:
    scripts, shared = Path(sys.executable).parent, ["serve", arguments.model, "--dtype", arguments.dtype]
    theirs = [str(scripts / "transformers"), *shared, "--log-level", "error"]
    batching = ["--continuous-batching", "--cb-num-blocks", "128", "--cb-max-batch-tokens", str(arguments.cb_tokens)]
    return {
        "hf_paged": [str(scripts / "hf-paged"), *shared, "--no-speculation"],
        "transformers serve": theirs,
        "transformers serve, batching": theirs + batching,
    }


@contextlib.contextmanager
def started(command: list[str], model: str) -> Iterator[str]:
    """Yield the URL of a new server, which has answered a few requests with other prompts."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    url, environment = f"http://127.0.0.1:{port}", os.environ | {"HF_HUB_DISABLE_TELEMETRY": "1", "DO_NOT_TRACK": "1"}
    environment.pop("HF_PAGED_API_KEY", None)
    command = [*command, "--host", "127.0.0.1", "--port", str(port)]
    with subprocess.Popen(command, env=environment, stdout=subprocess.DEVNULL) as process:
        try:
            while not _is_up(url):
                if process.poll() is not None:
                    raise SystemExit(f"{' '.join(command)} has ended")
                time.sleep(0.2)
            asyncio.run(load(url, model, workloads.as_chats(["Hello"] * 3), 2, 4, True))
            yield url
        finally:
            process.kill()


def _is_up(url: str) -> bool:
    try:
        return httpx.get(f"{url}/health", trust_env=False).is_success
    except httpx.TransportError:
        return False


async def load(url: str, model: str, chats: list[Any], users: int, max_tokens: int, stream: bool) -> Figures:
    """Each user sends the next chat as soon as its last one is answered."""
    waiting, firsts, wholes, counts = iter(chats), [], [], []
    body: dict[str, Any] = {"model": model, "max_tokens": max_tokens, "temperature": 0, "stream": stream}
    body |= {"stream_options": {"include_usage": True}} if stream else {}

    async def user(client: httpx.AsyncClient) -> None:
        for chat in waiting:
            start, first, last = time.perf_counter(), None, ""
            async with client.stream("POST", "/v1/chat/completions", json=body | {"messages": chat}) as response:
                async for line in response.raise_for_status().aiter_lines():
                    last = line.removeprefix("data: ") if '"completion_tokens"' in line else last
                    if first is None and (not stream or _has_text(line)):
                        first = time.perf_counter()
            wholes.append(time.perf_counter() - start)
            firsts.append(first - start if first else wholes[-1])
            counts.append(json.loads(last)["usage"]["completion_tokens"])

    limits = httpx.Limits(max_connections=None, max_keepalive_connections=None)
    async with httpx.AsyncClient(base_url=url, timeout=None, limits=limits, trust_env=False) as client:
        start = time.perf_counter()
        await asyncio.gather(*(user(client) for _ in range(users)))
        figures = {"tokens/s": sum(counts) / (time.perf_counter() - start)}
    for name, times in (("first token", firsts), ("whole", wholes)):
        figures |= {f"{name}, p{share}": float(np.percentile(times, share)) for share in (50, 99)}
    return figures


def _has_text(line: str) -> bool:
    choices = json.loads(line.removeprefix("data: ")).get("choices") if line.startswith("data: {") else None
    return bool(choices and choices[0]["delta"].get("content"))


def overhead(arguments: Any, chats: list[Any]) -> dict[str, list[float]]:
    """Each round has prompts of its own, so every prefix cache is cold. The first only warms each process up."""
    model, tokenizer = report.load(arguments)
    report.enable(model)
    workload, command = workloads.build("instruct", tokenizer, arguments.data), commands(arguments)["hf_paged"]
    rates: dict[str, list[float]] = {"generate": [], "HTTP": [], "HTTP, streamed": []}
    with started(command, arguments.model) as whole, started(command, arguments.model) as streamed:
        for start in range(0, len(chats), USERS):
            own = chats[start : start + USERS]
            prompts = tokenizer.apply_chat_template(own, add_generation_prompt=True, return_dict=True)["input_ids"]
            rates["generate"].append(run_paged(model, replace(workload, prompts=prompts)).rate)
            for name, url in (("HTTP", whole), ("HTTP, streamed", streamed)):
                work = load(url, arguments.model, own, USERS, workload.max_new_tokens, url == streamed)
                rates[name].append(asyncio.run(work)["tokens/s"])
    rates = {name: own[1:] for name, own in rates.items()}
    shares = {name: statistics.median(np.divide(own, rates["generate"])) for name, own in rates.items()}
    rows = [[name, f"{statistics.median(own):.0f}", f"{shares[name]:.0%}"] for name, own in rates.items()]
    print(report.table(["", "tokens/s", "of direct generate"], rows))
    return rates


def peers(arguments: Any, chats: list[Any]) -> dict[str, list[Figures]]:
    """Each number of users gets prompts that the server has not seen."""
    results: dict[str, list[Figures]] = {}
    for _ in range(arguments.rounds):
        for name, command in commands(arguments).items():
            with started(command, arguments.model) as url:
                unseen = iter(chats)
                for users in arguments.users:
                    own = [next(unseen) for _ in range(max(users, min(2 * users + 6, 32)))]
                    figures = asyncio.run(load(url, arguments.model, own, users, arguments.max_tokens, True))
                    results.setdefault(f"{users:2} users, {name}", []).append(figures)
    rows = [
        [name, *(f"{statistics.median(run[key] for run in runs):.3g}" for key in figures)]
        for name, runs in sorted(results.items())
    ]
    print(report.table(["", *figures], rows))
    return results


def main() -> None:
    measures = {"overhead": overhead, "peers": peers}
    parser = report.parser(__doc__)
    parser.add_argument("--only", nargs="+", choices=list(measures), default=list(measures))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--users", nargs="+", type=int, default=[1, 8, 32], choices=range(1, 33), metavar="N")
    parser.add_argument("--max-tokens", type=int, default=64, help="beside the peers")
    parser.add_argument("--cb-tokens", type=int, default=256, help="in a step of Transformers' continuous batching")
    arguments = parser.parse_args()
    counts = {"overhead": USERS * (1 + arguments.rounds), "peers": 32 * len(arguments.users)}
    chats = {name: workloads.as_chats(workloads.instructions(arguments.data, count)) for name, count in counts.items()}
    report.save(arguments, {name: measures[name](arguments, chats[name]) for name in arguments.only})


if __name__ == "__main__":
    main()
