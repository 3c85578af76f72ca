"""A checksum of every byte of some tensors, taken on their own devices. It depends on the place of each byte."""

import functools
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
import xxhash
from torch import Tensor

from hf_paged.errors import is_out_of_memory

PIECE_BYTES = 1 << 22  # each piece has a sum of its own
MULTIPLIERS = 0x2545F4914F6CDD1D, 0x5851F42D4C957F2D  # odd, so that two different words never mix to the same value
LOW_HALF = 0xFFFFFFFF


def checksums(tensors: Sequence[Tensor]) -> list[tuple[int, ...]]:
    """Return the sums of each tensor's pieces. Each GPU is waited for once, and sends only those sums."""
    sums: list[tuple[int, ...]] = [()] * len(tensors)
    by_device: dict[torch.device, dict[int, Tensor]] = defaultdict(dict)
    for index, tensor in enumerate(tensors):
        if tensor.numel():
            by_device[tensor.device][index] = _bytes_of(tensor)
    for device, own in by_device.items():
        found = iter((_sum_on_host if device.type == "cpu" else _sum_on_device)(list(own.values())))
        for index, data in own.items():
            sums[index] = tuple(next(found) for _ in range(0, data.numel(), PIECE_BYTES))
    return sums


def _bytes_of(tensor: Tensor) -> Tensor:
    """In the order of memory, so that a transposed weight is not copied."""
    tensor = tensor.data
    if not tensor.data_ptr():
        raise RuntimeError("a tensor's memory has been freed")
    if not tensor.is_contiguous():
        tensor = tensor.permute(sorted(range(tensor.ndim), key=tensor.stride, reverse=True)).contiguous()
    return tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8)


def _sum_on_host(tensors: list[Tensor]) -> list[int]:
    arrays = [np.from_dlpack(each).data for each in tensors]  # `Tensor.numpy` would fix a storage's size for good
    pieces = [array[start : start + PIECE_BYTES] for array in arrays for start in range(0, len(array), PIECE_BYTES)]
    threads = min(torch.get_num_threads(), sum(map(len, arrays)) // PIECE_BYTES)
    if threads < 2:
        return list(map(xxhash.xxh3_64_intdigest, pieces))
    sums = [0] * len(pieces)

    def work(queue: Iterator[tuple[int, memoryview]]) -> None:
        for index, piece in queue:
            sums[index] = xxhash.xxh3_64_intdigest(piece)

    with ThreadPoolExecutor(threads) as pool:
        list(pool.map(work, [enumerate(pieces)] * threads))  # they all take from one iterator
    return sums


def _sum_on_device(tensors: list[Tensor]) -> list[int]:
    return _summer(tensors[0].device)(list(map(_as_words, tensors))).tolist()


def _as_words(data: Tensor) -> Tensor:
    if data.numel() % 4 or data.storage_offset() % 4 or data.data_ptr() % 16:
        data = torch.cat([data, data.new_zeros(-data.numel() % 4)])
    return data.view(torch.int32)


def sum_in_torch(tensors: list[Tensor]) -> Tensor:
    """Each word is joined with its place and mixed. A linear sum would let two changes cancel."""
    places = torch.arange(min(PIECE_BYTES // 4, max(map(len, tensors))), device=tensors[0].device) << 32
    sums = []
    for piece in (piece for words in tensors for piece in words.split(PIECE_BYTES // 4)):
        mixed = piece.long().bitwise_and_(LOW_HALF).bitwise_or_(places[: len(piece)])
        for multiplier in MULTIPLIERS:
            mixed.mul_(multiplier).bitwise_xor_((mixed >> 32).bitwise_and_(LOW_HALF))
        sums.append(mixed.sum())
    return torch.stack(sums)


def sum_in_triton(tensors: list[Tensor]) -> Tensor:
    from hf_paged.kernels.triton import checksum

    return checksum.sum_pieces(tensors, PIECE_BYTES, MULTIPLIERS)


@functools.cache
def _summer(device: torch.device) -> Callable[[list[Tensor]], Tensor]:
    """Triton's kernel reads each byte once. It serves where it runs, and gives the sums that torch gives."""
    if device.type != "cuda":
        return sum_in_torch
    try:
        sizes = 1, 9001  # which goes round the kernel's loop
        words = [(torch.arange(size, device=device) * MULTIPLIERS[0] >> 32).int() for size in sizes]
        return sum_in_triton if torch.equal(sum_in_triton(words), sum_in_torch(words)) else sum_in_torch
    except Exception as error:  # the choice of the attention backend tells why Triton does not run
        if is_out_of_memory(error):
            raise
        return sum_in_torch
