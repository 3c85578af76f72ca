"""Runs paged attention and the choice of tokens on the CPU: checks the tensors, and launches a kernel."""

from ctypes import addressof
from dataclasses import replace
from functools import lru_cache, partial

import torch
from torch import Tensor

from hf_paged.kernels.cpu.attention_tasks import AttentionTasks
from hf_paged.kernels.cpu.launch import Workspace, address, alias, alias_pool, in_memory, padded
from hf_paged.kernels.cpu.native import args
from hf_paged.kernels.cpu.sampling import choose
from hf_paged.kernels.cpu.slots import StateSlots, TokenSlots
from hf_paged.kernels.cpu.threads import num_threads
from hf_paged.kernels.cpu.toolchain import library
from hf_paged.kernels.cpu.toolchain.loader import Library
from hf_paged.kernels.interface import Backend, Batch, LayerKV, LayerSpec, SamplingKernel, Scoring, draw_seed

NO_WINDOW = 2**31 - 1
MIN_PARALLEL_WRITE = 16  # tokens


class CpuBackend(Backend):
    """Writes and attends to KV whose keys have the token last: a vector holds one feature of neighbouring tokens."""

    name = "cpu"
    drops_out = advances = True

    def __init__(self, target: library.Target | None = None) -> None:
        self.target = target or library.host()

    def supports(self, spec: LayerSpec) -> bool:
        return spec.device.type == "cpu" and self.target.supports(spec.dtype)

    def advance(self, batch: Batch) -> bool:
        for key, plan in list(batch.plans.items()):
            if not isinstance(plan, TokenSlots | AttentionTasks | StateSlots):
                del batch.plans[key]
            elif not plan.advance(batch):
                return False
        return True

    def block_shapes(self, spec: LayerSpec, block_size: int) -> tuple[tuple[int, ...], tuple[int, ...]]:
        return (spec.num_kv_heads, spec.key_dim, block_size), (spec.num_kv_heads, block_size, spec.value_dim)

    def by_token(self, kv: LayerKV) -> LayerKV:
        return LayerKV(kv.keys.permute(0, 3, 1, 2), kv.values.transpose(1, 2), kv.scales_by_token)

    def write(self, kv: LayerKV, key: Tensor, value: Tensor, batch: Batch) -> None:
        kv = alias_pool(kv)
        key = alias(key)
        value = alias(value)
        pool = describe_pool(kv, batch, key.dtype)
        slots = find_slots(kv, batch).slots
        tokens = len(slots)
        key = _checked(key, (tokens, pool.heads, pool.key_dim), key.dtype)
        value = _checked(value, (tokens, pool.heads, pool.value_dim), key.dtype)
        threads = num_threads() if tokens >= MIN_PARALLEL_WRITE else 1
        space = Workspace(threads, padded(pool.key_dim) + padded(pool.value_dim))
        sources = _heads(key), _heads(value), slots.buffer_info()[0]
        write_args = args.WriteArgs(space.team, addressof(pool), *sources, tokens)
        space.run(pool_kernels(self.target, key.dtype, kv.scales is not None).write, addressof(write_args))

    def attend(self, query: Tensor, kv: LayerKV, batch: Batch, scoring: Scoring) -> Tensor:
        kv = alias_pool(kv)
        query = alias(query)
        pool = describe_pool(kv, batch, query.dtype)
        threads = num_threads()
        tokens, heads, width = query.shape
        is_latent = width > pool.key_dim
        group = heads // pool.heads
        sinks = _float32_sinks(scoring, heads)
        query = _checked(query, (tokens, group * pool.heads, pool.key_dim + is_latent * pool.value_dim), query.dtype)
        schedule = find_schedule(kv, batch, scoring, tokens, group, threads)
        output = query.new_empty(tokens, heads, pool.value_dim)
        if schedule.num_tokens < tokens:
            output[schedule.num_tokens :] = 0
        space = Workspace(threads, *attention_scratch(pool, schedule, group, is_latent))
        attend_args = args.AttendArgs(
            space.team,
            addressof(pool),
            addressof(schedule.plan),
            _heads(query),
            group,
            **scoring_fields(scoring),
            sinks=address(sinks),
            parts=space.buffers[0],
            output=address(output),
            seed=draw_seed() if scoring.dropout else 0,
            is_latent=is_latent,
        )
        space.run(pool_kernels(self.target, query.dtype, kv.scales is not None).attend, addressof(attend_args))
        return output

    def sampling_kernel(self, dtype: torch.dtype) -> SamplingKernel:
        return partial(choose, library.load(self.target, dtype).choose, dtype)


def pool_kernels(target: library.Target, dtype: torch.dtype, is_int8: bool) -> Library:
    return library.load(replace(target, format="int8") if is_int8 else target, dtype)


def describe_pool(kv: LayerKV, batch: Batch, dtype: torch.dtype) -> args.KVPool:
    """Check a pool and return its struct. `kv` holds aliases, which the caller keeps while it uses the struct."""
    keys, values, scales = kv.keys, kv.values, kv.scales
    dtype = dtype if scales is None else torch.int8
    if keys.dtype != dtype or values.dtype != dtype or not all(map(in_memory, kv)):
        raise ValueError(f"Expected a pool of {dtype} on the CPU, not of {keys.dtype} on {keys.device}.")
    layout = _pool_layout(keys.shape, keys.stride(), values.shape, values.stride(), batch.block_size)
    if scales is None:
        return args.KVPool(address(keys), address(values), *layout)
    shape = *keys.shape[:2], 2, batch.block_size
    if (scales.shape, scales.dtype) != (shape, torch.float32) or not _has_contiguous_blocks(
        scales.shape, scales.stride()
    ):
        raise ValueError(
            f"Expected float32 scales of {shape} in contiguous blocks, not {scales.shape}, {scales.dtype}."
        )
    return args.KVPool(address(keys), address(values), *layout, address(scales), scales.stride(0))


@lru_cache(64)  # most layers are alike
def _pool_layout(
    keys: torch.Size, key_strides: tuple[int, ...], values: torch.Size, value_strides: tuple[int, ...], block_size: int
) -> tuple[int, ...]:
    blocks, heads, key_dim, tokens = keys
    if tokens != block_size or block_size.bit_count() != 1 or values[:3] != (blocks, heads, block_size):
        raise ValueError(f"Pools of {keys} and {values} do not suit a block size of {block_size}.")
    if not (_has_contiguous_blocks(keys, key_strides) and _has_contiguous_blocks(values, value_strides)):
        raise ValueError(f"Each block must be contiguous, but the strides are {key_strides} and {value_strides}.")
    return key_strides[0], value_strides[0], block_size.bit_length() - 1, heads, key_dim, values[3]


def find_slots(kv: LayerKV, batch: Batch) -> TokenSlots:
    if TokenSlots not in batch.plans:
        batch.plans[TokenSlots] = TokenSlots(batch)
    slots: TokenSlots = batch.plans[TokenSlots]
    check_block(slots.last_block, kv.keys.shape[0])
    return slots


def find_schedule(kv: LayerKV, batch: Batch, scoring: Scoring, tokens: int, group: int, threads: int) -> AttentionTasks:
    """Return the batch's schedule, which is made once for all the layers of a step."""
    settings = scoring.window or NO_WINDOW, group, kv.keys.shape[1], threads
    key = "cpu schedule", *settings
    if key not in batch.plans:
        batch.plans[key] = AttentionTasks(batch, *settings)
    schedule: AttentionTasks = batch.plans[key]
    check_block(schedule.last_block, kv.keys.shape[0])
    if schedule.num_tokens > tokens:
        raise ValueError(f"The batch has {schedule.num_tokens} new tokens, but there are only {tokens} queries.")
    return schedule


def attention_scratch(pool: args.KVPool, schedule: AttentionTasks, group: int, is_latent: bool) -> tuple[int, int]:
    """Count the floats of each thread (scores, a staged chunk, a panel, states, queries), and those of the parts."""
    width = padded(pool.value_dim)
    state, latent = width + args.STATE_EXTRA, is_latent * (width + args.MAX_LANES)
    chunk = args.STAGED_KEYS + pool.key_dim * args.STAGED_KEY_STRIDE + args.CHUNK * width + args.PIECE * latent
    rows = args.BAND * state + schedule.max_rows * (padded(pool.key_dim) + latent + state)
    return chunk + rows, pool.heads * schedule.num_parts * group * state


def scoring_fields(scoring: Scoring) -> dict[str, float]:
    softcap, window = scoring.softcap or 0.0, scoring.window or NO_WINDOW
    return {"scale": scoring.scale, "softcap": softcap, "window": window, "dropout": scoring.dropout}


def _float32_sinks(scoring: Scoring, heads: int) -> Tensor | None:
    if scoring.sinks is None:
        return None
    return alias(scoring.sinks).to("cpu", torch.float32, copy=True).reshape(heads).contiguous()


def _has_contiguous_blocks(shape: torch.Size, strides: tuple[int, ...]) -> bool:
    _, heads, rows, columns = shape
    _, head_stride, row_stride, column_stride = strides
    return (
        (heads == 1 or head_stride == rows * columns)
        and (rows == 1 or row_stride == columns)
        and (columns == 1 or column_stride == 1)
    )


def check_block(block: int, num_blocks: int) -> None:
    if block >= num_blocks:
        raise ValueError(f"The batch uses block {block}, but the pool has {num_blocks} blocks.")


def _checked(tensor: Tensor, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    if tensor.shape != shape or tensor.dtype != dtype or not in_memory(tensor):
        raise ValueError(
            f"Expected {shape} of {dtype} on the CPU, not {tensor.shape}, {tensor.dtype}, {tensor.device}."
        )
    return tensor if tensor.stride(-1) == 1 else tensor.contiguous()


def _heads(tensor: Tensor) -> args.Heads:
    return args.Heads(address(tensor), tensor.stride(0), tensor.stride(1))
