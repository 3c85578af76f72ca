"""Opens a request's images, and finds what the processor would make of them before it does."""

import base64
import functools
import io
import re
from typing import Any

from hf_paged.server.protocol import ApiError

MAX_IMAGES = 16
MAX_PIXELS = 1 << 24  # of all the images of a request
MAX_ASPECT = 50  # a processor may scale the shorter side up, and the longer one with it
MAX_VALUES = 1 << 25  # that the processor makes of all the images of a request
FORMATS = ("PNG", "JPEG", "WEBP", "GIF")  # Pillow reads some others by running a program
DATA_URL = re.compile(r"data:[\w/+.-]*;base64,")


def open_images(urls: list[str]) -> list[Any]:
    """Only their headers are read. No later code is given a string that it might take for a path or a URL."""
    if len(urls) > MAX_IMAGES:
        raise ApiError(f"there are {len(urls)} images, and the limit is {MAX_IMAGES}", "messages")
    images = list(map(_open, urls))
    if (pixels := sum(image.width * image.height for image in images)) > MAX_PIXELS:
        raise ApiError(f"the images have {pixels:,} pixels, and the limit is {MAX_PIXELS:,}: shrink them", "messages")
    if size := next((image.size for image in images if max(image.size) > MAX_ASPECT * min(image.size)), None):
        message = f"an image has {size[0]:,} by {size[1]:,} pixels, and one side may be {MAX_ASPECT} times the other"
        raise ApiError(f"{message}: crop it", "messages")
    return images


class ImageCosts:
    def __init__(self, processor: Any) -> None:
        self._processor, self._count_values = processor.image_processor, functools.lru_cache(1024)(self._try)

    def check(self, images: list[Any]) -> None:
        """Some processors pad each image to the largest."""
        for size in dict.fromkeys(image.size for image in images):
            if (values := len(images) * self._count_values(size)) > MAX_VALUES:
                raise ApiError(
                    f"this model's processor would make {values:,} pixel values of the images, and the limit is "
                    f"{MAX_VALUES:,}: send fewer images, or smaller ones",
                    "messages",
                )

    def _try(self, size: tuple[int, int]) -> int:
        """Process one blank image."""
        from PIL import Image

        try:
            made = self._processor(images=[Image.new("RGB", size)], return_tensors="pt")
        except Exception as error:
            raise ApiError(
                f"an image of {size[0]} by {size[1]} pixels cannot be processed: {error}", "messages"
            ) from None
        return max(int(value.numel()) for value in made.values() if hasattr(value, "numel"))


def _open(url: str) -> Any:
    from PIL import Image

    if not (start := DATA_URL.match(url)):
        raise ApiError("the server fetches no image: send it in a URL that starts data:image/png;base64,", "messages")
    try:
        return Image.open(io.BytesIO(base64.b64decode(url[start.end() :])), formats=FORMATS)
    except (ValueError, OSError, Image.DecompressionBombError):
        limits = f"{', '.join(FORMATS)}, of up to {MAX_PIXELS:,} pixels"
        raise ApiError(f"an image cannot be read: send one of {limits}", "messages") from None
