"""The reference backend and the oracle of all backends, against PyTorch's own attention."""

import random

import pytest
import torch
from torch import Tensor
from torch.nn.functional import pad, scaled_dot_product_attention

from hf_paged.kernels import reference
from hf_paged.kernels.conformance import check_backend, make_problem
from hf_paged.kernels.interface import Batch, LayerKV, LayerSpec, Scoring
from hf_paged.kernels.reference import ReferenceBackend

LENGTHS = [(1, 21), (13, 13), (1, 1), (6, 30)]


def layer(kv_heads: int = 2) -> LayerSpec:
    return LayerSpec(4, kv_heads, 12, 8, torch.float64, torch.device("cpu"))


def sdpa(query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> Tensor:
    """Softcap is an additive mask, and a sink is one more key, whose score is all mask and whose value is zero."""
    query, key, value = (x.transpose(0, 1) for x in (query, key, value))
    heads, new, past = len(query), query.shape[1], key.shape[1] - query.shape[1]
    visible = torch.ones(new, past + new, dtype=torch.bool).tril(past)
    if scoring.window:
        visible = visible.triu(past - scoring.window + 1)
    scores = query @ key.repeat_interleave(heads // len(key), dim=0).mT * scoring.scale
    capped = scoring.softcap * torch.tanh(scores / scoring.softcap) if scoring.softcap else scores
    mask = (capped - scores).masked_fill(~visible, -torch.inf)
    if scoring.sinks is not None:
        key, value = pad(key, (0, 0, 0, 1)), pad(value, (0, 0, 0, 1))
        mask = torch.cat([mask, scoring.sinks[:, None, None].expand(heads, new, 1)], dim=-1)
    return scaled_dot_product_attention(query, key, value, mask, scale=scoring.scale, enable_gqa=True).transpose(0, 1)


@pytest.mark.parametrize(("kv_heads", "block_size"), [(4, 1), (2, 4), (1, 64)])
@pytest.mark.parametrize(
    "scoring",
    [
        Scoring(0.3),
        Scoring(0.3, window=1),
        Scoring(0.3, window=7),
        Scoring(0.3, softcap=0.8),
        Scoring(0.3, window=7, softcap=0.8, sinks=torch.tensor([-1.0, 0.0, 1.0, 3.0], dtype=torch.float64)),
    ],
    ids=["plain", "window 1", "window 7", "softcap", "all"],
)
def test_equals_sdpa(scoring: Scoring, kv_heads: int, block_size: int) -> None:
    backend = ReferenceBackend()
    problem = make_problem(backend, layer(kv_heads), block_size, LENGTHS, scoring.window)
    backend.write(problem.kv, problem.key, problem.value, problem.batch)
    queries = problem.query.split([new for new, _ in LENGTHS])
    expected = [sdpa(query, *context, scoring) for query, context in zip(queries, problem.contexts, strict=True)]
    torch.testing.assert_close(backend.attend(problem.query, problem.kv, problem.batch, scoring), torch.cat(expected))
    torch.testing.assert_close(reference.dense_attention(queries[3], *problem.contexts[3], scoring), expected[3])


@pytest.mark.parametrize("seed", range(30))
def test_drawn_batches_in_one_group_or_many(seed: int, monkeypatch: pytest.MonkeyPatch) -> None:
    rng = random.Random(seed)
    monkeypatch.setitem(reference.GROUP_COST, "cpu", rng.choice([0, 200, 10**9]))
    query_lens = [rng.choice([1, 6, rng.randint(1, 20)] if seed % 3 else [1, 6][seed % 2 :][:1]) for _ in range(5)]
    lengths = [(new, new + rng.choice([0, rng.randint(0, 30)] if seed % 5 > 1 else [0])) for new in query_lens]
    check_backend(ReferenceBackend(), layer(), 4, lengths, Scoring(0.3, rng.choice([None, 3, 8])))


def test_padding_is_not_written() -> None:
    problem = make_problem(ReferenceBackend(), layer(), 4, [(3, 3)])
    problem.batch.slots.fill_(-1)
    ReferenceBackend().write(problem.kv, problem.key, problem.value, problem.batch)
    assert all(pool.isnan().all() for pool in problem.kv)


def test_conformance_notices_a_wrong_block() -> None:
    class WrongBlock(ReferenceBackend):
        def attend(self, query: Tensor, kv: LayerKV, batch: Batch, scoring: Scoring) -> Tensor:
            batch.block_tables[0, 0] = batch.block_tables[1, 0]
            return super().attend(query, kv, batch, scoring)

    check_backend(ReferenceBackend(), layer(), 4, LENGTHS, Scoring(0.3))
    with pytest.raises(AssertionError):
        check_backend(WrongBlock(), layer(), 4, LENGTHS, Scoring(0.3))
