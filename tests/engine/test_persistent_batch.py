"""A decode step that moves the last one's batch on gives the bits of one that is built anew."""

from unittest import mock

import pytest
import torch

from hf_paged.engine import model_runner
from hf_paged.engine.decoding.sample import SampleDecoder
from hf_paged.engine.memory import layer_group
from tests import invariance, sweep
from tests.support.models import assert_route, check, padded, pair, prompts, tiny

LONG = {"max_position_embeddings": 512, "eos_token_id": None}
MODELS = {
    "full": lambda: tiny(**LONG),
    "a window that starts to move": lambda: tiny("mistral", sliding_window=270, **LONG),
    "a hybrid": lambda: sweep.shrink("lfm2")[0],
    "a mixer's own code": lambda: sweep.shrink("bamba")[0],
}


def logits_and_builds(model, rows, persists, **options):
    _, paged = pair(model, **options)
    decide, seen = SampleDecoder.decide, []

    def record(items, logits, in_parts):
        seen.append(logits.clone())
        return decide(items, logits, in_parts)

    with (
        mock.patch.object(model_runner, "can_persist", lambda _: persists),
        mock.patch.object(model_runner, "PersistentBatch", wraps=model_runner.PersistentBatch) as builds,
        mock.patch.object(SampleDecoder, "decide", record),
        mock.patch.object(layer_group, "MIN_GROWTH", 0),  # so that the pool moves
        invariance.on_threads(2),
    ):
        paged.generate(**padded(rows), min_new_tokens=48, max_new_tokens=48, pad_token_id=0)
    assert_route(paged, "continuous")
    return torch.cat(seen), builds.call_count


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize(("lengths", "block_size"), [((240,), 256), ((240,), 16), ((250, 140, 131, 3), 16)])
def test_the_same_bits(name, lengths, block_size):
    model, (stem,) = MODELS[name](), prompts(130)
    rows = [(stem + own)[:length] for length, own in zip(lengths, prompts(*lengths, seed=1), strict=True)]
    expected, _ = logits_and_builds(model, rows, False, block_size=block_size)
    actual, builds = logits_and_builds(model, rows, True, block_size=block_size)
    assert torch.equal(actual, expected)
    assert 0 < builds <= (36 if "window" in name else 8)


def test_a_ban_of_the_best_token():
    stock, paged = pair()
    inputs = padded(prompts(5))
    best = stock.generate(**inputs, max_new_tokens=4)[0, -2].item()
    check(stock, paged, "continuous", "cpu", **inputs, max_new_tokens=6, suppress_tokens=[best])
    check(stock, paged, "continuous", "cpu", **inputs, max_new_tokens=6, min_new_tokens=4, eos_token_id=best)
