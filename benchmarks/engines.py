"""The engines that are compared. Each runs a workload from a cold prefix cache."""

import contextlib
import copy
import json
import random
import subprocess
import time
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers
from tokenizers import Tokenizer
from tokenizers.models import WordLevel

import hf_paged
from benchmarks.workloads import Workload
from hf_paged.patches.generate import tasks
from hf_paged.patches.generate.in_order import in_order
from hf_paged.patches.generate.progress import Progress
from hf_paged.patches.generate.submitter import Submitter
from hf_paged.session import RowInput, Session, TokenIds


@dataclass(frozen=True)
class Run:
    tokens: int  # generated: an EOS counts, padding does not; of beams, only the returned sequence
    seconds: float
    share: float = 1.0  # of the workload's prompts
    setting: str = ""

    @property
    def rate(self) -> float:
        return self.tokens / self.seconds


@dataclass(frozen=True)
class Unfinished(Run):
    """A run that was cut off. It is credited with all of its tokens, so its rate is an upper bound."""


def timed(function: Callable[[], int]) -> Run:
    start = time.perf_counter()
    tokens = function()  # counting them waits for the device
    return Run(tokens, time.perf_counter() - start)


def generate(model: Any, workload: Workload, prompts: list[list[int]], **more: Any) -> int:
    """One left-padded call."""
    eos = torch.tensor(model.generation_config.eos_token_id or [], dtype=torch.long).flatten()
    width, pad = max(map(len, prompts)), int(eos[0]) if len(eos) else 0
    input_ids = torch.tensor([[pad] * (width - len(p)) + p for p in prompts], device=model.device)
    mask = torch.tensor([[0] * (width - len(p)) + [1] * len(p) for p in prompts], device=model.device)
    settings = workload.settings | more | {"max_new_tokens": workload.max_new_tokens, "pad_token_id": pad}
    ends = torch.isin(model.generate(input_ids, attention_mask=mask, **settings)[:, width:].cpu(), eos).long()
    return int((ends.cumsum(1) == ends).sum())


def generate_each(model: Any, workload: Workload, output_lengths: list[int]) -> int:
    """A call for each prompt, with its own length, in one continuous batch: as `TextGenerator` does it."""

    settings, num_tokens, submitter = workload.settings | {"pad_token_id": 0}, 0, Submitter(model)
    template = submitter.template(settings | {"max_new_tokens": 1})
    assert template is not None
    requests = zip(workload.prompts, output_lengths, strict=True)
    calls = ((None, partial(submitter.submit_tokens, prompt, template, length, None)) for prompt, length in requests)
    for item in tasks.run(in_order(submitter, calls, Progress(submitter.runtime, None, "prompt"))):
        if item.call is None:
            raise item.error or hf_paged.UnsupportedError("this model does not take the continuous route")
        num_tokens += sum(len(sample.tokens) for sample in item.call.samples())
    return num_tokens


def run_paged(model: Any, workload: Workload) -> Run:
    hf_paged.release(model)
    run = timed(lambda: generate(model, workload, workload.prompts))
    stats = hf_paged.stats(model)
    return replace(run, setting=f"{stats.route}, {stats.backend}")


def run_stock(model: Any, workload: Workload, batch_size: int, seconds: float, **more: Any) -> Run:
    """Batches of prompts sorted by length, in a fixed random order, until all are done or the time is up."""
    prompts = sorted(workload.prompts, key=len)
    batches = [prompts[start : start + batch_size] for start in range(0, len(prompts), batch_size)]
    random.Random(0).shuffle(batches)
    tokens, done, start = 0, 0, time.perf_counter()
    for batch in batches:
        tokens += generate(model, workload, batch, **more)
        done += len(batch)
        if time.perf_counter() - start > seconds:
            break
    return Run(tokens, time.perf_counter() - start, done / len(prompts), f"batches of {batch_size}")


def run_generate_batch(model: Any, workload: Workload, share: float, max_batch_tokens: int) -> Run:
    """Transformers' own continuous batching, on an evenly spaced share of the prompts. It has no beam search."""
    from transformers import ContinuousBatchingConfig

    prompts = sorted(workload.prompts, key=len)
    count = max(1, round(share * len(prompts)))
    prompts = [prompts[(2 * index + 1) * len(prompts) // (2 * count)] for index in range(count)]
    config = copy.deepcopy(model.generation_config)
    config.update(**workload.settings | {"max_new_tokens": workload.max_new_tokens, "num_return_sequences": 1})
    rows = prompts * workload.settings.get("num_return_sequences", 1)
    slots = sum(len(row) + workload.max_new_tokens + 256 for row in rows)
    batching = ContinuousBatchingConfig(num_blocks=slots // 256 + 8, max_batch_tokens=max_batch_tokens)

    def call() -> int:
        outputs = model.generate_batch(rows, config, continuous_batching_config=batching, progress_bar=False)
        return sum(len(output.generated_tokens) for output in outputs.values())

    return replace(timed(call), share=count / len(workload.prompts), setting=f"{max_batch_tokens} tokens a step")


@contextlib.contextmanager
def batching_manager(model: Any, workload: Workload, output_lengths: list[int], max_batch_tokens: int) -> Iterator[Any]:
    """The manager behind `generate_batch`, which takes a length for each request. It has room for all at once."""
    from transformers import ContinuousBatchingConfig

    config = copy.deepcopy(model.generation_config)
    config.update(**workload.settings, max_new_tokens=workload.max_new_tokens)
    slots = sum(map(len, workload.prompts)) + sum(output_lengths) + 256 * len(output_lengths)
    batching = ContinuousBatchingConfig(num_blocks=slots // 256 + 8, max_batch_tokens=max_batch_tokens)
    with model.continuous_batching_context_manager(config, continuous_batching_config=batching) as manager:
        yield manager


def run_manager(manager: Any, prompts: list[list[int]], output_lengths: list[int], seconds: float) -> Run:
    """Submit all the requests and wait for them, or cancel them when the time is up."""
    tokens, start = 0, time.perf_counter()
    requests = zip(prompts, output_lengths, strict=True)
    waiting = {manager.add_request(prompt, max_new_tokens=length) for prompt, length in requests}
    while waiting:
        if (elapsed := time.perf_counter() - start) > seconds:
            for request in waiting:
                manager.cancel_request(request)
            return Unfinished(sum(output_lengths), elapsed)
        output = manager.get_result(timeout=0.1)
        if output is None:
            if not manager.is_running():
                raise RuntimeError("the thread of generate_batch has ended")
        elif output.error is not None:
            raise RuntimeError(f"generate_batch failed: {output.error}")
        elif output.is_finished() and output.request_id in waiting:
            waiting.remove(output.request_id)
            tokens += len(output.generated_tokens)
    return Run(tokens, time.perf_counter() - start)


class OpenVino:
    """OpenVINO GenAI pins an older Transformers, so it runs in the Python of an environment of its own."""

    def __init__(self, python: Path, exported: Path) -> None:
        self.command = [str(python), str(Path(__file__).with_name("openvino_worker.py")), str(exported)]

    def run(self, workload: Workload) -> Run:
        request = json.dumps(asdict(workload) | {"threads": torch.get_num_threads()})
        output = subprocess.run(self.command, input=request, stdout=subprocess.PIPE, text=True, check=True).stdout
        return Run(**json.loads(output.splitlines()[-1]))


def stream_tokens(model: Any, prompt: list[int], settings: dict[str, Any]) -> Iterator[int]:
    """As `TextGenerator.stream` gets them, for a model that has no tokenizer."""
    vocabulary = {str(token): token for token in range(model.config.get_text_config().vocab_size)}
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=Tokenizer(WordLevel(vocabulary, "0")))
    batch = Session(model, tokenizer).batch(settings)
    stream = batch.stream([batch.make(RowInput(None, TokenIds(prompt)))])
    return (token for deltas in tasks.run(stream.paced()) for delta in deltas for token in delta.tokens)
