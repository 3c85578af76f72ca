"""Attention by PyTorch's SDPA, for a layer that the Triton attention kernel cannot serve. It keeps CUDA graphs.

A graph cannot hold the reference, which plans on the host. So a small decode step copies every row's KV out to the
width of its table, with a kernel that finds the pool as the others do.
"""

import functools

import torch
from torch import Tensor

from hf_paged.kernels.interface import Batch, CheckedStep, LayerKV, LayerSpec, Scoring
from hf_paged.kernels.reference import ReferenceBackend, attend_from_one_token, whole_keys
from hf_paged.kernels.triton.backend import TritonBackend
from hf_paged.kernels.triton.launcher import Launcher
from hf_paged.kernels.triton.pool import Layout, addresses_of, gather_kernel
from hf_paged.kernels.triton.runtime import ELEMENTS_PER_PROGRAM, ceil_div, padded

MIN_GRAPH_CONTEXT = 256
MAX_GRAPH_KEYS = 1 << 16  # of all rows. To copy more takes longer than the host does, and the reference pads less


class SdpaBackend(TritonBackend):
    name = "sdpa"

    def why_unsupported(self, spec: LayerSpec) -> str | None:
        return self.why_no_kernels(spec)

    def graph_context(self, spec: LayerSpec, num_rows: int, context_len: int, is_decode: bool) -> int:
        context = padded(context_len, MIN_GRAPH_CONTEXT)
        return context if is_decode and num_rows * context <= MAX_GRAPH_KEYS else 0

    def self_check_steps(self, spec: LayerSpec, block_size: int) -> list[CheckedStep]:
        return [CheckedStep(self, [(5, 40), (1, 35)]), CheckedStep(self, [(1, 18), (1, 400)])]

    def attend(self, query: Tensor, kv: LayerKV, batch: Batch, scoring: Scoring) -> Tensor:
        if batch.host is not None or batch.max_query_len > 1:
            return ReferenceBackend().attend(query, kv, batch, scoring)
        pool, (rows, width) = Layout.of(kv, query), batch.block_tables.shape
        length = width * pool.block_size
        key = "visible keys", scoring.window, query.dtype
        if key not in batch.plans:
            distances = batch.context_lens.clamp_min(1)[:, None] - 1 - torch.arange(length, device=query.device)
            hidden = (distances < 0) | (distances >= (scoring.window or length))
            bias = torch.zeros_like(hidden, dtype=query.dtype).masked_fill_(hidden, -torch.inf)
            places = torch.arange(length, device=query.device) % pool.block_size
            slots = batch.block_tables.repeat_interleave(pool.block_size, 1) * pool.block_size + places
            batch.plans[key] = bias[:, None, None], slots.masked_fill_(hidden | (batch.context_lens[:, None] == 0), -1)
        bias, slots = batch.plans[key]
        keys, values = (query.new_empty(rows, pool.kv_heads, length, dim) for dim in (pool.key_dim, pool.value_dim))
        launcher, tile_keys = _gather(pool)
        grid = ceil_div(length, tile_keys), pool.kv_heads, rows
        launcher(grid, addresses=addresses_of(kv), key=keys, value=values, slots=slots, length=length)
        with torch.autocast(query.device.type, enabled=False):
            return attend_from_one_token(query[:, None], whole_keys(query, keys, values), values, bias, scoring)[
                :, 0
            ].contiguous()


@functools.cache
def _gather(pool: Layout) -> tuple[Launcher, int]:
    width = padded(max(pool.key_dim, pool.value_dim))
    tile_keys = ceil_div(ELEMENTS_PER_PROGRAM, width)
    return Launcher(gather_kernel, pool.device, **pool.constants, WIDTH=width, TILE_KEYS=tile_keys), tile_keys
