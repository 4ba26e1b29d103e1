"""Small files, damaged at random. Each gives its media or a clear refusal, and never another error."""

import functools
import math
import random

import numpy as np
import pytest

from tests.support.clips import CONTAINERS, encode
from tests.support.pictures import VIDEO_KINDS, frames, picture, pixels, video
from tutti.errors import InvalidRequestError
from tutti.v1.prompt_pb2 import MediaOptions
from tutti_runtime.media.audio import decode_audio
from tutti_runtime.media.cancel import never
from tutti_runtime.media.truncation import is_truncated
from tutti_thinker.media.patches import VisionSpec
from tutti_thinker.media.picture import picture_patches, plan_picture
from tutti_thinker.media.video.patches import video_patches
from tutti_thinker.media.video.plan import plan_video
from tutti_thinker.media.video.probe import probe_video

SPEC, OPTIONS = VisionSpec(), MediaOptions(max_pixels=4000, max_frames=4)
SOUND = np.sin(np.arange(6000) / 5) / 2
EXTREMES = [b"\0\0\0\0", b"\xff\xff\xff\xff", b"\x7f\xff\xff\xff", b"\xff\xff\xff\x7f", b"\0\0\0\1", b"\x80"]


def mutated(whole, rng):
    data = bytearray(whole)
    for _ in range(rng.choice([1, 1, 2, 6])):
        # Headers and indexes lie at the two ends.
        at = rng.randrange(min(rng.choice([64, 700, len(data)]), len(data)))
        at, span = rng.choice([at, at, len(data) - 1 - at]), rng.randint(1, 200)
        length, new = rng.choice(
            [
                (1, rng.randbytes(1)),
                (1, bytes([data[at] ^ 1 << rng.randrange(8)])),
                (len(extreme := rng.choice(EXTREMES)), extreme),
                (span, b"\0"),
                (0, data[at : at + span]),
            ]
        )
        data[at : at + length] = new
    return bytes(data[: rng.randint(1, len(data))] if rng.random() < 0.1 else data)


def read_audio(data):
    is_truncated(data)
    assert np.isfinite(decode_audio(data, max_seconds=600)).all()


def read_picture(data):
    plan = plan_picture(data, SPEC, OPTIONS)
    assert len(picture_patches(data, SPEC, plan)) == math.prod(plan.grid)


def read_video(data):
    info = probe_video(data)
    plan, _ = plan_video(info, SPEC, OPTIONS, 100)
    assert sum(map(len, video_patches(data, info, SPEC, plan, never))) == math.prod(plan.grid)
    if info.has_sound:
        assert np.isfinite(decode_audio(data, start=info.start, max_seconds=600)).all()


def clip(kind):
    return video(frames(6), kind=kind, sound=None if kind == "gif" else SOUND)


STILLS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF")
CASES = {
    **{kind: (read_audio, functools.partial(encode, SOUND, 16000, kind, channels=2)) for kind in CONTAINERS},
    **{
        kind: (read_picture, functools.partial(picture, pixels(20, 30), kind, orientation=6))
        for kind in STILLS
    },
    **{f"video-{kind}": (read_video, functools.partial(clip, kind)) for kind in VIDEO_KINDS},
}


@pytest.mark.filterwarnings("ignore::UserWarning", "ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("count", [25, pytest.param(1000, marks=pytest.mark.slow)])
@pytest.mark.parametrize("case", CASES)
def test_damage_gives_media_or_a_refusal(case, count):
    read, make = CASES[case]
    read(whole := make())
    for seed in range(count):
        try:
            read(mutated(whole, random.Random(seed)))
        except InvalidRequestError as error:
            assert error.code in ("invalid_audio", "invalid_image", "invalid_video"), seed
        except Exception as error:
            error.add_note(f"seed {seed}")
            raise
