"""Frame sampling: how many of a video's frames are encoded, which ones, and at what size."""

import math

import numpy as np
import torch

from tutti.errors import InvalidRequestError
from tutti.v1.prompt_pb2 import MediaOptions
from tutti_thinker.media.patches import Plan, Size, VisionSpec, bounds, chosen_size, grown, option, shrunk
from tutti_thinker.media.video.probe import MAX_FRAMES, VideoInfo

# The defaults of the models' authors.
_FPS = 2.0
_FRAMES = (4, 768)
_MIN_STEP_TOKENS, _MAX_STEP_TOKENS, _MAX_TOKENS = 128, 768, 115_200
_MAX_FPS = 1000


def plan_video(
    info: VideoInfo, spec: VisionSpec, options: MediaOptions, max_tokens: int | None
) -> tuple[Plan, str]:
    """The plan, and a notice (or "") if it was reduced to fit. If no plan fits, it is the smallest one."""
    frames, fewest = _frame_count(info, spec, options)
    wanted = plan = _plan(info, spec, frames, _frame_size(info, spec, options, frames))
    if max_tokens is None:
        return plan, ""
    # Reduce first to the authors' minimum, and only then to the smallest possible size.
    lowest = fewest if options.HasField("min_frames") else spec.temporal
    for step_tokens, least_frames in ((_MIN_STEP_TOKENS, fewest), (1, lowest)):
        if plan.tokens > max_tokens and not options.HasField("max_pixels"):
            area = max(step_tokens, max_tokens // plan.grid[0]) * spec.side**2
            plan = _with_fewer_pixels(plan, info, spec, area, options.min_pixels)
        if plan.tokens > max_tokens and not sets_frames(options):
            fitting = max_tokens // (plan.tokens // plan.grid[0]) * spec.temporal
            plan = _plan(info, spec, min(plan.frames, max(least_frames, fitting)), (plan.height, plan.width))
    return plan, _reduction(wanted, plan)


def frame_numbers(info: VideoInfo, count: int) -> list[int]:
    """The frames to take, evenly spread from the first to the last."""
    if info.times is None:
        # In float32 like the authors', since a position near a half may round either way.
        return torch.linspace(0, info.frames - 1, count, dtype=torch.float32).round().long().tolist()
    moments = np.linspace(0, info.duration, count) + 1e-9
    return [int(number) - 1 for number in info.times.searchsorted(moments, "right")]


def sets_frames(options: MediaOptions) -> bool:
    return options.HasField("fps") or options.HasField("num_frames") or options.HasField("max_frames")


def exact_frames(options: MediaOptions) -> int | None:
    exact = option(options, "num_frames", MAX_FRAMES)
    if exact and options.HasField("fps"):
        raise InvalidRequestError("num_frames and fps are both set. Give only one.", param="num_frames")
    return exact


def frame_rate(options: MediaOptions, default: float) -> float:
    fps = options.fps if options.HasField("fps") else default
    if not 0 < fps <= _MAX_FPS:
        raise InvalidRequestError(f"fps is {fps:g}. Give one above 0 and up to {_MAX_FPS}.", param="fps")
    return fps


def _frame_count(info: VideoInfo, spec: VisionSpec, options: MediaOptions) -> tuple[int, int]:
    """The frames to take, and the lower bound on them."""
    low, high = bounds(options, "frames", _FRAMES, MAX_FRAMES)
    if exact := exact_frames(options):
        return min(exact, _available(info)), exact
    fps = frame_rate(options, _FPS)
    high = min(high, _available(info))
    fewest = max(1, math.ceil(low / spec.temporal)) * spec.temporal
    count = int(min(max(info.duration * fps + 1e-9, fewest), high))
    # Whole steps, unless that leaves nothing, or less than was asked for.
    return max(count - count % spec.temporal, min(options.min_frames, high), 1), fewest


def _available(info: VideoInfo) -> int:
    """Where the rate varies, a frame that stays on the screen can be taken more than once."""
    if info.times is None:
        return info.frames
    gaps = np.diff(info.times)
    return max(info.frames, round(info.duration / float(gaps[gaps > 0].min())))


def _frame_size(info: VideoInfo, spec: VisionSpec, options: MediaOptions, frames: int) -> Size:
    token = spec.side**2
    least = options.min_pixels if options.HasField("min_pixels") else _MIN_STEP_TOKENS * token
    most = max(
        min(_MAX_STEP_TOKENS * token, _MAX_TOKENS * token * spec.temporal // frames), int(least * 1.05)
    )
    return chosen_size((info.height, info.width), spec.side, options, (least, most))


def _with_fewer_pixels(plan: Plan, info: VideoInfo, spec: VisionSpec, area: int, min_pixels: int) -> Plan:
    size = shrunk((info.height, info.width), spec.side, area)
    # The short side cannot go below one token, so a very narrow video must shrink more on its long side.
    longest = area // spec.side
    size = min(size[0], longest), min(size[1], longest)
    if math.prod(size) < min_pixels:
        size = grown((info.height, info.width), spec.side, min_pixels)
    return _plan(info, spec, plan.frames, size) if math.prod(size) < plan.height * plan.width else plan


def _plan(info: VideoInfo, spec: VisionSpec, frames: int, size: Size) -> Plan:
    return spec.plan(frames, size, spec.temporal * info.duration / frames)


def _reduction(wanted: Plan, plan: Plan) -> str:
    changes = []
    if (plan.height, plan.width) != (wanted.height, wanted.width):
        changes.append(f"from {wanted.width}×{wanted.height} to {plan.width}×{plan.height} pixels")
    if plan.frames != wanted.frames:
        changes.append(f"from {wanted.frames} to {plan.frames} frames")
    return f"To fit the context, the video was reduced {' and '.join(changes)}." if changes else ""
