"""How images and videos are resized and sampled. A content part's options override the request's."""

import math
from typing import Annotated, Any, Literal

from pydantic import field_validator

from tutti.v1.prompt_pb2 import DETAIL_HIGH, DETAIL_LOW, MediaOptions
from tutti_gateway.api.schemas.base import Schema, about
from tutti_gateway.api.schemas.errors import FieldError, invalid
from tutti_gateway.api.schemas.fields import Count, Number, Rule

# By the name of a field of MediaOptions: its value, and the parameter that gave it.
Options = dict[str, tuple[Any, str]]

_ALIASES = {"nframes": "num_frames"}
_DETAILS = {"low": DETAIL_LOW, "high": DETAIL_HIGH, "original": DETAIL_HIGH}
_RATES = {"fps", "num_frames"}
# The size at which OpenAI's models see an image with `detail: "low"`.
_LOW_DETAIL_PIXELS = 512 * 512


class Detail(Schema):
    detail: Literal["auto", "low", "high", "original"] = about(
        "`high` is the model's published setting. `low` is quicker, and a `max_pixels` of 512 × 512.", "auto"
    )


class ImageOptions(Schema):
    min_pixels: Count | None = None
    max_pixels: Count | None = None


class VideoOptions(ImageOptions):
    fps: Annotated[Number, Rule(exclusiveMinimum=0)] | None = about("Frames taken for each second.")
    min_frames: Count | None = None
    max_frames: Count | None = None
    num_frames: Count | None = about("This many frames, in place of `fps`.")
    nframes: Count | None = about("Another name for `num_frames`.")
    use_audio_in_video: bool | None = about("A video's sound track is part of the prompt.")

    @field_validator("fps")
    @classmethod
    def _check_fps(cls, fps: float) -> float:
        if not 0 < fps < math.inf:
            raise FieldError(f"must be a finite number above 0, but is {fps}.")
        return fps


def collect_options(*sources: tuple[Schema, str]) -> Options:
    """The options that are set in these objects. Each object comes with the prefix of its fields' paths."""
    options: Options = {}
    for source, prefix in sources:
        for name in filter(source.model_fields_set.__contains__, VideoOptions.model_fields):
            value, param = getattr(source, name), prefix + name
            first, first_param = options.setdefault(_ALIASES.get(name, name), (value, param))
            if first != value:
                raise invalid(param, f"differs from {first_param}. Give one of them.")
    for source, prefix in sources:
        if isinstance(source, Detail) and source.detail != "auto":
            options["detail"] = _DETAILS[source.detail], f"{prefix}detail"
            if source.detail == "low":
                options.setdefault("max_pixels", (_LOW_DETAIL_PIXELS, f"{prefix}detail"))
    return _checked(options)


def merge_options(of_request: Options, of_part: Options, is_video: bool) -> MediaOptions | None:
    inherited = (VideoOptions if is_video else ImageOptions).model_fields.keys()
    replaced = _RATES if _RATES & of_part.keys() else ()
    options = {name: x for name, x in of_request.items() if name in inherited and name not in replaced}
    values = {name: value for name, (value, _) in _checked(options | of_part).items()}
    return MediaOptions(**values) if values else None


def _checked(options: Options) -> Options:
    if options.keys() >= _RATES:
        raise invalid(options["num_frames"][1], f"takes the place of {options['fps'][1]}. Give one of them.")
    for low, high in (("min_pixels", "max_pixels"), ("min_frames", "max_frames")):
        if low in options and high in options and options[low][0] > options[high][0]:
            (least, param), (most, other) = options[low], options[high]
            raise invalid(param, f"is {least}, but {other} allows only {most}. Change one of them.")
    return options
