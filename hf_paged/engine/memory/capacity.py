"""Says whether a sequence can ever fit, and which option to raise if not."""

import sys
from collections import Counter
from dataclasses import dataclass

import torch

from hf_paged.core.blocks import CacheSpec
from hf_paged.core.types import Sequence, SequenceGroup
from hf_paged.engine.memory import budget
from hf_paged.errors import RowCapacityError
from hf_paged.options import Options, format_bytes


@dataclass(frozen=True)
class Capacity:
    spec: CacheSpec
    options: Options
    block_bytes: list[Counter[torch.device]]  # of each layer group, by device

    def refusal(self, row: int, num_tokens: int) -> RowCapacityError | None:
        """Return the error for a prompt that can never fit."""
        if self._is_over_cap(num_tokens) or self._bytes(num_tokens) > (budget.configured_budget() or float("inf")):
            what = (
                f"holds {num_tokens} tokens of its prompt at once"
                if self.spec.kv_budget
                else f"has a prompt of {num_tokens} tokens"
            )
            return RowCapacityError(row, f"{what}, {self._shortfall(num_tokens)}")
        return None

    def would_fit_alone(self, group: SequenceGroup) -> bool:
        """Whether other models are surely what stops a group, so that it is worth waiting for them."""
        num_tokens = sum(map(self._held, group.sequences))
        sizes = self._bytes_by_device(num_tokens).items()
        return not self._is_over_cap(num_tokens) and all(size <= budget.room_alone(device) for device, size in sizes)

    def outgrown(self, row: int, group: SequenceGroup) -> RowCapacityError:
        length, count = max(len(sequence.tokens) for sequence in group.sequences), len(group.sequences)
        what = f"{count} beams of {length} tokens" if count > 1 else f"{length} tokens"
        shortfall = self._shortfall(max(map(self._held, group.sequences)), count)
        return RowCapacityError(
            row, f"has reached {what}, {shortfall}, or lower {'kv_budget' if self.spec.kv_budget else 'max_new_tokens'}"
        )

    def _held(self, sequence: Sequence) -> int:
        """The most tokens that it holds at once on its way to its present length."""
        most = max(
            self.spec.held_of_prompt(sequence.num_prompt_tokens),
            (self.spec.kv_budget or sys.maxsize) + self.spec.block_size,
        )
        return min(len(sequence.tokens), most)

    def _bytes(self, num_tokens: int) -> int:
        """On the fullest device."""
        return max(self._bytes_by_device(num_tokens).values())

    def _bytes_by_device(self, num_tokens: int) -> Counter[torch.device]:
        total: Counter[torch.device] = Counter()
        for count, unit in zip(self.spec.min_blocks(num_tokens), self.block_bytes, strict=True):
            total.update({device: size * count for device, size in unit.items()})
        return total

    def _is_over_cap(self, num_tokens: int) -> bool:
        blocks, most = sum(self.spec.min_blocks(num_tokens)), self.options.max_bytes
        return blocks > (self.spec.max_blocks or blocks) or (most is not None and self._bytes(num_tokens) > most)

    def _shortfall(self, num_tokens: int, count: int = 1) -> str:
        blocks, size = sum(self.spec.min_blocks(num_tokens)) * count, format_bytes(self._bytes(num_tokens) * count)
        need = f"{'up to ' if count > 1 else ''}{blocks} blocks of {self.spec.block_size} ({size})"
        return f"which takes {need}, but {describe_limit(self.options)}"


def describe_limit(options: Options) -> str:
    if options.num_blocks is not None:
        return f"num_blocks={options.num_blocks}. Raise num_blocks"
    shared = budget.configured_budget()
    if options.max_bytes is not None and options.max_bytes <= (shared or options.max_bytes):
        return f"max_kv_memory is {format_bytes(options.max_bytes)}. Raise max_kv_memory"
    if shared is not None:
        return f"HF_PAGED_MEMORY is {format_bytes(shared)}. Raise HF_PAGED_MEMORY"
    return "the device cannot spare that much. Free some memory"
