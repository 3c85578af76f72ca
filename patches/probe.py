"""Decides whether a model runs on the paged kernels: by its structure, and then by its numbers. Never by its name."""

import inspect
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from transformers import GenerationConfig, GenerationMixin
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

from hf_paged.core.types import Counters
from hf_paged.engine.engine import Engine
from hf_paged.engine.memory import Account, is_out_of_memory
from hf_paged.engine.rows import Rows
from hf_paged.engine.runner import Context
from hf_paged.engine.world import World
from hf_paged.errors import UnsupportedError
from hf_paged.options import Options
from hf_paged.patches.assembly import assemble, gpus, input_device, is_training, ordinary_tokens, stock_layers
from hf_paged.patches.packed import PackedModel
from hf_paged.patches.sharding import other_sharding
from hf_paged.patches.survey import NotPageable
from hf_paged.patches.view import shallow_copy

LENGTHS = (7, 4)  # of the two prompts
NUM_STEPS = 3
# Of the logits' error against their spread. In half precision the median counts, as rounding can flip a router.
TOLERANCE = {torch.float16: 0.04, torch.bfloat16: 0.15}
TOLERANCE_FP32 = 2e-3


def probe(model: Any, options: Options, world: World) -> PackedModel | str:
    """Return the model as the engine runs it, or the reason why it cannot."""
    try:
        with _leaving_no_trace(model):
            _check_structure(model)
            packed = assemble(model, options)
            _compare_with_stock(model, packed, options, world)
    except NotPageable as reason:
        return str(reason)
    except Exception as error:
        if isinstance(error, UnsupportedError) or is_out_of_memory(error):
            raise  # neither is a fact about the model
        if "MaskRule" in str(error):
            return "it computes with its attention mask itself"
        return f"a packed forward fails with {type(error).__name__}: {str(error).splitlines()[0] if str(error) else ''}"
    return packed


def _check_structure(model: Any) -> None:
    if model.config.is_encoder_decoder:
        raise NotPageable("it is an encoder-decoder model")
    if sharding := other_sharding(model):
        raise NotPageable(f"it is sharded by {sharding}")
    if not model._supports_default_dynamic_cache():
        raise NotPageable("it keeps its state in a cache of its own")
    kinds = {type(layer) for layer in stock_layers(model)} - {DynamicLayer, DynamicSlidingWindowLayer}
    if others := sorted(kind.__name__ for kind in kinds if kind.__name__ != "DummyLayer"):
        raise NotPageable(f"some layers keep state other than keys and values ({', '.join(others)})")
    if not {"position_ids", "attention_mask"} <= set(inspect.signature(type(model).forward).parameters):
        raise NotPageable("it takes no position_ids")


def _compare_with_stock(model: Any, packed: PackedModel, options: Options, world: World) -> None:
    """Run stock `generate` on a padded batch, and feed its tokens through a small engine of our own."""
    width = min(max(LENGTHS), min(packed.limits, default=99) - NUM_STEPS)
    if width < 2:
        raise NotPageable(packed.limits[min(packed.limits)])
    prompts = [tokens[:width].tolist() for tokens in ordinary_tokens(model, sum(LENGTHS)).split(LENGTHS)]
    mask = torch.tensor([[0] * (width - len(p)) + [1] * len(p) for p in prompts], device=input_device(model))
    input_ids = torch.tensor([p[:1] * (width - len(p)) + p for p in prompts], device=mask.device)
    plain = shallow_copy(model)
    plain.generation_config = GenerationConfig(
        max_new_tokens=NUM_STEPS, pad_token_id=prompts[0][0], return_dict_in_generate=True, output_logits=True
    )
    stock = GenerationMixin.generate(plain, input_ids=input_ids, attention_mask=mask)

    private = Options(block_size=options.block_size, prefix_cache=False)
    engine = Engine(packed.layers, private, Account(exempt=True), Counters(), world)
    engine.graphs.usable = False  # they would be captured for these few steps alone
    # The third row starts as the second does. Wherever they lie in the pack, their logits must be as good as equal.
    rows, context = Rows.of(engine, Context(packed), [b"a", b"b", b"c"], [[], [], []]), Context(packed)
    try:
        *first, echo = rows.extend(context, [*prompts, prompts[1] + prompts[1][:1]], [1, 1, 2])
        ours = [first]
        for tokens in stock.sequences[:, width:-1].T.tolist():
            ours.append(rows.extend(context, [[token] for token in tokens] + [[]], [1, 1, 0])[:2])
    finally:
        rows.close()

    actual = torch.cat([logits for step in ours for logits in step if logits is not None])
    tolerance = max(TOLERANCE.get(dtype, 0.0) for dtype in (actual.dtype, *(la.spec.dtype for la in packed.layers)))
    errors = _relative_error(actual, torch.cat(stock.logits), half_precision=bool(tolerance))
    error = float(errors.median() if tolerance else errors.max())
    tolerance = tolerance or TOLERANCE_FP32 * (1 if torch.backends.cuda.matmul.fp32_precision != "tf32" else 10)
    assert echo is not None
    if not float(_relative_error(echo[:1], actual[1:2])) <= tolerance / 3:
        raise NotPageable("its logits depend on where a sequence lies in a packed batch")
    if not error <= tolerance:
        raise NotPageable(f"its packed logits differ from its own by {error:.2g} of their spread")


def _relative_error(actual: Tensor, expected: Tensor, half_precision: bool = False) -> Tensor:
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


@contextmanager
def _leaving_no_trace(model: nn.Module) -> Iterator[None]:
    with ExitStack() as stack:
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.no_grad())
        stack.enter_context(torch.random.fork_rng(devices=gpus(model), enabled=is_training(model)))
        for kind in ("cpu", "cuda"):
            if torch.is_autocast_enabled(kind):
                stack.enter_context(torch.autocast(kind, enabled=False))
        yield
