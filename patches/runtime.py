"""All that hf_paged holds for one enabled model in one process."""

import dataclasses
import hashlib
import logging
import os
import threading
import weakref
from dataclasses import dataclass
from typing import Any

import transformers
from transformers import DynamicCache, GenerationMixin
from transformers.cache_utils import DynamicSlidingWindowLayer

from hf_paged.core.types import Counters
from hf_paged.engine.capture import empty_cache
from hf_paged.engine.engine import Engine
from hf_paged.engine.forking import call_after_fork, go_serial_if_forked
from hf_paged.engine.gathered import GatheredPool
from hf_paged.engine.memory import Account, configured_budget
from hf_paged.engine.runner import Context, autocast_state
from hf_paged.errors import UnsupportedError
from hf_paged.options import Options
from hf_paged.patches import compat, foreign
from hf_paged.patches.fingerprint import Fingerprint
from hf_paged.patches.packed import PackedModel
from hf_paged.patches.sharding import world_of
from hf_paged.patches.verdicts import Verdicts
from hf_paged.statistics import Stats

logger = logging.getLogger("hf_paged")
GENERATION_METHODS = {name for name in vars(GenerationMixin) if not name.startswith("__")}
LOCAL_OPTIONS: dict[str, Any] = {"max_kv_memory": None, "progress": False}  # these may differ between ranks


@dataclass(frozen=True)
class Snapshot:
    """A model that runs on the kernels, as it is at this moment and on this thread."""

    packed: PackedModel
    engine: Engine
    context: Context
    state: object  # equal whenever the same tokens give the same KV
    weights: Fingerprint
    shared_salt: bytes | None
    is_certain: bool  # False if foreign code was not tried, so that what it computes now must not be shared

    def salt(self) -> bytes:
        """For one request. With no prefix cache, its own sequences still share."""
        return self.shared_salt or os.urandom(32)


class Runtime:
    def __init__(self, model: Any, options: Options) -> None:
        go_serial_if_forked()
        configured_budget()  # refuse a malformed one now
        self.model = model
        self.options = options
        self.pid = os.getpid()
        self.world = world_of(model)
        self.world.agree("the options of enable", lambda: dataclasses.replace(options, **LOCAL_OPTIONS))
        self.account = Account(options.max_bytes)
        self.counters = Counters()
        self.gathered = GatheredPool(options, self.account, self.counters)
        self._engine: Engine | None = None
        self._engines: weakref.WeakSet[Engine] = weakref.WeakSet()  # older ones live while a call or a cache uses them
        self._verdicts = Verdicts(model, options, self.world)
        self._missing: str | None = None  # a private name of Transformers; empty if none is, None until checked
        self._state: tuple[PackedModel, Fingerprint, int] | None = None
        self._epoch = 0
        self._renew_lock()
        call_after_fork(self._renew_lock)
        self._last = threading.local()
        self._logged: set[tuple[str, str]] = set()

    def _renew_lock(self) -> None:
        self._lock = threading.RLock()

    def why_not_ours(self) -> str | None:
        """Why Transformers must run a call from its start to its end, whatever its arguments."""
        model = self.model
        if mode := foreign.active_mode():
            return f"the torch mode {mode} is on, and must see each operation of the model. Generate outside it"
        own = (name for name in GENERATION_METHODS & vars(model).keys() if name != "generate")
        replaced = next((name for name in own if foreign.is_foreign(vars(model)[name])), None)
        if method := replaced or foreign.foreign_method(type(model), GENERATION_METHODS):
            return f"{method} is not Transformers' own, and changes how it generates. Remove it to use the kernels"
        for kind in (DynamicCache, DynamicSlidingWindowLayer):
            if method := foreign.foreign_method(kind):
                return f"{method} has been patched, and a paged cache would pass it by. Undo that to use the kernels"
        if self._missing is None:
            self._missing = compat.missing_internals(model) or ""
        if name := compat.missing_names(model) or self._missing:
            return (
                f"Transformers {transformers.__version__} lacks {name}, which hf_paged relies on. Upgrade hf-paged, or "
                "install an earlier Transformers"
            )
        return None

    def snapshot(
        self, weights: Fingerprint | None = None, tries_behaviour: bool = True, despite_hooks: bool = False
    ) -> Snapshot | str:
        """Return the model as it runs on the kernels now, or the reason why it cannot.

        Give `weights` if they were read a moment ago. `tries_behaviour` costs a model with foreign code a forward.
        """
        return self.why_not_ours() or self.snapshot_of_ours(weights, tries_behaviour, despite_hooks)

    def snapshot_of_ours(
        self, weights: Fingerprint | None = None, tries_behaviour: bool = True, despite_hooks: bool = False
    ) -> Snapshot | str:
        """As `snapshot`, for a caller that has just asked `why_not_ours`."""
        snapshot = self._take_snapshot(weights, tries_behaviour, despite_hooks)
        if isinstance(snapshot, str) and self._engine is not None and self._engine.busy and self.world.size == 1:
            self._state = None  # other calls are computing blocks on the model as it is now
        return snapshot

    def _take_snapshot(self, weights: Fingerprint | None, tries_behaviour: bool, despite_hooks: bool) -> Snapshot | str:
        with self._lock:
            hook = self.world.any(self._verdicts.inventory().hook)
            if hook is None:
                verdict, weights = self._verdicts.current(weights, tries_behaviour)
            elif despite_hooks and (found := self._verdicts.find()):
                verdict, weights = found, self._verdicts.fingerprint(found)
            else:
                return hook
            packed = verdict.result
            if isinstance(packed, str):
                return f"this model is not on the paged kernels: {packed}"
            assert weights is not None
            engine = self._engine_for(packed)
            self._follow(engine, packed, weights)
            autocast = autocast_state(dict.fromkeys(layer.spec.device.type for layer in packed.layers))
            salt = (
                hashlib.sha256(repr((self._epoch, autocast)).encode()).digest() if self.options.prefix_cache else None
            )
        is_certain = tries_behaviour or verdict.behaviour is None
        context, state = Context(packed, autocast), (packed, weights, autocast)
        return Snapshot(packed, engine, context, state, weights, salt, is_certain)

    @property
    def has_compiled_parts(self) -> bool:
        with self._lock:
            return self._verdicts.inventory().has_compiled_parts

    def _follow(self, engine: Engine, packed: PackedModel, weights: Fingerprint) -> None:
        """Start a new epoch of prefixes if the model has changed, even if only for a while."""
        packed.placement.note_buffers(weights.buffer_addresses)
        packed.addresses()
        state = packed, weights, packed.placement.num_moves
        if any(self.world.gather(self._state != state)):
            self._epoch += 1
            engine.forget_prefixes()
            if self.world.size > 1:
                engine.release()  # one rank may have done so alone
            self._state = state

    def record(self, route: str, reason: str | None, backend: str | None) -> None:
        """Note the route of this thread's call, or refuse it if the options rule it out."""
        if route in ("cache", "stock") and self.options.kv_budget:
            raise UnsupportedError(f"kv_budget cannot be honoured on route {route!r}, as {reason}. Or drop it")
        if route == "stock" and self.options.strict:
            raise UnsupportedError(f"this call needs route 'stock', as {reason}. Or pass strict=False")
        self._last.call = {"route": route, "reason": reason, "backend": backend}
        if reason and (route, reason) not in self._logged:
            self._logged.add((route, reason))
            level = logging.INFO if route == self.options.route else logging.WARNING
            logger.log(level, "hf_paged: taking route %r, as %s", route, reason)

    def stats(self) -> Stats:
        in_use = self.gathered.blocks_in_use()
        for engine in list(self._engines):
            in_use += engine.count_blocks()
        last = getattr(self._last, "call", dict.fromkeys(("route", "reason", "backend")))
        counts = dataclasses.asdict(self.counters)
        return Stats(**last, **counts, blocks_in_use=in_use, committed_bytes=self.account.committed())

    def blocks_in_use(self) -> int:
        """Without waiting for a step to end, and so only good enough for display."""
        return self.gathered.blocks_in_use() + (self._engine.store.tables.num_in_use if self._engine else 0)

    def release(self) -> None:
        with self._lock:
            self._state = None  # blocks that live sequences hold must not be found again either
        self.gathered.shrink()
        for engine in list(self._engines):
            engine.release()
        empty_cache(also_pinned=True)

    def _engine_for(self, packed: PackedModel) -> Engine:
        budget = self.options.kv_budget
        if budget and any((layer.window or 0) > budget for layer in packed.layers):
            window = max(layer.window or 0 for layer in packed.layers)
            raise UnsupportedError(f"kv_budget={budget} is below this model's sliding window: raise it to {window}")
        if self._engine is None or self._engine.layers != packed.layers:
            if self._engine is not None:
                self._engine.release()
            self._engine = Engine(packed.layers, self.options, self.account, self.counters, self.world)
            self._engines.add(self._engine)
            tokens, rows = self._engine.scheduler.max_batch_tokens, self.options.running_limit
            self.account.working_bytes = packed.working_bytes(tokens, rows)
        return self._engine
