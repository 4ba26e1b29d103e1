"""`tutti serve` with several models, and `compact` with its vision model, on real weights."""

import base64
import json

import numpy as np
import openai
import pytest
from PIL import Image

from tests.gateway.api.realtime.client import connect
from tests.support import pictures
from tests.support.clips import question
from tests.support.processes import ServerProcess, run_tutti
from tests.support.qwen import tiny

SPEECH = {"modalities": ["text", "audio"], "audio": {"voice": "alloy", "format": "wav"}}
SHORT = {"max_tokens": 24, "temperature": 0}
COLOUR = "What color is this?"


def test_speech_to_text_and_text_to_speech_need_no_language_model():
    names = ("--served-model-name", "ears,whisper", "voice")
    with ServerProcess("serve", "openai/whisper-base", "en_US-ljspeech-medium", *names) as server:
        client = server.ready().client()
        models = [(model.id, model.task) for model in client.models.list()]
        assert models == [("ears", "transcription"), ("whisper", "transcription"), ("voice", "speech")]
        assert list(server.stages()) == ["thinker", "talker", "code2wav"]
        text = "The cat sleeps in the garden."
        sound = client.audio.speech.create(model="voice", voice="alloy", input=text, response_format="wav")
        heard = client.audio.transcriptions.create(model="whisper", file=sound.content)
        assert "in the garden" in heard.text.lower()
        with pytest.raises(openai.BadRequestError, match="ears only transcribes"):
            client.chat.completions.create(model="ears", messages=[{"role": "user", "content": "Hi"}])


def plain(colour):
    return pictures.picture(Image.new("RGB", (256, 256), colour))


def part(kind, data):
    url = f"data:application/octet-stream;base64,{base64.b64encode(data).decode()}"
    return {"type": f"{kind}_url", f"{kind}_url": {"url": url}}


def user(*parts):
    return {
        "role": "user",
        "content": [{"type": "text", "text": x} if isinstance(x, str) else x for x in parts],
    }


@pytest.mark.slow
async def test_with_no_flags_pictures_and_video_are_answered_aloud(tmp_path):
    with ServerProcess("serve") as server:
        client = server.ready().client()

        def answer(*messages):
            reply = client.chat.completions.create(model="compact", messages=messages, **SPEECH, **SHORT)
            audio = reply.choices[0].message.audio
            assert len(audio.data) > 10_000
            return audio.transcript.lower()

        answer(user("Why is the sky blue?"))
        assert server.stages()["vision"].info.unloaded

        first = user(part("image", plain("red")), COLOUR)
        assert "red" in (said := answer(first))
        assert "red" in answer(first, {"role": "assistant", "content": said}, user("Name its color again."))
        assert "green" in answer(user(part("image", plain("green")), part("audio", question(COLOUR))))
        film = pictures.video([np.array(Image.new("RGB", (128, 128), "blue"))] * 4)
        assert "blue" in answer(user(part("video", film), COLOUR))

        (tmp_path / "a.png").write_bytes(plain("red"))
        assert "red" in run_tutti("ask", tmp_path / "a.png", COLOUR, "--url", server.url).stdout.lower()
        (tmp_path / "rows.jsonl").write_text(json.dumps({"prompt": COLOUR, "image": "a.png"}))
        run_tutti("batch", tmp_path / "rows.jsonl", "-o", tmp_path / "out", "--url", server.url, "--seed", 1)
        assert "red" in json.loads((tmp_path / "out" / "results.jsonl").read_text())["text"].lower()

        async with connect(server.url) as live:
            shown = {"type": "input_image", "image_url": part("image", plain("red"))["image_url"]["url"]}
            content = [shown, {"type": "input_text", "text": COLOUR}]
            item = {"type": "message", "role": "user", "content": content}
            await live.connection.conversation.item.create(item=item)
            assert "red" in (await live.respond()).output[0].content[0].transcript.lower()


@pytest.mark.slow
def test_two_chat_models_share_a_voice_and_a_lost_vision_model_harms_neither(tmp_path):
    flags = ("--served-model-name", "a", "b", "--vision-model", tmp_path / "lost", "--asr-model", "none")
    with ServerProcess("serve", "compact", tiny("qwen2_5_vl"), *flags, "--image-model", "none") as server:
        client, picture = server.ready().client(), user(part("image", plain("red")), COLOUR)
        roles = [stage["role"] for stage in server.health().json()["stages"]]
        assert roles == ["thinker", "thinker", "talker", "code2wav", "vision"]
        with pytest.raises(openai.InternalServerError, match="lost is not a folder"):
            client.chat.completions.create(model="a", messages=[picture])
        for name, message in (("a", user("Hi")), ("b", picture)):
            reply = client.chat.completions.create(model=name, messages=[message], **SPEECH, **SHORT)
            assert (reply.model, bool(reply.choices[0].message.audio)) == (name, True)
        assert server.health().status_code == 200
