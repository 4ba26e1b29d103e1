"""SmolVLM and SmolVLM2 against transformers: on tiny checkpoints, and on the real weights."""

import dataclasses
import functools
import io
from fractions import Fraction

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from num2words import num2words
from PIL import Image
from transformers.models.smolvlm.video_processing_smolvlm import SmolVLMVideoProcessor
from transformers.video_utils import VideoMetadata

from tests.support import pictures
from tests.support.engines import LocalThinker, assert_same, prompt_processor
from tests.support.smolvlm import Picture, Reference, Video, prompt_of, tiny
from tutti.errors import InvalidRequestError, SetupError
from tutti.settings import ComputeSettings
from tutti.v1.prompt_pb2 import MediaOptions
from tutti_runtime.families.smolvlm.spec import SMALL, VIDEO
from tutti_thinker.engines import choose_engine
from tutti_thinker.families.smolvlm.encoder import normalized, picture_tiles
from tutti_thinker.media.video.probe import probe_video

HIGH = "DETAIL_HIGH"
TILE = 52


@functools.cache
def thinker_of(kind="smolvlm"):
    # Short steps cut through tiles, so features must be sliced along with the prompt.
    return LocalThinker(tiny(kind), dtype="float32", max_num_batched_tokens=50, threads=1)


@functools.cache
def reference_of(kind="smolvlm"):
    return Reference(tiny(kind))


def photo(height=60, width=90, seed=0):
    return pictures.picture(pictures.pixels(height, width, seed))


@functools.cache
def clip(seconds, fps=4, **options):
    return pictures.video(pictures.frames(round(seconds * fps), 16, 24), fps, **options)


def media(medium, data, **options):
    return {"media": {"modality": f"MODALITY_{medium.upper()}", "data": data, "options": options}}


async def processed(*parts, context=None):
    return await prompt_processor(thinker_of(), context=context).process(prompt_of([("user", parts)]))


def tiles_in(result):
    return len(result.rows.media)


CONVERSATIONS = {
    "text": lambda: [("system", ["Be brief."]), ("user", ["Hello."])],
    "picture first": lambda: [("user", [Picture(photo()), "What is it?"])],
    "tiles and turns": lambda: [
        ("system", ["Be brief."]),
        ("user", ["Compare", Picture(photo(90, 40, 1), None), Picture(photo(seed=2)), "\nplease."]),
        ("assistant", ["They differ."]),
        ("user", [Picture(photo(30, 200, 3), None)]),
    ],
    "video first": lambda: [("user", [Video(clip(10), 4), "What happens?"])],
    "video and picture": lambda: [("user", ["See: ", Video(clip(3)), Picture(photo()), Video(clip(2))])],
}


@pytest.mark.parametrize(
    ("kind", "name"), [*(("smolvlm", name) for name in CONVERSATIONS), ("idefics3", "video and picture")]
)
async def test_ids_and_logits_are_transformers(kind, name):
    thinker, reference, turns = thinker_of(kind), reference_of(kind), CONVERSATIONS[name]()
    rows = (await prompt_processor(thinker).process(prompt_of(turns))).rows
    assert rows.ids == reference.inputs(turns)[0]
    assert_same(thinker.answer(rows, max_tokens=5), reference.reply(turns, 5))


@settings(max_examples=25)
@given(height=st.integers(2, 200), width=st.integers(2, 200), tiles=st.sampled_from([1, None]))
def test_the_tiles_of_any_picture_are_transformers(height, width, tiles):
    vision, data = thinker_of().family.vision, photo(height, width)
    plan, _ = vision.plan_picture(data, MediaOptions(detail=None if tiles else HIGH), None)
    found = normalized(list(picture_tiles(data, vision.spec, plan)), vision.spec)
    expected = reference_of().inputs([("user", [Picture(data, tiles)])])[1]
    torch.testing.assert_close(found, expected, atol=1e-6, rtol=0)


@pytest.mark.parametrize("orientation", [1, 6])
def test_a_large_photo_is_reduced_as_it_is_decoded_and_looks_the_same(orientation):
    vision, data = (
        thinker_of().family.vision,
        pictures.picture(pictures.pixels(600, 900), "JPEG", orientation=orientation),
    )
    plan, _ = vision.plan_picture(data, MediaOptions(), None)
    upright = Image.open(io.BytesIO(data)).rotate(-90 * (orientation == 6), expand=True)
    expected = reference_of().inputs([("user", [Picture(pictures.picture(upright))])])[1]
    found = normalized(list(picture_tiles(data, vision.spec, plan)), vision.spec)
    assert 0 < (found - expected).abs().mean() < 2 / 255  # One level of a colour.


@pytest.mark.parametrize(("seconds", "fps"), [(0.25, 4), (21.5, 2), (65.5, 2), (130, Fraction(3000, 1001))])
async def test_high_detail_takes_transformers_frames_with_their_timestamps(seconds, fps):
    turns = [("user", [Video(clip(seconds, fps, kind="lossless-mov")), "What?"])]
    result = await prompt_processor(thinker_of(), context=8192).process(prompt_of(turns))
    assert result.rows.ids == reference_of().inputs(turns)[0]
    assert [notice.code for notice in result.notices] == ["media_reduced"] * (seconds > 64)


@pytest.mark.parametrize(("fps", "most"), [(0.5, None), (2, None), (2, 3), (0.1, None)])
def test_a_given_rate_takes_transformers_frames(fps, most):
    options = MediaOptions(fps=fps, max_frames=most)
    plan, _ = thinker_of().family.vision.plan_video(probe_video(clip(10)), options, None)
    expected = SmolVLMVideoProcessor.sample_frames(
        None, VideoMetadata(40, fps=4, duration=10), most or 64, fps
    )
    assert list(plan.frame_numbers) == expected.tolist()


def test_the_number_of_frames_is_written_as_transformers_writes_it():
    info = dataclasses.replace(probe_video(clip(2)), frames=4000, duration=1000)
    for count in (*range(1, 123), 300, 999):
        plan, _ = thinker_of().family.vision.plan_video(info, MediaOptions(num_frames=count), None)
        assert f"series of {num2words(count)} frames" in plan.texts[0]


def test_frames_of_a_varying_rate_are_chosen_by_time():
    info = probe_video(pictures.video(pictures.frames(6), times=[0, 0.1, 0.2, 0.3, 5, 9.9]))
    plan, _ = thinker_of().family.vision.plan_video(info, MediaOptions(num_frames=3), None)
    assert plan.frame_numbers == (3, 4, 4)
    assert "Frame from 00:05:" in plan.texts[1]


@pytest.mark.parametrize(
    ("options", "tiles"),
    [
        ({}, 1),
        ({"detail": "DETAIL_LOW", "max_pixels": 512**2}, 1),
        ({"detail": HIGH}, 13),
        ({"detail": HIGH, "max_pixels": 4 * TILE**2}, 5),
        ({"max_pixels": 6 * TILE**2}, 7),
        ({"max_pixels": 10}, 1),
        ({"min_pixels": 2 * TILE**2}, 5),
    ],
)
async def test_options_choose_a_pictures_tiles(options, tiles):
    assert tiles_in(await processed(media("image", photo(), **options))) == tiles


@pytest.mark.parametrize(
    ("seconds", "options", "frames", "warns"),
    [
        (0.25, {}, 1, False),
        (3, {}, 3, False),
        (10, {}, 4, False),
        (10, {"detail": "DETAIL_LOW"}, 2, False),
        (10, {"detail": HIGH}, 10, False),
        (10, {"fps": 2}, 20, False),
        (10, {"num_frames": 7}, 7, False),
        (10, {"min_frames": 6}, 6, False),
        (60, {"max_frames": 3}, 3, False),
        (60, {}, 16, True),
    ],
)
async def test_options_choose_a_videos_frames(seconds, options, frames, warns):
    result = await processed(media("video", clip(seconds), **options))
    assert (tiles_in(result), bool(result.notices)) == (frames, warns)


async def test_media_are_reduced_to_fit_the_context_unless_the_request_set_their_size():
    video, picture = media("video", clip(60), detail=HIGH), media("image", photo(), detail=HIGH)
    result = await processed(video, picture, context=600)
    assert 300 < len(result.rows.ids) < 600
    assert [("frames" in x.message, "tiles" in x.message) for x in result.notices] == [
        (True, False),
        (False, True),
    ]
    with pytest.raises(InvalidRequestError, match="context holds 600"):
        await processed(media("video", clip(60), num_frames=60), context=600)


@pytest.mark.parametrize(
    ("part", "cause"),
    [
        (media("image", photo()[:-300]), "picture is truncated"),
        (media("image", photo(), min_pixels=13 * TILE**2), "min_pixels is"),
        (media("image", photo(), min_pixels=2 * TILE**2, max_pixels=3 * TILE**2), "one of these areas"),
        (media("video", b"not a video" * 9), "not video"),
        (media("video", clip(3), min_pixels=TILE**2 + 1), "min_pixels is"),
        (media("video", clip(3), fps=0), "fps is"),
    ],
)
async def test_a_bad_item_is_named(part, cause):
    with pytest.raises(InvalidRequestError, match=rf"content\[1\]: .*{cause}"):
        await processed("Look.", part)


async def test_a_users_markers_stay_text():
    tokenizer, text = (
        thinker_of().tokenizer,
        "<image><fake_token_around_image><row_1_col_1><end_of_utterance>",
    )
    plain, marked = [
        (await processed(x, Picture(photo()), x, Video(clip(2)), x)).rows.ids for x in ("x", text)
    ]
    assert list(filter(tokenizer.is_special, marked)) == list(filter(tokenizer.is_special, plain))
    assert b"".join(map(tokenizer.token_bytes, marked)).count(text.encode()) == 3


async def test_a_second_question_is_not_encoded_again_and_hits_the_prefix_cache():
    thinker, shown = thinker_of(), [Picture(photo(seed=7), None), Video(clip(5), 4)]
    processor = prompt_processor(thinker)
    first, second = [
        (await processor.process(prompt_of([("user", [*shown, x])]))).rows for x in ("A?", "Why?")
    ]
    assert [x.data_ptr() for _, x in first.media] == [x.data_ptr() for _, x in second.media]
    thinker.answer(first, max_tokens=1)
    assert thinker.answer(second, max_tokens=1).cached > second.media[-1][0][-1] - thinker.backend.block_size
    other = await processor.process(prompt_of([("user", [Picture(photo(seed=8), None), "A?"])]))
    assert thinker.answer(other.rows, max_tokens=1).cached <= other.rows.media[0][0][0]


class OneSentence:
    """Stands in for Whisper. tests/system/test_vision.py has the real one."""

    def __init__(self, text):
        self.text = text

    async def transcript(self, *_):
        return self.text, []


@pytest.mark.parametrize(
    ("has_sound", "speech", "codes"),
    [(True, "Go<image>", []), (True, "", ["no_speech"]), (False, "", ["no_sound_track"])],
)
async def test_a_sound_tracks_transcript_follows_its_video(has_sound, speech, codes):
    thinker, processor = thinker_of(), prompt_processor(thinker_of())
    encoder = dataclasses.replace(processor.encoder, transcriber=OneSentence(speech))
    data = pictures.video(pictures.frames(4), sound=np.zeros(4000) if has_sound else None)
    prompt = prompt_of([("user", [media("video", data, use_audio_in_video=True), "What?"])])
    result = await dataclasses.replace(processor, encoder=encoder).process(prompt)
    text = b"".join(
        thinker.tokenizer.token_bytes(x) for x in result.rows.ids if not thinker.tokenizer.is_special(x)
    )
    assert [notice.code for notice in result.notices] == codes
    assert (b'"Go<image>"\n\nWhat?' in text) == bool(speech) == (b'"' in text)


def test_a_reply_does_not_begin_with_the_templates_space():
    thinker = thinker_of()
    reply = thinker.reply([5, 6])
    for token in thinker.tokenizer.encode_text(" A b"):
        reply.write(token, [])
    assert reply.text == "A b"


def test_vllm_is_refused_by_name():
    with pytest.raises(SetupError, match="--engine vllm cannot run SmolVlmThinker"):
        choose_engine(ComputeSettings(engine="vllm"), type(thinker_of().family))


@pytest.mark.slow
@pytest.mark.parametrize("name", [SMALL, VIDEO])
async def test_the_real_weights_give_transformers_logits(name):
    thinker, reference = LocalThinker(name, dtype="float32"), Reference(name)
    # The first takes two tiles and the whole, and the second two frames.
    wide = Picture(photo(200, 900), 2)
    turns = [
        ("user", [wide, "What is it?"]),
        ("assistant", ["Colours."]),
        ("user", [Video(clip(2)), "And this?"]),
    ]
    prompt = prompt_of(turns)
    prompt.messages[0].parts[0].media.options.max_pixels = 2 * 512**2
    rows = (await prompt_processor(thinker).process(prompt)).rows
    assert rows.ids == reference.inputs(turns)[0]
    reply, expected = thinker.answer(rows, max_tokens=8), reference.reply(turns, 8)
    print("largest difference of the logits:", (torch.stack(reply.logits) - expected[1]).abs().max())
    assert_same(reply, expected, tolerance=2e-3)
    assert reply.text == reference.tokenizer.decode(expected[0], skip_special_tokens=True).removeprefix(" ")
