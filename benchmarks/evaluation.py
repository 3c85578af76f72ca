"""`hf-paged eval` against `lm_eval --model hf` on local tasks of three kinds: results, and seconds in the model."""

import json
import statistics
import tempfile
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any
from unittest import mock

from lm_eval.models.huggingface import HFLM

from benchmarks import report, workloads
from hf_paged.cli import main as command
from hf_paged.evaluation import PagedLM

METHODS = {"choices": "loglikelihood", "perplexity": "loglikelihood_rolling", "generation": "generate_until"}


def write_tasks(folder: Path, problems: list[tuple[str, str]], num_shots: int, max_new_tokens: int) -> list[str]:
    """The first problems are the worked examples. A question's wrong choices are the results of its neighbours."""
    shots = "".join(f"Question: {question}\nAnswer: {answer}\n\n" for question, answer in problems[:num_shots])
    results = [answer.split()[-1] for _, answer in problems]
    rows = [
        {"asked": f"{shots}Question: {question}\nAnswer:", "text": f"{question} {answer}", "result": results[number]}
        | {"choices": [f"The result is {results[number - back]}" for back in range(4)]}
        for number, (question, answer) in enumerate(problems)
    ]
    (folder / "rows.json").write_text(json.dumps(rows[num_shots:]))
    tasks: dict[str, dict[str, Any]] = {
        "choices": {"output_type": "multiple_choice", "doc_to_choice": "choices", "doc_to_target": 0},
        "perplexity": {"output_type": "loglikelihood_rolling", "doc_to_text": "", "doc_to_target": "text"},
        "generation": {"generation_kwargs": {"until": ["\n\n"], "max_gen_toks": max_new_tokens}},
    }
    data = {"dataset_path": "json", "dataset_kwargs": {"data_files": {"test": str(folder / "rows.json")}}}
    for name, own in tasks.items():
        shared = {"task": name, "test_split": "test", "doc_to_text": "asked", "doc_to_target": "result"}
        (folder / f"{name}.yaml").write_text(json.dumps(data | shared | own))
    return list(tasks)


def evaluate(model: str, tasks: Sequence[str], folder: Path, *flags: str) -> dict[str, Any]:
    """Return lm-eval's report, with the generated texts."""
    with tempfile.TemporaryDirectory() as output:
        arguments = ["--model_args", f"pretrained={model},dtype=float32", "--tasks", ",".join(tasks), "--device", "cpu"]
        command(["eval", *arguments, "--include_path", str(folder), "--output_path", output, "--log_samples", *flags])
        lines = [line for path in Path(output).rglob("samples_generation*") for line in path.read_bytes().splitlines()]
        texts = [json.loads(line)["resps"] for line in lines]
        return {**json.loads(next(Path(output).rglob("results*")).read_bytes()), "texts": texts}


def main() -> None:
    parser = report.parser(__doc__, dtype="float32")
    parser.add_argument("--rows", type=int, default=16)
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    peers = {"hf-paged": ["--batch_size", "auto"]}
    peers |= {f"hf at {size}": ["--model", "hf", "--batch_size", size] for size in ("1", "8")}
    seconds: dict[str, dict[str, list[float]]] = {peer: {task: [] for task in METHODS} for peer in peers}

    def timed(method: Callable[..., Any], times: list[float]) -> Callable[..., Any]:
        def run(*args: Any, **kwargs: Any) -> Any:
            start, result = time.perf_counter(), method(*args, **kwargs)
            times.append(time.perf_counter() - start)
            return result

        return run

    with tempfile.TemporaryDirectory() as name:
        folder, reports = Path(name), {}
        tasks = write_tasks(folder, workloads.word_problems(arguments.data, arguments.rows + 2), 2, 32)
        for peer in [*peers] * arguments.rounds:
            kind = PagedLM if peer == "hf-paged" else HFLM
            with ExitStack() as stack:
                for task, method in METHODS.items():
                    stack.enter_context(
                        mock.patch.object(kind, method, timed(getattr(kind, method), seconds[peer][task]))
                    )
                reports[peer] = evaluate(arguments.model, tasks, folder, *peers[peer])
    rows = [[task, *(f"{statistics.median(seconds[peer][task]):.1f}" for peer in peers)] for task in tasks]
    print(report.table(["seconds", *peers], rows))
    results = {peer: {"seconds": seconds[peer], "results": reports[peer]["results"]} for peer in peers}
    is_same = all(own["texts"] == reports["hf-paged"]["texts"] for own in reports.values())
    report.save(arguments, results | {"same texts": is_same})


if __name__ == "__main__":
    main()
