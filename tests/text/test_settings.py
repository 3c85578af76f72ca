"""Details, each row's own settings, seeds, grammars and recorded errors, on the engine and on a slower route."""

import dataclasses
import json
import re

import datasets
import jsonschema
import pydantic
import pytest
import torch

import hf_paged
from hf_paged import Completion, TextGenerator
from hf_paged.session.grammars import Grammars
from tests.support.models import EOS, assert_route, byte_tokenizer, pair, text_model

TEXTS = ["one", "a much longer prompt than the others", "नमस्ते 🌍", "one"]
SAMPLED = {"do_sample": True, "max_new_tokens": 12}
TOKENIZER = byte_tokenizer()


@pytest.fixture(params=["continuous", "cache"])
def route(request):
    return request.param


def make(route="continuous", options=None, model=None, **settings):
    stock, paged = pair(model or text_model(), route="auto" if route == "continuous" else route, **options or {})
    return stock, paged, TextGenerator(paged, TOKENIZER, **{"max_new_tokens": 8} | settings)


def stock_tokens(stock, text, **settings):
    ids = TOKENIZER(text, return_tensors="pt").input_ids
    return stock.generate(ids, attention_mask=torch.ones_like(ids), **settings)[0, ids.shape[1] :].tolist()


@torch.no_grad()
def own_logprobs(stock, text, tokens):
    prompt = TOKENIZER(text).input_ids
    return stock(torch.tensor([prompt + tokens])).logits[0, len(prompt) - 1 : -1].log_softmax(-1)


@pytest.mark.parametrize(
    "settings",
    [{}, {"repetition_penalty": 3.0, "temperature": 0.5, "num_return_sequences": 2} | SAMPLED, {"num_beams": 2}],
)
def test_logprobs_are_the_models_own(route, settings):
    stock, paged, generator = make(route, {"num_blocks": 30 if route == "continuous" else None}, **settings)
    results = generator.generate(TEXTS, [{"logprobs": 3}, {"logprobs": 0}, {"details": True}, {"logprobs": 1}])
    assert_route(paged, "lockstep" if (route, settings) == ("continuous", {"num_beams": 2}) else route)
    for text, own, count in zip(TEXTS, results, (3, 0, None, 1), strict=True):
        for result in own if isinstance(own, list) else [own]:
            assert result.text == TOKENIZER.decode(result.token_ids, skip_special_tokens=True)
            assert result.prompt_tokens == len(text.encode()) and result.error is None
            assert (result.logprobs is None, result.top_logprobs is None) == (count is None, not count)
            expected = own_logprobs(stock, text, result.token_ids)
            if count is not None:
                assert result.logprobs == pytest.approx(
                    expected[range(len(expected)), result.token_ids].tolist(), abs=1e-4
                )
            for best, row in zip(result.top_logprobs or (), expected, strict=False):
                assert [each["token_id"] for each in best] == row.topk(count).indices.tolist()
                assert [each["logprob"] for each in best] == pytest.approx(row.topk(count).values.tolist(), abs=1e-4)


def test_each_row_gets_what_it_would_alone_with_its_finish_reason(route):
    stock, paged, generator = make(route, details=True)
    third = stock_tokens(stock, TEXTS[2], max_new_tokens=3)[-1]
    settings = [
        None,
        {"max_new_tokens": 3.0, "top_k": None},
        {"eos_token_id": third},
        {"repetition_penalty": 5, "num_beams": 2},
    ]
    results = generator.generate(TEXTS, settings)
    assert_route(paged, route)
    plain = [{}, {"max_new_tokens": 3}, {"eos_token_id": third}, {"repetition_penalty": 5.0, "num_beams": 2}]
    assert [r.token_ids for r in results] == [
        stock_tokens(stock, t, **{"max_new_tokens": 8} | s) for t, s in zip(TEXTS, plain, strict=True)
    ]
    assert [result.finish_reason for result in results] == ["length", "length", "stop", "length"]
    assert route != "continuous" or hf_paged.stats(paged).peak_running >= 4


def test_presence_and_frequency_penalties_count_generated_tokens(route):
    stock, _, generator = make(route, details=True, max_new_tokens=30, eos_token_id=999)

    def penalty(ids, scores):
        counts = torch.bincount(ids[0, 3:], minlength=scores.shape[1])
        return scores + 3.0 * (counts > 0) - 1.0 * counts

    expected = stock_tokens(stock, "one", max_new_tokens=30, eos_token_id=999, logits_processor=[penalty])
    assert generator.generate("one", presence_penalty=-3, frequency_penalty=1).token_ids == expected
    assert generator.generate("one").token_ids != expected


def test_a_rows_own_seed_fixes_its_sample_wherever_it_stands(route):
    _, _, generator = make(route, **SAMPLED)
    alone, state = generator.generate(["one"], [{"seed": 7}])[0], torch.get_rng_state()
    others = generator.generate(["two", "one", "one", "one"], [None, {"seed": 8}, {"seed": 7}, {"seed": 7}], seed=1)
    assert others[2:] == [alone] * 2 and others[1] != alone
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize("is_lazy", [False, True])
def test_a_shared_seed_gives_each_row_its_own_stream_however_map_batches_them(is_lazy):
    _, _, generator = make(**SAMPLED, seed=3, min_new_tokens=12)
    expected, data = generator.generate(["one"] * 10), datasets.Dataset.from_dict({"prompt": ["one"] * 10})
    assert len(set(expected)) == 10 and "".join(generator.stream("one")) == expected[0]
    for size in (3, 10):
        mapped = (data.to_iterable_dataset() if is_lazy else data).map(generator, batched=True, batch_size=size)
        assert [row["completion"] for row in mapped] == expected
    assert [text for _ in range(2) for text in generator({"prompt": ["one"] * 5})["completion"]] == expected


class Pet(pydantic.BaseModel):
    is_old: bool
    legs: int = pydantic.Field(ge=0, le=9)


SCHEMAS = [
    Pet.model_json_schema(),
    {"type": "array", "items": {"enum": ["é", 1, None]}, "maxItems": 3},
    {"type": "object", "properties": {"name": {"type": "string", "maxLength": 4}}, "required": ["name"]},
]


def test_200_rows_under_mixed_grammars_in_a_tight_pool(monkeypatch):
    _, paged, generator = make(options={"num_blocks": 200}, **SAMPLED | {"max_new_tokens": 40}, details=True, seed=0)
    compiled, real = [], Grammars._compile_anew
    monkeypatch.setattr(Grammars, "_compile_anew", lambda *args: compiled.append(args) or real(*args))
    settings = [*({"json_schema": schema} for schema in SCHEMAS), {"regex": "[a-c]{3}-[0-9]"}, {}] * 40
    results = generator.generate(["one"] * 200, settings)
    assert_route(paged, "continuous")
    assert len(compiled) == 4 and hf_paged.stats(paged).preemptions
    ended = [
        (own, result.text)
        for own, result in zip(settings, results, strict=True)
        if own and result.finish_reason == "stop"
    ]
    assert len(ended) >= 120 and {result.finish_reason for result in results} == {"stop", "length"}
    for own, text in ended:
        if "regex" in own:
            assert re.fullmatch(own["regex"], text)
        else:
            jsonschema.validate(json.loads(text), own["json_schema"])


@pytest.mark.parametrize(
    "settings", [SAMPLED | {"num_return_sequences": 3, "temperature": 5.0}, {"num_beams": 3, "num_return_sequences": 3}]
)
def test_samples_and_beams_each_have_their_own_matcher(route, settings):
    _, paged, generator = make(route, **settings | {"max_new_tokens": 40}, json_schema=Pet, seed=0)
    assert len({Pet.model_validate_json(text).model_dump_json() for text in generator.generate("one")}) > 1
    assert_route(paged, route)


def test_a_stream_follows_a_grammar_and_a_model_with_no_eos_borrows_the_tokenizers(route):
    _, _, generator = make(route, model=text_model(eos_token_id=None))
    assert re.fullmatch("[0-9]{3}", "".join(generator.stream("one", regex="[0-9]{3}")))


def test_a_grammar_that_other_settings_rule_out_is_an_error_and_no_invalid_text(route):
    with pytest.raises(ValueError, match=r"row 0 cannot go on.*min_new_tokens"):
        make(route)[2].generate(["one"], regex="ab", min_new_tokens=5)


def test_an_object_gets_only_its_listed_properties_unless_the_schema_needs_more():
    a, b = ({"type": "object", "properties": {key: {"const": 1}}, "required": [key]} for key in "ab")
    schemas = [
        {"$defs": {"a": a}, "$ref": "#/$defs/a"},
        a | {"required": ["a", "b"]},
        {"allOf": [a, b]},
        a | {"anyOf": [b]},
    ]
    texts = make(max_new_tokens=13)[2].generate(["one"] * 4, [{"json_schema": schema} for schema in schemas])
    assert texts[0] == '{"a": 1}' and all(text.startswith('{"a": 1, "b"') for text in texts[1:])


BAD_SETTINGS = [
    ({"temprature": 1.0}, "temprature"),
    ({"max_new_tokens": "5"}, "max_new_tokens is '5'"),
    ({"max_new_tokens": -1, "top_k": 4}, "max_new_tokens=-1\\."),
    ({"do_sample": True, "top_p": 7}, "top_p=7"),
    ({"bad_words_ids": [[5], [6, 10**6]]}, "bad_words_ids holds the token id 1000000"),
    ({"sequence_bias": [[[10**6], 2.0]]}, "sequence_bias holds the token id 1000000"),
    ({"forced_eos_token_id": 10**6}, "forced_eos_token_id holds the token id 1000000"),
    ({"logprobs": 1000}, "logprobs is 1000"),
    ({"json_schema": {"type": "strnig"}}, "json_schema cannot be compiled.*strnig"),
    ({"json_schema": {"enum": ["x" * 300_000]}}, "the limit is 262,144"),
    ({"regex": "(a"}, "regex cannot be compiled"),
    ({"adapter": "french"}, "no adapter 'french'"),
    ([1], "must be a dict"),
]


@pytest.mark.sweep
@pytest.mark.parametrize(("settings", "message"), BAD_SETTINGS, ids=[message for _, message in BAD_SETTINGS])
def test_a_bad_setting_names_itself_and_its_row_before_any_work(settings, message):
    _, paged, generator = make()
    with pytest.raises(ValueError, match=f"(?s)row 2 has a bad setting: .*{message}"):
        generator.generate(TEXTS, [None, {}, settings, None])
    assert hf_paged.stats(paged).computed_tokens == 0


def test_recorded_errors_cost_the_other_rows_nothing(route):
    _, paged, generator = make(route, {"num_blocks": 20}, details=True, eos_token_id=999)
    prompts, settings = (
        ["one", None, "x" * 500, "one", "one", "two"],
        [*[None] * 3, {"nonsense": 1}, {"max_new_tokens": 99}, None],
    )
    results = generator.generate(prompts, settings, on_error="record")
    assert [results[0], results[5]] == generator.generate(["one", "two"])
    for number, result in enumerate(results[1:5], 1):
        assert (result.text, result.finish_reason) == (None, "error")
        assert f"row {number} " in result.error or route == "cache"
    assert generator.generate(["one", 5], on_error="record", details=False)[1] is None
    assert hf_paged.stats(paged).blocks_in_use == 0
    with pytest.raises(ValueError, match="nonsense"):  # no row is to blame
        generator.generate(["one"], on_error="record", nonsense=1)


@pytest.mark.parametrize("form", [None, "arrow"])
def test_a_column_of_settings_and_a_struct_whose_first_batch_shows_little_of_its_type(form):
    _, _, generator = make(settings_column="own", on_error="record", max_new_tokens=40, details=True)
    settings = [
        None,
        {"max_new_tokens": 2},
        {"json_schema": SCHEMAS[2]},
        {"json_schema": SCHEMAS[0], "logprobs": 1},
        {"top_k": -1, "do_sample": True},
    ]
    data = datasets.Dataset.from_dict({"prompt": ["one"] * 5, "own": settings}).with_format(form)
    results = data.map(generator, batched=True, batch_size=2, writer_batch_size=2).with_format(None)["completion"]
    results = [Completion(**each) for each in results]
    assert len(results[1].token_ids) == 2 and results[2].text.startswith('{"name": "') and "top_k" in results[4].error
    assert Pet.model_validate_json(results[3].text) and len(results[3].top_logprobs) == len(results[3].token_ids)
    assert (
        dataclasses.asdict(results[0]) == dataclasses.asdict(generator.generate("one"))
        and results[3].token_ids[-1] == EOS
    )


def test_a_rows_template_arguments_add_to_the_shared_ones():
    tokenizer, (_, paged) = byte_tokenizer(), pair(text_model())
    tokenizer.chat_template = "{{ a }}{{ b }}{{ messages[0].content }}"
    generator, chat = (
        TextGenerator(paged, tokenizer, chat_template_kwargs={"a": "A", "b": "B"}, max_new_tokens=5),
        [{"role": "user", "content": "c"}],
    )
    assert generator.generate([chat, chat], [None, {"chat_template_kwargs": {"b": "x"}}]) == generator.generate(
        ["ABc", "Axc"]
    )
    with pytest.raises(ValueError, match="a dict or None for each of the 2 prompts"):
        generator.generate(["a", "b"], [{}])


def test_a_shared_seed_gives_each_row_its_stream_in_a_function_of_ones_own():
    _, _, generator = make(**SAMPLED, seed=1, min_new_tokens=12)
    dataset = datasets.Dataset.from_dict({"prompt": ["one"] * 6})
    expected = generator.generate(list(dataset["prompt"]))
    for settings in ({"batched": True, "batch_size": 2}, {}):
        mapped = dataset.map(lambda rows: {"text": generator.generate(rows["prompt"])}, **settings)
        assert list(mapped["text"]) == expected and len(set(expected)) == 6
    pairs = dataset.map(lambda row: {"texts": generator.generate([row["prompt"]] * 2)})
    assert len({text for texts in pairs["texts"] for text in texts}) == 12


def test_a_column_keeps_its_type_and_the_order_of_each_schema():
    _, paged, _ = make()
    generator = TextGenerator(paged, TOKENIZER, settings_column="own", max_new_tokens=40)

    def mapped(*own):
        dataset = datasets.Dataset.from_dict({"prompt": ["one"] * len(own), "own": list(own)})
        return list(dataset.map(generator, batched=True, batch_size=1)["completion"])

    assert mapped('{"logprobs": 0}', None)[1]["finish_reason"]
    with pytest.raises(ValueError, match="details=True"):
        mapped(None, '{"logprobs": 0}')
    schemas = [
        {"type": "object", "properties": {n: {"const": 1} for n in own}, "required": list(own)} for own in ("b", "ab")
    ]
    assert mapped(*({"json_schema": schema} for schema in schemas)) == ['{"b": 1}', '{"a": 1, "b": 1}']


def test_a_text_that_is_cut_short_of_its_grammar_ends_with_length(route):
    _, _, generator = make(route, regex="ab,c?d", details=True)
    results = generator.generate(["one"] * 2, [{"stop_strings": [","]}, None])
    assert [(result.text[-1], result.finish_reason) for result in results] == [(",", "length"), ("d", "stop")]


@pytest.mark.parametrize("bad", [{"stop_strings": [""]}, {"num_return_sequences": 0}, {"seed": 2.0**30}], ids=str)
def test_a_value_that_would_be_misread_fails_its_row_alone(bad):
    first, second = make(details=True, on_error="record")[2].generate(["one"] * 2, [bad, None])
    assert next(iter(bad)) in first.error and second.error is None
