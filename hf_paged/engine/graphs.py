"""Replays decode steps from CUDA graphs: one launch in place of hundreds.

A graph fixes every shape and address. So steps are padded into buckets, their inputs go through a static buffer, and
all graphs are dropped when the pool or the weights move.
"""

import warnings
from collections import Counter
from collections.abc import Callable, Hashable
from dataclasses import dataclass

import torch
from torch import Tensor

from hf_paged.core.types import Chunk
from hf_paged.engine.packing import pack
from hf_paged.engine.runner import Context, make_step
from hf_paged.engine.store import Store

Forward = Callable[[], Tensor]
STEPS_BEFORE_CAPTURE = 4  # a capture costs a few steps, so a bucket that is only passed through gets none
MIN_TOKENS = 1024
TOLERANCE = {torch.float16: 0.02, torch.bfloat16: 0.1}  # padding changes the matrix kernels, and so the rounding


def bucket(rows: int, width: int, block_size: int) -> tuple[int, int]:
    """Rows cost arithmetic, so their steps are fine. A wide table costs next to nothing, so those are coarse."""
    rows = 1 << (rows - 1).bit_length() if rows <= 16 else -(-rows // 16) * 16
    return rows, max(MIN_TOKENS // block_size, 1 << (width - 1).bit_length())


class CudaCapture:
    """Graphs run one at a time, and their output is copied out at once, so they share one memory pool."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.pool = torch.cuda.graph_pool_handle()

    def __call__(self, forward: Forward) -> Forward:
        graph, current = torch.cuda.CUDAGraph(), torch.cuda.current_stream(self.device)
        # The outer stream context restores the current stream even if the capture's own exit raises.
        with (
            torch.cuda.device(self.device),
            torch.cuda.stream(current),
            torch.cuda.graph(graph, self.pool, torch.cuda.Stream(self.device), capture_error_mode="thread_local"),
        ):
            output = forward()

        def replay() -> Tensor:
            graph.replay()
            return output

        return replay


def new_capture(store: Store) -> Callable[[Forward], Forward] | None:
    """None where steps cannot be captured."""
    (device, backend), *others = {(layer.spec.device, layer.backend.name) for layer in store.layers}
    alone = not others and store.storages[0].world.size == 1
    return CudaCapture(device) if device.type == "cuda" and backend == "triton" and alone else None


@dataclass
class Graph:
    buffer: Tensor
    replay: Forward
    model: object  # kept alive, since its id is part of the key
    checked: bool = False


class DecodeGraphs:
    def __init__(self) -> None:
        self._refused: set[int] = set()  # the ids of models that cannot be captured
        self.clear()

    def clear(self) -> None:
        self.graphs: dict[Hashable, Graph] = {}
        self._seen: Counter[Hashable] = Counter()
        self._addresses: list[int] = []
        self._capture: Callable[[Forward], Forward] | None = None

    def replay(
        self, context: Context, chunks: tuple[Chunk, ...], store: Store, chosen: Tensor | None, eager: Forward
    ) -> Tensor | None:
        """The step's logits, or None if it has no graph."""
        addresses = [arena.rows.data_ptr() for storage in store.storages for arena in storage.arenas]
        if addresses != self._addresses:
            self.clear()
            self._addresses, self._capture = addresses, new_capture(store)
        # Autocast would keep casts of the weights from one capture to the next.
        usable = self._capture and not context.autocast and id(context.model) not in self._refused
        if not usable or not all(chunk.end - chunk.start == chunk.num_logits == 1 for chunk in chunks):
            return None
        width = max(len(table) for chunk in chunks for table in chunk.sequence.tables)
        shape = bucket(len(chunks), width, store.tables.spec.block_size)
        key, device = (id(context.model), shape), store.layers[0].spec.device
        self._seen[key] += 1
        if self._seen[key] < STEPS_BEFORE_CAPTURE:
            return None

        packing, graph = pack(chunks, store.tables, shape), self.graphs.get(key)
        buffer = packing.upload(device, graph.buffer if graph else None, chosen)
        if graph is None:

            def forward() -> Tensor:
                return context.run(make_step(packing, {device: buffer}, store, {}))

            logits = forward()[: len(chunks)]  # which also compiles the kernels for this shape
            try:
                assert self._capture is not None
                self.graphs[key] = Graph(buffer, self._capture(forward), context.model)
            except Exception as error:
                self._refuse(context, f"capturing one failed: {error}")
            return logits
        logits = graph.replay()[: len(chunks)].clone()
        if graph.checked:
            return logits
        # On other inputs than those of the capture, so that anything it froze shows. This also rewrites the step's KV.
        expected, graph.checked = eager(), True
        errors = (logits - expected).float().norm(dim=-1) / expected.float().norm(dim=-1)
        if not (errors <= TOLERANCE.get(expected.dtype, 1e-3)).all():
            self._refuse(context, "a replay differs from the eager step")
        return expected

    def _refuse(self, context: Context, reason: str) -> None:
        self._refused.add(id(context.model))
        self.clear()
        warnings.warn(f"hf_paged: decoding without CUDA graphs, as {reason}", RuntimeWarning, stacklevel=2)
