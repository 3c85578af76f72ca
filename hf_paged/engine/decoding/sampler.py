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
SEGMENT = 256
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
        return torch.cat(
            [draw(self.weights(s), u) for s, u in zip(scores.split(size), uniform.split(size), strict=True)]
        )

    def weights(self, scores: Tensor) -> Tensor:
        """Proportional to the probability of each token."""
        scores = scores.float()
        if self.temperature != 1.0:
            scores = scores / self.temperature
        if self.top_k is not None and self.top_k < scores.shape[1]:
            least = scores.topk(self.top_k, sorted=False).values.amin(-1, keepdim=True)
            scores = scores.masked_fill(scores < least, -torch.inf)
        weights = scores.softmax(-1)
        if self.top_p is not None:
            weights = _keep_nucleus(weights, self.top_p, self.top_k)
        if self.min_p is not None:
            weights = weights.masked_fill(weights < self.min_p * weights.amax(-1, keepdim=True), 0.0)
        return weights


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


def _keep_nucleus(weights: Tensor, top_p: float, top_k: int | None) -> Tensor:
    """Zero the least likely tokens while their mass is at most `1 - top_p`. Of equals, the lower ids go first."""
    size = weights.shape[1]
    if top_k is not None and top_k < size:
        return _cut_below(weights, weights.topk(top_k).values.flip(-1), top_p)
    if not weights.is_cpu:  # selecting would cost a host sync, which is dearer than a sort here
        parts = weights.split(max(1, SCORES_SORTED_AT_ONCE // size))
        return torch.cat([_cut_below(part, part.sort().values, top_p) for part in parts])
    # Tokens below this weight are out whatever their order, so only the others are sorted.
    likely = ~(weights < 0.99 * (1 - top_p) / size)
    rows = zip(weights.split(1), likely.split(1), strict=True)
    return torch.cat([_cut_below(row, row[mask].sort().values[None], top_p) for row, mask in rows])


def _cut_below(weights: Tensor, largest: Tensor, top_p: float) -> Tensor:
    """Find the nucleus from the `largest` weights alone, in ascending order. Its edge must be among them."""
    above = largest.flip(-1).cumsum(-1).flip(-1) - largest
    edge = largest.gather(1, (above >= top_p).sum(-1, keepdim=True).clamp_max(largest.shape[1] - 1))
    missing = top_p - torch.where(largest > edge, largest, 0.0).sum(-1, keepdim=True)
    ties = weights == edge
    ranks = ties.cumsum(-1, dtype=torch.int32)
    num_dropped = ranks[:, -1:] - (missing / edge).ceil().clamp_min(1)
    return weights.masked_fill((weights < edge) | (ties & (ranks <= num_dropped)), 0.0)
