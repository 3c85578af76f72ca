"""A prepared call as one request of the engine."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from hf_paged.engine.decoding.beams import BeamDecoder, BeamSettings
from hf_paged.engine.decoding.logprobs import Logprob
from hf_paged.engine.decoding.sample import SampleDecoder, SamplingParams
from hf_paged.engine.ngram import NGramDrafter
from hf_paged.engine.request import Decoder, Drafter, FinishReason, Request
from hf_paged.errors import Refusal
from hf_paged.patches import compat
from hf_paged.patches.generate.call import GenerateCall
from hf_paged.patches.generate.media import Prompts
from hf_paged.patches.generate.processors import warn_as_stock
from hf_paged.patches.runtime import PreparedModel, Runtime


class Sample(NamedTuple):
    """One sequence of a call's output, with no prompt and no padding."""

    tokens: list[int]
    reason: FinishReason
    logprobs: list[Logprob] | None = None


@dataclass(frozen=True, eq=False)
class Owner:
    """Whoever submits some calls. Together they get one share of the batch."""

    is_streamed: bool = False  # as in a `Request`
    is_read_ahead: bool = False


class Submission:
    """Dropping it aborts the request."""

    def __init__(self, runtime: Runtime, prepared: PreparedModel, call: GenerateCall, params: SamplingParams) -> None:
        """`call` gives the settings that are not in `params`."""
        self.runtime, self.prepared, self.call, self.params = runtime, prepared, call, params
        self.taken = runtime.last_call.taken
        self.decoder: Decoder
        if call.config.num_beams > 1:
            self.decoder = BeamDecoder(params, self._beam_settings())
        else:
            self.decoder = SampleDecoder(params, call.repeats, may_run_ahead=not call.has_foreign_streamer)

    def submit(self, prompts: Prompts, owner: Owner | None = None, adapters: Sequence[str | None] = ()) -> None:
        """`adapters` has each prompt's, if the prepared model mixes them."""
        prepared, call, (tokens, media) = self.prepared, self.call, prompts
        owner = owner or Owner(is_streamed=call.has_foreign_streamer)
        request = Request(tokens, self.decoder, prepared.batch_key, prepared.salt, owner, media=media)
        request.is_streamed, request.is_read_ahead = owner.is_streamed, owner.is_read_ahead
        request.adapters = dict(enumerate(map(prepared.packed.adapter_choices.index, adapters)))
        if isinstance(self.decoder, SampleDecoder) and prepared.takes_drafts and not call.has_foreign_streamer:
            request.drafter, request.max_drafts = self._drafter(), call.config.prompt_lookup_num_tokens
        self.media_bytes = sum(each.embeddings.vectors.nbytes for each in media.values())
        call.images.clear()  # they are far larger than their embeddings
        self.handle = prepared.engine.submit(request)

    def wait(self) -> None:
        """Run steps until the request is done, and raise its error or warn as stock would."""
        outputs: Sequence[Sequence[int]] = self.handle.result()
        self.runtime.last_call.taken = self.taken
        if isinstance(self.decoder, BeamDecoder):
            outputs = [search.beams[0].tokens for search in self.decoder.searches]
        generated = min(max(map(len, outputs)), self.params.max_new_tokens - 1)
        warn_as_stock(self.call.criteria, self.params.prompts.shape[1] + generated)

    def samples(self) -> list[Sample]:
        self.wait()
        decoder = self.decoder
        if isinstance(decoder, BeamDecoder):
            best = [(s, h.tokens) for s in decoder.searches for h in s.best[: self.call.config.num_return_sequences]]
            return [Sample(list(tokens), search.params.finish_reason(tokens)) for search, tokens in best]
        return [
            Sample(list(tokens), decoder.ends[row].reason, rest) for row, (tokens, rest) in enumerate(self.so_far())
        ]

    def so_far(self) -> list[tuple[Sequence[int], list[Logprob] | None]]:
        """Each sample's tokens, and their log-probabilities. Beams have none before their end."""
        if not isinstance(self.decoder, SampleDecoder):
            return []
        return [(tokens, self.decoder.logprobs.get(row)) for row, tokens in enumerate(self.decoder.outputs)]

    def _drafter(self) -> Drafter | None:
        if self.call.assistant_model is not None:
            assistant = self.runtime.assistant(self.call.assistant_model)
            return None if isinstance(assistant, Refusal) else assistant
        return NGramDrafter() if self.runtime.options.speculate or self.call.config.prompt_lookup_num_tokens else None

    def _beam_settings(self) -> BeamSettings:
        config = self.call.config
        num_candidates = max(2, 1 + len(self.call.eos)) * config.num_beams
        ranked = bool(config.do_sample) and compat.ranks_sampled_beams()
        return BeamSettings(config.num_beams, num_candidates, config.length_penalty, config.early_stopping, ranked)
