"""Live mode, with a microphone that repeats a recorded question. So a test reads only the first turns."""

import contextlib
import itertools
import re

import numpy as np
import pytest
import pytest_asyncio
from playwright.async_api import expect

from tests.gateway.api.realtime.client import silence, speech
from tests.gateway.api.realtime.test_session import Thinker, lasts, says
from tests.gateway.api.realtime.test_transcription import LiveThinker
from tests.gateway.playground.page import LISTEN, SENSES, ask, button, first_sound, said
from tests.gateway.scripted import Stage, gateway, until
from tests.support import smart_turn
from tutti.sound import whole_file
from tutti.v1.stage_pb2 import MODALITY_AUDIO, MODALITY_IMAGE

pytestmark = [pytest.mark.asyncio(loop_scope="module"), pytest.mark.slow]

QUESTION = "What is the capital of France?"
# Twenty seconds of it are spoken, and the microphone interrupts after about three.
STORY = " ".join(f"word{n}" for n in range(40))
# Keeps what the page opens, and the events that it sends other than sound.
WATCH = """() => {
  Object.assign(window, { tracks: [], sent: [] });
  const open = navigator.mediaDevices.getUserMedia.bind(navigator.mediaDevices);
  navigator.mediaDevices.getUserMedia = async (wanted) => {
    const stream = await open(wanted);
    tracks.push(...stream.getTracks());
    return stream;
  };
  const { send } = WebSocket.prototype;
  WebSocket.prototype.send = function (text) {
    const event = JSON.parse(text);
    if (event.type !== "input_audio_buffer.append") sent.push(event);
    send.call(this, text);
  };
}"""


def without_pauses(pcm):
    """The voice pauses after its first word, which could end a turn."""
    pieces = np.array_split(np.frombuffer(pcm, "<i2"), len(pcm) // len(silence(20)))
    return b"".join(piece.tobytes() for piece in pieces if piece.max() > 1000)


def hearing(*turns, **options):
    """A thinker that hears these in the first turns, however often it is asked to transcribe each."""
    begun = []
    thinker = LiveThinker(words=(turns[: len(begun)][-1] for _ in itertools.count()), **options)
    thinker.live_starts = begun
    return thinker


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def talk_to(launch, visit, tmp_path_factory):
    recording = tmp_path_factory.mktemp("microphone") / "question.wav"
    recording.write_bytes(whole_file(silence(1000) + without_pauses(speech(QUESTION)) + silence(2500), "wav"))

    @contextlib.asynccontextmanager
    async def visiting(url):
        async with visit(url, browser, permissions=["microphone", "camera"]) as page:
            await page.evaluate(LISTEN)
            await page.evaluate(WATCH)
            yield page

    async with await launch(f"--use-file-for-fake-audio-capture={recording}") as browser:
        yield visiting


def serving(thinker, code2wav=None, **settings):
    stages = thinker, Stage("talker"), Stage("code2wav", code2wav)
    return gateway(*stages, turn_model=str(smart_turn.model_file()), **settings)


def kinds_in(start):
    return [
        part.media.modality for turn in start.prompt.messages for part in turn.parts if part.HasField("media")
    ]


async def test_it_captions_answers_is_interrupted_and_shares_the_typed_conversation(talk_to):
    thinker = hearing(QUESTION, "Wait.", script=says(STORY))
    async with (
        serving(thinker, lasts(20), api_key="sé/same=") as apis,
        talk_to(apis.gateway.settings.url) as page,
    ):
        await page.get_by_label("API key").fill("sé/same=")
        await page.keyboard.press("Enter")
        await ask(page, "Typed")
        thinker.may_transcribe.clear()
        await button(page, "Live").click()
        spoken = page.locator("article").nth(1)
        await expect(spoken.locator(".question")).to_have_text("What is")
        thinker.may_transcribe.set()
        await expect(spoken.locator(".question")).to_have_text(QUESTION)
        await expect(spoken.locator(".note")).to_have_text("Interrupted.")
        await until(lambda: any(said(start)[-1] == ("user", "Wait.") for start in thinker.replies))
        history = said(next(start for start in thinker.replies if said(start)[-1] == ("user", "Wait.")))
        *before, (_, heard), _ = history
        assert before == [("user", "Typed"), ("assistant", STORY), ("user", QUESTION)]
        assert STORY.startswith(heard)
        assert 0 < len(heard) < len(STORY) / 2
        await expect(spoken.locator(".words")).to_have_text(heard)

        played, sent = await page.evaluate("[played, sent]")
        cut = next(event for event in sent if event["type"] == "conversation.item.truncate")
        assert len(heard) / len(STORY) == pytest.approx(cut["audio_end_ms"] / 20_000, abs=0.05)
        assert sum(piece["seconds"] for piece in played if piece.get("cut")) > 25  # Of the first two replies.
        assert sent[0]["session"]["audio"]["input"]["turn_detection"] == {"type": "semantic_vad"}
        assert await page.evaluate("tracks[0].getSettings().echoCancellation")

        await button(page, "Mute").click()
        assert await page.evaluate("tracks[0].enabled") is False
        await page.locator("#end-live").click()
        assert await page.evaluate("tracks.map(x => x.readyState)") == ["ended"]
        await expect(button(page, "Stop")).to_be_hidden()
        await page.get_by_label("Message").focus()
        await ask(page, "Typed again")
    assert said(thinker.replies[-1])[:4] == history[:4]


async def test_the_model_sees_the_latest_frame_and_a_sound_without_words_leaves_nothing(talk_to):
    thinker = hearing("One", "", "Two", partial="")
    async with serving(thinker) as apis, talk_to(apis.gateway.settings.url) as page:
        await button(page, "Live").click()
        await button(page, "Camera").click()
        await expect(page.locator("article").nth(1).locator(".question p")).to_have_text("Two")
        await expect(page.locator("article").nth(1).locator(".words")).to_have_text("Hello there.")
        await expect(page.locator("article").nth(1).locator("img")).to_have_js_property("naturalWidth", 512)
        start = next(start for start in thinker.replies if said(start)[-1] == ("user", "Two"))
        assert [text for _, text in said(start) if text] == ["One", "Hello there.", "Two"]
        assert kinds_in(start) == [MODALITY_IMAGE]
        await expect(page.get_by_role("alert")).to_be_hidden()

        apis.gateway.shutdown.begun.set()
        await expect(page.get_by_role("alert")).to_contain_text("shutting down")
        await expect(page.get_by_label("Live mode")).to_be_hidden()
        assert await page.evaluate("tracks.map(x => x.readyState)") == ["ended"] * 2


async def test_a_model_with_its_own_audio_encoder_gets_the_sound_again_and_what_is_typed_meanwhile(talk_to):
    thinker = Thinker(words=itertools.repeat(QUESTION), asr_model="")
    async with serving(thinker) as apis, talk_to(apis.gateway.settings.url) as page:
        await button(page, "Live").click()
        await expect(page.locator(".heard").first).to_have_text(f"Heard: {QUESTION}")
        assert 1 < await page.locator(".question audio").first.evaluate("audio => audio.duration") < 5
        await page.get_by_label("Message").fill("Typed")
        await page.keyboard.press("Enter")

        def with_typed():
            return [start for start in thinker.replies if any("Typed" in text for _, text in said(start))]

        await until(lambda: len(with_typed()) > 1)
    typed, spoken = with_typed()[:2]
    assert MODALITY_AUDIO in kinds_in(typed)
    assert spoken.prompt.messages[-1].parts[0].media.modality == MODALITY_AUDIO


async def test_the_devices_close_when_the_page_is_left_or_the_model_changes_while_it_connects(talk_to):
    hold = """() => {
      const open = navigator.mediaDevices.getUserMedia;
      const allowed = new Promise((resolve) => (window.allow = resolve));
      navigator.mediaDevices.getUserMedia = (wanted) => allowed.then(() => open(wanted));
    }"""
    stages = [Stage("thinker", model=name, inputs=SENSES) for name in ("one", "two")]
    async with gateway(*stages) as apis, talk_to(apis.gateway.settings.url) as page:

        async def tracks_are(*states):
            check = """async (states) => {
              const agree = () => `${tracks.map((x) => x.readyState)}` === states;
              for (let n = 0; n < 600 && !agree(); n++) await new Promise((done) => setTimeout(done, 100));
              return agree();
            }"""
            assert await page.evaluate(check, ",".join(states))

        await page.evaluate(hold)
        await button(page, "Live").click()
        await page.get_by_label("Model", exact=True).select_option("two")
        await page.evaluate("allow()")
        await tracks_are("ended")

        await button(page, "Live").click()
        await button(page, "Camera").click()
        await tracks_are("ended", "live", "live")
        await page.evaluate("dispatchEvent(new Event('pagehide'))")
        await tracks_are("ended", "ended", "ended")


async def test_the_default_model_answers_hands_free(talk_to, compact):
    async with talk_to(compact.url) as page:
        await button(page, "Live").click()
        question = page.locator(
            "article", has=page.locator(".question", has_text=re.compile("capital of France"))
        )
        await expect(question.locator(".words", has_text="Paris").first).to_be_visible()
        await first_sound(page)
        assert (await page.evaluate("played"))[0]["state"] == "running"
