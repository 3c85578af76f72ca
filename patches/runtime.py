"""All that hf_paged holds for one enabled model in one process, and how to find it from what a user hands us."""

import dataclasses
import os
import threading
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, NamedTuple

import transformers
from torch import nn
from transformers import DynamicCache, GenerationMixin, PreTrainedModel
from transformers.cache_utils import DynamicSlidingWindowLayer

from hf_paged.core.types import Counters
from hf_paged.engine.assistant import Assistant
from hf_paged.engine.cuda.capture import empty_cache
from hf_paged.engine.engine import Engine
from hf_paged.engine.forward_batch import AutocastState, BatchKey
from hf_paged.engine.memory.budget import Account, configured_budget
from hf_paged.engine.memory.gathered import GatheredPool
from hf_paged.engine.memory.layer_group import Layer
from hf_paged.engine.model_runner import ModelRunner
from hf_paged.engine.own_rows import OwnRows
from hf_paged.engine.sharing import tagged
from hf_paged.errors import PagedError, Refusal, UnsupportedError
from hf_paged.fork import call_after_fork, go_serial_if_forked
from hf_paged.options import Options
from hf_paged.patches import compat
from hf_paged.patches.guard.guard import ModelGuard
from hf_paged.patches.guard.structure import Depth, ProbeResult
from hf_paged.patches.hooks.model import HookedStep
from hf_paged.patches.model import foreign
from hf_paged.patches.model.inventory import Inventory
from hf_paged.patches.model.packed import PackedModel
from hf_paged.patches.probe.batching import Batching, try_batching
from hf_paged.patches.sharding import world_of
from hf_paged.pickles import Versioned
from hf_paged.statistics import Stats

GENERATION_METHODS = {name for name in vars(GenerationMixin) if not name.startswith("__")}
LOCAL_OPTIONS: dict[str, Any] = {"max_kv_memory": None, "progress": False}  # these may differ between ranks

cache_salt: ContextVar[bytes] = ContextVar("hf_paged_cache_salt", default=b"")  # for calls of `generate` itself

_creating: dict[int, threading.Lock] = {}  # by process: a fork may inherit a held lock


@dataclass(frozen=True)
class ModelState:
    """Equal whenever the same tokens give the same KV."""

    packed: PackedModel
    autocast: AutocastState
    checksum: object
    values: int = dataclasses.field(compare=False)  # the guard's counter


@dataclass(frozen=True)
class PreparedModel:
    """A model that runs on the kernels, as it is at this moment and on this thread."""

    packed: PackedModel
    engine: Engine
    batch_key: BatchKey
    guard: ModelGuard
    values: int  # two of its counters at that moment
    num_passes: int
    salt: bytes | None  # for its requests, before their tag; None if they share no prefix
    may_share_prefixes: bool  # False if foreign code was not tried, so that what it computes now must not be shared
    fused: float  # the share of the weights that fused kernels read

    def read_state(self) -> ModelState:
        """It costs a pass over the weights, unless one was taken since this model was prepared."""
        number, checksum = self.guard.read_values(self.num_passes)
        return ModelState(self.packed, self.batch_key.autocast, checksum, number)

    def seems_in(self, state: ModelState) -> bool:
        """As far as that shows without a pass."""
        return (self.values, self.batch_key.autocast) == (state.values, state.autocast)

    def salt_for(self, values: int) -> bytes | None:
        """For sequences that outlive their requests."""
        return self.salt and tagged(values, self.salt)

    @property
    def takes_drafts(self) -> bool:
        """Ranks would have to agree on each guess, and dropout would draw in another order."""
        return self.engine.scheduler.tables.takes_drafts and self.engine.world.size == 1 and not self.packed.has_dropout


class RouteTaken(NamedTuple):
    route: str | None = None
    reason: str | None = None
    backend: str | None = None
    fused: float = 0.0
    invariant: bool = False


class Load(NamedTuple):
    running: int  # sequences
    waiting: int
    blocks_in_use: int
    pool_bytes: int
    counters: Counters


class _LastCall(threading.local):
    taken = RouteTaken()


class Runtime:
    """Holds one enabled model's engine, probe results and counters."""

    def __init__(self, model: PreTrainedModel, options: Options, account: Account | None = None) -> None:
        go_serial_if_forked()
        configured_budget()  # refuse a malformed one now
        self.model = model
        self.options = options
        self.pid = os.getpid()
        self.world = world_of(model)
        self.world.agree("the options of enable", lambda: dataclasses.replace(options, **LOCAL_OPTIONS))
        self.account = account or Account(options.max_bytes)
        self.counters = Counters()
        self.gathered = GatheredPool(options, self.account, self.counters)
        self._engine: Engine | None = None
        self._engines: weakref.WeakSet[Engine] = weakref.WeakSet()  # older ones live while a call or a cache uses them
        self._own_rows: weakref.WeakSet[OwnRows] = weakref.WeakSet()
        self.guard = ModelGuard(model, options, self.world)
        self._missing: str | None = None  # a private name of Transformers; empty if none is, None until checked
        self._assistant: tuple[Runtime, object, Assistant] | None = None  # the last one, with its state
        self._batchings: weakref.WeakKeyDictionary[Inventory, Batching] = weakref.WeakKeyDictionary()
        self._renew_lock()
        call_after_fork(self._renew_lock)
        self.last_call = _LastCall()  # of each thread
        self.announces = True
        self.announced: set[RouteTaken] = set()

    def _renew_lock(self) -> None:
        self._lock = threading.RLock()

    @contextmanager
    def unannounced(self) -> Iterator[None]:
        """Calls within this log no route."""
        self.announces = False
        try:
            yield
        finally:
            self.announces = True

    def check_generate(self) -> Refusal | None:
        """Refuse if Transformers' own way of generating is patched, watched, or not what we know."""
        model = self.model
        if mode := foreign.active_mode():
            return Refusal(
                f"the torch mode {mode} is on, and must see each operation of the model. Generate outside it"
            )
        own = (name for name in GENERATION_METHODS & vars(model).keys() if name != "generate")
        replaced = next((name for name in own if foreign.is_foreign(vars(model)[name])), None)
        if method := replaced or foreign.foreign_method(type(model), GENERATION_METHODS):
            return Refusal(
                f"{method} is not Transformers' own, and changes how it generates. Remove it to use the kernels"
            )
        for kind in (DynamicCache, DynamicSlidingWindowLayer):
            if method := foreign.foreign_method(kind):
                return Refusal(
                    f"{method} has been patched, and a paged cache would pass it by. Undo that to use the kernels"
                )
        if self._missing is None:
            self._missing = compat.missing_internals(model) or ""
        if name := compat.missing_names(model) or self._missing:
            return Refusal(
                f"Transformers {transformers.__version__} lacks {name}, which hf_paged relies on. Upgrade hf-paged, or "
                "install an earlier Transformers"
            )
        return None

    def prepare(self, depth: Depth = Depth.CALL, despite_hooks: bool = False) -> PreparedModel | Refusal:
        """Return the model as it runs on the kernels now."""
        return self.check_generate() or self.prepare_after_check(depth, despite_hooks)

    def prepare_after_check(self, depth: Depth = Depth.CALL, despite_hooks: bool = False) -> PreparedModel | Refusal:
        """As `prepare`, for a caller that has just called `check_generate`."""
        guard = self.guard
        with self._lock:
            values, packed = guard.values, guard.check(depth, despite_hooks)
            if isinstance(packed, Refusal):
                if self._engine and self._engine.reclaimer.busy and self.world.size == 1:
                    guard.distrust()  # other calls are computing blocks on the model as it is now
                return packed
            engine, autocast = self._engine_for(packed), packed.current_autocast()
            if self.world.size > 1 and guard.values != values:
                engine.release()  # one rank may have done so alone
            fused = 0.0 if despite_hooks else packed.fuse(autocast)
            shares = self.options.prefix_cache and not packed.has_dropout
            salt = repr((guard.structure, autocast)).encode() + cache_salt.get() if shares else None
            facts = guard.values, guard.num_passes, salt
            may_share_prefixes = depth is not Depth.STEP or not guard.has_foreign_code
        return PreparedModel(packed, engine, BatchKey(packed, autocast), guard, *facts, may_share_prefixes, fused)

    def prepare_hooked(self, depth: Depth, hidden_states: object, reason: str) -> HookedStep | Refusal:
        """Return the model as it decodes in stock's shapes, which for this `reason` it must."""
        with self._lock:
            inventory = self.guard.probes.inventory() if depth is Depth.CALL else None
            if self.world.size > 1 or self.options.lossy or (inventory and inventory.has_compiled_parts):
                return Refusal(reason)
            refusal = self.check_generate() if depth is Depth.CALL or foreign.active_mode() else None
            return refusal or self.guard.probes.hooked(depth, hidden_states)

    def beneath_hooks(self) -> PackedModel | None:
        """Return what the probe has learned of the model without its hooks, if it has passed."""
        with self._lock:
            result = self.guard.probes.outlined(Depth.CALL) if self.world.size == 1 else None
        return result.outcome if isinstance(result, ProbeResult) and isinstance(result.outcome, PackedModel) else None

    def own_rows(self, layers: Sequence[Layer], lengths: list[int]) -> OwnRows:
        self._own_rows.add(rows := OwnRows(layers, self.options, self.account, self.counters, lengths))
        return rows

    def mixing_adapters(self, prepared: PreparedModel | Refusal) -> PreparedModel | Refusal:
        """Return a prepared model in the form in which each row has its own adapter."""
        if isinstance(prepared, Refusal):
            return prepared
        with self._lock:
            packed, autocast = self.guard.probes.mixing(prepared.packed), prepared.batch_key.autocast
            if isinstance(packed, Refusal):
                return packed
            fused = packed.fuse(autocast)
        return dataclasses.replace(prepared, packed=packed, batch_key=BatchKey(packed, autocast), fused=fused)

    def assistant(self, model: PreTrainedModel) -> Assistant | Refusal:
        """Return a draft model on the kernels, with its KV under this model's cap. It is not enabled or changed."""
        with self._lock:
            runtime, state, assistant = self._assistant or (None, None, None)
            if runtime is None or runtime.model is not unwrap(model):
                runtime, state = Runtime(unwrap(model), self.options, self.account.sharing()), None
            if isinstance(prepared := runtime.prepare(), Refusal):
                return prepared
            if not prepared.engine.scheduler.tables.takes_drafts or runtime.world.size > 1:
                return Refusal("it has a recurrent state, or is sharded. Use another, or prompt_lookup_num_tokens")
            if assistant is None or state != (prepared.values, prepared.batch_key):
                # An edit that this misses makes worse drafts, and no other tokens.
                salt, share = prepared.salt_for(prepared.values), _step_share(runtime.model, self.model)
                assistant = Assistant(prepared.engine, prepared.batch_key, salt, share)
            self._assistant = runtime, (prepared.values, prepared.batch_key), assistant
            return assistant

    @property
    def has_compiled_parts(self) -> bool:
        with self._lock:
            return self.guard.probes.inventory().has_compiled_parts

    def batching(self) -> Batching:
        """Find out, once for each state of the model, how its own `generate` bears a batch."""
        with self._lock:
            if self.guard.probes.inventory() not in self._batchings:
                batching = try_batching(self.model)
                self._batchings[self.guard.probes.inventory()] = batching  # a first forward may leave attributes behind
                return batching
            return self._batchings[self.guard.probes.inventory()]

    def stats(self) -> Stats:
        in_use = self.gathered.blocks_in_use() + sum(rows.num_blocks for rows in list(self._own_rows))
        for engine in list(self._engines):
            in_use += engine.count_blocks()
        last = self.last_call.taken._asdict()
        counts = dataclasses.asdict(self.counters)
        return Stats(
            **last,
            **counts,
            probes=self.guard.probes.count,
            blocks_in_use=in_use,
            committed_bytes=self.account.committed(),
        )

    def glance(self) -> Load:
        """Count without waiting for a step to end, which is good enough for display."""
        running, waiting, blocks = 0, 0, self.gathered.blocks_in_use()
        if self._engine is not None:
            scheduler = self._engine.scheduler
            running = sum(len(group.rows) for group in list(scheduler.running))
            waiting, blocks = sum(map(len, list(scheduler.waiting.values()))), blocks + scheduler.tables.num_in_use
        return Load(running, waiting, blocks, self.account.committed(), self.counters)

    def release(self) -> None:
        with self._lock:
            self.guard.distrust()  # blocks that live sequences hold must not be found again either
            if self._assistant is not None:
                self._assistant[0].release()
            self._assistant = None
        self.gathered.shrink()
        for engine in list(self._engines):
            engine.release()
        empty_cache(also_pinned=True)

    def _engine_for(self, packed: PackedModel) -> Engine:
        budget = self.options.kv_budget
        if budget and (window := packed.widest_window) > budget:
            raise UnsupportedError(f"kv_budget={budget} is below this model's sliding window: raise it to {window}")
        if self._engine is None or self._engine.runner.layers != packed.layers:
            if self._engine is not None:
                self._engine.release()
            self._engine = Engine(
                ModelRunner(packed.layers, self.options, self.account, self.world), self.counters, self.guard
            )
            self._engines.add(self._engine)
            tokens, rows = self._engine.scheduler.max_batch_tokens, self.options.running_limit
            self.account.working_bytes = packed.working_bytes(tokens, rows)
        return self._engine


def _step_share(assistant: PreTrainedModel, model: PreTrainedModel) -> float:
    """Guess how long a step of one takes beside the other's: its time goes with its bytes, and with its operations."""
    own, theirs = (
        [weight.numel() * weight.element_size() for weight in each.parameters()] for each in (assistant, model)
    )
    return 0.75 * sum(own) / sum(theirs) + 0.25 * len(own) / len(theirs)


class Installed(Versioned):
    """What an enabled model carries. It is copied and pickled as its options alone; the runtime starts afresh."""

    def __init__(self, model: PreTrainedModel, options: Options, previous: Any) -> None:
        self.model = model
        self.options = options
        self.previous = previous  # a `generate` that was set on the instance before ours
        self._runtime: Runtime | None = None

    @property
    def runtime(self) -> Runtime:
        if self._runtime is None or self._runtime.pid != os.getpid():
            with _creating.setdefault(os.getpid(), threading.Lock()):
                if self._runtime is None or self._runtime.pid != os.getpid():
                    self._runtime = self.start()
        return self._runtime

    def start(self) -> Runtime:
        return Runtime(self.model, self.options)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_runtime": None}


def unwrap(target: Any) -> Any:
    """Look through a pipeline, PEFT, `torch.compile` and data-parallel wrappers."""
    model = target
    while not (isinstance(model, GenerationMixin) and isinstance(model, nn.Module)):
        if hasattr(type(model), "get_base_model"):
            inner = model.get_base_model()
        else:
            children = getattr(model, "_modules", {})
            inner = children.get("_orig_mod", children.get("module", getattr(model, "model", None)))
        if not isinstance(inner, nn.Module) or inner is model:
            raise TypeError(
                f"hf_paged needs a Transformers model that can generate, or a pipeline with one, not a "
                f"{type(target).__name__}. Load one with AutoModelForCausalLM.from_pretrained"
            )
        model = inner
    return model


def installed(model: PreTrainedModel) -> Installed | None:
    patch = vars(model).get("_hf_paged")
    return patch if patch is not None and patch.model is model else None


def require_runtime(target: Any) -> Runtime:
    patch = installed(unwrap(target))
    if patch is None:
        raise PagedError("this model is not enabled: call hf_paged.enable(model) first")
    return patch.runtime
