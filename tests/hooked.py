"""Draws a model, hooks and a call from a seed, and compares the tokens and all that the hooks saw with stock's.

For a long run: python -m tests.hooked 2000
"""

import contextlib
import copy
import functools
import logging
import random
import sys
import threading
import warnings
from collections import Counter

import torch
from torch import nn
from torch.utils._pytree import tree_leaves, tree_map_only

import hf_paged
from tests import sweep
from tests.support.models import VOCAB, assert_route, padded, tiny
from tests.support.ties import TIE, is_rounding_tie

DENSE = {
    "llama": {"num_hidden_layers": 4},
    "gpt2": {},
    "qwen3": {},
    "mistral": {"sliding_window": 5, "num_hidden_layers": 3},
    "gemma2": {"sliding_window": 6, "attn_logit_softcapping": 2.0, "attention": "eager"},
}
FAMILIES = [*DENSE, "gemma3_text", "phi3", "mixtral", "qwen3_moe", "qwen3_5_text", "lfm2", "jamba"]
CALLS_PER_SETUP = 3


@functools.cache
def models(name, device):
    stock = (tiny(name, **DENSE[name]) if name in DENSE else sweep.shrink(name)[0]).to(device)
    return stock, hf_paged.enable(copy.deepcopy(stock), block_size=4)


def targets(model):
    """The names of the modules on which any hook keeps the kernels. GPT-2 gives a block its mask by position."""
    endings = ("DecoderLayer", "MLP", "MoeBlock", "Norm", "ForCausalLM")
    kinds = (nn.Linear, nn.Embedding, type(model.transformer.h[0].mlp.c_fc) if hasattr(model, "transformer") else ())
    return [name for name, m in model.named_modules() if isinstance(m, kinds) or type(m).__name__.endswith(endings)]


def first_float(value, change):
    """Apply `change` to the first tensor of floats in a tensor or a tuple."""
    if isinstance(value, tuple):
        return value and (first_float(value[0], change), *value[1:])
    return change(value) if torch.is_tensor(value) and value.is_floating_point() else value


def add_at_the_end(x):
    x[:, -1] += 0.3
    return x


def scale_by_row(x):
    return x * torch.linspace(0.8, 1.2, len(x), device=x.device).view(-1, *[1] * (x.ndim - 1))


EDITS = {
    "looks": lambda x: x,
    "adds in place": add_at_the_end,
    "scales each row": scale_by_row,
    "mixes rows": lambda x: x + 0.1 * x.roll(1, 0),
    "tells a step from the prompt": lambda x: x * 1.1 if x.shape[1] == 1 else x,
}


class Spy:
    """Notes each call: copies of its tensors as they were shown, and the tensors themselves."""

    def __init__(self):
        self.calls, self.copies, self.kept = [], [], []

    def hook(self, name, own, edit, is_before):
        def hook(module, args, output=None):
            assert module is own and threading.current_thread() is threading.main_thread()
            tensors = [leaf for leaf in tree_leaves((args, output)) if torch.is_tensor(leaf)]
            self.calls.append((name, is_before, len(args), [(each.shape, each.dtype) for each in tensors]))
            self.copies += tree_map_only(torch.Tensor, torch.clone, tensors)
            self.kept += [each.detach() for each in tensors]
            changed = first_float(args if is_before else output, EDITS[edit])
            return None if edit in ("looks", "adds in place") else changed

        return hook


def draw_call(rng):
    rows = [[rng.randrange(3, VOCAB) for _ in range(rng.randint(1, 11))] for _ in range(rng.randint(1, 4))]
    call = padded(rows + rows[: rng.choice([0, 0, 1])]) | {"max_new_tokens": rng.randint(2, 9), "min_new_tokens": 2}
    call |= rng.choice([{}, {}, {"num_beams": 3}, {"do_sample": True, "num_return_sequences": 2}])
    return call | {"return_dict_in_generate": True, "output_hidden_states": rng.random() < 0.3, "output_logits": True}


def outcome(model, call, hooks, seed):
    spy = Spy()
    with contextlib.ExitStack() as stack:
        for name, edit, is_before in hooks:
            module = model.get_submodule(name)
            register = module.register_forward_pre_hook if is_before else module.register_forward_hook
            stack.enter_context(register(spy.hook(name, module, edit, is_before)))
        torch.manual_seed(seed)
        return model.generate(**call), spy


def assert_close(actual, expected):
    assert len(actual) == len(expected)
    for ours, theirs in zip(actual, expected, strict=True):
        torch.testing.assert_close(ours, theirs, atol=3e-4 * max(1, float(theirs.abs().max())), rtol=0)


def run_setup(seed, device="cpu"):
    rng = random.Random(seed)
    stock, paged = models(name := FAMILIES[seed % len(FAMILIES)], device)
    results = []
    for _ in range(CALLS_PER_SETUP):
        call = {key: value.to(device) if torch.is_tensor(value) else value for key, value in draw_call(rng).items()}
        names = rng.choices(targets(stock), k=rng.choice([1, 1, 2, 8]))
        hooks = [(each, rng.choice(list(EDITS)), rng.random() < 0.35) for each in names]
        before = hf_paged.stats(paged)
        (expected, shown), (actual, seen) = outcome(stock, call, hooks, seed), outcome(paged, call, hooks, seed)
        after = hf_paged.stats(paged)
        try:
            assert_route(paged, "lockstep", "cpu" if device == "cpu" else "triton")
            assert after.steps - before.steps == len(actual.logits) - 1
            assert (after.probes, after.cached_tokens) == (before.probes, 0)
            if not torch.equal(actual.sequences, expected.sequences):
                again = functools.partial(outcome, stock, call, hooks, seed)
                assert is_rounding_tie(lambda: again()[0], actual, "num_beams" in call)  # noqa: B023
                results.append(TIE)
                continue
            assert seen.calls == shown.calls
            assert_close(seen.copies + seen.kept, shown.copies + shown.kept)
            assert_close(*(tree_leaves((each.logits, each.hidden_states or ())) for each in (actual, expected)))
            results.append(name)
        except Exception as error:
            raise AssertionError(f"seed {seed}: {name} {hooks} {call}") from error
    return results


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    counts = Counter()
    for setup in range(int(sys.argv[1]) // CALLS_PER_SETUP):
        try:
            counts.update(run_setup(setup))
        except AssertionError as difference:
            counts["DIFFERENT"] += 1
            print(str(difference)[:400], repr(difference.__cause__)[:400], sep="\n", flush=True)
    print(dict(counts))
    sys.exit(bool(counts["DIFFERENT"]))
