"""Runs a module of the toolchain as a program: `python -P child.py MODULE [ARGUMENT ...]`.

`python -m` would first run `hf_paged/__init__.py`, which imports torch. Empty packages stand in for it here.
"""

import runpy
import sys
from pathlib import Path
from types import ModuleType


def add_empty_package(name: str, search_path: list[str]) -> None:
    package = ModuleType(name)
    package.__path__ = search_path
    sys.modules[name] = package


def main() -> None:
    kernels_directory = Path(__file__).parents[2]
    add_empty_package("hf_paged", [])
    add_empty_package("hf_paged.kernels", [str(kernels_directory)])
    module = sys.argv.pop(1)
    runpy.run_module(f"hf_paged.kernels.cpu.toolchain.{module}", run_name="__main__")


if __name__ == "__main__":
    main()
