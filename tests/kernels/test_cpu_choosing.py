"""The CPU kernel that chooses tokens agrees with torch."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import MinPLogitsWarper, TopKLogitsWarper

import hf_paged
from hf_paged.engine.decoding.sample import argmax, widened
from hf_paged.engine.decoding.sampler import INVALID, sample
from hf_paged.kernels.cpu import backend as cpu_backend
from hf_paged.kernels.cpu import sampling
from hf_paged.kernels.cpu.backend import CpuBackend
from hf_paged.kernels.interface import Draws, Warpers
from tests.support.models import assert_route, batch, tiny

DTYPES = [(torch.float32, torch.float32), (torch.bfloat16, torch.bfloat16), (torch.bfloat16, torch.float32)]
WIDTHS = [1, 5, 16, 255, 256, 257, 5003, 40_000]
LAST = 2**53 - 1


def draws(bits, *values, **named):
    """The same warpers for each row. None leaves one off."""
    given = {name: value for name, value in zip(Warpers._fields, values, strict=False) if value is not None}
    return Draws(bits, [Warpers(**given, **named)] * len(bits))


@pytest.fixture(params=DTYPES, ids=str)
def choose(request):
    model_dtype, dtype = request.param
    return lambda scores, *more: CpuBackend().sampling_kernel(model_dtype)(scores.to(dtype), *more)


@pytest.mark.parametrize("width", WIDTHS)
def test_the_best_token_is_the_first_of_equals_or_the_first_nan(choose, width):
    scores = -torch.randint(1, 50, (9, width), generator=torch.Generator().manual_seed(0)).float()
    scores[0, width // 2 :], scores[1, -1], scores[2], scores[3, -1] = torch.nan, 99, -torch.inf, torch.inf
    scores[4, 0], scores[4, -1] = torch.inf, torch.nan
    assert torch.equal(choose(scores), scores.argmax(-1))
    assert torch.equal(argmax(scores, None), scores.argmax(-1))


WARPERS = [
    *((temperature, None, None, None) for temperature in (1e-10, 0.3, 1.0, 50.0)),
    *((1.0, top_k, None, None) for top_k in (1, 50, 300, 10**12)),
    *((1.5, None, top_p, None) for top_p in (0.0, 0.31, 0.9, 0.999)),
    *((0.7, None, None, min_p) for min_p in (0.0, 0.05, 1.0)),
    (1e9, 5, None, None),
    (0.8, 40, 0.93, 0.01),
]


def warped(scores, temperature, top_k, top_p, min_p):
    """Probabilities in float64. The sort is stable, so of equal tokens the lower ids are dropped first."""
    scores = scores.double() / temperature
    scores = TopKLogitsWarper(top_k)(None, scores) if top_k else scores
    if top_p is not None:
        ascending, order = scores.sort(stable=True)
        is_dropped = ascending.softmax(-1).cumsum(-1) <= 1 - top_p
        is_dropped[:, -1] = False
        scores = scores.masked_fill(is_dropped.scatter(1, order, is_dropped), -torch.inf)
    return (MinPLogitsWarper(min_p)(None, scores) if min_p else scores).softmax(-1)


@pytest.mark.sweep
@pytest.mark.parametrize("warpers", WARPERS, ids=str)
def test_a_draw_lies_within_its_tokens_share_of_the_distribution(choose, warpers):
    generator = torch.Generator().manual_seed(0)
    for width in WIDTHS:
        scores = (torch.randn(16, width, generator=generator) * 3).bfloat16().float()  # with ties
        scores[::2, 1::3], scores[1, 1:], scores[3] = -torch.inf, -3e38, scores[3].round()
        scores = scores.bfloat16().float()
        bits = torch.randint(LAST, (16,), generator=generator)
        bits[4:6], bits[6:8] = 0, LAST
        if warpers[0] < 1e-5:  # at which torch's own division would overflow
            scores = scores.clamp_min(-1024)
        tokens, probabilities = choose(scores, draws(bits.tolist(), *warpers))[:, None], warped(scores, *warpers)
        own, end = probabilities.gather(1, tokens), probabilities.cumsum(-1).gather(1, tokens)
        uniform = bits.double()[:, None] / 2**53
        assert ((own > 0) & (end - own - 1e-5 <= uniform) & (uniform <= end + 1e-5)).all()


def test_top_p_keeps_the_last_of_equal_tokens(choose):
    assert choose(torch.zeros(2, 1000), draws([0, LAST], top_p=0.2505)).tolist() == [749, 999]


def test_a_token_of_no_weight_is_never_drawn(choose):
    scores = torch.full((3, 1000), -torch.inf)
    scores[:, [300, 700]] = 1.0
    assert choose(scores, draws([0, 2**52, LAST])).tolist() == [300, 700, 700]


def test_rows_with_no_distribution_are_invalid_as_in_torch(choose):
    scores, bits = torch.zeros(5, 700), [2**52 + 2**40] * 5
    scores[0, 699], scores[1, 3], scores[2], scores[3, 5] = torch.nan, torch.inf, -torch.inf, 1e38
    assert choose(scores, draws(bits, 0.1)).tolist() == [INVALID] * 4 + [350]
    assert sample(scores, draws(bits, 0.1)).tolist() == [INVALID] * 4 + [350]


def test_any_layout_and_dtype_will_do():
    choose, scores = CpuBackend().sampling_kernel(torch.float32), torch.arange(60.0).view(3, 20)
    assert choose(scores[:, :-1]).tolist() == [18] * 3
    assert choose(scores.T).tolist() == [2] * 20
    assert choose(scores.bfloat16()).tolist() == choose(scores.double()).tolist() == [19] * 3
    assert choose(scores.to("meta")) is None


def test_a_temperature_past_float32_makes_all_tokens_equal_as_in_stock():
    scores, choose = torch.arange(100.0).expand(2, -1), CpuBackend().sampling_kernel(torch.float32)
    assert sample(scores, draws([0, LAST], 1e39, top_k=5), choose).tolist() == [0, 99]


def test_a_launch_takes_all_the_threads_or_one(monkeypatch):
    teams, real = [], sampling.Workspace
    monkeypatch.setattr(sampling, "num_threads", lambda: 4)
    monkeypatch.setattr(sampling, "Workspace", lambda threads, size: teams.append(threads) or real(threads, size))
    for rows in (1, 2, 3, 5):
        assert CpuBackend().sampling_kernel(torch.float32)(torch.eye(rows, 50_000)).tolist() == list(range(rows))
    assert teams == [1, 4, 4, 4]


@pytest.mark.parametrize("settings", [{}, {"do_sample": True, "top_k": 30, "top_p": 0.9, "temperature": 1.8}], ids=str)
def test_generate_uses_the_kernel_and_gets_the_tokens_that_torch_chooses(monkeypatch, settings):
    def generate(backend):
        model = hf_paged.enable(tiny(), backend=backend, speculate=False)
        calls.clear()
        torch.manual_seed(0)
        output = model.generate(**batch(9, 4), **settings, max_new_tokens=8, min_new_tokens=8)
        assert_route(model, "continuous", backend)
        return output

    calls, real = [], cpu_backend.choose
    monkeypatch.setattr(
        "hf_paged.kernels.cpu.backend.choose", lambda *arguments: calls.append(real(*arguments)) or calls[-1]
    )
    expected = generate("reference")
    assert not calls
    assert torch.equal(generate("cpu"), expected)
    assert torch.equal(torch.stack(calls[-8:], dim=1), expected[:, -8:])


@pytest.mark.parametrize("shape", [(1, 49_152), (1, 2**18), (3, 40_001)])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_few_scores_are_widened_in_pieces_too_small_for_torchs_threads(shape, dtype):
    scores, sizes = torch.randn(shape, generator=torch.Generator().manual_seed(0)).to(dtype), []

    class Copies(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            if "copy" in str(function):
                sizes.append(args[0].numel())
            return function(*args, **(kwargs or {}))

    with Copies():
        wide = widened(scores)
    assert torch.equal(wide, scores.float()) and wide.data_ptr() != scores.data_ptr()
    assert sum(sizes) == scores.numel() and max(sizes) <= 2**15
