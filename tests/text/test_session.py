"""Every front end gets its settings, its text and its finish reason from one layer."""

import json
import pathlib
import re
import uuid

import datasets
import pydantic
import pytest
import torch
from tokenizers import processors

import hf_paged
from hf_paged import TextGenerator
from hf_paged.engine.decoding import sample
from hf_paged.patches.generate import submitter
from tests.server.support import serving
from tests.server.test_completions import joined
from tests.server.test_text import piece_tokenizer
from tests.support.models import assert_route, byte_tokenizer, text_model, tiny

TOKENIZERS = {"bytes": byte_tokenizer, "pieces": piece_tokenizer}
CHAT = [{"role": "user", "content": "a cat"}]


def tokenizer_of(kind, template="$A"):
    tokenizer = TOKENIZERS[kind]()
    tokenizer.chat_template = byte_tokenizer().chat_template
    special = [("<s>", 1), ("</s>", 2)]
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(single=template, special_tokens=special)
    return tokenizer


def generator_of(tokenizer, route="auto", **settings):
    return TextGenerator(tiny(vocab_size=len(tokenizer)), tokenizer, paged_options={"route": route}, **settings)


def writes(tokens):
    """Settings with which a model writes these, once the prompt has ended in the first."""
    return {"sequence_bias": [[tokens[:end], 1e3 * end] for end in range(2, len(tokens) + 1)]}


@pytest.fixture
def prepared(monkeypatch):
    calls, prepare = [], submitter.prepare_call
    monkeypatch.setattr(submitter, "prepare_call", lambda *a, **k: calls.append(1) or prepare(*a, **k))
    return calls


def test_transformers_prepares_equal_settings_once(prepared):
    generator = generator_of(byte_tokenizer(), do_sample=True, max_new_tokens=3)
    settings = [{"temperature": 1.0 + row % 2, "seed": row, "max_new_tokens": 1 + row} for row in range(8)]
    for _ in range(2):
        generator.generate([f"{'a' * row}b" for row in range(8)], settings)
    assert len(prepared) == 2
    assert_route(generator._source, "continuous")


def test_a_server_prepares_equal_requests_once(prepared):
    with serving() as server:
        for count in (1, 2, 3):
            server.complete("ab" * count, max_tokens=count)
    assert len(prepared) == 1


def test_kept_settings_follow_the_generation_config():
    generator = generator_of(byte_tokenizer(), max_new_tokens=4, details=True)
    first = generator.generate("one").token_ids
    generator._source.generation_config.suppress_tokens = first[:]
    assert set(generator.generate("one").token_ids).isdisjoint(first)
    generator._source.generation_config.suppress_tokens.clear()
    assert generator.generate("one").token_ids == first


def test_kept_settings_are_not_the_callers_own_objects():
    generator, bias = generator_of(byte_tokenizer(), max_new_tokens=2, details=True), {(7,): 99.0}
    assert generator.generate("a", sequence_bias=bias).token_ids == [7, 7]
    bias[7,] = -99.0
    assert generator.generate("a", sequence_bias={(7,): 99.0}).token_ids == [7, 7]


def test_kept_settings_follow_the_tokenizer():
    tokenizer = byte_tokenizer()
    generator = TextGenerator(tiny(vocab_size=260), tokenizer, max_new_tokens=3, sequence_bias={(259,): 99.0})
    generator.generate("a", eos_token_id=259)
    tokenizer.add_tokens(["<end>"])
    assert generator.generate("a", eos_token_id=259) == ""


def test_a_long_first_call_does_not_fix_the_route_of_later_ones():
    rope = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}
    generator = TextGenerator(text_model(rope_parameters=rope, max_position_embeddings=32), byte_tokenizer())
    generator.generate("a", max_new_tokens=40)
    assert_route(generator._source, "cache", None)
    generator.generate(["a", "bc"], [{"seed": 1, "logprobs": 0}] * 2, max_new_tokens=3)
    assert_route(generator._source, "continuous")


@pytest.mark.parametrize("route", ["auto", "cache"])
def test_an_eos_of_none_is_no_eos(route):
    tokenizer = byte_tokenizer()
    ids = tokenizer("qa</s>b").input_ids
    generator = generator_of(tokenizer, route, max_new_tokens=3, eos_token_id=None, **writes(ids))
    assert ["".join(generator.stream("q")), *generator.generate(["q", "xq"])] == ["ab"] * 3


@pytest.mark.parametrize(
    "settings",
    [
        {"max_new_tokens": 6, "min_new_tokens": 4, "repetition_penalty": 1.4, "no_repeat_ngram_size": 2},
        {"max_new_tokens": 6, "exponential_decay_length_penalty": (2, 3.0), "num_beams": 2},
        {"max_new_tokens": 6, "min_length": 8},
        {"max_new_tokens": 4, "forced_eos_token_id": 2, "forced_bos_token_id": 9},
        {"max_new_tokens": 4, "begin_suppress_tokens": [2], "encoder_no_repeat_ngram_size": 1},
        {"max_length": 12},
    ],
    ids=str,
)
def test_settings_act_on_each_prompt_as_if_it_were_alone(settings):
    tokenizer, prompts, settings = (
        byte_tokenizer(),
        ["a", "three", "a long one"],
        {"sequence_bias": {(2,): 4.0}} | settings,
    )
    generator, stock = generator_of(tokenizer, details=True, **settings), text_model()
    ids = [tokenizer(prompt, return_tensors="pt").input_ids for prompt in prompts]
    expected = [stock.generate(own, **settings)[0, own.shape[1] :].tolist() for own in ids]
    assert [each.token_ids for each in generator.generate(prompts)] == expected
    assert_route(generator._source, "continuous")


@pytest.mark.parametrize("backend", ["cpu", "reference"])
def test_rows_with_their_own_warpers_are_sampled_in_one_call(backend, monkeypatch):
    calls, real = [], sample.sample
    monkeypatch.setattr(sample, "sample", lambda scores, *rest: calls.append(len(scores)) or real(scores, *rest))
    shared = {
        "do_sample": True,
        "max_new_tokens": 5,
        "eos_token_id": 999,
        "paged_options": {"backend": backend, "speculate": False},
    }
    generator = TextGenerator(text_model(), byte_tokenizer(), **shared)
    settings = [
        {
            "seed": row,
            "temperature": 0.5 + row / 4,
            "top_k": row % 3 * 7,
            "top_p": 1 - row % 4 / 5,
            "min_p": row % 2 / 9,
        }
        for row in range(12)
    ]
    prompts = [f"row {row}" for row in range(12)]
    together = generator.generate(prompts, settings)
    assert calls == [12] * 5
    assert together == [generator.generate(prompt, own) for prompt, own in zip(prompts, settings, strict=True)]
    assert_route(generator._source, "continuous", backend)


@pytest.mark.sweep
@pytest.mark.parametrize("route", ["auto", "cache"])
@pytest.mark.parametrize("kind", TOKENIZERS)
@pytest.mark.parametrize(("limit", "text", "reason"), [(20, " w x.", "stop"), (2, None, "length")])
def test_every_front_end_gives_the_same_text_and_reason(kind, route, limit, text, reason):
    """The text starts with a space, and ends at an EOS token that is an ordinary one."""
    tokenizer = tokenizer_of(kind, "<s> $A")
    model, ids = tiny(vocab_size=len(tokenizer)), tokenizer("q w x.").input_ids[1:]
    model.generation_config.update(**writes(ids), eos_token_id=ids[-1])
    text = text or tokenizer.decode(ids[:3])[1:]
    with serving(model, tokenizer, route=route) as server:
        for stream in (False, True):
            reply = server.complete("q", max_tokens=limit, stream=stream)
            chunks = list(reply) if stream else [reply]
            assert (*joined(chunks), chunks[-1].choices[0].finish_reason) == (text, reason)
        generator = TextGenerator(server.model, tokenizer, max_new_tokens=limit)
        completion = generator.generate("q", details=True)
        assert (completion.text, completion.finish_reason) == (text, reason)
        assert "".join(generator.stream("q")) == generator({"prompt": ["q"]})["completion"][0] == text


def test_an_eos_is_not_in_the_text_if_it_is_an_added_token_or_ends_a_grammar():
    tokenizer = byte_tokenizer()
    tokenizer.add_tokens(["<end>"])
    ids, stop = tokenizer("qa<end>").input_ids, tokenizer(".").input_ids
    generator = generator_of(tokenizer, max_new_tokens=5)
    assert generator.generate("q", eos_token_id=ids[-1], **writes(ids)) == "a"
    assert generator.generate("q", eos_token_id=stop, regex="b") == "b"


@pytest.mark.parametrize("prompt", ["the", CHAT, ""])
@pytest.mark.parametrize("kind", TOKENIZERS)
def test_a_constrained_text_keeps_its_first_space(kind, prompt):
    generator = generator_of(tokenizer_of(kind, "<s> $A"), regex=" (cat|mat)", max_new_tokens=9)
    completion = generator.generate(prompt, details=True)
    assert completion.text in (" cat", " mat") and completion.finish_reason == "stop"
    assert "".join(generator.stream(prompt)) == completion.text


def thinking(kind):
    tokenizer = tokenizer_of(kind)
    tokenizer.add_tokens(["<think>", "</think>"])
    return tokenizer


@pytest.mark.parametrize("kind", TOKENIZERS)
def test_a_regex_may_hold_added_tokens(kind):
    pattern = "<think>[a-z]{3}</think>(yes|no)"
    assert re.fullmatch(pattern, generator_of(thinking(kind), regex=pattern, max_new_tokens=30).generate("so"))


@pytest.mark.parametrize("route", ["auto", "cache"])
def test_a_grammar_starts_after_open_reasoning(route):
    tokenizer, schema = thinking("bytes"), {"enum": [{"a": 1}]}
    tokenizer.chat_template += "<think>\n{{ '' }}"
    model = tiny(vocab_size=len(tokenizer))
    model.generation_config.update(**writes(tokenizer("\nwell</think>").input_ids))
    with serving(model, tokenizer, route=route) as server:
        generator = TextGenerator(server.model, tokenizer, json_schema=schema, details=True)
        whole, cut = (generator.generate(CHAT, max_new_tokens=limit) for limit in (30, 3))
        assert (whole.text, whole.finish_reason, cut.finish_reason) == ('well</think>{"a": 1}', "stop", "length")
        form = {"type": "json_schema", "json_schema": {"name": "a", "schema": schema}}
        message = server.chat(CHAT, response_format=form, max_tokens=30).choices[0].message
        assert (message.reasoning_content, message.content) == ("well", '{"a": 1}')


def test_numbers_are_exact_or_refused():
    generator = generator_of(byte_tokenizer(), max_new_tokens=40)
    for schema in (
        {"enum": [1234567890123456789]},
        {"const": {"a": [2**60]}},
        {"type": "integer", "minimum": 2**60 + 1},
    ):
        with pytest.raises(ValueError, match="as a string"):
            generator.generate("a", json_schema=schema)
    assert (
        abs(int(generator.generate("a", json_schema={"type": "integer", "minimum": -(2**63), "maximum": 2**63 - 1})))
        < 2**63
    )


class Record(pydantic.BaseModel):
    tags: set[bool] = pydantic.Field(max_length=1)
    path: pathlib.Path
    data: bytes = pydantic.Field(max_length=1)
    key: pydantic.UUID4


def test_pydantics_usual_types():
    tokenizer = byte_tokenizer()
    short = {"sequence_bias": [[tokenizer('"').input_ids, 50.0]], "max_new_tokens": 120}
    completion = generator_of(tokenizer, json_schema=Record, details=True, **short).generate("a")
    assert completion.finish_reason == "stop" and isinstance(Record.model_validate_json(completion.text).key, uuid.UUID)


@pytest.mark.parametrize(("choices", "reason"), [([[1], [2]], "stop"), ([[1], [1]], "length")])
def test_an_array_with_duplicates_does_not_stop(choices, reason):
    items = [{"enum": own} for own in choices]
    schema = {"type": "array", "prefixItems": items, "minItems": 2, "maxItems": 2, "uniqueItems": True}
    completion = generator_of(byte_tokenizer(), json_schema=schema, details=True, max_new_tokens=20).generate("a")
    assert (json.loads(completion.text), completion.finish_reason) == ([own[0] for own in choices], reason)


def test_a_number_on_an_exclusive_bound_does_not_stop():
    tokenizer, schema = byte_tokenizer(), {"type": "number", "exclusiveMinimum": 0, "maximum": 0.5}
    generator = generator_of(tokenizer, json_schema=schema, max_new_tokens=9, **writes(tokenizer("q0</s>").input_ids))
    completion = generator.generate("q", details=True)
    assert completion.finish_reason == "length" or json.loads(completion.text) > 0


def test_a_reference_may_get_more_properties():
    base = {"type": "object", "properties": {"a": {"const": 1}}, "required": ["a"]}
    schema = {"$defs": {"A": base}, "$ref": "#/$defs/A", "properties": {"b": {"const": 2}}, "required": ["b"]}
    tokenizer = byte_tokenizer()
    ends = {"sequence_bias": [[tokenizer("}").input_ids, 50.0]], "max_new_tokens": 30}
    assert json.loads(generator_of(tokenizer, json_schema=schema, **ends).generate("q")) == {"a": 1, "b": 2}


def test_a_pydantic_class_has_the_fingerprint_of_its_schema():
    model, tokenizer = text_model(), byte_tokenizer()
    generators = (TextGenerator(model, tokenizer, json_schema=each) for each in (Record, Record.model_json_schema()))
    assert len(set(map(datasets.fingerprint.Hasher.hash, generators))) == 1


def test_a_grammar_that_fails_names_its_own_cause():
    tokenizer = byte_tokenizer()
    settings = {"sequence_bias": [[tokenizer("v").input_ids, 50.0]], "max_new_tokens": 90}
    with pytest.raises(ValueError, match=r"too complex \(lexer error"):
        generator_of(tokenizer, regex=r"(\w{1,100}\s?){1,100}", **settings).generate("a")


@pytest.mark.sweep
@pytest.mark.parametrize("template", ["$A", "<s> $A", "$A </s>", "<s> $A </s>"])
@pytest.mark.parametrize("kind", TOKENIZERS)
def test_a_score_covers_the_continuation_and_the_spaces_before_it(kind, template):
    tokenizer = tokenizer_of(kind, template)
    generator = generator_of(tokenizer)
    context, whole = (
        [1] * ("<s>" in template) + tokenizer.encode(text, add_special_tokens=False) for text in ("a cat", "a cat sat")
    )
    logprobs = tiny(vocab_size=len(tokenizer))(torch.tensor([whole])).logits[0].log_softmax(-1)
    expected = [logprobs[place - 1, whole[place]].item() for place in range(len(context), len(whole))]
    for score in generator.score(["a cat", "a cat "], [" sat", "sat"]):
        assert score.token_logprobs == pytest.approx(expected, abs=1e-4)
    assert_route(generator._source, "continuous")


def test_content_in_parts_is_joined_for_a_text_model():
    generator = generator_of(byte_tokenizer(), max_new_tokens=4, details=True)
    parts = [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]
    assert generator.generate([{"role": "user", "content": parts}]) == generator.generate(
        [{"role": "user", "content": "a\nb"}]
    )


def test_mistrals_own_tokenizer_is_refused_with_a_remedy_where_it_cannot_serve():
    tokenizer = byte_tokenizer()
    tokenizer.__class__ = type("MistralCommonBackend", (type(tokenizer),), {})
    generator = generator_of(tokenizer, max_new_tokens=2)
    assert isinstance(generator.generate("a"), str)
    uses = [lambda: generator.generate(CHAT), lambda: generator.generate("a", regex="a")]
    for use in (*uses, lambda: hf_paged.create_app(generator._source, tokenizer)):
        with pytest.raises(ValueError, match="mistral_format=False"):
            use()


def test_workers_of_a_data_loader_draw_their_own_samples():
    generator = generator_of(byte_tokenizer(), do_sample=True, seed=0, max_new_tokens=8, temperature=5.0)
    rows = datasets.Dataset.from_dict({"prompt": ["a"] * 8}).to_iterable_dataset(2).map(generator, batched=True)
    assert len({row["completion"] for row in torch.utils.data.DataLoader(rows, None, num_workers=2)}) == 8
