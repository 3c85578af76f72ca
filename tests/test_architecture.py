"""The shape of the code: how far one call travels, which way imports point, and who touches a cache's state."""

import ast
import graphlib
import re
import sys
from pathlib import Path

import hf_paged
from tests.support.models import assert_route, batch, pair

ROOT = Path(__file__).parents[1]
SOURCES = [path for folder in ("hf_paged", "kernels", "patches") for path in (ROOT / folder).rglob("*.py")]


def module_name(path):
    parts = path.relative_to(ROOT).with_suffix("").parts
    return ".".join(dict.fromkeys(["hf_paged", parts[0]])) + "".join(f".{p}" for p in parts[1:] if p != "__init__")


def test_the_architecture_page_walks_every_file_of_a_greedy_call_in_order():
    _, paged = pair()
    for _ in range(2):
        paged.generate(**batch(9, 4), max_new_tokens=4)
    entered = {}

    def note(frame, event, _):
        is_generated = frame.f_code.co_filename == "<string>"  # such as the `__init__` of a dataclass
        if event == "call" and not is_generated and frame.f_globals.get("__name__", "").startswith("hf_paged."):
            entered.setdefault(frame.f_globals["__name__"].removeprefix("hf_paged.").replace(".", "/") + ".py")

    sys.setprofile(note)
    try:
        paged.generate(**batch(9, 4, seed=1), max_new_tokens=4)
    finally:
        sys.setprofile(None)
    assert_route(paged, "continuous")
    assert len(entered) <= 26, list(entered)
    walk = (ROOT / "docs/architecture.md").read_text().partition("## One call")[2].partition("\n## ")[0]
    assert [name for name in dict.fromkeys(re.findall(r"`([\w/]+\.py)`", walk)) if name in entered] == list(entered)


def test_no_import_cycle_even_for_type_checking():
    modules = {module_name(path): path for path in SOURCES}
    imports = {}
    for name, path in modules.items():
        nodes = [node for node in ast.walk(ast.parse(path.read_text())) if isinstance(node, ast.ImportFrom)]
        names = [(f"{node.module}.{alias.name}", node.module) for node in nodes for alias in node.names]
        imports[name] = {whole if whole in modules else parent for whole, parent in names} & modules.keys()
    assert len(list(graphlib.TopologicalSorter(imports).static_order())) == len(modules)
    assert "hf_paged.engine.engine" in imports["hf_paged.patches.runtime"]


def test_only_its_own_package_touches_the_state_of_a_cache():
    private = {name for name in vars(hf_paged.PagedCache(pair()[1])) if name.startswith("_")}
    private |= {name for name in vars(hf_paged.PagedCache) if re.match("_[a-z]", name)}
    assert {"_rows", "_mask", "_start_gathering"} <= private
    for path in SOURCES:
        if path.parent != ROOT / "patches/cache":
            assert not private & set(re.findall(r"cache\.(_\w+)", path.read_text())), path
