"""An inventory that leaves out the state of hooks and wrappers, which matters only to code that is run as it is."""

from collections.abc import Iterable
from dataclasses import dataclass
from types import CodeType
from typing import Any

from torch import Tensor, nn

from hf_paged.patches.model import foreign
from hf_paged.patches.model.inventory import Inventory


def is_wrapper(module: nn.Module) -> bool:
    """Whether a module's class is all foreign, and not derived from a library's layer."""
    kinds = [kind for kind in type(module).__mro__ if issubclass(kind, nn.Module) and kind is not nn.Module]
    return bool(kinds) and all(map(foreign.is_foreign_class, kinds))


@dataclass(frozen=True)
class Omissions:
    """What may change without a new probe: the data of wrappers, and what hooks keep on modules."""

    has_wrappers: bool  # False if attention itself is foreign, since the kernels hold its settings
    probed: set[tuple[type, str]]  # the attributes that each kind of module had
    mentioned: set[str]  # the names in the libraries' code that ran

    @classmethod
    def of(cls, modules: list[nn.Module], code: Iterable[CodeType], attentions: Iterable[nn.Module]) -> "Omissions":
        probed = {(type(module), name) for module in modules for name in vars(module)}
        words = {word for each in code for word in (*each.co_names, *each.co_consts) if type(word) is str}
        return cls(any(map(is_wrapper, modules)) and not any(map(is_wrapper, attentions)), probed, words)


class Outline(Inventory):
    def __init__(self, root: nn.Module, omissions: Omissions) -> None:
        super().__init__()
        self.omissions = omissions
        self.add_model(root)
        self.wrappers = list(filter(is_wrapper, self.modules)) if omissions.has_wrappers else []

    def _identify(self, value: object) -> list[object]:
        is_replaceable = self.omissions.has_wrappers and isinstance(value, nn.Module) and is_wrapper(value)
        return [] if is_replaceable else super()._identify(value)

    def _omits(self, module: nn.Module, name: str, value: Any) -> bool:
        omissions = self.omissions
        if callable(value) or name == "training":
            return False
        if omissions.has_wrappers and is_wrapper(module):
            return True
        is_note = isinstance(value, Tensor) or (type(module), name) not in omissions.probed
        return is_note and name not in omissions.mentioned
