import importlib.util
import json

import pytest

from tests.distributed.launching import WORDS, python, stock_completions
from tests.support.models import prompts

pytestmark = pytest.mark.skipif(importlib.util.find_spec("ray") is None, reason="needs the ray extra")

NUM_FILES, ROWS_PER_FILE = 6, 256


def test_parquet_to_parquet_with_an_actor_killed(folder):
    import pyarrow as pa
    from pyarrow import parquet

    texts = [" ".join(WORDS[token] for token in row) for row in prompts(*[20] * 8)]
    rows = [{"id": i, "prompt": texts[i % 8], "tags": ["x"] * (i % 3)} for i in range(NUM_FILES * ROWS_PER_FILE)]
    (folder / "prompts").mkdir()
    for start in range(0, len(rows), ROWS_PER_FILE):
        parquet.write_table(
            pa.Table.from_pylist(rows[start : start + ROWS_PER_FILE]), folder / f"prompts/{start}.parquet"
        )

    python(folder, "-m", "tests.distributed.ray_job")

    expected = stock_completions(folder, texts)
    output = parquet.read_table(folder / "completions").sort_by("id").to_pylist()
    assert output == [row | {"completion": expected[row["id"] % 8]} for row in rows]

    batches = [json.loads(line) for line in (folder / "batches.jsonl").read_text().splitlines()]
    assert (folder / "killed").exists() and sum(batch["rows"] for batch in batches) > len(rows)
    actors = {batch["pid"] for batch in batches}
    first_two = sorted(folder.glob("actor.*"), key=lambda path: path.stat().st_mtime_ns)[:2]
    assert {int(path.suffix[1:]) for path in first_two} <= actors  # both had work
    for pid in actors:
        own = [batch for batch in batches if batch["pid"] == pid]
        assert len({batch["model"] for batch in own}) == 1
        # Each prompt has one full block, which an actor computes only the first time it sees it.
        assert own[-1]["cached"] == 16 * (sum(batch["rows"] for batch in own) - len(texts))
