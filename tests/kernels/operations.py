"""Seeded fused operations, and checks of a backend's forms against the plain ones in float64."""

from dataclasses import replace
from functools import partial

import numpy as np
import torch

from hf_paged.kernels.conformance import make_problem
from hf_paged.kernels.fused import (
    ABSENT,
    Attention,
    Combine,
    Factor,
    Heads,
    Linear,
    Norm,
    Ranking,
    Rows,
    Step,
    Term,
    Weight,
    WeightFormat,
)
from hf_paged.kernels.interface import LayerKV, Scoring
from hf_paged.kernels.reference import ReferenceBackend
from hf_paged.kernels.segments import Fusions

DTYPES = (torch.float32, torch.bfloat16, torch.float16)
TOLERANCE = {torch.float32: 2e-5, torch.bfloat16: 1e-2, torch.float16: 2e-3}
PLAIN = Fusions(ReferenceBackend(), torch.float64)


def whole(rows, function=None, offset=0.0):
    return Factor(rows, np.arange(rows.width, dtype=np.int32), function, offset)


def some(rows, columns, function=None, offset=0.0):
    return Factor(rows, np.asarray(columns, np.int32), function, offset)


def term(*factors, scale=1.0):
    return Term(scale, factors)


class Maker:
    """Builds a segment for `count` tokens. With `is_exact`, it has the same numbers, held in float64."""

    def __init__(self, dtype, count, device="cpu", is_exact=False):
        self.rounding, self.dtype = dtype, torch.float64 if is_exact else dtype
        self.count, self.device = count, torch.device(device)
        self.generator = torch.Generator().manual_seed(0)
        self.operations, self.inputs, self.weights = [], {}, []

    def normal(self, *shape, scale=1.0):
        if self.device.type == "meta":
            return torch.empty(shape, dtype=self.dtype, device="meta")
        values = torch.randn(shape, generator=self.generator, device="cpu") * scale
        return values.to(self.rounding).to(self.device, self.dtype)

    def given(self, tensor, is_shared=False):
        tensor = tensor.to(self.device, self.dtype if tensor.is_floating_point() else None)
        rows = Rows(tensor.shape[1], tensor.dtype, is_shared)
        self.inputs[rows] = tensor
        return rows

    def rows(self, width, scale=1.0, is_shared=False):
        return self.given(self.normal(1 if is_shared else self.count, width, scale=scale), is_shared)

    def weight(self, *shape, scale=1.0):
        self.weights.append(self.normal(*shape, scale=scale))
        return Weight.at({"weight": self.weights[-1]}, "weight")

    def add(self, kind, width, *fields):
        self.operations.append(kind(Rows(width, self.dtype), *fields))
        return self.operations[-1].output

    def linear(self, x, outputs, bias=False, transposed=False):
        weight = self.weight(*((x.width, outputs) if transposed else (outputs, x.width)), scale=x.width**-0.5)
        return self.add(Linear, outputs, x, weight, self.weight(outputs) if bias else None, transposed)

    def quantized_linear(self, kind, x, outputs, bias=False):
        """`kind` is a format's, or "nested" for codes with nested scales."""

        def places(count, low=0, dtype=torch.uint8):
            return torch.randint(low, low + 256, (count,), generator=self.generator, dtype=dtype)

        def numbers(count, scale=1.0):
            return torch.randn(count, generator=self.generator) * scale

        size, scale = outputs * x.width, x.width**-0.5
        if kind == "int8":
            parts = [places(size, -128, torch.int8).view(outputs, -1), numbers(outputs, scale / 74)]
        elif kind == "nested":
            scales = places(size // 64), numbers(256), numbers(1, scale / 4)
            parts = [places(size // 2), numbers(-(-size // 64 // 256), scale), numbers(16), *scales]
        else:
            parts = [places(size // 2), numbers(size // 64, scale), numbers(16)]
            parts[1] = parts[1].view(-1, outputs).bfloat16() if kind == "tiled_codes" else parts[1]
        weight, *others = (Weight.at({"part": part}, "part") for part in parts)
        stored = WeightFormat(kind.replace("nested", "codes"), (outputs, x.width), tuple(others))
        return self.add(Linear, outputs, x, weight, self.weight(outputs) if bias else None, False, None, stored)

    def heads(self, x, count, rows, start, stop, transposed=False):
        """The weight has so many `rows` for each head, and as many columns as a head's input, or else 48."""
        columns = 48 if transposed else x.width // count
        weight, width = self.weight(count * rows, columns, scale=0.15), columns if transposed else stop - start
        return self.add(Linear, count * width, x, weight, None, transposed, None, None, Heads(count, start, stop))

    def choices(self, num_experts, each):
        """Some are of no expert, and the first expert is never chosen."""
        return self.given(torch.randint(1, num_experts + 1, (self.count, each), generator=self.generator, device="cpu"))

    def experts(self, x, choices, num_experts, inputs, outputs, bias=False, transposed=False):
        weight = self.weight(num_experts, *((inputs, outputs) if transposed else (outputs, inputs)), scale=inputs**-0.5)
        biases = self.weight(num_experts, outputs) if bias else None
        return self.add(Linear, choices.width * outputs, x, weight, biases, transposed, choices)

    def norm(self, x, size=None, is_centered=False, weight_size=None, offset=1.0):
        size = size or x.width
        weight = None if weight_size == 0 else self.weight(weight_size or size, scale=0.2)
        bias = self.weight(*weight.shape) if weight and is_centered else None
        return self.add(Norm, x.width, x, size, 1e-5, is_centered, weight, offset, bias)

    def combine(self, *terms):
        return self.add(Combine, terms[0].factors[0].columns.size, terms)

    def rotate(self, x, cos, sin):
        places, half = np.arange(x.width), cos.width // 2
        angles, is_first = places % cos.width, places % cos.width < half

        def turned(columns, mask, scale):
            return term(
                some(x, np.where(mask, columns, ABSENT)), some(sin, np.where(mask, angles, ABSENT)), scale=scale
            )

        straight = term(whole(x), some(cos, angles))
        return self.combine(straight, turned(places + half, is_first, -1.0), turned(places - half, ~is_first, 1.0))

    def gated_mlp(self, x, hidden, function="silu", bias=False):
        gate, up = self.linear(x, hidden, bias), self.linear(x, hidden, bias)
        return self.linear(self.combine(term(whole(gate, function), whole(up))), x.width, bias)

    def blocks(self, size, hidden, spec, extras=False):
        """Two decoder blocks, as layers 0 and 1."""
        dim, spec = spec.key_dim, replace(spec, dtype=self.dtype, device=self.device)
        x, cos, sin = self.rows(size), self.rows(dim, 0.7), self.rows(dim, 0.7)
        scoring = Scoring(dim**-0.5, 40, 8.0) if extras else Scoring(dim**-0.5)
        for layer in range(2):
            normed = self.norm(x, is_centered=extras)
            widths = (heads * dim for heads in (spec.num_heads, spec.num_kv_heads, spec.num_kv_heads))
            *turned, value = (self.linear(normed, width, extras) for width in widths)
            query, key = (self.rotate(self.norm(each, dim) if extras else each, cos, sin) for each in turned)
            sinks = self.rows(spec.num_heads, is_shared=True) if extras else None
            attended = self.add(Attention, query.width, query, (key, value), layer, spec, scoring, sinks)
            x = self.combine(term(whole(x)), term(whole(self.linear(attended, size, extras))))
            mlp = self.gated_mlp(self.norm(x), hidden, "gelu_tanh" if extras else "silu", extras)
            x = self.combine(term(whole(x)), term(whole(mlp), scale=0.5))
        return x

    def compile(self, fusions, *outputs):
        """Return a function of a step."""
        segment = fusions.compile(self.operations, outputs, self.device)
        return lambda step=None: segment([self.inputs[r] for r in segment.inputs], self.count, step or Step(None, {}))


def step_on(kvs, batch):
    return Step(lambda layer: (kvs[layer], batch), {})


def assert_close(actual, expected, dtype, slack=1.0):
    tolerance = TOLERANCE[dtype] * slack
    torch.testing.assert_close(actual.cpu().double(), expected.double(), atol=tolerance, rtol=tolerance, equal_nan=True)


def check(fusions, count, build, device="cpu", steps=(None, None), slack=1.0):
    """`build` is given a maker, and returns one output or several."""
    dtype, results = fusions.dtype, []
    makers = Maker(dtype, count, device), Maker(dtype, count, is_exact=True)
    for make, forms, step in zip(makers, (fusions, PLAIN), steps, strict=True):
        outputs = build(make)
        before = [tensor.clone() for tensor in make.inputs.values()]
        results.append(make.compile(forms, *(outputs if isinstance(outputs, list) else [outputs]))(step))
        torch.testing.assert_close(list(make.inputs.values()), before, atol=0, rtol=0, equal_nan=True)
    for actual, expected in zip(*results, strict=True):
        assert_close(actual, expected, dtype, slack)


def check_blocks(fusions, spec, size, hidden, lengths, extras, slack=6):
    backend = fusions.backend
    problems = [make_problem(backend, spec, 16, lengths, 40 if extras else None) for _ in range(2)]
    kvs = [problem.kv for problem in problems]
    plain = [LayerKV(*(p.cpu().transpose(1, 2).double().contiguous() for p in backend.by_token(kv))) for kv in kvs]
    on_host = make_problem(
        PLAIN.backend, replace(spec, device=torch.device("cpu")), 16, lengths, 40 if extras else None
    )
    steps = step_on(kvs, problems[0].batch), step_on(plain, on_host.batch)
    build = partial(Maker.blocks, size=size, hidden=hidden, spec=spec, extras=extras)
    check(fusions, len(on_host.query), build, spec.device, steps, slack)
    for kv, wanted in zip(kvs, plain, strict=True):
        for actual, expected in zip(backend.by_token(kv), PLAIN.backend.by_token(wanted), strict=True):
            assert_close(actual, expected, spec.dtype, slack)


def every_norm(make):
    outputs = [make.norm(make.rows(3, 300)), make.norm(make.rows(2500, 300), offset=0.0)]  # squares overflow float16
    heads = make.rows(60)
    outputs += [make.norm(heads, 20), make.norm(heads, 20, weight_size=60), make.norm(heads, 12, weight_size=0)]
    return [*outputs, make.norm(heads, is_centered=True), make.norm(heads, 20, True, weight_size=0)]


def every_combination(make):
    x, y, shared = make.rows(70), make.rows(70), make.rows(10, is_shared=True)
    places, gaps = np.arange(70), np.where(np.arange(64) < 32, np.arange(64), ABSENT)
    return [
        make.combine(term(whole(x), whole(y, "sigmoid", 1.0), scale=-0.5), term(whole(y)), Term(3.0, ())),
        make.combine(term(some(x, places ^ 1), some(shared, places % 10))),
        make.combine(term(some(x, gaps, "sigmoid", 2.0)), term(some(y, gaps[::-1], "tanh"))),
        make.combine(term(some(x, places[16:48]))),
        make.combine(term(some(x, np.arange(2100) % 70))),
        make.rotate(x, make.rows(14), make.rows(14)),
    ]


def every_ranking(make):
    outputs = []
    for width, count in ((1, 1), (6, 2), (70, 8)):
        x = make.given(torch.rand(make.count, width, generator=make.generator).argsort(1) / 4 - 9)
        outputs += [make.add(Ranking, width, x, "softmax")] + [
            make.add(Ranking, count, x, k) for k in ("values", "places")
        ]
    return outputs


def every_function(make, function):
    values = torch.cat([torch.linspace(-120, 120, 2000), torch.tensor([-6e4, 6e4, torch.nan])]).to(make.rounding)
    return make.combine(term(whole(make.given(values.expand(make.count, -1).contiguous()), function)))


def products_with_adapters(make, size=72):
    """As PEFT has them, in float32, and with one weight in float32 as under autocast."""

    def in_float32(x, outputs, dtype=None):
        weight = Weight.at({"weight": widened(make.normal(outputs, x.width, scale=x.width**-0.5))}, "weight")
        make.operations.append(Linear(Rows(outputs, dtype or weight.dtype), x, weight))
        return make.operations[-1].output

    def widened(tensor):
        return tensor.to(torch.promote_types(tensor.dtype, torch.float32))

    x, outputs = make.rows(size), []
    for width, bias, transposed in ((size + 30, True, False), (24, False, True), (5, False, False)):
        outputs += [make.linear(x, width, bias, transposed), in_float32(in_float32(x, 8), width)]
    return [*outputs, in_float32(x, 40, make.dtype), make.linear(make.rows(9 * size), 33)]


def both_projections_of_experts(make, transposed, sizes=(40, 72)):
    choices, (size, hidden) = make.choices(5, 3), sizes
    up = make.experts(make.rows(size), choices, 5, size, hidden, bias=transposed, transposed=transposed)
    return [up, make.experts(make.rows(3 * hidden), choices, 5, hidden, size, not transposed, transposed)]
