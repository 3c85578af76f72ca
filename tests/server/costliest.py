"""The costliest requests below each limit, against `hf-paged serve` on tiny models: python -m tests.server.costliest

For each it prints the memory that the server and its children gain, and the longest wait of another client.
"""

import contextlib
import json
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import httpx
import psutil
from PIL import Image
from transformers import AutoConfig, AutoModelForImageTextToText, AutoProcessor

from tests.server.support import SLOW_SCHEMA
from tests.server.test_limits import MESSAGES, roomy, with_schema
from tests.server.test_messages import STRICT, data_url, image_message, tool_tokenizer

SECONDS = 12  # after which a request's client leaves
MAX_GAIN = 2 << 30  # bytes, past which the server is ended
SAMPLED = {"temperature": 1, "n": 128}


def text_requests():
    wide = {"properties": {f"key{n}": {"type": "string", "pattern": f"^[a-z]{{{n % 50}}}x*$"} for n in range(2500)}}
    words = {"type": "string", "pattern": "^(\\w{1,30} ?){1,30}$"}
    yield "a schema past the time limit", {"prompt": "a", **with_schema(SLOW_SCHEMA)}
    yield (
        "a schema of 2,500 patterns",
        {"prompt": "a", "max_tokens": 200, "temperature": 1, "n": 8, **with_schema(wide)},
    )
    yield "128 samples of an ambiguous pattern", {"prompt": "a", "max_tokens": 900, **SAMPLED, **with_schema(words)}
    tools = [{"type": "function", "function": STRICT[0]["function"] | {"name": f"f{n}"}} for n in range(128)]
    yield "128 strict tools, 128 samples", {"messages": MESSAGES, "tools": tools, "max_tokens": 50, **SAMPLED}
    yield "echo of 24,000 tokens with 20 logprobs", {"prompt": [5] * 24_000, "echo": True, "logprobs": 20}
    yield "128 echoes with 20 logprobs", {"prompt": [5] * 170, "echo": True, "logprobs": 20, "n": 128, "temperature": 0}
    best = {"logprobs": True, "top_logprobs": 20, "ignore_eos": True}
    yield "128 chats with 20 logprobs", {"messages": MESSAGES, "max_tokens": 190, **best, **SAMPLED}
    yield (
        "128 copies of a long chat",
        {"messages": MESSAGES, "max_tokens": 5000, "ignore_eos": True, "n": 128, "temperature": 0},
    )
    yield "a million prompt tokens", {"prompt": [[5 + n] * 30_000 for n in range(34)]}
    yield "512 prompts of 2,000 characters", {"prompt": [f"{n}" + "a" * 2000 for n in range(512)]}
    yield "2 MiB of text", {"prompt": "a" * 2**21}
    yield "2 MiB of special tokens", {"messages": [{"role": "user", "content": "<s>" * 690_000}]}
    yield "4,096 messages", {"messages": MESSAGES * 4096}
    yield "a body of 16 MiB in 700,000 objects", {"prompt": "a", "metadata": [{"a": "b" * 12}] * 690_000}
    stops = [f"{n:02}" * 128 for n in range(32)]
    yield (
        "32 long stops, 128 samples",
        {"prompt": "a", "stop": stops, "max_tokens": 16_000, "ignore_eos": True, "stream": True, **SAMPLED},
    )


def image_requests():
    for name, count, size in (
        ("2 images of 8 by 8", 2, (8, 8)),
        ("16 of those", 16, (8, 8)),
        ("an image of 2**24 pixels", 1, (4096, 4096)),
        ("an image of 570 by 28,500", 1, (570, 28_500)),
    ):
        yield name, {"messages": image_message(data_url(Image.new("RGB", size))) * count, "max_tokens": 1}


def tiny_smolvlm():
    """With its real processor, which makes 17 tiles of 512 by 512 pixels of any square image."""
    name = "HuggingFaceTB/SmolVLM-256M-Instruct"
    config, sizes = (
        AutoConfig.from_pretrained(name),
        {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1},
    )
    config.vision_config.update(sizes | {"num_attention_heads": 2})
    config.text_config.update(sizes | {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 8})
    return AutoModelForImageTextToText.from_config(config), AutoProcessor.from_pretrained(name)


def measure(url, server, body):
    def memory():
        total = 0
        for process in (server, *server.children()):
            with contextlib.suppress(psutil.Error):
                own = process.memory_info().rss
                total += own if process is server or own < total // 2 else 0  # a child that has not started is a copy
        return total

    def other_client():
        waits = []
        while not is_done.is_set():
            start = time.monotonic()
            httpx.post(
                f"{url}/completions", json={"prompt": "one", "max_tokens": 1}, timeout=99, trust_env=False
            ).raise_for_status()
            waits.append(time.monotonic() - start)
            time.sleep(0.05)
        return max(waits)

    def costly_client():
        path, deadline = "chat/completions" if "messages" in body else "completions", time.monotonic() + SECONDS
        try:
            with httpx.stream("POST", f"{url}/{path}", content=data, timeout=SECONDS, trust_env=False) as response:
                ends = all(time.monotonic() < deadline for _ in response.iter_raw())
                return response.status_code if ends else "left"
        except httpx.TimeoutException:
            return "left"

    data, is_done = json.dumps(body).encode(), threading.Event()
    before = peak = memory()
    with ThreadPoolExecutor() as threads:
        other, costly = threads.submit(other_client), threads.submit(costly_client)
        while not costly.done():
            peak = max(peak, memory())
            if peak - before > MAX_GAIN:
                server.kill()
            time.sleep(0.02)
        is_done.set()
        return costly.result(), (peak - before) >> 20, other.result()


def run(parts, requests):
    with tempfile.TemporaryDirectory() as folder:
        for part in parts:
            part.save_pretrained(folder)
        command = [sys.executable, "-m", "hf_paged", "serve", folder, "--port", "0", "--shutdown-seconds", "0"]
        with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
            try:
                url, server = (
                    next(line.split()[-1] for line in process.stderr if "serving on" in line),
                    psutil.Process(process.pid),
                )
                measure(url, server, {"prompt": "a"})
                for name, body in requests:
                    print("| {} | {} | {} | {:.2f} |".format(name, *measure(url, server, body)), flush=True)
            finally:
                process.kill()


if __name__ == "__main__":
    run((roomy(), tool_tokenizer()), text_requests())
    run(tiny_smolvlm(), image_requests())
