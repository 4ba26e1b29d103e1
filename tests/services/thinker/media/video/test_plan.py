import math

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tutti.errors import InvalidRequestError
from tutti.v1.prompt_pb2 import MediaOptions
from tutti_thinker.media.patches import VisionSpec
from tutti_thinker.media.video.plan import plan_video
from tutti_thinker.media.video.probe import VideoInfo


def planned(seconds, max_tokens=None, size=(1080, 1920), patch=14, **options):
    info = VideoInfo(seconds, round(seconds * 30), *size, False, 0.0, None, False, (), None)
    return plan_video(info, VisionSpec(patch), MediaOptions(**options), max_tokens)


def shape(plan):
    return plan.frames, plan.height, plan.width


@pytest.mark.parametrize(
    ("seconds", "options", "expected"),
    [
        (1, {}, (4, 560, 1008)),
        (10.9, {}, (20, 560, 1008)),
        (10, {"patch": 16}, (20, 640, 1152)),
        (10, {"size": (120, 160)}, (20, 280, 392)),
        (300, {}, (600, 392, 728)),
        (3600, {}, (768, 336, 644)),
        (10, {"fps": 0.7}, (6, 560, 1008)),
        (1, {"fps": 100}, (30, 560, 1008)),
        (10, {"max_frames": 7}, (6, 560, 1008)),
        (10, {"max_frames": 1}, (1, 560, 1008)),
        (1, {"min_frames": 7}, (8, 560, 1008)),
        (1, {"min_frames": 7, "max_frames": 7}, (7, 560, 1008)),
        (1, {"num_frames": 5}, (5, 560, 1008)),
        (1, {"num_frames": 50}, (30, 560, 1008)),
        (1, {"max_pixels": 50_000}, (4, 140, 280)),
        (1, {"max_pixels": 3_000_000}, (4, 1092, 1932)),
    ],
)
def test_the_authors_rules(seconds, options, expected):
    plan, note = planned(seconds, **options)
    assert (shape(plan), note) == (expected, "")
    assert plan.seconds_per_step == pytest.approx(2 * seconds / plan.frames)


def test_resolution_is_reduced_first():
    plan, note = planned(60, 30_000)
    assert shape(plan) == (120, 448, 812)
    assert note == "To fit the context, the video was reduced from 1008×560 to 812×448 pixels."


def test_frames_are_reduced_second():
    plan, note = planned(300, 30_000)
    assert (shape(plan), plan.seconds_per_step) == ((500, 224, 420), 1.2)
    assert note.endswith("from 728×392 to 420×224 pixels and from 600 to 500 frames.")


def test_the_smallest_plan_when_nothing_fits():
    assert shape(planned(60, 0)[0]) == (2, 28, 28)
    assert shape(planned(60, -5, fps=1)[0]) == (60, 28, 28)
    assert shape(planned(60, 10, max_pixels=602_112, min_frames=10)[0]) == (10, 560, 1008)


@settings(max_examples=200, derandomize=True, database=None, deadline=None)
@given(
    st.integers(1, 30_000).map(lambda frames: frames / 30),
    st.integers(0, 17).flatmap(lambda bits: st.integers(0, 2**bits)),
    st.tuples(st.integers(20, 4000), st.integers(20, 4000)),
    st.dictionaries(
        st.sampled_from(["fps", "num_frames", "max_frames", "min_frames"]), st.integers(1, 40), max_size=1
    ),
    st.dictionaries(st.sampled_from(["min_pixels", "max_pixels"]), st.integers(1, 2_000_000), max_size=1),
)
def test_a_plan_fits_if_any_does_and_keeps_what_was_set(seconds, max_tokens, size, timing, area):
    wanted, smallest = (planned(seconds, limit, size, **timing, **area)[0] for limit in (None, 0))
    plan, note = planned(seconds, max_tokens, size, **timing, **area)
    assert plan.tokens <= max_tokens or plan == smallest
    assert (plan == wanted) == (not note)
    assert plan == wanted or wanted.tokens > max_tokens
    assert plan.frames >= min(timing.get("min_frames", 1), wanted.frames)
    assert plan.height * plan.width >= min(area.get("min_pixels", 1), wanted.height * wanted.width)
    if timing.keys() - {"min_frames"}:
        assert plan.frames == wanted.frames
    if "max_pixels" in area:
        assert plan.grid[1:] == wanted.grid[1:]


@pytest.mark.parametrize(
    "options",
    [
        *({"fps": fps} for fps in (0, -1, math.nan, math.inf)),
        {"num_frames": 0},
        {"num_frames": 4, "fps": 1},
        {"num_frames": 4_000_000_000},
        {"max_frames": 0},
        {"min_frames": 8, "max_frames": 6},
        {"min_pixels": 9000, "max_pixels": 8000},
        {"max_pixels": 4_000_000_000},
    ],
)
def test_bad_options_are_named(options):
    with pytest.raises(InvalidRequestError, match=next(iter(options))) as caught:
        planned(10, **options)
    assert caught.value.param == next(iter(options))
