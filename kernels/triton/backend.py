"""Paged attention on a GPU: from tensors to kernel launches.

Nothing here reads a device tensor's contents on the host, so every call can be captured in a CUDA graph.
"""

import copy
import functools
import math
from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor

from hf_paged.kernels.interface import Backend, Batch, CheckedStep, LayerKV, LayerSpec, Scoring
from hf_paged.kernels.reference import ReferenceBackend
from hf_paged.kernels.triton.launcher import Launcher
from hf_paged.kernels.triton.passes import Form, Plan
from hf_paged.kernels.triton.pool import Layout, addresses_of, copy_kernel, is_aligned, states_kernel, write_kernel
from hf_paged.kernels.triton.runtime import ELEMENTS_PER_PROGRAM, INTERPRETED, Gpu, ceil_div, describe_gpu, padded
from hf_paged.kernels.triton.tiling import (
    MAX_HEAD_SIZE,
    MAX_SPLITS,
    MIN_SHARED_PREFIX,
    MIN_SPLIT_KEYS,
    Tiles,
    choose_tiles,
    shared_bytes,
)
from triton.runtime.errors import OutOfResources

BYTES_PER_COPY = 4096
MIN_CAPABILITY = (7, 5)  # a T4
MIN_GRAPH_CONTEXT = MAX_SPLITS * MIN_SPLIT_KEYS  # from here on, the context changes nothing but the table's width

_launcher = functools.cache(Launcher)


class TritonBackend(Backend):
    name = "triton"
    capturable = True
    drops_out = True

    def __init__(self) -> None:
        self._tiles: dict[LayerSpec, Tiles] = {}  # for the layers whose first choice the device refused
        self._multiprocessors: int | None = None  # to plan for, in place of the device's

    def supports(self, spec: LayerSpec) -> bool:
        return self.why_unsupported(spec) is None

    def why_no_kernels(self, spec: LayerSpec) -> str | None:
        """The cause and its remedy, for the user. Layers with the same cause get the same words."""
        if spec.device.type != "cuda" and not (spec.device.type == "cpu" and INTERPRETED):
            return f"the Triton kernels need a CUDA GPU, and the model is on {spec.device.type}. Move it to one"
        if INTERPRETED and spec.device.type == "cuda" and torch.backends.cuda.is_built():
            return "Triton's interpreter cannot follow a pointer into a GPU's memory. Unset TRITON_INTERPRET"
        gpu = self.gpu(spec)
        if gpu.capability < MIN_CAPABILITY:
            major, minor = gpu.capability
            return (
                f"this GPU has compute capability {major}.{minor}, and the Triton kernels need 7.5. "
                "Use a T4, an RTX 20 series card or a newer GPU"
            )
        if spec.dtype == torch.bfloat16 and not gpu.has_tensor_cores:
            return "this GPU has no bfloat16. Load the model in float16"
        if spec.dtype not in (torch.float32, torch.float16, torch.bfloat16):
            return f"the Triton kernels do not run {spec.dtype}. Load the model in bfloat16, float16 or float32"
        return None

    def why_unsupported(self, spec: LayerSpec) -> str | None:
        if cause := self.why_no_kernels(spec):
            return cause
        if max(spec.key_dim, spec.value_dim) > MAX_HEAD_SIZE:
            return f"the Triton kernels take head sizes up to {MAX_HEAD_SIZE}. Use a model with smaller heads"
        if choose_tiles(spec, self.gpu(spec)) is None:
            return "the model's head size does not fit this GPU's shared memory. Use half precision or another GPU"
        return None

    def graph_context(self, spec: LayerSpec, num_rows: int, context_len: int, is_decode: bool) -> int:
        context = MIN_GRAPH_CONTEXT
        while context < context_len:
            context *= 4
        return context if is_decode or self.gpu(spec).has_tensor_cores else 0

    def self_check_steps(self, spec: LayerSpec, block_size: int) -> list[CheckedStep]:
        """Small steps that take every form of attention that such a layer can need through every loop, several times.

        A real batch fills the GPU, and these do not. So they are planned for GPUs of other sizes.
        """
        tiles, group = self.tiles(spec), spec.num_heads // spec.num_kv_heads
        prompt = max(2 * tiles.large.rows // group, tiles.large.keys) + 3
        long = ceil_div(max(3 * MIN_SPLIT_KEYS, MIN_SHARED_PREFIX), block_size) * block_size
        full, half_full, idle = (copy.copy(self) for _ in range(3))
        full._multiprocessors, half_full._multiprocessors, idle._multiprocessors = 0, 2 * spec.num_kv_heads, 1 << 16
        mixed, shared = [(prompt, long + prompt + 7), (1, long + 35)], [(1, long + 1), (1, long + 9)]
        return [
            CheckedStep(full, [(prompt, prompt)]),
            CheckedStep(full, [*mixed, (2, 7)]),
            CheckedStep(full, [(1, long + 5), (1, 18)]),
            CheckedStep(half_full, mixed),  # only the decoding row is split
            CheckedStep(idle, mixed),
            CheckedStep(idle, [(1, 12 * MIN_SPLIT_KEYS + 5)]),  # more parts than one round of the merge takes
            CheckedStep(full, shared, long),
        ]

    def gpu(self, spec: LayerSpec) -> Gpu:
        gpu = describe_gpu(spec.device)
        return gpu if self._multiprocessors is None else gpu._replace(multiprocessors=self._multiprocessors)

    def tiles(self, spec: LayerSpec) -> Tiles:
        tiles = self._tiles.get(spec) or choose_tiles(spec, self.gpu(spec))
        if tiles is None:
            raise ValueError(self.why_unsupported(spec))
        return tiles

    def write(self, kv: LayerKV, key: Tensor, value: Tensor, batch: Batch) -> None:
        launcher, tile_rows = _writer(Layout.of(kv, key, value))
        num_tokens, kv_heads, _ = key.shape
        launcher(
            (ceil_div(num_tokens * kv_heads, tile_rows), 1, 1),
            addresses=addresses_of(kv),
            key=key,
            value=value,
            slots=batch.slots,
            key_token_stride=key.stride(0),
            key_head_stride=key.stride(1),
            value_token_stride=value.stride(0),
            value_head_stride=value.stride(1),
            num_tokens=num_tokens,
        )

    def copy_blocks(self, kvs: Sequence[LayerKV], sources: Tensor, targets: Tensor) -> None:
        if not len(sources):
            return
        alike: defaultdict[tuple[int, int, bool], list[Tensor]] = defaultdict(list)
        for kv in kvs:
            for kind, address in kv.plans.get(_blocks_of) or kv.plans.setdefault(_blocks_of, _blocks_of(kv)):
                alike[kind].append(address)
        for (size, stride, aligned), addresses in alike.items():
            constants = {"block_stride": stride, "ALIGNED": aligned, "SIZE": size, "TILE": BYTES_PER_COPY}
            _launcher(copy_kernel, sources.device, **constants)(
                (len(sources), ceil_div(size, BYTES_PER_COPY), len(addresses)),
                addresses=torch.cat(addresses),
                sources=sources.contiguous(),
                targets=targets.contiguous(),
            )

    def read_states(self, kv: LayerKV, slots: Tensor) -> Tensor:
        states = kv.states.new_empty(len(slots), *kv.states.shape[1:])
        self.move_states(kv, slots, states, False)
        return states

    def write_states(self, kv: LayerKV, slots: Tensor, states: Tensor) -> None:
        self.move_states(kv, slots, states.to(kv.states.dtype).contiguous(), True)

    def move_states(self, kv: LayerKV, slots: Tensor, states: Tensor, writes: bool) -> None:
        size = math.prod(states.shape[1:])
        launcher = _launcher(
            states_kernel,
            states.device,
            block_stride=kv.states.stride(0),
            ALIGNED=is_aligned(kv),
            WRITES=writes,
            SIZE=size,
            TILE=ELEMENTS_PER_PROGRAM,
        )
        grid = len(slots), ceil_div(size, ELEMENTS_PER_PROGRAM), 1
        launcher(grid, addresses=addresses_of(kv), slots=slots, states=states)

    def attend(self, query: Tensor, kv: LayerKV, batch: Batch, scoring: Scoring) -> Tensor:
        form = Form.of(query, kv, scoring)
        if (plan := batch.plans.get(form)) is None:
            spec, gpu = form.spec, self.gpu(form.spec)
            if batch.max_query_len > 1 and not gpu.has_tensor_cores:  # SDPA uses them
                return ReferenceBackend().attend(query, kv, batch, scoring)
            plan = batch.plans[form] = Plan(form, batch, len(query), self.tiles(spec), gpu)
        try:
            return plan.attend(query, kv, batch, scoring.sinks)
        except OutOfResources:  # another compiler may need more than `shared_bytes` allows for
            spec, gpu = form.spec, self.gpu(form.spec)
            refused = max(shared_bytes(tile, spec, gpu) for tile in batch.plans.pop(form).tiles)
            if (smaller := choose_tiles(spec, gpu._replace(shared_memory=refused - 1))) is None:
                raise
            self._tiles[spec] = smaller
            return self.attend(query, kv, batch, scoring)


def _blocks_of(kv: LayerKV) -> list[tuple[tuple[int, int, bool], Tensor]]:
    """For each of a pool's tensors: the bytes in a block and between two, whether it is aligned, and its address."""
    kinds = [(math.prod(p.shape[1:]) * p.itemsize, p.stride(0) * p.itemsize, is_aligned(kv)) for p in kv]
    return list(zip(kinds, addresses_of(kv).split(1), strict=True))


@functools.cache
def _writer(pool: Layout) -> tuple[Launcher, int]:
    width = padded(max(pool.key_dim, pool.value_dim))
    tile_rows = ceil_div(ELEMENTS_PER_PROGRAM, width)
    return Launcher(write_kernel, pool.device, **pool.constants, WIDTH=width, TILE_ROWS=tile_rows), tile_rows
