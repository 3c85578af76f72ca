"""All that hf_paged holds for one enabled model in one process."""

import dataclasses
import hashlib
import logging
import os
import threading
import weakref
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

from hf_paged.core.types import Counters
from hf_paged.engine.engine import Engine
from hf_paged.engine.forking import go_serial_if_forked
from hf_paged.engine.gathered import GatheredPool
from hf_paged.engine.memory import Account, configured_budget, return_cached_memory
from hf_paged.engine.runner import Context, autocast_state
from hf_paged.errors import UnsupportedError
from hf_paged.options import Options
from hf_paged.patches import fingerprint
from hf_paged.patches.hooks import foreign_hook
from hf_paged.patches.packed import PackedModel
from hf_paged.patches.probe import probe
from hf_paged.patches.sharding import world_of
from hf_paged.statistics import Stats

logger = logging.getLogger("hf_paged")
MAX_VIEWS = 4  # training loops switch between a few states: train and eval, adapters on and off
LOCAL_OPTIONS: dict[str, Any] = {"max_kv_memory": None, "progress": False}  # these may differ between ranks


@dataclass(frozen=True)
class Snapshot:
    """A model that runs on the kernels, as it is at this moment and on this thread."""

    packed: PackedModel
    engine: Engine
    context: Context
    state: Hashable  # equal whenever the same tokens give the same KV
    weights: bytes
    shared_salt: bytes | None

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
        self._views: dict[Any, PackedModel | str] = {}
        self._state: Hashable = None
        self._epoch = 0
        self._lock = threading.RLock()
        self._last = threading.local()
        self._logged: set[tuple[str, str]] = set()

    def snapshot(self, weights: bytes | None = None, despite_hooks: bool = False) -> Snapshot | str:
        """Or the reason why the model cannot run on the kernels. Give `weights` if they were read a moment ago."""
        modules = fingerprint.walk(self.model)
        hook = self.world.any(foreign_hook(modules))
        if hook and not despite_hooks:
            return hook
        with self._lock:
            packed = self._views.get(fingerprint.structure(modules), hook) if hook else self._view(modules)
            if isinstance(packed, str):
                return f"this model is not on the paged kernels: {packed}"
            engine = self._engine_for(packed)
            weights = weights or fingerprint.weights_digest(modules)
            if any(self.world.gather(self._state != (packed, weights))):
                self._state = packed, weights
                self._epoch += 1
                engine.forget_weights()
                if self.world.size > 1:
                    engine.release()  # one rank may have done so alone
            autocast = autocast_state(dict.fromkeys(layer.spec.device.type for layer in packed.layers))
            salt = (
                hashlib.sha256(repr((self._epoch, autocast)).encode()).digest() if self.options.prefix_cache else None
            )
        return Snapshot(packed, engine, Context(packed, autocast), (packed, weights, autocast), weights, salt)

    def record(self, route: str, reason: str | None, backend: str | None) -> None:
        """Note the route of this thread's call, or refuse it if the options rule it out."""
        if route in ("cache", "stock") and self.options.kv_budget:
            raise UnsupportedError(f"kv_budget cannot be honoured on route {route!r}, as {reason}. Drop kv_budget")
        if route == "stock" and self.options.strict:
            raise UnsupportedError(f"this call needs route 'stock', as {reason}. Pass strict=False to allow that")
        self._last.call = {"route": route, "reason": reason, "backend": backend}
        if reason and (route, reason) not in self._logged:
            self._logged.add((route, reason))
            level = logging.INFO if route == self.options.route else logging.WARNING
            logger.log(level, "hf_paged: taking route %r, as %s", route, reason)

    def stats(self) -> Stats:
        in_use = self.gathered.blocks_in_use()
        for engine in list(self._engines):
            with engine.editing():
                in_use += engine.store.tables.num_in_use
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
        return_cached_memory()

    def _view(self, modules: list[Any]) -> PackedModel | str:
        key = fingerprint.structure(modules)
        if self.world.any(key not in self._views):
            with self.world.bounded():
                packed = probe(self.model, self.options, self.world)
            packed = self.world.any(packed if isinstance(packed, str) else None) or packed
            key = fingerprint.structure(modules)  # a first forward may leave attributes behind
            # A view of other modules would keep their weights alive.
            same = [(other, view) for other, view in self._views.items() if other[0] == key[0]]
            self._views = dict([*same[1 - MAX_VIEWS :], (key, packed)])
        return self._views[key]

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
