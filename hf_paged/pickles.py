"""Every pickle of ours names this one function, with its format's version. So the classes are free to move."""

import importlib
from typing import Any

VERSION = 2  # version 1 named each class by its module, and so those names must go on being found
MODULES = {
    "Options": "hf_paged.options",
    "PagedGenerate": "hf_paged.patches.install",
    "TextGenerator": "hf_paged.text.generator",
}


def blank(version: int, kind: str) -> Any:
    """Return an object for the pickle to fill."""
    if version > VERSION:
        raise ValueError(f"this {kind} was pickled by a later hf_paged, in format {version}: upgrade hf_paged")
    return object.__new__(getattr(importlib.import_module(MODULES[kind]), kind))


class Versioned:
    def __reduce_ex__(self, protocol: Any) -> Any:
        kind = type(self)
        if MODULES.get(kind.__name__) != kind.__module__:  # a user's subclass
            return super().__reduce_ex__(protocol)
        return blank, (VERSION, kind.__name__), self.__getstate__()
