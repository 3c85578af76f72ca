"""Decides whether a model runs on the paged kernels: by its structure, its code and its numbers. Never by its name."""

import hashlib
import traceback
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from types import CodeType
from typing import Any, cast

import torch
from torch import Tensor
from transformers import GenerationConfig, GenerationMixin, PreTrainedModel
from transformers.utils import ModelOutput

from hf_paged.core.types import Counters
from hf_paged.engine.engine import Engine
from hf_paged.engine.forced_rows import ForcedRows
from hf_paged.engine.forward_batch import BatchKey
from hf_paged.engine.memory.budget import Account
from hf_paged.engine.model_runner import ModelRunner
from hf_paged.engine.ranks import World
from hf_paged.errors import NO_REMEDY, CapacityError, NotPageable, UnsupportedError, is_out_of_memory
from hf_paged.kernels.conformance import product_error
from hf_paged.options import Options
from hf_paged.patches import compat
from hf_paged.patches.compat import shallow_copy
from hf_paged.patches.model import adapters
from hf_paged.patches.model.attention import MaskUsedError
from hf_paged.patches.model.inventory import Inventory
from hf_paged.patches.model.packed import PackedModel
from hf_paged.patches.model.tokens import input_device, ordinary_tokens
from hf_paged.patches.model.view import make_view
from hf_paged.patches.probe.assembly import assemble, stock_layers
from hf_paged.patches.probe.audit import Audit
from hf_paged.patches.probe.mixing import (
    AUDITED_LENGTH,
    PER_TOKEN,
    check_tokens_stay_apart,
    foreign_mixers,
    has_additions,
    run_each_token_alone,
)
from hf_paged.patches.probe.operators import Operators
from hf_paged.patches.probe.quantized import check_per_token, rounds_activations
from hf_paged.patches.probe.rehearsal import CALL_EVAL, trial

LENGTHS = (7, 4)  # of the two prompts
NUM_STEPS = 3
# Of the logits' error against their spread. In half precision the median counts, as rounding can flip a router.
TOLERANCE = {torch.float16: 0.04, torch.bfloat16: 0.15}
TOLERANCE_FP32 = 2e-3
CHECK_WEIGHTS = "Check that its weights are loaded and finite, and try it unquantized or in a wider dtype"


def probe(model: PreTrainedModel, options: Options, world: World, audit: Audit) -> tuple[PackedModel, str | None]:
    """Return the model as the engine runs it, and any fault that has cost it its fusions. Or raise `NotPageable`."""
    try:
        return _probe(model, options, world, audit)
    except NotPageable as refusal:
        if audit.culprit is not None and refusal.remedy in (NO_REMEDY, CHECK_WEIGHTS):
            refusal.remedy = f"If {audit.culprit.co_qualname} is the cause, take it out while you generate"
        raise


def probe_mixing(model: PreTrainedModel, options: Options, world: World, audit: Audit) -> PackedModel:
    """For a model that has passed the probe, return it with each row's own adapter, or raise `NotPageable`."""
    with _refusing_on_failure(audit), trial(model, audit.model):
        adapters.check_mixable(model)
        packed = assemble(model, _exact(options), audit, _layer_tolerance(model), mixes_adapters=True)
        packed.fuse(packed.current_autocast())
        choices = packed.adapter_choices
        prompts = ordinary_tokens(model, len(choices) * min(LENGTHS)).view(len(choices), -1)
        views = (model if name is None else adapters.with_adapter(model, name) for name in choices)
        inputs = prompts[:, None].to(input_device(model))
        expected = [
            generate_briefly(view, {"input_ids": ids, "attention_mask": torch.ones_like(ids)}).logits[0]
            for view, ids in zip(views, inputs, strict=True)
        ]
        rows = _private_rows(packed, options, world, len(choices))
        for adapter, sequence in enumerate(rows.sequences):
            sequence.adapter = adapter
        with closing(rows):
            actual = rows.extend(BatchKey(packed, packed.current_autocast()), prompts.tolist(), [1] * len(choices))
        half = _half_tolerance(packed, precision(model))
        errors = relative_error(torch.cat(cast(list[Tensor], actual)), torch.cat(expected), bool(half))
        if not float(errors.median() if half else errors.max()) <= (half or _full_tolerance(inputs.device)):
            raise NotPageable("its adapters give other logits together than alone", CHECK_WEIGHTS)
        if options.kv_dtype:
            packed = assemble(model, options, audit, _layer_tolerance(model), mixes_adapters=True)
    return packed


def _exact(options: Options) -> Options:
    """Stock is compared with an exact pool. An int8 one is tried by its backend's self-check."""
    return replace(options, kv_dtype=None)


def _layer_tolerance(model: PreTrainedModel) -> float:
    return TOLERANCE.get(precision(model), 5 * TOLERANCE_FP32) / 3


def _probe(model: PreTrainedModel, options: Options, world: World, audit: Audit) -> tuple[PackedModel, str | None]:
    with _refusing_on_failure(audit), trial(model, audit.model) as dropout:
        _check_structure(model)
        tolerance = _layer_tolerance(model)
        packed = assemble(model, _exact(options), audit, tolerance)
        in_view = set(audit.foreign)
        prompts, inputs = _padded_batch(model, packed)
        stock = audit.run(lambda: generate_briefly(_eager(model, audit.model), inputs))
        for code in audit.foreign:
            if code not in in_view and audit.takes_tensors(code):
                raise _bypassed(code)
        check_per_token(model)
        if world.any(audit.has_foreign_code):
            _check_foreign_code(model, audit, inputs, packed)
        elif packed.has_mixers or has_additions(model):
            check_tokens_stay_apart(model, packed)
        with _blaming_checkpointing(model):
            fault = _compare_fused(prompts, stock, packed, precision(model), options, world)
        if dropout.was_active or options.kv_dtype:  # its programs are recorded at their first use, with those in them
            packed = assemble(model, options, audit, tolerance, has_dropout=dropout.was_active)
            if fault:
                packed.turn_fusion_off()
    return packed, fault


@contextmanager
def _refusing_on_failure(audit: Audit) -> Iterator[None]:
    try:
        yield
    except NotPageable:
        raise
    except MaskUsedError as error:
        selves = (frame.f_locals.get("self") for frame, _ in traceback.walk_tb(error.__traceback__))
        if audit.culprit and any(
            each is module and module._modules for each in selves for module in audit.model.modules
        ):
            cause = f"{audit.culprit.co_qualname} reaches a module or its old forward through a global or an object"
            raise NotPageable(cause, "Hold that in a closure or a default argument, or use a subclass") from None
        raise NotPageable("it computes with its attention mask itself") from None
    except Exception as error:
        if isinstance(error, UnsupportedError | CapacityError) or is_out_of_memory(error):
            raise  # neither is a fact about the model
        detail = str(error).partition("\n")[0].rstrip(".")
        raise NotPageable(f"a forward on packed tokens fails with {type(error).__name__}: {detail}") from None


@contextmanager
def _blaming_checkpointing(model: PreTrainedModel) -> Iterator[None]:
    """Some models go on in that state as if they had a cache, so their own logits are the wrong ones."""
    try:
        yield
    except NotPageable as refusal:
        if refusal.rests_on_weights and model.training and model.is_gradient_checkpointing:
            raise NotPageable(
                "in train mode with gradient checkpointing, its layers drop their cache", CALL_EVAL
            ) from None
        raise


def precision(model: PreTrainedModel) -> torch.dtype:
    """The dtype by whose tolerance a model is judged. Activations of 8 bits are as coarse as bfloat16."""
    return torch.bfloat16 if model.dtype not in TOLERANCE and rounds_activations(model) else model.dtype


def trial_logits(model: PreTrainedModel, inventory: Inventory) -> bytes:
    """A digest of the model's own logits for a few fixed tokens."""
    with trial(model, inventory):
        ids = ordinary_tokens(model, min(LENGTHS))[None].to(input_device(model))
        try:
            logits = _eager(model, inventory)(input_ids=ids, use_cache=False, return_dict=True).logits
        except Exception as error:  # the probe that follows will say more
            return repr(error).encode()
        return hashlib.sha256(logits.contiguous().view(torch.uint8).cpu().numpy().data).digest()


def _check_structure(model: PreTrainedModel) -> None:
    if model.config.is_encoder_decoder:
        raise NotPageable("it is an encoder-decoder model")
    if sharding := compat.other_sharding(model):
        raise NotPageable(f"it is sharded by {sharding}", "Use tensor parallelism or a device_map to generate")
    if not compat.uses_dynamic_cache(model):
        raise NotPageable("it keeps its state in a cache of its own")
    kinds = {type(layer).__name__ for layer in stock_layers(model)}
    if others := sorted(kinds - {*compat.KV_LAYERS, *compat.STATE_LAYERS, "DummyLayer"}):
        raise NotPageable(f"some layers keep a state of their own kind ({', '.join(others)})")
    needed = {"attention_mask"} if kinds & set(compat.STATE_LAYERS) else {"attention_mask", "position_ids"}
    if not needed <= compat.forward_parameters(model):
        raise NotPageable("it takes no position_ids")
    if torch.nn.functional.scaled_dot_product_attention is not torch._C._nn.scaled_dot_product_attention:
        raise NotPageable("torch's scaled_dot_product_attention has been replaced", "Undo that to use the kernels")


def _bypassed(code: CodeType) -> NotPageable:
    return NotPageable(
        f"it runs {code.co_qualname} within attention, a mask or the loop of generate, which the kernels would replace",
        "To use them, take that code out, or select attn_implementation='sdpa'",
    )


def _eager(model: PreTrainedModel, inventory: Inventory) -> Any:
    return make_view(model, None) if inventory.has_compiled_parts else model


def _padded_batch(model: PreTrainedModel, packed: PackedModel) -> tuple[list[list[int]], dict[str, Tensor]]:
    width = min(max(LENGTHS), min(packed.limits, default=99) - NUM_STEPS)
    if width < 2:
        raise NotPageable(packed.limits[min(packed.limits)])
    width = min(width, *LENGTHS) if packed.counts_padding else width
    prompts = [tokens[:width].tolist() for tokens in ordinary_tokens(model, sum(LENGTHS)).split(LENGTHS)]
    mask = torch.tensor([[0] * (width - len(p)) + [1] * len(p) for p in prompts], device=input_device(model))
    input_ids = torch.tensor([p[:1] * (width - len(p)) + p for p in prompts], device=mask.device)
    return prompts, {"input_ids": input_ids, "attention_mask": mask}


def generate_briefly(model: PreTrainedModel, inputs: dict[str, Tensor]) -> Any:
    plain, pad = shallow_copy(model), int(inputs["input_ids"][0, 0])
    plain.generation_config = GenerationConfig(
        max_new_tokens=NUM_STEPS, pad_token_id=pad, return_dict_in_generate=True, output_logits=True
    )
    return GenerationMixin.generate(plain, **inputs)


def _check_foreign_code(model: PreTrainedModel, audit: Audit, inputs: dict[str, Tensor], packed: PackedModel) -> None:
    """Foreign code must do the same to each token, wherever it lies in a batch and whatever lies beside it."""
    (many, _), (one, _) = (run_each_token_alone(model, packed, length) for length in (AUDITED_LENGTH, 1))
    if many.by_place is not None:
        raise NotPageable(f"{many.by_place.co_qualname} depends on the place or the number of the tokens", PER_TOKEN)
    check_tokens_stay_apart(model, packed)
    for code, _ in many.sites ^ one.sites:
        raise NotPageable(f"{code.co_qualname} treats a prompt and a single token differently", PER_TOKEN)
    with Operators(exempt=foreign_mixers(packed.new_view())) as stock:
        generate_briefly(_eager(model, audit.model), inputs)
    for code, _ in stock.sites - many.sites:
        if audit.takes_tensors(code):
            raise _bypassed(code)


def _compare_fused(
    prompts: list[list[int]],
    stock: ModelOutput,
    packed: PackedModel,
    dtype: torch.dtype,
    options: Options,
    world: World,
) -> str | None:
    """Return what is wrong with the programs, if anything. That costs the model its fusions, and not its route."""
    packed.fuse(packed.current_autocast())
    try:
        _compare(prompts, stock, packed, dtype, options, world)
    except NotPageable as refusal:
        if packed.compiler is None:
            raise
        packed.turn_fusion_off()
        _compare(prompts, stock, packed, dtype, options, world)
        return refusal.cause
    return None


def _compare(
    prompts: list[list[int]],
    stock: ModelOutput,
    packed: PackedModel,
    dtype: torch.dtype,
    options: Options,
    world: World,
) -> None:
    """Feed the tokens of stock's `generate` through a small engine of our own."""
    width = max(map(len, prompts))
    # The third row starts as the second does. Wherever they lie in the pack, their logits must be as good as equal.
    rows, batch_key = _private_rows(packed, options, world, 3), BatchKey(packed, packed.current_autocast())
    try:
        *first, echo = rows.extend(batch_key, [*prompts, prompts[1] + prompts[1][:1]], [1, 1, 2])
        ours = [first]
        for tokens in stock.sequences[:, width:-1].T.tolist():
            ours.append(rows.extend(batch_key, [[token] for token in tokens] + [[]], [1, 1, 0])[:2])
    finally:
        rows.close()

    actual = torch.cat([logits for step in ours for logits in step if logits is not None])
    tolerance = _half_tolerance(packed, dtype, actual.dtype)
    errors = relative_error(actual, torch.cat(stock.logits), half_precision=bool(tolerance))
    error = float(errors.median() if tolerance else errors.max())
    tolerance = tolerance or _full_tolerance(actual.device)
    assert echo is not None
    if not float(relative_error(echo[:1], actual[1:2])) <= tolerance / 3:
        raise NotPageable(
            "its logits depend on where a sequence lies in a packed batch", CHECK_WEIGHTS, rests_on_weights=True
        )
    if not error <= tolerance:
        cause = f"its packed logits differ from its own by {error:.2g} of their spread"
        raise NotPageable(cause, CHECK_WEIGHTS, rests_on_weights=True)


def _private_rows(packed: PackedModel, options: Options, world: World, count: int) -> ForcedRows:
    private = Options(block_size=options.block_size, prefix_cache=False)
    engine = Engine(ModelRunner(packed.layers, private, Account(exempt=True), world, use_graphs=False), Counters())
    return ForcedRows.of(engine, None, [[] for _ in range(count)])


def _half_tolerance(packed: PackedModel, *dtypes: torch.dtype) -> float:
    """0 if nothing is in half precision."""
    return max(TOLERANCE.get(each, 0.0) for each in (*dtypes, *(layer.spec.dtype for layer in packed.layers)))


def _full_tolerance(device: torch.device) -> float:
    return TOLERANCE_FP32 * (1 if product_error(device) < 1e-5 else 10)  # as under TF32


def relative_error(actual: Tensor, expected: Tensor, half_precision: bool = False) -> Tensor:
    actual, expected = actual.cpu().double(), expected.cpu().double()
    banned = (expected < -1e4) & (actual < -1e4)  # some models rule tokens out with a huge negative logit
    actual, expected = actual.masked_fill(banned, 0.0), expected.masked_fill(banned, 0.0)
    error, spread = actual - expected, (expected - expected.mean(-1, keepdim=True)).norm(dim=-1, keepdim=True)
    if half_precision:
        # Logits may all lie far from zero, as GPT-2's do at 50 spreads. Rounding then shifts them together by a share
        # of that distance, so the shift is measured against their size.
        shift = error.mean(-1, keepdim=True)
        error = error - shift + shift * spread / expected.norm(dim=-1, keepdim=True).clamp_min(1e-30)
    return error.norm(dim=-1) / spread[:, 0].clamp_min(1e-30)
