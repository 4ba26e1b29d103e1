"""Encodes pixels as a PNG, JPEG or WebP file."""

import io

from PIL import Image
from PIL.PngImagePlugin import PngInfo

from tutti.errors import InvalidRequestError, quoted
from tutti.tensors import Array

FORMATS = ("png", "jpeg", "webp")
_DEFAULT_QUALITY = 95


def check_format(name: str, quality: int | None) -> None:
    if name not in FORMATS:
        raise InvalidRequestError(
            f"output_format cannot be {quoted(name)}. Choose from: {', '.join(FORMATS)}.",
            param="output_format",
        )
    if quality is not None and quality > 100:
        raise InvalidRequestError(
            f"output_compression must be from 0 to 100, but is {quality}.", param="output_compression"
        )


def picture_file(pixels: Array, name: str, quality: int | None, metadata: dict[str, str]) -> bytes:
    """A PNG holds the `metadata` as text chunks."""
    file, image = io.BytesIO(), Image.fromarray(pixels)
    if name == "png":
        chunks = PngInfo()
        for key, text in metadata.items():
            chunks.add_text(key, text)
        image.save(file, name, pnginfo=chunks, compress_level=3)
    else:
        image.save(file, name, quality=_DEFAULT_QUALITY if quality is None else quality)
    return file.getvalue()
