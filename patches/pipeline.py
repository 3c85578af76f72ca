"""Makes a text-generation pipeline on an enabled model keep many prompts in the engine at once.

A pipeline may be built after `enable`, so this is the one patch on a class. It is there only while some model is
enabled, and hands every other pipeline to the original.
"""

import copy
import functools
import threading
import weakref
from collections.abc import Iterator, Sized
from typing import Any

import torch
from transformers.pipelines.base import Pipeline
from transformers.pipelines.text_generation import TextGenerationPipeline

from hf_paged.patches.batching import in_order
from hf_paged.patches.compat import has_pipeline_forward
from hf_paged.patches.lookup import Installed, installed, unwrap
from hf_paged.patches.runtime import Runtime

_watched: weakref.WeakSet[Installed] = weakref.WeakSet()
_lock = threading.Lock()


def watch(patch: Installed) -> None:
    with _lock:
        _watched.add(patch)
        if "get_iterator" not in vars(TextGenerationPipeline):
            TextGenerationPipeline.get_iterator = get_iterator


def unwatch(patch: Installed) -> None:
    with _lock:
        _watched.discard(patch)
        if not _watched and vars(TextGenerationPipeline).get("get_iterator") is get_iterator:
            del TextGenerationPipeline.get_iterator


def get_iterator(pipe: Any, inputs: Any, num_workers: int, batch_size: int, *parameters: Any, **named: Any) -> Any:
    runtime = _runtime_of(pipe)
    if runtime is not None and pipe.tokenizer.pad_token_id is None:
        batch_size = 1  # we batch without padding
    results = Pipeline.get_iterator(pipe, inputs, num_workers, batch_size, *parameters, **named)
    # Stock chains three iterators: preprocess, forward, postprocess. The middle one now only unbatches.
    forwards: Any = getattr(results, "loader", None)
    if runtime is not None and all(hasattr(forwards, name) for name in ("loader", "infer", "params")):
        forwards.loader = _Forwards(runtime, pipe, forwards.loader, forwards.infer, forwards.params)
        forwards.infer, forwards.params = _identity, {}
    return results


class _Forwards:
    def __init__(self, runtime: Runtime, pipe: Any, batches: Any, forward: Any, parameters: dict[str, Any]) -> None:
        self.runtime, self.batches, self.forward, self.parameters = runtime, batches, forward, parameters
        self.host_pipe = copy.copy(pipe)
        self.host_pipe.device = torch.device("cpu")

    def _call(self, batch: Any, on_host: bool = False) -> Any:
        forward = self.host_pipe.forward if on_host else self.forward
        return forward(copy.copy(batch), **self.parameters)  # a forward pops from its batch

    def __len__(self) -> int:
        return len(self.batches)

    def __iter__(self) -> Iterator[Any]:
        dataset, calls = self.batches.dataset, (functools.partial(self._call, batch) for batch in self.batches)
        sized = isinstance(getattr(dataset, "loader", dataset), Sized)
        return in_order(self.runtime, calls, len(self) if sized else None)


def _runtime_of(pipe: Any) -> Runtime | None:
    # A subclass's own forward might not bear being run twice.
    if not has_pipeline_forward(type(pipe), TextGenerationPipeline) or type(pipe).forward is not Pipeline.forward:
        return None
    try:
        patch = installed(unwrap(pipe))
    except TypeError:
        return None
    return patch.runtime if patch else None


def _identity(outputs: Any) -> Any:
    return outputs
