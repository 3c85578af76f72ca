"""The `continuous` route: a call becomes one request of the engine, and its tokens become stock's output."""

import time
from collections import abc
from collections.abc import Hashable
from typing import Any, NamedTuple, cast

import numpy as np
import torch
from torch import Tensor
from transformers.generation import GenerateBeamDecoderOnlyOutput, GenerateDecoderOnlyOutput
from transformers.generation.streamers import BaseStreamer

from hf_paged.engine.cuda.transfer import upload
from hf_paged.engine.decoding.beams import BeamDecoder, BeamSearch, BeamSettings
from hf_paged.engine.decoding.logprobs import Logprob
from hf_paged.engine.decoding.sample import SampleDecoder
from hf_paged.engine.ngram import NGramDrafter
from hf_paged.engine.request import Decoder, Drafter, FinishReason, Request
from hf_paged.errors import PagedError, Refusal
from hf_paged.patches import compat
from hf_paged.patches.cache.access import cache_of_output
from hf_paged.patches.cache.paged_cache import PagedCache
from hf_paged.patches.compat import CACHE
from hf_paged.patches.generate import progress
from hf_paged.patches.generate.extras import Extras
from hf_paged.patches.generate.processors import sampling_params, warn_as_stock
from hf_paged.patches.model.packed import unpad
from hf_paged.patches.route import GenerateCall, Route
from hf_paged.patches.runtime import Runtime


class Sample(NamedTuple):
    """One sequence of a call's output, with no prompt and no padding."""

    tokens: list[int]
    reason: FinishReason
    logprobs: list[Logprob] | None = None


class ContinuousCall:
    """Submits a `generate` call to the engine as it is constructed. Dropping it aborts the request."""

    def __init__(
        self,
        runtime: Runtime,
        route: Route,
        call: GenerateCall,
        owner: Hashable = None,
        extras: Extras | None = None,
        adapters: abc.Sequence[str | None] = (),  # of each prompt, if the route's model mixes them
    ) -> None:
        assert route.prepared is not None
        prepared = route.prepared
        self.runtime, self.prepared, self.call = runtime, prepared, call
        self.taken = runtime.last_call.taken
        config, repeats = call.config, call.repeats
        # Read now, as each value that is still on a GPU costs a sync.
        pad, eos = compat.pad_token(config), compat.eos_tokens(config)
        self._pad = None if pad is None else int(pad)
        self._eos = [] if eos is None else eos.tolist()
        seed = extras.seed if extras else None
        if seed is None:
            seed = runtime.world.draw_seed() if config.do_sample else 0
        params = sampling_params(call.host_ids, call.processors, call.criteria, config, seed, prepared.packed.chooser)
        params = extras.applied_to(params) if extras else params
        self._decoder: Decoder
        if config.num_beams > 1:
            self._decoder = BeamDecoder(params, self._beam_settings())
        else:
            self._decoder = SampleDecoder(params, repeats, may_run_ahead=not call.has_foreign_streamer)
        tokens, media = route.prompts or (unpad(call.host_ids[::repeats], call.mask[::repeats]), {})
        request = Request(tokens, self._decoder, prepared.batch_key, prepared.salt, owner or object(), media=media)
        request.adapters = dict(enumerate(map(prepared.packed.adapter_choices.index, adapters)))
        if isinstance(self._decoder, SampleDecoder) and prepared.takes_drafts and not call.has_foreign_streamer:
            request.drafter, request.max_drafts = self._drafter(), config.prompt_lookup_num_tokens
        self.media_bytes = sum(each.embeddings.vectors.nbytes for each in media.values())
        call.images.clear()  # they are far larger than their embeddings
        self.handle = prepared.engine.submit(request)

    def run(self) -> Any:
        """Run steps until the call is done, and return its output."""
        streamer = self.call.loop_arguments.get("streamer")
        try:
            if streamer is None:
                self._wait()
            else:
                self._stream(streamer)
        finally:
            self.handle.abort()
        output = self.output()
        if streamer is not None:
            streamer.end()
        return output

    def output(self) -> Any:
        """Return what stock's `generate` would, or raise the request's error."""
        outputs, call = self.handle.result(), self.call
        self.runtime.last_call.taken = self.taken
        if isinstance(self._decoder, BeamDecoder):
            return self._beam_output(self._decoder.searches)
        warn_as_stock(call.criteria, call.input_ids.shape[1] + max(map(len, outputs)))
        sequences = _join(call.input_ids, outputs, self._pad or 0)
        if not call.config.return_dict_in_generate:
            return sequences
        return GenerateDecoderOnlyOutput(sequences=sequences, **{CACHE: self._cache(sequences)})

    def samples(self) -> list[Sample]:
        """Return the sequences of `output`."""
        self.output()
        decoder = self._decoder
        if isinstance(decoder, BeamDecoder):
            best = [(s, h.tokens) for s in decoder.searches for h in s.best[: self.call.config.num_return_sequences]]
            return [Sample(list(tokens), search.params.finish_reason(tokens)) for search, tokens in best]
        logprobs = cast(SampleDecoder, decoder).logprobs
        return [
            Sample(o.tolist(), decoder.ends[row].reason, logprobs.get(row)) for row, o in enumerate(decoder.outputs)
        ]

    def _drafter(self) -> Drafter | None:
        if self.call.assistant_model is not None:
            assistant = self.runtime.assistant(self.call.assistant_model)
            return None if isinstance(assistant, Refusal) else assistant
        return NGramDrafter() if self.runtime.options.speculate or self.call.config.prompt_lookup_num_tokens else None

    def _wait(self) -> None:
        handle, started_at = self.handle, time.monotonic()
        is_watched = self.runtime.options.progress is True or progress.observer.get() is not None
        if not is_watched and handle.wait(progress.DELAY_SECONDS):
            return
        with progress.Progress(self.runtime, len(self._decoder.outputs), "row", started_at) as bar:
            while not handle.done:
                handle.step()
                bar.update(len(self._decoder.ends), lambda: handle.request.num_generated)

    def _stream(self, streamer: BaseStreamer) -> None:
        is_foreign = self.call.has_foreign_streamer
        for event in self.handle.events():
            if is_foreign:  # it may edit the weights and restore them unseen
                self.handle.stop_sharing()
            streamer.put(torch.tensor([event.token], device="cpu"))
            self.prepared.packed.note_moved_weights()
            if is_foreign and not self.handle.done and self.runtime.world.size == 1:
                self._follow_model()

    def _follow_model(self) -> None:
        """Go on with the model as it is now, over the KV so far, as stock would after a streamer has changed it."""
        now = self.runtime.prepare(self.prepared.weights, reruns_foreign_code=False)
        now = self.runtime.mixing_adapters(now) if self.prepared.packed.mixes_adapters else now
        if isinstance(now, Refusal) or now.engine is not self.prepared.engine:
            cause = now.reason if isinstance(now, Refusal) else "its keys and values have another shape or place"
            raise PagedError(f"the streamer has changed the model, so that this call cannot go on: {cause}")
        if now.packed is not self.prepared.packed:
            self.prepared = now
            self.handle.switch_model(now.batch_key)

    def _beam_settings(self) -> BeamSettings:
        config = self.call.config
        num_candidates = max(2, 1 + len(self._eos)) * config.num_beams
        ranked = bool(config.do_sample) and compat.ranks_sampled_beams()
        return BeamSettings(config.num_beams, num_candidates, config.length_penalty, config.early_stopping, ranked)

    def _beam_output(self, searches: list[BeamSearch]) -> Any:
        config, input_ids = self.call.config, self.call.input_ids
        warn_as_stock(self.call.criteria, input_ids.shape[1] + max(len(each.beams[0].tokens) for each in searches))
        fill = (self._pad or self._eos[0]) if self._eos else -1
        best = [(each.row, hypothesis) for each in searches for hypothesis in each.best[: config.num_return_sequences]]
        prompts = input_ids[upload([row for row, _ in best], input_ids.device)]
        sequences = _join(prompts, [hypothesis.tokens for _, hypothesis in best], fill)
        if not config.return_dict_in_generate:
            return sequences
        parents = _pad([[row + parent for parent in hypothesis.parents] for row, hypothesis in best], -1)
        running = _join(input_ids, [beam.tokens for each in searches for beam in each.beams], max(fill, 0))
        return GenerateBeamDecoderOnlyOutput(
            sequences=sequences,
            beam_indices=upload(parents, input_ids.device, torch.int32),
            **{CACHE: self._cache(running)},
        )

    def _cache(self, sequences: Tensor) -> PagedCache | None:
        if not self.call.config.use_cache:
            return None
        return cache_of_output(self.runtime, self.prepared, sequences, self.call.mask)


def _join(input_ids: Tensor, outputs: abc.Sequence[abc.Sequence[int]], fill: int) -> Tensor:
    new = _pad(outputs, fill)
    return torch.cat([input_ids.long(), new if input_ids.is_cpu else upload(new, input_ids.device)], dim=1)


def _pad(rows: abc.Sequence[abc.Sequence[int]], fill: int) -> Tensor:
    padded = np.full((len(rows), max(map(len, rows))), fill, dtype=np.int64)
    for target, row in zip(padded, rows, strict=True):
        target[: len(row)] = row
    return torch.from_numpy(padded)
