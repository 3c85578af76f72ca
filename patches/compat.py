"""Where the supported versions of Transformers differ. Each is found by looking, not by version number."""

import dataclasses
import functools
import inspect
from typing import Any

import torch
from transformers import GenerationMixin, generation
from transformers.generation import GenerateDecoderOnlyOutput

CACHE_NAMES = ("cache", "past_key_values")
# The name of the cache among a forward's arguments and an output's fields.
CACHE = next(field.name for field in dataclasses.fields(GenerateDecoderOnlyOutput) if field.name in CACHE_NAMES)


@functools.cache
def ranks_sampled_beams() -> bool:
    """Whether beam sampling orders its candidates by score, rather than as they were drawn."""
    step = GenerationMixin._get_top_k_continuations
    size = 64
    arguments: dict[str, Any] = {
        "accumulated_log_probs": torch.linspace(-1, 0, size, device="cpu")[None],
        "running_sequences": torch.zeros(1, 1, 1, dtype=torch.long, device="cpu"),
        "running_beam_indices": torch.zeros(1, 1, 1, dtype=torch.int32, device="cpu"),
        **{"cur_len": 0, "decoder_prompt_len": 0, "do_sample": True, "beams_to_keep": size},
        **{"num_beams": 1, "batch_size": 1, "vocab_size": size},
    }
    known = inspect.signature(step).parameters
    with torch.random.fork_rng(devices=[]), torch.device("cpu"):
        scores = step(GenerationMixin(), **{name: value for name, value in arguments.items() if name in known})[0]
    return bool((scores.diff() <= 0).all())


@functools.cache
def penalises_every_sample() -> bool:
    """Whether `encoder_repetition_penalty` follows a prompt to its samples and beams, or goes by row number alone."""
    ids = torch.zeros(1, 1, dtype=torch.long, device="cpu")
    scores = generation.EncoderRepetitionPenaltyLogitsProcessor(2.0, ids)(ids, torch.ones(2, 1, device="cpu"))
    return bool(scores[0] == scores[1])


@functools.cache
def bias_matches_whole_row() -> bool:
    """Whether a biased sequence counts when all but its last token are the whole row."""
    ids = torch.ones(1, 1, dtype=torch.long, device="cpu")
    return bool(generation.SequenceBiasLogitsProcessor({(1, 0): 1.0})(ids, torch.zeros(1, 2, device="cpu")).any())
