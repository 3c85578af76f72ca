"""The recurrences that have kernels, in plain PyTorch. Each takes rows of one sequence, and updates its state."""

import torch
from torch import Tensor

L2_EPS = 1e-6


def convolve(state: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    inputs, taps = torch.cat([state, x]), len(state)
    state.copy_(inputs[-taps:])
    return (inputs[1:].unfold(0, taps, 1) * weight.view(-1, taps)).sum(-1) + (0 if bias is None else bias)


def delta_rule(state: Tensor, query: Tensor, key: Tensor, value: Tensor, log_decay: Tensor, beta: Tensor) -> Tensor:
    """Each head's `[key, value]` matrix decays, and then moves what it recalls for the key towards the value.

    Queries and keys are scaled to unit length, and each of their heads serves several consecutive ones of the values.
    """
    heads, key_dim, _ = state.shape

    def unit(rows: Tensor) -> Tensor:
        rows = rows.view(len(rows), -1, key_dim)
        rows = rows * torch.rsqrt(rows.square().sum(-1, keepdim=True) + L2_EPS)
        return rows.repeat_interleave(heads // rows.shape[1], dim=1)[..., None]

    outputs = []
    for q, k, v, decay, rate in zip(unit(query), unit(key), value, log_decay.exp(), beta, strict=True):
        state *= decay[:, None, None]
        state += k * ((v.view(heads, -1) - (state * k).sum(1)) * rate[:, None])[:, None]
        outputs.append((state * q).sum(1).flatten() * key_dim**-0.5)
    return torch.stack(outputs)
