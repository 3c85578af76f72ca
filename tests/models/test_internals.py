"""A Transformers that has lost a private name costs speed, never a token. And each step down explains itself."""

import inspect
import logging
import re
import subprocess
import sys
from pathlib import Path

import pytest
import transformers
from transformers import GenerationMixin

import hf_paged
from tests.support.models import batch, check, pair, tiny

ROOT = Path(__file__).parents[2]


def rename(old, monkeypatch):
    """As a release of Transformers might: the attribute, and every use of it in generation."""

    def renamed(code):
        names = tuple(f"{name}_v2" if name == old else name for name in code.co_names)
        constants = (renamed(c) if inspect.iscode(c) else f"{c}_v2" if c == old else c for c in code.co_consts)
        return code.replace(co_names=names, co_consts=tuple(constants))

    for function in map(inspect.unwrap, (getattr(m, "__func__", m) for m in vars(GenerationMixin).values())):
        if inspect.isfunction(function):
            monkeypatch.setattr(function, "__code__", renamed(function.__code__))
    for owner in transformers.LlamaForCausalLM.__mro__:
        if old in vars(owner):
            monkeypatch.setattr(owner, f"{old}_v2", vars(owner)[old], raising=False)
            monkeypatch.delattr(owner, old)
    modes = transformers.generation.utils.GENERATION_MODES_MAPPING
    for mode in [mode for mode, loop in modes.items() if loop == old]:
        monkeypatch.setitem(modes, mode, f"{old}_v2")


@pytest.mark.parametrize(
    "name",
    [
        "_prepare_generation_config",
        "_extract_generation_mode_kwargs",
        "_sample",
        "_beam_search",
        "_get_top_k_continuations",
        "_supports_logits_to_keep",
        "_pad_token_tensor",
        "_eos_token_tensor",
        "_tp_size",
    ],
)
def test_a_private_name_that_has_gone(name, monkeypatch):
    stock = tiny()
    rename(name, monkeypatch)
    _, paged = pair(stock)
    check(stock, paged, "stock", **batch(9, 4), max_new_tokens=3)
    assert f"lacks {name}," in hf_paged.stats(paged).reason


def test_a_streamer_that_would_be_dropped(monkeypatch):
    extract = GenerationMixin._extract_generation_mode_kwargs
    monkeypatch.setattr(extract, "__code__", (lambda *_: {}).__code__)
    stock, paged = pair()
    check(stock, paged, "stock", **batch(9), max_new_tokens=3)
    assert "_extract_generation_mode_kwargs" in hf_paged.stats(paged).reason


def test_a_processor_that_has_changed_its_ways(monkeypatch):
    kind = transformers.NoRepeatNGramLogitsProcessor
    changed = type(kind.__call__)(
        (lambda self, input_ids, scores: -scores).__code__, vars(transformers.generation.utils)
    )
    monkeypatch.setattr(kind, "__call__", changed)
    check(*pair(), "lockstep", **batch(9), no_repeat_ngram_size=2)


def test_private_names_are_in_one_file():
    source = "".join(
        Path(inspect.getfile(kind)).read_text() for kind in (GenerationMixin, transformers.PreTrainedModel)
    )
    theirs = set(re.findall(r"(?:def |\.)(_[a-z]\w+)", source)) - set(dir(tiny().lm_head))
    for path in [*ROOT.glob("patches/**/*.py"), *ROOT.glob("hf_paged/*.py"), *ROOT.glob("hf_paged/text/*.py")]:
        text = path.read_text()
        own = set(re.findall(r"(?:def |self\.)(_\w+)", text))
        used = set(re.findall(r"[.\"](_[a-z]\w+)", text)) - own - {"_orig_mod"}
        assert path.name == "compat.py" or not used & theirs, path


@pytest.mark.system
def test_import_survives_removed_processor_classes():
    script = """
import transformers.generation as generation
gone = {"TopHLogitsWarper", "EncoderRepetitionPenaltyLogitsProcessor", "SequenceBiasLogitsProcessor"}
find = type(generation).__getattr__
def without(module, name):
    if name in gone:
        raise AttributeError(name)
    return find(module, name)
import transformers.generation.utils
type(generation).__getattr__ = without
for name in gone:
    vars(generation).pop(name, None)
from tests.support.models import batch, check, pair
check(*pair(), **batch(5, 3), repetition_penalty=1.3)
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=200)
    assert result.returncode == 0, result.stderr


def test_stock_warns_of_a_text_past_the_models_positions_and_so_do_we(caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("transformers"), "propagate", True)
    _, paged = pair(tiny(max_position_embeddings=17))
    paged.generate(**batch(9), max_new_tokens=8, eos_token_id=999)
    assert "maximum length (17)" not in caplog.text
    with pytest.warns(UserWarning, match="min_length"):
        paged.generate(**batch(9), max_new_tokens=12, min_length=99, eos_token_id=999)
    assert "maximum length (17)" in caplog.text
    assert hf_paged.stats(paged).route == "continuous"
