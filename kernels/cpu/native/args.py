"""Defines the argument structs that Python fills in for the kernels. Strides and sizes count elements, not bytes."""

import ctypes

from hf_paged.kernels.cpu.toolchain.pointers import FloatPtr, IntPtr, ModelDtypePtr, struct

MAX_LANES = 16  # floats in the widest vector, and in a cache line. Scratch rows are padded to this.
PIECE = 16  # tokens that are read together, if a block has that many
CHUNK = 128  # keys per step of the online softmax
BAND = 24  # query rows whose scores exist at one time
STAGED_KEY_STRIDE = CHUNK + MAX_LANES  # not a power of two, which would crowd a few cache sets
STATE_EXTRA = 2 * MAX_LANES  # two vectors follow a query row's weighted values: its total weight and maximum score

# A task is a row of integers: its sequence, its run of members, its range of keys, its first part or -1, and its
# range of KV heads.
TASK_FIELDS = 8
SEQUENCE, FIRST_MEMBER, MEMBERS, START, END, PART, FIRST_HEAD, END_HEAD = range(TASK_FIELDS)

ROW_BLOCK = 128  # rows that stay in the L2 cache while the weight passes
PANEL_FLOATS = 32 * 1024  # one thread's transposed piece of a weight
STRIP_FLOATS = 32 * 1024  # one thread's products, before bias, activation and rounding
PRODUCT_SCRATCH = PANEL_FLOATS + 2 * STRIP_FLOATS

SILU, GELU_TANH = 1, 2


@struct
class Team(ctypes.Structure):
    """The threads that run a kernel. The three C functions are null when there is only one."""

    get_index: int
    get_size: int
    yield_core: int
    counters: IntPtr  # tasks taken and arrivals at barriers, a cache line each, from zero
    scratch: FloatPtr
    scratch_stride: int
    pair_room: int  # bfloat16 that fit in a thread's scratch after `PRODUCT_SCRATCH`. Zero turns pairs off


@struct
class Heads(ctypes.Structure):
    """A `[token, head, dim]` tensor."""

    data: ModelDtypePtr
    token_stride: int
    head_stride: int


@struct
class KVPool(ctypes.Structure):
    """One layer's KV pool. A block of keys is `[head, dim, token]`, and one of values is `[head, token, dim]`."""

    keys: ModelDtypePtr
    values: ModelDtypePtr
    key_stride: int
    value_stride: int
    block_shift: int  # log2 of the block size
    heads: int
    key_dim: int
    value_dim: int


@struct
class AttentionPlan(ctypes.Structure):
    """The tasks of a batch's attention, and the merges of their parts. See `backend.AttentionTasks`."""

    tables: IntPtr
    table_stride: int
    positions: IntPtr
    members: IntPtr
    tasks: IntPtr
    num_tasks: int
    merged_tokens: IntPtr
    merge_starts: IntPtr
    merge_parts: IntPtr
    num_merges: int
    num_parts: int


@struct
class WriteArgs(ctypes.Structure):
    team: Team
    pool: KVPool
    key: Heads
    value: Heads
    slots: IntPtr
    tokens: int


@struct
class AttendArgs(ctypes.Structure):
    team: Team
    pool: KVPool
    plan: AttentionPlan
    query: Heads
    group: int  # query heads per KV head
    scale: float
    softcap: float  # 0 for none
    window: int
    sinks: FloatPtr
    parts: FloatPtr  # [KV head, part, group, state]
    output: ModelDtypePtr
    wide_output: FloatPtr  # written in place of `output` if it is set


@struct
class LinearWeights(ctypes.Structure):
    weight: ModelDtypePtr
    bias: ModelDtypePtr
    outputs: int
    inputs: int
    transposed: int  # the weight is `[inputs, outputs]` in memory


@struct
class RmsNormWeights(ctypes.Structure):
    """The weight and constants of an RMS norm."""

    weight: ModelDtypePtr
    size: int
    eps: float
    weight_offset: int


@struct
class MlpWeights(ctypes.Structure):
    gate: LinearWeights
    up: LinearWeights
    down: LinearWeights
    activation: int


@struct
class LinearArgs(ctypes.Structure):
    team: Team
    layer: LinearWeights
    rows: int
    x: ModelDtypePtr
    output: ModelDtypePtr
    wide: FloatPtr


@struct
class NormArgs(ctypes.Structure):
    team: Team
    norm: RmsNormWeights
    rows: int
    x: ModelDtypePtr
    output: ModelDtypePtr


@struct
class MlpArgs(ctypes.Structure):
    team: Team
    mlp: MlpWeights
    rows: int
    x: ModelDtypePtr
    output: ModelDtypePtr
    wide: FloatPtr
    hidden: FloatPtr


@struct
class BlockWeights(ctypes.Structure):
    """The weights of a decoder block. Those of the query and key norms are null if it has none."""

    attention_norm: RmsNormWeights
    query: LinearWeights
    key: LinearWeights
    value: LinearWeights
    query_norm: RmsNormWeights
    key_norm: RmsNormWeights
    output: LinearWeights
    mlp_norm: RmsNormWeights
    mlp: MlpWeights


@struct
class BlockArgs(ctypes.Structure):
    attention: AttendArgs  # its team runs the whole block, and its query and wide output are scratch
    weights: BlockWeights
    rows: int
    x: ModelDtypePtr
    cos: ModelDtypePtr
    sin: ModelDtypePtr
    slots: IntPtr
    output: ModelDtypePtr
    residual: FloatPtr
    normed: FloatPtr
    hidden: FloatPtr  # keys and values, and later the MLP's activations
