import io
import json
import struct
import zlib

import numpy as np
import pillow_heif
import pytest
import torch
from PIL import Image, ImageFile, ImageOps
from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import Qwen2VLImageProcessorPil, smart_resize

from tests.support.pictures import picture, pixels
from tutti.errors import InvalidRequestError, SetupError
from tutti.files import media_kind
from tutti.hub import ModelFiles
from tutti.v1.prompt_pb2 import MediaOptions
from tutti_thinker.media.patches import VisionSpec, fitted
from tutti_thinker.media.picture import picture_patches, plan_picture, read_picture

SPEC = VisionSpec()
QWEN3 = VisionSpec(16, 2, 2, (0.5, 0.5, 0.5), (0.5, 0.5, 0.5), 3136, 12845056)
FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF")


def processor(spec, **options):
    return Qwen2VLImageProcessorPil(
        patch_size=spec.patch,
        image_mean=spec.mean,
        image_std=spec.std,
        **{"min_pixels": spec.min_pixels, "max_pixels": spec.max_pixels} | options,
    )


def assert_patches_match(data, image, spec=SPEC, **options):
    image = Image.fromarray(image) if isinstance(image, np.ndarray) else image
    expected = processor(spec, **options)(images=[image.convert("RGB")], return_tensors="pt")
    plan = plan_picture(data, spec, MediaOptions(**options))
    assert list(plan.grid) == expected.image_grid_thw[0].tolist()
    assert (plan.frames, plan.seconds_per_step, plan.tokens) == (1, 0, len(expected.pixel_values) // 4)
    torch.testing.assert_close(picture_patches(data, spec, plan), expected.pixel_values, rtol=0, atol=0)


def opened(data):
    return Image.open(io.BytesIO(data))


def refusal(data, **options):
    with pytest.raises(InvalidRequestError) as caught:
        picture_patches(data, SPEC, plan_picture(data, SPEC, MediaOptions(**options)))
    return caught.value


def png_that_claims(width, height):
    data = picture()
    header = b"IHDR" + struct.pack(">II", width, height) + data[24:29]
    return data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:]


@pytest.mark.parametrize("spec", [SPEC, QWEN3])
@pytest.mark.parametrize("size", [(60, 90), (333, 217), (1, 1), (3, 2), (3, 600), (2000, 10), (56, 56)])
def test_any_size_equals_transformers(spec, size):
    assert_patches_match(picture(pixels(*size)), pixels(*size), spec)


@pytest.mark.parametrize("options", [{"max_pixels": 5000}, {"min_pixels": 200_000}])
def test_the_request_bounds_the_area(options):
    assert_patches_match(picture(pixels(200, 300)), pixels(200, 300), **options)


def test_a_default_bound_is_adjusted_to_the_one_that_is_set():
    assert plan_picture(picture(pixels(20, 20)), SPEC, MediaOptions(max_pixels=784)).tokens == 1
    assert plan_picture(png_that_claims(1500, 1500), SPEC, MediaOptions(min_pixels=2_000_000)).tokens > 2551


def test_sizes_equal_transformers():
    random = np.random.default_rng(0)
    for _ in range(3000):
        size = tuple(int(2 ** random.uniform(3, 10.6)) for _ in range(2))
        low, high = sorted(int(2 ** random.uniform(8, 22)) for _ in range(2))
        assert fitted(size, 28, low, high) == smart_resize(*size, 28, low, high)


@pytest.mark.parametrize("format", FORMATS)
def test_every_format(format):
    data = picture(format=format)
    assert_patches_match(data, opened(data))


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "TIFF", "AVIF"])
@pytest.mark.parametrize("orientation", range(1, 10))
def test_exif_orientation(format, orientation):
    data = picture(format=format, orientation=orientation)
    upright = ImageOps.exif_transpose(opened(data))
    assert upright.size == ((60, 90) if 5 <= orientation <= 8 else (90, 60))
    assert_patches_match(data, upright)


def test_damaged_tags_are_ignored():
    assert_patches_match(picture(exif=b"Exif\0\0not tags at all"), pixels())


@pytest.mark.parametrize(("format", "mode"), [("PNG", "L"), ("PNG", "1"), ("PNG", "P"), ("JPEG", "CMYK")])
def test_colour_modes(format, mode):
    data = picture(format=format, mode=mode)
    assert opened(data).mode == mode
    assert_patches_match(data, opened(data))


@pytest.mark.parametrize(
    ("format", "dtype", "white"),
    [("PNG", "<u2", 65535), ("TIFF", ">u2", 65535), ("TIFF", "i4", 65535), ("TIFF", "f4", 1)],
)
def test_high_bit_depth_grey_keeps_its_shades(format, dtype, white):
    grey = pixels()[..., 0]
    deep = grey / 255 if white == 1 else grey.astype(int) * 257
    assert_patches_match(picture(deep.astype(dtype), format), grey)


@pytest.mark.parametrize("channels", [1, 3])
def test_transparency_is_white(channels):
    colours = pixels()[..., :channels]
    alpha = np.broadcast_to(np.repeat(np.uint8([0, 102, 255]), 30)[:, None], (60, 90, 1))
    expected = (colours * (alpha / 255) + (255 - alpha)).round().astype(np.uint8)
    assert_patches_match(picture(np.dstack([colours, alpha])), expected.repeat(3 // channels, axis=2))


@pytest.mark.parametrize("format", ["PNG", "GIF"])
def test_a_transparent_palette_entry_is_white(format):
    image = Image.fromarray(pixels()).quantize(4)
    expected = np.where(np.asarray(image)[..., None] == 2, 255, np.asarray(image.convert("RGB")))
    assert_patches_match(picture(image, format, transparency=2), expected)


@pytest.mark.parametrize("format", ["PNG", "WEBP", "TIFF"])
def test_an_animation_gives_its_first_frame(format):
    later = [Image.fromarray(pixels(seed=1))]
    assert_patches_match(picture(format=format, save_all=True, append_images=later, lossless=True), pixels())


@pytest.mark.parametrize("format", FORMATS)
def test_planning_decodes_nothing(format, monkeypatch):
    data = picture(format=format)
    monkeypatch.setattr(ImageFile.ImageFile, "load", None)
    assert plan_picture(data, SPEC, MediaOptions()).grid == (1, 4, 6)


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("kept", [0.02, 0.5, 0.9])
def test_a_truncated_file_is_refused(format, kept):
    data = picture(format=format)
    assert "damaged" in refusal(data[: int(len(data) * kept)]).message


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"", "empty"),
        (b"<svg xmlns='http://www.w3.org/2000/svg'/>", "not a picture"),
        (picture(format="EPS"), "not a picture"),
        (picture(pixels(2, 401)), "401×2"),
        (png_that_claims(13_000, 13_000), "160,000,000 pixels"),
        (png_that_claims(60_000, 60_000), "160,000,000 pixels"),
    ],
    ids=["empty", "svg", "eps", "thin", "large", "huge"],
)
def test_refusals_name_the_cause(data, cause):
    error = refusal(data)
    assert cause in error.message
    assert error.code == "invalid_image"


@pytest.mark.parametrize(
    "options", [{"max_pixels": 0}, {"min_pixels": 4_000_000_000}, {"min_pixels": 9000, "max_pixels": 8000}]
)
def test_bad_options_are_named(options):
    assert refusal(picture(), **options).param == next(iter(options))


@pytest.mark.parametrize(
    "bounds",
    [
        {"min_pixels": 3136, "max_pixels": 12845056},
        {"size": {"shortest_edge": 3136, "longest_edge": 12845056}, "min_pixels": None},
        {"size": {"min_pixels": 3136, "max_pixels": 12845056}},
        {"size": {"shortest_edge": 1, "longest_edge": 2}, "min_pixels": 3136, "max_pixels": 12845056},
    ],
)
@pytest.mark.parametrize("nested", [False, True])
def test_the_spec_in_every_spelling(bounds, nested, tmp_path):
    config = {"patch_size": 16, "image_mean": [0.5] * 3, "image_std": [0.5] * 3} | bounds
    name, content = ("processor", {"image_processor": config}) if nested else ("preprocessor", config)
    (tmp_path / f"{name}_config.json").write_text(json.dumps(content))
    assert VisionSpec.read(ModelFiles(str(tmp_path))) == QWEN3


def test_the_spec_as_transformers_saves_it(tmp_path):
    with pytest.raises(SetupError, match="preprocessor_config"):
        VisionSpec.read(ModelFiles(str(tmp_path)))
    processor(QWEN3).save_pretrained(tmp_path)
    assert VisionSpec.read(ModelFiles(str(tmp_path))) == QWEN3


def heic(image, **options):
    """Encoded by x265, through libheif."""
    pillow_heif.from_pillow(image).save(file := io.BytesIO(), quality=90, **options)
    return file.getvalue()


def quadrants():
    colours = np.array([[(255, 0, 0), (0, 255, 0)], [(0, 0, 255), (255, 255, 0)]], np.uint8)
    return Image.fromarray(colours).resize((200, 140), Image.Resampling.NEAREST)


def assert_shows(data, expected):
    assert media_kind(data) == "image"
    found = read_picture(data)
    assert (found.mode, found.size) == ("RGB", expected.size)
    assert np.abs(np.asarray(found, int) - np.asarray(expected, int)).mean() < 6


@pytest.mark.parametrize("orientation", [1, 2, 3, 6, 8])
def test_a_heic_in_tiles_and_turned_as_an_iphone_saves_it(orientation):
    image = quadrants()
    image.getexif()[274] = orientation
    data = heic(quadrants(), tile_size=64, thumbnails=[32], exif=image.getexif().tobytes())
    assert b"grid" in data and data.count(b"hvc1") > 12
    assert_shows(data, ImageOps.exif_transpose(image))
    assert "HEIF" not in Image.OPEN


def test_a_heif_of_the_general_brand_which_pillow_tries_as_avif():
    data = heic(quadrants())
    assert_shows(data[:8] + b"mif1" + data[12:], quadrants())


def test_a_heic_in_10_bits():
    samples = np.asarray(quadrants()).astype("<u2") * 257
    pillow_heif.from_bytes("RGB;16", (200, 140), samples.tobytes()).save(file := io.BytesIO(), quality=90)
    assert pillow_heif.open_heif(file).info["bit_depth"] == 10
    assert_shows(file.getvalue(), quadrants())


def test_a_heic_with_alpha_or_in_grey():
    clear = quadrants()
    clear.putalpha(0)
    assert_shows(heic(clear), Image.new("RGB", clear.size, "white"))
    assert_shows(heic(quadrants().convert("L")), quadrants().convert("L").convert("RGB"))


def test_a_heic_shows_its_primary_picture():
    pictures = pillow_heif.from_pillow(Image.new("RGB", (64, 64)))
    pictures.add_from_pillow(quadrants())
    pictures.save(file := io.BytesIO(), primary_index=1, quality=90)
    assert_shows(file.getvalue(), quadrants())


def test_a_truncated_heic_is_refused():
    data = heic(quadrants(), tile_size=64)
    for kept in (40, len(data) // 2, len(data) - 50):
        with pytest.raises(InvalidRequestError, match="damaged"):
            read_picture(data[:kept])
