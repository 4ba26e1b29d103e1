"""Chooses a picture's tiles and a video's frames, and writes the text that the model expects around them."""

import datetime
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np

from tutti.errors import InvalidRequestError, SetupError
from tutti.hub import ModelFiles
from tutti.v1.prompt_pb2 import DETAIL_HIGH, DETAIL_LOW, DETAIL_UNSPECIFIED, MediaOptions
from tutti_thinker.media.patches import MAX_RESIZED_PIXELS, Plan, Size, bounds
from tutti_thinker.media.video.plan import exact_frames, frame_rate, sets_frames
from tutti_thinker.media.video.probe import MAX_FRAMES, VideoInfo


class _Level(NamedTuple):
    # Along a picture's long side.
    tiles: int
    fps: float
    min_frames: int
    max_frames: int


# `high` is the checkpoint's own setting. docs/vision.md has the measurements behind the other two.
_LEVELS = {DETAIL_LOW: _Level(1, 0.2, 2, 4), DETAIL_UNSPECIFIED: _Level(1, 0.4, 4, 16)}
_EDGE = "<fake_token_around_image>"
_WHOLE = f"{_EDGE}<global-img>"
# About as many as the markers and the timestamp take.
_TEXT_TOKENS_PER_TILE = 16
# Left out at each end of a video that is sampled sparsely, where there are often fades and titles.
_SKIPPED_SECONDS = 1
_SMALL_NUMBERS = (
    *("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine", "ten", "eleven"),
    *("twelve", "thirteen", "fourteen", "fifteen", "sixteen", "seventeen", "eighteen", "nineteen"),
)
_TENS = ("twenty", "thirty", "forty", "fifty", "sixty", "seventy", "eighty", "ninety")


@dataclass(frozen=True)
class TileSpec:
    """A tile is `side` × `side` pixels or `patches` × `patches` patches. `merge` × `merge` are a token."""

    side: int
    patches: int
    merge: int
    mean: tuple[float, ...]
    std: tuple[float, ...]
    published: _Level

    @classmethod
    def read(cls, config: dict[str, Any], files: ModelFiles) -> Self:
        # A whole processor, saved again, keeps these settings inside its own file.
        whole = files.read_json("processor_config.json", optional=True)
        image = whole.get("image_processor") or files.read_json("preprocessor_config.json")
        video = image.get("video_sampling", {})
        side, merge = config["vision_config"]["image_size"], config["scale_factor"]
        patches = side // config["vision_config"]["patch_size"]
        if image.get("max_image_size", {}).get("longest_edge", side) != side or patches % merge:
            raise SetupError(
                f"In the model {files.name}, the tiles of preprocessor_config.json do not fit the encoder of "
                "config.json. Check that the two belong together."
            )
        longest = image.get("size", {}).get("longest_edge", 4 * side)
        tiles = math.ceil(longest / side) if image.get("do_image_splitting", True) else 1
        mean, std = (tuple(image.get(name, (0.5,) * 3)) for name in ("image_mean", "image_std"))
        published = _Level(tiles, video.get("fps", 1), 1, video.get("max_frames", 64))
        return cls(side, patches, merge, mean, std, published)

    @property
    def tokens(self) -> int:
        """The embeddings of one tile."""
        return (self.patches // self.merge) ** 2

    def level(self, options: MediaOptions) -> _Level:
        return (
            self.published if options.detail == DETAIL_HIGH else _LEVELS.get(options.detail, self.published)
        )

    def tiles_for(self, size: Size) -> tuple[int, int]:
        """The rows and columns that cover it."""
        return math.ceil(size[0] / self.side), math.ceil(size[1] / self.side)

    def plan(self, size: Size, texts: Sequence[str], frame_numbers: Sequence[int] = ()) -> Plan:
        tiles = len(texts) - 1
        return Plan(
            len(frame_numbers) or 1,
            *size,
            seconds_per_step=0,
            grid=(tiles, self.patches, self.patches),
            tokens=tiles * self.tokens,
            texts=tuple(texts),
            text_tokens=tiles * _TEXT_TOKENS_PER_TILE,
            frame_numbers=tuple(frame_numbers),
        )


def plan_picture(
    size: Size, spec: TileSpec, options: MediaOptions, max_tokens: int | None
) -> tuple[Plan, str]:
    """The bounds on pixels apply to the area of the tiles, without the one that shows the whole picture."""
    choices = [_picture_plan(size, spec, tiles) for tiles in range(1, spec.published.tiles + 1)]
    areas = [math.prod(spec.tiles_for((plan.height, plan.width))) * spec.side**2 for plan in choices]
    low, high = _pixel_bounds(options, areas[-1])
    fewest = next(n for n, area in enumerate(areas) if area >= low)
    most = max(n for n, area in enumerate(areas) if area <= high or n == 0)
    if fewest > most:
        raise InvalidRequestError(
            f"This model sees the picture at one of these areas: {', '.join(map(str, areas))} pixels. "
            "Let min_pixels and max_pixels include one.",
            param="min_pixels",
        )
    # The gateway adds a max_pixels to `detail: low`, which must not raise the tiles.
    if options.HasField("max_pixels") and options.detail != DETAIL_LOW:
        return choices[most], ""
    chosen = max(fewest, min(most, spec.level(options).tiles - 1))
    wanted = choices[chosen]
    if max_tokens is None or wanted.length <= max_tokens or chosen == fewest:
        return wanted, ""
    plan = next((x for x in reversed(choices[fewest:chosen]) if x.length <= max_tokens), choices[fewest])
    return plan, f"The picture was reduced from {wanted.grid[0]} to {plan.grid[0]} tiles to fit the context."


def plan_video(
    info: VideoInfo, spec: TileSpec, options: MediaOptions, max_tokens: int | None
) -> tuple[Plan, str]:
    """Each frame is one tile."""
    _pixel_bounds(options, spec.side**2)
    wanted, count = _frame_count(info, spec, options)
    remedy = "For more, set max_frames" + ("." if options.detail == DETAIL_HIGH else ", or detail to high.")
    if max_tokens is not None and not sets_frames(options):
        fitting = max(1, options.min_frames, max_tokens // (spec.tokens + _TEXT_TOKENS_PER_TILE))
        if fitting < count:
            count, remedy = fitting, "No more fit the context."
    numbers, seconds = _sampled(info, count, _skipped_seconds(info, count, spec.published, options))
    plan = spec.plan((spec.side, spec.side), _video_texts(info.duration, seconds), numbers)
    if count >= wanted:
        return plan, ""
    return plan, f"The video of {info.duration:.0f} s was reduced from {wanted} to {count} frames. {remedy}"


def _pixel_bounds(options: MediaOptions, largest: int) -> tuple[int, int]:
    low, high = bounds(options, "pixels", (0, MAX_RESIZED_PIXELS), MAX_RESIZED_PIXELS)
    if low > largest:
        raise InvalidRequestError(
            f"min_pixels is {low}, and this model sees this file at {largest} pixels at most. Lower it.",
            param="min_pixels",
        )
    return low, high


def _picture_plan(size: Size, spec: TileSpec, tiles: int) -> Plan:
    """The long side is scaled, up or down, to that many tiles."""
    (height, width), long = size, tiles * spec.side
    short = int(long / (width / height)) if width >= height else int(long * (width / height))
    short = max(1, short + short % 2)
    scaled = (short, long) if width >= height else (long, short)
    return spec.plan(scaled, _picture_texts(*spec.tiles_for(scaled)))


def _picture_texts(rows: int, columns: int) -> list[str]:
    if rows * columns == 1:
        return [_WHOLE, _EDGE]
    texts = [
        ("\n" if row and not column else "") + f"{_EDGE}<row_{row + 1}_col_{column + 1}>"
        for row in range(rows)
        for column in range(columns)
    ]
    return [*texts, f"\n\n{_WHOLE}", _EDGE]


def _frame_count(info: VideoInfo, spec: TileSpec, options: MediaOptions) -> tuple[int, int]:
    """The frames that the request asks for, and as many of them as the default limit allows."""
    level = spec.level(options)
    # No level takes more frames of a short clip than the checkpoint's own rate gives.
    least = min(level.min_frames, round(info.duration * spec.published.fps))
    defaults = (1, MAX_FRAMES) if options.HasField("fps") else (least, level.max_frames)
    low, high = bounds(options, "frames", defaults, MAX_FRAMES)
    exact = exact_frames(options)
    wanted = min(exact or max(round(info.duration * frame_rate(options, level.fps)), low, 1), info.frames)
    count = wanted if exact else min(wanted, high)
    return count if options.HasField("max_frames") else wanted, count


def _skipped_seconds(info: VideoInfo, count: int, published: _Level, options: MediaOptions) -> int:
    """transformers' rule, which compares the duration with its limit on frames times its rate."""
    limit = (options.max_frames or published.max_frames) * options.fps or count * published.fps
    return _SKIPPED_SECONDS if info.duration - 2 * _SKIPPED_SECONDS > limit else 0


def _sampled(info: VideoInfo, count: int, skipped: int) -> tuple[list[int], list[float]]:
    """The numbers and times of evenly spread frames. At a constant rate, they are transformers' choice."""
    if info.times is not None:
        moments = np.linspace(skipped, info.duration - skipped, count)
        return (info.times.searchsorted(moments + 1e-9, "right") - 1).tolist(), moments.tolist()
    rate = round(info.frames / info.duration, 9)
    last = min(int(info.frames - skipped * rate), info.frames - 1)
    numbers = np.linspace(int(skipped * rate), last, count, dtype=int)
    return numbers.tolist(), (numbers / rate).tolist()


def _video_texts(duration: float, seconds: Sequence[float]) -> list[str]:
    length = datetime.timedelta(seconds=int(duration))
    count = _in_words(len(seconds))
    intro = f"You are provided the following series of {count} frames from a {length} [H:MM:SS] video.\n"
    stamps = [f"\nFrame from {int(at // 60):02}:{int(at % 60):02}:{_WHOLE}" for at in seconds]
    return [intro + stamps[0], *(_EDGE + stamp for stamp in stamps[1:]), f"{_EDGE}\n\n"]


def _in_words(number: int) -> str:
    """As in the model's training data. A thousand frames fit no published checkpoint, and stay digits."""
    if number < 20:
        return _SMALL_NUMBERS[number]
    if number < 100:
        return _TENS[number // 10 - 2] + (f"-{_in_words(number % 10)}" if number % 10 else "")
    if number < 1000:
        return f"{_in_words(number // 100)} hundred" + (
            f" and {_in_words(number % 100)}" if number % 100 else ""
        )
    return str(number)
