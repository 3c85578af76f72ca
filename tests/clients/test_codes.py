"""The CPU kernels read bitsandbytes' 4-bit weights in place. The oracle is the model with those dequantized."""

import copy
import types

import peft
import pytest
import torch

import hf_paged
from tests import invariance
from tests.clients.test_int8 import assert_fused
from tests.support.models import assert_route, batch, tiny, with_logits

bnb = pytest.importorskip("bitsandbytes")
pytestmark = pytest.mark.filterwarnings("ignore")
SIZES = {"hidden_size": 128, "intermediate_size": 192, "head_dim": 32, "initializer_range": 0.1}


def _slow_gemv(x, data, out=None, state=None):
    import copy

    own = copy.copy(state)
    own.original_nested = False
    data, own = _convert_weight_packed_for_cpu_inverse(data, own)  # noqa: F821
    own.absmax, own.dtype = own.absmax.T.float().flatten(), torch.float32
    return (x.float() @ dequantize_4bit(data, own).T).to(x.dtype)  # noqa: F821


@pytest.fixture(params=["codes", "tiled_codes"])
def layout(request, monkeypatch):
    """On a CPU without AVX512-BF16, the library's product for the second layout is replaced by a slow one."""
    is_tiled = request.param == "tiled_codes"
    if is_tiled and not bnb.functional.has_avx512bf16():
        slow = types.FunctionType(_slow_gemv.__code__, vars(bnb.functional), argdefs=(None, None))
        monkeypatch.setattr(bnb.functional, "gemv_4bit", slow)
    monkeypatch.setattr(bnb.nn.modules, "has_avx512bf16", lambda: is_tiled)
    return request.param


def dequantized(model):
    """By the library's own functions, in float32, from the weights as a first forward has left them."""
    dense = hf_paged.disable(copy.deepcopy(model))
    for name, layer in model.named_modules():
        if isinstance(layer, bnb.nn.Linear4bit):
            data, state = layer.weight.data, copy.copy(layer.weight.quant_state)
            if getattr(state, "packing_format_for_cpu", False):
                state.original_nested = False
                data, state = bnb.functional._convert_weight_packed_for_cpu_inverse(data, state)
                state.absmax = state.absmax.T.float().flatten()
            state.dtype, plain = torch.float32, torch.nn.Linear(layer.in_features, layer.out_features)
            plain.weight.data, plain.bias = bnb.functional.dequantize_4bit(data, state), copy.deepcopy(layer.bias)
            dense.set_submodule(name, plain)
    return torch.nn.Module.float(dense)


def error_beside(dense, tokens, logits):
    with torch.no_grad():
        expected = dense(tokens).logits[:, 19:-1]
    return float((logits.float() - expected).norm() / expected.norm())


def generate(model):
    tokens, logits = with_logits(hf_paged.enable(model), **batch(20, 20, 20), max_new_tokens=5, eos_token_id=None)
    assert_route(model, "continuous")
    assert_fused(model)
    assert hf_paged.stats(model).invariant
    return tokens, torch.stack(logits, 1)


@pytest.mark.parametrize(("kind", "is_nested"), [("nf4", False), ("nf4", True), ("fp4", True)])
def test_logits_in_float32(layout, kind, is_nested):
    model = tiny(attention_bias=True, **SIZES)
    model.model.layers[0].self_attn.v_proj.bias.data.normal_()
    model = invariance.in_4_bits(model, kind, is_nested)
    tokens, logits = generate(model)
    assert getattr(model.model.layers[0].mlp.up_proj.weight.quant_state, "packing_format_for_cpu", False) == (
        layout != "codes"
    )
    assert error_beside(dequantized(model), tokens, logits) < 1e-5


def test_bfloat16_is_no_further_from_the_dequantized_model_than_stock(layout):
    model = invariance.in_4_bits(tiny(**SIZES).bfloat16())
    tokens, logits = generate(model)
    dense = dequantized(model)
    with torch.no_grad():
        assert error_beside(dense, tokens, logits) <= error_beside(dense, tokens, model(tokens).logits[:, 19:-1])


def test_lora(layout):
    config = peft.LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False)
    model = peft.get_peft_model(invariance.in_4_bits(tiny(**SIZES)), config).eval()
    assert type(model.model.model.layers[0].mlp.up_proj).__name__ == "Linear4bit"
    tokens, logits = generate(model)
    assert error_beside(dequantized(model), tokens, logits) < 1e-5


def test_saving_changes_the_layout_back_and_edits_are_seen(layout):
    model = hf_paged.enable(invariance.in_4_bits(tiny(**SIZES)))
    state = model.model.layers[0].mlp.down_proj.weight.quant_state
    for change in (
        lambda: None,
        model.state_dict,
        lambda: state.absmax.neg_(),
        lambda: setattr(state, "absmax", -state.absmax),
    ):
        change()
        tokens, logits = with_logits(model, **batch(20), max_new_tokens=3, eos_token_id=None)
        assert_route(model, "continuous")
        assert_fused(model)
        assert error_beside(dequantized(model), tokens, torch.stack(logits, 1)) < 1e-5


@pytest.mark.parametrize("layout", ["codes"], indirect=True)  # the library cannot rearrange such a weight
def test_a_width_that_is_not_whole_groups_keeps_the_librarys_product(layout):
    model = invariance.in_4_bits(tiny(**SIZES | {"intermediate_size": 96}))
    tokens, logits = with_logits(hf_paged.enable(model), **batch(20), max_new_tokens=3, eos_token_id=None)
    assert_route(model, "continuous")
    assert 0.5 < hf_paged.stats(model).fused < 0.95
    assert error_beside(dequantized(model), tokens, torch.stack(logits, 1)) < 1e-5


def test_the_same_bits_in_any_batch():
    assert invariance.run_setup(0, "nf4", torch.bfloat16, cases=4)["cases"] == 4
