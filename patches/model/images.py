"""Turns a call's images into the embeddings of its rows, with the model's own code.

The vision tower runs on one image at a time, and once for each distinct one. Then the model's forward runs on each row
as far as its decoder. What arrives there tells whether the kernels can do the rest.
"""

import hashlib
import inspect
from collections import OrderedDict
from collections.abc import Iterator
from itertools import chain
from typing import Any, NamedTuple, NoReturn
from weakref import WeakValueDictionary

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves
from transformers import PreTrainedModel
from transformers.modeling_outputs import BaseModelOutputWithPooling

from hf_paged.core.blocks import SlidingWindow
from hf_paged.engine.media import Embeddings
from hf_paged.errors import NotPageable, is_out_of_memory
from hf_paged.patches.compat import deepstack_depth
from hf_paged.patches.model.attention_trace import PASSED_THROUGH
from hf_paged.patches.model.packed import PackedModel
from hf_paged.patches.model.tokens import input_device
from hf_paged.patches.model.view import make_view

MAX_KEPT_BYTES = 256 << 20  # of features, from one call of a job to the next
FEATURES = ("pooler_output", "deepstack_features")  # the fields of a tower's output that reach the decoder
DECODER_ARGUMENTS = {"inputs_embeds", "attention_mask", "visual_pos_masks", "deepstack_visual_embeds", *PASSED_THROUGH}
MISFIT = "its images do not fit the rows' image tokens one by one", "Pass what the processor returns, unchanged"


class Unfit(NotPageable):
    """This call's images cannot be taken apart, which says nothing of other calls."""


class _Image(NamedTuple):
    digest: bytes
    features: Any

    @property
    def num_tokens(self) -> int:
        return sum(tensor.shape[:-1].numel() for tensor in tree_leaves(self.features.pooler_output))


class _ReachedDecoder(Exception):
    def __init__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.arguments = {**{f"argument {place}": value for place, value in enumerate(args)}, **kwargs}


def image_arguments(model: PreTrainedModel, arguments: dict[str, Any]) -> set[str]:
    """Name the arguments of a call that are for its vision tower, if it has images."""
    tower = getattr(model.base_model, "get_image_features", None)
    names = set(inspect.signature(tower).parameters) & arguments.keys() if tower else set()
    return names if "pixel_values" in names and isinstance(arguments["pixel_values"], Tensor) else set()


class ImageEncoder:
    """For one call, or for the calls of a job while the model stays as it is."""

    def __init__(self, model: PreTrainedModel, packed: PackedModel) -> None:
        self.model, self.packed = model, packed
        self._features: OrderedDict[bytes, Any] = OrderedDict()
        self._embeddings: WeakValueDictionary[bytes, Embeddings] = WeakValueDictionary()
        self._view = make_view(model, None)
        self._view.get_decoder().forward = _stop

    def encode(self, images: dict[str, Any], rows: list[dict[str, Tensor]]) -> list[tuple[Tensor, Embeddings] | None]:
        """Given each row's arguments, return where it has image tokens, and their embeddings."""
        try:
            return list(self._encode(images, rows))
        except NotPageable:
            raise
        except Exception as error:
            if is_out_of_memory(error):
                raise
            raise Unfit(*MISFIT) from error
        finally:
            sizes = [sum(leaf.nbytes for leaf in tree_leaves(features)) for features in self._features.values()]
            while sum(sizes) > MAX_KEPT_BYTES:
                del sizes[0], self._features[next(iter(self._features))]

    def _encode(
        self, images: dict[str, Any], rows: list[dict[str, Tensor]]
    ) -> Iterator[tuple[Tensor, Embeddings] | None]:
        encoded = map(self._run_tower, _each_image(images))
        for row in rows:
            is_image, own = row["input_ids"][0] == self.model.config.image_token_id, list[_Image]()
            while (missing := int(is_image.sum()) - sum(image.num_tokens for image in own)) > 0:
                own.append(next(encoded))
            if missing:
                raise Unfit(*MISFIT)
            yield (is_image, self._embed(row, is_image, own, images["pixel_values"][:1])) if own else None
        if next(encoded, None):
            raise Unfit(*MISFIT)

    def _run_tower(self, arguments: dict[str, Any]) -> _Image:
        content = hashlib.sha256()
        for name, value in sorted(arguments.items()):
            is_tensor = isinstance(value, Tensor)
            content.update(repr((name, value.shape, value.dtype) if is_tensor else (name, value)).encode())
            content.update(value.contiguous().cpu().flatten().view(torch.uint8).numpy().data if is_tensor else b"")
        if (digest := content.digest()) not in self._features:
            output = self.model.base_model.get_image_features(**self._on_device(arguments), return_dict=True)
            # Some towers add `pooler_output` to a class that has no such field.
            kind: Any = type(output) if "pooler_output" in output else BaseModelOutputWithPooling
            fields = {name: getattr(output, name, None) for name in FEATURES}
            self._features[digest] = kind(**{name: value for name, value in fields.items() if value is not None})
        self._features.move_to_end(digest)
        return _Image(digest, self._features[digest])

    def _embed(self, row: dict[str, Tensor], is_image: Tensor, images: list[_Image], pixels: Tensor) -> Embeddings:
        row, features = self._on_device(row), _joined([image.features for image in images])
        self._view.base_model.get_image_features = lambda *_, **__: features
        try:
            self._view(**row, pixel_values=pixels, use_cache=False)
        except _ReachedDecoder as reached:
            arguments = reached.arguments
        else:
            raise NotPageable("its images do not go through its decoder")
        is_image = is_image.to(arguments["inputs_embeds"].device)
        self._check(arguments, row, is_image)
        deeper = arguments.get("deepstack_visual_embeds") or ()
        vectors = torch.stack([arguments["inputs_embeds"][0, is_image], *deeper])
        key = b"".join(image.digest for image in images)
        known = self._embeddings.get(key)
        if known is None or not torch.equal(known.vectors, vectors):
            known = self._embeddings[key] = Embeddings(vectors)
        return known

    def _check(self, arguments: dict[str, Any], row: dict[str, Tensor], is_image: Tensor) -> None:
        """All that the decoder is given must be as for text, but for the embeddings of the image tokens."""
        masks = arguments.get("attention_mask")
        for mask in masks.values() if isinstance(masks, dict) else [masks]:
            if mask is not None and not self._is_causal(mask):
                raise NotPageable("its image tokens attend in both directions")
        for name, value in arguments.items():
            if name not in DECODER_ARGUMENTS and value is not None and value is not False:
                raise NotPageable(f"with images its decoder takes the argument {name!r}")
        embeddings, places = arguments["inputs_embeds"][0], arguments.get("visual_pos_masks")
        text = self.model.get_input_embeddings()(row["input_ids"].masked_fill(is_image.to(row["input_ids"].device), 0))
        is_plain = torch.equal(embeddings[~is_image], text[0].to(embeddings.device)[~is_image])
        if not is_plain or (places is not None and not torch.equal(places[0], is_image)):
            raise NotPageable("with images it changes the embeddings of other tokens too")
        if len(arguments.get("deepstack_visual_embeds") or ()) != deepstack_depth(self.model):
            raise NotPageable("its config does not tell which layers get features of an image")
        positions = arguments.get("position_ids")
        if positions is not None and not torch.equal(positions.to(row["position_ids"].device), row["position_ids"]):
            raise NotPageable("with images it numbers its tokens within its forward")

    def _is_causal(self, mask: Any) -> bool:
        if not isinstance(mask, Tensor) or mask.ndim == 2:
            return isinstance(mask, Tensor) and bool(mask.all())
        allowed = mask if mask.dtype == torch.bool else mask == 0
        causal = torch.ones_like(allowed).tril()
        windows = {layer.kind.size for layer in self.packed.layers if isinstance(layer.kind, SlidingWindow)}
        return any(torch.equal(allowed, each) for each in (causal, *(causal.triu(1 - size) for size in windows)))

    def _on_device(self, arguments: dict[str, Any]) -> dict[str, Any]:
        device = input_device(self.model)
        return {name: value.to(device) if isinstance(value, Tensor) else value for name, value in arguments.items()}


def _stop(*args: Any, **kwargs: Any) -> NoReturn:
    raise _ReachedDecoder(args, kwargs)


def _each_image(arguments: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """Processors lay images out in three ways: as runs of patches, as padded rows of tiles, or one to an entry."""
    pixels, grids = arguments["pixel_values"], arguments.get("image_grid_thw")
    tensors = {name: value for name, value in arguments.items() if isinstance(value, Tensor)}
    if grids is not None:
        parts = {name: tensor.split(1) for name, tensor in tensors.items() if tensor is not pixels}
        parts["pixel_values"] = pixels.split(grids.prod(-1).tolist())
    elif pixels.ndim == 5 and "image_sizes" not in arguments:
        real = pixels.flatten(2).any(2).nonzero().tolist()
        parts = {name: tuple(tensor[row, tile][None, None] for row, tile in real) for name, tensor in tensors.items()}
    else:
        parts = {name: tensor.split(1) for name, tensor in tensors.items()}
    for values in zip(*parts.values(), strict=True):
        yield arguments | dict(zip(parts, values, strict=True))


def _joined(outputs: list[Any]) -> Any:
    """The output of the tower for several images, from that for each."""

    def join(parts: list[Any]) -> Any:
        return torch.cat(parts) if isinstance(parts[0], Tensor) else list(chain.from_iterable(parts))

    fields = {"pooler_output": join([output.pooler_output for output in outputs])}
    if "deepstack_features" in outputs[0]:
        by_depth = zip(*(output.deepstack_features for output in outputs), strict=True)
        fields["deepstack_features"] = [join(list(parts)) for parts in by_depth]
    return type(outputs[0])(**fields)
