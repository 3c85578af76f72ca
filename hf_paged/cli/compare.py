"""`hf-paged demo` and `hf-paged check`, which compare an enabled model with stock."""

import argparse
import json
import sys
import time
from pathlib import Path
from typing import Any

import transformers
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedConfig
from transformers.models.auto import modeling_auto
from transformers.utils import find_adapter_config_file, logging

import hf_paged
from hf_paged.check import check
from hf_paged.cli.loading import in_commands_words
from hf_paged.options import format_bytes
from hf_paged.patches.compat import CACHE
from hf_paged.patches.runtime import require_runtime

AUTO_CLASSES = {
    transformers.AutoModelForSpeechSeq2Seq: modeling_auto.MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING_NAMES,
    transformers.AutoModelForSeq2SeqLM: modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
    AutoModelForCausalLM: modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    transformers.AutoModelForImageTextToText: modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
    transformers.AutoModelForMultimodalLM: modeling_auto.MODEL_FOR_MULTIMODAL_LM_MAPPING_NAMES,
}
TOPICS = ("the tides", "a compiler", "sourdough", "compound interest", "a volcano", "the violin", "vaccines", "chess")
REQUESTS = (
    "Explain {} in one sentence.",
    "Write a short poem about {}.",
    "I am giving a five-minute talk to a class of twelve-year-olds tomorrow morning, and their teacher has told me "
    "that they lose interest quickly unless there is a story or a surprise early on. The subject is {}. Suggest an "
    "opening line, three points to make, and a question to leave them with.",
)


def run(arguments: argparse.Namespace) -> int:
    logging.disable_progress_bar()
    try:
        options = {"dtype": arguments.dtype, "trust_remote_code": arguments.trust_remote_code}
        model = _model_class(arguments.model).from_pretrained(arguments.model, **options).to(arguments.device)
    except (OSError, ImportError, ValueError, RuntimeError, AssertionError) as error:
        cause = in_commands_words(error)
        print(f"hf-paged: cannot load {arguments.model!r} on {arguments.device}: {cause}", file=sys.stderr)
        return 2
    return demo(model, arguments) if arguments.command == "demo" else print_check(model, arguments)


def demo(model: Any, arguments: argparse.Namespace) -> int:
    tokenizer = AutoTokenizer.from_pretrained(
        arguments.model, padding_side="left", trust_remote_code=arguments.trust_remote_code
    )
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    texts = prompts = [request.format(topic) for topic in TOPICS for request in REQUESTS]
    if tokenizer.chat_template:
        chats = [[{"role": "user", "content": prompt}] for prompt in prompts]
        texts = tokenizer.apply_chat_template(chats, add_generation_prompt=True, tokenize=False)
    inputs = tokenizer(texts, return_tensors="pt", padding=True, add_special_tokens=not tokenizer.chat_template)
    inputs = {name: inputs[name].to(model.device) for name in ("input_ids", "attention_mask")}
    settings = {"do_sample": False, "pad_token_id": tokenizer.pad_token_id, "return_dict_in_generate": True}
    print(f"{arguments.model}, {arguments.dtype} on {model.device}: {len(prompts)} prompts in one greedy batch\n")

    def timed() -> tuple[Any, float]:
        model.generate(inputs["input_ids"][:1, -2:], max_new_tokens=2, **settings)  # warm up
        start = time.perf_counter()
        output = model.generate(**inputs, max_new_tokens=arguments.max_new_tokens, **settings)
        return output, time.perf_counter() - start

    stock, stock_seconds = timed()
    layers = [layer for layer in getattr(stock.get(CACHE), "layers", ()) if getattr(layer, "keys", None) is not None]
    stock_bytes = sum(layer.keys.nbytes + layer.values.nbytes for layer in layers)
    hf_paged.enable(model)
    paged, paged_seconds = timed()
    stats, engine = hf_paged.stats(model), require_runtime(model)._engine
    per_block = max(memory.block_bytes for memory in engine.runner.kv_cache.groups) if engine else 0
    paged_bytes = stats.peak_blocks * per_block if stats.route == "continuous" else stats.committed_bytes

    width = inputs["input_ids"].shape[1]
    outputs = [tokenizer.batch_decode(o.sequences[:, width:], skip_special_tokens=True) for o in (stock, paged)]
    for prompt, before, after in list(zip(prompts, *outputs, strict=True))[:2]:
        print(f"> {prompt}\n  stock: {before!r}\n  paged: {after!r}\n")
    print(f"{'':8}{'seconds':>9}{'tokens/s':>10}{'peak KV':>12}")
    for name, output, seconds, size in (
        ("stock", stock, stock_seconds, stock_bytes),
        ("paged", paged, paged_seconds, paged_bytes),
    ):
        count = int((output.sequences[:, width:] != tokenizer.pad_token_id).sum())
        print(f"{name:8}{seconds:9.1f}{count / seconds:10.0f}{format_bytes(size):>12}")
    same = sum(before == after for before, after in zip(*outputs, strict=True))
    print(f"\n{stock_seconds / paged_seconds:.1f} times as fast; {same} of {len(prompts)} texts are identical")
    print(f"route {stats.route}, backend {stats.backend}" + (f", as {stats.reason}" if stats.reason else ""))
    return 0


def print_check(model: Any, arguments: argparse.Namespace) -> int:
    """Exits with 1 if the output differs from stock's by more than rounding explains."""
    try:
        lines, matches = check(model)
    except hf_paged.UnsupportedError as error:
        print(f"hf-paged: cannot check {arguments.model!r}: {error}", file=sys.stderr)
        return 2
    print(f"model    {arguments.model} ({type(model).__name__}, {arguments.dtype}, {model.device})")
    for name, line in lines.items():
        print(f"{name:9}{line}")
    return 0 if matches else 1


def _model_class(name: str) -> Any:
    """The class that a checkpoint was saved from, if that can generate, or else the one for its kind of model."""
    settings, _ = PreTrainedConfig.get_config_dict(name)
    if not settings and (adapter := find_adapter_config_file(name)):  # only an auto class loads one over its base
        base, _ = PreTrainedConfig.get_config_dict(json.loads(Path(adapter).read_bytes())["base_model_name_or_path"])
        settings = base | {"architectures": None}
    saved = [getattr(transformers, each, None) for each in settings.get("architectures") or ()]
    return [
        *(auto for auto in AUTO_CLASSES if auto.__name__ in settings.get("auto_map", ())),
        *(kind for kind in saved if kind is not None and kind.can_generate()),
        *(auto for auto, model_types in AUTO_CLASSES.items() if settings.get("model_type") in model_types),
        AutoModelForCausalLM,  # which says what is wrong
    ][0]
