"""The workloads, from public data if it is given, and otherwise from made-up text of similar lengths."""

import json
import random
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
STANDARD = ("instruct", "fewshot", "sample", "beam", "single")
COPYING = ("copy", "edit", "copy-sampled", "edit-sampled", "single-sampled")
# Of random ids: the rows, the tokens of each prompt, and the new tokens.
RANDOM = {"1-row": (1, 32, 48), "8-rows": (8, 64, 32), "32-rows": (32, 64, 32), "prompt-2048": (1, 2048, 1)}
EXTRA = ("top-p", "single-128", "long", "one-token", *RANDOM)
MILD_SAMPLING = {"do_sample": True, "temperature": 0.7, "top_k": 0, "top_p": 0.9}
WORDS = "river stone market winter engine letter garden signal harbour number window story animal bridge planet".split()  # noqa: SIM905


@dataclass(frozen=True)
class Workload:
    name: str
    prompts: list[list[int]]
    max_new_tokens: int
    settings: dict[str, Any] = field(default_factory=lambda: {"do_sample": False})


def instructions(data: Path | None, count: int = 64) -> list[str]:
    if data is None:
        rng = random.Random(0)
        lengths = [min(280, int(rng.lognormvariate(3.5, 0.8))) + 1 for _ in range(count)]
        return [f"Write a story that uses these words.\n\n{' '.join(rng.choices(WORDS, k=n))}" for n in lengths]
    rows = _read(data / "user_oriented_instructions.jsonl")[:count]
    return [f"{row['instruction']}\n\n{row['instances'][0]['input']}" for row in rows]


def word_problems(data: Path | None, count: int) -> list[tuple[str, str]]:
    if data is None:
        rng = random.Random(1)
        return [(" ".join(rng.choices(WORDS, k=55)), " ".join(rng.choices(WORDS, k=95))) for _ in range(count)]
    return [(row["question"], row["answer"]) for row in _read(data / "gsm8k_test.jsonl")[:count]]


def as_chats(texts: list[str]) -> list[list[dict[str, str]]]:
    return [[{"role": "user", "content": text}] for text in texts]


def build(name: str, tokenizer: Any, data: Path | None) -> Workload:
    if name in RANDOM:
        (rows, length, new), rng = RANDOM[name], random.Random(0)
        return Workload(name, [rng.choices(range(100, tokenizer.vocab_size), k=length) for _ in range(rows)], new)
    if name in ("fewshot", "long"):
        problems = word_problems(data, 100)
        worked = [f"Question: {question}\nAnswer: {answer}\n\n" for question, answer in problems]
        if name == "long":
            return Workload(name, [tokenizer("".join(worked)).input_ids[:8000]], 32)
        texts = [f"{''.join(worked[:5])}Question: {question}\nAnswer:" for question, _ in problems[5:37]]
        return Workload(name, tokenizer(texts).input_ids, 32)
    texts = instructions(data)
    if name.startswith(("copy", "edit")):
        order = "Repeat this text word for word." if name.startswith("copy") else "Correct the spelling of this text."
        texts = [f"{order}\n\n{question}" for question, _ in word_problems(data, 8)]
    if tokenizer.chat_template:
        texts = tokenizer.apply_chat_template(as_chats(texts), add_generation_prompt=True, tokenize=False)
    prompts = tokenizer(texts, add_special_tokens=not tokenizer.chat_template).input_ids
    sampling = {"do_sample": True, "temperature": 1.0, "top_k": 0, "top_p": 1.0, "num_return_sequences": 8}
    if name in COPYING:
        return Workload(name, prompts[:8], 64, MILD_SAMPLING if name.endswith("sampled") else {"do_sample": False})
    return {
        "instruct": Workload(name, prompts, 128),
        "sample": Workload(name, prompts[:8], 64, sampling),
        "top-p": Workload(name, prompts[:8], 64, sampling | MILD_SAMPLING),
        "beam": Workload(name, prompts[:8], 48, {"do_sample": False, "num_beams": 4}),
        "single": Workload(name, prompts[:1], 128),
        "single-128": Workload(name, prompts[:1], 128, {"do_sample": False, "min_new_tokens": 128}),
        "one-token": Workload(name, [prompts[0][-1:]], 1),
    }[name]


def _read(path: Path) -> list[Any]:
    if not path.is_file():
        raise SystemExit(f"{path} is missing: docs/benchmarks.md says where it comes from, or leave out --data")
    return [json.loads(line) for line in path.read_text(encoding="utf-8").splitlines() if line.strip()]
