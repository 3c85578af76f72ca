"""Self-checks of the kernels that are compiled for a model's own sizes. The probe's few tokens reach only some tiles.

Each compares a launch with the plain form, once for each kind of operation, and raises `AssertionError`.
"""

import math
from collections.abc import Callable, Hashable, Iterable, Sequence
from itertools import accumulate

import torch
from torch import Tensor

from hf_paged.kernels.conformance import CPU, exact, normal, product_tolerance, with_addresses
from hf_paged.kernels.fused import Convolution, DeltaRule, Linear, Operation, Rows, Step, Weight
from hf_paged.kernels.interface import Batch
from hf_paged.kernels.plain import plain_linear, plain_recurrence
from hf_paged.kernels.segments import FusedSegment

SEQUENCES = (1, 9), (21, 21), (2, 7)  # the new tokens of each, and all of them

_passed: set[Hashable] = set()


def check_products(linears: Sequence[Linear], multiply: Callable[..., list[Tensor]], count: int) -> None:
    """`multiply` takes linears like these, and then what a segment does."""
    if (key := (count, *map(_kind, linears))) not in _passed:
        device, step = linears[0].weight.device, Step(NotImplemented, {})
        linears, inputs = list(map(_with_telling_weight, linears)), _random([each.x for each in linears], count, device)
        with torch.autocast(device.type, enabled=False):
            for linear, x, actual in zip(linears, inputs, multiply(linears, inputs, count, step), strict=True):
                _compare(actual, plain_linear(linear, [x], count, step), "products")
        _passed.add(key)


def _with_telling_weight(linear: Linear) -> Linear:
    """The zeros of a new adapter would hide any fault, and training them brings no new check."""
    weight = linear.weight.read()
    low, high = weight.aminmax()
    if low.isfinite() & high.isfinite() & (low < high):
        return linear
    drawn = normal(torch.Generator().manual_seed(0), *weight.shape) * linear.sizes[1] ** -0.5
    return linear._replace(weight=Weight.at({"weight": drawn.to(weight.dtype).to(weight.device)}, "weight"))


def check_experts(linear: Linear, project: Callable[[Tensor, Tensor, Step], list[Tensor]]) -> None:
    """`project` gives a result for each tile. The last expert gets several tiles of rows, and the first part of one."""
    assert linear.choices is not None
    if (key := _kind(linear)) not in _passed:
        device, width = linear.weight.device, linear.choices.width
        count, step = math.ceil(170 / width), Step(NotImplemented, {})
        (x,) = _random([linear.x], count, device)
        is_last = torch.arange(count * width, device=device).view(count, width) % 15 > 0
        choices = is_last * (linear.weight.shape[0] - 1)
        with torch.autocast(device.type, enabled=False):
            expected = plain_linear(linear, [x, choices], count, step)
            tolerance, wanted = product_tolerance(expected.dtype, device), exact(expected)
            for actual in project(x, choices, step):
                if not ((exact(actual) - wanted).norm(dim=1) <= tolerance * wanted.norm(dim=1)).all():
                    raise AssertionError("the kernel for experts has failed its self-check")
        _note_pass(key, expected)


def check_recurrence(operation: Convolution | DeltaRule, launch: FusedSegment, device: torch.device) -> None:
    if (key := (device, _kind(operation))) in _passed:
        return
    starts = [0, *accumulate(new for new, _ in SEQUENCES)]
    inputs = _random(launch.inputs, starts[-1], device)
    if isinstance(operation, DeltaRule):
        inputs[3:] = -inputs[3].abs(), inputs[4].sigmoid()

    def run(form: Callable[[list[Tensor], int, Step], Tensor]) -> tuple[Tensor, Tensor]:
        states = normal(torch.Generator().manual_seed(1), 4, *operation.state_shape).to(device)
        numbers = starts, [length for _, length in SEQUENCES], [3, 0, 2]
        *lengths, slots = (torch.tensor(each, dtype=torch.int32, device=CPU).to(device) for each in numbers)
        layer = with_addresses(states, states), Batch(lengths[0], lengths[1], slots[:, None], slots, 1, starts[-1], 0)
        return form(inputs, starts[-1], Step(lambda _: layer, {})), states.flatten(1)

    with torch.autocast(device.type, enabled=False):
        results = run(lambda *given: launch(*given)[0]), run(lambda *given: plain_recurrence(operation, *given))
        for actual, expected in zip(*results, strict=True):
            _compare(actual, expected, "recurrent layers")
    _note_pass(key, results[1][0])


def _note_pass(key: Hashable, expected: Tensor) -> None:
    """Blank weights show nothing. The model is probed again once it has others, and this is then checked again."""
    if expected.any() & expected.isfinite().all():
        _passed.add(key)


def _kind(operation: Operation) -> Hashable:
    """All that its kernel is compiled for."""

    def kind(field: object) -> object:
        if isinstance(field, Weight):
            return field.shape, field.dtype, field.device
        return (field.width, field.dtype) if isinstance(field, Rows) else field

    return tuple(kind(field) for name, field in operation._asdict().items() if name != "layer")


def _random(sources: Iterable[Rows], count: int, device: torch.device) -> list[Tensor]:
    generator = torch.Generator().manual_seed(0)
    return [normal(generator, count, rows.width).to(rows.dtype).to(device) for rows in sources]


def _compare(actual: Tensor, expected: Tensor, name: str) -> None:
    """Row by row. A narrow row may be near zero by chance, so the mean size sets the least that is allowed.

    Weights that are not finite leave nothing to compare, and the probe tells of them.
    """
    tolerance = product_tolerance(expected.dtype, expected.device)
    actual, expected = exact(actual), exact(expected)
    sizes = expected.norm(dim=1)
    allowed = tolerance * sizes.maximum(sizes.nan_to_num(0, 0, 0).mean())
    if not (((actual - expected).norm(dim=1) <= allowed) | ~sizes.isfinite()).all():
        raise AssertionError(f"the kernel for {name} has failed its self-check")
