"""Enabling changes `generate`, and nothing else about the model."""

import copy
import gc
import inspect
import pickle
import weakref

import pytest
import torch
from accelerate import Accelerator
from accelerate.state import AcceleratorState
from transformers import AutoModelForCausalLM

import hf_paged
from hf_paged.engine.memory import budget
from tests.support.models import assert_route, assert_same, batch, check, pair, tiny


def test_training_after_generating():
    stock, paged = pair()
    with torch.inference_mode():
        check(stock, paged, **batch(9, 4))
    check(stock, paged, **batch(9, 4))
    for model in (stock, paged):
        model.train()(**batch(9, 4), labels=batch(9, 4)["input_ids"]).loss.backward()
    for ours, theirs in zip(paged.parameters(), stock.parameters(), strict=True):
        assert torch.equal(ours.grad, theirs.grad)


def test_disable_restores_everything():
    model = tiny()
    before, config = dict(vars(model)), dict(vars(model.config))
    signatures = inspect.signature(model.forward), inspect.signature(model.generate)
    hf_paged.enable(hf_paged.enable(model), block_size=8).generate(**batch(5), max_new_tokens=2)
    assert (inspect.signature(model.forward), inspect.signature(model.generate)) == signatures
    assert vars(model.config) == config
    assert hf_paged.disable(hf_paged.disable(model)) is model
    assert vars(model) == before
    with pytest.raises(hf_paged.PagedError, match="not enabled"):
        hf_paged.stats(model)


def test_enable_reserves_nothing_and_leaves_the_random_state():
    model, state = tiny("gpt2").train(), torch.get_rng_state()
    hf_paged.enable(model)
    hf_paged.enable(model.eval())
    assert torch.equal(torch.get_rng_state(), state)
    assert hf_paged.stats(model).committed_bytes == 0


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_is_its_own_enabled_model(clone):
    stock, paged = pair()
    check(stock, paged, **batch(9))
    twin = clone(paged)
    for model in (stock, twin):
        model.load_state_dict(tiny(seed=5).state_dict())
    check(stock, twin, **batch(9))
    check(stock, twin, "lockstep", **batch(9), max_time=1e6)
    assert_same(twin(**batch(4)).logits, stock(**batch(4)).logits)
    check(tiny(), paged, **batch(9))
    assert vars(hf_paged.disable(twin)).keys() == vars(stock).keys()


def test_save_pretrained(tmp_path):
    stock, paged = pair()
    check(stock, paged, **batch(9))
    for name, model in (("stock", stock), ("paged", paged)):
        model.save_pretrained(tmp_path / name)
    for file in (tmp_path / "stock").iterdir():
        assert (tmp_path / "paged" / file.name).read_bytes() == file.read_bytes()


def test_to_keeps_no_copy_of_the_weights():
    stock, paged = pair()
    check(stock, paged, **batch(9))
    old = weakref.ref(paged.model.layers[0].mlp.up_proj.weight.untyped_storage())
    paged.double()
    assert old() is None
    check(stock.double(), paged, "continuous", "reference", **batch(9))


def test_a_model_that_shares_the_config_is_untouched():
    paged = hf_paged.enable(tiny())
    other = AutoModelForCausalLM.from_config(paged.config).eval()
    other.load_state_dict(paged.state_dict())
    other.config = paged.config
    check(other, paged, **batch(9, 4))
    assert "generate" not in vars(other)


def test_compile_and_data_parallel_see_an_ordinary_forward():
    stock, paged = pair()
    compiled = torch.compile(paged, backend="eager", fullgraph=True)
    assert_same(compiled(batch(5)["input_ids"]).logits, stock(batch(5)["input_ids"]).logits)
    replica = paged._replicate_for_data_parallel()
    assert replica.forward.__self__ is replica


@pytest.mark.parametrize("enable_first", [True, False])
def test_accelerate_mixed_precision(enable_first):
    model = hf_paged.enable(tiny()) if enable_first else tiny()
    AcceleratorState._reset_state(True)
    accelerator = Accelerator(mixed_precision="bf16", cpu=True)
    try:
        model = accelerator.prepare(model)
        model = model if enable_first else hf_paged.enable(model)
        model.generate(**batch(9, 4), max_new_tokens=3)
        assert_route(model, "continuous")
        check(tiny(), accelerator.unwrap_model(model, keep_fp32_wrapper=False), **batch(9, 4))
    finally:
        AcceleratorState._reset_state(True)


def test_deleting_the_model_returns_the_pool():
    gc.collect()
    before = budget._all.committed()
    stock, paged = pair()
    check(stock, paged, **batch(30))
    assert budget._all.committed() > before
    alive = weakref.ref(paged)
    del paged
    gc.collect()
    assert alive() is None
    assert budget._all.committed() == before
