"""The host waits for the device at most twice a step, whatever the batch and its rules."""

import pytest
import torch
from transformers import pipeline

import hf_paged
from hf_paged.kernels import checksum
from hf_paged.patches.runtime import require_runtime
from tests.gpu.support import check, on_gpu, pair, syncs_by_step
from tests.support.models import assert_route, byte_tokenizer, text_model

BANS = {"no_repeat_ngram_size": 2, "bad_words_ids": [[5], [6, 7]], "min_new_tokens": 3, "suppress_tokens": [9]}
MODES = {
    "greedy": {},
    "top-p": {"do_sample": True, "top_p": 0.9, "top_k": 0},
    "top-k and top-p": {"do_sample": True, "top_p": 0.9, "top_k": 20, "num_return_sequences": 2},
    "repetition penalty": {"repetition_penalty": 1.3},
    "bans": BANS | {"encoder_no_repeat_ngram_size": 2, "exponential_decay_length_penalty": (2, 1.1)},
    "stop strings": {"stop_strings": ["a", "E", "Kq"], "tokenizer": byte_tokenizer()},
    "beams": {"num_beams": 2, "repetition_penalty": 1.3, "stop_strings": ["a"], "tokenizer": byte_tokenizer()},
    "sampled beams": {"num_beams": 2, "do_sample": True},
}


def assert_few_syncs(steps, at_least):
    assert len(steps) >= at_least
    assert all(step.total() <= 2 for step in steps), steps


@pytest.mark.parametrize("rows", [4, 64])
@pytest.mark.parametrize("mode", MODES)
def test_a_call(mode, rows, machine):
    # The prompts take several steps, so rows are of different ages.
    stock, paged = pair(text_model(num_hidden_layers=1), max_batch_tokens=2 * rows + 4, prefix_cache=False)
    arguments = on_gpu(*[3 + row % 5 for row in range(rows)]) | MODES[mode] | {"max_new_tokens": 6}
    if "do_sample" in arguments:
        torch.manual_seed(0)  # so that the second call meets the same buckets, since a capture syncs
        paged.generate(**arguments)
    else:
        check(stock, paged, **arguments)
    machine.syncs.clear()
    torch.manual_seed(0)
    with syncs_by_step() as steps:
        paged.generate(**arguments)
    assert_route(paged, "continuous", "triton")
    assert_few_syncs(steps, 6)
    ours = sum(count for place, count in machine.syncs.items() if place.startswith("hf_paged/"))
    assert ours <= len(steps) + 16, machine.syncs  # with those that read the call's arguments


@pytest.mark.parametrize("client", ["pipeline", "text"])
def test_many_calls_in_one_batch(client, machine):
    _, paged = pair(text_model(num_hidden_layers=1), max_running=8)
    settings = {"do_sample": False, "max_new_tokens": 6, "repetition_penalty": 1.3, "stop_strings": ["a"]}
    if client == "pipeline":
        pipe = pipeline("text-generation", paged, tokenizer=byte_tokenizer(), device="cuda:0")

        def generate(texts):
            return pipe(texts, tokenizer=pipe.tokenizer, **settings)
    else:
        generate = hf_paged.TextGenerator(paged, byte_tokenizer(), **settings).generate
    texts = [str(7**power) for power in range(24)]
    for _ in range(2):  # with prefix hits, the steps fall into other buckets, and a capture syncs
        generate(texts)
    machine.syncs.clear()
    with syncs_by_step() as steps:
        generate(texts)
    assert_route(paged, "continuous", "triton")
    assert_few_syncs(steps, 6)
    assert machine.syncs.total() <= 2 * len(steps)


def test_penalties_take_no_more_operators_for_more_calls(machine):
    _, paged = pair(text_model(num_hidden_layers=1))
    generator = hf_paged.TextGenerator(
        paged, byte_tokenizer(), max_new_tokens=4, min_new_tokens=4, repetition_penalty=1.3
    )
    counts = []
    for rows in (16, 4, 16):
        machine.counts.clear()
        generator.generate([str(7**power) for power in range(rows)])
        counts.append(machine.counts["operators"])
    assert_route(paged, "continuous", "triton")
    assert counts[2] <= 1.1 * counts[1]


def test_swapping_waits_once_and_copy_on_write_never(machine):
    stock, paged = pair(num_blocks=14, preemption="swap", prefix_cache=False)
    arguments = on_gpu(9, 3, 14) | {"eos_token_id": 999, "max_new_tokens": 16}
    check(stock, paged, **arguments)
    with syncs_by_step() as steps:
        paged.generate(**arguments)
    assert hf_paged.stats(paged).swapped_blocks
    assert_few_syncs(steps, 16)


def test_the_weights_are_read_on_the_device_with_one_sync(machine, monkeypatch):
    stock, paged = pair()
    first = check(stock, paged, **on_gpu(21))
    assert checksum._summer(paged.device) is checksum.sum_in_triton
    sums = []
    monkeypatch.setattr(
        checksum, "_summer", lambda _: lambda words: sums.append(checksum.sum_in_triton(words)) or sums[-1]
    )
    machine.syncs.clear()
    runtime = require_runtime(paged)
    runtime.prepare().read_state()
    assert machine.syncs.total() == 1 and [each.nbytes for each in sums] == [
        8 * len([*paged.parameters(), *paged.buffers()])
    ]
    for model in (stock, paged):
        model.model.layers[0].self_attn.v_proj.weight.data[3, 5] += 9
    assert not torch.equal(check(stock, paged, **on_gpu(21)), first)
    assert hf_paged.stats(paged).cached_tokens == 0
