"""The Python examples of the README and the manual run, on a tiny model in place of the named one."""

import importlib.util
import re
from pathlib import Path

import pytest

from tests.support.models import assert_route, byte_tokenizer, text_model

ROOT = Path(__file__).parent.parent
OPTIONAL = ("lm_eval", "trl", "xgrammar")


@pytest.mark.sweep
@pytest.mark.parametrize(
    "page",
    ["README.md", *(f"docs/{name}.md" for name in ("quickstart", "batch", "hooks", "memory", "training", "server"))],
)
def test_examples(page, tmp_path):
    text_model().save_pretrained(tmp_path)
    byte_tokenizer(pad=True).save_pretrained(tmp_path)
    missing = [name for name in OPTIONAL if importlib.util.find_spec(name) is None]
    names = {}
    for example in re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL):
        if not any(name in example for name in missing):
            exec(example.replace("HuggingFaceTB/SmolLM2-135M-Instruct", str(tmp_path)), names)
            assert (
                page == "docs/server.md"
                or names["hf_paged"].stats(names.get("adapted", names["model"])).backend == "cpu"
            )
    names["model"].generate(max_new_tokens=1)
    assert_route(names["model"], "continuous")
    if passed_over := [name for name in missing if re.search(rf"import {name}|from {name}", (ROOT / page).read_text())]:
        pytest.skip(f"all examples ran but those of {', '.join(passed_over)}, which ./dev clients runs")


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_links_between_pages_lead_somewhere():
    for page in [ROOT / "README.md", *ROOT.glob("docs/**/*.md")]:
        for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            path = page.parent / target if target else page
            assert path.exists() and (not anchor or anchor in anchors(path)), f"{page.name} links to {target}#{anchor}"


def test_the_files_that_pages_name_exist():
    for page in ROOT.glob("docs/**/*.md"):
        for name in re.findall(r"`((?:\w+/)+\w+\.py)`", page.read_text()):
            folders = "", "hf_paged", "hf_paged/engine", "kernels/cpu"
            assert any((ROOT / folder / name).exists() for folder in folders), f"{page.name} names {name}"
