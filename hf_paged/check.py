"""`hf-paged check`: compares a model, enabled, with itself before, and gives one result."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import PreTrainedModel

from hf_paged import api
from hf_paged.core.blocks import ceil_div
from hf_paged.errors import UnsupportedError
from hf_paged.patches.model.tokens import ordinary_tokens
from hf_paged.patches.probe.limits import learned_positions
from hf_paged.patches.probe.probe import TOLERANCE, TOLERANCE_FP32, precision, relative_error
from hf_paged.patches.route import refuse_early
from hf_paged.patches.runtime import require_runtime

PROMPT_TOKENS, NEW_TOKENS = 39, 13
PARTS = (1, 2, 8)  # by which the prompts' lengths are divided
# Whatever the model's own generation config says.
GREEDY = {"do_sample": False, "num_beams": 1, "num_return_sequences": 1} | dict.fromkeys(
    ("stop_strings", "prompt_lookup_num_tokens", "penalty_alpha", "dola_layers", "max_time")
)
TIE = 4  # two scores that lie within this many times the logits' tolerance may change places


class Report(NamedTuple):
    lines: dict[str, str]
    matches: bool


def check(model: PreTrainedModel) -> Report:
    if model.main_input_name != "input_ids":
        return _without_comparing(model)
    call = _call(model)
    try:
        stock = model.generate(**call, output_logits=True, output_scores=True)
    except (ValueError, RuntimeError, IndexError, TypeError) as failure:
        raise UnsupportedError(
            f"its own generate fails on a padded batch of text, without hf_paged: {failure}"
        ) from failure
    if any(logits.isnan().any() for logits in stock.logits):
        raise UnsupportedError("its own logits are NaN, without hf_paged. Check its weights, or try a wider --dtype")
    api.enable(model)
    tokens = model.generate(**call).sequences
    stats = api.stats(model)
    with require_runtime(model).unannounced():  # the logits lower the route of this call, not of the user's
        scored = model.generate(**call, output_logits=True)

    with torch.no_grad():
        dtype = precision(model)
    start, tolerance = stock.sequences.shape[1] - len(stock.logits), TOLERANCE.get(dtype, TOLERANCE_FP32)
    expected = stock.sequences[:, start:]
    shared = _shared_steps(expected, scored.sequences[:, start:])
    # Logits are compared for as long as a row has had the same tokens. In half precision rounding can flip a router.
    errors = torch.cat(
        [
            relative_error(ours[shared >= step], theirs[shared >= step], dtype in TOLERANCE)
            for step, (ours, theirs) in enumerate(zip(scored.logits, stock.logits, strict=False))
        ]
    )
    error = float(errors.median() if dtype in TOLERANCE else errors.max())
    gaps = _gaps(stock, expected, tokens[:, start:])
    are_ties = all(gap <= TIE * tolerance for gap in gaps)
    matches = are_ties and error <= tolerance
    parting = f"leave stock's in {len(gaps)} of {len(PARTS)} rows, {'each at' if are_ties else 'and not at'} a near tie"
    lines = {
        "route": str(stats.route),
        "backend": stats.backend or "none: the model attends by itself",
        "fused": f"{stats.fused:.0%} of its weights are read by fused kernels",
        "batches": "a row has the same bits in any" if stats.invariant else "a row's rounding can depend on the others",
        "why": stats.reason or "its structure and a numerical probe allow a packed forward",
        "tokens": parting if gaps else "identical to stock's, on a padded greedy batch",
        "logits": f"differ by {error:.1e} of their spread, where rounding explains {tolerance:.1e}",
        "result": "matches stock" + " up to rounding" * bool(gaps) if matches else "DOES NOT MATCH stock",
    }
    return Report(lines, matches)


def _call(model: PreTrainedModel) -> dict[str, Any]:
    """A greedy call on three uneven rows, which fits the model's positions."""
    size = min(PROMPT_TOKENS + NEW_TOKENS, learned_positions(model) or PROMPT_TOKENS + NEW_TOKENS)
    new = min(NEW_TOKENS, size // 4)
    lengths = torch.tensor([ceil_div(size - new, part) for part in PARTS])
    input_ids = ordinary_tokens(model, len(PARTS) * (size - new)).view(len(PARTS), -1)
    mask = (torch.arange(size - new, 0, -1) <= lengths[:, None]).long()
    inputs = {"input_ids": input_ids.to(model.device), "attention_mask": mask.to(model.device)}
    return inputs | GREEDY | {"max_new_tokens": new, "return_dict_in_generate": True}


def _without_comparing(model: PreTrainedModel) -> Report:
    refusal = refuse_early(require_runtime(api.enable(model)), {}, is_custom=False)
    if refusal is None:
        raise UnsupportedError(f"it takes {model.main_input_name}, and check has only text. Compare on your own input")
    return Report({"route": "stock", "why": refusal.reason, "result": "runs as stock, untouched"}, True)


def _shared_steps(first: Tensor, second: Tensor) -> Tensor:
    """How many leading tokens each row has in common."""
    steps = min(first.shape[1], second.shape[1])
    return (first[:, :steps] == second[:, :steps]).cumprod(1).sum(1)


def _gaps(stock: Any, expected: Tensor, actual: Tensor) -> list[float]:
    """For each row that leaves stock's, by how many standard deviations stock preferred its own token there."""
    gaps = []
    for row, step in enumerate(_shared_steps(expected, actual).tolist()):
        if step < min(expected.shape[1], actual.shape[1]):
            scores, logits = stock.scores[step][row], stock.logits[step][row]
            gaps.append(float((scores[expected[row, step]] - scores[actual[row, step]]) / logits[logits > -1e4].std()))
    return gaps or [torch.inf] * (expected.shape != actual.shape)
