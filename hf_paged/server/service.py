"""Makes a request into a stream of the session. All that can be wrong with it is found here, off the event loop."""

import re
from typing import Any

from hf_paged.errors import RowError, RowTooLongError
from hf_paged.server.chats import ChatFormat, forced_functions, is_anchored, schema_of_call
from hf_paged.server.protocol import ApiError, Body, ChatBody, TextBody
from hf_paged.session import RowBatch, RowInput, Session, StopTexts, Stream, TokenIds
from hf_paged.session.prompts import MAX_PROMPT, text_size

DEFAULT_CONTEXT = 32768  # for a model whose config states none
GREEDY_BELOW = 1e-5  # a temperature


class Service:
    def __init__(self, session: Session, name: str | None, base_adapter: str | None = None) -> None:
        """`base_adapter` is that of requests which name none. With None, they get the model as it is."""
        self.session, self.base_adapter, self.tokenizer = session, base_adapter, session.tokenizer
        self.name = name or session.base.name_or_path or "default"
        self.context = session.context_length or DEFAULT_CONTEXT
        self.response_template = session.response_template
        owners = [self.tokenizer, session.chat_formatter]
        if self.response_template is not None and not is_anchored(self.response_template, owners[-1]):
            self.response_template = None
        self.chats = ChatFormat(owners, self.response_template is not None)
        added = self.tokenizer.added_tokens_decoder.items()
        self._special = {token.content: number for number, token in added if token.special}
        self.special_pattern = re.compile("|".join(map(re.escape, self._special)) or "(?!)")

    @property
    def names(self) -> list[str]:
        return list(dict.fromkeys([self.name, *self.session.adapter_names]))

    def check_name(self, name: str) -> None:
        if name not in self.names:
            message = f"there is no model {name!r:.200}, only {', '.join(map(repr, self.names))}"
            raise ApiError(message, "model", 404, "model_not_found")

    def stream_for(self, body: Body, prompts: list[Any], arrived_at: float) -> Stream:
        self.check_name(body.model or self.name)
        settings = self._settings(body)
        if isinstance(body, ChatBody):
            chat, settings["chat_template_kwargs"] = self.chats.read(body)
            prompts = [chat]
        if (size := text_size([prompts, settings.get("chat_template_kwargs")])) > MAX_PROMPT:
            message = f"the prompts have {size:,} characters, and the limit is {MAX_PROMPT:,}"
            raise ApiError(message, code="context_length_exceeded")
        stop = StopTexts(tuple(body.stop), self.tokenizer, keeps_special=False) if body.stop else None
        inputs = [RowInput(n if len(prompts) > 1 else None, each, place=n, stop=stop) for n, each in enumerate(prompts)]
        inputs = inputs if isinstance(body, ChatBody) else list(map(self._with_token_ids, inputs))
        mixes = len(self.session.adapter_names) > 1
        try:
            batch = self.session.batch(settings | {"on_error": "raise"}, mixes_adapters=mixes, arrived_at=arrived_at)
            rows = list(map(batch.make, inputs))
            lengths = [len(row.prompt_tokens()) for row in rows]
        except (ValueError, TypeError, RowError) as error:
            code = "context_length_exceeded" if isinstance(error, RowTooLongError) else None
            raise ApiError(str(error), code=code) from None
        for row, length in zip(rows, lengths, strict=True):
            row.max_new_tokens = self._max_tokens(body, length, batch)
        scores = isinstance(body, TextBody) and body.echo and body.logprobs is not None
        return batch.stream(rows, body.stream, body.num_best if scores else None)

    def prompts_of(self, body: Body) -> list[Any]:
        if not isinstance(body, TextBody):
            return [None]
        prompt = body.prompt
        is_single = not isinstance(prompt, list) or not prompt or type(prompt[0]) is int
        return [prompt] if is_single else prompt

    def _with_token_ids(self, given: RowInput) -> RowInput:
        if isinstance(given.prompt, str):
            return given
        if not isinstance(given.prompt, list) or set(map(type, given.prompt)) != {int}:
            raise ApiError(f"{given.name} must be a string, or a list of one or more token ids", "prompt")
        self._check_ids(given.prompt, "prompt")
        return given._replace(prompt=TokenIds(given.prompt))

    def _check_ids(self, ids: list[int], param: str) -> None:
        size = self.session.vocabulary_size
        if min(ids) < 0 or max(ids) >= size:
            raise ApiError(f"{param} has a token id outside the model's 0 to {size - 1}", param)

    def _settings(self, body: Body) -> dict[str, Any]:
        """As `TextGenerator` takes them. Parameters that the request leaves out come from the generation config."""
        adapters = self.session.adapter_names
        is_as_held = self.base_adapter is None and list(adapters) == [self.name]
        adapter = body.model if body.model in adapters and not is_as_held else self.base_adapter
        settings = body.model_dump(include={"seed", "presence_penalty", "frequency_penalty", "repetition_penalty"})
        settings |= {"adapter": adapter, "logprobs": body.num_best, "json_schema": _schema(body), "num_beams": 1}
        settings |= {"min_new_tokens": body.min_tokens, "max_new_tokens": max(1, body.min_tokens or 0)}
        default = self.session.default
        if (default("temperature", 1.0) if body.temperature is None else body.temperature) < GREEDY_BELOW:
            settings |= {"do_sample": False, "num_return_sequences": 1}  # its copies are made afterwards
        else:
            top_k = default("top_k", 0) if body.top_k is None else body.top_k
            settings |= body.model_dump(include={"temperature", "top_p", "min_p"})
            settings |= {"do_sample": True, "num_return_sequences": body.n, "top_k": max(0, top_k)}
        if body.logit_bias:
            self._check_ids(list(map(int, body.logit_bias)), "logit_bias")
            own = default("sequence_bias", {})
            biases = {tuple(tokens): bias for tokens, bias in (own.items() if isinstance(own, dict) else own)}
            added = {(int(token),): float(bias) for token, bias in body.logit_bias.items()}
            settings["sequence_bias"] = biases | {key: biases.get(key, 0.0) + bias for key, bias in added.items()}
        if special := [self._special[stop] for stop in body.stop if stop in self._special]:  # they are in no text
            eos = default("eos_token_id", [])
            settings["eos_token_id"] = [*([eos] if isinstance(eos, int) else eos), *special]
        if body.min_tokens and set(body.stop) - self._special.keys():
            raise ApiError("min_tokens does not hold back a stop string: leave out one of them", "min_tokens")
        if isinstance(body, ChatBody) and body.top_logprobs and not body.logprobs:
            raise ApiError("top_logprobs needs logprobs: set that to true", "top_logprobs")
        if isinstance(body, TextBody) and body.best_of not in (None, body.n):
            raise ApiError("best_of must equal n: ask for logprobs, and choose among the samples", "best_of")
        if isinstance(body, TextBody) and body.echo and self.session.base.config.is_encoder_decoder:
            raise ApiError("an encoder-decoder does not continue its prompt: leave out echo", "echo")
        return {name: value for name, value in settings.items() if value is not None}

    def _max_tokens(self, body: Body, length: int, batch: RowBatch) -> int:
        """By default, the rest of the context, of the pool, or of the lengths at which the model keeps its route."""
        asked = body.max_tokens
        if isinstance(body, ChatBody) and body.max_completion_tokens is not None:
            asked = body.max_completion_tokens
        if asked == 0 and not (isinstance(body, TextBody) and body.echo):
            raise ApiError("max_tokens must be at least 1, unless the prompt is echoed", "max_tokens")
        if asked is None:
            asked = max(1, batch.longest(length, self.context) - length)
        if length + asked > self.context + 1:  # the last token is never fed back
            message = (
                f"the model's maximum context length is {self.context:,} tokens, but the prompt has {length:,} and the "
                f"completion may have {asked:,}: shorten one"
            )
            raise ApiError(message, code="context_length_exceeded")
        if (body.min_tokens or 0) > asked:
            raise ApiError(f"min_tokens is above the {asked:,} that the completion may have: lower it", "min_tokens")
        return asked


def _schema(body: Body) -> Any:
    if isinstance(body, ChatBody) and (functions := forced_functions(body)):
        return schema_of_call(functions)
    kind, schema = body.response_format.type, body.response_format.json_schema
    if (kind == "json_schema") != (schema is not None):
        raise ApiError("response_format needs both the type 'json_schema' and a json_schema", "response_format")
    return schema.value if schema else {"type": "object"} if kind == "json_object" else None
