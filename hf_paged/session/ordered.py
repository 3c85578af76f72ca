"""Completes rows in their order: in the continuous batch, or else in padded batches through `model.generate`."""

import functools
from collections import defaultdict, deque
from collections.abc import Generator, Iterable
from contextlib import closing

from hf_paged.patches.generate.in_order import in_order
from hf_paged.patches.generate.progress import Progress
from hf_paged.patches.generate.submission import Submission
from hf_paged.patches.generate.submitter import Submitter
from hf_paged.patches.generate.tasks import Result, Signal, Task
from hf_paged.session.fallback import PaddedBatches
from hf_paged.session.row import Row

LOOK_AHEAD = 16  # times the rows that may run at once. So a long row does not leave the engine idle behind it


def complete_in_order(submitter: Submitter, rows: Iterable[Row], total: int, window: int | None) -> Task[Row]:
    """Rows that need a slower route run together at the end, or whenever `window` rows wait."""
    waiting: deque[Row] = deque()
    calls = ((row, functools.partial(_submit, submitter, row)) for row in rows)
    with (
        Progress(submitter.runtime, total, "prompt") as progress,
        closing(in_order(submitter, calls, progress, False, LOOK_AHEAD)) as items,
    ):
        for item in items:
            if not isinstance(item, Result):
                yield item
                continue
            row, submission, error = item.value
            if error is not None:
                raise error
            if submission is not None:
                _collect(row, submission)
            elif row.is_done:
                submitter.count_finished(1)
            waiting.append(row)
            if len(waiting) == window:
                yield from _complete_others(submitter, waiting, progress)
            while waiting and waiting[0].is_done:
                yield Result(waiting.popleft())
        yield from _complete_others(submitter, waiting, progress)
        yield from map(Result, waiting)


def _submit(submitter: Submitter, row: Row) -> Submission | None:
    try:
        return None if row.is_done else row.submit(submitter)
    except Exception as error:
        row.fail(error)
        return None


def _collect(row: Row, submission: Submission) -> None:
    try:
        samples = submission.samples()
    except Exception as error:
        row.fail(error)
    else:
        row.finish(samples)


def _complete_others(submitter: Submitter, rows: Iterable[Row], progress: Progress) -> Generator[Signal, None, None]:
    alike = defaultdict(list)
    for row in rows:
        if not row.is_done:
            alike[id(row.params.call), row.max_new_tokens].append(row)
    if alike:
        yield Signal.WILL_BLOCK
    for own in alike.values():
        PaddedBatches(submitter, own).complete(progress)
