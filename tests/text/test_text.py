"""`TextGenerator`, alone and in `datasets.map`."""

import asyncio
import copy
import pickle
import subprocess
import sys

import pytest
import torch
from datasets import Dataset, load_from_disk
from datasets.fingerprint import Hasher, dumps
from peft import LoraConfig, get_peft_model
from transformers import T5Config, T5ForConditionalGeneration

import hf_paged
from hf_paged import TextGenerator
from hf_paged.patches.runtime import require_runtime
from hf_paged.session.text import PieceDecoder
from tests.support.models import assert_route, batch, byte_tokenizer, pair, text_model

TEXTS = ["one", "a much longer prompt than the others", "नमस्ते 🌍", ""]
CHATS = [[{"role": "user", "content": text}] for text in TEXTS]
LONG = {"max_new_tokens": 200, "eos_token_id": 999}


def make(**arguments):
    return TextGenerator(text_model(), byte_tokenizer(), **{"max_new_tokens": 8} | arguments)


def stock_completion(prompt):
    tokenizer = byte_tokenizer()
    if not isinstance(prompt, str):
        prompt = tokenizer.apply_chat_template(prompt, add_generation_prompt=True, tokenize=False)
    tokens = tokenizer(prompt).input_ids or [1]
    output = text_model().generate(torch.tensor([tokens]), max_new_tokens=8)
    return tokenizer.decode(output[0, len(tokens) :], skip_special_tokens=True)


@pytest.mark.sweep
@pytest.mark.parametrize("prompts", [TEXTS, CHATS], ids=["strings", "chats"])
@pytest.mark.parametrize("kind", ["plain", "iterable", "numpy", "pandas", "arrow"])
def test_map_adds_the_column(kind, prompts):
    generator, dataset = make(), Dataset.from_dict({"prompt": prompts, "id": range(4)})
    dataset = (
        dataset.to_iterable_dataset() if kind == "iterable" else dataset.with_format(None if kind == "plain" else kind)
    )
    rows = list(dataset.map(generator, batched=True).with_format(None))
    assert rows == [{"prompt": p, "id": i, "completion": stock_completion(p)} for i, p in enumerate(prompts)]
    assert_route(generator._source, "continuous")
    assert hf_paged.stats(generator._source).peak_running == 4


def test_generate_and_several_samples():
    generator = make()
    assert generator.generate(TEXTS[0]) == stock_completion(TEXTS[0])
    assert generator.generate(CHATS[0]) == stock_completion(CHATS[0])
    assert_route(generator._source, "continuous")
    assert generator.generate([]) == []
    assert generator({"prompt": []}) == {"completion": []}
    assert [len(samples) for samples in generator.generate(TEXTS, do_sample=True, num_return_sequences=3)] == [3] * 4


def test_forgetting_batched_works_with_one_hint():
    with pytest.warns(UserWarning, match="batched=True") as hints:
        mapped = Dataset.from_dict({"prompt": CHATS}).map(make())
    assert list(mapped["completion"]) == [stock_completion(chat) for chat in CHATS]
    assert sum("batched=True" in str(hint.message) for hint in hints) == 1


def test_bad_input():
    generator = make(paged_options={"num_blocks": 4})
    with pytest.raises(ValueError, match=r"'prompt'.*\['text', 'id'\]"):
        generator({"text": ["a"], "id": [0]})
    for bad in (None, 3, b"x", [], ["a"], [{"role": "user"}]):
        with pytest.raises(TypeError, match="row 1 of column 'prompt'"):
            generator({"prompt": ["a", bad]})
    with pytest.raises(ValueError, match="row 1 cannot be tokenized"):
        generator.generate(["a", "\ud800"])
    with pytest.raises(hf_paged.CapacityError, match=r"row 2 .* 100 tokens"):
        generator.generate(["a", "b", "c" * 100])
    assert hf_paged.stats(generator._source).computed_tokens == 0
    with pytest.raises(ValueError, match="block_size"):
        TextGenerator("never/loaded", paged_options={"block_size": 3})
    with pytest.raises(ValueError, match="one sequence"):
        generator.stream("a", num_beams=2)


def test_a_second_map_hits_the_datasets_cache_until_something_changes(tmp_path):
    Dataset.from_dict({"prompt": TEXTS}).save_to_disk(tmp_path)
    dataset, generator = load_from_disk(tmp_path), make()
    first = dataset.map(generator, batched=True)
    computed = hf_paged.stats(generator._source).computed_tokens
    assert dataset.map(generator, batched=True)._fingerprint == first._fingerprint
    assert hf_paged.stats(generator._source).computed_tokens == computed
    assert Hasher.hash(make()) == Hasher.hash(generator) != Hasher.hash(make(max_new_tokens=9))
    generator._source.lm_head.weight.data[3, 3] += 1
    assert Hasher.hash(make()) != Hasher.hash(generator)


def test_the_fingerprint_reads_every_byte_but_copies_no_weight():
    def fingerprint(edit=lambda model, tokenizer: None):
        model, tokenizer = text_model(hidden_size=256).bfloat16(), byte_tokenizer()
        tokenizer.table = {str(index): index for index in range(2000)}
        edit(model, tokenizer)
        return dumps(TextGenerator(model, tokenizer))

    edits = [
        lambda model, _: model.lm_head.weight.data[-1, -1].neg_(),
        lambda model, _: model.model.rotary_emb.inv_freq[1].neg_(),
        lambda model, _: setattr(model.generation_config, "repetition_penalty", 1.1),
        lambda model, _: model.lm_head.register_forward_hook(lambda *_: None),
        lambda _, tokenizer: tokenizer.table.update({"7": 8}),
    ]
    assert len({fingerprint(), fingerprint(), *map(fingerprint, edits)}) == 1 + len(edits)
    assert len(fingerprint()) < 259 * 256


def test_a_pickled_generator_carries_its_weights():
    generator = make()
    Hasher.hash(generator)
    for twin in (pickle.loads(pickle.dumps(generator)), copy.copy(generator), copy.deepcopy(generator)):
        assert twin.generate(TEXTS) == [stock_completion(text) for text in TEXTS]
        assert_route(twin._source, "continuous")


def test_a_hand_written_function_hashes_the_same_after_generating():
    _, model = pair()

    def function(rows):
        return model.generate(**rows)

    before = Hasher.hash(function)
    model.generate(**batch(5), max_new_tokens=3, return_dict_in_generate=True)
    assert Hasher.hash(function) == before


WORKERS = """
import sys, torch, hf_paged
from datasets import Dataset
from datasets.fingerprint import Hasher
from tests.text.test_text import TEXTS, make
torch.set_num_threads(2)
torch.ones(1 << 22).sum()
dataset = Dataset.from_dict({"prompt": TEXTS})
for generator in (make(), hf_paged.TextGenerator(sys.argv[1], max_new_tokens=8)):
    print(Hasher.hash(generator))
    expected = generator.generate(TEXTS)
    assert list(dataset.map(generator, batched=True, num_proc=2, with_rank=True)["completion"]) == expected
"""


@pytest.mark.system
def test_workers_after_the_parent_has_generated_and_fingerprints_across_processes(tmp_path):
    text_model(hidden_size=512).save_pretrained(tmp_path)
    byte_tokenizer().save_pretrained(tmp_path)
    result = subprocess.run([sys.executable, "-c", WORKERS, tmp_path], capture_output=True, text=True, timeout=300)
    assert result.returncode == 0, result.stderr
    by_name = Hasher.hash(TextGenerator(tmp_path, max_new_tokens=8))
    assert result.stdout.split() == [Hasher.hash(make()), by_name]
    text_model(hidden_size=512, seed=1).save_pretrained(tmp_path)
    assert Hasher.hash(TextGenerator(tmp_path, max_new_tokens=8)) != by_name


def test_an_encoder_decoder(tmp_path):
    tokenizer = byte_tokenizer(pad=True)
    sizes = {"vocab_size": 259, "d_model": 16, "d_kv": 4, "d_ff": 16, "num_layers": 1, "initializer_factor": 5.0}
    torch.manual_seed(0)
    model = T5ForConditionalGeneration(T5Config(**sizes, decoder_start_token_id=0, eos_token_id=2)).eval()
    outputs = [model.generate(**tokenizer(text, return_tensors="pt"), max_new_tokens=6)[0] for text in TEXTS[:2]]
    expected = tokenizer.batch_decode(outputs, skip_special_tokens=True)
    assert all(expected)
    model.save_pretrained(tmp_path)
    for source in (model, tmp_path):
        generator = TextGenerator(source, tokenizer, max_new_tokens=6)
        assert generator.generate(TEXTS[:2]) == expected
        assert "".join(generator.stream(TEXTS[1])) == expected[1]
    assert_route(model, "stock")


@pytest.mark.parametrize(
    "message",
    [
        {"content": [{"type": "video", "url": "cat.mp4"}, {"type": "text", "text": "What is this?"}]},
        {"content": [{"type": "audio"}]},
        {"content": "What is this?", "images": ["cat.png"]},
    ],
    ids=range(3),
)
def test_other_media_in_a_chat_is_refused(message):
    with pytest.raises(ValueError, match=r"row 1 has a message with .* takes text, and images as parts"):
        make().generate(["one", [{"role": "user"} | message]])


def test_empty_media_fields_of_a_dataset_are_no_media():
    message = {"role": "user", "content": [{"type": "text", "text": "Hi", "image": None}], "images": []}
    assert make().generate([message]) == stock_completion([{"role": "user", "content": "Hi"}])


def test_pieces_never_split_a_character():
    tokenizer, text = byte_tokenizer(), "é नमस्ते 🌍!"
    pieces = PieceDecoder(tokenizer)
    assert list(filter(None, map(pieces.push, tokenizer(text).input_ids))) == list(text)
    assert not pieces.rest()


@pytest.mark.parametrize("route", ["auto", "lockstep"])
def test_streams(route):
    generator = make(paged_options={"route": route})
    for prompt in (TEXTS[1], CHATS[2]):
        assert "".join(generator.stream(prompt)) == stock_completion(prompt)
    stream = generator.stream("one", **LONG)
    next(stream)
    del stream
    stats = hf_paged.stats(generator._source)
    assert stats.blocks_in_use == 0
    assert stats.generated_tokens < 200
    assert_route(generator._source, "continuous" if route == "auto" else route)


def test_a_closed_stream_hands_its_memory_back():
    generator = make(paged_options={"prefix_cache": False})
    runtime, stream = require_runtime(generator._source), generator.stream("one", **LONG)
    next(stream)
    stream.close()
    assert runtime.glance().blocks_in_use == 0  # `stats` would itself collect what was dropped


def test_a_stream_on_a_slower_route_keeps_its_callers_autocast():
    seen = set()

    def processor(input_ids, scores):
        seen.add(torch.is_autocast_enabled("cpu"))
        return scores

    with torch.autocast("cpu", torch.bfloat16):
        list(make().stream("one", logits_processor=[processor]))
    assert seen == {True}


def test_asyncio():
    generator = make()

    async def collect(prompt, **arguments):
        return "".join([piece async for piece in generator.astream(prompt, **arguments)])

    async def main():
        expected = [stock_completion(text) for text in TEXTS]
        assert await asyncio.gather(generator.agenerate(TEXTS), *map(collect, TEXTS)) == [expected, *expected]
        for work in (generator.agenerate(TEXTS, **LONG), collect("one", **LONG)):
            before, task = hf_paged.stats(generator._source).generated_tokens, asyncio.ensure_future(work)
            while hf_paged.stats(generator._source).generated_tokens == before:
                await asyncio.sleep(0)
            task.cancel()
            with pytest.raises(asyncio.CancelledError):
                await task
            assert hf_paged.stats(generator._source).blocks_in_use == 0

    asyncio.run(main())
    assert_route(generator._source, "continuous")


def test_the_fingerprint_of_an_adapted_model_outlasts_its_generate():
    model = hf_paged.enable(get_peft_model(text_model(), LoraConfig(task_type="CAUSAL_LM")).eval())
    generator = TextGenerator(model, byte_tokenizer())
    before = Hasher.hash(generator)
    model.generate(torch.tensor([[5, 6]]), max_new_tokens=1)
    assert Hasher.hash(generator) == before
