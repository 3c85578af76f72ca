"""`hf-paged generate` reads files as people save them, and bad rows fail by themselves."""

import datetime
import gzip
import io
import json
import re

import datasets
import openpyxl
import pandas
import pyarrow
import pyarrow.parquet
import pytest

from hf_paged import TextGenerator
from tests.jobs.support import CSV, JSONL, RECORDS, errors, lines
from tests.support.models import byte_tokenizer
from tests.text.test_adapters import adapted

USER, ANSWER = {"role": "user", "content": "one"}, {"role": "assistant", "content": "two"}
QUOTES = 'id\tprompt\n1\t"Hello\n2\tfine\n3\tsize 5"\n4\tlast\n'


def workbook(*sheets, as_text=True):
    book, file = openpyxl.Workbook(), io.BytesIO()
    for rows in sheets:
        sheet = book.create_sheet()
        for row in rows:
            sheet.append(list(row))
        for cell in (cell for row in sheet for cell in row if as_text and cell.data_type == "f"):
            cell.data_type = "s"
    book.save(file)
    return file.getvalue()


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
        ("in.json", json.dumps(RECORDS)),
        ("in.json", json.dumps(RECORDS, indent=1).encode("utf-16")),
        ("in.jsonl.gz", gzip.compress(JSONL.encode(), mtime=0)),
        ("in.csv.gz", gzip.compress(CSV.encode(), mtime=0)),
        ("in.xlsx", workbook([["Notes"]], [["A title"], [], ["id", "prompt"], *(r.values() for r in RECORDS), []])),
        ("saved", None),
    ],
    ids=range(14),
)
def test_every_form_gives_the_same_rows(run, model, tmp_path, name, content):
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(RECORDS), tmp_path / "in.parquet")
    datasets.DatasetDict(train=datasets.Dataset.from_list(RECORDS)).save_to_disk(tmp_path / "saved")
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
        ("in.csv", "question\nWhy?\n", "no column 'prompt' or 'messages' or 'conversations', only 'question'"),
        ("in.csv", "id,question,kind\n1,a,chat\n2,b,prompt\n3,c,chat\n", "no column 'prompt'"),
        ("in.csv", CSV.encode("cp1252"), "is not in utf-8.*--encoding"),
        ("in.json", json.dumps(RECORDS, indent=1)[:-5], "neither one JSON document"),
        ("in.jsonl", lines({"prompt": "a", "messages": [USER]}), "both 'prompt' and 'messages'.*--input-column"),
        ("in.jsonl", lines([USER], [USER, ANSWER]), "row 1 ends with.*--final-answer replace.*--final-answer continue"),
        ("in.tsv", QUOTES, "lines 2 to 4 .* several rows, or one.*plain-tsv.*--format csv"),
        ("in.tsv", QUOTES.replace("id\t", "").replace("1\t", "").replace("2\t", "").replace("3\t", ""), "several rows"),
        ("in.txt", "id\tprompt\r\n1\tone\r\n".encode("utf-16"), "--format tsv or --format text"),
        ("in.tsv", 'id\tprompt\tnote\n1\t"a\n2\tb\n3\t5"\tn\n', "several rows"),
        ("in.json", '[{"prompt": "a"},\n{"prompt": "b"}\n', "neither one JSON document"),
        ("in.json", pandas.DataFrame(RECORDS).to_json(), "by columns.*orient='records'"),
        ("in.txt", "prompt\none\n", "--format csv or --format text"),
        ("in.txt", JSONL, "--format jsonl or --format text"),
        ("in.jsonl.gz", gzip.compress(JSONL.encode(), mtime=0)[:-9], "cannot be read as jsonl: Compressed file ended"),
        ("in.xlsx", workbook([["prompt"], ["a"]], [["prompt"], ["b"]]), "the sheets .* each hold prompts"),
        ("in.jsonl", '{"prompt": "a", "completion": "b"}', "field 'completion'.*--output-prefix"),
        ("in.parquet", "text", "cannot be read as parquet"),
        ("in.xls", "text", "ends in .xls, which is none of"),
        ("absent.txt", None, "is not a file"),
    ],
    ids=range(23),
)
def test_an_ambiguous_file_is_refused_before_any_work(run, tmp_path, name, content, message):
    assert re.search(message, run(content, name=name, status=2, model="no model is loaded"))
    assert not (tmp_path / "out.jsonl").exists()


def test_a_short_row_or_an_empty_prompt_is_that_rows_error(run):
    rows = run("id,prompt,label\n1,Hello, world\n2,b\n3,,c\n", name="in.csv")
    assert errors(rows) == [None, "row 1 cannot be read: line 3 has 2 of the header's 3 fields", "row 2 has no prompt"]
    rows = run(pandas.DataFrame({"prompt": ["a", "", None, "d"]}).to_csv(index=False), name="one.csv", out="one")
    assert errors(rows) == [None, "row 1 has no prompt", "row 2 has no prompt", None]


def test_each_reading_of_an_ambiguous_file_can_be_chosen(run):
    plain, quoted = (run(QUOTES, "--format", kind, name="in.tsv", out=kind) for kind in ("plain-tsv", "csv"))
    assert [row["prompt"] for row in plain] == ['"Hello', "fine", 'size 5"', "last"] and len(quoted) == 2
    table = "id\tprompt\r\n1\tone\r\n".encode("utf-16")
    assert [len(run(table, "--format", kind, name="in.txt", out=kind)) for kind in ("tsv", "text")] == [1, 2]


def test_chats_in_every_form(run, model):
    new, continued = TextGenerator(model, max_new_tokens=5).generate([[USER], [USER, ANSWER]])
    turns = [{"from": "human", "value": "one"}, {"from": "gpt", "value": "two"}]
    content = lines({"conversations": turns}, {"messages": [USER, ANSWER], "prompt": None}, turns[:1])
    for choice, expected in (("replace", [new] * 3), ("continue", [continued, continued, new])):
        rows = run(content, "--final-answer", choice, out=choice)
        assert [row["completion"] for row in rows] == expected and rows[0]["conversations"] == turns
    both = lines({"prompt": "other", "messages": [USER]})
    assert run(both, "--input-column", "messages")[0]["completion"] == new
    assert [row["completion"] for row in run(json.dumps([USER]), name="in.json", out="one")] == [new]


def test_fields_come_out_as_they_went_in(run, tmp_path):
    given = '{"n": 12345678901234567.89, "more": [1.10, 1E-7, {"big": 123456789012345678901234567890}], "prompt": "a"'
    for name, content in (("in.jsonl", given + "}"), ("in.json", f"[{given}}}]")):
        run(content, name=name, out=f"{name}.out")
        assert (tmp_path / f"{name}.out").read_text().startswith(given)
    (row,) = run(workbook([["prompt", "n", "day"], [2024, 1.5, datetime.date(2024, 1, 2)]]), name="in.xlsx")
    assert (row["prompt"], row["n"], row["day"][:10], row["error"]) == (2024, 1.5, "2024-01-02", None)


def test_a_cell_with_no_value_is_no_prompt(run):
    rows = run(workbook([["prompt", "n"], ["=1+1", 1], ["#N/A", 2], ["b", "=1+1"]], as_text=False), name="in.xlsx")
    assert all("is no value" in error for error in errors(rows)[:2]) and (rows[2]["n"], rows[2]["error"]) == (
        "=1+1",
        None,
    )


def test_what_a_template_would_drop_or_a_model_misread_is_an_error(run, model):
    content = lines(
        [{"role": "user", "text": "a"}], {"prompt": "a", "own": {"on_error": "raise", "max_time": "x"}}, "a"
    )
    assert list(map(bool, errors(run(content, "--settings-column", "own")))) == [True, True, False]
    table = pandas.DataFrame({"id": [1, 2, "id"], "prompt": [json.dumps([USER]), [USER], "prompt"]})
    rows = run(table.to_csv(index=False), name="in.csv", out="table")
    assert rows[0]["completion"] == TextGenerator(model, max_new_tokens=5).generate([USER])
    assert "to_json" in rows[1]["error"] and "repeats the header" in rows[2]["error"]


def test_a_template(run, model):
    template = "{{{level}}} on {a.b}: {n}"
    content = '{"level": "{n}", "a.b": "=1", "n": 1.50}\n{"level": "", "a.b": ["x"], "n": true}\n{"level": null}\n'
    rows = run(content, "--template", template)
    expected = TextGenerator(model, max_new_tokens=5).generate(["{{n}} on =1: 1.50", '{} on ["x"]: true'])
    assert [row["completion"] for row in rows] == [*expected, None] and errors(rows)[2] == "row 2 has no level"
    (row,) = run("A title\nLevel;a.b;n\n{n};=1;1.50\n", "--template", template, name="in.csv", out="table")
    assert row["completion"] == expected[0]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--template", "{id} {topic}"], "names 'topic', but .* only the columns"),
        (["--template", "{id.__class__} {id}"], "names 'id.__class__'"),
        (["--template", '{id} as {"a": 1}'], "write {{"),
        (["--template", "{id} {"], "a brace"),
        (["--template", "no field"], "names no column"),
        (["--top-p", "0.9"], "--top-p .* --temperature"),
    ],
)
def test_bad_options_are_refused_before_any_work(run, flags, message):
    assert re.search(message, run(JSONL, *flags, status=2, model="no model is loaded"))


def test_an_output_under_the_name_of_another_format_is_refused(run, tmp_path):
    assert "out.jsonl" in run(JSONL, status=2, model="no model is loaded", out="out.parquet")
    assert not (tmp_path / "out.parquet").exists()


def test_if_every_row_fails_the_first_error_is_told(run):
    for _ in range(2):
        said = run(lines(*[{"conversations": [{"from": "bot", "value": "a"}]}] * 2), status=2)
        assert "every row has failed. The first error: row 0 has a turn from 'bot'" in said
    assert errors(run(JSONL, "--chat")) == [None] * 3


def test_data_is_never_code(run, model, tmp_path):
    (tmp_path / "custom_generate").mkdir()
    (tmp_path / "custom_generate/generate.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    settings = [
        {"custom_generate": str(tmp_path), "trust_remote_code": True},
        {"chat_template_kwargs": {"chat_template": "{{ 1 }}"}},
        {"cache_implementation": "quantized"},
    ]
    fine = {"suppress_tokens": [5], "chat_template_kwargs": {"enable_thinking": False}}
    rows = run(lines(*({"prompt": "a", "own": own} for own in (*settings, fine))), "--settings-column", "own")
    assert all("has a bad setting" in error for error in errors(rows)[:3]) and errors(rows)[3] is None
    generator = TextGenerator(model, settings_column="own", max_new_tokens=2)
    for own in (*settings, *map(json.dumps, settings), {"logits_processor": [print]}, {"json_schema": object()}):
        with pytest.raises(ValueError, match="has a bad setting"):
            generator({"prompt": ["a"], "own": [own]})
    assert not (tmp_path / "ran").exists()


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
