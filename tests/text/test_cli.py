"""The `hf-paged` command."""

import json

import pytest
import transformers
from peft import LoraConfig, get_peft_model

from hf_paged.cli import main
from tests.support.models import byte_tokenizer, text_model, tiny


@pytest.fixture
def folder(tmp_path):
    text_model(max_position_embeddings=1024).save_pretrained(tmp_path)
    byte_tokenizer().save_pretrained(tmp_path)
    return str(tmp_path)


def test_demo(folder, capsys):
    assert main(["demo", "--model", folder, "--max-new-tokens", "4", "--device", "cpu"]) == 0
    output = capsys.readouterr().out
    assert "24 of 24 texts are identical" in output
    assert "route continuous, backend cpu" in output


def test_check(folder, capsys):
    assert main(["check", folder, "--device", "cpu"]) == 0
    output = " ".join(capsys.readouterr().out.split())
    assert "route continuous backend cpu fused 100%" in output
    assert "result matches stock" in output


def test_a_folder_with_no_model(tmp_path, capsys):
    assert main(["check", str(tmp_path)]) == 2
    assert "cannot load" in capsys.readouterr().err


def run_check(capsys, *arguments):
    status = main(["check", *map(str, arguments), "--device", "cpu"])
    output = capsys.readouterr()
    return status, " ".join((output.out + output.err).split())


def llava():
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
    vision = transformers.CLIPVisionConfig(**sizes, image_size=8, patch_size=4)
    config = transformers.LlavaConfig(vision_config=vision, text_config=tiny().config, image_token_id=96)
    return transformers.LlavaForConditionalGeneration(config)


def t5():
    sizes = {"vocab_size": 97, "d_model": 16, "d_kv": 4, "d_ff": 16, "num_layers": 1}
    return transformers.T5ForConditionalGeneration(transformers.T5Config(**sizes, decoder_start_token_id=0))


def whisper():
    sizes = {"d_model": 12, "encoder_layers": 1, "decoder_layers": 1, "encoder_ffn_dim": 8, "decoder_ffn_dim": 8}
    return transformers.WhisperForConditionalGeneration(transformers.WhisperConfig(**sizes))


@pytest.mark.parametrize("names_its_class", [True, False])
@pytest.mark.parametrize(("build", "route"), [(llava, "continuous"), (t5, "stock"), (whisper, "stock")])
def test_check_loads_the_right_class(tmp_path, capsys, build, route, names_its_class):
    model = build()
    model.save_pretrained(tmp_path)
    if not names_its_class:
        model.config.architectures = None
        model.config.save_pretrained(tmp_path)
    status, output = run_check(capsys, tmp_path)
    assert status == 0
    assert f"({type(model).__name__}, float32, cpu) route {route}" in output


def test_check_runs_a_models_own_code_only_when_trusted(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    tiny().save_pretrained(tmp_path)
    (tmp_path / "own.py").write_text(
        "from transformers import LlamaConfig, LlamaForCausalLM\n"
        "class OwnConfig(LlamaConfig):\n    model_type = 'own'\n"
        "class OwnModel(LlamaForCausalLM):\n    config_class = OwnConfig\n"
    )
    own = {"model_type": "own", "auto_map": {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnModel"}}
    (tmp_path / "config.json").write_text(json.dumps(json.loads((tmp_path / "config.json").read_text()) | own))
    status, output = run_check(capsys, tmp_path)
    assert status == 2
    assert "--trust-remote-code" in output
    status, output = run_check(capsys, tmp_path, "--trust-remote-code")
    assert status == 0
    assert "(OwnModel, float32, cpu) route continuous" in output


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_check_fails_a_wrong_token_in_any_dtype(folder, capsys, monkeypatch, dtype):
    status, output = run_check(capsys, folder, "--dtype", dtype)
    assert status == 0
    assert ("identical" in output) != ("matches stock up to rounding" in output)
    monkeypatch.setattr("hf_paged.engine.decoding.sample.argmax", lambda scores, _: scores.argmin(-1))
    status, output = run_check(capsys, folder, "--dtype", dtype)
    assert status == 1
    assert "and not at a near tie" in output
    assert "result DOES NOT MATCH stock" in output


def with_generation_settings(**settings):
    model = tiny()
    model.generation_config.update(**settings)
    return model


def with_nan():
    model = tiny()
    model.model.norm.weight.data[0] = float("nan")
    return model


ODD = {
    "few positions": (lambda: tiny("gpt2", max_position_embeddings=12), 0, "matches stock"),
    "stop strings": (lambda: with_generation_settings(stop_strings=["."]), 0, "matches stock"),
    "prompt lookup": (lambda: with_generation_settings(prompt_lookup_num_tokens=3), 0, "matches stock"),
    "NaN": (with_nan, 2, "its own logits are NaN"),
    "stock fails": (lambda: with_generation_settings(forced_eos_token_id=500), 2, "its own generate fails"),
}


@pytest.mark.parametrize("case", ODD)
def test_check_ends_in_a_verdict_or_a_cause(case, tmp_path, capsys):
    build, expected, words = ODD[case]
    build().save_pretrained(tmp_path)
    status, output = run_check(capsys, tmp_path)
    assert (status, words in output) == (expected, True), output


@pytest.mark.parametrize("build", [tiny, t5])
def test_check_loads_an_adapter_over_its_base(build, tmp_path, capsys):
    build().save_pretrained(tmp_path / "base")
    base = type(build()).from_pretrained(tmp_path / "base")
    get_peft_model(base, LoraConfig(init_lora_weights=False)).save_pretrained(tmp_path / "adapter")
    status, output = run_check(capsys, tmp_path / "adapter")
    assert (status, type(base).__name__ in output) == (0, True), output
