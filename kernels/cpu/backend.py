"""Paged attention on the CPU: checks the tensors, fills in a job and runs its kernel."""

import torch
from torch import Tensor

from hf_paged.kernels.cpu import library
from hf_paged.kernels.cpu.launch import Workspace, num_threads, padded
from hf_paged.kernels.cpu.native import jobs
from hf_paged.kernels.cpu.planning import Schedule
from hf_paged.kernels.cpu.tensors import address, alias, in_memory
from hf_paged.kernels.interface import Backend, Batch, LayerKV, LayerSpec, Scoring

NO_WINDOW = 2**31 - 1
MIN_PARALLEL_WRITE = 16  # tokens


class CpuBackend(Backend):
    """Keys are stored with the token last, so that one vector holds a feature of neighbouring tokens."""

    name = "cpu"

    def __init__(self, target: library.Target | None = None) -> None:
        self.target = target or library.host()

    def supports(self, spec: LayerSpec) -> bool:
        return spec.device.type == "cpu" and self.target.supports(spec.dtype)

    def block_shapes(self, spec: LayerSpec, block_size: int) -> tuple[tuple[int, ...], tuple[int, ...]]:
        return (spec.num_kv_heads, spec.key_dim, block_size), (spec.num_kv_heads, block_size, spec.value_dim)

    def by_token(self, kv: LayerKV) -> LayerKV:
        return LayerKV(kv.keys.permute(0, 3, 1, 2), kv.values.transpose(1, 2))

    def write(self, kv: LayerKV, key: Tensor, value: Tensor, batch: Batch) -> None:
        kv, key, value = alias_pool(kv), alias(key), alias(value)
        pool, slots = describe_pool(kv, batch, key.dtype), checked_slots(kv, batch)
        tokens = len(slots)
        key = _checked(key, (tokens, pool.heads, pool.key_dim), key.dtype)
        value = _checked(value, (tokens, pool.heads, pool.value_dim), key.dtype)
        threads = num_threads() if tokens >= MIN_PARALLEL_WRITE else 1
        space = Workspace(threads, padded(pool.key_dim) + pool.value_dim)
        job = jobs.WriteJob(space.team, pool, _heads(key), _heads(value), address(slots), tokens)
        space.run(library.load(self.target, key.dtype).write, job)

    def attend(self, query: Tensor, kv: LayerKV, batch: Batch, scoring: Scoring) -> Tensor:
        kv, query = alias_pool(kv), alias(query)
        pool, threads = describe_pool(kv, batch, query.dtype), num_threads()
        tokens, heads, _ = query.shape
        group, sinks = heads // pool.heads, wide_sinks(scoring, heads)
        query = _checked(query, (tokens, group * pool.heads, pool.key_dim), query.dtype)
        schedule = find_schedule(kv, batch, scoring, tokens, group, threads)
        output = query.new_empty(tokens, heads, pool.value_dim)
        if schedule.num_tokens < tokens:
            output[schedule.num_tokens :] = 0
        space = Workspace(threads, *attention_scratch(pool, schedule, group))
        job = attention_job(space, pool, schedule, group, scoring)
        job.query, job.sinks, job.output = _heads(query), address(sinks), address(output)
        space.run(library.load(self.target, query.dtype).attend, job)
        return output


def alias_pool(kv: LayerKV) -> LayerKV:
    return LayerKV(alias(kv.keys), alias(kv.values))


def describe_pool(kv: LayerKV, batch: Batch, dtype: torch.dtype) -> jobs.Pool:
    """`kv` holds aliases, which the caller keeps for as long as it uses the description."""
    keys, values = kv
    blocks, heads, key_dim, block_size = keys.shape
    value_dim = values.shape[3]
    if block_size != batch.block_size or block_size.bit_count() != 1 or values.shape[:3] != (blocks, heads, block_size):
        raise ValueError(f"Pools of {keys.shape} and {values.shape} do not suit a block size of {batch.block_size}.")
    if keys.dtype != dtype or values.dtype != dtype or not (in_memory(keys) and in_memory(values)):
        raise ValueError(f"Expected a pool of {dtype} on the CPU, not of {keys.dtype} on {keys.device}.")
    if not (_has_contiguous_blocks(keys) and _has_contiguous_blocks(values)):
        raise ValueError(f"Each block must be contiguous, but the strides are {keys.stride()} and {values.stride()}.")
    shift = block_size.bit_length() - 1
    return jobs.Pool(address(keys), address(values), keys.stride(0), values.stride(0), shift, heads, key_dim, value_dim)


def checked_slots(kv: LayerKV, batch: Batch) -> Tensor:
    if "cpu slots" not in batch.plans:
        slots = batch.slots.to(torch.int32, copy=True).contiguous()  # a copy, which stays as it was checked
        batch.plans["cpu slots"] = slots, max(slots.tolist(), default=-1) // batch.block_size
    slots, last_block = batch.plans["cpu slots"]
    _check_block(last_block, kv)
    return slots


def find_schedule(kv: LayerKV, batch: Batch, scoring: Scoring, tokens: int, group: int, threads: int) -> Schedule:
    settings = scoring.window or NO_WINDOW, group, kv.keys.shape[1], threads
    key = "cpu schedule", *settings
    if key not in batch.plans:
        batch.plans[key] = Schedule(batch, *settings)
    schedule: Schedule = batch.plans[key]
    _check_block(schedule.last_block, kv)
    if schedule.num_tokens > tokens:
        raise ValueError(f"The batch has {schedule.num_tokens} new tokens, but there are only {tokens} queries.")
    return schedule


def attention_scratch(pool: jobs.Pool, schedule: Schedule, group: int) -> tuple[int, int]:
    """The floats that each thread needs (scores, staged keys and values, queries, states), and those of the parts."""
    width = padded(pool.value_dim)
    state = width + jobs.STATE_EXTRA
    chunk = jobs.BAND * jobs.CHUNK + pool.key_dim * jobs.STAGED_KEY_STRIDE + jobs.CHUNK * width
    return chunk + schedule.max_rows * (padded(pool.key_dim) + state), pool.heads * schedule.num_parts * group * state


def attention_job(
    space: Workspace, pool: jobs.Pool, schedule: Schedule, group: int, scoring: Scoring
) -> jobs.AttendJob:
    """All but the query, the sinks and the output. The first of the workspace's buffers holds the parts."""
    return jobs.AttendJob(
        space.team,
        pool,
        schedule.plan,
        group=group,
        scale=scoring.scale,
        softcap=scoring.softcap or 0.0,
        window=scoring.window or NO_WINDOW,
        parts=space.buffers[0],
    )


def wide_sinks(scoring: Scoring, heads: int) -> Tensor | None:
    if scoring.sinks is None:
        return None
    return alias(scoring.sinks).to("cpu", torch.float32, copy=True).reshape(heads).contiguous()


def _has_contiguous_blocks(pool: Tensor) -> bool:
    _, heads, rows, columns = pool.shape
    _, head_stride, row_stride, column_stride = pool.stride()
    return (
        (heads == 1 or head_stride == rows * columns)
        and (rows == 1 or row_stride == columns)
        and (columns == 1 or column_stride == 1)
    )


def _check_block(block: int, kv: LayerKV) -> None:
    if block >= kv.keys.shape[0]:
        raise ValueError(f"The batch uses block {block}, but the pool has {kv.keys.shape[0]} blocks.")


def _checked(tensor: Tensor, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    if tensor.shape != shape or tensor.dtype != dtype or not in_memory(tensor):
        raise ValueError(
            f"Expected {shape} of {dtype} on the CPU, not {tensor.shape}, {tensor.dtype}, {tensor.device}."
        )
    return tensor if tensor.stride(-1) == 1 else tensor.contiguous()


def _heads(tensor: Tensor) -> jobs.Heads:
    return jobs.Heads(address(tensor), tensor.stride(0), tensor.stride(1))
