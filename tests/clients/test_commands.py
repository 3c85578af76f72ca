"""`--quantize` and `--kv-dtype`, which both commands take."""

import json

import pytest

import hf_paged
from hf_paged.cli import loading, main
from hf_paged.cli.arguments import make_parser
from tests import invariance
from tests.models.test_latent import deepseek
from tests.support.models import assert_route, batch, byte_tokenizer, text_model, tiny

pytest.importorskip("bitsandbytes")
pytest.importorskip("torchao")
pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture
def folder(tmp_path):
    for part in (text_model(hidden_size=64, intermediate_size=128, head_dim=16), byte_tokenizer()):
        part.save_pretrained(tmp_path / "model")
    (tmp_path / "in.txt").write_text("one\ntwo\n")
    return tmp_path


def generate(folder, *flags):
    paths = (str(folder / name) for name in ("model", "in.txt", "out.jsonl"))
    return main(["generate", *paths, "--max-new-tokens", "4", *flags])


@pytest.mark.parametrize(("kind", "weight"), [("int8", "Int8Tensor"), ("nf4", "Params4bit")])
def test_the_model_loads_quantized_and_is_fused(folder, kind, weight):
    arguments = make_parser().parse_args(
        ["serve", str(folder / "model"), "--quantize", kind, "--kv-dtype", "int8", "--device", "cpu"]
    )
    model = loading.load_session(arguments, progress=False).base
    assert type(model.model.layers[0].mlp.up_proj.weight).__name__ == weight
    model.generate(**batch(5), max_new_tokens=2)
    assert_route(model, "continuous")
    assert hf_paged.stats(model).fused > 0.95
    with pytest.raises(hf_paged.UnsupportedError, match="kv_dtype"):
        model.generate(**batch(5), max_new_tokens=2, cache_implementation="static")


@pytest.mark.parametrize("flags", [("--quantize", "nf4"), ("--kv-dtype", "int8")], ids=" ".join)
def test_a_job_goes_on_only_with_the_same_flags(folder, flags, capsys):
    assert generate(folder, *flags) == 0
    (folder / "in.txt").write_text("one\ntwo\nthree\n")
    assert generate(folder) == 2
    assert f"was {flags[1]!r}, and is None" in capsys.readouterr().err
    assert generate(folder, *flags) == 0
    assert len(list(map(json.loads, (folder / "out.jsonl").read_text().splitlines()))) == 3


def test_a_model_that_is_quantized_already_is_refused(folder, capsys):
    invariance.in_4_bits(text_model(hidden_size=64, intermediate_size=128, head_dim=16)).save_pretrained(
        folder / "model"
    )
    assert generate(folder, "--quantize", "int8") == 2
    assert "quantized already" in capsys.readouterr().err


@pytest.mark.parametrize("kind", ["int8", "nf4"])
def test_latent_attention_stays_on_the_kernels(folder, kind):
    deepseek(vocab_size=259, hidden_size=64, intermediate_size=128, kv_lora_rank=32).save_pretrained(folder / "model")
    assert generate(folder, "--quantize", kind, "--kv-dtype", "int8") == 0


@pytest.mark.parametrize("sizes", [{"head_dim": 4}, {"intermediate_size": 96}], ids=["outputs", "inputs"])
def test_nf4_takes_layers_that_the_library_cannot_tile(folder, sizes):
    text_model(**{"hidden_size": 64, "intermediate_size": 128, "head_dim": 16} | sizes).save_pretrained(
        folder / "model"
    )
    assert generate(folder, "--quantize", "nf4") == 0


@pytest.mark.parametrize(
    ("name", "flags", "status", "message"),
    [
        ("gpt2", ("--quantize", "int8"), 2, "quantizes none"),
        ("mixtral", ("--quantize", "int8"), 0, "has quantized only"),
        ("diffllama", ("--kv-dtype", "int8"), 2, "kv_dtype cannot be honoured"),
    ],
)
def test_a_flag_that_falls_short_says_so_before_any_row(folder, capsys, name, flags, status, message):
    tiny(name, vocab_size=259).save_pretrained(folder / "model")
    assert generate(folder, *flags) == status
    assert message in capsys.readouterr().err
    assert status == 0 or not (folder / "out.jsonl").exists() or not (folder / "out.jsonl").read_text()
