"""A few layers of published models' sizes, in half precision: at most 1.5 times stock's own error."""

import copy
import warnings

import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

import hf_paged
from benchmarks.gpu_shapes import SHAPES, random_model
from hf_paged.patches.runtime import unwrap
from tests.gpu.support import graphs_of
from tests.pretend import machine as pretend
from tests.support import models

pytestmark = pytest.mark.skipif(pretend.installed, reason="too large for the pretend device")

VOCAB, STEPS = 8192, 6
DEPTHS = {"Gemma-3-4B": 6, "Qwen3.5-9B": 4}  # that hold each kind of layer
BATCHES = (1300, 700, 33, 1), (90,), tuple(range(3, 120, 3))  # an eager step, and mixed ones from graphs


def shallow(name, dtype=torch.bfloat16):
    return random_model(name, dtype, num_hidden_layers=DEPTHS.get(name, 2), vocab_size=VOCAB)


def assert_within_stocks_error(stock, exact=None, allowed=1.5, **options):
    exact, paged = exact or copy.deepcopy(stock).float(), hf_paged.enable(copy.deepcopy(stock), **options)
    for lengths in BATCHES:
        inputs = models.padded([torch.randint(3, VOCAB, (length,)).tolist() for length in lengths])
        with warnings.catch_warnings():
            warnings.filterwarnings("error", "hf_paged")
            tokens, ours = models.with_logits(
                paged, **{name: tensor.cuda() for name, tensor in inputs.items()}, max_new_tokens=STEPS, pad_token_id=0
            )
        models.assert_route(paged, "continuous", "triton")
        rows = [row[None, -length - STEPS : -1] for row, length in zip(tokens, lengths, strict=True)]
        with torch.no_grad():
            theirs, right = (torch.stack([m(input_ids=r).logits[0, -STEPS:] for r in rows], 1) for m in (stock, exact))
        our_error, their_error = ((x - right).norm(dim=-1) / right.norm(dim=-1) for x in (torch.stack(ours), theirs))
        print(
            len(lengths), "rows:", *(f"{f(e):.4f}" for e in (our_error, their_error) for f in (torch.median, torch.max))
        )
        # Rounding can send a token to another expert, so one token's error says little. Each row has several.
        assert our_error.median() <= allowed * their_error.median()
        assert our_error.median(0).values.max() <= 2 * allowed * their_error.max()
    assert {bucket.is_decode for bucket in graphs_of(unwrap(paged))} >= {True}
    assert models.count_fallbacks(paged) == 0
    return hf_paged.stats(paged)


@pytest.fixture(autouse=True)
def free_memory():
    yield
    torch.cuda.empty_cache()


@pytest.mark.parametrize("name", SHAPES)
def test_bfloat16(name):
    assert assert_within_stocks_error(shallow(name)).fused > 0.9


def test_float16():
    assert_within_stocks_error(shallow("Qwen2.5-1.5B", torch.float16))


def test_lora():
    config = LoraConfig(r=16, target_modules="all-linear", init_lora_weights=False)
    assert assert_within_stocks_error(get_peft_model(shallow("Qwen2.5-1.5B"), config).eval()).fused > 0.9


def test_int8_kv():
    """It is lossy: its error adds to that of rounding."""
    assert_within_stocks_error(shallow("Llama-8B"), allowed=3, kv_dtype="int8")


def test_nf4(tmp_path):
    pytest.importorskip("bitsandbytes")
    shallow("Qwen2.5-1.5B").save_pretrained(tmp_path)
    config = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=torch.bfloat16)
    stock, exact = (AutoModelForCausalLM.from_pretrained(tmp_path, quantization_config=config) for _ in range(2))
    assert_within_stocks_error(stock, exact.dequantize().float())
