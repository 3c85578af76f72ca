"""Completes rows of tokens: in the continuous batch, or else in padded batches through `model.generate`."""

from collections.abc import Generator
from contextlib import closing
from itertools import takewhile
from typing import Any

import torch

from hf_paged.engine.engine import Handle
from hf_paged.errors import RowError
from hf_paged.patches.generate.batching import Client, in_order
from hf_paged.patches.generate.progress import Progress
from hf_paged.patches.route import prepare_model
from hf_paged.patches.runtime import PreparedModel
from hf_paged.text.padded import PaddedBatches, Row
from hf_paged.text.tasks import Signal


def complete_rows(
    client: Client, rows: list[Row], settings: dict[str, Any]
) -> Generator[Handle | Signal, None, list[list[list[int]]]]:
    """Generate for each row, as part of a task. Return the generated tokens of each row's samples."""
    runtime, outputs = client.runtime, dict[int, list[list[int]]]()
    prepared = prepare_model(runtime)
    if isinstance(prepared, PreparedModel):
        prepared.engine.check_rows(
            prepared.packed, [row if isinstance(row, list) else [] for row in rows]
        )  # before any work is done
    # The rows have the same settings, so only their lengths and their images can give them different routes.
    is_mixed = len({isinstance(row, list) for row in rows}) > 1
    rows_differ = isinstance(prepared, PreparedModel) and (is_mixed or bool(prepared.packed.limits))
    calls = takewhile(
        lambda _: rows_differ or not client.has_refused,
        ((number, one_row(row) | settings) for number, row in enumerate(rows)),
    )
    with Progress(runtime, len(rows), "prompt") as progress:
        with closing(in_order(client, calls)) as items:
            for item in items:
                if item is None:
                    yield Signal.PAUSE
                    continue
                if isinstance(item, Handle):
                    yield item
                    client.show(progress)
                    continue
                try:
                    if item.error is not None:
                        raise item.error
                    if item.call is not None:
                        outputs[item.key] = item.call.new_tokens()
                except RowError as error:
                    raise type(error)(item.key, error.detail) from None
        if others := [number for number in range(len(rows)) if number not in outputs]:
            yield Signal.WILL_BLOCK
            outputs.update(PaddedBatches(client, rows, settings).complete(others, progress))
    return [outputs[number] for number in range(len(rows))]


def one_row(prompt: Row, device: torch.device | str = "cpu") -> dict[str, Any]:
    if not isinstance(prompt, list):
        return prompt.inputs(device)
    input_ids = torch.tensor([prompt], device=device)
    return {"input_ids": input_ids, "attention_mask": torch.ones_like(input_ids)}
