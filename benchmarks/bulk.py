"""Bulk jobs: the cost of schemas and of own temperatures, multiple choice under lm-eval, and `hf-paged generate`."""

import contextlib
import copy
import io
import json
import os
import random
import re
import statistics
import subprocess
import sys
import tempfile
import time
from argparse import Namespace
from pathlib import Path
from typing import Any

import jsonschema
import numpy as np
from transformers import AutoTokenizer, LlamaConfig, LlamaForCausalLM

import hf_paged
from benchmarks import report, workloads
from benchmarks.engines import run_paged

SCRIPT = str(Path(sys.executable).parent / "hf-paged")
TEXT, NUMBER = {"type": "string"}, {"type": "integer"}
FIELDS: list[dict[str, Any]] = [
    {"answer": TEXT, "confidence": {"type": "number"}},
    {"topic": {"enum": ["work", "home", "science", "art"]}, "reasons": {"type": "array", "items": TEXT}},
    {"title": TEXT | {"maxLength": 40}, "steps": {"type": "array", "items": TEXT, "minItems": 2}, "minutes": NUMBER},
    {"is_question": {"type": "boolean"}, "date": TEXT | {"format": "date"}, "summary": TEXT},
]
SCHEMAS = [{"type": "object", "properties": fields, "required": list(fields)} for fields in FIELDS]


def schemas(arguments: Any) -> dict[str, Any]:
    """Each free row has the length of its constrained one, so that both runs have the same steps."""
    model, tokenizer = report.load(arguments)
    sampling = {"do_sample": True, "temperature": 1.0, "top_k": 0, "seed": 0, "details": True, "max_new_tokens": 64}
    chats, ratios = workloads.as_chats(workloads.instructions(arguments.data, 200)), []
    held = [{"json_schema": SCHEMAS[row % len(SCHEMAS)]} for row in range(len(chats))]
    report.enable(model)

    def run(settings: list[Any]) -> tuple[list[Any], float]:
        hf_paged.release(model)
        start = time.perf_counter()  # a new generator, which has yet to compile its grammars
        results = hf_paged.TextGenerator(model, tokenizer, **sampling).generate(chats, settings)  # type: ignore[arg-type]
        return results, sum(len(result.token_ids) for result in results) / (time.perf_counter() - start)

    for _ in range(arguments.rounds):
        results, rate = run(held)
        lengths = [len(result.token_ids) for result in results]
        ratios.append(rate / run([{"max_new_tokens": length, "eos_token_id": -1} for length in lengths])[1])
    ended = [(own, result) for own, result in zip(held, results, strict=True) if result.finish_reason != "length"]
    for own, result in ended:
        jsonschema.validate(json.loads(result.text), own["json_schema"])
    return {"of the free rate": statistics.median(ratios), "valid": len(ended), "cut": len(chats) - len(ended)}


def temperatures(arguments: Any) -> dict[str, Any]:
    model, tokenizer = report.load(arguments)
    report.enable(model)
    chats = workloads.as_chats(workloads.instructions(arguments.data))
    shared: dict[str, Any] = {"do_sample": True, "top_p": 0.9, "max_new_tokens": 64, "eos_token_id": -1, "seed": 0}

    def seconds(spread: float) -> float:
        hf_paged.release(model)
        settings = [{"temperature": 0.7 + spread * (row / len(chats) - 0.5)} for row in range(len(chats))]
        start = time.perf_counter()  # a new generator, which has yet to prepare its settings
        hf_paged.TextGenerator(model, tokenizer, **shared).generate(chats, settings)
        return time.perf_counter() - start

    seconds(0.0)
    ratios = [seconds(0.0) / seconds(0.4) for _ in range(arguments.rounds)]
    return {"of the rate with equal ones": statistics.median(ratios), "rounds": ratios}


def choices(arguments: Any) -> dict[str, Any]:
    """GSM8K as five-shot multiple choice: the right number and three others, each in a short sentence."""
    from lm_eval.api.instance import Instance
    from lm_eval.models.huggingface import HFLM

    from hf_paged.evaluation import PagedLM

    model, tokenizer = report.load(Namespace(**vars(arguments) | {"dtype": "float32"}))
    problems = workloads.word_problems(arguments.data, 5 + arguments.questions)
    answers = [f" The answer is {answer.split()[-1]}." for _, answer in problems]
    shots = "".join(f"Question: {q}\nAnswer:{a}\n\n" for (q, _), a in zip(problems[:5], answers, strict=False))
    pairs = [
        (f"{shots}Question: {problems[row][0]}\nAnswer:", answers[row - other])
        for row in range(5, len(problems))
        for other in range(4)
    ]
    requests = [Instance("loglikelihood", {}, pair, index) for index, pair in enumerate(pairs)]
    paged = PagedLM(copy.deepcopy(model), tokenizer=tokenizer, paged_options={"progress": False})
    harnesses = {"PagedLM": paged} | {
        f"HFLM, {size}": HFLM(model, tokenizer=tokenizer, batch_size=size) for size in arguments.batch_sizes
    }
    seconds, scores = {name: list[float]() for name in harnesses}, {}
    for _ in range(arguments.rounds):
        hf_paged.release(paged.model)
        for name, harness in harnesses.items():
            start = time.perf_counter()
            with contextlib.redirect_stderr(io.StringIO()):
                scores[name] = np.array(harness.loglikelihood(requests))[:, 0].reshape(-1, 4)
            seconds[name].append(time.perf_counter() - start)
    ours, *theirs = map(statistics.median, seconds.values())
    actual, expected = list(scores.values())[:2]
    return {name: statistics.median(each) for name, each in seconds.items()} | {
        "ratio": min(theirs) / ours,
        "same choices": bool((actual.argmax(1) == expected.argmax(1)).all()),
        "largest difference": float(abs(actual - expected).max()),
    }


def run_job(model: str, prompts: list[Any], *options: str) -> tuple[float, float]:
    """Return its rate in tokens a second, less the time to load, and its peak memory in MiB."""
    with tempfile.TemporaryDirectory() as folder:
        source = Path(folder, "in.jsonl")
        source.write_text("".join(json.dumps({"prompt": prompt}) + "\n" for prompt in prompts))
        command = [SCRIPT, "generate", model, str(source), f"{folder}/out.jsonl", *options]
        with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
            assert process.stderr is not None
            said, (_, _, usage) = process.stderr.read(), os.wait4(process.pid, 0)
    if not (rate := re.search(r"([\d,]+) tokens/s$", said)):
        raise SystemExit(said)
    return float(rate[1].replace(",", "")), usage.ru_maxrss / 1024


def command(arguments: Any) -> dict[str, Any]:
    model, tokenizer = report.load(arguments)
    report.enable(model)
    workload, ratios = workloads.build("instruct", tokenizer, arguments.data), []
    run_paged(model, workloads.build("single", tokenizer, arguments.data))
    options = "--chat", "--dtype", arguments.dtype, "--max-new-tokens", str(workload.max_new_tokens)
    for _ in range(arguments.rounds):
        rate, _ = run_job(arguments.model, workloads.instructions(arguments.data), *options)
        ratios.append(rate / run_paged(model, workload).rate)
    return {"of direct generate": statistics.median(ratios), "rounds": ratios}


def memory(arguments: Any) -> dict[str, Any]:
    tokenizer, rng = AutoTokenizer.from_pretrained(arguments.model), random.Random(0)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1}
    with tempfile.TemporaryDirectory() as folder:
        LlamaForCausalLM(LlamaConfig(vocab_size=len(tokenizer), **sizes)).save_pretrained(folder)
        tokenizer.save_pretrained(folder)
        prompts = [" ".join(rng.choices(workloads.WORDS, k=12)) for _ in range(100_000)]
        peaks = {count: run_job(folder, prompts[:count], "--max-new-tokens", "2")[1] for count in (10_000, 100_000)}
    return {f"MiB at {count:,} rows": peak for count, peak in peaks.items()}


def main() -> None:
    measures = {
        "memory": memory,
        "schemas": schemas,
        "temperatures": temperatures,
        "choices": choices,
        "command": command,
    }
    parser = report.parser(__doc__)
    parser.add_argument("--only", nargs="+", choices=list(measures), default=list(measures))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--questions", type=int, default=12)
    parser.add_argument("--batch-sizes", nargs="+", type=int, default=[1, 8], help="for HFLM")
    arguments = parser.parse_args()
    results = {name: measures[name](arguments) for name in arguments.only}
    print(report.table(["", "", ""], [[name, *pair] for name, own in results.items() for pair in own.items()]))
    report.save(arguments, results)


if __name__ == "__main__":
    main()
