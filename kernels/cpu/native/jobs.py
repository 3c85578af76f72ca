"""The structures that Python fills in and the kernels read. Strides and sizes count elements, not bytes."""

import ctypes
from typing import TYPE_CHECKING, Any, Self, TypeVar

MAX_LANES = 16  # floats in the widest vector, and in a cache line. Scratch rows are padded to this.
PIECE = 16  # tokens that are read together, if a block has that many
CHUNK = 128  # keys per step of the running softmax
BAND = 24  # query rows whose scores exist at one time
STAGED_KEY_STRIDE = CHUNK + MAX_LANES  # not a power of two, which would crowd a few cache sets
STATE_EXTRA = 2 * MAX_LANES  # after a query row's weighted values come two vectors: its total weight and its top score

# A task is a row of integers: its sequence, its run of members, its range of keys, its first part or -1, and its
# range of KV heads.
TASK_FIELDS = 8
SEQUENCE, FIRST_MEMBER, MEMBERS, START, END, PART, FIRST_HEAD, END_HEAD = range(TASK_FIELDS)

ROW_BLOCK = 128  # rows that stay in the L2 cache while the weight passes
PANEL_FLOATS = 32 * 1024  # one thread's transposed piece of a weight
STRIP_FLOATS = 32 * 1024  # one thread's products, before bias, activation and rounding
PRODUCT_SCRATCH = PANEL_FLOATS + 2 * STRIP_FLOATS

SILU, GELU_TANH = 1, 2


class Pointer(ctypes.c_void_p):
    """In a kernel, `pointer + n` moves by elements, `pointer[n]` reads or writes one, and null is false."""

    if TYPE_CHECKING:

        def __add__(self, elements: int) -> Self: ...


class Numbers(Pointer):
    if TYPE_CHECKING:

        def __getitem__(self, index: int) -> float: ...
        def __setitem__(self, index: int, value: float) -> None: ...


class Floats(Numbers):
    """Points to float32."""


class Items(Numbers):
    """Points to the dtype that the kernels were compiled for. Reading widens to float32 and writing rounds."""


class Ints(Pointer):
    """Points to int32."""

    if TYPE_CHECKING:

        def __getitem__(self, index: int) -> int: ...


S = TypeVar("S", bound=ctypes.Structure)


def struct(cls: type[S]) -> type[S]:
    """Lay out a structure from its annotations."""
    scalars: dict[type, Any] = {int: ctypes.c_int64, float: ctypes.c_float}
    cls._fields_ = [(name, scalars.get(kind) or kind) for name, kind in cls.__annotations__.items()]
    return cls


@struct
class Team(ctypes.Structure):
    """The threads that run a job. The three C functions are null when there is only one."""

    get_index: int
    get_size: int
    yield_core: int
    counters: Ints  # tasks taken and arrivals at barriers, a cache line each, from zero
    scratch: Floats
    scratch_stride: int
    pair_room: int  # bfloat16 that fit in a thread's scratch after `PRODUCT_SCRATCH`. Zero turns pairs off


@struct
class Heads(ctypes.Structure):
    """A `[token, head, dim]` tensor."""

    data: Items
    token_stride: int
    head_stride: int


@struct
class Pool(ctypes.Structure):
    """A block of keys is `[head, dim, token]`, and one of values is `[head, token, dim]`."""

    keys: Items
    values: Items
    key_stride: int
    value_stride: int
    block_shift: int  # log2 of the block size
    heads: int
    key_dim: int
    value_dim: int


@struct
class Plan(ctypes.Structure):
    """See `planning.Schedule`."""

    tables: Ints
    table_stride: int
    positions: Ints
    members: Ints
    tasks: Ints
    num_tasks: int
    merged_tokens: Ints
    merge_starts: Ints
    merge_parts: Ints
    num_merges: int
    num_parts: int


@struct
class WriteJob(ctypes.Structure):
    team: Team
    pool: Pool
    key: Heads
    value: Heads
    slots: Ints
    tokens: int


@struct
class AttendJob(ctypes.Structure):
    team: Team
    pool: Pool
    plan: Plan
    query: Heads
    group: int  # query heads per KV head
    scale: float
    softcap: float  # 0 for none
    window: int
    sinks: Floats
    parts: Floats  # [KV head, part, group, state]
    output: Items
    wide_output: Floats  # written in place of `output` if it is set


@struct
class Layer(ctypes.Structure):
    weight: Items
    bias: Items
    outputs: int
    inputs: int
    transposed: int  # the weight is `[inputs, outputs]` in memory


@struct
class Scale(ctypes.Structure):
    """An RMS norm."""

    weight: Items
    size: int
    eps: float
    centred: int


@struct
class Mlp(ctypes.Structure):
    gate: Layer
    up: Layer
    down: Layer
    activation: int


@struct
class LinearJob(ctypes.Structure):
    team: Team
    layer: Layer
    rows: int
    x: Items
    output: Items
    wide: Floats


@struct
class NormJob(ctypes.Structure):
    team: Team
    norm: Scale
    rows: int
    x: Items
    output: Items


@struct
class MlpJob(ctypes.Structure):
    team: Team
    mlp: Mlp
    rows: int
    x: Items
    output: Items
    wide: Floats
    hidden: Floats


@struct
class Weights(ctypes.Structure):
    """Those of a decoder block. The norms over heads have null weights if the block has none."""

    attention_norm: Scale
    query: Layer
    key: Layer
    value: Layer
    query_norm: Scale
    key_norm: Scale
    output: Layer
    mlp_norm: Scale
    mlp: Mlp


@struct
class BlockJob(ctypes.Structure):
    attention: AttendJob  # its team runs the whole job, and its query and wide output are scratch
    weights: Weights
    rows: int
    x: Items
    cos: Items
    sin: Items
    slots: Ints
    output: Items
    residual: Floats
    normed: Floats
    hidden: Floats  # keys and values, and later the MLP's activations
