"""`tutti serve` with SmolVLM2's real weights, Whisper and Piper."""

import base64
import io

import numpy as np
import pytest
from PIL import Image, ImageDraw

from tests.support import clips, pictures
from tests.support.processes import ServerProcess
from tutti_runtime.families.smolvlm.spec import VIDEO

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def client():
    with ServerProcess("serve", VIDEO) as server:
        yield server.ready().client()


def circle(colour):
    image = Image.new("RGB", (320, 240), "white")
    ImageDraw.Draw(image).circle((160, 120), 80, colour)
    return image


def part(kind, data, **options):
    url = f"data:application/octet-stream;base64,{base64.b64encode(data).decode()}"
    return {"type": f"{kind}_url", f"{kind}_url": {"url": url, **options}}


def ask(client, *parts, history=(), **options):
    content = [{"type": "text", "text": x} if isinstance(x, str) else x for x in parts]
    messages = [*history, {"role": "user", "content": content}]
    return client.chat.completions.create(model=VIDEO, messages=messages, max_tokens=24, **options)


def test_a_spoken_question_about_a_picture_is_answered_aloud(client):
    question = part("audio", clips.question("What color is the circle?"))
    # The reply is one word. Whisper hears a lone "green" as "three", also from Piper's own library.
    speech = {"modalities": ["text", "audio"], "audio": {"voice": "alloy", "format": "wav"}, "seed": 1}
    audio = (
        ask(client, part("image", pictures.picture(circle("yellow"))), question, **speech)
        .choices[0]
        .message.audio
    )
    assert "yellow" in audio.transcript.lower() and audio.transcript[0] != " "
    heard = client.audio.transcriptions.create(
        model="whisper-1", file=io.BytesIO(base64.b64decode(audio.data))
    )
    assert "yellow" in heard.text.lower()


def test_a_later_turn_sees_the_picture_from_the_prefix_cache(client):
    system, picture = (
        {"role": "system", "content": "Answer briefly."},
        part("image", pictures.picture(circle("red"))),
    )
    first = ask(client, picture, "What shape is this?", history=[system])
    asked = {"role": "user", "content": [picture, {"type": "text", "text": "What shape is this?"}]}
    answered = {"role": "assistant", "content": first.choices[0].message.content}
    second = ask(
        client, "What color is it?", history=[system, asked, answered], extra_body={"include_timings": True}
    )
    assert "red" in second.choices[0].message.content.lower()
    assert second.timings["stages"][0]["cached_tokens"] > first.usage.prompt_tokens - 32


def test_a_video_is_seen_and_its_sound_track_is_heard(client):
    samples, rate = clips.spoken("The password is elephant.")
    frames = [np.asarray(circle("blue"))] * 20
    video = pictures.video(frames, kind="mp4", sound=samples, sound_rate=rate)

    def answer(question, **options):
        return ask(client, part("video", video, **options), question).choices[0].message.content.lower()

    assert "blue" in answer("What color is the circle?")
    assert "elephant" in answer("What is the password?", use_audio_in_video=True)
    assert "elephant" not in answer("What is the password?")
