"""From a padded batch to rows."""

import torch
from torch import Tensor


def token_mask(attention_mask: Tensor | None, rows: int, width: int) -> Tensor:
    if attention_mask is None:
        return torch.ones(rows, width, dtype=torch.bool, device="cpu")
    return attention_mask.cpu() != 0


def padded_positions(mask: Tensor) -> Tensor:
    return (mask.cumsum(1) - 1).masked_fill(~mask, 0)


def unpad(input_ids: Tensor, mask: Tensor) -> list[list[int]]:
    ids, keep = input_ids.cpu().numpy(), mask.numpy()
    return [row[columns].tolist() for row, columns in zip(ids, keep, strict=True)]
