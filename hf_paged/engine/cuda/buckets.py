"""The shapes that steps are padded to, so that a few CUDA graphs serve them all."""

from hf_paged.core.blocks import ceil_div
from hf_paged.core.types import Chunk
from hf_paged.engine.forward_batch import Bucket
from hf_paged.engine.memory.kv_cache import KVCache
from hf_paged.kernels.interface import LayerSpec

MAX_MIXED_TOKENS = 1024  # a graph keeps its activations for good, and a larger step hides the host's time
TILE = 16  # fewer tokens cost a matrix product as much


def as_rows(chunks: tuple[Chunk, ...]) -> tuple[Chunk, ...]:
    """A layer writes all its KV before it attends, so each draft can be verified as a decoding row of its own."""
    rows = []
    for chunk in chunks:
        if chunk.num_logits > 1 and chunk.has_drafts:
            first = chunk.end - chunk.num_logits + 1
            rows.append(chunk._replace(end=first, num_logits=1))
            rows += [chunk._replace(start=place, end=place + 1, num_logits=1) for place in range(first, chunk.end)]
        else:
            rows.append(chunk)
    return tuple(rows)


def round_up(count: int, steps: int) -> int:
    """To a power of two up to a tile, and from there to one of so many steps in each doubling."""
    power = 1 << (count - 1).bit_length()
    step = power if count <= TILE else max(TILE, power // (2 * steps))
    return ceil_div(count, step) * step


class Buckets:
    def __init__(self, kv_cache: KVCache) -> None:
        self._block_size = kv_cache.tables.spec.block_size
        self._has_states = kv_cache.tables.spec.recurrent is not None
        self._attention = {(backend, spec) for spec, backend, _ in kv_cache.layers if isinstance(spec, LayerSpec)}

    def find(self, rows: tuple[Chunk, ...]) -> Bucket | None:
        """None for a step that runs eagerly."""
        if any(c.num_logits > 1 or (c.sequence.media and c.start < c.sequence.num_prompt_tokens) for c in rows):
            return None
        num_tokens = sum([chunk.end - chunk.start for chunk in rows])
        is_decode = num_tokens == len(rows)
        if self._has_states and not (is_decode and all(chunk.start for chunk in rows)):  # a graph reads each state
            return None
        if is_decode:
            num_tokens = num_rows = round_up(num_tokens, 4)
        elif num_tokens <= MAX_MIXED_TOKENS:
            num_tokens = round_up(max(num_tokens, TILE), 2)
            # One more row takes the padding. An empty one costs only its logits, so few rows go by powers of four.
            coarse = 4 ** ceil_div(len(rows).bit_length(), 2)
            num_rows = min(coarse if coarse <= 4 * TILE else round_up(len(rows) + 1, 2), num_tokens)
        else:
            return None
        longest = self._block_size * max([len(table) for chunk in rows for table in chunk.sequence.tables])
        contexts = [backend.graph_context(spec, num_rows, longest, is_decode) for backend, spec in self._attention]
        context = min(contexts, default=1)
        return Bucket(num_tokens, num_rows, ceil_div(context, self._block_size), is_decode) if context else None
