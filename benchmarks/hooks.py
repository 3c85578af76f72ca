"""Steering, capture and hidden states, against stock with the same hooks on the very same batch."""

import copy
import statistics
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

import hf_paged
from benchmarks import report, workloads

NEW_TOKENS = 64
STRENGTHS = [step / 10 for step in range(1, 11)]


class Steered(nn.Module):
    def __init__(self, layer: nn.Module, vector: Tensor) -> None:
        super().__init__()
        self.layer, self.vector, self.strength = layer, vector, 0.05

    def forward(self, *args: Any, **kwargs: Any) -> Tensor:
        return self.layer(*args, **kwargs) + self.strength * self.vector


def direction(model: Any) -> Tensor:
    return torch.randn(model.config.hidden_size, generator=torch.Generator().manual_seed(0)).to(
        model.device, model.dtype
    )


@contextmanager
def steering(model: Any, strength: float = 1.0) -> Iterator[dict[str, Any]]:
    layers, vector = model.model.layers, strength * direction(model)
    with layers[len(layers) // 2].register_forward_hook(lambda _, __, output: output + vector):
        yield {}


@contextmanager
def capturing(model: Any) -> Iterator[dict[str, Any]]:
    kept: list[Tensor] = []
    with ExitStack() as stack:
        for layer in model.model.layers:
            stack.enter_context(layer.register_forward_hook(lambda _, __, output: kept.append(output.detach())))
        yield {}


@contextmanager
def hidden_states(model: Any) -> Iterator[dict[str, Any]]:
    yield {"output_hidden_states": True, "return_dict_in_generate": True}


def generate(model: Any, inputs: Any, **arguments: Any) -> None:
    model.generate(**inputs, max_new_tokens=NEW_TOKENS, min_new_tokens=NEW_TOKENS, do_sample=False, **arguments)


def sweep_by_hook(model: Any, inputs: Any) -> None:
    for strength in STRENGTHS:
        with steering(model, strength):
            generate(model, inputs)


def sweep_by_wrapper(model: Any, inputs: Any) -> None:
    layers, middle = model.model.layers, len(model.model.layers) // 2
    layers[middle] = wrapper = Steered(layers[middle], direction(model))
    for strength in STRENGTHS:
        wrapper.strength = strength
        generate(model, inputs)
    layers[middle] = wrapper.layer


def with_case(case: Callable[[Any], Any]) -> Callable[[Any, Any], None]:
    def run(model: Any, inputs: Any) -> None:
        with case(model) as arguments:
            generate(model, inputs, **arguments)

    return run


# For each: its work, and its numbers of rows. A sweep starts on a model that has just been enabled.
CASES: dict[str, tuple[Callable[[Any, Any], None], tuple[int, ...]]] = {
    "One steering hook": (with_case(steering), (1, 16)),
    "A capturing hook on every layer": (with_case(capturing), (1, 16)),
    "output_hidden_states": (with_case(hidden_states), (1, 16)),
    "Ten strengths, by hook": (sweep_by_hook, (1,)),
    "Ten strengths, by wrapper": (sweep_by_wrapper, (1,)),
}


def main() -> None:
    parser = report.parser(__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--cases", nargs="+", default=list(CASES), choices=list(CASES))
    arguments = parser.parse_args()
    stock, tokenizer = report.load(arguments)
    paged = report.enable(copy.deepcopy(stock))
    prompts, results = workloads.build("instruct", tokenizer, arguments.data).prompts, dict[str, Any]()
    for name in arguments.cases:
        run, sizes = CASES[name]
        for rows in sizes:
            inputs = tokenizer.pad({"input_ids": prompts[:rows]}, return_tensors="pt").to(stock.device)
            seconds: dict[str, list[float]] = {"stock": [], "hf_paged": []}
            if len(sizes) > 1:
                run(paged, inputs)
            for _ in range(arguments.rounds):
                if len(sizes) == 1:
                    paged = report.enable(hf_paged.disable(paged))
                for times, model in zip(seconds.values(), (stock, paged), strict=True):
                    start = time.perf_counter()
                    run(model, inputs)
                    times.append(time.perf_counter() - start)
            medians = {engine: statistics.median(times) for engine, times in seconds.items()}
            results[f"{name}, {rows}"] = medians | {"route": hf_paged.stats(paged).route}
    lines = [
        [name, own["route"], f"{own['stock']:.2f}", f"{own['hf_paged']:.2f}", f"{own['stock'] / own['hf_paged']:.2f}"]
        for name, own in results.items()
    ]
    print(report.table(["Case, rows", "Route", "Stock (s)", "hf_paged (s)", "Times stock"], lines))
    report.save(arguments, results)


if __name__ == "__main__":
    main()
