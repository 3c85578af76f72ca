"""Paged attention through compiled FlexAttention.

FlexAttention sees the whole pool as one long sequence of keys. The queries are cut into *tiles*, each a few tokens of
one sequence, and a tile is one entry of its batch. A tile's `BlockMask` lists the physical blocks that it reads, and
its `mask_mod` maps their slots back to positions in the sequence.

Tiles come in two sizes, one token and many. The number of tiles and the size of the pool are dynamic dimensions, and
the window is data, so a layer compiles twice however long it runs.
"""

import sys
from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask, flex_attention

from hf_paged.errors import UnsupportedError
from hf_paged.kernels.interface import Batch, LayerKV, LayerSpec, Scoring, TokenMajorBackend

# (Token, query head) pairs in a tile of many. From 64 on, the CPU kernel may repack the whole pool at every call.
PREFILL_ROWS = 63
MIN_CUDA_SIDE = 16  # on a GPU, FlexAttention multiplies no smaller matrices
MAX_COMPILATIONS = 256  # over all models in the process; PyTorch's own limit of 8 would be spent by four


class Visibility(NamedTuple):
    """What each tile reads. Every tensor has one entry for each tile, and `blocks` stands for the pool's size."""

    whole_counts: Tensor  # [tiles]
    whole_blocks: Tensor  # [tiles, blocks]: first come those that every query sees whole, which need no mask
    edge_counts: Tensor
    edge_blocks: Tensor  # the others
    block_starts: Tensor  # [tiles, blocks]: the position of each physical block's first slot
    first: Tensor  # [tiles, rows]: the first and the last position that each row sees
    last: Tensor


class QueryTiles(NamedTuple):
    tokens: Tensor  # [tiles, tokens in a tile]: indices into the batch; a short tile repeats its last token
    visibility: Visibility


class FlexPlan(NamedTuple):
    tilings: list[QueryTiles]
    unused: tuple[Tensor, Tensor]  # block and offset of the slots that are read along with live ones


class FlexBackend(TokenMajorBackend):
    """Reads a contiguous pool in place. Any other pool gives the same results, but is copied at every call."""

    name = "flex"
    contiguous_pool = True

    def supports(self, spec: LayerSpec) -> bool:
        if spec.dtype not in (torch.float32, torch.float16, torch.bfloat16):
            return False
        if spec.device.type == "cuda":
            return min(spec.key_dim, spec.value_dim) >= MIN_CUDA_SIDE
        has_kernel = torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512") and sys.platform != "darwin"
        return spec.device.type == "cpu" and has_kernel

    def block_shapes(self, spec: LayerSpec, block_size: int) -> tuple[tuple[int, ...], tuple[int, ...]]:
        if spec.device.type == "cuda" and block_size < MIN_CUDA_SIDE:
            raise UnsupportedError(f'backend="flex" needs block_size >= {MIN_CUDA_SIDE} on a GPU, not {block_size}.')
        return super().block_shapes(spec, block_size)

    def attend(self, query: Tensor, kv: LayerKV, batch: Batch, scoring: Scoring) -> Tensor:
        if scoring.sinks is not None:
            raise UnsupportedError('backend="flex" has no attention sinks. Use backend="auto" for this model.')
        if query.device.type == "cpu":
            _require_cpp_compiler()
        num_tokens, heads, _ = query.shape
        num_blocks, _, kv_heads, value_dim = kv.values.shape
        group = heads // kv_heads
        pool = LayerKV(*(part.contiguous().detach() for part in kv))

        # These modes are among the compiler's guards: fixing them keeps the callers' from causing compilations.
        with torch.inference_mode(), torch.autocast(query.device.type, enabled=False):
            name = self.name, group, num_blocks, scoring.window
            if name not in batch.plans:
                batch.plans[name] = _plan(batch, group, num_blocks, scoring.window)
            plan: FlexPlan = batch.plans[name]
            # FlexAttention multiplies masked values by a weight of zero, which does not cancel a NaN. Finite
            # values are kept, because a slot outside this window may be inside another sequence's.
            pool.values[plan.unused] = pool.values[plan.unused].nan_to_num(0.0, 0.0, 0.0)
            results = [_attend_tiles(query, pool, tiles, scoring) for tiles in plan.tilings]
        output = query.new_zeros(num_tokens, heads, value_dim)
        for tiles, result in zip(plan.tilings, results, strict=True):
            output[tiles.tokens] = result
        return output


def _plan(batch: Batch, group: int, num_blocks: int, window: int | None) -> FlexPlan:
    window = window or batch.max_context_len
    prefill_tokens = max(2, PREFILL_ROWS // group)
    # For each size of tile: (sequence, first token, the sequence's last token, a token's position minus its index).
    spans: dict[int, list[tuple[int, int, int, int]]] = {}
    starts = batch.query_starts.tolist()
    for seq, context_len in enumerate(batch.context_lens.tolist()):
        start, end = starts[seq : seq + 2]
        size = 1 if end - start == 1 else prefill_tokens
        if context_len:  # not a padding row
            for token in range(start, end, size):
                spans.setdefault(size, []).append((seq, token, end - 1, context_len - end))

    tilings = []
    for size, tiles in spans.items():
        tiles = tiles * 2 if len(tiles) == 1 else tiles  # a dimension of 1 would be compiled as a case of its own
        seqs, first_token, last_token, shift = torch.tensor(tiles, device=batch.slots.device).unbind(1)
        tokens = torch.minimum(first_token[:, None] + torch.arange(size, device=seqs.device), last_token[:, None])
        last = (tokens + shift[:, None]).repeat_interleave(group, dim=1)
        first = (last - window + 1).clamp(min=0)
        tilings.append(
            QueryTiles(tokens, _visibility(batch.block_tables[seqs], first, last, batch.block_size, num_blocks))
        )
    return FlexPlan(tilings, _unused_slots(batch, window))


def _visibility(tables: Tensor, first: Tensor, last: Tensor, block_size: int, num_blocks: int) -> Visibility:
    starts = torch.arange(tables.shape[1], device=tables.device) * block_size
    ends = starts + block_size - 1
    read = (ends >= first[:, :1]) & (starts <= last[:, -1:])
    # The strict `<` leaves every tile an edge block: the CPU kernel skips a tile that has none.
    whole = (starts >= first[:, -1:]) & (ends < last[:, :1])

    def listed(chosen: Tensor) -> tuple[Tensor, Tensor]:
        tile, column = chosen.nonzero(as_tuple=True)
        blocks = tables.new_zeros(len(tables), num_blocks)
        blocks[tile, chosen.cumsum(1)[tile, column] - 1] = tables[tile, column]
        return chosen.sum(1, dtype=torch.int32), blocks

    tile, column = read.nonzero(as_tuple=True)
    block_starts = tables.new_zeros(len(tables), num_blocks)
    block_starts[tile, tables[tile, column]] = starts[column].int()
    return Visibility(*listed(whole), *listed(read & ~whole), block_starts, first.int(), last.int())


def _unused_slots(batch: Batch, window: int) -> tuple[Tensor, Tensor]:
    """The slots that share a block with each sequence's first visible token or with its last, and lie beyond it."""
    end = batch.context_lens[:, None].long()
    first = (end - batch.query_starts.diff()[:, None] - window + 1).clamp(min=0)
    columns = torch.cat([first, (end - 1).clamp(min=0)], dim=1) // batch.block_size
    positions = columns[..., None] * batch.block_size + torch.arange(batch.block_size, device=end.device)
    unused = ((positions < first[..., None]) | (positions >= end[..., None])) & (end[..., None] > 0)
    seq, side, offsets = unused.nonzero(as_tuple=True)
    return batch.block_tables[seq, columns[seq, side]].long(), offsets


def _attend_tiles(query: Tensor, kv: LayerKV, tiles: QueryTiles, scoring: Scoring) -> Tensor:
    """Return `[tiles, tokens in a tile, heads, value_dim]`."""
    kv_heads = kv.keys.shape[2]
    # The query heads of one KV head become rows, so its keys are read once for all of them.
    rows = query[tiles.tokens].unflatten(2, (kv_heads, -1)).transpose(1, 2).flatten(2, 3)
    rows = rows.clone(memory_format=torch.contiguous_format)
    seen = tiles.visibility
    for tensor in (rows, *kv, *seen):
        torch._dynamo.maybe_mark_dynamic(tensor, 0)
    for tensor in (seen.whole_blocks, seen.edge_blocks, seen.block_starts):
        torch._dynamo.maybe_mark_dynamic(tensor, 1)
    try:
        with torch._dynamo.config.patch(recompile_limit=MAX_COMPILATIONS):
            result = _compiled()(rows, *kv, seen, scoring.scale, scoring.softcap)
    except (MemoryError, torch.OutOfMemoryError):
        raise
    except Exception as error:  # any other type would be taken for a fact about the model, and change the route
        reason = str(getattr(error, "inner_exception", error)).strip().partition("\n")[0]
        raise UnsupportedError(f'backend="flex" failed to compile ({reason}). Use backend="auto".') from error
    return result.unflatten(2, (tiles.tokens.shape[1], -1)).transpose(1, 2).flatten(2, 3)


@cache
def _compiled() -> Callable[..., Tensor]:
    return torch.compile(_paged_flex_attention, fullgraph=True, dynamic=False)


def _paged_flex_attention(
    rows: Tensor, keys: Tensor, values: Tensor, seen: Visibility, scale: float, softcap: float | None
) -> Tensor:
    num_blocks, block_size = keys.shape[:2]
    num_rows = rows.shape[2]
    block_starts, first, last = seen.block_starts, seen.first, seen.last

    def visible(tile: Tensor, head: Tensor, row: Tensor, slot: Tensor) -> Tensor:
        position = block_starts[tile, slot // block_size] + slot % block_size
        return (position >= first[tile, row]) & (position <= last[tile, row])

    def capped(score: Tensor, tile: Tensor, head: Tensor, row: Tensor, slot: Tensor) -> Tensor:
        return torch.tanh(score / softcap) * softcap if softcap else score

    row_tile = max(MIN_CUDA_SIDE, 1 << (num_rows - 1).bit_length())
    mask = BlockMask.from_kv_blocks(
        seen.edge_counts[:, None, None],
        seen.edge_blocks[:, None, None],
        seen.whole_counts[:, None, None],
        seen.whole_blocks[:, None, None],
        BLOCK_SIZE=(row_tile, block_size),
        mask_mod=visible,
        seq_lengths=(num_rows, num_blocks * block_size),
        compute_q_blocks=False,
    )
    # The GPU kernel's own tiles must divide the mask's.
    options: Any = {"BLOCK_M": min(row_tile, 64), "BLOCK_N": min(block_size, 32), "BACKEND": "TRITON"}
    keys, values = (pool.flatten(0, 1).transpose(0, 1)[None] for pool in (keys, values))
    return flex_attention(rows, keys, values, capped, mask, scale, kernel_options=options if rows.is_cuda else None)


@cache
def _require_cpp_compiler() -> None:
    from torch._inductor.cpp_builder import get_cpp_compiler

    try:
        get_cpp_compiler()
    except RuntimeError as error:
        raise UnsupportedError(
            'backend="flex" compiles C++ at run time, and no C++ compiler was found. Install one (for example '
            '`apt install g++`) or name it in the CXX environment variable, or use backend="auto", which needs none.'
        ) from error
