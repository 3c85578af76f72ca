"""Quantized models stay on `continuous` if their arithmetic is per token, and step down if it is not."""

import datasets
import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, BitsAndBytesConfig, QuantoConfig

import hf_paged
from tests.models.test_no_trace import check_training_beside_generation, train
from tests.support.models import batch, byte_tokenizer, check, count_fallbacks, pair, text_model

pytestmark = pytest.mark.filterwarnings("ignore")


def load(folder, config=None):
    return AutoModelForCausalLM.from_pretrained(folder, **({"quantization_config": config} if config else {}))


def torchao(name, per_tensor=False):
    def build(folder):
        library, model = pytest.importorskip("torchao.quantization"), load(folder)
        library.quantize_(model, getattr(library, name)(**({"granularity": library.PerTensor()} if per_tensor else {})))
        return model

    return build


def bitsandbytes(**settings):
    return lambda folder: pytest.importorskip("bitsandbytes") and load(folder, BitsAndBytesConfig(**settings))


def quanto(weights):
    return lambda folder: pytest.importorskip("optimum.quanto") and load(folder, QuantoConfig(weights=weights))


def quanto_with_activations(folder):
    library, model = pytest.importorskip("optimum.quanto"), load(folder)
    library.quantize(model, weights=library.qint8, activations=library.qint8, exclude="lm_head")
    with library.Calibration(), torch.no_grad():
        model(**batch(20, 20))
    library.freeze(model)
    return model


def compressed_tensors(scheme):
    def build(folder):
        library, model = pytest.importorskip("compressed_tensors.quantization"), load(folder)
        groups = {"all": library.preset_name_to_scheme(scheme, ["Linear"])}
        library.apply_quantization_config(model, library.QuantizationConfig(config_groups=groups, ignore=["lm_head"]))
        for name, parameter in model.named_parameters():
            if name.endswith("weight_scale"):
                parameter.data.fill_(0.4 / (7 if scheme.startswith("W4") else 127))
        compressor = pytest.importorskip("compressed_tensors").ModelCompressor.from_pretrained_model(model)
        compressor.compress_model(model)
        model.save_pretrained(folder / scheme)
        compressor.update_config(folder / scheme)
        return load(folder / scheme)

    return build


PER_TOKEN = {
    "torchao int8": torchao("Int8WeightOnlyConfig"),
    "torchao float8": torchao("Float8WeightOnlyConfig"),
    "torchao int8 with activations": torchao("Int8DynamicActivationInt8WeightConfig"),
    "quanto int8": quanto("int8"),
    "quanto int4": quanto("int4"),
    "quanto with activations": quanto_with_activations,
    "bitsandbytes nf4": bitsandbytes(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True),
    "bitsandbytes int8 with no outliers": bitsandbytes(load_in_8bit=True, llm_int8_threshold=0.0),
    "compressed-tensors W4A16": compressed_tensors("W4A16"),
    "compressed-tensors W8A8": compressed_tensors("W8A8"),
}
PER_BATCH = {
    "torchao with one scale": torchao("Int8DynamicActivationInt8WeightConfig", per_tensor=True),
    "bitsandbytes int8": bitsandbytes(load_in_8bit=True),
    "torch's dynamic int8": lambda folder: torch.ao.quantization.quantize_dynamic(load(folder), {torch.nn.Linear}),
}


@pytest.fixture
def folder(tmp_path):
    text_model(hidden_size=128, intermediate_size=256, head_dim=32, initializer_range=0.1).save_pretrained(tmp_path)
    return tmp_path


def fingerprint(model):
    return datasets.fingerprint.Hasher.hash(hf_paged.TextGenerator(model, byte_tokenizer(), max_new_tokens=3))


@pytest.mark.parametrize("name", PER_TOKEN)
def test_arithmetic_per_token_keeps_the_kernels_and_the_prefix_cache(name, folder):
    stock, paged = PER_TOKEN[name](folder), hf_paged.enable(PER_TOKEN[name](folder))
    for model in (stock, paged):  # bitsandbytes repacks its weights at a first forward
        model.generate(**batch(2), max_new_tokens=1)
    if name.endswith("nf4"):  # on a CPU with BF16, the library's own product rounds its inputs to that
        stock = pytest.importorskip("tests.clients.test_codes").dequantized(stock)
    before = fingerprint(paged)
    # Rounded activations may part from stock's in time, as half precision does.
    steps = 12 if name.endswith(("int8", "float8", "int4", "nf4", "A16")) else 1
    for _ in range(2):
        check(stock, paged, **batch(40, 9), max_new_tokens=steps)
    assert hf_paged.stats(paged).cached_tokens >= 32
    assert count_fallbacks(paged) == 0
    assert (hf_paged.stats(paged).fused > 0.95) == name.endswith(("torchao int8", "nf4", "W4A16"))
    assert fingerprint(paged) == before


@pytest.mark.parametrize("name", PER_BATCH)
def test_arithmetic_over_the_batch_steps_down(name, folder):
    stock, paged = PER_BATCH[name](folder), hf_paged.enable(PER_BATCH[name](folder))
    check(stock, paged, "cache", **batch(40, 9))
    assert "by what the others in its batch hold" in hf_paged.stats(paged).reason
    assert fingerprint(paged) == fingerprint(paged)


def test_fake_quantization_with_one_scale_steps_down(folder):
    library, qat = pytest.importorskip("torchao.quantization"), pytest.importorskip("torchao.quantization.qat")
    model, config = load(folder).bfloat16(), qat.Float8FakeQuantizeConfig(granularity=library.PerTensor())
    library.quantize_(model, qat.QATConfig(activation_config=config, weight_config=config, step="prepare"))
    check(*pair(model), "cache", **batch(40, 9))


@pytest.mark.parametrize(
    ("name", "edit", "route"),
    [
        ("bitsandbytes nf4", lambda layer: layer.weight.quant_state.offset.mul_(-2), "continuous"),
        ("bitsandbytes int8 with no outliers", lambda layer: layer.state.SCB.mul_(-2), "continuous"),
        ("bitsandbytes int8 with no outliers", lambda layer: setattr(layer.state, "threshold", 2.0), "cache"),
    ],
)
def test_an_edit_of_bitsandbytes_own_state_is_seen(name, edit, route, folder):
    stock, paged = PER_TOKEN[name](folder), hf_paged.enable(PER_TOKEN[name](folder))
    check(stock, paged, **batch(40), max_new_tokens=1)
    for model in (stock, paged):
        edit(model.model.layers[0].self_attn.v_proj)
    check(stock, paged, route, **batch(40), max_new_tokens=1)
    assert hf_paged.stats(paged).cached_tokens == 0


def test_an_edit_of_quantized_weights_is_seen_by_the_prefix_cache_and_by_datasets(folder):
    stock, paged = PER_TOKEN["torchao int8"](folder), hf_paged.enable(PER_TOKEN["torchao int8"](folder))
    first, before = check(stock, paged, **batch(40)), fingerprint(paged)
    assert before == fingerprint(hf_paged.enable(PER_TOKEN["torchao int8"](folder)))
    for model in (stock, paged):
        model.model.layers[0].self_attn.v_proj.weight.scale.neg_()
    assert not torch.equal(check(stock, paged, **batch(40)), first)
    assert fingerprint(paged) != before


def qlora(folder):
    torch.manual_seed(0)
    model = PER_TOKEN["bitsandbytes nf4"](folder)
    for module in model.modules():  # so that it repacks on any CPU
        vars(module).update({"support_avx512bf16_for_cpu": True} if type(module).__name__ == "Linear4bit" else {})
    return get_peft_model(model, LoraConfig(target_modules="all-linear", init_lora_weights=False))


def test_enable_leaves_qlora_its_gradients(folder):
    stock, paged = qlora(folder), hf_paged.enable(qlora(folder).eval())
    torch.testing.assert_close(train(paged.train(), steps=1), train(stock.train(), steps=1), atol=0, rtol=0)


def test_qlora_trains_beside_a_thread_that_generates(folder):
    check_training_beside_generation(qlora(folder), hf_paged.enable(qlora(folder), block_size=4))


@pytest.mark.parametrize("part", ["codes", "scales"])
def test_one_bit_of_4_bit_weights_is_seen(part, folder):
    stock, paged = PER_TOKEN["bitsandbytes nf4"](folder), hf_paged.enable(PER_TOKEN["bitsandbytes nf4"](folder))
    check(stock, paged, **batch(40), max_new_tokens=1)
    for weight in (model.model.layers[0].self_attn.v_proj.weight for model in (stock, paged)):
        (weight if part == "codes" else weight.quant_state.absmax).data.view(-1).view(torch.uint8)[77] ^= 1
    check(stock, paged, **batch(40), max_new_tokens=1)
    assert hf_paged.stats(paged).cached_tokens == 0
