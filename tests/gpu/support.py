import contextlib
import warnings
from collections import Counter

import torch

import hf_paged
from hf_paged.engine.engine import Engine
from tests.pretend import machine as pretend
from tests.support import models

ENDLESS = {"eos_token_id": 999, "max_new_tokens": 16}
SCORED = {"return_dict_in_generate": True, "output_logits": True}


def on_gpu(*lengths, seed=0):
    return {name: tensor.cuda() for name, tensor in models.batch(*lengths, seed=seed).items()}


def pair(model=None, **options):
    return models.pair((model or models.tiny()).cuda(), **options)


def check(stock, paged, route="continuous", backend="triton", **arguments):
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "hf_paged")
        return models.check(stock, paged, route, backend, **arguments)


def graphs_of(model):
    held = model._hf_paged.runtime._engine.runner.graphs.graphs
    families = [family for own in held.values() for family in own.families.values()]
    return {bucket: graph for family in families for bucket, graph in family.by_bucket.items() if graph is not None}


def samples(paged, **arguments):
    torch.manual_seed(0)
    result = paged.generate(**arguments, do_sample=True).tolist()
    assert hf_paged.stats(paged).route == "continuous"
    return result


@contextlib.contextmanager
def syncs_by_step():
    """On the pretend device: the host syncs from the start of each step to the start of the next, by their place."""
    step, totals, steps = Engine._step, [], []

    def counted(engine):
        totals.append(Counter(pretend.machine.syncs))
        step(engine)

    Engine._step = counted
    try:
        yield steps
    finally:
        Engine._step = step
    ends = [*totals[1:], pretend.machine.syncs]
    steps += [end - start for start, end in zip(totals, ends, strict=True)]
