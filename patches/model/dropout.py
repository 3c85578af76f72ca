"""Takes the dropout out of a model in train mode for a while, so that two of its forwards can be compared."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

from torch import nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from hf_paged.patches.model.view import is_training


class NoDropout(TorchFunctionMode):
    was_active = False

    def __torch_function__(self, func: Callable[..., Any], types: object, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is functional.dropout and kwargs["training"] and kwargs["p"]:
            self.was_active, kwargs = True, kwargs | {"p": 0.0}
        elif func is functional.scaled_dot_product_attention and kwargs.get("dropout_p"):
            self.was_active, kwargs = True, kwargs | {"dropout_p": 0.0}
        return func(*args, **kwargs)


@contextmanager
def without_dropout(model: nn.Module) -> Iterator[NoDropout]:
    mode = NoDropout()
    with mode if is_training(model) else nullcontext():
        yield mode
