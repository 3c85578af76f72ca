"""Makes a request into a stream of the session. All that can be wrong with it is found here, off the event loop."""

import hashlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from hf_paged.errors import RowError, RowTooLongError
from hf_paged.server import costs
from hf_paged.server.chats import Chats
from hf_paged.server.protocol import ApiError, Body, ChatBody, TextBody, to_json
from hf_paged.session import RowBatch, RowInput, Session, StopTexts, Stream, TokenIds
from hf_paged.session.grammars import in_llguidance
from hf_paged.session.settings import Settings
from hf_paged.session.text import StopWhenTold

DEFAULT_CONTEXT = 32768  # for a model whose config states none
GREEDY_BELOW = 1e-5  # a temperature


class Order(NamedTuple):
    """A request that has been read, before anything is compiled or computed for it."""

    body: Body
    prompts: list[Any]
    settings: dict[str, Any]
    grammars: list[str]  # that compiling its schemas would take


@contextmanager
def as_refusal() -> Iterator[None]:
    try:
        yield
    except (ValueError, TypeError, RowError) as error:
        raise ApiError(
            str(error), code="context_length_exceeded" if isinstance(error, RowTooLongError) else None
        ) from None


class Service:
    def __init__(self, session: Session, name: str | None, base_adapter: str | None = None) -> None:
        """`base_adapter` is that of requests which name none. With None, they get the model as it is."""
        self.session, self.base_adapter, self.tokenizer = session, base_adapter, session.tokenizer
        self.name = name or session.base.name_or_path or "default"
        self.context = session.context_length or DEFAULT_CONTEXT
        self.chats = Chats(session)
        self._special = {text: token for token, text in self.chats.parsers.special.items()}

    @property
    def names(self) -> list[str]:
        return list(dict.fromkeys([self.name, *self.session.adapter_names]))

    def check_name(self, name: str) -> None:
        if name not in self.names:
            message = f"there is no model {name!r:.200}, only {', '.join(map(repr, self.names))}"
            raise ApiError(message, "model", 404, "model_not_found")

    def read(self, body: Body, check: Callable[[], None]) -> Order:
        """`check` raises once the client has left."""
        self.check_name(body.model or self.name)
        settings, schema = self._settings(body), _schema(body)
        prompts: list[Any]
        with as_refusal():
            if isinstance(body, ChatBody):
                prompt, settings["chat_template_kwargs"], calls = self.chats.read(body, schema, self.context)
                prompts, schema = [prompt], calls or schema
            else:
                costs.check_size(body.prompts)
                prompts = [self._checked(number, prompt, check) for number, prompt in enumerate(body.prompts)]
            if schema is None:
                return Order(body, prompts, settings, [])
            if body.ignore_eos:
                raise ApiError("a schema, or a call that is held to one, needs an end: drop ignore_eos", "ignore_eos")
            if set(body.stop_token_ids) - {*self._special.values(), *self.session.eos_tokens}:
                message = "an ordinary token could cut a schema's text, or a call, short: stop only at special ones"
                raise ApiError(message, "stop_token_ids")
            return Order(
                body, prompts, settings | {"json_schema": schema}, in_llguidance(Settings(json_schema=schema), {})
            )

    def start(self, order: Order, arrived_at: float, check: Callable[[], None]) -> Stream:
        body, prompts, settings, _ = order
        salt = hashlib.sha256(to_json([body.user, body.safety_identifier, body.prompt_cache_key, body.cache_salt]))
        stop = StopTexts(tuple(body.stop), self.tokenizer, keeps_special=False) if body.stop else None
        mixes, rows, lengths = len(self.session.adapter_names) > 1, [], []
        with as_refusal():
            batch = self.session.batch(settings | {"on_error": "raise"}, None, mixes, arrived_at, salt.digest())
            if stop and isinstance(body, ChatBody):
                stop = StopWhenTold(self.tokenizer)  # as only its reader knows which text is content
            for number, prompt in enumerate(prompts):
                check()
                rows.append(batch.make(RowInput(number if len(prompts) > 1 else None, prompt, place=number, stop=stop)))
                rows[-1].continues_prompt &= not isinstance(body, ChatBody) or body.continue_final_message
                lengths.append(len(rows[-1].prompt_tokens()))
                if sum(lengths) > (limit := max(costs.MAX_PROMPT_TOKENS, self.context)):
                    raise costs.too_long(f"the prompts have over {limit:,} tokens in all: split them")
        room = costs.room_for_answer(body, lengths, sum(len(each) for each in prompts if isinstance(each, str)))
        for row, length in zip(rows, lengths, strict=True):
            row.max_new_tokens = self._max_tokens(body, length, batch, room)
        scores = isinstance(body, TextBody) and body.echo and body.logprobs is not None
        stream = batch.stream(rows, body.stream or isinstance(stop, StopWhenTold), body.num_best if scores else None)
        check()
        stream.embed_images()
        return stream

    def _checked(self, number: int, prompt: Any, check: Callable[[], None]) -> str | TokenIds:
        check()
        if isinstance(prompt, str):
            costs.check_length(self.tokenizer, prompt, self.context)
            return prompt
        if not isinstance(prompt, list) or set(map(type, prompt)) != {int}:
            raise ApiError(f"prompt {number} must be a string, or a list of one or more token ids", "prompt")
        self.check_ids(prompt, "prompt")
        return TokenIds(prompt)

    def check_ids(self, ids: list[Any], param: str) -> None:
        size = self.session.vocabulary_size
        if ids and (set(map(type, ids)) != {int} or min(ids) < 0 or max(ids) >= size):
            raise ApiError(f"{param} has a token id outside the model's 0 to {size - 1}", param)

    def _settings(self, body: Body) -> dict[str, Any]:
        """As `TextGenerator` takes them. Parameters that the request leaves out come from the generation config."""
        adapters = self.session.adapter_names
        is_as_held = self.base_adapter is None and list(adapters) == [self.name]
        adapter = body.model if body.model in adapters and not is_as_held else self.base_adapter
        settings = body.model_dump(include={"seed", "presence_penalty", "frequency_penalty", "repetition_penalty"})
        settings |= {"adapter": adapter, "logprobs": body.num_best, "num_beams": 1}
        settings |= {"min_new_tokens": body.min_tokens, "max_new_tokens": max(1, body.min_tokens or 0)}
        default = self.session.default
        if (default("temperature", 1.0) if body.temperature is None else body.temperature) < GREEDY_BELOW:
            settings |= {"do_sample": False, "num_return_sequences": 1}  # its copies are made afterwards
        else:
            top_k = default("top_k", 0) if body.top_k is None else body.top_k
            settings |= body.model_dump(include={"temperature", "top_p", "min_p"})
            settings |= {"do_sample": True, "num_return_sequences": body.n, "top_k": max(0, top_k)}
        if body.logit_bias:
            self.check_ids(list(map(int, body.logit_bias)), "logit_bias")
            own = default("sequence_bias", {})
            biases = {tuple(tokens): bias for tokens, bias in (own.items() if isinstance(own, dict) else own)}
            added = {(int(token),): float(bias) for token, bias in body.logit_bias.items()}
            settings["sequence_bias"] = biases | {key: biases.get(key, 0.0) + bias for key, bias in added.items()}
        if body.min_tokens and set(body.stop) - self._special.keys():
            raise ApiError("min_tokens does not hold back a stop string: leave out one of them", "min_tokens")
        if isinstance(body, ChatBody) and body.top_logprobs and not body.logprobs:
            raise ApiError("top_logprobs needs logprobs: set that to true", "top_logprobs")
        if isinstance(body, TextBody) and body.best_of not in (None, body.n):
            raise ApiError("best_of must equal n: ask for logprobs, and choose among the samples", "best_of")
        if isinstance(body, TextBody) and body.echo and self.session.base.config.is_encoder_decoder:
            raise ApiError("an encoder-decoder does not continue its prompt: leave out echo", "echo")
        settings = {name: value for name, value in settings.items() if value is not None}
        self.check_ids(body.stop_token_ids, "stop_token_ids")
        ends = body.stop_token_ids + [self._special[stop] for stop in body.stop if stop in self._special]  # in no text
        if ends or body.ignore_eos:
            settings["eos_token_id"] = [*([] if body.ignore_eos else self.session.eos_tokens), *ends] or None
        return settings

    def _max_tokens(self, body: Body, length: int, batch: RowBatch, room: int) -> int:
        """By default, the rest of the context, of the pool, or of the lengths at which the model keeps its route.

        `room` is what the limit on an answer's size leaves.
        """
        asked = body.max_tokens
        if isinstance(body, ChatBody) and body.max_completion_tokens is not None:
            asked = body.max_completion_tokens
        if asked == 0 and not (isinstance(body, TextBody) and body.echo):
            raise ApiError("max_tokens must be at least 1, unless the prompt is echoed", "max_tokens")
        if asked is None:
            asked = max(1, min(batch.longest(length, self.context) - length, room))
        if length + asked > self.context + 1:  # the last token is never fed back
            message = (
                f"the model's maximum context length is {self.context:,} tokens, but the prompt has {length:,} and the "
                f"completion may have {asked:,}: shorten one"
            )
            raise costs.too_long(message)
        if asked > room:
            raise ApiError(
                f"the answer could be over the limit of {costs.MAX_ANSWER:,} tokens, in which each log-probability "
                f"counts as {costs.LOGPROB_COST}: lower n, max_tokens or logprobs, or echo fewer tokens"
            )
        if (body.min_tokens or 0) > asked:
            raise ApiError(f"min_tokens is above the {asked:,} that the completion may have: lower it", "min_tokens")
        return asked


def _schema(body: Body) -> Any:
    kind, schema = body.response_format.type, body.response_format.json_schema
    if (kind == "json_schema") != (schema is not None):
        raise ApiError("response_format needs both the type 'json_schema' and a json_schema", "response_format")
    return schema.value if schema else {"type": "object"} if kind == "json_object" else None
