"""Compare a backend with dense attention on a random ragged batch: at first use, and in the tests.

What is expected is computed on the CPU in float64, where no setting of the device's precision can change it.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor

from hf_paged.kernels.fused import (
    ABSENT,
    Attention,
    Combine,
    Factor,
    Function,
    Linear,
    Norm,
    Operation,
    Rows,
    Step,
    Term,
    Weight,
)
from hf_paged.kernels.interface import (
    INT8_MAX,
    Backend,
    Batch,
    BlockType,
    Draws,
    LayerKV,
    LayerSpec,
    Scoring,
    Warpers,
    as_stored,
)
from hf_paged.kernels.reference import ReferenceBackend, dense_attention
from hf_paged.kernels.segments import Fusions

TOLERANCE = {torch.float16: 4e-3, torch.bfloat16: 3e-2}
FULL_PRECISION_TOLERANCE = 5e-5
CPU = torch.device("cpu")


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
    backend: Backend,
    spec: LayerSpec,
    block_size: int,
    lengths: Sequence[tuple[int, int]],
    window: int | None = None,
    shared: int = 0,
) -> Problem:
    """`lengths` holds each sequence's number of new tokens and its whole context.

    The first `shared` tokens, in whole blocks and before every new one, are the same in all the sequences.
    """
    generator = torch.Generator().manual_seed(0)

    def drawn(*shape: int) -> Tensor:
        return normal(generator, *shape).to(spec.dtype).to(spec.device)

    def integers(values: object) -> Tensor:
        return torch.as_tensor(values, dtype=torch.int32, device=spec.device)

    widths = [math.ceil(context / block_size) for _, context in lengths]
    kv = _unused_pool(backend.layout(spec, block_size), sum(widths) + 1, spec.device)
    blocks = (torch.randperm(sum(widths), generator=generator, device="cpu") + 1).to(spec.device).split(widths)
    tables = torch.full((len(lengths), max(widths)), -1, device=spec.device)
    contexts: list[tuple[Tensor, Tensor]] = []
    slots = []
    for row, (new, context) in enumerate(lengths):
        dense = drawn(context, spec.num_kv_heads, spec.key_dim), drawn(context, spec.num_kv_heads, spec.value_dim)
        if spec.is_int8:
            dense = _exact_in_int8(dense[0], generator), _exact_in_int8(dense[1], generator)
        if shared and row:
            blocks[row][: shared // block_size] = blocks[0][: shared // block_size]
            for states, common in zip(dense, contexts[0], strict=True):
                states[:shared] = common[:shared]
        first = max(0, context - new - window + 1) if window else 0
        past = torch.arange(first, context - new, device=spec.device)
        for pool, states in zip(backend.by_token(kv), as_stored(kv, *dense), strict=True):
            pool[blocks[row][past // block_size], past % block_size] = states[past]
        tables[row, first // block_size : widths[row]] = blocks[row][first // block_size :]
        places = torch.arange(context - new, context, device=spec.device)
        slots.append(blocks[row][places // block_size] * block_size + places % block_size)
        contexts.append(dense)
    query_lens, totals = zip(*lengths, strict=True)
    starts = integers([0, *accumulate(query_lens)])
    sizes_on_host = block_size, max(query_lens), max(totals), shared
    batch = Batch(starts, integers(totals), integers(tables), integers(torch.cat(slots)), *sizes_on_host)
    key, value = (torch.cat([dense[i][-new:] for new, dense in zip(query_lens, contexts, strict=True)]) for i in (0, 1))
    return Problem(kv, batch, drawn(sum(query_lens), spec.num_heads, spec.query_dim), key, value, contexts)


def _unused_pool(layout: list[BlockType], count: int, device: torch.device) -> LayerKV:
    """A block's tensors are neighbours in memory. With all its bits set, a float is NaN."""
    sizes = [math.prod(shape) * dtype.itemsize for shape, dtype in layout]
    widths = [size + -size % 4 for size in sizes]
    memory = torch.full((count, sum(widths)), 255, dtype=torch.uint8, device=device)
    parts = zip(memory.split(widths, 1), sizes, layout, strict=True)
    return with_addresses(*(part[:, :size].view(dtype).unflatten(1, shape) for part, size, (shape, dtype) in parts))


def _exact_in_int8(states: Tensor, generator: torch.Generator) -> Tensor:
    """Numbers like these that an int8 pool holds with no loss, each head at one of three scales."""
    wide = states.float().cpu()
    scales = 2.0 ** torch.randint(-7, -4, (*wide.shape[:-1], 1), generator=generator, device=CPU)
    return ((wide / wide.abs().amax(-1, keepdim=True) * INT8_MAX).round() * scales).to(states)


def with_addresses(*pools: Tensor) -> LayerKV:
    """A pool that has its table of addresses, as the engine's pools do."""
    addresses = torch.tensor([pool.data_ptr() for pool in pools], device=pools[0].device)
    return replace(LayerKV(*pools), addresses=addresses)


def check_backend(
    backend: Backend,
    spec: LayerSpec,
    block_size: int,
    lengths: Sequence[tuple[int, int]],
    scoring: Scoring,
    shared: int = 0,
) -> None:
    """Raise `AssertionError` unless the backend's write and attention agree with dense attention."""
    problem = make_problem(backend, spec, block_size, lengths, scoring.window, shared)
    backend.write(problem.kv, problem.key, problem.value, problem.batch)
    actual = backend.attend(problem.query, problem.kv, problem.batch, scoring)
    if actual.device != problem.query.device:
        raise AssertionError(f"the result is on {actual.device}, and the queries are on {problem.query.device}")
    queries = exact(problem.query).split([new for new, _ in lengths])
    scoring = replace(scoring, sinks=None if scoring.sinks is None else exact(scoring.sinks))
    expected = [
        dense_attention(query, exact(key), exact(value), scoring)
        for query, (key, value) in zip(queries, problem.contexts, strict=True)
    ]
    tolerance = TOLERANCE.get(spec.dtype, FULL_PRECISION_TOLERANCE)
    torch.testing.assert_close(actual.cpu(), torch.cat(expected).to(spec.dtype), atol=tolerance, rtol=tolerance)


def check_copy(backend: Backend, spec: LayerSpec, block_size: int) -> None:
    """Raise `AssertionError` unless `copy_blocks` copies the named blocks of two layers, and changes no others."""
    generator = torch.Generator().manual_seed(0)
    layout = backend.layout(spec, block_size)
    layers = [[(normal(generator, 4, *shape) * 20).to(dtype) for shape, dtype in layout] for _ in range(2)]
    kvs = [with_addresses(*(pool.to(spec.device, copy=True) for pool in pools)) for pools in layers]
    backend.copy_blocks(kvs, torch.tensor([3, 0], device=spec.device), torch.tensor([1, 2], device=spec.device))
    for kv, pools in zip(kvs, layers, strict=True):
        for actual, before in zip(kv, pools, strict=True):
            if not torch.equal(actual.cpu(), torch.stack([before[0], before[3], before[0], before[3]])):
                raise AssertionError("a copied block differs from its source, or another block has changed")


def check_sampling_kernel(backend: Backend, spec: LayerSpec) -> None:
    """Raise `AssertionError` unless its sampling kernel, if any, finds a row's best token and inverts its softmax."""
    if choose := backend.sampling_kernel(spec.dtype):
        scores = normal(torch.Generator().manual_seed(0), 3, 601).to(spec.dtype)
        tokens, probabilities = [0, 300, 600], (scores.double() / 2).softmax(1)
        middles = (probabilities.cumsum(1) - probabilities / 2)[:, tokens].diagonal().tolist()
        scores, draws = scores.to(spec.device), Draws([int(x * 2**53) for x in middles], [Warpers(2.0)] * 3)
        best, drawn = choose(scores), choose(scores, draws)
        if best is None or drawn is None or (best.tolist(), drawn.tolist()) != (scores.argmax(1).tolist(), tokens):
            raise AssertionError("it has chosen other tokens than torch does")


def check_fusions(fusions: Fusions, spec: LayerSpec, block_size: int) -> None:
    """Raise `AssertionError` unless a small block agrees with the plain forms, for a few rows and for many."""
    tolerance, spec = product_tolerance(spec.dtype, spec.device), replace(spec, is_int8=False)
    plain = Fusions(ReferenceBackend(), torch.float64)
    for rows in (1, 21):
        lengths = [(rows, rows + 2)]
        problem = make_problem(fusions.backend, spec, block_size, lengths)
        actual = exact(_run_block(fusions, spec, lambda tensor: tensor.to(spec.device), problem.kv, problem.batch))

        problem = make_problem(plain.backend, replace(spec, device=CPU), block_size, lengths)
        kv = LayerKV(exact(problem.kv.keys), exact(problem.kv.values))
        expected = _run_block(plain, replace(spec, device=CPU), exact, kv, problem.batch)
        if not (error := (actual - expected).norm() / expected.norm()) <= tolerance:
            raise AssertionError(f"a block of {rows} rows is off by {error:.2g}")


def check_dropout(backend: Backend, spec: LayerSpec, block_size: int, new: int, scoring: Scoring) -> None:
    """Raise `AssertionError` unless dropout clears about half of the weights, and others at each call.

    With equal scores and values of one, a result is twice the share of the weights that were kept.
    """
    problem = make_problem(backend, spec, block_size, [(new, new + 255)])
    backend.write(problem.kv, problem.key, problem.value, problem.batch)
    problem.kv.values.fill_(1)
    if problem.kv.scales is not None:
        problem.kv.scales.fill_(1.0)
    scoring = replace(scoring, dropout=0.5, window=scoring.window and 256)
    results = [backend.attend(problem.query * 0, problem.kv, problem.batch, scoring) for _ in range(8)]
    shares = exact(torch.stack(results))[..., 0] / 2
    if not ((shares - 0.5).abs().max() < 0.35 and shares.std(0).mean() > 0.005):
        raise AssertionError("dropout does not clear a random half of the weights")


def product_tolerance(dtype: torch.dtype, device: torch.device) -> float:
    """The user may have let PyTorch compute products in TF32."""
    return TOLERANCE.get(dtype) or max(FULL_PRECISION_TOLERANCE, 8 * product_error(device))


def product_error(device: torch.device) -> float:
    """The relative error of a float32 matrix product on `device` under the present settings, such as TF32."""
    generator = torch.Generator().manual_seed(0)
    left, right = normal(generator, 128, 128), normal(generator, 128, 128)
    with torch.autocast(device.type, enabled=False):
        actual = exact(left.to(device) @ right.to(device))
    expected = exact(left) @ exact(right)
    return float((actual - expected).norm() / expected.norm())


def _run_block(
    fusions: Fusions, spec: LayerSpec, place: Callable[[Tensor], Tensor], kv: LayerKV, batch: Batch
) -> Tensor:
    """Run each kind of operation. The values are always the same, of the layer's dtype, and put where `place` says."""
    size, inner, count, dtype = 96, 72, len(batch.slots), kv.keys.dtype
    generator = torch.Generator().manual_seed(0)
    operations: list[Operation] = []

    def drawn(*shape: int, scale: float = 1.0) -> Tensor:
        return place((normal(generator, *shape) * scale).to(spec.dtype))

    def weight(*shape: int) -> Weight:
        return Weight.at({"weight": drawn(*shape, scale=shape[-1] ** -0.5 if shape[1:] else 1.0)}, "weight")

    def add(kind: Callable[..., Operation], width: int, *fields: object) -> Rows:
        operations.append(kind(Rows(width, dtype), *fields))
        return operations[-1].output

    def whole(rows: Rows, function: Function | None = None) -> Factor:
        return Factor(rows, np.arange(rows.width, dtype=np.int32), function)

    x, choices = Rows(size, dtype), Rows(2, torch.int64)
    normed = add(Norm, size, x, size, 1e-6, False, weight(size))
    widths = spec.num_heads * spec.query_dim, spec.num_kv_heads * spec.key_dim, spec.num_kv_heads * spec.value_dim
    query, key, value = (add(Linear, width, normed, weight(width, size), weight(width)) for width in widths)
    turned = np.arange(query.width, dtype=np.int32)[::-1] % 2 * np.arange(query.width, dtype=np.int32) + ABSENT
    query = add(Combine, query.width, (Term(0.7, (whole(query),)), Term(-0.7, (Factor(query, turned),))))
    layer = 0, replace(spec, dtype=dtype), Scoring(spec.query_dim**-0.5)
    attended = add(Attention, spec.num_heads * spec.value_dim, query, (key, value), *layer)
    projected = add(Linear, size, attended, weight(size, attended.width))
    hidden = add(Combine, size, (Term(1.0, (whole(x),)), Term(1.0, (whole(projected),))))
    normed = add(Norm, size, hidden, size, 1e-6, True, weight(size), 1.0, weight(size))
    gate = add(Linear, 2 * inner, normed, weight(2 * inner, size))
    up = add(Linear, 2 * inner, normed, weight(3, inner, size), None, False, choices)
    output = add(Combine, 2 * inner, (Term(1.0, (whole(gate, "silu"), whole(up))),))

    inputs = {x: drawn(count, size), choices: torch.arange(2 * count, device=spec.device).view(count, 2) % 3}
    segment = fusions.compile(operations, [output], spec.device)
    return segment([inputs[rows] for rows in segment.inputs], count, Step(lambda _: (kv, batch), {}))[0]


def normal(generator: torch.Generator, *shape: int) -> Tensor:
    return torch.randn(shape, generator=generator, dtype=torch.float32, device=CPU)


def exact(tensor: Tensor) -> Tensor:
    """In float64 on the CPU. It is moved first, because some devices have no float64."""
    return tensor.cpu().double()
