"""Short convolutions and the gated delta rule, over states that stay in the pool: their kernels and their launches."""

import functools
from collections.abc import Sequence

import torch
from torch import Tensor

import triton
import triton.language as tl
from hf_paged.kernels.fused import Convolution, DeltaRule, Rows, Step
from hf_paged.kernels.recurrent import L2_EPS
from hf_paged.kernels.triton import checks
from hf_paged.kernels.triton.launcher import Launcher
from hf_paged.kernels.triton.pool import addresses_of, is_aligned, load_pointer
from hf_paged.kernels.triton.runtime import ceil_div, loop_range, padded, rounded

MAX_TAPS, MAX_KEY_DIM = 8, 256  # of states that stay in registers
DELTA_STATE = 4096  # numbers that one warp holds


@triton.jit
def _sequence(
    query_starts: tl.tensor, context_lens: tl.tensor, slots: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """The first token of this program's sequence, how many it has, its state's block, and whether that is set."""
    seq = tl.program_id(0)
    first = tl.load(query_starts + seq)
    length, slot = tl.load(query_starts + seq + 1) - first, tl.load(slots + seq).to(tl.int64)
    return first.to(tl.int64), length, slot, (tl.load(context_lens + seq) > length) & (slot >= 0)


@triton.jit
def _earlier(
    x: tl.tensor,
    state: tl.tensor,
    tokens: tl.tensor,
    mask: tl.tensor,
    has_past: tl.tensor,
    WIDTH: tl.constexpr,
    TAPS: tl.constexpr,
) -> tl.tensor:
    """The inputs of these tokens. Those before the first are in the state."""
    new = tl.load(x + tokens.to(tl.int64) * WIDTH, mask & (tokens >= 0), 0.0).to(tl.float32)
    return new + tl.load(state + (tokens + TAPS) * WIDTH, mask & (tokens < tl.where(has_past, 0, -TAPS)), 0.0)


@triton.jit(do_not_specialize_on_alignment=["addresses", "query_starts", "context_lens", "slots"])
def convolution_kernel(
    output: tl.tensor,
    sources: tl.tuple,  # the input, the weight `[WIDTH, TAPS]`, and any bias
    addresses: tl.tensor,
    query_starts: tl.tensor,
    context_lens: tl.tensor,
    slots: tl.tensor,
    block_stride: tl.tensor,
    ALIGNED: tl.constexpr,
    WIDTH: tl.constexpr,
    TAPS: tl.constexpr,
    TILE_TOKENS: tl.constexpr,  # holds the taps
    TILE: tl.constexpr,
) -> None:
    """The grid is (sequences, tiles of columns)."""
    first, length, slot, has_past = _sequence(query_starts, context_lens, slots)
    columns, rows = (tl.program_id(1) * TILE + tl.arange(0, TILE))[None, :], tl.arange(0, TILE_TOKENS)[:, None]
    is_real, x = columns < WIDTH, sources[0] + first * WIDTH + columns
    state = load_pointer(addresses, tl.float32, ALIGNED) + slot * block_stride + columns
    for start in loop_range(0, length, TILE_TOKENS):
        tokens, total = start + rows, tl.zeros([TILE_TOKENS, TILE], tl.float32)
        mask = is_real & (tokens < length)
        for TAP in tl.static_range(TAPS):
            weight = tl.load(sources[1] + columns * TAPS + TAP, is_real, 0.0).to(tl.float32)
            total += weight * _earlier(x, state, tokens - (TAPS - 1 - TAP), mask, has_past, WIDTH, TAPS)
        if len(sources) > 2:
            total += tl.load(sources[2] + columns, is_real, 0.0).to(tl.float32)
        tl.store(output + (first + tokens) * WIDTH + columns, rounded(total, output.dtype.element_ty), mask)
    mask = is_real & (rows < tl.where(slot >= 0, TAPS, 0))
    last = _earlier(x, state, length - TAPS + rows, mask, has_past, WIDTH, TAPS)
    tl.debug_barrier()  # another thread may still have to read the old state
    tl.store(state + rows * WIDTH, last, mask)


@triton.jit
def _unit(vector: tl.tensor, is_real: tl.tensor, EPS: tl.constexpr) -> tl.tensor:
    wide = tl.load(vector, is_real, 0.0).to(tl.float32)
    return (wide * tl.rsqrt(tl.sum(wide * wide) + EPS))[:, None]


@triton.jit(do_not_specialize_on_alignment=["addresses", "query_starts", "context_lens", "slots"])
def delta_rule_kernel(
    output: tl.tensor,
    sources: tl.tuple,  # those of a `DeltaRule`
    addresses: tl.tensor,
    query_starts: tl.tensor,
    context_lens: tl.tensor,
    slots: tl.tensor,
    block_stride: tl.tensor,
    ALIGNED: tl.constexpr,
    HEADS: tl.constexpr,
    QUERY_HEADS: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    KEY_WIDTH: tl.constexpr,
    SCALE: tl.constexpr,
    EPS: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """Some columns of a head's state stay in registers from token to token. The grid is (sequences, heads, tiles)."""
    first, length, slot, has_past = _sequence(query_starts, context_lens, slots)
    head, dims, columns = tl.program_id(1), tl.arange(0, KEY_WIDTH), tl.program_id(2) * TILE + tl.arange(0, TILE)
    stored = load_pointer(addresses, tl.float32, ALIGNED) + slot * block_stride
    stored += (head * KEY_DIM + dims[:, None]) * VALUE_DIM + columns[None, :]
    is_real = columns[None, :] < VALUE_DIM
    state = tl.load(stored, is_real & (dims[:, None] < tl.where(has_past, KEY_DIM, 0)), 0.0)
    for index in loop_range(0, length, 1, num_stages=3):
        row = (first + index) * HEADS + head
        query = _unit(sources[0] + row // (HEADS // QUERY_HEADS) * KEY_DIM + dims, dims < KEY_DIM, EPS)
        key = _unit(sources[1] + row // (HEADS // KEY_HEADS) * KEY_DIM + dims, dims < KEY_DIM, EPS)
        value = tl.load(sources[2] + row * VALUE_DIM + columns, columns < VALUE_DIM, 0.0).to(tl.float32)
        state *= tl.exp(tl.load(sources[3] + row).to(tl.float32))
        state += key * ((value - tl.sum(state * key, 0)) * tl.load(sources[4] + row).to(tl.float32))[None, :]
        recalled = rounded(tl.sum(state * query, 0) * SCALE, output.dtype.element_ty)
        tl.store(output + row * VALUE_DIM + columns, recalled, columns < VALUE_DIM)
    tl.store(stored, state, is_real & (dims[:, None] < tl.where(slot >= 0, KEY_DIM, 0)))


class Recurrence:
    def __init__(self, operation: Convolution | DeltaRule, device: torch.device) -> None:
        self.inputs: Sequence[Rows] = operation.sources
        self.outputs: Sequence[Rows] = [operation.output]
        self._layer = operation.layer
        if isinstance(operation, Convolution):
            (taps, width), tile = operation.state_shape, 128
            self._weights = [weight for weight in (operation.weight, operation.bias) if weight]
            self._tiles = ceil_div(width, tile), 1
            launcher = functools.partial(
                Launcher, convolution_kernel, WIDTH=width, TAPS=taps, TILE_TOKENS=MAX_TAPS, TILE=tile
            )
        else:
            heads, key_dim, value_dim = operation.state_shape
            tile = min(padded(value_dim), DELTA_STATE // padded(key_dim))
            self._weights, self._tiles = [], (heads, ceil_div(value_dim, tile))
            launcher = functools.partial(
                Launcher,
                delta_rule_kernel,
                HEADS=heads,
                QUERY_HEADS=operation.query.width // key_dim,
                KEY_HEADS=operation.key.width // key_dim,
                KEY_DIM=key_dim,
                VALUE_DIM=value_dim,
                KEY_WIDTH=padded(key_dim),
                SCALE=key_dim**-0.5,
                EPS=L2_EPS,
                TILE=tile,
                num_warps=1,
            )
        self._launcher = functools.cache(lambda stride, aligned: launcher(device, block_stride=stride, ALIGNED=aligned))
        checks.check_recurrence(operation, self, device)

    def __call__(self, tensors: list[Tensor], count: int, step: Step) -> list[Tensor]:
        kv, batch = step.layer(self._layer)
        output = tensors[0].new_empty((count, self.outputs[0].width), dtype=self.outputs[0].dtype)
        self._launcher(kv.states.stride(0), is_aligned(kv))(
            (len(batch.slots), *self._tiles),
            output=output,
            sources=(*tensors, *[weight.read_in(step) for weight in self._weights]),
            addresses=addresses_of(kv),
            query_starts=batch.query_starts,
            context_lens=batch.context_lens,
            slots=batch.slots,
        )
        return [output]
