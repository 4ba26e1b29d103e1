"""How pictures and videos are looked at: the request's options, and each part's own over them."""

import math
from typing import Any

from tutti.v1.prompt_pb2 import MediaOptions
from tutti_gateway.api.rest.fields import Fields, invalid

# MediaOptions' fields by name, each with its value and the parameter that gave it.
Options = dict[str, tuple[Any, str]]

_FOR_PICTURES = ("min_pixels", "max_pixels")
_FOR_VIDEOS = (
    *_FOR_PICTURES,
    "fps",
    "min_frames",
    "max_frames",
    "num_frames",
    "nframes",
    "use_audio_in_video",
)
_RATES = {"fps", "num_frames"}
# What OpenAI's models see of a picture at that detail.
_LOW_DETAIL_PIXELS = 512 * 512


def request_options(body: Fields) -> Options:
    options: Options = {}
    processor = body.child("mm_processor_kwargs")
    _read(processor, _FOR_VIDEOS, options)
    processor.finish()
    _read(body, ("use_audio_in_video",), options)
    _check(options)
    return options


def item_options(shared: Options, part: Fields, source: Fields, is_video: bool) -> MediaOptions | None:
    """Clients put an item's options beside its `url`, in `source`, or beside the part's `type`."""
    names = _FOR_VIDEOS if is_video else _FOR_PICTURES
    own: Options = {}
    for fields in (source, part):
        _read(fields, names, own)
    if source.choice("detail", ("auto", "low", "high")) == "low":
        own.setdefault("max_pixels", (_LOW_DETAIL_PIXELS, source.param("detail")))
    replaced = _RATES if _RATES & own.keys() else ()
    options = {name: shared[name] for name in names if name in shared and name not in replaced} | own
    _check(options)
    return MediaOptions(**{name: value for name, (value, _) in options.items()}) if options else None


def _read(fields: Fields, names: tuple[str, ...], options: Options) -> None:
    for name in filter(fields.holds, names):
        value, param = _value(fields, name), fields.param(name)
        first, first_param = options.setdefault("num_frames" if name == "nframes" else name, (value, param))
        if first != value:
            raise invalid(param, f"differs from {first_param}. Give one of them.")


def _value(fields: Fields, name: str) -> float | None:
    if name == "use_audio_in_video":
        return fields.get(name, bool)
    if name != "fps":
        return fields.integer(name, low=1)
    fps = fields.number(name)
    if not 0 < (fps or 0) < math.inf:
        raise invalid(fields.param(name), f"must be a finite number above 0, but is {fps}.")
    return fps


def _check(options: Options) -> None:
    if options.keys() >= _RATES:
        raise invalid(options["num_frames"][1], f"takes the place of {options['fps'][1]}. Give one of them.")
    for low, high in (("min_pixels", "max_pixels"), ("min_frames", "max_frames")):
        if low in options and high in options and options[low][0] > options[high][0]:
            (least, param), (most, other) = options[low], options[high]
            raise invalid(param, f"is {least}, but {other} allows only {most}. Change one of them.")
