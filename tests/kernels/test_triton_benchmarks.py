"""The kernel benchmarks time what they say that they time."""

import json
from typing import Any

import pytest
import torch

pytest.importorskip("triton")

from triton.runtime.errors import OutOfResources

from benchmarks import kernel, tiles
from tests.kernels.launches import intercept, launch

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


@pytest.fixture
def modes(monkeypatch: pytest.MonkeyPatch) -> set[str | None]:
    """The forms of attention that have been launched."""
    seen = set()

    def record(*where: Any, **arguments: Any) -> None:
        seen.add(arguments.get("MODE"))
        launch(*where, **arguments)

    intercept(monkeypatch, record)
    return seen


def test_the_shared_case_times_the_prefix_pass(monkeypatch: pytest.MonkeyPatch, modes: set[str | None]) -> None:
    monkeypatch.setattr(kernel, "COLD_BYTES", 1024)
    report = kernel.run("triton", DEVICE, cases=[kernel.Case("decode_shared", 2, 1, 260, shared=256)], rounds=1)
    assert "prefix" in modes
    assert report["cases"][0]["paged_ms"] > 0


def test_the_sweep_covers_each_form(modes: set[str | None]) -> None:
    report = json.loads(json.dumps(tiles.run(DEVICE, seconds=600, small=True)))
    assert modes >= set(report["forms"]) == {"decode", "ragged", "prefix"}
    for sweep in report["forms"].values():
        assert sweep["complete"]
        assert [trial["status"] for trial in sweep["trials"]] == ["timed"] * 3
        assert sweep["best"]["ms"] <= sweep["default"]["ms"]
    assert "out of time" not in tiles.table(report)


def test_the_sweep_stops_at_its_limit() -> None:
    report = tiles.run(DEVICE, seconds=0, small=True)
    assert all(sweep["trials"] == [sweep["default"]] for sweep in report["forms"].values())
    assert tiles.table(report).count("out of time") == 3


def test_a_tile_that_is_wrong_or_cannot_run_never_wins(monkeypatch: pytest.MonkeyPatch) -> None:
    def attend(chosen: Any, query: torch.Tensor, kv: Any, batch: Any, scoring: Any) -> torch.Tensor:
        if len(query) > 2:
            raise OutOfResources(2, 1, "shared memory")
        if batch.shared_prefix_len:
            raise RuntimeError("PassManager::run failed")
        return torch.zeros_like(query)

    monkeypatch.setattr(tiles, "attend_in_tiles", attend)
    report = tiles.run(DEVICE, seconds=600, small=True)
    assert [sweep["default"]["status"] for sweep in report["forms"].values()] == ["wrong", "does not fit", "failed"]
    assert all(sweep["best"] is None for sweep in report["forms"].values())
    assert "does not fit" in tiles.table(report)
