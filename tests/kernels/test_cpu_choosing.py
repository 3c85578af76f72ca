"""The CPU kernel that chooses tokens agrees with torch."""

import pytest
import torch

import hf_paged
from hf_paged.engine.decoding.sampler import INVALID, Sampler
from hf_paged.kernels.cpu.backend import CpuBackend
from tests.support.models import assert_route, batch, tiny

DTYPES = [(torch.float32, torch.float32), (torch.bfloat16, torch.bfloat16), (torch.bfloat16, torch.float32)]
WIDTHS = [1, 5, 16, 255, 256, 257, 5003, 40_000]
LAST = 2**53 - 1


@pytest.fixture(params=DTYPES, ids=str)
def choose(request):
    model_dtype, dtype = request.param
    return lambda scores, *more: CpuBackend().chooser(model_dtype)(scores.to(dtype), *more)


@pytest.mark.parametrize("width", WIDTHS)
def test_the_best_token_is_the_first_of_equals_or_the_first_nan(choose, width):
    scores = -torch.randint(1, 50, (9, width), generator=torch.Generator().manual_seed(0)).float()
    scores[0, width // 2 :], scores[1, -1], scores[2], scores[3, -1] = torch.nan, 99, -torch.inf, torch.inf
    scores[4, 0], scores[4, -1] = torch.inf, torch.nan
    assert torch.equal(choose(scores), scores.argmax(-1))


@pytest.mark.parametrize("temperature", [1e-10, 0.3, 1.0, 50.0])
@pytest.mark.parametrize("width", WIDTHS)
def test_a_draw_lies_within_its_tokens_share_of_the_distribution(choose, width, temperature):
    generator = torch.Generator().manual_seed(width)
    scores = (torch.randn(40, width, generator=generator) * 3).bfloat16().float()
    scores[:, 1::3] = -torch.inf
    bits = torch.randint(LAST, (40,), generator=generator)
    bits[0], bits[1] = 0, LAST
    tokens = choose(scores, temperature, bits.tolist())[:, None]
    probabilities = (scores.double() / temperature).softmax(-1)
    own, end = probabilities.gather(1, tokens), probabilities.cumsum(-1).gather(1, tokens)
    uniform = bits.double()[:, None] / 2**53
    assert ((own > 0) & (end - own - 1e-6 <= uniform) & (uniform <= end + 1e-6)).all()


def test_a_token_of_no_weight_is_never_drawn(choose):
    scores = torch.full((3, 1000), -torch.inf)
    scores[:, [300, 700]] = 1.0
    assert choose(scores, 1.0, [0, 2**52, LAST]).tolist() == [300, 700, 700]


def test_rows_with_no_distribution_are_invalid_as_in_torch(choose):
    scores, bits = torch.zeros(5, 700), [2**52 + 2**40] * 5
    scores[0, 699], scores[1, 3], scores[2], scores[3, 5] = torch.nan, torch.inf, -torch.inf, 1e38
    assert choose(scores, 0.1, bits).tolist() == Sampler(0.1).sample(scores, bits).tolist() == [INVALID] * 4 + [350]


def test_rows_may_be_apart_and_other_scores_are_left_to_torch():
    choose, scores = CpuBackend().chooser(torch.float32), torch.arange(60.0).view(3, 20)
    assert choose(scores[:, :-1]).tolist() == [18] * 3
    assert [choose(other) for other in (scores.T, scores.double(), scores.to("meta"))] == [None] * 3


@pytest.mark.parametrize("settings", [{}, {"do_sample": True, "top_k": 0, "temperature": 0.8}], ids=str)
def test_generate_uses_the_kernel_and_gets_the_tokens_that_torch_chooses(monkeypatch, settings):
    def generate(backend):
        model = hf_paged.enable(tiny(), backend=backend, speculate=False)
        calls.clear()
        torch.manual_seed(0)
        output = model.generate(**batch(9, 4), **settings, max_new_tokens=8, min_new_tokens=8)
        assert_route(model, "continuous", backend)
        return output

    calls, real = [], CpuBackend._choose
    monkeypatch.setattr(CpuBackend, "_choose", lambda *arguments: calls.append(real(*arguments)) or calls[-1])
    expected = generate("reference")
    assert not calls
    assert torch.equal(generate("cpu"), expected)
    assert torch.equal(torch.stack(calls[-8:], dim=1), expected[:, -8:])
