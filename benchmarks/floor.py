"""The two rates that bound every workload on this machine's CPU: reading memory, and multiplying matrices.

python -m benchmarks.floor
"""

import time
from collections.abc import Callable
from functools import partial

import torch

from hf_paged.kernels.cpu.backend import CpuBackend
from hf_paged.kernels.cpu.fusions import CpuFusions
from hf_paged.kernels.fused import Linear, Rows, Step, Weight

SIDE = 1024
COLD_ROWS = 2**17  # of SIDE floats: 512 MiB, more than the caches hold


def _best_seconds(call: Callable[[], object], budget: float = 0.4) -> float:
    """Noise only ever adds time, so a limit is the best of several tries."""
    times: list[float] = []
    while len(times) < 3 or sum(times) < budget:
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return min(times)


def _ours(x: torch.Tensor, weight: torch.Tensor) -> Callable[[], object]:
    output, rows = (Rows(width, weight.dtype) for width in weight.shape)
    linear = Linear(output, rows, Weight.at({"weight": weight}, "weight"))
    launcher = CpuFusions(CpuBackend(), weight.dtype).launcher([linear], [output], [output])
    return partial(launcher, [x.float()], len(x), Step(NotImplemented, {}))


@torch.inference_mode()
def measure(dtype: torch.dtype = torch.bfloat16) -> tuple[float, float]:
    """Bytes read per second and operations per second: the best of torch and our kernels, in `dtype` or float32."""
    cold, row = torch.ones(COLD_ROWS, SIDE), torch.ones(1, SIDE)
    bandwidth = cold.nbytes / min(_best_seconds(cold.sum), _best_seconds(_ours(row, cold)))
    products: list[Callable[[], object]] = []
    for each in {dtype, torch.float32}:
        x, weight = torch.ones(SIDE // 2, SIDE, dtype=each), torch.ones(SIDE, SIDE, dtype=each)
        products += [partial(torch.nn.functional.linear, x, weight), _ours(x, weight)]
    return bandwidth, SIDE**3 / min(map(_best_seconds, products))


if __name__ == "__main__":
    bytes_per_second, flops_per_second = measure()
    print(f"memory: {bytes_per_second / 1e9:.1f} GB/s; matrix products: {flops_per_second / 1e9:.0f} GFLOP/s")
