"""`hf-paged generate` goes on after any interruption, and loses no finished row."""

import json
import os
import random
import shutil
import subprocess
import sys
import time
from pathlib import Path
from unittest import mock

import filelock
import pytest

from hf_paged.cli import main
from hf_paged.jobs.output import Output
from tests.jobs.support import CSV, JSONL, errors, lines, read
from tests.support.models import byte_tokenizer, text_model
from tests.text.test_adapters import adapted


def test_it_goes_on_from_any_byte_with_the_same_samples(run, tmp_path):
    flags, target = ("--temperature", "5", "--seed", "3"), tmp_path / "out.jsonl"
    assert len({str(row["token_ids"]) for row in run('"one"\n' * 12, *flags)}) == 12
    whole = target.read_bytes()
    for size in (0, 1, whole.index(b"\n"), whole.index(b"\n") + 1, len(whole) // 2, len(whole) - 1):
        target.write_bytes(whole[:size])
        run(None, *flags)
        assert target.read_bytes() == whole


def test_it_goes_on_only_with_its_own_output_and_never_overwrites_unasked(run, model, tmp_path):
    run(JSONL)
    target, other = tmp_path / "out.jsonl", shutil.copytree(model, tmp_path / "copy")
    whole = target.read_bytes()
    run(None, model=other)
    text_model(seed=1).save_pretrained(other)
    assert "another model" in run(None, model=other, status=2)
    assert "max_new_tokens was 5, and is 6" in run(None, "--max-new-tokens", "6", status=2)
    assert "another input" in run(JSONL.replace("007", "008"), status=2)
    assert "top_p" in run(JSONL, "--overwrite", "--temperature", "1", "--top-p", "7", status=2)
    assert "is the input" in run(None, "--overwrite", name="out.jsonl", status=2)
    with filelock.FileLock(f"{target}.lock"):
        assert "another job" in run(None, status=2)
    assert target.read_bytes() == whole
    target.write_bytes(whole.partition(b"\n")[2])
    assert "line 1 of" in run(None, status=2)
    (tmp_path / "out.jsonl.job.json").unlink()
    assert "--overwrite" in run(None, status=2)
    assert len(run(None, "--overwrite")) == 3 and target.read_bytes() == whole


SAMPLING = "--temperature", "5", "--seed", "3"


def numbered(count, start=0):
    return lines(*({"id": number, "prompt": "one"} for number in range(start, count)))


def after_rows(count, action):
    """Have something happen in the middle of a job."""
    line, made = Output.line, []

    def counted(*arguments):
        made.append(1)
        if len(made) == count + 1:
            action()
        return line(*arguments)

    return mock.patch.object(Output, "line", counted)


def interrupt():
    raise KeyboardInterrupt


def test_the_same_command_goes_on_though_it_says_overwrite(run, tmp_path):
    flags, target = ("--temperature", "5", "--overwrite"), tmp_path / "out.jsonl"
    with after_rows(6, interrupt):
        assert "same command again" in run(numbered(10), *flags, status=130)
    before = read(target)
    rows = run(None, *flags)
    assert len(before) == 6 and len(rows) == 10 and rows[:6] == before
    assert run(None, *flags, "--retry-errors") == rows
    assert run(None, *flags) != rows and read(tmp_path / "out.jsonl.overwritten") == rows


@pytest.mark.parametrize("content", [numbered(426), numbered(1500, 1), numbered(1501)], ids=["cut", "shifted", "grown"])
def test_an_input_that_changes_meanwhile(run, tmp_path, content):
    with after_rows(3, lambda: (tmp_path / "in.jsonl").write_text(content)):
        assert "in.jsonl has changed while the job ran" in run(numbered(1500), "--max-new-tokens", "1", status=2)
    assert [row["id"] for row in run(numbered(1500), "--max-new-tokens", "1")] == list(range(1500))


@pytest.mark.parametrize("change", ["rename", "truncate", "delete", "the same size"])
def test_an_output_that_changes_meanwhile(run, tmp_path, change):
    target = tmp_path / "out.jsonl"
    actions = {
        "rename": lambda: shutil.copy(target, tmp_path / "copy").replace(target),
        "truncate": lambda: os.truncate(target, 10),
        "delete": target.unlink,
        "the same size": lambda: target.write_bytes(target.read_bytes().replace(b'"id": 1', b'"id": 0')),
    }
    with after_rows(3, actions[change]):
        assert "another program has changed" in run(numbered(8), status=2)


def test_it_goes_on_past_harmless_changes(run, model, tmp_path):
    target, other = tmp_path / "out.jsonl", shutil.copytree(model, tmp_path / "copy")
    rows = run("".join(JSONL.splitlines(True)[:2]))
    rows[1]["completion"] = "edited"
    target.write_text(lines(*rows).rstrip())
    (other / "train.py").touch(), (other / "training_args.bin").touch()
    flags = "--seed", "1", "--no-speculation", "--encoding", "utf-8", "--trust-remote-code"
    assert run(CSV, *flags, name="in.csv", model=other)[:2] == rows and "2 of 3 rows are done" in run.said
    target.write_bytes(b"\xef\xbb\xbf" + target.read_bytes().replace(b"\n", b"\r\n") + b"\r\n")
    assert len(run(JSONL + '"four"')) == 4 and "3 of 4 rows are done" in run.said


def test_the_base_of_an_adapter_counts(run, model, tmp_path):
    base, lora = shutil.copytree(model, tmp_path / "base"), adapted()
    lora.peft_config["a"].base_model_name_or_path = str(base)
    lora.save_pretrained(tmp_path, save_embedding_layers=False)
    byte_tokenizer().save_pretrained(tmp_path / "a")
    run(numbered(2), model=tmp_path / "a")
    text_model(seed=1).save_pretrained(base)
    assert "another base model" in run(numbered(3), model=tmp_path / "a", status=2)


def test_failed_rows_are_done_again_when_asked_or_mended(run):
    content = lines("one", "x" * 200, "two", "y" * 200) + '{"cut\n'
    expected = run(content, *SAMPLING, out="whole")
    rows = run(None, *SAMPLING, "--max-kv-memory", "32KiB")
    assert list(map(bool, errors(rows))) == [False, True, False, True, True] and "--retry-errors" in run.said
    assert run(None, *SAMPLING) == rows and run(None, *SAMPLING, "--retry-errors") == expected
    mended = run(content.replace('{"cut', '"mended"'), *SAMPLING)
    assert mended[:4] == expected[:4] and errors(mended) == [None] * 5


def test_several_samples_are_answers_too_and_no_backup_is_replaced(run, tmp_path):
    rows = run(numbered(2), *SAMPLING, "--num-return-sequences", "2")
    assert "num_return_sequences was 2" in run(None, *SAMPLING, status=2)
    second, _ = run(None, "--overwrite"), run(None, "--overwrite")
    assert [read(tmp_path / f"out.jsonl.overwritten{end}") for end in ("", ".2")] == [rows, second]


def test_a_field_or_a_failed_row_that_is_removed(run):
    first, bad, flags = (
        {"prompt": "a", "own": {"seed": 1}},
        {"prompt": "b", "own": {"foo": 1}},
        ("--settings-column", "own"),
    )
    run(lines(first, bad, "c"), *flags)
    assert "remove its line 2 here too" in run(lines(first, "c"), *flags, status=2)
    assert "its 'own' is" in run(lines("a", bad, "c"), *flags, status=2)
    assert errors(run(lines(first, "b", "c"), *flags)) == [None] * 3


def test_shards_have_the_samples_of_the_whole_job(run):
    whole = run(numbered(8), *SAMPLING)
    for index in range(3):
        assert run(None, *SAMPLING, "--shard", f"{index}/3", out="part" + str(index)) == whole[index::3]
    assert "shard was [0, 3], and is [1, 3]" in run(None, *SAMPLING, "--shard", "1/3", out="part0", status=2)
    assert run(None, *SAMPLING, "--shard", "8/9", out="none") == []


def test_a_later_format_is_left_alone(run, tmp_path):
    run(JSONL)
    (tmp_path / "out.jsonl.job.json").write_text('{"format": 3}')
    assert "upgrade" in run(None, status=2)


@pytest.mark.system
def test_sigkill_at_random_moments(run, model, tmp_path):
    flags, target, rng = (
        ["--temperature", "1", "--seed", "3", "--overwrite"],
        tmp_path / "killed.jsonl",
        random.Random(0),
    )
    expected = run("".join(json.dumps({"id": n, "prompt": f"row {n}"}) + "\n" for n in range(2500)), *flags)
    command = [
        sys.executable,
        "-m",
        "hf_paged",
        "generate",
        model,
        tmp_path / "in.jsonl",
        target,
        "--max-new-tokens",
        "5",
    ]
    target.touch()
    for _ in range(2):
        size = target.stat().st_size
        with subprocess.Popen([*command, *flags], cwd=Path(__file__).parents[2], stderr=subprocess.DEVNULL) as job:
            while target.stat().st_size <= size and job.poll() is None:
                time.sleep(0.001)
            time.sleep(rng.uniform(0, 0.05))
            job.kill()
        assert target.read_bytes().count(b"\n") < 2500
    assert main([*map(str, command[3:]), *flags]) == 0
    assert read(target) == expected
