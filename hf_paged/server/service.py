"""Makes a request into work for the engine. All that can be wrong with it is found here, off the event loop."""

import bisect
import re
import threading
import time
from dataclasses import replace
from typing import Any

from hf_paged.errors import Refusal, RowError
from hf_paged.patches import compat
from hf_paged.patches.generate.batching import Client
from hf_paged.patches.generate.extras import Extras
from hf_paged.patches.generate.stock_loop import generation_setting
from hf_paged.patches.model.adapters import adapter_names
from hf_paged.patches.model.assembly import vocabulary_size
from hf_paged.patches.route import prepare_model
from hf_paged.patches.runtime import PreparedModel, unwrap
from hf_paged.server.chats import ChatFormat, forced_functions, is_anchored, schema_of_call
from hf_paged.server.protocol import ApiError, Body, ChatBody, TextBody
from hf_paged.server.work import Work
from hf_paged.text import TextGenerator, loading
from hf_paged.text.grammars import Grammars
from hf_paged.text.prompts import MAX_PROMPT, StopTexts, text_size
from hf_paged.text.rows import Row, RowMaker

DEFAULT_CONTEXT = 32768  # for a model whose config states none
GREEDY_BELOW = 1e-5  # a temperature


class Service:
    def __init__(self, generator: TextGenerator, name: str | None, base_adapter: str | None = None) -> None:
        """`base_adapter` is that of requests which name none. With None, they get the model as it is."""
        self.generator, self.base_adapter = generator, base_adapter
        self.model, self.tokenizer = generator._load()
        self.base = unwrap(self.model)
        self.name = name or self.base.name_or_path or "default"
        self.context = loading.context_length(self.model) or DEFAULT_CONTEXT
        self.response_template = compat.response_template(self.tokenizer, self.base.config)
        needs_processor = generator._processor_source is not None or not loading.has_text_form(self.model)
        owners = [self.tokenizer, *([generator._load_processor()] if needs_processor else [])]
        if self.response_template is not None and not is_anchored(self.response_template, owners[-1]):
            self.response_template = None
        self.chats = ChatFormat(owners, self.response_template is not None)
        added = self.tokenizer.added_tokens_decoder.items()
        self._special = {token.content: number for number, token in added if token.special}
        self.special_pattern = re.compile("|".join(map(re.escape, self._special)) or "(?!)")
        self._grammars, self._lock = Grammars(self.tokenizer), threading.Lock()
        self._checked: tuple[float, PreparedModel | Refusal | None] = 0.0, None

    @property
    def names(self) -> list[str]:
        return list(dict.fromkeys([self.name, *adapter_names(self.base)]))

    def check_name(self, name: str) -> None:
        if name not in self.names:
            message = f"there is no model {name!r:.200}, only {', '.join(map(repr, self.names))}"
            raise ApiError(message, "model", 404, "model_not_found")

    def work_for(self, body: Body, prompts: list[Any], arrived_at: float) -> Work:
        self.check_name(body.model or self.name)
        settings = self._settings(body)
        if isinstance(body, ChatBody):
            chat, settings["chat_template_kwargs"] = self.chats.read(body)
            prompts = [chat]
        if (size := text_size([prompts, settings.get("chat_template_kwargs")])) > MAX_PROMPT:
            message = f"the prompts have {size:,} characters, and the limit is {MAX_PROMPT:,}"
            raise ApiError(message, code="context_length_exceeded")
        client = self._client(arrived_at)
        try:
            maker = RowMaker(client, self._encode, self._grammars, settings | {"on_error": "raise"})
            rows = [maker.make(n if len(prompts) > 1 else -1, each, place=n) for n, each in enumerate(prompts)]
            inputs = {row: row.inputs() for row in rows}
        except (ValueError, TypeError, RowError) as error:
            is_long = isinstance(error, RowError) and "positions" in error.detail
            raise ApiError(str(error), code="context_length_exceeded" if is_long else None) from None
        for row in rows:
            row.arguments = row.arguments | {"max_new_tokens": self._max_tokens(body, row, client)}
            if body.stop:
                row.extras = replace(row.extras or Extras(), stop=StopTexts(tuple(body.stop), self.tokenizer, False))
        scores = isinstance(body, TextBody) and body.echo and body.logprobs is not None
        return Work(client, rows, inputs, maker.eos(rows[0].arguments), body.stream, body.num_best if scores else None)

    def prompts_of(self, body: Body) -> list[Any]:
        if not isinstance(body, TextBody):
            return [None]
        prompt = body.prompt
        is_single = not isinstance(prompt, list) or not prompt or type(prompt[0]) is int
        return [prompt] if is_single else prompt

    def _encode(self, prompt: Any, images: Any, where: str, template_kwargs: Any) -> Any:
        if template_kwargs or isinstance(prompt, str):  # a chat always has some
            return self.generator._encode(prompt, images, where, template_kwargs)
        if not isinstance(prompt, list) or set(map(type, prompt)) != {int}:
            raise ApiError(f"{where} must be a string, or a list of one or more token ids", "prompt")
        self._check_ids(prompt, "prompt")
        return prompt

    def _check_ids(self, ids: list[int], param: str) -> None:
        size = vocabulary_size(self.base)
        if min(ids) < 0 or max(ids) >= size:
            raise ApiError(f"{param} has a token id outside the model's 0 to {size - 1}", param)

    def _client(self, arrived_at: float) -> Client:
        """Requests share a check for a changed model, if it began after they arrived."""
        with self._lock:
            if self._checked[0] <= arrived_at:
                self._checked = time.monotonic(), prepare_model(Client(self.model).runtime)
            client = Client(self.model, self._checked[1])
        client.mixes_adapters = len(adapter_names(self.base)) > 1
        return client

    def _settings(self, body: Body) -> dict[str, Any]:
        """As `TextGenerator` takes them. What the request leaves open is the generation config's."""
        adapters = adapter_names(self.base)
        is_as_held = self.base_adapter is None and list(adapters) == [self.name]
        adapter = body.model if body.model in adapters and not is_as_held else self.base_adapter
        settings = body.model_dump(include={"seed", "presence_penalty", "frequency_penalty", "repetition_penalty"})
        settings |= {"adapter": adapter, "logprobs": body.num_best, "json_schema": _schema(body), "num_beams": 1}
        settings |= {"min_new_tokens": body.min_tokens, "max_new_tokens": max(1, body.min_tokens or 0)}
        if generation_setting(self.base, {"temperature": body.temperature}, "temperature", 1.0) < GREEDY_BELOW:
            settings |= {"do_sample": False, "num_return_sequences": 1}  # its copies are made afterwards
        else:
            top_k = generation_setting(self.base, {"top_k": body.top_k}, "top_k", 0)
            settings |= body.model_dump(include={"temperature", "top_p", "min_p"})
            settings |= {"do_sample": True, "num_return_sequences": body.n, "top_k": max(0, top_k)}
        if body.logit_bias:
            self._check_ids(list(map(int, body.logit_bias)), "logit_bias")
            own = generation_setting(self.base, {}, "sequence_bias", {})
            biases = {tuple(tokens): bias for tokens, bias in (own.items() if isinstance(own, dict) else own)}
            added = {(int(token),): float(bias) for token, bias in body.logit_bias.items()}
            settings["sequence_bias"] = biases | {key: biases.get(key, 0.0) + bias for key, bias in added.items()}
        if special := [self._special[stop] for stop in body.stop if stop in self._special]:  # they are in no text
            eos = generation_setting(self.base, {}, "eos_token_id", [])
            settings["eos_token_id"] = [*([eos] if isinstance(eos, int) else eos), *special]
        if body.min_tokens and set(body.stop) - self._special.keys():
            raise ApiError("min_tokens does not hold back a stop string: leave out one of them", "min_tokens")
        if isinstance(body, ChatBody) and body.top_logprobs and not body.logprobs:
            raise ApiError("top_logprobs needs logprobs: set that to true", "top_logprobs")
        if isinstance(body, TextBody) and body.best_of not in (None, body.n):
            raise ApiError("best_of must equal n: ask for logprobs, and choose among the samples", "best_of")
        if isinstance(body, TextBody) and body.echo and self.base.config.is_encoder_decoder:
            raise ApiError("an encoder-decoder does not continue its prompt: leave out echo", "echo")
        return {name: value for name, value in settings.items() if value is not None}

    def _max_tokens(self, body: Body, row: Row, client: Client) -> int:
        """By default, the rest of the context, of the pool, or of the lengths at which the model keeps its route."""
        length, asked = row.num_prompt_tokens, body.max_tokens
        if isinstance(body, ChatBody) and body.max_completion_tokens is not None:
            asked = body.max_completion_tokens
        if asked == 0 and not (isinstance(body, TextBody) and body.echo):
            raise ApiError("max_tokens must be at least 1, unless the prompt is echoed", "max_tokens")
        if asked is None:
            end = self.context
            if isinstance(prepared := client.prepared(may_mix=False), PreparedModel):
                capacity = prepared.engine.runner.capacity
                end = bisect.bisect(range(1, end + 1), False, key=lambda n: capacity.refusal(0, n) is not None)
                end = min([end, *(n for n in prepared.packed.limits if n > length)])
            asked = max(1, end - length)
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
