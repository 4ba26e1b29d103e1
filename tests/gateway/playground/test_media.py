"""Recording, attaching and playing."""

import io

import av
import numpy as np
import pytest
from playwright.async_api import expect

from tests.gateway.playground.page import (
    LISTEN,
    SENSES,
    ask,
    attach,
    button,
    drone,
    file,
    first_sound,
    type_in,
)
from tests.gateway.scripted import Stage, chain
from tutti.sound import whole_file
from tutti.v1.stage_pb2 import MODALITY_AUDIO, MODALITY_VIDEO

pytestmark = pytest.mark.asyncio(loop_scope="module")

PHONE = {"viewport": {"width": 360, "height": 700}, "has_touch": True, "permissions": ["microphone"]}


def movie(container, sound_codec, picture_codec=None):
    with av.open(data := io.BytesIO(), "w", format=container) as output:
        sound = av.AudioFrame.from_ndarray(np.zeros((1, 4800), np.float32), format="flt", layout="mono")
        sound.sample_rate = 48_000
        tracks = [(output.add_stream(sound_codec, rate=48_000, layout="mono"), sound)]
        if picture_codec:
            picture = av.VideoFrame.from_ndarray(np.zeros((32, 32, 3), np.uint8))
            tracks.append((output.add_stream(picture_codec, rate=1, width=32, height=32), picture))
        for stream, frame in tracks:
            output.mux([*stream.encode(frame), *stream.encode(None)])
    return data.getvalue()


async def test_a_files_kind_follows_its_content(playground):
    sounds = [
        file("a.webm", "video/webm", movie("webm", "libopus")),
        file("b.mp4", "video/mp4", movie("mp4", "aac")),
        file("c.ogg", "video/ogg", movie("ogg", "libopus")),
        file("d", "application/octet-stream", whole_file(bytes(100), "wav")),
    ]
    # Chromium cannot decode MPEG-4 part 2, and would play these as sound.
    videos = [
        file("e.mkv", "video/x-matroska", movie("matroska", "libopus", "mpeg4")),
        file("f.mp4", "video/mp4", movie("mp4", "aac", "mpeg4")),
    ]
    async with playground(thinker := Stage("thinker", inputs=SENSES)) as page:
        await attach(page, *sounds, *videos)
        await ask(page, "")
    kinds = [part.media.modality for part in thinker.starts[0].prompt.messages[0].parts]
    assert kinds == [MODALITY_AUDIO] * 4 + [MODALITY_VIDEO] * 2


async def test_a_recording_survives_a_double_click_and_can_be_cancelled_by_touch(playground):
    async with playground(thinker := Stage("thinker", inputs=SENSES), browser=PHONE) as page:
        await button(page, "Record a question").dblclick()
        await expect(button(page, "Send the recording")).to_be_visible()
        await button(page, "Cancel the recording").tap()
        await expect(button(page, "Record a question")).to_be_visible()
        # Two presses that the browser does not take for a double click, as from a keyboard.
        await page.locator("#record").evaluate("button => { button.click(); button.click(); }")
        await expect(page.get_by_role("alert")).to_contain_text("too short")
        await page.get_by_label("Message").focus()
        await ask(page, "Hi")
    (start,) = thinker.starts
    assert [part.text for part in start.prompt.messages[0].parts] == ["Hi"]


async def test_playing_a_sound_silences_the_reply(playground):
    _, talker, code2wav = chain(code2wav=drone)
    async with playground(Stage("thinker", inputs=SENSES), talker, code2wav) as page:
        await page.evaluate(LISTEN)
        await attach(page, file("a.wav", "audio/wav", whole_file(bytes(48_000 * 20), "wav")))
        await type_in(page, "Hi")
        await first_sound(page)
        assert not (await page.evaluate("played"))[-1].get("cut")
        await page.locator("audio").evaluate("audio => audio.play()")
        assert (await page.evaluate("played"))[-1].get("cut")
        await expect(page.locator("audio")).to_have_js_property("paused", False)
        await expect(page.locator(".reply")).to_have_attribute("aria-busy", "true")
