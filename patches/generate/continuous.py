"""The `continuous` route: a call becomes one request of the engine, and its tokens become stock's output."""

import time
from collections import abc
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers.generation import GenerateBeamDecoderOnlyOutput, GenerateDecoderOnlyOutput
from transformers.generation.streamers import BaseStreamer

from hf_paged.engine.cuda.transfer import upload
from hf_paged.engine.decoding.beams import BeamDecoder, BeamSearch
from hf_paged.engine.decoding.sample import SamplingParams
from hf_paged.errors import PagedError, Refusal
from hf_paged.patches import compat
from hf_paged.patches.cache.access import cache_of_output
from hf_paged.patches.cache.paged_cache import PagedCache
from hf_paged.patches.compat import CACHE
from hf_paged.patches.generate import progress
from hf_paged.patches.generate.call import GenerateCall
from hf_paged.patches.generate.media import Prompts
from hf_paged.patches.generate.processors import sampling_params
from hf_paged.patches.generate.row_options import RowOptions, seeded
from hf_paged.patches.generate.submission import Owner, Submission
from hf_paged.patches.guard.structure import Depth
from hf_paged.patches.model.padding import unpad
from hf_paged.patches.route import Route
from hf_paged.patches.runtime import PreparedModel, Runtime


def submit_call(
    runtime: Runtime,
    route: Route,
    call: GenerateCall,
    owner: Owner | None = None,
    options: RowOptions | None = None,
    adapters: abc.Sequence[str | None] = (),
) -> "ContinuousCall":
    assert route.prepared is not None
    params = sampling_params(
        call.host_ids, call.processors, call.criteria, call.config, route.prepared.packed.sampling_kernel
    )
    submission = ContinuousCall(runtime, route.prepared, call, seeded(params, options, runtime.world))
    prompts = route.prompts or Prompts(unpad(call.host_ids[:: call.repeats], call.mask[:: call.repeats]), {})
    submission.submit(prompts, owner, adapters)
    return submission


class ContinuousCall(Submission):
    """One whose call holds its own inputs, so that it can give stock's output."""

    def __init__(self, runtime: Runtime, prepared: PreparedModel, call: GenerateCall, params: SamplingParams) -> None:
        super().__init__(runtime, prepared, call, params)
        # Read now, as each value that is still on a GPU costs a sync.
        pad = compat.pad_token(call.config)
        self._pad, self._eos = None if pad is None else int(pad), call.eos

    def run(self) -> Any:
        """Run steps until the call is done, and return its output."""
        streamer = self.call.loop_arguments.get("streamer")
        try:
            if streamer is None:
                self._wait_with_progress()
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
        self.wait()
        if isinstance(self.decoder, BeamDecoder):
            return self._beam_output(self.decoder.searches)
        call, sequences = self.call, _join(self.call.input_ids, self.decoder.outputs, self._pad or 0)
        if not call.config.return_dict_in_generate:
            return sequences
        return GenerateDecoderOnlyOutput(sequences=sequences, **{CACHE: self._cache(sequences)})

    def _wait_with_progress(self) -> None:
        handle, started_at = self.handle, time.monotonic()
        is_watched = self.runtime.options.progress is True or progress.observer.get() is not None
        if not is_watched and handle.wait(progress.DELAY_SECONDS):
            return
        with progress.Progress(self.runtime, len(self.decoder.outputs), "row", started_at) as bar:
            while not handle.done:
                handle.step()
                bar.update(len(self.decoder.ends), lambda: handle.request.num_generated)

    def _stream(self, streamer: BaseStreamer) -> None:
        is_foreign = self.call.has_foreign_streamer
        for event in self.handle.events():
            streamer.put(torch.tensor([event.token], device="cpu"))
            if is_foreign and not self.handle.done and self.runtime.world.size == 1:
                self._follow_model()

    def _follow_model(self) -> None:
        """Go on with the model as it is now, over the KV so far, as stock would after a streamer has changed it."""
        now = self.runtime.prepare(Depth.STEP)
        now = self.runtime.mixing_adapters(now) if self.prepared.packed.mixes_adapters else now
        if isinstance(now, Refusal) or now.engine is not self.prepared.engine:
            cause = now.reason if isinstance(now, Refusal) else "its keys and values have another shape or place"
            raise PagedError(f"the streamer has changed the model, so that this call cannot go on: {cause}")
        if now.packed is not self.prepared.packed:
            self.prepared = now
            self.handle.switch_model(now.batch_key)

    def _beam_output(self, searches: list[BeamSearch]) -> Any:
        config, input_ids = self.call.config, self.call.input_ids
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
