"""Makes a text-generation or image-text-to-text pipeline on an enabled model keep many prompts in the engine at once.

A pipeline may be built after `enable`, so this is the one patch on classes. `disable` on the last enabled model
removes it, and it hands the pipelines of other models to the original.
"""

import copy
import functools
import threading
import weakref
from collections.abc import Callable, Iterator, Sized
from contextlib import closing
from typing import Any, cast

import torch
from torch import Tensor
from transformers import PreTrainedModel
from transformers.pipelines.base import Pipeline
from transformers.pipelines.image_text_to_text import ImageTextToTextPipeline
from transformers.pipelines.text_generation import TextGenerationPipeline

from hf_paged.patches.compat import has_pipeline_forward
from hf_paged.patches.generate import tasks
from hf_paged.patches.generate.continuous import ContinuousCall
from hf_paged.patches.generate.in_order import in_order
from hf_paged.patches.generate.progress import Progress
from hf_paged.patches.generate.submission import Owner
from hf_paged.patches.generate.submitter import Submitter
from hf_paged.patches.runtime import Installed, Runtime, installed, unwrap

PIPELINES = TextGenerationPipeline, ImageTextToTextPipeline

_watched: weakref.WeakSet[Installed] = weakref.WeakSet()
_lock = threading.Lock()


def watch(patch: Installed) -> None:
    with _lock:
        _watched.add(patch)
        for kind in PIPELINES:
            if "get_iterator" not in vars(kind):
                kind.get_iterator = get_iterator


def unwatch(patch: Installed) -> None:
    with _lock:
        _watched.discard(patch)
        for kind in PIPELINES:
            if not _watched and vars(kind).get("get_iterator") is get_iterator:
                del kind.get_iterator


def get_iterator(pipe: Pipeline, inputs: Any, num_workers: int, batch_size: int, *parameters: Any, **named: Any) -> Any:
    runtime = _runtime_of(pipe)
    if runtime is not None and getattr(pipe.tokenizer, "pad_token_id", None) is None:
        batch_size = 1  # we batch without padding
    results = Pipeline.get_iterator(pipe, inputs, num_workers, batch_size, *parameters, **named)
    # Stock chains three iterators: preprocess, forward, postprocess. The middle one now only unbatches.
    forwards: Any = getattr(results, "loader", None)
    if runtime is not None and all(hasattr(forwards, name) for name in ("loader", "infer", "params")):
        forwards.loader = _Forwards(pipe, forwards.loader, forwards.infer, forwards.params)
        forwards.infer, forwards.params = _identity, {}
    return results


class _Forwards:
    """The pipeline's forwards, with their `generate` calls in one continuous batch.

    Its forward is Transformers' code around one such call. So it runs twice, on a stand-in for the model: first to
    learn the call's arguments, and then with the call's output.
    """

    def __init__(self, pipe: Pipeline, batches: Any, forward: Callable[..., Any], parameters: dict[str, Any]) -> None:
        self.pipe, self.batches, self.forward, self.parameters = pipe, batches, forward, parameters
        self.host_pipe = copy.copy(pipe)
        self.host_pipe.device = torch.device("cpu")

    def __len__(self) -> int:
        return len(self.batches)

    def __iter__(self) -> Iterator[Any]:
        dataset, submitter = self.batches.dataset, Submitter(self.pipe.model, owner=Owner(is_read_ahead=True))
        total = len(self) if isinstance(getattr(dataset, "loader", dataset), Sized) else None
        calls = ((batch, functools.partial(self._submit, submitter, batch)) for batch in self.batches)
        has_images = isinstance(self.pipe, ImageTextToTextPipeline)
        unit = "batch" if self.batches.batch_size > 1 else "prompt"
        with (
            Progress(submitter.runtime, total, unit) as progress,
            closing(tasks.run(in_order(submitter, calls, progress, total is None or has_images))) as items,
        ):
            for item in items:
                if item.error is not None:
                    raise item.error
                elif item.call is None:
                    forward = functools.partial(self.forward, item.key, **self.parameters)
                    yield submitter.run_unbatched(forward, 1, progress)
                else:
                    yield self._forward_with(item.key, _returning(cast(ContinuousCall, item.call).output()))

    def _submit(self, submitter: Submitter, batch: Any) -> ContinuousCall | None:
        call = submitter.submit(self._arguments(batch))
        for name in [name for name in batch if call and name.startswith("pixel_")]:
            del batch[name]  # which would wait with the batch for its turn
        return call

    def _arguments(self, batch: Any) -> dict[str, Any]:
        recorded: dict[str, Any] = {}

        def record(**arguments: Any) -> Tensor:
            recorded.update(arguments)
            return torch.zeros(len(batch["input_ids"]), 1, dtype=torch.long, device="cpu")

        self._forward_with(batch, record)
        return recorded

    def _forward_with(self, batch: Any, generate: Callable[..., Any]) -> Any:
        self.host_pipe.model = _ModelWithGenerate(self.pipe.model, generate)
        return self.host_pipe.forward(copy.copy(batch), **self.parameters)  # a forward pops from its batch


class _ModelWithGenerate:
    def __init__(self, model: PreTrainedModel, generate: Callable[..., Any]) -> None:
        self._model, self.generate = model, generate

    def __getattr__(self, name: str) -> Any:
        return getattr(self._model, name)


def _returning(output: Any) -> Callable[..., Any]:
    return lambda **_: output


def _runtime_of(pipe: Pipeline) -> Runtime | None:
    # A subclass's own forward might not bear being run twice.
    is_stock = any(has_pipeline_forward(type(pipe), kind) for kind in PIPELINES)
    if not is_stock or type(pipe).forward is not Pipeline.forward:
        return None
    try:
        patch = installed(unwrap(pipe))
    except TypeError:
        return None
    return patch.runtime if patch else None


def _identity(outputs: Any) -> Any:
    return outputs
