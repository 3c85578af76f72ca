"""`hf-paged generate`: files as people save them, bad rows, and going on after any interruption."""

import hashlib
import json
import random
import re
import shutil
import subprocess
import sys
import time
from pathlib import Path

import filelock
import pyarrow
import pyarrow.parquet
import pytest

from hf_paged import TextGenerator
from hf_paged.cli import main
from tests.support.models import byte_tokenizer, text_model
from tests.text.test_adapters import adapted

RECORDS = [
    {"id": "007", "prompt": "one, two; three"},
    {"id": "8", "prompt": 'a "line"\nand é'},
    {"id": "1e5", "prompt": "=1+1"},
]
CSV = 'id,prompt\n007,"one, two; three"\n8,"a ""line""\nand é"\n1e5,=1+1\n'
JSONL = "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in RECORDS)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    text_model().save_pretrained(folder)
    byte_tokenizer().save_pretrained(folder)
    return folder


@pytest.fixture
def run(model, tmp_path, capsys):
    def run(content, *flags, name="in.jsonl", status=0, model=model):
        source, target = tmp_path / name, tmp_path / "out.jsonl"
        if content is not None:
            source.write_bytes(content if isinstance(content, bytes) else content.encode())
        assert main(["generate", str(model), str(source), str(target), "--max-new-tokens", "5", *flags]) == status
        run.said = capsys.readouterr().err
        return run.said if status else read(target)

    return run


def read(path):
    return list(map(json.loads, path.read_text("utf-8").splitlines()))


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("in.jsonl", JSONL),
        ("in.jsonl", "\ufeff\n" + JSONL.replace("}\n", "}\r\n\r\n").rstrip()),
        ("in.csv", CSV),
        ("IN.CSV", "\ufeff" + CSV.replace("\n", "\r\n") + "\r\n,\r\n"),
        ("in.csv", 'sep=;\n\nid; prompt;\n007;"one, two; three";\n8;"a ""line""\nand é";\n1e5;=1+1;\n'),
        ("in.tsv", 'id\tprompt\n007\tone, two; three\n8\t"a ""line""\nand é"\n1e5\t=1+1'.encode("utf-16")),
        ("in.csv", "Prompt,\n" + CSV),
        ("in.parquet", None),
    ],
    ids=range(8),
)
def test_every_form_gives_the_same_rows(run, model, tmp_path, name, content):
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(RECORDS), tmp_path / "in.parquet")
    expected = TextGenerator(model, max_new_tokens=5, details=True).generate([record["prompt"] for record in RECORDS])
    details = [
        {"completion" if key == "text" else key: value for key, value in vars(each).items()} for each in expected
    ]
    assert run(content, name=name) == [record | own for record, own in zip(RECORDS, details, strict=True)]
    assert "3 rows in" in run.said and "0 errors" in run.said


def test_plain_lines_chats_and_samples(run, model):
    rows = run(
        " one\r\n\r\n007\r\n",
        "--system",
        "Be brief",
        "--temperature",
        "1",
        "--seed",
        "4",
        "--num-return-sequences",
        "2",
        name="in.txt",
    )
    chats = [[{"role": "system", "content": "Be brief"}, {"role": "user", "content": text}] for text in (" one", "007")]
    generator = TextGenerator(model, max_new_tokens=5, do_sample=True, seed=4, num_return_sequences=2)
    assert [row["completion"] for row in rows] == generator.generate(chats) and rows[1]["prompt"] == "007"


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("in.csv", "prompt\nfine\none, two\n", "line 3 .* has 2 fields, but the header has 1"),
        ("in.csv", 'prompt\nfine\n"open\nmore\n', "the row at line 3 .* double quote"),
        ("in.csv", "prompt,a,a\n1,2,3\n", "two columns named 'a'"),
        ("in.csv", "question\nWhy?\n", "no column 'prompt' or 'messages', only 'question'"),
        ("in.csv", "id,question,kind\n1,a,chat\n2,b,prompt\n3,c,chat\n", "no column 'prompt'"),
        ("in.csv", CSV.encode("cp1252"), "is not in utf-8.*--encoding"),
        ("in.json", json.dumps(RECORDS, indent=1), "one JSON document"),
        ("in.json", json.dumps(RECORDS), "one JSON document"),
        ("in.jsonl", '{"prompt": "a", "completion": "b"}', "field 'completion'.*--output-prefix"),
        ("in.parquet", "text", "cannot be read as Parquet"),
        ("in.xlsx", "text", "--format"),
        ("absent.txt", None, "is not a file"),
    ],
    ids=range(12),
)
def test_an_ambiguous_file_is_refused_before_any_work(run, tmp_path, name, content, message):
    assert re.search(message, run(content, name=name, status=2, model="no model is loaded"))
    assert not (tmp_path / "out.jsonl").exists()


def test_a_row_of_a_table_with_no_prompt_is_an_error(run):
    rows = run("id,topic,prompt\n1,a,one\n2,short\n3,a,\n", name="in.csv")
    assert [row["error"] and row["error"][-20:] for row in rows] == [
        None,
        "line 3 has no prompt",
        "line 4 has no prompt",
    ]


def test_bad_rows_are_recorded_and_counted(run):
    own = [{"prompt": "one", "own": settings} for settings in ({"regex": "[0-9]{2}"}, {"tempo": 1}, {"temperature": 0})]
    lines = [
        *map(json.dumps, own),
        '{"prompt": "cut',
        '{"id": 5}',
        '{"prompt": null}',
        json.dumps("x" * 300),
        '"\\ud83d"',
        '"fine"',
    ]
    rows = run("\n".join(lines), "--settings-column", "own")
    assert [row["finish_reason"] == "error" for row in rows] == [False, True, False, *[True] * 5, False]
    assert rows[0]["completion"].isdigit() and "tempo" in rows[1]["error"] and rows[3]["line"] == lines[3]
    assert "the model's context is 256" in rows[6]["error"] and "6 errors" in run.said
    assert run(None, "--settings-column", "own") == rows and "9 of 9 rows are done" in run.said
    assert "row 1 has a bad setting" in run(
        None, "--settings-column", "own", "--overwrite", "--on-error", "raise", status=2
    )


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


def test_a_job_file_of_format_1_is_read(run, tmp_path):
    run(JSONL)
    job = json.loads((tmp_path / "out.jsonl.job.json").read_text())
    assert job["format"] == 1 and job["input"] == hashlib.sha256(JSONL.encode()).hexdigest()
    settings = {"do_sample": False, "max_new_tokens": 5, "format": "jsonl", "output_prefix": "", "chat": False}
    stored = {
        "format": 1,
        "input": job["input"],
        "model": job["model"],
        "settings": settings | {"dtype": "float32", "adapters": []},
    }
    (tmp_path / "out.jsonl.job.json").write_text(json.dumps(stored))
    assert len(run(None)) == 3
    (tmp_path / "out.jsonl.job.json").write_text(json.dumps(stored | {"format": 2}))
    assert "upgrade" in run(None, status=2)


def test_adapters_by_name(run, tmp_path):
    lora = adapted()
    lora.save_pretrained(tmp_path, save_embedding_layers=False)
    names = ["a", None, "c"]
    lines = "\n".join(json.dumps({"prompt": "one", "own": {"adapter": name}}) for name in names)
    rows = run(
        lines, "--settings-column", "own", "--adapter", f"a={tmp_path / 'a'}", "--adapter", f"c={tmp_path / 'c'}"
    )
    generator = TextGenerator(lora, byte_tokenizer(), max_new_tokens=5)
    assert [row["completion"] for row in rows] == [
        generator.generate("one", adapter=name or "__base__") for name in names
    ]


@pytest.mark.system
def test_sigkill_at_random_moments(run, model, tmp_path):
    flags, target, rng = ["--temperature", "1", "--seed", "3"], tmp_path / "killed.jsonl", random.Random(0)
    expected = run("".join(json.dumps({"id": n, "prompt": f"row {n}"}) + "\n" for n in range(2500)), *flags)
    command = [
        sys.executable,
        "-m",
        "hf_paged.cli",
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
