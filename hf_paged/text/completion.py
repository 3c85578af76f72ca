"""Completes rows: in the continuous batch, or else in padded batches through `model.generate`."""

import functools
from collections import defaultdict, deque
from collections.abc import Generator, Iterable
from contextlib import closing

from hf_paged.engine.engine import Handle
from hf_paged.patches.generate.batching import Client, in_order
from hf_paged.patches.generate.continuous import ContinuousCall
from hf_paged.patches.generate.progress import Progress
from hf_paged.patches.runtime import PreparedModel
from hf_paged.text.padded import PaddedBatches
from hf_paged.text.rows import MAX_REMEMBERED, Row
from hf_paged.text.tasks import Signal

LOOK_AHEAD = 16  # times the rows that may run at once. So a long row does not leave the engine idle behind it


def complete_rows(
    client: Client, rows: Iterable[Row], total: int, window: int | None = None
) -> Generator[Handle | Signal | Row, None, None]:
    """Generate for each row, as part of a task, and yield each in its order once it is done.

    Rows that need a slower route run together at the end, or whenever `window` rows wait.
    """
    waiting: deque[Row] = deque()
    refused: dict[int, object] = {}
    calls = ((row, functools.partial(_submit, client, row, refused)) for row in rows)
    with (
        Progress(client.runtime, total, "prompt") as progress,
        closing(in_order(client, calls, False, LOOK_AHEAD)) as items,
    ):
        for item in items:
            if item is None or isinstance(item, Handle):
                yield item or Signal.PAUSE
                if item:
                    client.show(progress)
                continue
            if item.error is not None:
                raise item.error
            if item.call is not None:
                _collect(item.key, item.call)
            elif item.key.is_done:
                client.count_finished(1)
            waiting.append(item.key)
            if len(waiting) == window:
                yield from _complete_others(client, waiting, progress)
            while waiting and waiting[0].is_done:
                yield waiting.popleft()
        yield from _complete_others(client, waiting, progress)
        yield from waiting


def _submit(client: Client, row: Row, refused: dict[int, object]) -> ContinuousCall | None:
    """`refused` has the arguments of earlier rows that could not be submitted, whatever their prompt."""
    is_plain = row.extras is None and isinstance(row.prompt, list)
    if row.is_done or (is_plain and id(row.arguments) in refused):
        return None
    try:
        call = client.submit(row.inputs() | row.arguments, row.extras)
    except Exception as error:
        row.fail(error)
        return None
    if call is None and is_plain and len(refused) < MAX_REMEMBERED:
        prepared = client.prepared(may_mix=False)
        if not (isinstance(prepared, PreparedModel) and prepared.packed.limits):
            refused[id(row.arguments)] = row.arguments
    return call


def _collect(row: Row, call: ContinuousCall) -> None:
    try:
        samples = call.samples()
    except Exception as error:
        row.fail(error)
    else:
        row.finish(samples)


def _complete_others(client: Client, rows: Iterable[Row], progress: Progress) -> Generator[Signal, None, None]:
    alike = defaultdict(list)
    for row in rows:
        if not row.is_done:
            alike[id(row.arguments)].append(row)
    if alike:
        yield Signal.WILL_BLOCK
    for own in alike.values():
        PaddedBatches(client, own).complete(progress)
