"""Finds out how the own `generate` of a model that is not on the kernels bears a batch."""

from contextlib import suppress
from enum import IntEnum, auto
from typing import Any

import torch
from transformers import PreTrainedModel

from hf_paged.patches.model.dropout import without_dropout
from hf_paged.patches.model.tokens import input_device, ordinary_tokens
from hf_paged.patches.model.view import leaving_no_trace, without_hooks
from hf_paged.patches.probe.probe import (
    LENGTHS,
    NUM_STEPS,
    TOLERANCE,
    TOLERANCE_FP32,
    generate_briefly,
    precision,
    relative_error,
)
from hf_paged.patches.probe.rehearsal import Sandbox, scratch_copy


class Batching(IntEnum):
    """Which rows can share a batch of the model's own `generate`, and get the logits that each gets alone."""

    ONE_ROW = auto()
    EQUAL_LENGTHS = auto()
    PADDED = auto()


def try_batching(model: PreTrainedModel) -> Batching:
    """Compare a row alone with the same row beside another, and then with padding."""
    view = scratch_copy(without_hooks(model), None)
    with leaving_no_trace(view), without_dropout(view):
        ids = ordinary_tokens(model, 2 * max(LENGTHS)).view(2, -1).to(input_device(model))
        mask, start = torch.ones_like(ids), max(LENGTHS) - min(LENGTHS)
        mask[1, :start] = 0
        best = Batching.ONE_ROW
        with suppress(Exception), Sandbox(view):  # a batch that fails is one that the model cannot take
            alone = generate_briefly(view, {"input_ids": ids[1:, start:], "attention_mask": mask[1:, start:]})
            for batching, first in ((Batching.EQUAL_LENGTHS, start), (Batching.PADDED, 0)):
                together = generate_briefly(view, {"input_ids": ids[:, first:], "attention_mask": mask[:, first:]})
                if not _last_rows_agree(together, alone, precision(view)):
                    break
                best = batching
    return best


def _last_rows_agree(first: Any, second: Any, dtype: torch.dtype) -> bool:
    # A near tie may have made them choose different tokens, so a step counts only up to there.
    same = (first.sequences[-1, -NUM_STEPS:] == second.sequences[-1, -NUM_STEPS:]).cumprod(0)
    actual, expected = (torch.stack(output.logits[: 1 + int(same.sum())])[:, -1] for output in (first, second))
    return float(relative_error(actual, expected, dtype in TOLERANCE).max()) <= TOLERANCE.get(dtype, TOLERANCE_FP32)
