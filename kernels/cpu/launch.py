"""Hands memory to a kernel and runs it: aliases of tensors, structs of their addresses, scratch and threads.

Kernels run without the GIL, so meanwhile another thread can give a tensor new storage or a new shape. Each entry point
therefore takes an alias of each tensor, and uses only that: for its checks, for the address, and until the launch ends.
The `describe_*` functions turn aliases into structs, and raise `UnsuitableError` for what the kernels cannot read.

The threads are torch's own OpenMP team. A second team would compete with it, as its threads spin after each operation.
"""

import ctypes
import dataclasses
import functools
import logging
import os
from collections.abc import Iterable, Iterator

import numpy as np
import torch
from torch import Tensor, UntypedStorage

from hf_paged.core.blocks import ceil_div
from hf_paged.kernels.cpu.native import args
from hf_paged.kernels.cpu.toolchain.loader import Kernel
from hf_paged.kernels.cpu.toolchain.pointers import Address
from hf_paged.kernels.fused import DecoderBlock, GatedMLP, Linear, Norm
from hf_paged.kernels.interface import LayerKV

ACTIVATIONS = {"silu": args.SILU, "gelu_tanh": args.GELU_TANH}
COUNTERS = 2 * args.MAX_LANES  # int32 in `Team.counters`

logger = logging.getLogger("hf_paged")


class Workspace:
    """The threads of one launch, the scratch of each, and the float32 buffers that they share. Sizes count floats."""

    def __init__(self, threads: int, per_thread: int, *shared: int, pair_room: int = 0) -> None:
        if pair_room:
            per_thread = max(per_thread, args.PRODUCT_SCRATCH + ceil_div(pair_room, 2))
        sizes = [padded(size) for size in (*shared, COUNTERS, threads * padded(per_thread))]
        self.memory = np.empty(sum(sizes) + args.MAX_LANES, np.float32)
        start = self.memory.ctypes.data
        start += -start % (4 * args.MAX_LANES)  # to the next cache line
        addresses = []
        for size in sizes:
            addresses.append(start)
            start += 4 * size
        self.buffers: list[Address] = addresses[:-2]
        self.counters, scratch = addresses[-2:]
        self.threads = threads
        functions = _openmp.team_functions if _openmp and threads > 1 else (0, 0, 0)
        self.team = args.Team(*functions, self.counters, scratch, padded(per_thread), pair_room)

    def run(self, kernel: Kernel, kernel_args: ctypes.Structure) -> None:
        """Run the kernel on every thread, without the GIL. `kernel_args` holds a copy of `self.team`."""
        ctypes.memset(self.counters, 0, 4 * COUNTERS)
        if _openmp and self.threads > 1:
            _openmp.parallel(kernel.address, ctypes.addressof(kernel_args), self.threads, 0)
        else:
            kernel.call(ctypes.addressof(kernel_args))


def padded(size: int) -> int:
    return ceil_div(size, args.MAX_LANES) * args.MAX_LANES


class _OpenMP:
    def __init__(self) -> None:
        # A lookup in torch's extension also searches the libraries that it links. LLVM's and Intel's have GNU's names.
        runtime = ctypes.CDLL(torch._C.__file__)
        self.parallel = runtime.GOMP_parallel
        self.parallel.argtypes = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint]
        self.parallel.restype = None
        functions = runtime.omp_get_thread_num, runtime.omp_get_num_threads, runtime.sched_yield
        self.team_functions = [ctypes.cast(function, ctypes.c_void_p).value for function in functions]


def _find_openmp() -> tuple[_OpenMP | None, str]:
    """Return the runtime, or else the lookup's error."""
    try:
        return _OpenMP(), ""
    except (OSError, AttributeError) as error:
        return None, str(error)


def _forget_openmp() -> None:
    """Stop using OpenMP in a forked child, which would wait for ever for the threads that stayed in its parent."""
    global _openmp, forked
    _openmp = None
    forked = True


_openmp, _lookup_error = _find_openmp()
forked = False
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_openmp)


def num_threads() -> int:
    threads = torch.get_num_threads()
    if _openmp:
        return threads
    if threads > 1 and not forked:
        _warn_once()
    return 1


@functools.cache
def _warn_once() -> None:
    logger.warning(
        "hf_paged: the CPU kernels run on 1 thread, not torch's %d, as torch has no GNU-compatible OpenMP (%s).",
        torch.get_num_threads(),
        _lookup_error,
    )


def in_memory(tensor: Tensor) -> bool:
    """Whether the tensor is a view of host memory: not sparse, on another device, or a wrapper of other tensors."""
    is_wrapper = type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__
    return tensor.is_cpu and tensor.layout == torch.strided and not is_wrapper


def alias(tensor: Tensor) -> Tensor:
    """Return a view of the tensor as it is now, which shares its storage and which nobody else can reassign.

    Raises if the storage is too short for it. Torch cannot take over in that case: most of its kernels do not check.
    """
    own = tensor.data  # unlike `detach()`, this keeps the GIL, and so cannot overlap another thread's `tensor.data = x`
    if not in_memory(own):
        return own
    stored = own.untyped_storage().nbytes()
    needed = _bytes_needed(own)
    if stored < needed:
        raise RuntimeError(
            f"A tensor of shape {tuple(own.shape)} needs {needed} bytes, but its storage was freed or cut to {stored}."
        )
    return own


def _bytes_needed(tensor: Tensor) -> int:
    elements = tensor.numel()
    if not elements:
        return 0
    if not tensor.is_contiguous():
        elements = 1
        for size, stride in zip(tensor.shape, tensor.stride(), strict=True):
            elements += (size - 1) * stride
    return (int(tensor.storage_offset()) + elements) * tensor.itemsize


def address(tensor: Tensor | None) -> Address:
    """Return the value for a pointer field. The caller keeps the tensor, an alias or a new one, alive."""
    if tensor is None:
        return None
    start = tensor.data_ptr()
    if not start and tensor.numel():
        raise RuntimeError(f"A tensor of shape {tuple(tensor.shape)} has no memory behind it.")
    return start


class Storages:
    """Holds the storages of tensors whose addresses are kept from one launch to the next."""

    def __init__(self, aliases: Iterable[Tensor]) -> None:
        aliases = list(filter(in_memory, aliases))
        self._storages = [tensor.untyped_storage() for tensor in aliases]
        self._addresses, self._sizes = self._locate()
        # Another thread may have cut a storage since its alias was checked, and the new size must not pass for good.
        for tensor in aliases:
            alias(tensor)

    def unmoved(self) -> bool:
        """Whether every storage kept its address and size: `resize_` and `share_memory_` change them in place."""
        return self._locate() == (self._addresses, self._sizes)

    def _locate(self) -> tuple[list[int], list[int]]:
        return list(map(UntypedStorage.data_ptr, self._storages)), list(map(UntypedStorage.nbytes, self._storages))


class UnsuitableError(Exception):
    """The plain form must do this operation, or say what is wrong with its arguments."""


def alias_pool(kv: LayerKV) -> LayerKV:
    return LayerKV(alias(kv.keys), alias(kv.values))


def alias_linear(layer: Linear) -> Linear:
    return Linear(alias(layer.weight), None if layer.bias is None else alias(layer.bias))


def alias_norm(norm: Norm) -> Norm:
    return Norm(alias(norm.weight), norm.eps, norm.weight_offset)


def alias_mlp(mlp: GatedMLP) -> GatedMLP:
    return GatedMLP(alias_linear(mlp.gate), alias_linear(mlp.up), alias_linear(mlp.down), mlp.activation)


def alias_block(block: DecoderBlock) -> DecoderBlock:
    sinks = block.scoring.sinks
    return DecoderBlock(
        attention_norm=alias_norm(block.attention_norm),
        query=alias_linear(block.query),
        key=alias_linear(block.key),
        value=alias_linear(block.value),
        query_norm=None if block.query_norm is None else alias_norm(block.query_norm),
        key_norm=None if block.key_norm is None else alias_norm(block.key_norm),
        output=alias_linear(block.output),
        mlp_norm=alias_norm(block.mlp_norm),
        mlp=alias_mlp(block.mlp),
        head_dim=block.head_dim,
        scoring=block.scoring if sinks is None else dataclasses.replace(block.scoring, sinks=alias(sinks)),
    )


def block_tensors(block: DecoderBlock) -> Iterator[Tensor]:
    """Yield the tensors whose addresses are in the block's description."""
    for norm in (block.attention_norm, block.query_norm, block.key_norm, block.mlp_norm):
        if norm is not None:
            yield norm.weight
    for layer in (block.query, block.key, block.value, block.output, block.mlp.gate, block.mlp.up, block.mlp.down):
        yield from (tensor for tensor in layer if tensor is not None)


def is_plain(tensor: Tensor, shape: tuple[int, ...], dtype: torch.dtype) -> bool:
    return in_memory(tensor) and tensor.shape == shape and tensor.dtype == dtype and tensor.is_contiguous()


def _require(condition: object) -> None:
    if not condition:
        raise UnsuitableError


def describe_linear(layer: Linear, inputs: int, dtype: torch.dtype) -> args.LinearWeights:
    weight, bias = layer
    _require(in_memory(weight) and weight.dtype == dtype and weight.dim() == 2)
    outputs, width = weight.shape
    transposed = not weight.is_contiguous()
    _require(outputs and inputs and width == inputs)
    _require(not transposed or weight.stride() == (1, outputs))
    _require(bias is None or is_plain(bias, (outputs,), dtype))
    return args.LinearWeights(address(weight), address(bias), outputs, inputs, transposed)


def describe_norm(norm: Norm | None, size: int, dtype: torch.dtype) -> args.RmsNormWeights:
    if norm is None:
        return args.RmsNormWeights()
    _require(size and is_plain(norm.weight, (size,), dtype))
    return args.RmsNormWeights(address(norm.weight), size, norm.eps, norm.weight_offset)


def describe_mlp(mlp: GatedMLP, inputs: int, dtype: torch.dtype) -> args.MlpWeights:
    gate = describe_linear(mlp.gate, inputs, dtype)
    up = describe_linear(mlp.up, inputs, dtype)
    _require(gate.outputs == up.outputs)
    return args.MlpWeights(gate, up, describe_linear(mlp.down, gate.outputs, dtype), ACTIVATIONS[mlp.activation])


def describe_block(block: DecoderBlock) -> args.BlockWeights:
    size = block.query.weight.shape[-1]
    dtype = block.query.weight.dtype
    query, key, value = (describe_linear(layer, size, dtype) for layer in (block.query, block.key, block.value))
    output = describe_linear(block.output, query.outputs, dtype)
    mlp = describe_mlp(block.mlp, size, dtype)
    _require(key.outputs == value.outputs and output.outputs == mlp.down.outputs == size)
    _require(block.head_dim % 2 == 0 and key.outputs % block.head_dim == 0 and query.outputs % key.outputs == 0)
    head_norms = (block.query_norm, block.key_norm) if block.query_norm and block.key_norm else (None, None)
    return args.BlockWeights(
        describe_norm(block.attention_norm, size, dtype),
        query,
        key,
        value,
        *(describe_norm(norm, block.head_dim, dtype) for norm in head_norms),
        output,
        describe_norm(block.mlp_norm, size, dtype),
        mlp,
    )
