"""Jobs under drawn faults. Each run ends with every row once, or with a true cause, and loses no finished row."""

import contextlib
import errno
import itertools
import json
import os
import random
import sys
from unittest import mock

import pytest

from hf_paged.cli import generate, main
from hf_paged.jobs import job, output
from hf_paged.session import RowBatch, Session
from tests.jobs.support import lines
from tests.support.sweeps import SHARE

CAUSES = {
    "kill": (),
    "full disk": ("No space left",),
    "edited input": ("has changed while the job ran", "another input"),
    "growing input": ("has changed while the job ran",),
    "replaced input": (),  # by the same rows
    "replaced output": ("another program has changed",),
    "growing output": ("another program has changed", "is not a row"),
}


class Killed(BaseException):
    pass


class World:
    """A job's files, and a fault that strikes at a drawn line of the code that writes them."""

    def __init__(self, folder, rng):
        self.folder, self.rng, self.source, self.target = folder, rng, folder / "in.jsonl", folder / "out.jsonl"
        self.count, self.killed_with = rng.randint(4, 10), None
        self.save_input()

    def save_input(self):
        (self.folder / "new").write_text(lines(*({"id": n, "prompt": "one"} for n in range(self.count))))
        (self.folder / "new").replace(self.source)

    def strike(self, fault):
        if fault == "kill":  # after which no code runs, so the files are put back as they are now
            self.killed_with = {path: path.read_bytes() for path in self.folder.iterdir()}
            raise Killed
        if fault == "full disk":
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        if fault == "edited input":
            self.source.write_text(self.source.read_text()[: self.rng.randrange(40)] + '\n"other"')
        elif fault.endswith("input"):
            self.count += fault == "growing input"
            self.save_input()
        elif self.target.exists() and fault == "replaced output":
            (self.folder / "new").write_bytes(self.target.read_bytes())
            (self.folder / "new").replace(self.target)
        elif self.target.exists():
            with self.target.open("ab") as file:
                file.write(b"\n")

    @contextlib.contextmanager
    def suffering(self, fault, line=None):
        countdown = self.rng.randrange(self.rng.choice([20, 100, 250])) if line is None else line
        previous = sys.gettrace()
        writers = ("begin", "append", "replace_rows", "_replacing", "sync", "set_aside")

        def on_line(frame, event, _):
            nonlocal countdown
            countdown -= event == "line"
            if event == "line" and countdown == -1:
                if frame.f_code.co_name == "append" and fault in ("kill", "full disk") and self.finished():
                    if (own := frame.f_locals.get("file")) and not own.closed:
                        own.flush()  # nothing follows a write that was cut short
                    with self.target.open("ab") as file:
                        file.write(b'{"id": ')  # as a write that was cut short leaves it
                self.strike(fault)
            return on_line

        def on_call(frame, *_):
            return on_line if frame.f_code.co_filename == output.__file__ and frame.f_code.co_name in writers else None

        sys.settrace(on_call)
        try:
            yield
        except Killed:
            for path in list(self.folder.iterdir()):
                path.unlink()
            for path, content in self.killed_with.items():
                path.write_bytes(content)
        finally:
            sys.settrace(previous)

    def finished(self):
        whole = [line for path in self.folder.glob("out.jsonl*") for line in _whole_lines(path)]
        return {line for line in whole if json.loads(line)["error"] is None}


def _whole_lines(path):
    is_output = path.suffix not in (".json", ".partial", ".lock")
    return [line for line in path.read_bytes().split(b"\n") if line.endswith(b"}")] if is_output else []


@pytest.mark.parametrize("seed", range(int(os.environ.get("HF_PAGED_JOB_SEEDS", 24))))
def test_drawn_faults(seed, run, model, tmp_path, capsys, monkeypatch):
    rng, session, make = random.Random(f"{seed} {SHARE}"), Session(str(model)), RowBatch.make
    monkeypatch.setattr(generate, "load_session", lambda *_, **__: session)
    monkeypatch.setattr(job, "RETRY_SECONDS", rng.choice([0, 100]))
    flags, (index, shards) = ["--temperature", "5", "--seed", "1"], rng.choice([(0, 1), (0, 1), (1, 2), (2, 3)])
    expected = run(lines(*({"id": n, "prompt": "one"} for n in range(24))), *flags)
    (tmp_path / "job").mkdir()
    world = World(tmp_path / "job", rng)
    command = ["generate", str(model), str(world.source), str(world.target), "--max-new-tokens", "5", *flags]
    command += ["--shard", f"{index}/{shards}"]

    def sometimes_short_of_memory(batch, given):
        return batch.failed(given.number, "does not fit") if rng.random() < 0.4 else make(batch, given)

    for fault in rng.choices(list(CAUSES), k=8):
        before, status, own = (
            world.finished(),
            None,
            rng.choice([[], ["--retry-errors"], ["--retry-errors", "--overwrite"]]),
        )
        with mock.patch.object(RowBatch, "make", sometimes_short_of_memory), world.suffering(fault):
            status = main(command + own)
        said = capsys.readouterr().err
        assert before <= world.finished(), (fault, said)
        if status == 0:
            rows = [json.loads(line) for line in world.target.read_bytes().splitlines() if line]
            assert [row["id"] for row in rows] == list(range(world.count))[index::shards], fault
        elif status is not None:
            assert status == 2 and any(cause in said for cause in (*CAUSES[fault], "every row has failed")), (
                fault,
                said,
            )
        world.save_input()
    assert main([*command, "--retry-errors"]) == 0
    rows = [json.loads(line) for line in world.target.read_bytes().splitlines() if line]
    assert rows == expected[: world.count][index::shards]


@pytest.mark.parametrize("fault", ["replaced output", "full disk"])
def test_a_fault_at_each_line_of_a_retry_and_a_resume(fault, model, tmp_path, capsys, monkeypatch):
    """Some of these moments last for one line, which the drawn faults seldom hit."""
    session, make = Session(str(model)), RowBatch.make
    monkeypatch.setattr(generate, "load_session", lambda *_, **__: session)
    (tmp_path / "job").mkdir()
    world = World(tmp_path / "job", random.Random(0))
    command = ["generate", str(model), str(world.source), str(world.target), "--max-new-tokens", "1", "--retry-errors"]

    def first_fails(batch, given):
        return make(batch, given) if given.number else batch.failed(0, "does not fit")

    with mock.patch.object(RowBatch, "make", first_fails):
        main(command)
    half_done = b"".join(world.target.read_bytes().splitlines(keepends=True)[:-1])
    assert main(command) == 0
    expected = world.target.read_bytes()
    for line in itertools.count():
        world.target.write_bytes(half_done)
        with mock.patch.object(world, "strike", wraps=world.strike) as strike, world.suffering(fault, line):
            status = main(command)
        said = capsys.readouterr().err
        assert status == 0 or any(cause in said for cause in CAUSES[fault]), (line, said)
        assert main(command) == 0 and world.target.read_bytes() == expected, line
        if not strike.called:
            break
    assert line > 20


def test_an_output_of_blank_lines_is_empty(run, tmp_path):
    (tmp_path / "out.jsonl").write_text("\n \n")
    assert [row["id"] for row in run(lines(*({"id": n, "prompt": "one"} for n in range(10))))] == list(range(10))
