"""On the CPU kernels, a row's logits do not depend on what runs beside it, or on what ran before."""

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import hf_paged
from hf_paged import TextGenerator
from hf_paged.kernels.cpu.fusions import CpuFusions
from hf_paged.patches.program.invariance import OPERATORS
from tests import invariance, sweep
from tests.support.models import assert_route, batch, byte_tokenizer, pair, text_model, tiny
from tests.support.sweeps import SHARE

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.mark.sweep
@pytest.mark.parametrize("name", invariance.MODELS)
@pytest.mark.parametrize("dtype", invariance.DTYPES)
def test_drawn_batches(name, dtype):
    assert invariance.run_setup(f"{name} {dtype} {SHARE}", name, dtype, cases=3)["cases"] == 3


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_score_gives_what_generation_reported(dtype):
    model, tokenizer = text_model().to(dtype), byte_tokenizer()
    letters = tokenizer.convert_tokens_to_ids(list("abcdefgh"))
    generator = TextGenerator(model, tokenizer, suppress_tokens=sorted(set(range(259)) - set(letters)))
    prompts = ["x", "one, two", " A long one." * 14]
    results = generator.generate(prompts, logprobs=0, do_sample=True, seed=1, max_new_tokens=30)
    assert_route(model, "continuous")
    hf_paged.release(model)
    scores = generator.score(prompts, [result.text for result in results])
    assert [score.token_logprobs for score in scores] == [result.logprobs for result in results]
    assert_route(model, "continuous")
    assert hf_paged.stats(model).invariant


@pytest.mark.system
def test_a_real_model_in_bfloat16():
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16)
    generator = TextGenerator(model, AutoTokenizer.from_pretrained(name), logprobs=3, max_new_tokens=12)
    stem = "The keeper of the lighthouse wrote down the wind and the tide each night. " * 10
    prompts = [f"{stem * (number % 2)}On night {number} the" for number in range(16)]
    settings = [{"do_sample": number % 3 == 0, "seed": number} for number in range(16)]
    with invariance.on_threads(2):
        together = generator.generate(prompts, settings)
    assert_route(model, "continuous")
    assert hf_paged.stats(model).invariant
    assert generator.generate(prompts[::-1], settings[::-1]) == together[::-1]
    for number in (0, 1, 3):
        hf_paged.release(model)
        assert generator.generate([prompts[number]], [settings[number]]) == [together[number]]


def with_hook():
    model = tiny()
    model.model.norm.register_forward_hook(lambda *_: None)
    return model


@pytest.mark.parametrize(
    ("build", "options"),
    [
        (tiny, {"backend": "reference"}),
        (tiny, {"kv_budget": 16}),
        (with_hook, {}),
        (lambda: tiny(attention_dropout=0.1).train(), {}),
        (lambda: tiny(hidden_act="mish"), {}),  # which torch computes, between two tables
        (lambda: sweep.shrink("bamba")[0], {}),  # whose mixer runs its own code
    ],
)
def test_elsewhere_it_is_not_promised(build, options):
    _, paged = pair(build(), **options)
    paged.generate(**batch(5, 3), max_new_tokens=2)
    assert_route(paged, "lockstep" if build is with_hook else "continuous", options.get("backend", "cpu"))
    assert not hf_paged.stats(paged).invariant


@pytest.mark.parametrize("edit", ["a layout", "a module"])
def test_nor_once_a_callback_has_made_torch_compute_a_part(edit):
    _, paged = pair()
    mlp = paged.model.layers[0].mlp

    def processor(input_ids, scores):
        if edit == "a layout":
            mlp.up_proj.weight.data = mlp.up_proj.weight.data.T.contiguous().T
        elif input_ids.shape[1] == 6:
            mlp.act_fn = torch.nn.Mish()
        return scores

    paged.generate(**batch(5, 3), max_new_tokens=6, logits_processor=[processor])
    assert_route(paged, "lockstep")
    assert not hf_paged.stats(paged).invariant


@pytest.mark.parametrize("dtype", invariance.DTYPES)
@pytest.mark.parametrize("name", OPERATORS["the last elements of a run take the same vector code"].split())
def test_torch_computes_these_functions_alike_at_any_place(name, dtype):
    x = (torch.rand(1000, generator=torch.Generator().manual_seed(0)) * 9).to(dtype)
    function = getattr(torch, name)
    assert torch.equal(function(x), torch.cat([function(part) for part in x.split(3)]))


def test_nor_where_torch_multiplies(monkeypatch):
    monkeypatch.setattr(CpuFusions, "prefers_torch", lambda self, operation: hasattr(operation, "is_transposed"))
    _, paged = pair(tiny().bfloat16())
    paged.generate(**batch(25, 3), max_new_tokens=2)
    assert_route(paged, "continuous")
    assert hf_paged.stats(paged).fused == 1 and not hf_paged.stats(paged).invariant
