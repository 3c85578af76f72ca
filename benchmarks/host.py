"""What a step on a GPU costs the host. It needs no GPU, and says nothing of the kernels' own speed.

An eager step goes through Triton's real launcher to a driver that does nothing. The model is so narrow that PyTorch's
arithmetic takes no time either. A replayed step has a clock for its graph, and its rows write English.
"""

import argparse
import contextlib
import json
import pydoc_data.topics
import re
import statistics
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import transformers
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

import hf_paged
from benchmarks import report
from benchmarks.null_driver import NullGpu, null_gpu
from hf_paged.engine import model_runner
from hf_paged.engine.cuda import graphs, transfer
from hf_paged.engine.cuda.buckets import Buckets
from hf_paged.engine.decoding import sample
from hf_paged.engine.engine import Engine
from hf_paged.engine.forward_batch import BatchKey, StaticTables, pack
from hf_paged.engine.request_table import RequestTable
from hf_paged.kernels.reference import ReferenceBackend
from hf_paged.kernels.segments import Fusions
from hf_paged.kernels.triton.backend import TritonBackend
from hf_paged.kernels.triton.fusions import TritonFusions

STEP_SECONDS, ROW_SECONDS = 4e-3, 1e-5  # of the clock
LOADS = ((1, 1), (64, 1), (8, 8), (16, 8), (256, 1))  # prompts, and samples of each
PROMPT, NEW = 200, 600  # tokens


def narrow_llama(layers: int, vocabulary: int = 64) -> Any:
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 4, "num_key_value_heads": 1}
    config: Any = transformers.AutoConfig.for_model(
        "llama", vocab_size=vocabulary, num_hidden_layers=layers, head_dim=16, pad_token_id=0, eos_token_id=1, **sizes
    )
    torch.manual_seed(0)
    return transformers.AutoModelForCausalLM.from_config(config).eval()


def on_null_gpu(model: Any, **options: Any) -> Any:
    """Enable a model. The checks and the probe need real results, so PyTorch does the kernels' work until they end."""
    compile_for_triton, is_probing = TritonFusions.compile, True

    class Switch:
        def __init__(self, *arguments: Any) -> None:
            self.plain, self.real = Fusions.compile(*arguments), compile_for_triton(*arguments)
            self.inputs, self.outputs = self.real.inputs, self.real.outputs

        def __call__(self, tensors: list[Tensor], count: int, step: Any) -> list[Tensor]:
            if not is_probing:
                return self.real(tensors, count, step)
            return self.plain([tensors[self.inputs.index(rows)] for rows in self.plain.inputs], count, step)

    forms = {name: getattr(ReferenceBackend, name) for name in ("write", "attend", "copy_blocks")}
    with (
        mock.patch.multiple(TritonBackend, **forms, why_no_kernels=lambda *_: None),
        mock.patch.object(TritonFusions, "compile", lambda *arguments: Switch(*arguments)),
    ):
        hf_paged.enable(model, backend="triton", progress=False, max_batch_tokens=4096, **options)
        model.generate(torch.tensor([[5, 6]]), max_new_tokens=1)
    is_probing = False
    stats = hf_paged.stats(model)
    assert (stats.route, stats.backend, stats.fused) == ("continuous", "triton", 1)
    return model


class Operators(TorchDispatchMode):
    """Counts those that would launch a kernel."""

    count = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = func.overloadpacket.__name__
        self.count += not (func.is_view or "empty" in name or name in ("_unsafe_view", "lift_fresh"))
        return func(*args, **(kwargs or {}))


def launches(gpu: NullGpu, forward: Callable[[], object]) -> int:
    before = gpu.launches
    with Operators() as operators:
        forward()
    return operators.count + gpu.launches - before


def seconds(work: Callable[[], object]) -> float:
    start = time.thread_time()
    work()
    return time.thread_time() - start


def eager(gpu: NullGpu, rounds: int, layers: int = 32) -> dict[str, dict[str, float]]:
    """One forward of two decoding rows."""
    stock, paged, run = narrow_llama(layers), on_null_gpu(narrow_llama(layers), speculate=False), BatchKey.run
    results = {}

    def measure(key: BatchKey, batch: Any) -> Tensor:
        def ours() -> Tensor:
            for each in batch.batches.values():
                each.plans.clear()
            return run(key, batch)

        theirs: Callable[[], object] = partial(stock, input_ids=torch.tensor([[5], [6]]), use_cache=True)
        forwards = {"stock": theirs, "hf_paged": ours}
        times = [[seconds(forward) for forward in forwards.values()] for _ in range(rounds + 1)][1:]
        for (name, forward), own in zip(forwards.items(), zip(*times, strict=True), strict=True):
            results[name] = {"launches": launches(gpu, forward), "ms": 1e3 * statistics.median(own)}
        return torch.zeros_like(ours())

    with mock.patch.object(BatchKey, "run", measure):
        paged.generate(torch.tensor([[5], [6]]), max_new_tokens=1)
    return results


class Clock(graphs.StepGraphs):
    """Its graphs compute nothing, and keep the device busy for a while."""

    free_at = 0.0

    def _capture(self, batch_key: Any, rows: Any, kv_cache: Any, pending: Any, bucket: Any, family: Any) -> Any:
        def replay() -> None:
            self.free_at = max(self.free_at, time.perf_counter()) + STEP_SECONDS + ROW_SECONDS * bucket.tokens

        tables = StaticTables(bucket)
        buffer = pack((), kv_cache.tables, batch_key.model, tables).upload(self._device)
        return graphs.CapturedGraph(buffer, tables, torch.zeros(bucket.rows, 1), replay)


@contextlib.contextmanager
def on_a_clock(engine: Any, text: list[int]) -> Iterator[list[float]]:
    """Each row reads on in `text` from a place of its own. It gives the host's seconds in each step."""
    clock = engine.runner.graphs = Clock(torch.device("cpu"), Buckets(engine.runner.kv_cache))
    times, step, accept = list[float](), Engine._step, RequestTable.accept

    class Download(transfer.Download):
        def __init__(self, *tensors: Tensor) -> None:
            super().__init__(*tensors)
            self.ready_at = clock.free_at

        def wait(self) -> list[Tensor]:
            time.sleep(max(0.0, self.ready_at - time.perf_counter()))
            return super().wait()

    def take(self: Any, decision: Any, may_run_ahead: bool) -> None:
        if not (may_run_ahead and decision.ahead):  # the engine would not wait for tensors on the CPU
            Download(*decision.tensors).wait()
        accept(self, decision, may_run_ahead)

    with (
        mock.patch("hf_paged.engine.request_table.Download", Download),
        mock.patch.object(RequestTable, "accept", take),
        mock.patch.object(sample, "random_bits", lambda seed, row, position: text[(997 * row + position) % len(text)]),
        mock.patch.object(sample, "sample", lambda scores, draws, sampling_kernel: torch.tensor(draws.bits)),
        mock.patch.object(Engine, "_step", lambda self: times.append(seconds(partial(step, self)))),
    ):
        yield times


def replayed(rounds: int) -> dict[str, dict[str, dict[str, float]]]:
    words = re.findall(r"\w+|\S", " ".join(pydoc_data.topics.topics.values()))
    ids = {word: 2 + index for index, word in enumerate(dict.fromkeys(words))}
    text = [ids[word] for word in words]

    def call(prompts: int, samples: int, speculate: Any) -> tuple[float, float, float]:
        with (
            mock.patch.object(model_runner, "OVERLAPPED_DEVICES", {"cpu"}),
            mock.patch.dict("hf_paged.engine.speculation.FREE_TOKENS", clear=True),
        ):
            model = on_null_gpu(narrow_llama(1, len(ids) + 2), speculate=speculate)
        inputs = torch.tensor([text[-PROMPT * (row + 1) :][:PROMPT] for row in range(prompts)])
        with on_a_clock(model._hf_paged.runtime._engine, text) as times:
            start = time.perf_counter()
            model.generate(inputs, do_sample=True, num_return_sequences=samples, max_new_tokens=NEW)
        late = times[len(times) // 2 :]
        return 1e3 * statistics.median(late), 1e3 * statistics.mean(late), time.perf_counter() - start

    results: dict[str, Any] = {}
    for load in LOADS:
        runs = [[call(*load, speculate) for speculate in (False, "auto")] for _ in range(rounds)]
        medians = [map(statistics.median, zip(*own, strict=True)) for own in zip(*runs, strict=True)]
        named = (dict(zip(("median_ms", "mean_ms", "call_seconds"), own, strict=True)) for own in medians)
        results["{} x {}".format(*load)] = dict(zip(("off", "default"), named, strict=True))
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--json", type=Path, help="write the results here too")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    transformers.logging.set_verbosity_error()
    with null_gpu() as gpu:
        forwards, steps = eager(gpu, 50 * arguments.rounds), replayed(arguments.rounds)
    rows = ([name, own["launches"], f"{own['ms']:.2f}"] for name, own in forwards.items())
    print(report.table(["Eager forward", "Launches", "Host ms"], rows), end="\n\n")
    columns = [(name, figure) for figure in ("median_ms", "mean_ms", "call_seconds") for name in ("off", "default")]
    rows = ([load, *(f"{own[name][figure]:.2f}" for name, figure in columns)] for load, own in steps.items())
    print(report.table(["Replayed step", *(f"{figure}, speculation {name}" for name, figure in columns)], rows))
    if arguments.json:
        results = {"machine": report.machine(), "eager": forwards, "replayed": steps}
        arguments.json.write_text(json.dumps(results, indent=1) + "\n")


if __name__ == "__main__":
    main()
