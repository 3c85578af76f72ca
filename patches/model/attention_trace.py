"""Learns a model's attention from one short forward: shapes, windows, shared KV, and anything we cannot do."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from hf_paged.errors import NotPageable
from hf_paged.kernels.interface import LayerSpec, Scoring
from hf_paged.kernels.reference import dense_attention
from hf_paged.patches.model.attention import MaskRule, attention_dtype
from hf_paged.patches.model.packed import AttentionCall

FAR = 1 << 17  # a window that is not declared is looked for up to this size
HONOURED = {"attention_mask", "dropout", "scaling", "softcap", "s_aux", "sliding_window", "is_causal"}
# Arguments of the forward that models pass on to an attention which has no use for them.
PASSED_THROUGH = {"position_ids", "cache_position", "use_cache", "return_dict", "logits_to_keep"}


@dataclass
class AttentionTrace:
    """An attention handler that runs dense attention on one sequence, and records each call in order."""

    applies_softcap: bool
    applies_dropout: bool  # in the calls that it records. Its own attention has none
    reads_masks: bool = True  # if not, as with FlashAttention, the model's own attention has only a declared window
    calls: list[AttentionCall] = field(default_factory=list)
    layers: list[tuple[LayerSpec, int | None]] = field(default_factory=list)  # each with its window
    limits: dict[int, str] = field(default_factory=dict)  # lengths past which we would differ from stock, and why
    embedded: tuple[tuple[Tensor, Tensor], ...] = ()  # as in a step of the engine
    _windows: dict[MaskRule, int | None] = field(default_factory=dict)
    _states: list[tuple[Tensor, Tensor]] = field(default_factory=list)

    def fresh(self) -> "AttentionTrace":
        """One for further forwards, that already knows these masks."""
        return AttentionTrace(self.applies_softcap, self.applies_dropout, self.reads_masks, _windows=self._windows)

    def attend(self, module: nn.Module, query: Tensor, key: Tensor, value: Tensor, arguments: dict[str, Any]) -> Tensor:
        if query.ndim != 4 or len(query) != 1 or not query.shape[2] == key.shape[2] == value.shape[2]:
            raise NotPageable("its attention sees more than the tokens of its input")
        if key.shape[1] != value.shape[1] or query.shape[1] % key.shape[1]:
            raise NotPageable("its key and value heads do not divide its query heads evenly")
        scoring = self._scoring(query, arguments)
        dtype = attention_dtype(value)
        sizes = query.shape[1], key.shape[1], key.shape[3], value.shape[3]
        spec = LayerSpec(*sizes, dtype, key.device, is_latent=query.shape[3] > key.shape[3])
        earlier = (i for i, (k, v) in enumerate(self._states) if k is key and v is value)
        layer = next((i for i in earlier if self.layers[i] == (spec, scoring.window)), len(self.layers))
        self.calls.append(AttentionCall(module, layer, layer == len(self.layers), scoring))
        if layer == len(self.layers):
            self.layers.append((spec, scoring.window))
            self._states.append((key, value))
        query, key, value = (states[0].transpose(0, 1).to(dtype).contiguous() for states in (query, key, value))
        return dense_attention(query, key, value, replace(scoring, dropout=0.0)).contiguous()

    def _scoring(self, query: Tensor, arguments: dict[str, Any]) -> Scoring:
        for name, value in arguments.items():
            if name not in HONOURED | PASSED_THROUGH and value is not None and value is not False:
                raise NotPageable(f"its attention takes the argument {name!r}")
        if any(isinstance(arguments.get(name), Tensor) for name in ("scaling", "softcap", "dropout", "sliding_window")):
            raise NotPageable("a setting of its attention is a tensor, which may change unseen", "Make that a number")
        if not isinstance(arguments["attention_mask"], MaskRule):
            raise NotPageable("it builds its own attention mask")
        rule = arguments["attention_mask"]
        if rule not in self._windows:
            self._windows[rule] = self._window(rule, query.device)
        window = self._windows[rule]
        declared = arguments.get("sliding_window") or None
        if declared != window and (declared or not self.reads_masks):
            self.limits[min(filter(None, (declared, window)))] = (
                "its mask and its attention disagree about the sliding window"
            )
        scale = query.shape[3] ** -0.5 if arguments["scaling"] is None else float(arguments["scaling"])
        softcap = arguments.get("softcap") if self.applies_softcap else None
        dropout = float(arguments["dropout"] or 0.0) if self.applies_dropout else 0.0
        return Scoring(scale, window, softcap, arguments.get("s_aux"), dropout)

    def _window(self, rule: MaskRule, device: torch.device) -> int | None:
        """Tell a causal, a sliding and a chunked mask apart, by asking about places near and far."""
        zero = torch.zeros(1, dtype=torch.long, device=device)

        def allows(query: Tensor, key: Tensor) -> Tensor:
            with _RepeatingTheLastToken():
                return rule.allows(zero, zero, query, key)

        size = rule.local_size or int(allows(zero + FAR - 1, torch.arange(FAR, device=device)).sum())
        places = torch.tensor(sorted({max(0, size * n + d) for n in range(3) for d in range(-2, 3)}), device=device)
        query, key = places[:, None], places[None, :]
        allowed, causal = allows(query, key), key <= query
        if (allowed == causal).all():
            return None
        if (allowed == causal & (query - key < size)).all():
            return size
        if (allowed == causal & (query // size == key // size)).all():
            self.limits[size] = "it attends in chunks"
            return None
        raise NotPageable("its attention mask is neither causal nor a sliding window")


class _RepeatingTheLastToken(TorchFunctionMode):
    """Some mask rules look tokens up, to see if they are part of an image. This lets us ask past our short input."""

    def __torch_function__(self, func: Callable[..., Any], types: object, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.__getitem__ and isinstance(args[1], tuple) and all(map(torch.is_tensor, args[1])):
            args = (
                args[0],
                tuple(index.clamp(max=size - 1) for index, size in zip(args[1], args[0].shape, strict=False)),
            )
        return func(*args, **(kwargs or {}))
