"""`PagedCache`: a Transformers cache whose KV lives in the pool.

It is in one of three states. *In place*, each row is a sequence of the engine, and the paged kernel reads it.
*Gathered*, each layer hands padded tensors to the model's own attention. The first forward that needs that switches it
over, by running its tokens through the model once more. *Handed over*, what the model's own forward has left in the
layers lies in a pool of its own, for decoding with hooks. It can be copied back at any time.
"""

import copy
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache, PreTrainedModel
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

from hf_paged.engine.forced_rows import ForcedRows
from hf_paged.engine.memory.gathered import GatheredRows
from hf_paged.errors import PagedError, Refusal, UnsupportedError
from hf_paged.patches.cache import handover
from hf_paged.patches.cache.layer import PagedLayer, cropped_length, row_numbers
from hf_paged.patches.cache.state_layer import StateLayer
from hf_paged.patches.compat import STATE_LAYERS, cache_argument
from hf_paged.patches.model.padding import padded_positions, unpad
from hf_paged.patches.model.view import without_hooks
from hf_paged.patches.runtime import ModelState, PreparedModel, Runtime, require_runtime

STALE = (
    "this cache has to recompute its KV, but the model's weights, adapters, hooks or autocast state have changed since "
    "it was filled. Start a new cache, or use a DynamicCache to carry KV across such a change"
)


class PagedCache(DynamicCache):
    """A cache for `generate` and for hand-written loops on an enabled model. Its blocks are freed with it."""

    def __init__(self, model: PreTrainedModel) -> None:
        self._runtime = model if isinstance(model, Runtime) else require_runtime(model)
        super().__init__(config=self._runtime.model.config.get_text_config(decoder=True))
        owner = object()
        for index, layer in enumerate(self.layers):
            if type(layer) in (DynamicLayer, DynamicSlidingWindowLayer):
                rows = GatheredRows(self._runtime.gathered, owner, index, getattr(layer, "sliding_window", None))
                self.layers[index] = PagedLayer(self, rows)
            elif type(layer).__name__ in STATE_LAYERS:
                self.layers[index] = StateLayer.of(layer, self)
        self._rows: ForcedRows | None = None
        self._handover: handover.Handover | None = None
        self._hooked_for: str | None = None  # why it decodes in stock's shapes, once it does
        self._mask = torch.empty(0, 0, dtype=torch.bool, device="cpu")  # the columns that are tokens, while in place
        self._state: ModelState | None = None  # of the model that filled it; None once that was more than one
        self._in_generate: PreparedModel | None = None  # on route `lockstep`: the model as the call found it
        self._gathers_for: str | None = None  # why it takes route `cache`, once it does

    # What DynamicCache does

    @property
    def is_compileable(self) -> bool:
        """Or else `generate` would compile a model with no attention on a GPU, as it does for any other subclass."""
        return False

    def crop(self, tokens_to_remove: int) -> None:
        self._take_back()
        if self._rows is None:
            return super().crop(tokens_to_remove)
        self._set_mask(self._mask[:, : cropped_length(self._mask.shape[1], tokens_to_remove)])
        self._rows.truncate(self._mask.sum(1).tolist())
        if not self._mask.shape[1]:
            self.reset()

    def reorder_cache(self, beam_idx: Tensor) -> None:
        if self._rows is None and self._handover is None:
            return super().reorder_cache(beam_idx)
        self.batch_select_indices(beam_idx)

    def batch_repeat_interleave(self, repeats: int) -> None:
        if not (count := self._num_rows_with_state()):
            return super().batch_repeat_interleave(repeats)
        self.batch_select_indices(torch.arange(count).repeat_interleave(repeats))

    def batch_select_indices(self, indices: Any) -> None:
        owner = self._handover.rows if self._handover else self._rows
        if owner is None and (count := self._num_rows_with_state()):  # recurrent layers can only reorder
            return super().reorder_cache(torch.tensor(row_numbers(count, indices)))
        if owner is None:
            return super().batch_select_indices(indices)
        rows = row_numbers(len(self._mask), indices)
        owner.select(rows)
        self._set_mask(self._mask[rows])

    def reset(self) -> None:
        if self._rows is not None:
            self._rows.close()
        self._rows = self._state = self._gathers_for = self._handover = self._hooked_for = None
        self._set_mask(self._mask[:0, :0])
        super().reset()
        if any(isinstance(layer, StateLayer) for layer in self.layers):  # theirs keep the batch's size, and its graph
            fresh = DynamicCache(config=self._runtime.model.config.get_text_config(decoder=True)).layers
            for layer, new in zip(self.layers, fresh, strict=True):
                vars(layer).update(vars(new) if isinstance(layer, StateLayer) else {})
        self._runtime.gathered.shrink()

    def __deepcopy__(self, memo: dict[int, Any]) -> "PagedCache":
        self._take_back()
        clone, owner = object.__new__(type(self)), object()
        clone.__dict__.update(vars(self), _in_generate=None)
        clone.layers = []
        for layer in self.layers:
            if isinstance(layer, StateLayer):
                clone.layers.append(StateLayer.of(layer.stock(), clone))
                clone.layers[-1].hold(layer.length_in_place)
            else:
                is_paged = isinstance(layer, PagedLayer)
                clone.layers.append(layer.fork(clone, owner) if is_paged else copy.deepcopy(layer, memo))
        clone._rows = self._rows and self._rows.copy()
        return clone

    def __reduce_ex__(self, protocol: Any) -> Any:
        """It pickles as the `DynamicCache` with the same content."""
        source = copy.deepcopy(self)
        source._start_gathering()
        plain = DynamicCache(config=self._runtime.model.config.get_text_config(decoder=True))
        for index, layer in enumerate(source.layers):
            if not isinstance(layer, PagedLayer):
                plain.layers[index] = layer.stock() if isinstance(layer, StateLayer) else layer
            elif layer.get_seq_length():
                plain.layers[index].update(layer.keys, layer.values)
                if layer.is_sliding:
                    plain.layers[index].cumulative_length = layer.get_seq_length()
        return DynamicCache, (), vars(plain)

    def _num_rows_with_state(self) -> int:
        """In the engine, or in recurrent layers."""
        if self._rows is not None or self._handover is not None:
            return len(self._mask)
        layers = [layer for layer in self.layers if isinstance(layer, StateLayer)]
        states = (
            state for layer in layers for state in (*layer.conv_states.values(), *layer.recurrent_states.values())
        )
        return next((len(state) for state in states if state is not None), 0)

    # In place

    def _adopt(self, prepared: PreparedModel, tokens: list[list[int]], mask: Tensor) -> ForcedRows:
        """Hold these tokens without their KV. It is computed, mostly from the prefix cache, if the cache is used."""
        self._state = prepared.read_state()
        self._rows = ForcedRows.of(prepared.engine, prepared.salt_for(self._state.values), tokens)
        self._set_mask(mask)
        return self._rows

    def _set_mask(self, mask: Tensor) -> None:
        self._mask = mask
        for layer in self.layers:
            if isinstance(layer, PagedLayer):
                layer.length_in_place, layer.is_initialized = mask.shape[1], bool(mask.shape[1])
            elif isinstance(layer, StateLayer):
                layer.hold(mask.shape[1])

    def _take_back(self) -> None:
        if (own := self._handover) is not None:
            content, length = handover.read_back(own, self._mask), self._mask.shape[1]
            self._handover = None
            self._set_mask(self._mask[:0, :0])
            handover.give_back(self, own, content, length)

    def _start_gathering(self) -> None:
        self._take_back()
        rows, mask, model = self._rows, self._mask, self._runtime.model
        if rows is None:
            return
        if option := self._runtime.options.lossy:
            raise UnsupportedError(
                f"under {option}, a cache has no padded keys and values to read or pickle. Drop it, or {option}"
            )
        prepared = self._runtime.prepare(despite_hooks=True)
        if isinstance(prepared, Refusal) or prepared.read_state() != self._state:
            raise PagedError(STALE)
        input_ids = torch.zeros(mask.shape, dtype=torch.long, device="cpu")
        input_ids[mask] = torch.tensor(
            [token for sequence in rows.sequences for token in sequence.tokens], device="cpu"
        )
        inputs = {"input_ids": input_ids, "attention_mask": mask.long()}
        inputs |= {"position_ids": padded_positions(mask)} if prepared.packed.takes_positions else {}
        last_only = {"logits_to_keep": 1} if prepared.packed.selects_logits else {}
        reason = self._gathers_for or "the cache's tensors were read. Start a new cache to use the kernels again"
        self.reset()
        self._gathers_for = reason
        try:
            with torch.no_grad():
                device = prepared.packed.layers[0].spec.device
                inputs = {name: tensor.to(device) for name, tensor in inputs.items()}
                without_hooks(model)(**inputs, **last_only, **{cache_argument(model): self}, use_cache=True)
        except BaseException:
            self.reset()
            self._adopt(prepared, unpad(input_ids, mask), mask)
            raise
