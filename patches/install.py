"""Puts the patches on one model instance, and takes them off."""

import inspect
from types import MethodType
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel

from hf_paged.options import Options
from hf_paged.patches import pipeline
from hf_paged.patches.forward import make_forward
from hf_paged.patches.generate.entry import generate
from hf_paged.patches.guard.structure import Depth
from hf_paged.patches.model.foreign import PREVIOUS, is_paged_forward
from hf_paged.patches.route import prepare_model
from hf_paged.patches.runtime import Installed, Runtime, installed


class PagedGenerate(Installed):
    """`model.generate`, paged and continuously batched. It takes the arguments of Transformers' own."""

    @torch.compiler.disable
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        current = installed(self.model)  # not this object, if somebody kept it past `disable` or another `enable`
        if current is None:
            return self.__wrapped__(*args, **kwargs)
        return generate(current.runtime, self.__wrapped__, self.previous is not None, args, kwargs)

    @property
    def __wrapped__(self) -> Any:
        return self.previous or MethodType(type(self.model).generate, self.model)

    def start(self) -> Runtime:
        _patch_forward(self.model)  # pickling keeps this object, but not a bound method
        pipeline.watch(self)
        return super().start()


def install(model: PreTrainedModel, options: Options) -> None:
    old = installed(model)
    patch = PagedGenerate(model, options, old.previous if old else vars(model).get("generate"))
    had_forward = _has_our_forward(model)
    try:
        prepare_model(patch.runtime, depth=Depth.ENABLE)  # compile, probe, and refuse a backend that cannot run here
    except BaseException:
        pipeline.unwatch(patch)
        if not had_forward:
            _unpatch_forward(model)
        raise
    if old is None or vars(model).get("generate") is old:
        model.generate = patch
    model._hf_paged = patch
    if old is not None:
        _retire(old)


def uninstall(model: PreTrainedModel) -> None:
    if (patch := installed(model)) is None:
        return
    del model._hf_paged
    if vars(model).get("generate") is patch:
        del model.generate
        if patch.previous is not None:
            model.generate = patch.previous
    _unpatch_forward(model)
    _retire(patch)


def _retire(patch: Installed) -> None:
    pipeline.unwatch(patch)
    if patch._runtime is not None:
        patch._runtime.release()
        patch._runtime = None


def _has_our_forward(model: PreTrainedModel) -> bool:
    """`functools.wraps` carries the mark through the wrappers of others."""
    return getattr(inspect.unwrap(model.forward, stop=lambda f: hasattr(f, "_is_hf_paged")), "_is_hf_paged", False)


def _patch_forward(model: PreTrainedModel) -> None:
    if _has_our_forward(model):
        return
    previous = vars(model).get("forward")
    if previous is not None and getattr(previous, "__func__", None) is not type(model).forward:
        vars(model)[PREVIOUS] = previous
    model.forward = MethodType(make_forward(type(model)), model)
    model._replicate_for_data_parallel = MethodType(_replicate_for_data_parallel, model)


def _unpatch_forward(model: PreTrainedModel) -> None:
    """If somebody has wrapped our forward since, it stays: it passes everything through."""
    vars(model).pop("_replicate_for_data_parallel", None)
    forward = vars(model).get("forward")
    if is_paged_forward(forward):
        del model.forward
        if PREVIOUS in vars(model):
            model.forward = vars(model).pop(PREVIOUS)


def _replicate_for_data_parallel(model: PreTrainedModel) -> Any:
    """A replica copies the instance's attributes, and our forward is bound to the original."""
    replica = nn.Module._replicate_for_data_parallel(model)
    _unpatch_forward(replica)
    return replica
