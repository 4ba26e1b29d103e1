"""Prompts with media, on the three Qwen families, against transformers."""

import asyncio
import dataclasses
import functools
import json
import shutil
from fractions import Fraction

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support import pictures, qwen_media, qwen_reference
from tests.support.engines import LocalThinker, assert_same, prompt_processor
from tests.support.qwen import KINDS, OMNI_KINDS, tiny
from tests.support.qwen_reference import File
from tutti.errors import InvalidRequestError
from tutti.v1.prompt_pb2 import Prompt
from tutti_thinker.media.workers import Workers

QWEN3 = "qwen3_omni_moe"


@functools.cache
def thinker_of(kind):
    # Short steps cut through every item, so features must be sliced along with the prompt.
    return LocalThinker(tiny(kind), max_num_batched_tokens=50)


def media(medium, data, **options):
    return {"media": {"modality": f"MODALITY_{medium.upper()}", "data": data, "options": options}}


def asking(*parts):
    return conversation([("user", parts)])


def conversation(turns):
    def part(item):
        if isinstance(item, File):
            return media(item.medium, item.data, use_audio_in_video=item.with_sound)
        return {"text": item} if isinstance(item, str) else item

    return Prompt(messages=[{"role": role, "parts": list(map(part, parts))} for role, parts in turns])


def small_video(seed=0, frames=8, sound_seconds=None):
    sound = (
        None if sound_seconds is None else np.sin(np.arange(int(sound_seconds * 16000)) * (0.1 + seed)) / 2
    )
    return pictures.video(pictures.frames(frames, seed=seed), fps=4, sound=sound)


def mixed(kind):
    omni = kind in OMNI_KINDS
    first = [File("image", qwen_media.picture(1)), "Look.", File("video", qwen_media.video(kind), omni)]
    last = ["And", File("image", qwen_media.picture(2, 200, 60)), "this?"]
    last += [File("audio", qwen_media.sound())] * omni
    return [("user", first), ("assistant", ["I see."]), ("user", last)]


CONVERSATIONS = {
    "mixed": mixed,
    "silent video": lambda kind: [("user", [File("video", qwen_media.video(kind)), "What?"])],
    # Longer than one chunk of the encoder, with a last window of under a second.
    "long sound": lambda kind: [("user", [File("audio", qwen_media.sound(seconds=64.31))])],
}


@pytest.mark.parametrize(
    ("kind", "case"),
    [(k, case) for k in KINDS for case in CONVERSATIONS if k in OMNI_KINDS or "sound" not in case],
)
async def test_ids_positions_and_logits_equal_transformers(kind, case):
    turns, thinker = CONVERSATIONS[case](kind), thinker_of(kind)
    expected = qwen_reference.inputs(kind, turns)
    rows = (await prompt_processor(thinker).process(conversation(turns))).rows
    assert rows.ids == expected["input_ids"][0].tolist()
    torch.testing.assert_close(rows.positions, qwen_reference.positions(kind, expected).float())
    # The text request in the same steps has no features of its own.
    _, reply = thinker.run(
        thinker.reply([5, 6], max_tokens=60, ignore_eos=True), thinker.reply(rows, max_tokens=6)
    )
    assert_same(reply, qwen_reference.write(kind, expected, 6), tolerance=1e-3)


# The published files were written by a transformers that put all its own defaults into each encoder's part.
LEFTOVERS = {
    "_attn_implementation_autoset": True,
    "_name_or_path": "",
    "architectures": None,
    "bad_words_ids": None,
    "do_sample": False,
    "id2label": {"0": "LABEL_0", "1": "LABEL_1"},
    "max_length": 20,
    "pruned_heads": {},
    "return_dict": True,
    "torch_dtype": None,
    "use_bfloat16": False,
}


@pytest.mark.parametrize("kind", KINDS)
async def test_in_bfloat16_from_just_the_files_that_are_downloaded(kind, tmp_path):
    folder = shutil.copytree(tiny(kind), tmp_path / kind)
    config = json.loads((folder / "config.json").read_text())
    for name, part in config.get("thinker_config", config).items():
        if name in ("audio_config", "vision_config"):
            part |= LEFTOVERS
    (folder / "config.json").write_text(json.dumps(config))
    for name in ("vocab.json", "merges.txt") if (folder / "tokenizer.json").exists() else ():
        (folder / name).unlink()

    async def first_logits(thinker):
        rows = (await prompt_processor(thinker).process(conversation(mixed(kind)))).rows
        return thinker.answer(rows, max_tokens=2).logits[0].float()

    narrow = await first_logits(LocalThinker(folder, device="torch:cpu", dtype="bfloat16"))
    wide = await first_logits(thinker_of(kind))
    assert 0 < (narrow - wide).norm() / wide.norm() < 0.05


async def test_sparse_frames_are_interleaved_with_audio_as_in_transformers():
    kind, data = "qwen2_5_omni", qwen_media.video("qwen2_5_omni", frames=4, rate=Fraction(1, 3))
    turns = [("user", [File("video", data, True)])]
    expected = qwen_reference.inputs(kind, turns)
    rows = (await prompt_processor(thinker_of(kind)).process(conversation(turns))).rows
    assert rows.ids == expected["input_ids"][0].tolist()
    torch.testing.assert_close(rows.positions, qwen_reference.positions(kind, expected).float())


SMALL = {"min_pixels": 4096, "max_pixels": 4096}
ITEMS = [
    media("image", qwen_media.picture(0)),
    media("image", qwen_media.picture(1)),
    media("image", qwen_media.picture(0), **SMALL),
    media("audio", qwen_media.sound(0, 0.5)),
    media("audio", small_video(sound_seconds=2)),
    media("video", small_video(sound_seconds=2), **SMALL),
    media("video", small_video(sound_seconds=2), use_audio_in_video=True, **SMALL),
    media("video", small_video(sound_seconds=2), use_audio_in_video=True, num_frames=2, **SMALL),
    media("video", small_video(1, sound_seconds=2), use_audio_in_video=True, **SMALL),
]


async def logits_of(thinker, processor, numbers):
    rows = (await processor.process(asking(*(ITEMS[number] for number in numbers), "Why?"))).rows
    return torch.stack(thinker.answer(rows, max_tokens=2).logits)


@functools.cache
def uncached_logits(numbers):
    thinker = LocalThinker(tiny(QWEN3))
    return asyncio.run(logits_of(thinker, prompt_processor(thinker, cache_bytes=1), numbers))


@settings(max_examples=25)
@given(
    st.lists(
        st.lists(st.integers(0, len(ITEMS) - 1), min_size=1, max_size=2).map(tuple), min_size=2, max_size=6
    ),
    st.sampled_from([3_000, 8_000, 20_000, 1 << 30]),
)
def test_any_order_of_requests_and_evictions_gives_what_no_cache_gives(requests, cache_bytes):
    async def ask_all():
        processor = prompt_processor(thinker, cache_bytes)
        return [await logits_of(thinker, processor, numbers) for numbers in requests]

    thinker = thinker_of(QWEN3)  # Its prefix cache lives on from one example to the next.
    for numbers, logits in zip(requests, asyncio.run(ask_all()), strict=True):
        torch.testing.assert_close(logits, uncached_logits(numbers), atol=1e-4, rtol=0)


async def test_a_second_question_about_a_reduced_video_decodes_and_encodes_nothing():
    class Counting(Workers):
        jobs = 0

        def run(self, *work, **options):
            self.jobs += 1
            return super().run(*work, **options)

    thinker = thinker_of(QWEN3)
    processor, workers = prompt_processor(thinker, context=1600), Counting(thinker.backend)
    processor = dataclasses.replace(
        processor, encoder=dataclasses.replace(processor.encoder, workers=workers)
    )
    video = media("video", small_video(frames=48, sound_seconds=12), use_audio_in_video=True)
    first = await processor.process(asking(video, "What?"))
    assert [notice.code for notice in first.notices] == ["media_reduced"]
    assert 800 < len(first.rows.ids) <= 1400
    jobs = workers.jobs
    second = await processor.process(asking(video, "And what happens at the very end?"))
    assert workers.jobs == jobs > 0
    assert thinker.answer(first.rows, max_tokens=1).done.cached_tokens == 0
    assert thinker.answer(second.rows, max_tokens=1).done.cached_tokens > len(first.rows.ids) - 50


async def test_large_pictures_share_the_context_but_what_was_asked_for_is_kept():
    processor, large = prompt_processor(thinker_of(QWEN3), context=1600), qwen_media.picture(0, 1280, 1280)
    fixed = media("image", large, max_pixels=800 * 800)
    processed = await processor.process(asking(media("image", large), ITEMS[0], fixed, media("image", large)))
    assert [len(rows) for rows, _ in processed.rows.media] == [324, 8, 625, 324]
    assert [notice.message[:22] for notice in processed.notices] == [
        "messages[0].content[0]",
        "messages[0].content[3]",
    ]
    with pytest.raises(InvalidRequestError, match="context holds 1600"):
        await processor.process(asking(fixed, fixed, fixed))


@pytest.mark.parametrize("kind", OMNI_KINDS)
@pytest.mark.parametrize(("frames", "sound_seconds"), [(8, None), (8, 0.01), (8, 0.5), (8, 9), (1, 3)])
async def test_a_sound_track_of_any_length_or_none(kind, frames, sound_seconds):
    thinker = thinker_of(kind)
    video = media("video", small_video(0, frames, sound_seconds), use_audio_in_video=True, **SMALL)
    processed = await prompt_processor(thinker).process(asking(video))
    assert [notice.code for notice in processed.notices] == ["no_sound_track"] * (sound_seconds is None)
    audio_tokens = processed.rows.ids.count(thinker.family.timeline.markers["audio"][1])
    assert audio_tokens == pytest.approx((sound_seconds or 0) * thinker.family.audio.tokens_per_second, abs=2)
    assert thinker.answer(processed.rows, max_tokens=1).logits[0].isfinite().all()


@pytest.mark.parametrize(
    ("kind", "part", "cause"),
    [
        (QWEN3, media("image", qwen_media.picture()[:-300]), r"content\[1\]: .*picture"),
        (QWEN3, media("video", b"not a video" * 9), r"content\[1\]: .*video"),
        (QWEN3, media("audio", qwen_media.sound(seconds=40)), r"content\[1\]: .*audio"),
        (QWEN3, media("video", small_video(), fps=-1), r"content\[1\]: .*fps"),
        ("qwen2_5_vl", media("video", small_video(), use_audio_in_video=True), "cannot hear a video's sound"),
    ],
)
async def test_a_bad_item_is_named(kind, part, cause):
    with pytest.raises(InvalidRequestError, match=cause):
        await prompt_processor(thinker_of(kind), context=400).process(asking(ITEMS[0], part))


@pytest.mark.parametrize("size", [0, len(qwen_media.sound()) + 36, 0x7FFFF024, 0x80000024, 0xFFFFFFFF])
async def test_a_streamed_or_miscounted_wav_is_not_taken_for_a_truncated_one(size):
    whole, processor = qwen_media.sound(), prompt_processor(thinker_of(QWEN3))
    results = [
        await processor.process(asking(media("audio", data)))
        for data in (whole, b"RIFF" + size.to_bytes(4, "little") + whole[8:])
    ]
    assert results[0].rows.ids == results[1].rows.ids
    assert not results[1].notices


async def test_a_truncated_recording_gets_its_warning_from_the_cache_too():
    processor = prompt_processor(thinker_of(QWEN3))
    for _ in range(2):
        (notice,) = (await processor.process(asking(media("audio", qwen_media.sound()[:-300])))).notices
        assert notice.code == "media_truncated"
        assert notice.message.startswith("messages[0].content[0]: The audio is truncated")


async def test_too_many_items_are_refused_before_any_is_opened():
    processor = prompt_processor(thinker_of(QWEN3), image=1)
    with pytest.raises(InvalidRequestError, match=r"content\[2\]: This is image number 2.*may have 1"):
        await processor.process(asking(media("image", b"broken"), ITEMS[3], ITEMS[0]))


@pytest.mark.parametrize(
    "prompt",
    [
        {"messages": [{"role": "user"}] * 400},
        {"messages": [{"role": "user", "parts": [{"text": "a" * 99_000}]}]},
        {"messages": [{"role": "user"}], "tools": [json.dumps({"a": "a" * 99_000})]},
        {"messages": [{"role": "assistant", "tool_calls": [{"arguments": json.dumps({"a": "a" * 99_000})}]}]},
    ],
    ids=["messages", "text", "tools", "calls"],
)
async def test_a_far_too_long_prompt_is_refused_before_it_is_tokenized(prompt):
    with pytest.raises(InvalidRequestError, match=r"has over \d+ tokens"):
        await prompt_processor(thinker_of(QWEN3), context=400).process(Prompt(**prompt))
