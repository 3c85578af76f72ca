"""Samples tokens from scores, with no full sort and no vocabulary-sized noise."""

import hashlib
import struct
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from hf_paged.engine.cuda.transfer import upload
from hf_paged.errors import InvalidScoresError
from hf_paged.kernels.interface import Chooser, Draws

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


@dataclass(frozen=True)
class Sampler:
    """Samples after these warpers, in this order."""

    temperature: float = 1.0
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None

    def sample(self, scores: Tensor, bits: list[int], chooser: Chooser | None = None) -> Tensor:
        draws = Draws(bits, self.temperature, self.top_k, self.top_p, self.min_p)
        if chooser and (tokens := chooser(scores, draws)) is not None:
            return tokens
        if scores.device.type not in ("cpu", "cuda"):  # which may have no float64
            scores = scores.cpu()
        uniform = upload([value / 2**53 for value in bits], scores.device, torch.float64)
        size = ROWS_AT_ONCE.get(scores.device.type, len(scores))
        return torch.cat([self.draw(*part) for part in zip(scores.split(size), uniform.split(size), strict=True)])

    def draw(self, scores: Tensor, uniform: Tensor) -> Tensor:
        if self.top_k is not None and self.top_k < scores.shape[1]:
            return self._draw_from_top(scores, uniform, self.top_k)
        weights = (scores.float() / self.temperature if self.temperature != 1.0 else scores.float()).softmax(-1)
        if self.top_p is not None:
            weights = _keep_nucleus(weights, self.top_p)
        if self.min_p is not None:
            weights = weights.masked_fill(weights < self.min_p * weights.amax(-1, keepdim=True), 0.0)
        return draw(weights, uniform)

    def _draw_from_top(self, scores: Tensor, uniform: Tensor, top_k: int) -> Tensor:
        """The same draw, from the largest scores alone.

        Any number of tokens may tie with the last of them, and top-k keeps those too. So they are counted by segment.
        """
        values, ids = scores.topk(top_k)
        ties = _segments(scores == values[:, -1:])
        ranks = ties.view(torch.uint8).sum(-1, dtype=torch.uint8).cumsum(-1)  # of the last tie in each segment
        largest = ((values.double() - values[:, :1]) / self.temperature).exp()
        ids, order = ids.sort()
        weights, tie = (largest * (values > values[:, -1:])).gather(1, order), largest[:, -1:]
        num_dropped = torch.zeros_like(ranks[:, -1:])
        if self.top_p is not None:
            above = weights.sum(-1, keepdim=True)
            wanted = self.top_p * (above + ranks[:, -1:] * tie)
            weights = _cut_below(weights, largest.flip(-1), wanted)
            num_kept = ((wanted - above) / tie).ceil().nan_to_num().maximum(above == 0)
            num_dropped = (ranks[:, -1:] - num_kept).clamp_min(0).long()
        if self.min_p is not None:
            weights, tie = weights * (weights >= self.min_p), tie * (tie >= self.min_p)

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


def _keep_nucleus(weights: Tensor, top_p: float) -> Tensor:
    """Zero the least likely tokens while their mass is at most `1 - top_p`. Of equals, the lower ids go first."""
    size = weights.shape[1]
    if not weights.is_cpu:  # selecting would cost a host sync, which is dearer than a sort here
        parts = weights.split(max(1, SCORES_SORTED_AT_ONCE // size))
        return torch.cat([_cut_below(part, part.sort().values, top_p) for part in parts])
    # Tokens below this weight are out whatever their order, so only the others are sorted.
    likely = ~(weights < 0.99 * (1 - top_p) / size)
    rows = zip(weights.split(1), likely.split(1), strict=True)
    return torch.cat([_cut_below(row, row[mask].sort().values[None], top_p) for row, mask in rows])


def _cut_below(weights: Tensor, largest: Tensor, top_p: float | Tensor) -> Tensor:
    """Find the nucleus from the `largest` weights alone, in ascending order. Its edge must be among them."""
    above = largest.flip(-1).cumsum(-1).flip(-1) - largest
    edge = largest.gather(1, (above >= top_p).sum(-1, keepdim=True).clamp_max(largest.shape[1] - 1))
    missing = top_p - torch.where(largest > edge, largest, 0.0).sum(-1, keepdim=True)
    ties = weights == edge
    ranks = ties.cumsum(-1, dtype=torch.int32)
    num_dropped = ranks[:, -1:] - (missing / edge).ceil().clamp_min(1)
    return weights.masked_fill((weights < edge) | (ties & (ranks <= num_dropped)), 0.0)
