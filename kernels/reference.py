"""Paged attention in plain PyTorch, for any device and dtype: the fallback where no tuned backend runs.

Sequences of like size are gathered into a padded batch for SDPA, so the number of operations does not grow with the
rows. That copies their KV once a step, as a `DynamicCache` does when it appends.
"""

import math
from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import dropout, scaled_dot_product_attention

from hf_paged.kernels.interface import Backend, Batch, LayerKV, Scoring

# In pairs of a query and a key. Each gathered key also counts as this many queries.
KEY_COST = 16
GROUP_COST = {"cpu": 1 << 12}  # the padding that is as dear as one more group's operations
GROUP_COST_ELSEWHERE = 1 << 18
MAX_GROUP = {"cpu": 1 << 17}  # so that a gathered group stays in the cache
MAX_GROUP_ELSEWHERE = 1 << 21


class Extent(NamedTuple):
    """What one sequence reads."""

    new: int
    seen: int  # the last tokens of its context that any of its queries can see
    row: int
    start: int  # among the packed tokens
    length: int


class Group:
    """Sequences that attend in one call. Padding repeats a real query or key, so no unused slot is ever read."""

    def __init__(self, extents: list[Extent], batch: Batch, window: int | None, dtype: torch.dtype) -> None:
        device, size = batch.slots.device, batch.block_size
        self.num_queries, num_keys = max(e.new for e in extents), max(e.seen for e in extents)
        host = torch.tensor(extents, device="cpu", pin_memory=device.type == "cuda")
        new, seen, rows, starts, lengths = host.to(device, non_blocking=device.type == "cuda").T[:, :, None]
        offsets = torch.arange(self.num_queries, device=device).minimum(new - 1)
        self.tokens = (starts + offsets).flatten()
        places = lengths - seen + torch.arange(num_keys, device=device)
        real = places.minimum(lengths - 1)
        self.blocks, self.offsets = batch.block_tables[rows, real // size].long(), real % size
        self._indices: dict[tuple[int, ...], Tensor] = {}

        is_even = all((e.new, e.seen) == (self.num_queries, num_keys) for e in extents)
        self.is_causal = is_even and 1 < self.num_queries == num_keys <= (window or num_keys)
        self.sees_all = is_even and self.num_queries == 1
        self._positions, self._places = lengths - new + offsets, places
        self._window, self._dtype = window, dtype

    @cached_property
    def bias(self) -> Tensor:
        """`[sequence, 1, query, key]`"""
        positions, places = self._positions[:, None, :, None], self._places[:, None, None, :]
        hidden = places > positions
        if self._window:
            hidden |= places <= positions - self._window
        return torch.zeros_like(hidden, dtype=self._dtype).masked_fill_(hidden, -torch.inf)

    def gather(self, pool: Tensor, repeats: int) -> Tensor:
        """From `[block, head, token, dim]` to `[sequence, head * repeats, token, dim]`, in one copy."""
        num_blocks, heads, size, dim = pool.shape
        unit = math.gcd(pool.stride(0), dim)
        key = pool.stride(0), heads, dim, repeats
        if key not in self._indices:
            own = torch.arange(heads * repeats, device=pool.device)[:, None] // repeats * size
            starts = self.blocks[:, None] * pool.stride(0) + (own + self.offsets[:, None]) * dim
            self._indices[key] = starts // unit
        last = ((num_blocks - 1) * pool.stride(0) + (heads * size - 1) * dim) // unit
        indices = self._indices[key]
        return pool.as_strided((last + 1, dim), (unit, 1)).index_select(0, indices.flatten()).view(*indices.shape, dim)


class ReferenceBackend(Backend):
    name = "reference"
    drops_out = True

    def attend(self, query: Tensor, kv: LayerKV, batch: Batch, scoring: Scoring) -> Tensor:
        key = "gathered groups", scoring.window, query.dtype
        if key not in batch.plans:
            batch.plans[key] = [Group(e, batch, scoring.window, query.dtype) for e in _grouped(batch, scoring.window)]
        output = query.new_zeros(*query.shape[:2], kv.values.shape[-1])
        with torch.autocast(query.device.type, enabled=False):
            for group in batch.plans[key]:
                queries = query.index_select(0, group.tokens).unflatten(0, (-1, group.num_queries))
                output.index_copy_(0, group.tokens, _attend(queries, kv, group, scoring).flatten(0, 1))
        return output


def _grouped(batch: Batch, window: int | None) -> Iterator[list[Extent]]:
    """Longest first, a sequence joins the last group unless its padding there would cost more than a new one."""
    host, kind = batch.host or batch, batch.slots.device.type
    starts, extents = host.query_starts.tolist(), []
    for row, length in enumerate(host.context_lens.tolist()):
        new = starts[row + 1] - starts[row]
        if new and length:
            extents.append(Extent(new, min(length, (window or length) + new - 1), row, starts[row], length))
    group: list[Extent] = []
    widest = useful = 0
    for extent in sorted(extents, reverse=True):
        own = (extent.new + KEY_COST) * extent.seen
        if group:
            padded = (len(group) + 1) * (group[0].new + KEY_COST) * max(widest, extent.seen)
            is_wasteful = padded - useful - own > GROUP_COST.get(kind, GROUP_COST_ELSEWHERE)
            if is_wasteful or padded > MAX_GROUP.get(kind, MAX_GROUP_ELSEWHERE):
                yield group
                group, widest, useful = [], 0, 0
        group.append(extent)
        widest, useful = max(widest, extent.seen), useful + own
    if group:
        yield group


def _attend(queries: Tensor, kv: LayerKV, group: Group, scoring: Scoring) -> Tensor:
    """Take and return `[sequence, token, head, dim]`."""
    new, heads, kv_heads = queries.shape[1], queries.shape[2], kv.keys.shape[1]
    repeats = 1 if new == 1 or _needs_weights(scoring) else heads // kv_heads
    keys, values = group.gather(kv.keys, repeats), group.gather(kv.values, repeats)
    if kv.scales is not None:
        scales = kv.scales[group.blocks, :, :, group.offsets].repeat_interleave(repeats, 2).transpose(1, 2)
        keys, values = (keys * scales[..., :1]).to(queries.dtype), (values * scales[..., 1:]).to(queries.dtype)
    keys = whole_keys(queries, keys, values)
    if _needs_weights(scoring):
        return _weigh_values(queries, keys, values, group.bias, scoring)
    if new == 1:
        return attend_from_one_token(queries, keys, values, None if group.sees_all else group.bias, scoring)
    bias = None if group.is_causal else group.bias
    return scaled_dot_product_attention(
        queries.transpose(1, 2), keys, values, bias, is_causal=group.is_causal, scale=scoring.scale
    ).transpose(1, 2)


def whole_keys(queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
    """The key of a latent layer goes on with its value."""
    return torch.cat([keys, values], -1) if queries.shape[-1] > keys.shape[-1] else keys


def attend_from_one_token(
    queries: Tensor, keys: Tensor, values: Tensor, bias: Tensor | None, scoring: Scoring
) -> Tensor:
    """The query heads of one KV head become rows, so its keys are read once for all of them."""
    if bias is not None and _needs_weights(scoring):
        return _weigh_values(queries, keys, values, bias, scoring)
    count, _, heads, dim = queries.shape
    rows = queries.reshape(count, keys.shape[1], -1, dim)
    return scaled_dot_product_attention(rows, keys, values, bias, scale=scoring.scale).reshape(count, 1, heads, -1)


def _needs_weights(scoring: Scoring) -> bool:
    """SDPA has no cap and no sinks, and dropout only on some devices."""
    return bool(scoring.softcap or scoring.sinks is not None or scoring.dropout)


def _weigh_values(queries: Tensor, keys: Tensor, values: Tensor, bias: Tensor, scoring: Scoring) -> Tensor:
    """Attention written out, for `[sequence, token, head, dim]` queries and `[sequence, head, token, dim]` KV."""
    exact = torch.promote_types(queries.dtype, torch.float32)
    grouped = queries.to(exact).unflatten(2, (keys.shape[1], -1))
    scores = torch.einsum("sqhgd,shkd->shgqk", grouped, keys.to(exact)) * scoring.scale
    if scoring.softcap:
        scores = torch.tanh(scores / scoring.softcap) * scoring.softcap
    scores = scores + bias[:, None]
    if scoring.sinks is not None:
        sinks = scoring.sinks.to(exact).view(keys.shape[1], -1, 1, 1)
        scores = torch.cat([scores, sinks.expand(*scores.shape[:4], 1)], dim=-1)
    weights = dropout(scores.softmax(dim=-1)[..., : keys.shape[2]], scoring.dropout)
    return torch.einsum("shgqk,shkd->sqhgd", weights, values.to(exact)).flatten(2, 3).to(queries.dtype)


def dense_attention(query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> Tensor:
    """The oracle: attention for one sequence whose queries are its last tokens. All are `[tokens, heads, dim]`."""
    places = torch.arange(len(key), device=key.device)
    distances = places[len(key) - len(query) :, None] - places
    hidden = (distances < 0) | (distances >= (scoring.window or len(key)))
    bias = query.new_zeros(hidden.shape).masked_fill_(hidden, -torch.inf)
    keys, values = whole_keys(query, key, value).transpose(0, 1)[None], value.transpose(0, 1)[None]
    return _weigh_values(query[None], keys, values, bias[None, None], scoring)[0]
