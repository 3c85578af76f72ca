"""Samples tokens from scores, with no full sort and no vocabulary-sized noise."""

import hashlib
import struct

import torch
from torch import Tensor
from torch.nn import functional

from hf_paged.engine.cuda.transfer import upload
from hf_paged.errors import InvalidScoresError
from hf_paged.kernels.interface import MAX_TEMPERATURE, Draws, SamplingKernel, Warpers

INVALID = -1  # stands for a token where the scores held NaN or +inf, or nothing but -inf
SEGMENT = 128  # tokens. A count of them fits in a byte
ROWS_AT_ONCE = {"cpu": 8}  # so that the passes over the scores stay in the cache
SCORES_SORTED_AT_ONCE = 1 << 22  # on a GPU, where a sort takes seven times the memory of its input


def invalid_scores(row: int) -> InvalidScoresError:
    return InvalidScoresError(
        row,
        "cannot be sampled: its scores hold NaN or inf, or every token is banned. Check the model's dtype and the "
        "logits processors",
    )


def random_bits(seed: int, row: int, position: int) -> int:
    """53 bits that depend on nothing else, so that scheduling cannot change a sample."""
    digest = hashlib.blake2b(struct.pack("<qqq", seed, row, position), digest_size=8).digest()
    return int.from_bytes(digest, "little") >> 11


def sample(scores: Tensor, draws: Draws, sampling_kernel: SamplingKernel | None = None) -> Tensor:
    """Each row may have warpers of its own."""
    if sampling_kernel and (tokens := sampling_kernel(scores, draws)) is not None:
        return tokens
    if scores.device.type not in ("cpu", "cuda"):  # which may have no float64
        scores = scores.cpu()
    width, size = scores.shape[1], ROWS_AT_ONCE.get(scores.device.type, len(scores))
    warpers = [each._replace(top_k=0) if _keeps_all(each, width) else each for each in draws.warpers]
    table = upload(
        [(bits / 2**53, *own) for bits, own in zip(draws.bits, warpers, strict=True)], scores.device, torch.float64
    )
    parts = []
    for start in range(0, len(scores), size):
        rows = slice(start, start + size)
        parts.append(_sample_rows(scores[rows], warpers[rows], table[rows]))
    return parts[0] if len(parts) == 1 else torch.cat(parts)


def _keeps_all(warpers: Warpers, width: int) -> bool:
    """Whether top-k does. A temperature past float32 makes all scores tie, as in stock."""
    return warpers.top_k >= width or warpers.temperature > MAX_TEMPERATURE


def _sample_rows(scores: Tensor, warpers: list[Warpers], table: Tensor) -> Tensor:
    """`table` has each row's place in its distribution function, and then its warpers."""
    with_top_k = [row for row, each in enumerate(warpers) if each.top_k]
    if 0 < len(with_top_k) < len(warpers):
        tokens = scores.new_empty(len(scores), dtype=torch.long)
        for rows in (with_top_k, [row for row, each in enumerate(warpers) if not each.top_k]):
            own = upload(rows, scores.device)
            tokens.index_copy_(0, own, _sample_rows(scores[own], [warpers[row] for row in rows], table[own]))
        return tokens
    uniform, temperature, top_k, top_p, min_p = table[:, 0], *table[:, 1:, None].unbind(1)
    # No sum of weights reaches a top-p of 2, whatever its rounding.
    nucleus = top_p.masked_fill(top_p >= 1, 2.0) if any(each.top_p < 1 for each in warpers) else None
    least = min_p if any(each.min_p for each in warpers) else None
    if with_top_k:
        values, ids = scores.topk(max(each.top_k for each in warpers))
        edge = values.gather(1, top_k.long() - 1)
        largest = ((values.maximum(edge).double() - values[:, :1]) / temperature).exp()
        return _draw_from_top(largest, ids, values > edge, scores == edge, uniform, nucleus, least)
    is_scaled = any(each.temperature != 1 for each in warpers)
    weights = (scores.float() / temperature.float() if is_scaled else scores.float()).softmax(-1)
    if nucleus is not None:
        weights = _keep_nucleus(weights, nucleus.float())
    if least is not None:
        weights = weights.masked_fill(weights < least.float() * weights.amax(-1, keepdim=True), 0.0)
    return draw(weights, uniform)


def _draw_from_top(
    largest: Tensor,
    ids: Tensor,
    is_above: Tensor,
    is_tie: Tensor,
    uniform: Tensor,
    top_p: Tensor | None,
    min_p: Tensor | None,
) -> Tensor:
    """The same draw, from the `largest` weights alone, which fall from 1 to that of a row's k-th token.

    Any number of tokens may tie with that one, and top-k keeps those too. So they are counted by segment.
    """
    ties = _segments(is_tie)
    ranks = ties.view(torch.uint8).sum(-1, dtype=torch.uint8).cumsum(-1)  # of the last tie in each segment
    ids, order = ids.sort()
    weights, tie = (largest * is_above).gather(1, order), largest[:, -1:]
    num_dropped = torch.zeros_like(ranks[:, -1:])
    if top_p is not None:
        above = weights.sum(-1, keepdim=True)
        wanted = top_p * (above + ranks[:, -1:] * tie)
        weights = _cut_below(weights, largest.flip(-1), wanted)
        num_kept = ((wanted - above) / tie).ceil().nan_to_num().maximum(above == 0)
        num_dropped = (ranks[:, -1:] - num_kept).clamp_min(0).long()
    if min_p is not None:
        weights, tie = weights * (weights >= min_p), tie * (tie >= min_p)

    kept = (ranks - num_dropped).clamp_min(0)
    masses = (kept.diff(prepend=torch.zeros_like(num_dropped)) * tie).scatter_add_(1, ids // SEGMENT, weights)
    segment, rest = _invert(masses, uniform)
    own = ties[torch.arange(len(ties), device=ties.device), segment]
    later = own.sum(-1, keepdim=True) - own.cumsum(-1)
    within = (own & (later < kept.gather(1, segment[:, None]))) * tie
    offset, _ = _invert(within.scatter_add_(1, ids % SEGMENT, weights * (ids // SEGMENT == segment[:, None])), rest)
    return torch.where(masses.sum(-1) > 0, segment * SEGMENT + offset, INVALID)


def draw(weights: Tensor, uniform: Tensor) -> Tensor:
    """Invert the distribution function: first to a segment, then within it. A token of no weight is never drawn."""
    rows = torch.arange(len(weights), device=weights.device)
    segments = _segments(weights)
    masses = segments.sum(-1).double()
    segment, rest = _invert(masses, uniform)
    offset, _ = _invert(segments[rows, segment].double(), rest)
    return torch.where(masses.sum(-1) > 0, segment * SEGMENT + offset, INVALID)


def _invert(masses: Tensor, uniform: Tensor) -> tuple[Tensor, Tensor]:
    """The index at which `uniform` of the total mass is passed, and how far into that index's mass it lies."""
    ends = masses.cumsum(-1)
    target = uniform.clamp(0, 1 - 1e-12)[:, None] * ends[:, -1:]
    index = ((ends > target) & (masses > 0)).byte().argmax(-1, keepdim=True)
    return index[:, 0], (1 - (ends.gather(1, index) - target) / masses.gather(1, index))[:, 0]


def _segments(values: Tensor) -> Tensor:
    missing = -values.shape[1] % SEGMENT
    return (functional.pad(values, (0, missing)) if missing else values).unflatten(1, (-1, SEGMENT))


def _keep_nucleus(weights: Tensor, top_p: Tensor) -> Tensor:
    """Zero the least likely tokens while their mass is at most `1 - top_p`. Of equals, the lower ids go first."""
    size = weights.shape[1]
    if not weights.is_cpu:  # selecting would cost a host sync, which is dearer than a sort here
        count = max(1, SCORES_SORTED_AT_ONCE // size)
        parts = zip(weights.split(count), top_p.split(count), strict=True)
        return torch.cat([_cut_below(part, part.sort().values, own) for part, own in parts])
    # Tokens below this weight are out whatever their order, so only the others are sorted.
    likely = ~(weights < 0.99 * (1 - top_p) / size)
    rows = zip(weights.split(1), likely.split(1), top_p.split(1), strict=True)
    return torch.cat([_cut_below(row, row[mask].sort().values[None], own) for row, mask, own in rows])


def _cut_below(weights: Tensor, largest: Tensor, top_p: Tensor) -> Tensor:
    """Find the nucleus from the `largest` weights alone, in ascending order. Its edge must be among them."""
    above = largest.flip(-1).cumsum(-1).flip(-1) - largest
    edge = largest.gather(1, (above >= top_p).sum(-1, keepdim=True).clamp_max(largest.shape[1] - 1))
    missing = top_p - torch.where(largest > edge, largest, 0.0).sum(-1, keepdim=True)
    ties = weights == edge
    ranks = ties.cumsum(-1, dtype=torch.int32)
    num_dropped = ranks[:, -1:] - (missing / edge).ceil().clamp_min(1)
    return weights.masked_fill((weights < edge) | (ties & (ranks <= num_dropped)), 0.0)
