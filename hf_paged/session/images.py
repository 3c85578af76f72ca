"""Prompts with images, and what a processor makes of them."""

import io
import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from transformers import ProcessorMixin
from transformers.image_utils import load_image

from hf_paged.session.prompts import Chat, Prompt, as_list, image_part, template_settings

SOURCES = ("image", "url", "path", "base64", "image_url")  # the keys under which a part of a message has its image
URL_SECONDS = 30.0


@dataclass(frozen=True)
class ImagePrompt:
    """It is processed when its turn comes, as an image's pixels take a hundred times the memory of its file."""

    prompt: Prompt  # a chat's image parts are bare
    sources: list[Any]
    where: str
    processor: ProcessorMixin
    chat_template_kwargs: Mapping[str, Any]
    dtype: torch.dtype

    def check(self) -> None:
        """Read each image that needs no download, so that a bad one is found before any work is done."""
        for number, source in enumerate(self.sources):
            if not (isinstance(source, str) and source.startswith(("http://", "https://"))):
                self._read(number)

    def inputs(self, device: torch.device | str = "cpu") -> dict[str, Any]:
        images = [self._read(number) for number in range(len(self.sources))]
        try:
            if isinstance(self.prompt, str):
                inputs = self.processor(text=self.prompt, images=images, return_tensors="pt")
            else:
                settings = template_settings(self.prompt, self.chat_template_kwargs) | {"return_tensors": "pt"}
                inputs = self.processor.apply_chat_template(_filled(self.prompt, images), **settings)
        except Exception as error:
            raise ValueError(f"{self.where} cannot be processed: {error}") from error
        return dict(inputs.to(device=device, dtype=self.dtype))

    def _read(self, number: int) -> Any:
        from PIL import Image  # which only users of images need

        source = self.sources[number]
        try:
            return load_image(Image.open(io.BytesIO(source)) if isinstance(source, bytes) else source, URL_SECONDS)
        except Exception as error:
            name = f"{source!r:.80}" if isinstance(source, str) else type(source).__name__
            is_path = isinstance(source, str) and "." in source[-6:] and ":" not in source[2:]
            cause = "there is no such file" if is_path and not os.path.isfile(source) else f"{error!s:.200}"
            raise ValueError(
                f"image {number} of {self.where} ({name}) cannot be read: {cause}. Give a PIL image, the path of an "
                "image file, its bytes or a URL, or filter such rows out"
            ) from error


def take_images(prompt: Prompt, column: Any, where: str) -> tuple[Prompt, list[Any]]:
    """Return a prompt with bare image parts, and its images in their order.

    Those of `column`, which is one image or a list, fill the bare parts. With none of those, they lead the first
    message of the user.
    """
    column = [] if column is None else column if isinstance(column := _listed(column), list) else [column]
    if isinstance(prompt, str):
        return prompt, list(map(_source, column))
    chat = [message | {"content": as_parts(message.get("content"))} for message in prompt]
    parts = [part for message in chat for part in message["content"] if part["type"] == "image"]
    num_bare = sum("image" not in part for part in parts)
    if column and not num_bare:
        first = next((message for message in chat if message["role"] == "user"), chat[0])
        first["content"][:0] = [{"type": "image"} for _ in column]
        return take_images(chat, column, where)
    if num_bare != len(column):
        raise ValueError(
            f"{where} has {num_bare} image parts with no image in them, and {len(column)} images beside it. Put each "
            "image in its part, or in the column that image_column names"
        )
    left = iter(column)
    sources = [_source(part.pop("image") if "image" in part else next(left)) for part in parts]
    return (chat if sources else prompt), sources


def as_parts(content: Any) -> list[dict[str, Any]]:
    """The templates of vision-language models want a list of parts, and some silently drop a plain string."""
    parts = []
    for part in [] if content is None else content if isinstance(content, list) else [content]:
        if isinstance(part, Mapping):  # Arrow gives every part the keys of all the others, as None
            part = {key: value for key, value in part.items() if value is not None}
        if not image_part(part):
            parts.append({"type": "text", **part} if isinstance(part, Mapping) else {"type": "text", "text": str(part)})
            continue
        sources = [part[key] for key in SOURCES if key in part] if isinstance(part, Mapping) else [part]
        parts.append({"type": "image"} | ({"image": sources[0]} if sources else {}))
    return parts


def _listed(column: Any) -> Any:
    return column if hasattr(column, "getbands") else as_list(column)


def _source(image: Any) -> Any:
    """`datasets` stores an image as its bytes or its path, and OpenAI's messages as a URL."""
    if isinstance(image, Mapping):
        image = image.get("bytes") or image.get("path") or image.get("url")
    return os.fspath(image) if isinstance(image, os.PathLike) else image


def _filled(chat: Chat, images: list[Any]) -> Chat:
    left = iter(images)
    return [
        message | {"content": [p | {"image": next(left)} if p["type"] == "image" else p for p in message["content"]]}
        for message in chat
    ]
