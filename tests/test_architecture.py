"""The shape of the code: which way imports point, what the wheel holds, and who touches a cache's state."""

import ast
import graphlib
import re
import tomllib
from pathlib import Path

import hf_paged
from tests.support.models import pair

ROOT = Path(__file__).parents[1]
SOURCES = [path for folder in ("hf_paged", "kernels", "patches") for path in (ROOT / folder).rglob("*.py")]


def module_name(path):
    parts = path.relative_to(ROOT).with_suffix("").parts
    return ".".join(dict.fromkeys(["hf_paged", parts[0]])) + "".join(f".{p}" for p in parts[1:] if p != "__init__")


def test_no_import_cycle_even_for_type_checking():
    modules = {module_name(path): path for path in SOURCES}
    imports = {}
    for name, path in modules.items():
        nodes = [node for node in ast.walk(ast.parse(path.read_text())) if isinstance(node, ast.ImportFrom)]
        names = [(f"{node.module}.{alias.name}", node.module) for node in nodes for alias in node.names]
        imports[name] = {whole if whole in modules else parent for whole, parent in names} & modules.keys()
    imports["hf_paged"] = set()  # which finds its names when they are asked for
    assert len(list(graphlib.TopologicalSorter(imports).static_order())) == len(modules)
    assert "hf_paged.engine.engine" in imports["hf_paged.patches.runtime"]


def test_the_wheel_holds_every_package():
    """The other tests run on the checkout, which would hide a package that the wheel leaves out."""
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["packages"]
    assert set(listed) == {module_name(path.with_name("__init__.py")) for path in SOURCES}


def test_only_its_own_package_touches_the_state_of_a_cache():
    private = {name for name in vars(hf_paged.PagedCache(pair()[1])) if name.startswith("_")}
    private |= {name for name in vars(hf_paged.PagedCache) if re.match("_[a-z]", name)}
    assert {"_rows", "_mask", "_start_gathering"} <= private
    for path in SOURCES:
        if path.parent != ROOT / "patches/cache":
            assert not private & set(re.findall(r"cache\.(_\w+)", path.read_text())), path
