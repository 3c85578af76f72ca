"""`ModelGuard`: the one place that notices a change of a model."""

import threading

from transformers import PreTrainedModel

from hf_paged.engine.ranks import World
from hf_paged.engine.sharing import Values
from hf_paged.errors import Refusal
from hf_paged.fork import call_after_fork
from hf_paged.options import Options
from hf_paged.patches.guard.structure import Depth, ProbeResult, ProbeResults
from hf_paged.patches.guard.weights import Weights
from hf_paged.patches.model.packed import PackedModel


class ModelGuard:
    """Keeps three counters, each of which stays the same for as long as its part of the model does.

    - `structure`: the modules, their settings and their code. A program is right for one structure.
    - `PackedModel.addresses()`: where the weights lie. A CUDA graph is right for one set of addresses.
    - `values`: every byte of the weights. KV is right for one set of values. It also moves with the other two.

    `check` sees all that can be seen without reading the weights. `read_values` reads them, and only KV that outlives
    its call needs that, since the kernels read the live weights.
    """

    def __init__(self, model: PreTrainedModel, options: Options, world: World) -> None:
        self.probes, self._world = ProbeResults(model, options, world), world
        self.structure = self.values = 0
        self.num_passes = 0  # over the weights
        self.is_private = False  # if nobody else holds the model, so that nobody can edit it
        self._num_bytes = 0
        self._current: ProbeResult | None = None
        self._seen: object = None  # addresses and versions
        self._is_distrusted = False
        self._checksum: object = None  # of the current `values`, once a pass has been taken
        self._renew_lock()
        call_after_fork(self._renew_lock)

    def _renew_lock(self) -> None:
        self._lock = threading.RLock()  # a step takes it, so its holder must not wait for the engine

    @property
    def pass_bytes(self) -> int:
        return 0 if self.is_private else self._num_bytes

    @property
    def has_foreign_code(self) -> bool:
        return self._current is not None and self._current.trial_logits is not None

    def check(self, depth: Depth, despite_hooks: bool = False) -> PackedModel | Refusal:
        """Return the model as it runs on the kernels now. Its caller keeps other checks out."""
        result = self.probes.current(depth, despite_hooks)
        if isinstance(result, Refusal):
            return result
        if isinstance(packed := result.outcome, Refusal):
            return packed
        weights = Weights(result.model, result.code)
        seen = packed.address_watch.read(weights.addresses()), weights.versions()
        with self._lock:
            if self._world.any(result is not self._current or self._is_distrusted):
                self.structure, self._seen = self.structure + 1, None
                self._num_bytes = sum(tensor.numel() * tensor.itemsize for tensor in weights.tensors)
            if self._world.any(seen != self._seen):
                self._start_new_values()
            self._current, self._seen, self._is_distrusted = result, seen, False
        return packed

    def read_values(self, after_passes: int | None = None) -> Values:
        """Take a pass over the weights. One will do that has raised `num_passes` past `after_passes`."""
        with self._lock:
            is_read = self._checksum is not None and after_passes not in (None, self.num_passes)
            if not is_read and not self.is_private and self._current is not None:
                weights = Weights(self._current.model, self._current.code)
                sums = weights.checksum(), self.has_foreign_code and weights.unlisted_checksum()
                checksum = object() if None in sums else sums  # what cannot be read counts as changed each time
                if self._world.any(self._checksum not in (None, checksum)):
                    self._start_new_values()
                self._checksum = checksum
                self.num_passes += 1
            return Values(self.values, self._checksum)

    def distrust(self) -> None:
        """Have the next check count as a change, so that no KV from before it is found."""
        self._is_distrusted = True

    def _start_new_values(self) -> None:
        self.values += 1
        self._checksum = None
