"""Probes and seeded calls leave the model and the global generators as they were, also for a trainer beside them."""

import copy
import itertools
import random
import threading
from unittest import mock

import numpy as np
import pytest
import torch
from peft import LoraConfig, get_peft_model
from torch import nn
from torch.ao.quantization import FakeQuantize

import hf_paged
from hf_paged.patches.probe import audit
from hf_paged.patches.runtime import require_runtime
from tests.changing import Wrapper
from tests.support.models import (
    VOCAB,
    another_thread,
    assert_route,
    batch,
    byte_tokenizer,
    check,
    pair,
    text_model,
    tiny,
)


@pytest.fixture
def untouched_generators():
    """Gives a function that runs work which may neither draw from a global generator nor set its state."""

    def states():
        return (
            torch.get_rng_state().tolist(),
            random.getstate(),
            np.random.get_state()[1].tolist(),
            np.random.get_state()[2],
        )

    def run(work):
        before, forbidden = states(), mock.Mock(side_effect=SystemExit)
        with (
            mock.patch.multiple(torch, set_rng_state=forbidden, manual_seed=forbidden),
            mock.patch.object(torch.random, "fork_rng", forbidden),
        ):
            result = work()
        assert states() == before
        return result

    return run


def with_edit(edit):
    model = tiny()
    model.model.layers[0].mlp = Wrapper(model.model.layers[0].mlp, edit)
    return model


DRAWING = {
    "dropout": (lambda: tiny("gpt2").train(), None),
    "jitter": (lambda: tiny("mixtral", num_local_experts=2, router_jitter_noise=0.1).train(), "draws random"),
    "torch": (lambda: with_edit(lambda _, x: x + torch.rand(32)), "draws random"),
    "Python": (lambda: with_edit(lambda _, x: x + random.random()), "draws random"),
    "Python's own methods": (lambda: with_edit(lambda _, x: x + random.gauss(0, 1)), "draws random"),
    "NumPy": (lambda: with_edit(lambda _, x: x + np.random.normal()), "draws random"),
}


@pytest.mark.parametrize("kind", DRAWING)
def test_a_probe_draws_from_no_global_generator(kind, untouched_generators):
    make, cause = DRAWING[kind]
    model = make()
    untouched_generators(lambda: hf_paged.enable(model))
    model.generate(**batch(3), max_new_tokens=1)
    assert_route(model, "cache" if cause else "continuous")
    assert cause is None or cause in hf_paged.stats(model).reason


@pytest.mark.parametrize("settings", [{}, {"num_beams": 2}, {"prompt_lookup_num_tokens": 2}, "wrapped"], ids=str)
def test_a_seeded_call_on_a_slower_route_has_its_own_generator(settings, untouched_generators):
    _, paged = pair(text_model(), route="cache")
    if settings == "wrapped":  # by a function that runs no processor
        paged.generate, settings = lambda own=paged.generate, **given: own(**given | {"logits_processor": None}), {}
    generator = hf_paged.TextGenerator(paged, byte_tokenizer(), do_sample=True, temperature=9.0, max_new_tokens=9)
    texts = [untouched_generators(lambda n=n: generator.generate("ab ab", seed=n, **settings)) for n in (1, 2, 1)]
    assert texts[0] == texts[2] != texts[1]
    assert_route(paged, "cache")
    assert torch._C._len_torch_dispatch_stack() == 0


class Transposed(nn.Sequential):
    def forward(self, x):
        return super().forward(x.transpose(1, 2)).transpose(1, 2)


def after_the_mlp(layer):
    model = tiny()
    model.model.layers[0].mlp = nn.Sequential(model.model.layers[0].mlp, layer)
    return model


def with_max_norm(vocab_size):
    model = tiny(vocab_size=vocab_size)
    model.model.embed_tokens.max_norm = 1.0
    return model


STATEFUL = {
    "an observer": lambda: after_the_mlp(FakeQuantize()),
    "a batch norm": lambda: after_the_mlp(Transposed(nn.BatchNorm1d(32))),
    "a spectral norm": lambda: after_the_mlp(
        nn.utils.parametrizations.spectral_norm(nn.Linear(32, 32), n_power_iterations=1)
    ),
    "small embeddings that are cut to a norm": lambda: with_max_norm(VOCAB),
    "large ones": lambda: with_max_norm(4000),
}


@pytest.mark.parametrize("kind", STATEFUL)
def test_a_layer_that_learns_from_its_input_sees_only_the_users(kind):
    stock, paged = pair(STATEFUL[kind]())
    torch.testing.assert_close(paged.state_dict(), stock.state_dict(), atol=0, rtol=0)
    require_runtime(paged).batching()
    check(stock, paged, "cache", **batch(9, 4), max_new_tokens=3)
    torch.testing.assert_close(paged.state_dict(), stock.state_dict())
    assert "updates itself" in hf_paged.stats(paged).reason or "keeps" in hf_paged.stats(paged).reason


def train(model, beside=None, steps=6):
    """Return the batches, losses and gradients of a seeded run. `beside` runs again and again on another thread."""
    optimizer = torch.optim.AdamW([each for each in model.parameters() if each.requires_grad], lr=0.01)
    stop, turns, errors, record = threading.Event(), threading.Semaphore(0), [], []

    def keep_generating():
        try:
            while not stop.is_set():
                beside()
                turns.release()
        except BaseException as error:
            errors.append(error)
            turns.release(steps)

    thread = threading.Thread(target=keep_generating if beside else bool)
    torch.manual_seed(0)
    thread.start()
    try:
        for step in range(steps):
            ids = torch.randint(3, VOCAB, (2, 9))
            (loss := model(input_ids=ids, labels=ids).loss).backward()
            record.append([ids, loss.detach(), *(each.grad for each in optimizer.param_groups[0]["params"])])
            optimizer.step()
            optimizer.zero_grad()
            if beside and step % 2:
                turns.acquire()
    finally:
        stop.set()
        thread.join()
    assert not errors and all(each is not None for each in record[-1])
    return record


def check_training_beside_generation(stock, paged):
    """The first probe, in train mode, runs beside the trainer too."""
    generator = hf_paged.TextGenerator(paged, byte_tokenizer(), do_sample=True, max_new_tokens=3, seed=1)

    def beside():
        paged.generate(**batch(9), max_new_tokens=3)
        generator.generate("one")
        generator.generate("one", max_time=1e6)

    torch.testing.assert_close(train(paged.train(), beside), train(stock.train()), atol=0, rtol=0)
    check(stock, paged, **batch(9), max_new_tokens=3)


@pytest.mark.parametrize("has_lora", [False, True])
def test_training_beside_a_thread_that_generates(has_lora):
    model = get_peft_model(text_model(), LoraConfig(target_modules="all-linear")) if has_lora else text_model()
    check_training_beside_generation(copy.deepcopy(model), hf_paged.enable(model, block_size=4))


class Steer(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner, self.strength, self.settings = inner, 1.0, {"shift": 0.0}
        self.register_buffer("gain", torch.ones(32))

    def forward(self, x):
        x = self.inner(x) * self.strength
        x *= self.gain
        return x + self.settings["shift"]


BY_ANOTHER_THREAD = {
    "an attribute": lambda model: setattr(model.model.layers[0].mlp, "strength", 3.0),
    "a buffer": lambda model: model.model.layers[0].mlp.gain.fill_(3.0),
    "a dict": lambda model: model.model.layers[0].mlp.settings.update(shift=3.0),
    "the mode": lambda model: model.train(),
    "the angles": lambda model: setattr(model.model.rotary_emb, "inv_freq", torch.full((4,), 0.5)),
}


@pytest.mark.parametrize("edit", BY_ANOTHER_THREAD)
@pytest.mark.parametrize("forward", [pytest.param(index, marks=pytest.mark.sweep) for index in range(3)])
def test_a_probe_does_not_undo_another_threads_edit(edit, forward):
    stock, paged, watch, count = tiny(), tiny(), audit.watch_calls, itertools.count()
    for model in (stock, paged):
        model.model.layers[0].mlp = Steer(model.model.layers[0].mlp).eval()

    def watch_and_edit(*arguments):
        result = watch(*arguments)
        if next(count) == forward:
            BY_ANOTHER_THREAD[edit](paged)
        return result

    with another_thread(), mock.patch.object(audit, "watch_calls", watch_and_edit):
        hf_paged.enable(paged)
    assert next(count) > forward
    BY_ANOTHER_THREAD[edit](stock)
    assert [module.training for module in paged.modules()] == [module.training for module in stock.modules()]
    check(stock, paged, **batch(9, 4))
