"""Converts the sampled frames of a video into pixels and patches."""

import contextlib
import itertools
from collections.abc import Generator, Iterator

import av
import numpy as np
import torch
from av.video.reformatter import VideoReformatter
from PIL import Image
from torch import Tensor
from torch.nn.functional import interpolate

from tutti_runtime.media.cancel import Cancelled
from tutti_thinker.media.patches import Pixels, Plan, VisionSpec, step_patches
from tutti_thinker.media.picture import on_white
from tutti_thinker.media.video.frames import chosen_frames
from tutti_thinker.media.video.plan import frame_numbers
from tutti_thinker.media.video.probe import VideoInfo, invalid_video


def video_patches(
    data: bytes, info: VideoInfo, spec: VisionSpec, plan: Plan, cancelled: Cancelled
) -> Iterator[Tensor]:
    """Each step's patches, as they are decoded. Raises `CancelledError` once `cancelled` is true."""
    with contextlib.closing(
        upright_frames(data, info, frame_numbers(info, plan.frames), cancelled)
    ) as frames:
        resized = (_resized(pixels, plan) for pixels in frames)
        while step := list(itertools.islice(resized, spec.temporal)):
            yield step_patches(step, spec)


def upright_frames(
    data: bytes, info: VideoInfo, numbers: list[int], cancelled: Cancelled
) -> Generator[Pixels, None, None]:
    """Those frames in RGB. `numbers` must be sorted."""
    reformatter = VideoReformatter()
    with contextlib.closing(chosen_frames(data, info, numbers, cancelled)) as frames:
        for frame in frames:
            yield _upright(_rgb(frame, reformatter), info)


def _rgb(frame: av.VideoFrame, reformatter: VideoReformatter) -> Pixels:
    has_alpha = frame.format.has_palette or any(part.is_alpha for part in frame.format.components)
    try:
        pixels = reformatter.reformat(frame, format="rgba" if has_alpha else "rgb24").to_ndarray()
    except av.FFmpegError as error:
        raise invalid_video("The video's colours cannot be converted to RGB. Convert it to H.264.") from error
    return np.array(on_white(Image.fromarray(pixels))) if has_alpha else np.asarray(pixels, np.uint8)


def _upright(pixels: Pixels, info: VideoInfo) -> Pixels:
    # Moving a pixel as one item is faster than moving its three bytes.
    whole = pixels.view("V3")
    turned = np.flip(whole.swapaxes(0, 1) if info.swap else whole, info.flips)
    return np.ascontiguousarray(turned).view(np.uint8)


def _resized(pixels: Pixels, plan: Plan) -> Pixels:
    """On bytes with the channels last, torch has Pillow's filter at several times its speed."""
    batch = torch.from_numpy(pixels)[None].permute(0, 3, 1, 2)
    batch = interpolate(batch, (plan.height, plan.width), mode="bicubic", antialias=True)
    return batch[0].permute(1, 2, 0).numpy()
