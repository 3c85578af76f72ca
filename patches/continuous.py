"""The `continuous` route: a call's rows become jobs of the engine, and their tokens become stock's output."""

from array import array
from collections import abc
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers.generation import GenerateBeamDecoderOnlyOutput, GenerateDecoderOnlyOutput

from hf_paged.core.types import Sequence
from hf_paged.engine.beams import BeamJob, BeamSettings
from hf_paged.engine.decoding import DecodeJob
from hf_paged.engine.jobs import Call
from hf_paged.engine.transfer import upload
from hf_paged.errors import PagedError
from hf_paged.patches import compat
from hf_paged.patches.cache import PagedCache
from hf_paged.patches.compat import CACHE, ranks_sampled_beams
from hf_paged.patches.inputs import check_rows, unpad
from hf_paged.patches.processors import make_rules, warn_as_stock
from hf_paged.patches.routing import Prepared
from hf_paged.patches.runtime import Runtime, Snapshot


class Submission:
    """A call that is in the engine. Dropping it aborts what is left."""

    def __init__(self, runtime: Runtime, snapshot: Snapshot, prepared: Prepared) -> None:
        self.runtime, self.snapshot, self.prepared = runtime, snapshot, prepared
        self.engine, self.call = snapshot.engine, Call()
        config, repeats = prepared.config, prepared.repeats
        prompts = unpad(prepared.host_ids[::repeats], prepared.mask[::repeats])
        check_rows(snapshot, prompts, [len(prompt) for prompt in prompts])
        # Read now, as each value that is still on a GPU costs a sync.
        pad, eos = compat.pad_token(config), compat.eos_tokens(config)
        self._pad, self._eos = None if pad is None else int(pad), [] if eos is None else eos.tolist()
        seed = runtime.world.draw_seed() if config.do_sample else 0
        self.rules = make_rules(prepared.host_ids, prepared.processors, prepared.criteria, config, seed)
        self.outputs = [array("i") for _ in range(len(prepared.input_ids))]
        self.beams = self._beam_jobs(prompts) if config.num_beams > 1 else []
        try:
            self.engine.edit(lambda: self._add(prompts))
        except BaseException:
            self.close()
            raise

    def _add(self, prompts: list[list[int]]) -> None:
        self.runtime.counters.prompt_tokens += sum(map(len, prompts))
        self.engine.add(self.beams or self._decode_jobs(prompts))

    def __del__(self) -> None:
        if "call" in vars(self) and self.call.jobs:
            self.engine.drop_later(self.call.jobs)

    @property
    def done(self) -> bool:
        return not self.call.jobs

    @property
    def num_rows(self) -> int:
        return len(self.beams or self.outputs)

    def tokens(self, trusts_reader: bool = False) -> Iterator[int]:
        """The first row's tokens as they come. The engine is free for other threads between two of them.

        A reader may edit the weights and restore them unseen, so what is computed after it has run is not shared.
        """
        row, sent = self.outputs[0], 0
        while sent < len(row) or not self.done:
            self.engine.wait(lambda: len(row) > sent or self.done)  # noqa: B023
            if sent < len(row):
                if not (sent or trusts_reader):
                    for job in list(self.call.jobs):
                        job.sequences[0].publishes = False
                yield row[sent]
                sent += 1
                self.snapshot.packed.addresses()  # the reader may have swapped weights

    def follow_model(self) -> None:
        """Go on with the model as it is now, over the KV so far, as stock would after a streamer has changed it."""
        snapshot = self.runtime.snapshot(self.snapshot.weights, tries_behaviour=False)
        if isinstance(snapshot, str) or snapshot.engine is not self.engine:
            cause = snapshot if isinstance(snapshot, str) else "its keys and values have another shape or place"
            raise PagedError(f"the streamer has changed the model, so that this call cannot go on: {cause}")
        if snapshot.packed is not self.snapshot.packed:
            self.snapshot = snapshot
            for job in list(self.call.jobs):
                job.context = snapshot.context

    def close(self) -> None:
        self.engine.abort(self.call)

    def result(self) -> Any:
        if self.call.error is not None:
            raise self.call.error
        rows: abc.Sequence[abc.Sized] = [job.beams[0].tokens for job in self.beams] or self.outputs
        warn_as_stock(self.prepared.criteria, self.prepared.input_ids.shape[1] + max(map(len, rows)))
        if self.beams:
            return self._beam_result()
        sequences = self._sequences(self.prepared.input_ids, self.outputs, self._pad or 0)
        if not self.prepared.config.return_dict_in_generate:
            return sequences
        return GenerateDecoderOnlyOutput(sequences=sequences, **{CACHE: self._cache(sequences)})

    def _sequence(self, prompt: list[int]) -> list[Sequence]:
        return [Sequence(prompt[:], self.snapshot.salt(), len(prompt))]

    def _decode_jobs(self, prompts: list[list[int]]) -> list[DecodeJob]:
        rows_of: dict[tuple[int, ...], list[int]] = {}
        repeats = self.prepared.repeats
        for index, prompt in enumerate(prompts):
            rows_of.setdefault(tuple(prompt), []).extend(range(index * repeats, (index + 1) * repeats))
        shared: dict[str, Any] = {"call": self.call, "rules": self.rules, "outputs": self.outputs}
        shared["may_run_ahead"] = not self.prepared.has_foreign_streamer
        return [
            DecodeJob(
                self._sequence(list(prompt)), context=self.snapshot.context, row=rows[0], twins=rows[1:], **shared
            )
            for prompt, rows in rows_of.items()
        ]

    def _beam_jobs(self, prompts: list[list[int]]) -> list[BeamJob]:
        config = self.prepared.config
        width, num_eos = config.num_beams, len(self._eos)
        ranked = bool(config.do_sample) and ranks_sampled_beams()
        settings = BeamSettings(
            width, max(2, 1 + num_eos) * width, config.length_penalty, config.early_stopping, ranked
        )
        shared: dict[str, Any] = {"call": self.call, "rules": self.rules, "settings": settings}
        return [
            BeamJob(self._sequence(prompt), context=self.snapshot.context, row=index * width, **shared)
            for index, prompt in enumerate(prompts)
        ]

    def _beam_result(self) -> Any:
        config, input_ids = self.prepared.config, self.prepared.input_ids
        fill = (self._pad or self._eos[0]) if self._eos else -1
        best = [(job.row, hypothesis) for job in self.beams for hypothesis in job.best[: config.num_return_sequences]]
        sequences = self._sequences(
            input_ids[upload([row for row, _ in best], input_ids.device)], [list(h.tokens) for _, h in best], fill
        )
        if not config.return_dict_in_generate:
            return sequences
        parents = _pad([[row + parent for parent in hypothesis.parents] for row, hypothesis in best], -1)
        running = self._sequences(
            input_ids, [list(beam.tokens) for job in self.beams for beam in job.beams], max(fill, 0)
        )
        return GenerateBeamDecoderOnlyOutput(
            sequences=sequences,
            beam_indices=upload(parents, input_ids.device, torch.int32),
            **{CACHE: self._cache(running)},
        )

    @staticmethod
    def _sequences(input_ids: Tensor, outputs: abc.Sequence[abc.Sequence[int]], fill: int) -> Tensor:
        return torch.cat([input_ids.long(), upload(_pad(outputs, fill), input_ids.device)], dim=1)

    def _cache(self, sequences: Tensor) -> PagedCache | None:
        """As stock's, it covers all but the last column, and the padding after an EOS counts as tokens."""
        if not self.prepared.config.use_cache:
            return None
        mask = self.prepared.mask
        mask = torch.cat([mask, mask.new_ones(len(mask), sequences.shape[1] - 1 - mask.shape[1])], dim=1)
        cache = PagedCache(self.runtime)
        cache._adopt(self.snapshot, unpad(sequences[:, :-1], mask), mask)
        assert cache._rows is not None
        for sequence, length in zip(cache._rows.sequences, self.prepared.mask.sum(1).tolist(), strict=True):
            sequence.num_prompt_tokens = min(length, len(sequence.tokens))  # a KV budget replays evictions from here
        return cache


def _pad(rows: abc.Sequence[abc.Sequence[int]], fill: int) -> Tensor:
    padded = np.full((len(rows), max(map(len, rows))), fill, dtype=np.int64)
    for target, row in zip(padded, rows, strict=True):
        target[: len(row)] = row
    return torch.from_numpy(padded)
