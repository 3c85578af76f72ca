"""`PagedCache`: a Transformers cache whose KV lives in the pool.

It is in one of two states. *In place*, each row is a sequence of the engine, and the paged kernel reads it. *Gathered*,
each layer hands padded tensors to the model's own attention. The first forward that needs the second switches it over,
by running its tokens through the model once more.
"""

import copy
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

from hf_paged.engine.gathered import GatheredRows
from hf_paged.engine.rows import Rows
from hf_paged.errors import PagedError, UnsupportedError
from hf_paged.patches.cache_layer import PagedLayer, cropped_length, row_numbers
from hf_paged.patches.compat import CACHE
from hf_paged.patches.fingerprint import Fingerprint
from hf_paged.patches.inputs import check_rows, padded_positions, unpad
from hf_paged.patches.lookup import require_runtime
from hf_paged.patches.runtime import Runtime, Snapshot
from hf_paged.patches.view import without_hooks

USED = "the cache has been used by the model's own attention. Start a new cache to use the kernels again"
STALE = (
    "this cache has to recompute its KV, but the model's weights, adapters, hooks or autocast state have changed since "
    "it was filled. Start a new cache, or use a DynamicCache to carry KV across such a change"
)


class PagedCache(DynamicCache):
    """A cache for `generate` and for hand-written loops on an enabled model. Its blocks are freed with it."""

    def __init__(self, model: Any) -> None:
        self._runtime = model if isinstance(model, Runtime) else require_runtime(model)
        super().__init__(config=self._runtime.model.config.get_text_config(decoder=True))
        owner = object()
        for index, layer in enumerate(self.layers):
            if type(layer) in (DynamicLayer, DynamicSlidingWindowLayer):
                rows = GatheredRows(self._runtime.gathered, owner, index, getattr(layer, "sliding_window", None))
                self.layers[index] = PagedLayer(self, rows)
        self._rows: Rows | None = None
        self._mask = torch.empty(0, 0, dtype=torch.bool, device="cpu")  # the columns that are tokens, while in place
        self._state: Any = None  # of the model that filled it; STALE once that was more than one
        self._weights: Fingerprint | None = None  # within `generate`: as they were at its start
        self._gathers_for: str | None = None  # why it takes route `cache`, once it does

    # What DynamicCache does

    def crop(self, tokens_to_remove: int) -> None:
        if self._rows is None:
            return super().crop(tokens_to_remove)
        self._set_mask(self._mask[:, : cropped_length(self._mask.shape[1], tokens_to_remove)])
        self._rows.truncate(self._mask.sum(1).tolist())
        if not self._mask.shape[1]:
            self.reset()

    def reorder_cache(self, beam_idx: Tensor) -> None:
        if self._rows is None:
            return super().reorder_cache(beam_idx)
        self.batch_select_indices(beam_idx)

    def batch_repeat_interleave(self, repeats: int) -> None:
        if self._rows is None:
            return super().batch_repeat_interleave(repeats)
        self.batch_select_indices(torch.arange(len(self._mask)).repeat_interleave(repeats))

    def batch_select_indices(self, indices: Any) -> None:
        if self._rows is None:
            return super().batch_select_indices(indices)
        rows = row_numbers(len(self._mask), indices)
        self._rows.select(rows)
        self._set_mask(self._mask[rows])

    def reset(self) -> None:
        if self._rows is not None:
            self._rows.close()
        self._rows = self._state = self._gathers_for = None
        self._set_mask(self._mask[:0, :0])
        super().reset()
        self._runtime.gathered.shrink()

    def __deepcopy__(self, memo: dict[int, Any]) -> "PagedCache":
        twin, owner = object.__new__(type(self)), object()
        twin.__dict__.update(vars(self), _weights=None)
        twin.layers = [
            layer.fork(twin, owner) if isinstance(layer, PagedLayer) else copy.deepcopy(layer, memo)
            for layer in self.layers
        ]
        twin._rows = self._rows and self._rows.copy()
        return twin

    def __reduce_ex__(self, protocol: Any) -> Any:
        """It pickles as the `DynamicCache` with the same content."""
        source = copy.deepcopy(self)
        plain = DynamicCache(config=self._runtime.model.config.get_text_config(decoder=True))
        for index, layer in enumerate(source.layers):
            if not isinstance(layer, PagedLayer):
                plain.layers[index] = layer
            elif layer.get_seq_length():
                plain.layers[index].update(layer.keys, layer.values)
                if layer.is_sliding:
                    plain.layers[index].cumulative_length = layer.get_seq_length()
        return DynamicCache, (), vars(plain)

    # In place

    def _why_gathered(self) -> str | None:
        used = self._rows is None and any(isinstance(each, PagedLayer) and each.is_initialized for each in self.layers)
        return self._gathers_for or (USED if used else None)

    def _adopt(self, snapshot: Snapshot, tokens: list[list[int]], mask: Tensor) -> None:
        """Stand for these tokens. They are computed, mostly from the prefix cache, if the cache is ever used."""
        self._rows = Rows.of(snapshot.engine, snapshot.context, [snapshot.salt() for _ in tokens], tokens)
        self._state = snapshot.state
        self._set_mask(mask)

    def _extend(self, snapshot: Snapshot, input_ids: Tensor, mask: Tensor, num_kept: int) -> Tensor:
        """Add columns, and return the logits of the last `num_kept`. Those of padding are zero."""
        past = self._mask.shape[1]
        tokens = unpad(input_ids, mask[:, past:])
        check_rows(snapshot, tokens, mask.sum(1).tolist())
        if self._rows is None:
            rows = Rows.of(snapshot.engine, snapshot.context, [snapshot.salt() for _ in tokens], [[] for _ in tokens])
        else:
            rows, lengths = self._rows, self._mask.sum(1).tolist()
            if [len(sequence.tokens) for sequence in rows.sequences] != lengths:  # a forward was interrupted
                rows.truncate(lengths)
            if self._state != snapshot.state:
                self._state = STALE
                rows.keep_exact(PagedError(STALE))
        kept = mask[:, -num_kept:]
        # Within `generate` the model is checked once, and after the prompt the user's callbacks run, and may edit it.
        is_checked = snapshot.is_certain if self._weights is None else input_ids.shape[1] > 1
        extended = rows.extend(snapshot.context, tokens, kept.sum(1).tolist(), publishes=is_checked)
        results = [logits for logits in extended if logits is not None]
        self._rows, self._state = rows, self._state or snapshot.state
        self._set_mask(mask)
        logits = torch.cat(results)
        if kept.all():
            return logits.view(*kept.shape, -1)
        return logits.new_zeros(*kept.shape, logits.shape[1]).index_put_((kept.to(logits.device),), logits)

    def _set_mask(self, mask: Tensor) -> None:
        self._mask = mask
        for layer in self.layers:
            if isinstance(layer, PagedLayer):
                layer.length_in_place, layer.is_initialized = mask.shape[1], bool(mask.shape[1])

    def _start_gathering(self) -> None:
        rows, mask, model = self._rows, self._mask, self._runtime.model
        if rows is None:
            return
        if self._runtime.options.kv_budget:
            raise UnsupportedError("under kv_budget, a cache has no padded keys and values to give. Drop kv_budget")
        snapshot = self._runtime.snapshot(despite_hooks=True)
        if isinstance(snapshot, str) or snapshot.state != self._state:
            raise PagedError(STALE)
        input_ids = torch.zeros(mask.shape, dtype=torch.long, device="cpu")
        input_ids[mask] = torch.tensor(
            [token for sequence in rows.sequences for token in sequence.tokens], device="cpu"
        )
        inputs = {"input_ids": input_ids, "attention_mask": mask.long(), "position_ids": padded_positions(mask)}
        last_only = {"logits_to_keep": 1} if snapshot.packed.selects_logits else {}
        reason = self._gathers_for or "the cache's tensors were read. Start a new cache to use the kernels again"
        self.reset()
        self._gathers_for = reason
        try:
            with torch.no_grad():
                device = snapshot.packed.layers[0].spec.device
                inputs = {name: tensor.to(device) for name, tensor in inputs.items()}
                without_hooks(model)(**inputs, **last_only, **{CACHE: self}, use_cache=True)
        except BaseException:
            self.reset()
            self._adopt(snapshot, unpad(input_ids, mask), mask)
            raise
