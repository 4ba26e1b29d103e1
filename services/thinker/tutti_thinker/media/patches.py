"""The sizes that a vision encoder accepts, and how pixels are laid out for it."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tutti.errors import InvalidRequestError, SetupError
from tutti.hub import ModelFiles
from tutti.v1.prompt_pb2 import MediaOptions

Pixels = NDArray[np.uint8]  # [height, width, RGB]
Size = tuple[int, int]  # Height, width.

# Twice the largest default of any checkpoint, and over 32,000 tokens.
MAX_RESIZED_PIXELS = 1 << 25
MAX_ASPECT = 200


@dataclass(frozen=True)
class Plan:
    """How a picture or video is resized and sampled. With the file's bytes, it determines the patches."""

    frames: int
    height: int
    width: int
    # From one group of `temporal` frames to the next. 0 for a picture.
    seconds_per_step: float
    # (time, height, width) in patches.
    grid: tuple[int, int, int]
    # The number of embeddings.
    tokens: int
    # For a model that wants text around each time step: what comes before each step, and after the last.
    # Special tokens in it count as such. `text_tokens` is an estimate of its length.
    texts: tuple[str, ...] = ()
    text_tokens: int = 0
    # The frames to take, if `frames` does not determine them.
    frame_numbers: tuple[int, ...] = ()

    @property
    def length(self) -> int:
        """The tokens that it takes of the context."""
        return self.tokens + self.text_tokens


@dataclass(frozen=True)
class VisionSpec:
    """A patch is `temporal` frames of `patch` × `patch` pixels, and `merge` × `merge` patches are a token."""

    # The defaults are transformers', for a preprocessor config that leaves a field out.
    patch: int = 14
    merge: int = 2
    temporal: int = 2
    mean: tuple[float, ...] = (0.48145466, 0.4578275, 0.40821073)
    std: tuple[float, ...] = (0.26862954, 0.26130258, 0.27577711)
    # For pictures. Video has its own.
    min_pixels: int = 56 * 56
    max_pixels: int = 28 * 28 * 1280

    @classmethod
    def read(cls, files: ModelFiles) -> "VisionSpec":
        # A whole processor, saved again, keeps these settings inside its own file.
        config = files.read_json("preprocessor_config.json", optional=True)
        if "patch_size" not in config:
            config = files.read_json("processor_config.json", optional=True).get("image_processor") or config
        if "patch_size" not in config:
            raise SetupError(
                f"The model {files.name} has no preprocessor_config.json that gives a patch_size. "
                "Copy that file from the model that it was made from."
            )
        size = config.get("size") or {}

        def bound(name: str, edge: str, default: int) -> int:
            return int(config.get(name) or size.get(edge) or size.get(name) or default)

        return cls(
            patch=config["patch_size"],
            merge=config.get("merge_size", cls.merge),
            temporal=config.get("temporal_patch_size", cls.temporal),
            mean=tuple(config.get("image_mean", cls.mean)),
            std=tuple(config.get("image_std", cls.std)),
            min_pixels=bound("min_pixels", "shortest_edge", cls.min_pixels),
            max_pixels=bound("max_pixels", "longest_edge", cls.max_pixels),
        )

    @property
    def side(self) -> int:
        """A token's height and width in pixels."""
        return self.patch * self.merge

    def plan(self, frames: int, size: Size, seconds_per_step: float = 0.0) -> Plan:
        grid = math.ceil(frames / self.temporal), size[0] // self.patch, size[1] // self.patch
        return Plan(frames, *size, seconds_per_step, grid, math.prod(grid) // self.merge**2)


def option(options: MediaOptions, name: str, limit: int) -> int | None:
    """A whole-number option, if the request set it."""
    if not options.HasField(name):  # type: ignore[arg-type]
        return None
    value: int = getattr(options, name)
    lowest = 0 if name.startswith("min_") else 1
    if not lowest <= value <= limit:
        raise InvalidRequestError(f"{name} is {value}. Give one from {lowest} to {limit}.", param=name)
    return value


def bounds(options: MediaOptions, unit: str, defaults: tuple[int, int], limit: int) -> tuple[int, int]:
    """The options min_`unit` and max_`unit`. A default is adjusted to agree with a bound that is set."""
    low, high = option(options, f"min_{unit}", limit), option(options, f"max_{unit}", limit)
    if low is None:
        high = high or defaults[1]
        return min(defaults[0], high), high
    if high is not None and low > high:
        raise InvalidRequestError(
            f"min_{unit} ({low}) is above max_{unit} ({high}). Lower the one or raise the other.",
            param=f"min_{unit}",
        )
    return low, high or max(defaults[1], low)


def check_aspect(size: Size, code: str) -> None:
    if max(size) > MAX_ASPECT * min(size):
        raise InvalidRequestError(
            f"At {size[1]}×{size[0]} pixels, one side is over {MAX_ASPECT} times the other, "
            "which the model cannot read. Crop it, or send it in parts.",
            code=code,
        )


def chosen_size(size: Size, side: int, options: MediaOptions, defaults: tuple[int, int]) -> Size:
    """`defaults` are the bounds on the area where the request sets none."""
    chosen = fitted(size, side, *bounds(options, "pixels", defaults, MAX_RESIZED_PIXELS))
    # Rounding down to meet a default must not break the bound that was asked for.
    if math.prod(chosen) < options.min_pixels and not options.HasField("max_pixels"):
        return grown(size, side, options.min_pixels)
    return chosen


def fitted(size: Size, side: int, low: int, high: int) -> Size:
    """The nearest size in whole tokens, scaled if its area would be outside the bounds."""
    height, width = (round(length / side) * side for length in size)
    if height * width > high:
        return shrunk(size, side, high)
    if height * width < low:
        return grown(size, side, low)
    return max(side, height), max(side, width)


def shrunk(size: Size, side: int, area: int) -> Size:
    """The same shape in whole tokens, just under `area`."""
    ratio = math.sqrt(math.prod(size) / area)
    return _in_tokens(size[0] / ratio, size[1] / ratio, side, math.floor)


def grown(size: Size, side: int, area: int) -> Size:
    """The same shape in whole tokens, just over `area`."""
    ratio = math.sqrt(area / math.prod(size))
    return _in_tokens(size[0] * ratio, size[1] * ratio, side, math.ceil)


def _in_tokens(height: float, width: float, side: int, whole: Callable[[float], int]) -> Size:
    return max(1, whole(height / side)) * side, max(1, whole(width / side)) * side


def step_patches(frames: Sequence[Pixels], spec: VisionSpec) -> Tensor:
    """The patches of one time step, grouped by token. The last frame is repeated if there are too few.

    In NumPy, which releases the GIL and does not compete for the threads that the model runs on.
    """
    height, width = (length // spec.side for length in frames[0].shape[:2])
    patches = np.empty((height, width, spec.merge, spec.merge, 3, spec.temporal, spec.patch, spec.patch), "f")
    for index in range(spec.temporal):
        frame = frames[min(index, len(frames) - 1)]
        cut = frame.reshape(height, spec.merge, spec.patch, width, spec.merge, spec.patch, 3)
        patches[:, :, :, :, :, index] = cut.transpose(0, 3, 1, 4, 6, 2, 5)
    by_channel = patches.reshape(-1, 3, spec.temporal * spec.patch**2)
    by_channel /= 255
    by_channel -= np.array(spec.mean, np.float32)[:, None]
    by_channel /= np.array(spec.std, np.float32)[:, None]
    return torch.from_numpy(by_channel.reshape(len(by_channel), -1))
