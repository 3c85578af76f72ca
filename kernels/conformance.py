"""Compare a backend with dense attention on a random ragged batch: at first use, and in the tests."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate

import torch
from torch import Tensor

from hf_paged.kernels.fused import DecoderBlock, Fusions, GatedMLP, Linear, Norm
from hf_paged.kernels.interface import Backend, Batch, LayerKV, LayerSpec, Scoring
from hf_paged.kernels.reference import dense_attention

TOLERANCE = {torch.float16: 4e-3, torch.bfloat16: 3e-2}


@dataclass(frozen=True)
class Problem:
    """A pool that holds each sequence's past in shuffled blocks and NaN elsewhere, and the tokens to add to it."""

    kv: LayerKV
    batch: Batch
    query: Tensor
    key: Tensor
    value: Tensor
    contexts: list[tuple[Tensor, Tensor]]  # each sequence's keys and values, contiguous


def make_problem(
    backend: Backend, spec: LayerSpec, block_size: int, lengths: Sequence[tuple[int, int]], window: int | None = None
) -> Problem:
    """`lengths` holds each sequence's number of new tokens and its whole context."""
    generator = torch.Generator().manual_seed(0)

    def normal(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator, device="cpu").to(spec.device, spec.dtype)

    def integers(values: object) -> Tensor:
        return torch.as_tensor(values, dtype=torch.int32, device=spec.device)

    widths = [math.ceil(context / block_size) for _, context in lengths]
    shapes = backend.block_shapes(spec, block_size)
    sizes = [math.prod(shape) for shape in shapes]
    memory = torch.full((sum(widths) + 1, sum(sizes)), torch.nan, dtype=spec.dtype, device=spec.device)
    kv = LayerKV(*(part.unflatten(1, shape) for part, shape in zip(memory.split(sizes, 1), shapes, strict=True)))
    blocks = (torch.randperm(sum(widths), generator=generator, device="cpu") + 1).to(spec.device).split(widths)
    tables = torch.full((len(lengths), max(widths)), -1, device=spec.device)
    contexts, slots = [], []
    for row, (new, context) in enumerate(lengths):
        dense = normal(context, spec.num_kv_heads, spec.key_dim), normal(context, spec.num_kv_heads, spec.value_dim)
        first = max(0, context - new - window + 1) if window else 0
        past = torch.arange(first, context - new, device=spec.device)
        for pool, states in zip(backend.by_token(kv), dense, strict=True):
            pool[blocks[row][past // block_size], past % block_size] = states[past]
        tables[row, first // block_size : widths[row]] = blocks[row][first // block_size :]
        places = torch.arange(context - new, context, device=spec.device)
        slots.append(blocks[row][places // block_size] * block_size + places % block_size)
        contexts.append(dense)
    news, totals = zip(*lengths, strict=True)
    starts = integers([0, *accumulate(news)])
    batch = Batch(
        starts, integers(totals), integers(tables), integers(torch.cat(slots)), block_size, max(news), max(totals)
    )
    key, value = (torch.cat([dense[i][-new:] for new, dense in zip(news, contexts, strict=True)]) for i in (0, 1))
    return Problem(kv, batch, normal(sum(news), spec.num_heads, spec.key_dim), key, value, contexts)


def check_backend(
    backend: Backend, spec: LayerSpec, block_size: int, lengths: Sequence[tuple[int, int]], scoring: Scoring
) -> None:
    """Raise `AssertionError` unless the backend's write and attention agree with dense attention."""
    problem = make_problem(backend, spec, block_size, lengths, scoring.window)
    backend.write(problem.kv, problem.key, problem.value, problem.batch)
    actual = backend.attend(problem.query, problem.kv, problem.batch, scoring)
    queries = problem.query.split([new for new, _ in lengths])
    expected = [dense_attention(q, k, v, scoring) for q, (k, v) in zip(queries, problem.contexts, strict=True)]
    tolerance = TOLERANCE.get(spec.dtype, 5e-5)
    torch.testing.assert_close(actual, torch.cat(expected), atol=tolerance, rtol=tolerance)


def check_fusions(fusions: Fusions, like: LayerSpec, block_size: int) -> None:
    """Raise `AssertionError` unless a small fused block agrees with the plain form, for a few rows and for many."""
    size, dim = 96, like.key_dim + like.key_dim % 2
    spec = LayerSpec(like.num_heads // like.num_kv_heads, 1, dim, dim, like.dtype, like.device)
    generator = torch.Generator().manual_seed(0)

    def normal(*shape: int, scale: float = 1.0) -> Tensor:
        return (torch.randn(shape, generator=generator, device="cpu") * scale).to(spec.device, spec.dtype)

    def linear(outputs: int, inputs: int) -> Linear:
        return Linear(normal(outputs, inputs, scale=inputs**-0.5), None)

    norm, width = Norm(normal(size), 1e-6), spec.num_heads * dim
    mlp = GatedMLP(linear(72, size), linear(72, size), linear(size, 72), "silu")
    projections = linear(width, size), linear(dim, size), linear(dim, size)
    block = DecoderBlock(norm, *projections, None, None, linear(size, width), norm, mlp, dim, Scoring(dim**-0.5))
    for rows in (1, 21):
        x, angles = normal(rows, size), normal(rows, dim)
        actual, expected = (
            form.decoder_block(x, block, angles.cos(), angles.sin(), problem.kv, problem.batch).float()
            for form in (fusions, Fusions(fusions.backend))
            for problem in [make_problem(fusions.backend, spec, block_size, [(rows, rows + 2)])]
        )
        if not (error := (actual - expected).norm() / expected.norm()) <= TOLERANCE.get(spec.dtype, 5e-5):
            raise AssertionError(f"a block of {rows} rows is off by {error:.2g}")
