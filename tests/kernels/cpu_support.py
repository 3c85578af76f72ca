"""What the tests of the CPU kernels share."""

import itertools
from dataclasses import replace
from functools import partial
from unittest import mock

import torch

from hf_paged.kernels.conformance import check_backend, make_problem
from hf_paged.kernels.cpu.backend import CpuBackend
from hf_paged.kernels.cpu.fusions import CpuFusions
from hf_paged.kernels.fused import Linear, Lookup, Rows, Weight
from hf_paged.kernels.interface import Batch, LayerSpec, Scoring
from hf_paged.kernels.plain import dequantize
from tests.kernels.operations import Maker, check, step_on, term, whole

MIXED = [(1, 1), (1, 700), (150, 150), (3, 40), (70, 300), (1, 16), (2, 129)]


def native(dtype=torch.float32, backend=None):
    """Fusions that use the kernels even on a machine where torch is faster."""
    fusions = CpuFusions(backend or CpuBackend(), dtype)
    fusions.has_amx = False
    return fusions


def multiply(x, weight):
    output, rows = (Rows(width, weight.dtype) for width in weight.shape)
    linear = Linear(output, rows, Weight.at({"weight": weight}, "weight"))
    return native(weight.dtype).compile([linear], [output], weight.device)([x], len(x), step_on([], None))[0]


def check_linear(fusions, transposed=False, is_int8=False):
    sizes = [
        (1, 1),
        (12, 7),
        (64, 48),
        (72, 203),
        (2100, 40),
        (16, 5000),
        (1120, 144),
        (3, 64),
        (576, 1100),
        (2304, 70),
    ]

    def build(make):
        linear = partial(make.quantized_linear, "int8") if is_int8 else partial(make.linear, transposed=transposed)
        return [linear(make.rows(inputs), outputs, outputs % 3 != 0) for inputs, outputs in sizes]

    for count in [*range(1, 15), 31, 64, 300]:
        check(fusions, count, build)


def check_same_products(fusions, rows=300, sizes=((320, 448), (2112, 70), (37, 7))):
    """In each layout, read in place or through a panel, on any number of threads."""
    make = Maker(fusions.dtype, rows)
    outputs = []
    for inputs, width in sizes:
        x = make.rows(inputs)
        outputs += [make.linear(x, width, True), make.linear(x, width, transposed=True)]
        outputs += [make.experts(x, make.choices(3, 2), 3, inputs, width, transposed=each) for each in (False, True)]
        outputs += [make.heads(make.rows(3 * 37), 3, 50, 9, 46, transposed=each) for each in (False, True)]
    _check_same_rows(fusions, make, outputs)


def check_codes(fusions, kind):
    """Against the plain form, and with the same bits for any number of rows."""

    def build(make):
        sizes = [(64, 32), (576, 96), (2112, 160), (8192, 32)] + [(128, 4), (192, 1100)] * (kind != "tiled_codes")
        return [make.quantized_linear(kind, make.rows(inputs), outputs, outputs % 3 != 0) for inputs, outputs in sizes]

    # Products in pairs round each decoded number to bfloat16, as stock does. The others keep it in float32.
    decoded = fusions.dtype if fusions.backend.target.pairs else torch.float32
    with mock.patch("hf_paged.kernels.plain.dequantize", lambda *args: dequantize(*args).to(decoded)):
        for count in [*range(1, 9), 13, 31, 300]:
            check(fusions, count, build)
    _check_same_rows(fusions, make := Maker(fusions.dtype, 300), build(make))


def _check_same_rows(fusions, make, outputs):
    segment, rows = fusions.compile(make.operations, outputs, torch.device("cpu")), make.count

    def run(rows, threads):
        tensors = [make.inputs[each][rows] for each in segment.inputs]
        with mock.patch("hf_paged.kernels.cpu.launcher.num_threads", lambda: threads):
            return torch.cat(segment(tensors, len(tensors[0]), step_on([], None)), 1)

    whole = run(slice(rows), 1)
    for count, threads in zip([*range(1, 15), rows // 9, rows // 2, rows - 7], itertools.cycle([1, 2, 3])):
        assert torch.equal(run(slice(7, 7 + count), threads), whole[7 : 7 + count]), (count, threads)


def check_same_attention(backend, dtype, length=700, dim=64, **layout):
    """As a whole prompt, in pieces, alone on many threads, and beside rows that share its blocks, of any size."""
    for spec, window in [(spec_for(6, 2, dim, dtype), None), (spec_for(5, 1, 7, dtype), length // 2 - 9)]:
        spec = replace(spec, **layout)
        scoring, whole = Scoring(0.3, window, 20.0, torch.linspace(-1, 4, spec.num_heads)), None
        first = make_problem(backend, spec, 16, [(length, length)])
        for block_size, threads in [(16, 1), (1, 2), (4, 5), (256, 3)]:
            problem = make_problem(backend, spec, block_size, [(length, length)])
            backend.write(problem.kv, first.key, first.value, problem.batch)
            for pieces in [
                [(0, length)],
                [(length - 1, length)],
                [(3, 130), (131, length - 9)],
                [(n, n + 1) for n in range(0, length, length // 16)],
            ]:
                places = [place for piece in pieces for place in range(*piece)]
                starts = torch.tensor([0, *itertools.accumulate(end - start for start, end in pieces)])
                tables = problem.batch.block_tables.expand(len(pieces), -1)
                batch = Batch(
                    starts, torch.tensor([end for _, end in pieces]), tables, None, block_size, length, length
                )
                with mock.patch("hf_paged.kernels.cpu.backend.num_threads", lambda threads=threads: threads):
                    output = backend.attend(first.query[places], problem.kv, batch, scoring)
                whole = output if whole is None else whole
                assert torch.equal(output, whole[places]), (block_size, threads, pieces)


def check_compact_layouts(backend, dtype, **layout):
    for sizes, block_size in [((16, 1, 16, 96), 16), ((4, 2, 6, 22), 2), ((3, 3, 64, 64), 64), ((40, 1, 8, 32), 4)]:
        spec = LayerSpec(*sizes, dtype, torch.device("cpu"), **layout)
        for scoring in (Scoring(0.1), Scoring(0.2, 300, 6.0)):
            check_backend(backend, spec, block_size, MIXED, scoring)
    check_same_attention(backend, dtype, **layout)


def check_lookups(fusions):
    """Embeddings, functions of them as angles, and some of the tokens."""

    def build(make):
        ids, chosen = make.given(torch.tensor([[4], [0], [9], [4], [2]])), make.given(torch.tensor([[4], [1]]))
        x = make.add(Lookup, 37, ids, make.weight(10, 37))
        return [x, make.add(Lookup, 37, chosen, make.combine(term(whole(x, "cos")), term(whole(x, "sin"))))]

    check(fusions, 5, build)


def spec_for(heads, kv_heads, dim, dtype):
    return LayerSpec(heads, kv_heads, dim, dim, dtype, torch.device("cpu"))
