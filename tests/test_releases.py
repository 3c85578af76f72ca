"""What a user has stored with an earlier release loads, and goes on."""

import json
import pickle
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import hf_paged
from hf_paged.cli import main
from tests.support.models import assert_route, batch, byte_tokenizer, check, text_model

ROOT = Path(__file__).parents[1]
RELEASES = ["d4f10bc", "574df24"]
DUMP = """
import os, pickle, torch, hf_paged
assert hf_paged.__file__.startswith(os.getcwd())
model, tokenizer, ids = pickle.load(open("inputs.pickle", "rb"))
hf_paged.enable(model, block_size=4, backend="reference")
generator, cache = hf_paged.TextGenerator(model, tokenizer, max_new_tokens=8), hf_paged.PagedCache(model)
with torch.no_grad():
    model(ids, past_key_values=cache)
results = [model, generator, cache, generator.generate(["one", "two"])]
pickle.dump(list(map(pickle.dumps, results)), open("outputs.pickle", "wb"))
"""


def unpack(release, tmp_path):
    command = ["git", "archive", "--output", tmp_path / "release.tar", release, "hf_paged", "kernels", "patches"]
    if not shutil.which("git") or subprocess.run(command, cwd=ROOT, capture_output=True, check=False).returncode:
        pytest.skip("needs a clone with the project's history")
    subprocess.run(["tar", "-xf", "release.tar"], cwd=tmp_path, check=True)


@pytest.mark.system
@pytest.mark.sweep
@pytest.mark.parametrize("release", RELEASES)
def test_pickles(release, tmp_path):
    unpack(release, tmp_path)
    stock, ids = text_model(), batch(9)["input_ids"]
    (tmp_path / "inputs.pickle").write_bytes(pickle.dumps((stock, byte_tokenizer(), ids[:, :-1])))
    subprocess.run([sys.executable, "-c", DUMP], cwd=tmp_path, check=True)
    model, generator, cache, texts = map(pickle.loads, pickle.loads((tmp_path / "outputs.pickle").read_bytes()))

    check(stock, model, backend="reference", **batch(9, 4))
    check(stock, model, "lockstep", "reference", **batch(9, 4), max_time=1e6)
    assert generator.generate(["one", "two"]) == texts
    assert "".join(generator.stream("one")) == texts[0]
    assert_route(generator._source, "continuous", "reference")
    with torch.no_grad():
        logits = hf_paged.disable(model)(ids[:, -1:], past_key_values=cache).logits
        torch.testing.assert_close(logits, stock(ids).logits[:, -1:], atol=3e-4, rtol=1e-4)


@pytest.mark.system
def test_a_half_done_job(tmp_path, capsys):
    unpack("574df24", tmp_path)
    text_model().save_pretrained(tmp_path / "model")
    byte_tokenizer().save_pretrained(tmp_path / "model")
    (tmp_path / "in.jsonl").write_text('{"prompt": "one", "n": 12345678901234567.89}\n' * 12)
    paths = [str(tmp_path / name) for name in ("model", "in.jsonl", "out.jsonl")]
    command = ["generate", *paths, "--temperature", "2", "--top-p", "0.9", "--seed", "3", "--max-new-tokens", "8"]
    subprocess.run([sys.executable, "-m", "hf_paged.cli", *command], cwd=tmp_path, check=True)
    target = Path(paths[2])
    whole = target.read_bytes()
    target.write_bytes(whole[: len(whole) // 2 + 9])
    assert json.loads((tmp_path / "out.jsonl.job.json").read_text())["format"] == 1
    assert main([*command, "--seed", "4"]) == 2 and "seed was 3" in capsys.readouterr().err
    config = (tmp_path / "model/config.json").read_text()
    (tmp_path / "model/config.json").write_text(config.replace("1e-06", "1e-05"))
    assert main(command) == 2 and "another model" in capsys.readouterr().err
    (tmp_path / "model/config.json").write_text(config)
    assert main(command) == 0 and "rows are done already" in capsys.readouterr().err
    assert list(map(json.loads, target.read_bytes().splitlines())) == list(map(json.loads, whole.splitlines()))
