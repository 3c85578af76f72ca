"""lm-eval's few-shot generation and TRL's GRPO rollouts, on a stock and on an enabled model."""

import copy
import json
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

import torch
from datasets import Dataset

import hf_paged
from benchmarks import report, workloads

Figure = tuple[str, str, Any]  # whose it is, its title, and its value


class Rollout(NamedTuple):
    tokens: list[list[int]]
    seconds: float


def evaluate(
    model: Any,
    tokenizer: Any,
    problems: list[tuple[str, str]],
    folder: Path,
    batch_size: int,
    shots: int = 5,
    max_new_tokens: int = 32,
) -> list[str]:
    """A local task whose first problems are the worked examples. Returns the model's answers."""
    import lm_eval
    import lm_eval.tasks
    from lm_eval.models.huggingface import HFLM

    files = {}
    for split, rows in (("train", problems[:shots]), ("test", problems[shots:])):
        files[split] = str(folder / f"{split}.json")
        Path(files[split]).write_text("".join(json.dumps({"question": q, "answer": a}) + "\n" for q, a in rows))
    task = {
        "task": "word_problems",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": files, "cache_dir": str(folder)},
        **{"test_split": "test", "fewshot_split": "train", "num_fewshot": shots, "output_type": "generate_until"},
        "fewshot_config": {"sampler": "first_n"},
        "doc_to_text": "Question: {{question}}\nAnswer:",
        "doc_to_target": "answer",
        "generation_kwargs": {"until": ["Question:"], "do_sample": False, "max_gen_toks": max_new_tokens},
        "metric_list": [{"metric": "exact_match", "aggregation": "mean", "higher_is_better": True}],
    }
    manager = lm_eval.tasks.TaskManager(include_defaults=False)
    harness = HFLM(model, tokenizer=tokenizer, batch_size=batch_size)
    results = lm_eval.simple_evaluate(harness, tasks=[task], task_manager=manager, bootstrap_iters=0)
    return [sample["resps"][0][0] for sample in results["samples"]["word_problems"]]


def train_grpo(
    model: Any,
    tokenizer: Any,
    prompts: list[Any],
    folder: Path,
    steps: int,
    max_new_tokens: int = 64,
    has_lora: bool = False,
) -> list[Rollout]:
    """A few steps, each on 8 samples of one prompt. Returns the calls of `generate`.

    With `has_lora`, an adapter on all the linear layers is trained, and the rollouts run under bf16 autocast.
    """
    from peft import LoraConfig
    from trl import GRPOConfig, GRPOTrainer

    rollouts, generate = [], model.generate

    def timed(*args: Any, **kwargs: Any) -> Any:
        start = time.perf_counter()
        with torch.autocast(model.device.type, torch.bfloat16, enabled=has_lora):
            output = generate(*args, **kwargs)
        rollouts.append(Rollout(output[:, kwargs["input_ids"].shape[1] :].tolist(), time.perf_counter() - start))
        return output

    def reward(completion_ids: list[list[int]], **_: Any) -> list[float]:
        return [float(sum(token % 2 for token in tokens)) for tokens in completion_ids]

    config = GRPOConfig(
        str(folder),
        max_steps=steps,
        num_generations=8,
        per_device_train_batch_size=8,
        max_completion_length=max_new_tokens,
        use_cpu=model.device.type == "cpu",
        bf16=False,
        report_to="none",
        save_strategy="no",
        logging_strategy="no",
        disable_tqdm=True,
    )
    model.generate = timed
    adapter = LoraConfig(r=16, target_modules="all-linear", task_type="CAUSAL_LM") if has_lora else None
    dataset = Dataset.from_dict({"prompt": prompts})
    GRPOTrainer(model, reward, config, dataset, processing_class=tokenizer, peft_config=adapter).train()
    model.generate = generate
    return rollouts


def measure_lm_eval(models: dict[str, Any], tokenizer: Any, arguments: Any, folder: Path) -> Iterator[Figure]:
    problems, answers = workloads.word_problems(arguments.data, 5 + arguments.questions), {}
    evaluate(models["hf_paged"], tokenizer, problems[:2], folder, 1, shots=1, max_new_tokens=2)  # warm up
    for batch_size, (name, model) in product((1, 4), models.items()):
        hf_paged.release(model)
        start = time.perf_counter()
        answers[name] = evaluate(model, tokenizer, problems, folder, batch_size)
        yield name, f"lm-eval seconds, batch size {batch_size}", time.perf_counter() - start
        yield name, "lm-eval answers as stock's", answers[name] == answers["stock"]


def measure_grpo(
    models: dict[str, Any], tokenizer: Any, arguments: Any, folder: Path, has_lora: bool = False
) -> Iterator[Figure]:
    chats = workloads.as_chats(workloads.instructions(arguments.data, 8))
    for name, model in models.items():
        rollouts = train_grpo(model, tokenizer, chats, folder, arguments.steps, has_lora=has_lora)
        tokens = sum(token != tokenizer.pad_token_id for r in rollouts for row in r.tokens for token in row)
        title = "GRPO rollout tokens/s" + ", LoRA under autocast" * has_lora
        yield name, title, tokens / sum(rollout.seconds for rollout in rollouts)


@torch.no_grad()
def measure_gap(models: dict[str, Any], tokenizer: Any, arguments: Any, folder: Path) -> Iterator[Figure]:
    """Between the log-probability of each sampled token and that of a forward over the whole text, as a trainer makes.

    The weights are float32, with a LoRA that has learned a little, and both run under bf16 autocast.
    """
    from peft import LoraConfig, get_peft_model

    chats = workloads.as_chats(workloads.instructions(arguments.data, 8))
    prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True, return_dict=True)["input_ids"]
    sampling = {"do_sample": True, "top_k": 0, "max_new_tokens": 64, "min_new_tokens": 64, "num_return_sequences": 2}
    for name, base in models.items():
        torch.manual_seed(0)
        model, gaps = get_peft_model(base, LoraConfig(r=16, target_modules="all-linear", task_type="CAUSAL_LM")), []
        for weight in (weight for key, weight in model.named_parameters() if "lora_B" in key):
            weight.normal_(0, 0.01)
        for ids in (torch.tensor([prompt], device=base.device) for prompt in prompts):
            with torch.autocast(base.device.type, torch.bfloat16):
                output = model.generate(input_ids=ids, **sampling, return_dict_in_generate=True, output_logits=True)
                again = model(input_ids=output.sequences).logits[:, ids.shape[1] - 1 : -1]
            difference = torch.stack(output.logits, 1).float().log_softmax(-1) - again.float().log_softmax(-1)
            gaps.append(difference.gather(2, output.sequences[:, ids.shape[1] :, None]).abs())
        yield name, "Mean gap of log-probabilities", float(torch.cat(gaps).mean())
        yield name, "Largest gap", float(torch.cat(gaps).max())


def main() -> None:
    measures: dict[str, Callable[..., Iterator[Figure]]] = {
        "lm-eval": measure_lm_eval,
        "grpo": measure_grpo,
        "grpo-lora": partial(measure_grpo, has_lora=True),
        "gap": measure_gap,
    }
    parser = report.parser(__doc__, dtype="float32")
    parser.add_argument("--only", nargs="+", choices=list(measures), default=list(measures))
    parser.add_argument("--questions", type=int, default=8)
    parser.add_argument("--steps", type=int, default=6)
    arguments = parser.parse_args()
    results: dict[str, dict[str, Any]] = {"stock": {}, "hf_paged": {}}
    for measure in arguments.only:
        stock, tokenizer = report.load(arguments)
        models = {"stock": stock, "hf_paged": report.enable(copy.deepcopy(stock))}
        with tempfile.TemporaryDirectory() as folder:
            for name, title, figure in measures[measure](models, tokenizer, arguments, Path(folder)):
                results[name][title] = figure
    print(report.table(["", *results], [[key, *(own[key] for own in results.values())] for key in results["stock"]]))
    report.save(arguments, results)


if __name__ == "__main__":
    main()
