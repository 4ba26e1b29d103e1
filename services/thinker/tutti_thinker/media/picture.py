"""Decodes a picture file into patches."""

import contextlib
import functools
import io
from collections.abc import Iterator

import numpy as np
from PIL import ExifTags, Image, UnidentifiedImageError
from pillow_heif import HeifImageFile, is_supported
from torch import Tensor

from tutti.errors import InvalidRequestError
from tutti.v1.prompt_pb2 import MediaOptions
from tutti_runtime.media.truncation import is_truncated
from tutti_thinker.media.patches import Plan, Size, VisionSpec, check_aspect, chosen_size, step_patches

# Above a 108-megapixel phone's photos, and under the size at which Pillow itself refuses.
MAX_PIXELS = 160_000_000
# Pillow knows many more, some of which run other programs.
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF")
_REMEDY = "Send a JPEG, PNG, WebP, GIF, BMP, TIFF, HEIC or AVIF file."
_CODE = "invalid_image"
_invalid = functools.partial(InvalidRequestError, code=_CODE)
# The transform that makes a picture upright, for each EXIF orientation. 5 to 8 swap width and height.
_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


def plan_picture(data: bytes, spec: VisionSpec, options: MediaOptions) -> Plan:
    return spec.plan(
        1, chosen_size(picture_size(data), spec.side, options, (spec.min_pixels, spec.max_pixels))
    )


def picture_size(data: bytes) -> Size:
    """When upright. Reads only the header."""
    with _opened(data) as image:
        size = image.size if _orientation(image) >= 5 else (image.height, image.width)
    check_aspect(size, _CODE)
    return size


def picture_patches(data: bytes, spec: VisionSpec, plan: Plan) -> Tensor:
    """float32 [patches, channels × temporal × patch × patch]."""
    resized = read_picture(data).resize((plan.width, plan.height), Image.Resampling.BICUBIC)
    return step_patches([np.asarray(resized)], spec)


def read_picture(data: bytes, at_least: Size | None = None) -> Image.Image:
    """Upright, and in RGB. An animation gives its first frame. A JPEG may shrink to `at_least`, for speed."""
    with _opened(data) as image:
        if at_least:
            image.draft(None, at_least if _orientation(image) >= 5 else (at_least[1], at_least[0]))
        turn = _UPRIGHT.get(_orientation(image))
        rgb = on_white(_in_8_bits(image))
        return rgb.copy() if turn is None else rgb.transpose(turn)


def on_white(image: Image.Image) -> Image.Image:
    """In RGB, on a white background. The colour under a transparent pixel is arbitrary, and often black."""
    if not image.has_transparency_data:
        return image if image.mode == "RGB" else image.convert("RGB")
    layer = image.convert("RGBA")
    page = Image.new("RGB", image.size, "white")
    page.paste(layer, mask=layer)
    return page


@contextlib.contextmanager
def _opened(data: bytes) -> Iterator[Image.Image]:
    if not data:
        raise _invalid(f"The picture is empty. {_REMEDY}")
    try:
        with _open(data) as image:
            if image.width * image.height > MAX_PIXELS:
                raise Image.DecompressionBombError
            yield image
    except Image.DecompressionBombError as error:
        raise _invalid(f"The picture has over {MAX_PIXELS:,} pixels. Scale it down.") from error
    except UnidentifiedImageError as error:
        raise _invalid(f"The file is not a picture in a known format, or is damaged. {_REMEDY}") from error
    except MemoryError:
        raise
    except Exception as error:  # Pillow's readers raise errors of almost every type.
        raise _invalid("The picture is truncated or damaged. Check that the whole file was sent.") from error


def _open(data: bytes) -> Image.Image:
    Image.init()
    try:
        return Image.open(io.BytesIO(data), formats=[name for name in _FORMATS if name in Image.OPEN])
    except UnidentifiedImageError:
        if not is_supported(data):
            raise
    if is_truncated(data):  # libheif would leave the missing tiles blank.
        raise EOFError
    # Not registered as a plugin, which would change what Pillow opens for every library in the process.
    return HeifImageFile(io.BytesIO(data))


def _orientation(image: Image.Image) -> int:
    if image.format in ("TIFF", "HEIF"):  # Their readers rotate them.
        return 1
    try:
        # A PNG's own method would decode every pixel, in case the tags come after them.
        value = Image.Image.getexif(image).get(ExifTags.Base.Orientation)
    except Exception:  # Viewers show a picture whose tags are damaged.
        return 1
    return int(value) if value in _UPRIGHT else 1


def _in_8_bits(image: Image.Image) -> Image.Image:
    """Pillow would clip 16-bit and 32-bit grey at 255, which makes nearly all of it white."""
    if not image.mode.startswith(("I", "F")):
        return image
    values = np.asarray(image)
    if image.mode.startswith("I;16"):
        grey = Image.fromarray((values >> 8).astype(np.uint8))
        if "transparency" in image.info:
            grey.putalpha(Image.fromarray(values != image.info["transparency"]))
        return grey
    # 32-bit samples have no agreed range, so take the shrink_exactly usual one that holds them.
    values = np.nan_to_num(values.astype(np.float32), copy=False, posinf=0, neginf=0)
    peak = float(values.max())
    white = next((level for level in (1, 255, 65535) if peak <= level), peak)
    return Image.fromarray((values.clip(0) * (255 / white)).round().astype(np.uint8))
