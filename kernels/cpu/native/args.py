"""Defines the argument structs that Python fills in for the kernels. Strides and sizes count elements, not bytes."""

from hf_paged.kernels.cpu.toolchain.pointers import At, FloatPtr, IntPtr, ModelDtypePtr, Struct, WeightPtr, struct

MAX_LANES = 16  # floats in the widest vector, and in a cache line. Scratch rows are padded to this.
PIECE = 16  # tokens that are read together, if a block has that many
CHUNK = 128  # keys that are summed together. Chunks begin at multiples of this
BAND = 24  # query rows whose scores exist at one time
STAGED_KEY_STRIDE = CHUNK + MAX_LANES  # not a power of two, which would crowd a few cache sets
# A thread's scratch for attention starts with a band's scores, their latent parts, and a chunk's two rows of scales.
LATENT_SCORES = BAND * CHUNK
CHUNK_SCALES = LATENT_SCORES + BAND * STAGED_KEY_STRIDE
STAGED_KEYS = CHUNK_SCALES + 2 * CHUNK
STATE_EXTRA = 2 * MAX_LANES  # two vectors follow a query row's weighted values: its total weight and maximum score

# A task is a row of integers: its run of members, of spans and of KV heads, and its first part or -1.
TASK_FIELDS = 7
FIRST_MEMBER, MEMBERS, FIRST_SPAN, END_SPAN, FIRST_HEAD, END_HEAD, PART = range(TASK_FIELDS)
# So is a span: a sequence and a range of its keys, and the run of its task's members that attend to those.
SPAN_FIELDS = 5
SEQUENCE, START, END, FIRST_READER, END_READER = range(SPAN_FIELDS)

ROW_BLOCK = 256  # rows that use a piece of a weight while it is in the L2 cache
EXPERT_ROWS = 128  # the same for an expert, whose rows each thread gathers for itself
FEW_ROWS = 12  # up to here, each thread packs the rows for itself, and a weight is not packed
MAX_STRIP_WIDTH = 64  # outputs of an `[outputs, inputs]` weight that are computed together
MAX_DEPTH = 1024  # words of each of those that are read at a time
CODE_GROUP, SCALE_GROUP, CODE_TILE = 64, 256, 32  # as `fused` has them: the build does not import torch
PANEL_WORDS = MAX_STRIP_WIDTH * (MAX_DEPTH + MAX_LANES)  # one thread's packed piece of a weight
SCALE_FLOATS = 8192  # and the scales of a few of its rows, if they were nested
PANEL_FLOATS = PANEL_WORDS + SCALE_FLOATS
STRIP_FLOATS = 32 * 1024  # one thread's products, before bias, activation and rounding
PRODUCT_SCRATCH = PANEL_FLOATS + STRIP_FLOATS  # the rows that a thread packs for itself follow these
COUNTER_STRIDE = 32  # between counters that different threads write: two cache lines, as those are fetched in pairs

MAX_TAPS = 16  # of a convolution
TAP_COLUMNS = 1024  # whose weights one thread holds at a time, tap by tap
KEY_UNIT = 4  # rows of a delta rule's state that are read together. Its keys are a multiple of this

SEGMENT = 256  # scores that are summed up together, so that only one such run is searched
DRAW_BITS, LOW_BITS = 53, 27  # a draw travels as two 32-bit integers

SILU, GELU, GELU_TANH, TANH, SIGMOID, RELU, RECIPROCAL, SOFTPLUS, SIN, COS = range(1, 11)
SOFTMAX, VALUES, PLACES = range(3)
TIE, BAD_ID = range(2)  # the flags of a table


@struct
class Team(Struct):
    """The threads that run a kernel. The C functions are null when there is only one."""

    get_index: int
    key: int  # its argument
    yield_core: int
    size: int  # shares of the work. Fewer threads may come to do them
    finished: IntPtr  # tasks. These three start from zero
    taken: IntPtr  # how far each thread's share is taken
    records: IntPtr  # each thread's own
    scratch: FloatPtr
    scratch_stride: int


@struct
class Heads(Struct):
    """A `[token, head, dim]` tensor."""

    data: ModelDtypePtr
    token_stride: int
    head_stride: int
    wide: FloatPtr  # read in place of `data` if it is set


@struct
class KVPool(Struct):
    """One layer's KV pool. A block of keys is `[head, dim, token]`, and one of values is `[head, token, dim]`."""

    keys: WeightPtr
    values: WeightPtr
    key_stride: int
    value_stride: int
    block_shift: int  # log2 of the block size
    heads: int
    key_dim: int
    value_dim: int
    scales: FloatPtr  # of an int8 pool, in blocks of `[head, 2, token]`
    scale_stride: int


@struct
class AttentionPlan(Struct):
    """The tasks of a batch's attention, and the merges of their parts. See `AttentionTasks`."""

    tables: IntPtr
    table_stride: int
    positions: IntPtr
    members: IntPtr
    spans: IntPtr
    tasks: IntPtr
    num_tasks: int
    merged_tokens: IntPtr
    merge_starts: IntPtr
    num_merges: int
    num_parts: int


@struct
class WriteArgs(Struct):
    team: At[Team]
    pool: At[KVPool]
    key: Heads
    value: Heads
    slots: IntPtr
    tokens: int


@struct
class AttendArgs(Struct):
    team: At[Team]
    pool: At[KVPool]
    plan: At[AttentionPlan]
    query: Heads
    group: int  # query heads per KV head
    scale: float
    softcap: float  # 0 for none
    window: int
    sinks: FloatPtr
    parts: FloatPtr  # [KV head, part, group, state]
    output: ModelDtypePtr
    wide_output: FloatPtr  # written in place of `output` if it is set
    dropout: float
    seed: int
    is_latent: int  # a query goes on with features for the value


@struct
class LinearWeights(Struct):
    weight: WeightPtr
    bias: ModelDtypePtr
    scales: FloatPtr  # of a quantized weight. Those of tiled codes are really bfloat16
    outputs: int
    inputs: int
    transposed: int  # the weight is `[inputs, outputs]` in memory, or is tiled
    code: FloatPtr  # the 16 numbers that 4-bit codes stand for
    scale_places: WeightPtr  # these three are null unless the scales are nested
    scale_code: FloatPtr
    scale_offset: FloatPtr


@struct
class LinearArgs(Struct):
    """`output = function(layer(x)) * scale * times + plus`. The last two may be null, or the output itself."""

    team: At[Team]
    layer: LinearWeights
    rows: int
    x: FloatPtr
    output: FloatPtr
    narrow_output: ModelDtypePtr  # written in place of `output` if it is set
    function: int  # 0 for none
    scale: float
    times: FloatPtr
    plus: FloatPtr
    shared: FloatPtr  # room for the packed rows
    is_packed: int  # the last linear layer left these rows there
    following: LinearWeights  # the next linear layer's, to prefetch


@struct
class ExpertsArgs(Struct):
    team: At[Team]
    layer: LinearWeights  # the first expert's. The others follow it
    num_experts: int
    rows: int
    choices: FloatPtr  # [rows, num_choices], or null if each row takes all the experts in order
    num_choices: int
    choices_per_input: int  # how many consecutive choices have the same input
    x: FloatPtr
    output: FloatPtr
    expert_start: int  # within the weight
    expert_stride: int


@struct
class NormArgs(Struct):
    team: At[Team]
    rows: int
    width: int
    size: int
    eps: float
    is_centered: int
    weight: ModelDtypePtr  # or null, and so may the bias be
    bias: ModelDtypePtr
    weight_size: int
    weight_offset: float
    x: FloatPtr
    output: FloatPtr


@struct
class Factor(Struct):
    source: FloatPtr
    stride: int
    columns: IntPtr  # padded to whole vectors, or null if they are in order
    is_in_runs: int  # each vector of columns is consecutive, or else absent. Set if they are in order
    function: int
    offset: float


@struct
class Term(Struct):
    scale: float
    factors: At[Factor]
    num_factors: int


@struct
class CombineArgs(Struct):
    team: At[Team]
    rows: int
    width: int
    terms: At[Term]
    num_terms: int
    output: FloatPtr


@struct
class RankingArgs(Struct):
    team: At[Team]
    kind: int
    rows: int
    width: int
    output_width: int
    x: FloatPtr
    output: FloatPtr
    flags: FloatPtr  # `TIE` is set if one of a row's largest numbers has an equal


@struct
class LookupArgs(Struct):
    team: At[Team]
    rows: int
    width: int
    ids: FloatPtr
    table: ModelDtypePtr
    wide_table: FloatPtr  # read in place of `table` if it is set
    table_rows: int
    output: FloatPtr
    flags: FloatPtr  # `BAD_ID` is set if the table has no such row


@struct
class ChooseArgs(Struct):
    team: At[Team]
    rows: int
    width: int
    segments: int  # that cover a row
    scores: ModelDtypePtr
    wide_scores: FloatPtr  # read in place of `scores` if it is set
    stride: int
    tokens: IntPtr
    bits: IntPtr  # of each row's draw: the high ones, and then `LOW_BITS` more. Null for the best tokens
    warpers: FloatPtr  # for each row: the inverse of its temperature, its top-k or 0, its top-p and its min-p


@struct
class States(Struct):
    """One recurrent layer's pool, and the sequences of a step."""

    data: FloatPtr
    stride: int
    sequences: int
    starts: IntPtr  # of each one's rows, and the end of the last
    lengths: IntPtr  # with these rows
    slots: IntPtr


@struct
class ConvolutionArgs(Struct):
    team: At[Team]
    states: States
    width: int
    taps: int
    weight: ModelDtypePtr  # [width, taps]
    bias: ModelDtypePtr  # or null
    x: FloatPtr
    output: FloatPtr


@struct
class DeltaRuleArgs(Struct):
    team: At[Team]
    states: States
    heads: int
    key_heads: int
    key_dim: int
    value_dim: int
    eps: float
    query: FloatPtr
    key: FloatPtr
    value: FloatPtr
    log_decay: FloatPtr
    beta: FloatPtr
    output: FloatPtr


@struct
class Stage(Struct):
    kernel: int  # the address of an entry point, perhaps of the build for another dtype
    args: int
    waits: int  # for the stages before it to be finished


@struct
class TableArgs(Struct):
    team: At[Team]
    stages: At[Stage]
    num_stages: int
