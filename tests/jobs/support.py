"""One small input in several forms."""

import json

RECORDS = [
    {"id": "007", "prompt": "one, two; three"},
    {"id": "8", "prompt": 'a "line"\nand é'},
    {"id": "1e5", "prompt": "=1+1"},
]
CSV = 'id,prompt\n007,"one, two; three"\n8,"a ""line""\nand é"\n1e5,=1+1\n'
JSONL = "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in RECORDS)


def read(path):
    return list(map(json.loads, path.read_text("utf-8-sig").splitlines()))


def lines(*rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


def errors(rows):
    return [row["error"] for row in rows]
