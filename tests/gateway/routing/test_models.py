"""Several models behind one gateway: which stages a request reaches, and what the gateway says of each."""

import asyncio
import base64

import pytest

from tests.gateway.api.realtime.client import connect
from tests.gateway.routing.test_stages import spec
from tests.gateway.scripted import QUESTION, SPOKEN, Stage, for_ever, gateway, until
from tutti.client import AsyncClient
from tutti.errors import NotFoundError
from tutti.v1.prompt_pb2 import Segment, TranscriptDone
from tutti.v1.stage_pb2 import MODALITY_AUDIO, MODALITY_IMAGE, MODALITY_TEXT, MODALITY_VIDEO
from tutti.v1.thinker_pb2 import HearResponse
from tutti_gateway.routing import pool

PICTURE = "data:image/png;base64," + base64.b64encode(b"pixels").decode()
SEES = [MODALITY_TEXT, MODALITY_IMAGE, MODALITY_VIDEO]
RECORDING = {"files": {"file": b"sound"}}


async def hear(requests, write):
    await write(HearResponse(segment=Segment(text="Heard.")))
    await write(HearResponse(done=TranscriptDone()))


def cascade(name, voice="ann", **thinker):
    speech = {"model": name, "voices": [voice], "tts_model": "tts"}
    return Stage("thinker", model=name, **thinker), Stage("talker", **speech), Stage("code2wav", **speech)


def omni(name):
    """All have the same widths, as fine-tunes of one model do."""
    states, codes = [spec("states")], [spec("codes")]
    return (
        Stage("thinker", model=name, gives=states),
        Stage("talker", model=name, takes=states, gives=codes),
        Stage("code2wav", model=name, takes=codes),
    )


def whisper():
    return Stage("thinker", hear, model="whisper", inputs=[MODALITY_AUDIO], stands_alone=True)


def reader():
    speech = {"model": "reader", "voices": ["bob"], "tts_model": "other/tts", "stands_alone": True}
    return Stage("talker", **speech), Stage("code2wav", **speech)


def with_vision(script=None):
    """The stages and settings of a text model that hands pictures to another."""
    stages = (*cascade("text", vision_model="eyes"), Stage("thinker", script, model="eyes", inputs=SEES))
    return stages, {"thinker": (stages[0].address,), "vision": (stages[3].address,)}


def about_picture(*later_turns):
    content = [{"type": "image_url", "image_url": {"url": PICTURE}}, {"type": "text", "text": "What?"}]
    later = [{"role": role, "content": "So"} for role in later_turns]
    return {**SPOKEN, "messages": [{"role": "user", "content": content}, *later]}


def counts(stages):
    return [len(stage.starts) for stage in stages]


def error_of(response):
    return response.status_code, response.json()["error"]["message"]


async def listing(apis):
    return {model["id"]: model for model in (await apis.http.get("/v1/models")).json()["data"]}


async def test_a_name_chooses_the_replicas_and_no_name_the_first():
    stages = [Stage("thinker", model=name) for name in ("b", "a", "a")]
    stages[0].info.aliases.append("bee")
    async with gateway(*stages) as apis:
        asked = [await apis.chat({**QUESTION, "model": name}) for name in ("", "bee", "a", "a", "b")]
        unknown = await apis.chat({**QUESTION, "model": "c"})
        models, alias = await listing(apis), (await apis.http.get("/v1/models/bee")).json()
        metrics = await apis.metrics()
    assert [response.json()["model"] for response in asked] == ["b", "b", "a", "a", "b"]
    assert counts(stages) == [3, 1, 1]
    assert error_of(unknown) == (
        404,
        "The model 'c' is not served here. Ask for 'b' or 'a', or leave `model` out.",
    )
    assert [(name, model["root"]) for name, model in models.items()] == [("b", "b"), ("bee", "b"), ("a", "a")]
    assert alias == models["bee"]
    assert [metrics["tutti_model_requests_total", name, "ok"] for name in "ab"] == [2, 3]
    assert ("tutti_model_replica", "a", stages[2].address) in metrics


async def test_models_keep_their_own_speech_stages_and_a_text_model_borrows_a_voice():
    one, two, text, mute = omni("one"), omni("two"), cascade("text"), Stage("thinker", model="mute")
    async with gateway(*one, *two, *text, mute) as apis:
        for name in ("two", "two", "mute", "one"):
            assert (await apis.chat({**SPOKEN, "model": name})).status_code == 200
        two[1].state = "draining"
        await apis.http.get("/health")
        assert (await apis.chat({**SPOKEN, "model": "two"})).status_code == 503
    assert [counts(x) for x in (one, two, text, [mute])] == [[1, 1, 1], [2, 2, 2], [0, 1, 1], [1]]


async def test_a_model_does_not_borrow_a_voice_while_its_own_loads():
    own, text = omni("own"), cascade("text")
    own[1].state = "loading"
    async with gateway(*own, *text) as apis:
        status, message = error_of(await apis.chat(SPOKEN))
        assert (await apis.chat({**SPOKEN, "model": "text"})).status_code == 200
    assert (status, "still loading" in message, counts(text)) == (503, True, [1, 1, 1])


async def test_an_error_names_a_model_that_can():
    speaker, mute = omni("speaker"), Stage("thinker", model="mute")
    speaker[0].info.inputs.append(MODALITY_IMAGE)
    async with gateway(mute, *speaker) as apis:
        for body in (SPOKEN, {**about_picture(), "modalities": ["text"], "audio": None}):
            status, message = error_of(await apis.chat(body))
            assert (status, "Ask for the model 'speaker', which can." in message) == (400, True)
        assert (await apis.http.get("/health")).status_code == 200
        hearing = await apis.http.post("/v1/audio/transcriptions", **RECORDING)
        drawing = await apis.http.post("/v1/images/generations", json={"prompt": "A cat"})
    assert "`tutti serve openai/whisper-base`" in hearing.text
    assert "--image-model SimianLuo/" in drawing.text


async def test_a_full_queue_or_a_dead_thinker_harms_no_other_model():
    busy, dead, idle = Stage("thinker", for_ever, model="busy"), *(Stage("thinker", model=x) for x in "di")
    async with gateway(busy, dead, idle, max_concurrent_requests=1, max_queued_requests=1) as apis:
        held = [asyncio.create_task(apis.chat(QUESTION)) for _ in range(2)]
        await until(lambda: apis.gateway.admission.replies.waiting)
        await dead.stop()
        asked = [await apis.chat({**QUESTION, "model": name}) for name in ("busy", "d", "i")]
        health, metrics = await apis.health_is(200), await apis.metrics()
        for task in held:
            task.cancel()
    assert [response.status_code for response in asked] == [429, 503, 200]
    assert [model["serving"] for model in health["models"]] == [True, False, True]
    assert [metrics["tutti_model_serving", name] for name in "di"] == [0, 1]
    assert [metrics["tutti_admission_running", name] for name in ("replies", "replies:i")] == [1, 0]


async def test_required_models_decide_the_default_and_the_health():
    other, first = Stage("thinker", model="other"), Stage("thinker", model="first")
    first.state = "loading"
    async with gateway(other, first, required_models=("first", "other")) as apis:
        assert (await apis.health_is(503))["model"] == "first"
        asked = [await apis.chat({**QUESTION, "model": name}) for name in ("", "first", "other")]
        assert [response.status_code for response in asked] == [503, 503, 200]
        first.state = "serving"
        await apis.health_is(200)
        assert (await apis.chat(QUESTION)).json()["model"] == "first"
        await other.stop()
        await apis.health_is(503)


async def test_the_talker_of_a_loading_model_does_not_pass_for_that_model():
    chat = cascade("chat")
    chat[0].state = "loading"
    async with gateway(whisper(), *chat, required_models=("whisper", "chat")) as apis:
        assert (await apis.http.get("/health")).status_code == 503


async def test_a_rolling_update_to_another_model_moves_the_default_and_keeps_the_voice(monkeypatch):
    monkeypatch.setattr(pool, "_LOOK_UP_SECONDS", 0.02)
    old = Stage("thinker", model="a", host="127.0.0.2")
    new = Stage("thinker", model="b", host="127.0.0.3", port=old.port)
    old_speech, new_speech = cascade("a")[1:], cascade("b")[1:]
    options = {"resolve": lambda _: ["127.0.0.2", "127.0.0.3"], "thinker": (f"thinker.test:{old.port}",)}
    async with gateway(old, new, *old_speech, *new_speech, **options) as apis:
        for leaving, model in ((old_speech, "a"), ([old], "b")):
            for stage in leaving:
                stage.state = "draining"
            assert (await apis.http.get("/health")).status_code == 200
            assert (await apis.chat(SPOKEN)).json()["model"] == model
    assert counts(new_speech) == [2, 2]


async def test_a_conversation_with_a_picture_goes_to_the_vision_model_and_keeps_its_voice():
    stages, settings = with_vision()
    async with gateway(*stages, **settings) as apis:
        for body in (SPOKEN, about_picture(), about_picture("assistant", "user")):
            reply = (await apis.chat(body)).json()
            assert (reply["model"], "audio" in reply["choices"][0]["message"]) == ("text", True)
        assert counts(stages) == [1, 3, 3, 2]
        async with connect(apis.http.base_url) as client:
            item = {
                "type": "message",
                "role": "user",
                "content": [{"type": "input_image", "image_url": PICTURE}],
            }
            await client.connection.conversation.item.create(item=item)
            assert (await client.respond()).status == "completed"
        models, health = await listing(apis), await apis.health_is(200)
    assert counts(stages) == [1, 4, 4, 3]
    assert list(models) == ["text", "eyes"]
    assert (models["text"]["inputs"], models["text"]["vision_model"]) == (["text", "image", "video"], "eyes")
    assert [stage["role"] for stage in health["stages"]] == ["thinker", "talker", "code2wav", "vision"]


@pytest.mark.parametrize("state", ["loading", "draining", "busy"])
async def test_a_vision_model_in_trouble_fails_only_the_requests_that_need_it(state):
    stages, settings = with_vision(for_ever)
    stages[3].state = state
    async with gateway(*stages, **settings, max_concurrent_requests=1, max_queued_requests=0) as apis:
        first = asyncio.create_task(apis.chat(about_picture()))
        await until(lambda: first.done() or stages[3].open_calls)
        assert (await apis.chat(about_picture())).status_code == (429 if state == "busy" else 503)
        assert (await apis.chat(SPOKEN)).status_code == 200
        assert (await apis.http.get("/health")).status_code == 200
        first.cancel()


async def test_a_vision_model_neither_stands_in_for_a_loading_thinker_nor_is_served_unasked():
    stages, settings = with_vision()
    stages[0].state, stages[0].info.vision_model = "loading", ""
    async with gateway(*stages, **settings) as apis:
        assert (await apis.chat(QUESTION)).status_code == 503
        await apis.health_is(503)
        stages[0].state = "serving"
        await apis.health_is(200)
        assert (await apis.chat(about_picture())).status_code == 400
        assert list(await listing(apis)) == ["text"]


async def test_a_missing_vision_stage_is_named():
    async with gateway(*cascade("text", vision_model="eyes")) as apis:
        status, message = error_of(await apis.chat(about_picture()))
    assert (status, "Start eyes with `tutti stage vision`" in message) == (400, True)


async def test_speech_to_text_alone_and_text_to_speech_alone():
    async with gateway(whisper()) as apis:
        assert (await apis.http.post("/v1/audio/transcriptions", **RECORDING)).json()["text"] == "Heard."
        assert "only transcribes, and cannot chat" in (await apis.chat(QUESTION)).text
        assert (await apis.health_is(200))["model"] == "whisper"
    async with gateway(*reader()) as apis:
        assert (await apis.http.post("/v1/audio/speech", json={"input": "Hi", "model": "tts-1"})).is_success
        assert "`tutti serve compact`" in (await apis.chat(QUESTION)).text
        (model,) = (await listing(apis)).values()
        assert (await apis.health_is(200))["outputs"] == ["audio"]
    assert (model["task"], model["inputs"], model["outputs"]) == ("speech", ["text"], ["audio"])


async def test_beside_a_chat_model_they_are_the_default_for_their_route():
    ears, voice = whisper(), reader()
    chat = cascade("chat", inputs=[MODALITY_TEXT, MODALITY_AUDIO], asr_model="small")
    async with gateway(ears, *voice, *chat) as apis:
        assert (await apis.chat(SPOKEN)).json()["model"] == "chat"
        chat[0].script = hear
        for name in ("whisper-1", "whisper", "small"):
            await apis.http.post("/v1/audio/transcriptions", data={"model": name}, **RECORDING)
        for name in ("tts-1", "other/tts", "chat"):
            await apis.http.post("/v1/audio/speech", json={"input": "Hi", "model": name})
        voices = [(await apis.http.get(f"/v1/audio/voices{x}")).json()["voices"] for x in ("", "?model=chat")]
        status, message = error_of(await apis.chat({**QUESTION, "model": "reader"}))
    assert (counts([ears]), counts(voice), counts(chat)) == ([2], [2, 2], [2, 2, 2])
    assert voices == [["bob"], ["ann"]]
    assert (status, "Ask for the model 'chat'" in message) == (400, True)


async def test_a_name_that_is_mapped_to_another_models_voice_means_the_default():
    chat, voice = cascade("chat"), reader()
    async with (
        gateway(*chat, *voice, voice_map=("alloy=bob",)) as apis,
        connect(apis.http.base_url) as client,
    ):
        await apis.chat({**SPOKEN, "audio": {"format": "pcm16", "voice": "alloy"}})
        await apis.http.post("/v1/audio/speech", json={"input": "Hi", "voice": "alloy"})
        await client.update(audio={"output": {"voice": "alloy"}})
    sent = [(x.voice, x.voice_follows_language) for x in (*chat[1].starts, *voice[0].starts)]
    assert sent == [("ann", True), ("bob", False)]


async def test_a_chat_reply_with_pictures_gives_the_name_that_was_asked_for():
    async with gateway(Stage("thinker", model="chat"), Stage("diffusion", model="ink")) as apis:
        replies = [await apis.chat({**QUESTION, "modalities": ["image"], "model": x}) for x in ("chat", "")]
    assert [reply.json()["model"] for reply in replies] == ["chat", "ink"]


async def test_grpc_and_the_client_choose_a_model():
    first, second, ears = cascade("first"), cascade("second", "bob"), [whisper(), whisper()]
    painters = [Stage("diffusion", model=name) for name in ("oil", "ink")]
    ears[1].info.model = "large"
    async with (
        gateway(*first, *second, *ears, *painters) as apis,
        AsyncClient(f"127.0.0.1:{apis.gateway.settings.grpc_port}") as client,
    ):
        await client.chat("Hi", model="second", speak=True)
        await client.speak("Hi", model="second")
        await client.transcribe(b"sound", model="large")
        await client.draw("A cat", model="ink")
        with pytest.raises(NotFoundError):
            await client.chat("Hi", model="third")
        described = await client.describe()
    assert [counts(x) for x in (first, second, ears, painters)] == [[0, 0, 0], [1, 2, 2], [0, 1], [0, 1]]
    assert [(x.name, x.task) for x in described.models[1::2]] == [
        ("second", "chat"),
        ("large", "transcription"),
        ("ink", "images"),
    ]


async def test_a_realtime_session_keeps_the_model_that_it_connected_to():
    first, second = cascade("first"), cascade("second", "bob")
    async with gateway(*first, *second) as apis, connect(apis.http.base_url, model="second") as client:
        await client.write("Hi")
        assert (await client.respond()).status == "completed"
        await client.connection.session.update(session={"type": "realtime", "model": "first"})
        assert "?model=first" in (await client.next("error")).error.message
    assert (counts(first), counts(second), second[1].starts[0].voice) == ([0, 0, 0], [1, 1, 1], "bob")
