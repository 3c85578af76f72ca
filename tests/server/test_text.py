"""Whole and streamed answers have the same text, whatever the tokenizer and the model make of it."""

import json

import pytest
from tokenizers import Tokenizer, decoders, models, normalizers, processors
from transformers import PreTrainedTokenizerFast

from hf_paged import TextGenerator
from hf_paged.session.text import PieceDecoder, decode
from tests.server.support import TOKENIZER, force, serving, stock_text
from tests.server.test_completions import joined
from tests.server.test_messages import CALL, TOOLS, both_ways, writing
from tests.support.models import byte_tokenizer, text_model, tiny
from tests.text.test_adapters import adapted, using


def piece_tokenizer():
    """As Llama 2's: a text starts with a space that decoding drops, and unknown characters become bytes."""
    letters = "abcdefghijklmnopqrstuvwxyz"
    names = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁", *letters]
    names += [f"▁{letter}" for letter in letters]
    vocabulary = {name: number for number, name in enumerate(names)}
    core = Tokenizer(models.BPE(vocabulary, [("▁", letter) for letter in letters], byte_fallback=True))
    core.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    steps = decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)
    core.decoder = decoders.Sequence(list(steps))
    core.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    return PreTrainedTokenizerFast(tokenizer_object=core, bos_token="<s>", eos_token="</s>", unk_token="<unk>")


def test_bytes_and_spaces_of_sentencepiece():
    tokenizer = piece_tokenizer()
    model, ids = tiny(vocab_size=len(tokenizer)), tokenizer("q你好世界 w").input_ids[1:]
    model.generation_config.sequence_bias = [[ids[:end], 1e3 * end] for end in range(2, len(ids) + 1)]
    with serving(model, tokenizer) as server:
        for stream in (False, True):

            def text(prompt, stream=stream, **settings):
                reply = server.complete(prompt, stream=stream, **settings)
                return joined(reply if stream else [reply])[0]

            assert text("q", max_tokens=8).startswith("你好\ufffd")
            assert text("q", max_tokens=40, stop="好") == "你" and text("q你好世界", max_tokens=1) == " w"
        assert server.complete("q", max_tokens=40, stop="世").usage.completion_tokens == 9
        offsets = server.complete("a</s>b", echo=True, logprobs=0).choices[0].logprobs.text_offset
        assert offsets == sorted(offsets)
    scores = TextGenerator(model, tokenizer).score(["a ", "a", "a\n"], ["b", " b", "b"])
    assert scores[0] == scores[1] and [len(score.token_logprobs) for score in scores] == [1, 1, 2]


@pytest.mark.parametrize("token", [TOKENIZER("é").input_ids[0], 1])
def test_tokens_that_give_no_text_are_not_decoded_again_and_again(token):
    pieces, tokens = PieceDecoder(TOKENIZER), [*[token] * 500, *TOKENIZER("é!").input_ids]
    texts = [(pieces.push(each), len(pieces._window)) for each in tokens]
    assert "".join(text for text, _ in texts) == decode(TOKENIZER, tokens) and max(n for _, n in texts) < 50


@pytest.mark.sweep
@pytest.mark.parametrize(("stop", "expected"), [("s", "onetwo"), (">", "onetwo"), ("et", "on"), ("<s>", "one")])
def test_stop_matches_what_is_shown_or_a_whole_special_token(stop, expected):
    force(model := text_model(), "one<s>two")
    for running in (serving(model), writing("one<s>two")):
        with running as server:
            assert [choice.message.content for choice in both_ways(server, stop=stop)] == [expected] * 2


def test_a_call_outlasts_a_malformed_one():
    with writing(f"{CALL}<call>[bad</call>") as server:
        for choice in both_ways(server, tools=TOOLS):
            assert (len(choice.message.tool_calls), choice.message.content) == (1, "<call>[bad</call>")


def test_no_stop_string_cuts_a_forced_call_and_one_with_no_parameters_has_none():
    bare = [{"type": "function", "function": {"name": "f", "parameters": {"type": "object", "properties": {}}}}]
    with serving(text_model(max_position_embeddings=1024)) as server:
        for choice in both_ways(server, tools=TOOLS[1:], tool_choice="required", stop="loud"):
            assert choice.finish_reason == "tool_calls" and "loud" in choice.message.tool_calls[0].function.arguments
        for choice in both_ways(server, tools=bare, tool_choice="required"):
            assert json.loads(choice.message.tool_calls[0].function.arguments) == {}


def test_a_response_template_that_does_not_fit_the_chat_template_is_not_used():
    force(model := tiny("qwen2", vocab_size=259), "answer")
    with serving(model, byte_tokenizer()) as server:
        assert server.chat("<think> or <tool_call>x</tool_call>?").choices[0].message.content == "answer"


def test_defaults_follow_the_generation_config_and_the_pool():
    force(model := text_model(), "abc")
    model.generation_config.temperature = 0.0
    with serving(model, num_blocks=16) as server:
        assert server.chat(temperature=None, logit_bias={"5": 0}).choices[0].message.content == "abc"
        server.model.generation_config.sequence_bias = None
        reply = server.chat(max_tokens=None, logit_bias={"2": -100})
        assert (reply.choices[0].finish_reason, reply.usage.total_tokens) == ("length", 64)


def test_an_adapter_with_the_served_name_is_that_adapter():
    (model := adapted()).get_base_model().name_or_path = "b"
    with serving(model) as server, using(server.stock, "b") as stock:
        assert server.complete(model="b").choices[0].text == stock_text(stock.get_base_model(), "one", 16)
