"""`kv_budget`. The oracle is the stock model on a `DynamicCache` from which the same tokens are cut by hand."""

import pytest
import torch
from transformers import DynamicCache

import hf_paged
from hf_paged import PagedCache, UnsupportedError
from hf_paged.engine.memory.eviction import token_scores
from hf_paged.patches.compat import CACHE
from hf_paged.patches.runtime import require_runtime
from tests.support.models import assert_route, batch, check, padded, pair, prompts, tiny

BLOCK, BUDGET, WIDE = 4, 16, 200
ENDLESS = {"eos_token_id": None, "max_new_tokens": 30}


@torch.no_grad()
def oracle(stock, prompt, count, budget=BUDGET):
    cache, tokens = DynamicCache(), list(prompt)

    def cut(choose):
        for layer in cache.layers:
            places = choose((layer.values.norm(dim=-1) / layer.keys.norm(dim=-1)).nan_to_num().mean((0, 1)))
            layer.keys, layer.values = layer.keys[:, :, places], layer.values[:, :, places]

    def best_tokens(scores):
        best = scores[BLOCK:-BLOCK].topk(budget - 2 * BLOCK).indices + BLOCK
        return [*range(BLOCK), *sorted(best.tolist()), *range(len(scores) - BLOCK, len(scores))]

    def best_blocks(scores):
        worst = 1 + int(scores.view(-1, BLOCK).mean(1)[1:-1].argmin())
        return [place for place in range(len(scores)) if place // BLOCK != worst]

    def forward(start, end):
        return stock(
            torch.tensor([tokens[start:end]]), position_ids=torch.arange(start, end)[None], **{CACHE: cache}
        ).logits

    start = 0
    while start < len(prompt):
        end = min(len(prompt), start + budget * 3 // 2 - cache.get_seq_length())
        logits, start = forward(start, end), end
        if cache.get_seq_length() > budget:
            cut(best_tokens)
    for position in range(len(prompt), len(prompt) + count):
        tokens.append(int(logits[0, -1].argmax()))
        logits = forward(position, position + 1)
        if cache.get_seq_length() > budget and cache.get_seq_length() % BLOCK == 0:
            cut(best_blocks)
    return tokens


def without_repeats(*lengths):
    """Under RoPE, equal tokens have equal scores in the first layer, and rounding would say which of them stays."""
    generator = torch.Generator().manual_seed(0)
    return [(3 + torch.randperm(WIDE - 3, generator=generator)[:length]).tolist() for length in lengths]


def budgeted(model=None, **options):
    return pair(model, **{"kv_budget": BUDGET} | options)


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("name", "budget", "options"),
    [
        ("llama", 16, {}),
        ("llama", 18, {"max_batch_tokens": 7}),
        ("llama", 8, {"backend": "reference"}),
        ("llama", 16, {"route": "lockstep"}),
        ("gpt2", 16, {}),
    ],
    ids=str,
)
def test_it_drops_the_lowest_scores_and_keeps_positions_true(name, budget, options):
    stock, paged = budgeted(tiny(name, vocab_size=WIDE), kv_budget=budget, **options)
    rows = without_repeats(5, 16, 17, 20, 41)
    output = paged.generate(**padded(rows), **ENDLESS)
    assert_route(paged, options.get("route", "continuous"), options.get("backend", "cpu"))
    assert output[:, -30:].tolist() == [oracle(stock, row, 30, budget)[-30:] for row in rows]
    assert not torch.equal(output, stock.generate(**padded(rows), **ENDLESS))


@pytest.mark.parametrize("arguments", [{}, {"num_beams": 3}], ids=str)
def test_under_the_budget_it_is_exact(arguments):
    check(*budgeted(kv_budget=32), **batch(20, 3, 11), **arguments)


def test_a_long_run_holds_at_most_the_budget_and_two_blocks():
    _, paged = budgeted(num_blocks=BUDGET // BLOCK + 2)
    assert paged.generate(**batch(6), max_new_tokens=200, eos_token_id=None).shape == (1, 206)
    stats = hf_paged.stats(paged)
    assert (stats.preemptions, stats.blocks_in_use) == (0, 0)


@pytest.mark.parametrize("kv_dtype", [None, "int8"])
def test_a_prompt_of_eight_times_the_pool_runs(kv_dtype):
    stock, paged = budgeted(tiny(vocab_size=WIDE), num_blocks=6, kv_dtype=kv_dtype)
    rows = without_repeats(8 * 6 * BLOCK, 100)
    output = paged.generate(**padded(rows), **ENDLESS)
    assert_route(paged, "continuous")
    _, roomy = budgeted(stock, kv_dtype=kv_dtype, max_batch_tokens=5)
    assert torch.equal(output, roomy.generate(**padded(rows), **ENDLESS))
    assert kv_dtype or output[:, -30:].tolist() == [oracle(stock, row, 30)[-30:] for row in rows]
    with pytest.raises(hf_paged.CapacityError, match="holds 24 tokens of its prompt at once"):
        budgeted(stock, num_blocks=5)[1].generate(**padded(rows), **ENDLESS)
    with pytest.raises(hf_paged.CapacityError, match=r"up to 18 blocks.*lower kv_budget"):
        paged.generate(**padded(rows[:1]), **ENDLESS, num_beams=3)


@torch.no_grad()
def test_an_int8_pool_keeps_the_same_tokens():
    """In the first layer, where its rounding has had no other effect."""
    kept = []
    for kv_dtype in (None, "int8"):
        _, paged = budgeted(kv_dtype=kv_dtype)
        cache = PagedCache(paged)
        for tokens in prompts(24, 1):
            paged(torch.tensor([tokens]), **{CACHE: cache})
        memory = require_runtime(paged)._engine.runner.kv_cache.groups[0]
        kept.append(token_scores(memory, cache._rows.sequences[0].tables[0][: BUDGET // BLOCK])[0])
    torch.testing.assert_close(*kept, rtol=0.01, atol=0)


@torch.no_grad()
def test_a_cache_gives_up_its_prompt_and_takes_more_tokens_than_the_pool_holds():
    _, paged = budgeted(num_blocks=10)
    cache = PagedCache(paged)
    paged(torch.tensor(prompts(40)), **{CACHE: cache})
    for count in (1, 100):
        paged(torch.tensor(prompts(count)), **{CACHE: cache})
        assert hf_paged.stats(paged).blocks_in_use <= BUDGET // BLOCK + 1
    assert cache.get_seq_length() == 141


def test_pruning_does_not_damage_shared_blocks():
    stock, paged = budgeted()
    stem, *tails = prompts(28, 1, 4, 9)
    rows = [stem + tail for tail in tails] + [stem, stem, stem[:13]]
    expected = [oracle(stock, row, 30)[-30:] for row in rows]
    for _ in range(2):  # the second call starts from the prefix cache
        assert paged.generate(**padded(rows), **ENDLESS)[:, -30:].tolist() == expected
    assert hf_paged.stats(paged).cached_tokens > 100
    assert_route(paged, "continuous")


def test_pruned_blocks_stay_out_of_the_prefix_cache():
    stock, paged = budgeted()
    for prompt in prompts(6, 40):
        # As a prompt, the output is computed with full attention: only the KV from before any eviction may be reused.
        output = paged.generate(**padded([prompt]), **ENDLESS)[0].tolist()
        before = hf_paged.stats(paged).cached_tokens
        assert paged.generate(**padded([output]), **ENDLESS)[0].tolist() == oracle(stock, output, 30)
        assert 0 < hf_paged.stats(paged).cached_tokens - before <= max(len(prompt), BUDGET + BLOCK)
    assert_route(paged, "continuous")


@pytest.mark.sweep
@pytest.mark.parametrize("preemption", ["swap", "recompute"])
@pytest.mark.parametrize("arguments", [{}, {"do_sample": True, "num_return_sequences": 3}, {"num_beams": 2}], ids=str)
def test_preemption_changes_no_token(preemption, arguments):
    outputs = []
    for num_blocks in (None, 13):
        _, paged = budgeted(num_blocks=num_blocks, preemption=preemption)
        torch.manual_seed(0)
        outputs.append(paged.generate(**batch(3, 24, 5, 20, 9), **ENDLESS, **arguments))
    stats = hf_paged.stats(paged)
    assert torch.equal(*outputs)
    assert stats.preemptions and bool(stats.swapped_blocks) == (preemption == "swap")


@torch.no_grad()
def test_rows_that_replay_side_by_side_prune_only_what_is_computed():
    stock, paged = budgeted()
    prompt = prompts(24)[0]
    tokens, cache = torch.tensor([oracle(stock, prompt, 12)] * 2), PagedCache(paged)
    paged(tokens[:, :24], **{CACHE: cache})
    paged(tokens[:, 24:30], **{CACHE: cache})
    cache.crop(-2)  # evictions cannot be undone, so both rows start over
    hf_paged.release(paged)
    assert torch.equal(paged(tokens[:, 28:-1], **{CACHE: cache}).logits.argmax(-1), tokens[:, 29:])
    assert_route(paged, "lockstep")


def test_the_cache_that_generate_returns_goes_on_where_it_stopped():
    stock, paged = budgeted()
    prompt = prompts(22)[0]
    first = paged.generate(**padded([prompt]), **ENDLESS, return_dict_in_generate=True)
    output = paged.generate(first.sequences, **{CACHE: first[CACHE]}, **ENDLESS)
    assert output[0].tolist() == oracle(stock, prompt, 60)
    assert_route(paged, "lockstep")


def test_sliding_layers_keep_their_own_window():
    check(*budgeted(tiny("mistral", sliding_window=6)), **batch(30, 4), **ENDLESS)
    _, mixed = budgeted(tiny("gemma2", sliding_window=6))
    mixed.generate(**batch(4), max_new_tokens=80, eos_token_id=None)
    assert hf_paged.stats(mixed).peak_blocks <= (BUDGET // BLOCK + 1) + 3
    with pytest.raises(UnsupportedError, match="raise it to 20"):
        budgeted(tiny("mistral", sliding_window=20))


@pytest.mark.parametrize("options", [{"kv_budget": 7}, {"route": "cache"}, {"backend": "virtual"}], ids=str)
def test_options_that_cannot_honour_it_are_refused(options):
    with pytest.raises(ValueError, match="kv_budget"):
        budgeted(**options)


def test_routes_that_cannot_honour_it_are_refused():
    _, paged = budgeted()
    for arguments in (
        {"output_hidden_states": True, "return_dict_in_generate": True},
        {CACHE: DynamicCache()},
        {"cache_implementation": "static"},
        {"prompt_lookup_num_tokens": 2, "max_time": 1e6},
    ):
        with pytest.raises(UnsupportedError, match="kv_budget"):
            paged.generate(**batch(5), max_new_tokens=2, **arguments)
    cache = PagedCache(paged)
    with pytest.raises(UnsupportedError, match=r"kv_budget.*gradients"):
        paged(**batch(5), **{CACHE: cache})
    with torch.no_grad():
        paged(**batch(5), **{CACHE: cache})
    with pytest.raises(UnsupportedError, match="kv_budget"):
        _ = cache.layers[0].keys
