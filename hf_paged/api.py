"""Switching a model on and off, and asking how it is doing."""

from typing import Literal, TypeVar

from hf_paged.options import BackendName, Options, Preemption, RouteName
from hf_paged.patches.install import install, uninstall
from hf_paged.patches.runtime import installed, require_runtime, unwrap
from hf_paged.statistics import Stats

T = TypeVar("T")


def enable(
    model_or_pipeline: T,
    *,
    block_size: int | None = None,
    num_blocks: int | None = None,
    max_kv_memory: int | str | None = None,
    max_batch_tokens: int | None = None,
    max_running: int | None = None,
    prefix_cache: bool = True,
    preemption: Preemption = "auto",
    backend: BackendName = "auto",
    route: RouteName = "auto",
    kv_budget: int | None = None,
    kv_dtype: Literal["int8"] | None = None,
    strict: bool = False,
    progress: bool | Literal["auto"] = "auto",
    speculate: Literal["auto", False] = "auto",
) -> T:
    """Give a model a paged KV cache and a continuously batched `generate`. A second call replaces the options.

    Args:
        model_or_pipeline: A Transformers causal LM, a PEFT wrapper of one, or a text-generation pipeline.
        block_size: Tokens in a block: a power of two up to 256. The default is 16.
        num_blocks: A cap on this model's KV, in blocks.
        max_kv_memory: The same cap in bytes per device, or as text such as "4GiB".
        max_batch_tokens: Tokens in one forward. The default is 512 on a CPU and 4,096 elsewhere.
        max_running: Sequences in one forward. The default is 256.
        prefix_cache: Reuse the KV of common prefixes across rows and calls.
        preemption: What a request that loses its blocks does. "auto" chooses by measured cost.
        backend: The attention kernels.
        route: Go no faster than this route.
        kv_budget: Tokens kept per sequence. This is lossy: past the budget, results differ from stock.
        kv_dtype: "int8" stores the KV in about half the bytes of bfloat16. This is lossy too.
        strict: Raise `UnsupportedError` rather than take the "stock" route.
        progress: Show a progress bar: for long calls ("auto"), always, or never.
        speculate: Draft tokens from n-grams where that pays ("auto"), or only for a call that asks for drafts.

    Returns:
        Its argument.
    """
    options = Options(
        block_size=block_size,
        num_blocks=num_blocks,
        max_kv_memory=max_kv_memory,
        max_batch_tokens=max_batch_tokens,
        max_running=max_running,
        prefix_cache=prefix_cache,
        preemption=preemption,
        backend=backend,
        route=route,
        kv_budget=kv_budget,
        kv_dtype=kv_dtype,
        strict=strict,
        progress=progress,
        speculate=speculate,
    )
    install(unwrap(model_or_pipeline), options)
    return model_or_pipeline


def disable(model_or_pipeline: T) -> T:
    """Make the model as it was before `enable`, and return it."""
    uninstall(unwrap(model_or_pipeline))
    return model_or_pipeline


def release(model_or_pipeline: object) -> None:
    """Forget cached prefixes, and hand back the memory that no live sequence holds."""
    if patch := installed(unwrap(model_or_pipeline)):
        patch.runtime.release()


def stats(model_or_pipeline: object) -> Stats:
    """The route of this thread's last call, the memory held now, and the counts since `enable`."""
    return require_runtime(model_or_pipeline).stats()
