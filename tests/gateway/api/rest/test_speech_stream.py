"""Text that streams in to speech: the WebSocket, the gRPC call and the Python client."""

import asyncio
import base64
import io
import json
import random
import wave

import pytest
import websockets

from tests.gateway.api.realtime.test_session import socket
from tests.gateway.pipeline.test_omni import omni
from tests.gateway.scripted import ACCEPTED, DONE, Stage, for_ever, gateway, talk, until
from tutti.client import AsyncClient, Client
from tutti.errors import InvalidRequestError, UnavailableError
from tutti.v1.gateway_pb2 import SpeakRequest, SpeakStreamRequest
from tutti.v1.talker_pb2 import TalkResponse
from tutti.v1.tensor_pb2 import Frame
from tutti_gateway.pipeline import streamed_text
from tutti_gateway.pipeline.call import Call

PATH = "/v1/audio/speech/stream"
TEXT = "Dr. Smith paid $12.50 for it, on 3 May. Was that too much? 😀 She thought so.\n\nWe did not"
TIMED = {"stream_audio": True, "response_format": "pcm", "word_timestamps": True}


def cut(text, seed):
    places = sorted(random.Random(seed).sample(range(len(text)), len(text) // 4))
    return [text[start:end] for start, end in zip([0, *places], [*places, None], strict=True)]


async def each(pieces):
    for piece in pieces:
        yield piece


async def send(connection, kind, **fields):
    await connection.send(json.dumps({"type": kind, **fields}))


async def read_until(connection, kind):
    """Audio is given as a message of the type "bytes"."""
    seen = []
    async with asyncio.timeout(60):
        while not seen or seen[-1]["type"] != kind:
            data = await connection.recv()
            seen.append({"type": "bytes", "data": data} if isinstance(data, bytes) else json.loads(data))
    return seen


def client_of(apis):
    return AsyncClient(f"127.0.0.1:{apis.gateway.settings.grpc_port}")


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (
            TEXT,
            [
                "Dr. Smith paid $12.50 for it, on 3 May.",
                "Was that too much?",
                "😀 She thought so.",
                "We did not",
            ],
        ),
        ('"Go." Then, e.g. J. Doe went.\r\n\r\n1. Stop. ', ['"Go."', "Then, e.g. J. Doe went.", "1. Stop."]),
        ("你好。再见！", ["你好。", "再见！"]),
        ("Run ```a. b``` now. ... Yes", ["Run ```a. b``` now.", "... Yes"]),
        ("word " * 150, ["word " * 99 + "word", "word " * 49 + "word"]),
        (" \n ", []),
    ],
)
async def test_sentences_do_not_depend_on_how_the_text_is_cut(text, expected):
    for pieces in ([text], text, *(cut(text, seed) for seed in range(5))):
        assert [x async for x in streamed_text.sentences("", each(pieces))] == expected


async def test_each_sentence_is_a_file_that_comes_before_the_text_ends_and_the_connection_is_kept():
    talker = Stage("talker", voices=["ann", "bob"])
    async with gateway(Stage("thinker"), talker, Stage("code2wav")) as apis, socket(apis, PATH) as connection:
        await send(connection, "session.config", speaker="bob", task_type="CustomVoice", language="Auto")
        await send(connection, "input.text", text="Hello there. How")
        start, audio, done = await read_until(connection, "audio.done")
        assert (start["sentence_text"], start["format"], start["sentence_index"]) == (
            "Hello there.",
            "wav",
            0,
        )
        assert (done["total_bytes"], done["error"], talker.starts[0].voice) == (
            len(audio["data"]),
            False,
            "bob",
        )
        with wave.open(io.BytesIO(audio["data"])) as file:
            assert (file.getframerate(), file.getnframes()) == (24_000, 1500)
        for bad, words in (
            ("{", "JSON"),
            ('{"type": "x"}', "type"),
            ('{"type": "session.config"}', "middle"),
        ):
            await connection.send(bad)
            assert words in (await read_until(connection, "error"))[0]["message"]
        await send(connection, "input.text", text=" are you")
        await send(connection, "input.done")
        start, *_, end = await read_until(connection, "session.done")
        assert (start["sentence_text"], end["total_sentences"], end["utterance_index"]) == (
            "How are you",
            2,
            0,
        )
        await send(connection, "session.config", speed=99)
        assert (await read_until(connection, "error"))[0]["param"] == "speed"
        await send(connection, "input.text", text="Bye")
        await send(connection, "session.close")
        assert (await read_until(connection, "session.done"))[-1]["utterance_index"] == 1
        with pytest.raises(websockets.ConnectionClosedOK):
            await connection.recv()


@pytest.mark.slow
async def test_a_stream_is_bounded_in_length_and_time_and_a_client_that_leaves_frees_the_stages(monkeypatch):
    monkeypatch.setattr(streamed_text, "MAX_SPEECH_CHARACTERS", 10)
    talker, streamed = Stage("talker"), {"stream_audio": True, "response_format": "pcm"}
    async with gateway(Stage("thinker"), talker, Stage("code2wav"), client_timeout_seconds=1) as apis:
        async with socket(apis, PATH) as connection:
            await send(connection, "input.text", text="Hi")
            assert "first message" in (await read_until(connection, "error"))[0]["message"]
            with pytest.raises(websockets.ConnectionClosedError, match="1008"):
                await connection.recv()
        async with socket(apis, PATH) as connection:
            await send(connection, "session.config", **streamed)
            for text in ("Hello", " there, you", " all"):
                await send(connection, "input.text", text=text)
            await send(connection, "input.done")
            *_, error, done, _ = await read_until(connection, "session.done")
            assert "limit of 10" in error["message"] and done["error"]
            assert "sent no message" in (await read_until(connection, "error"))[0]["message"]
        async with socket(apis, PATH) as connection:
            await send(connection, "session.config", **streamed)
            await send(connection, "input.text", text="Hello")
            await read_until(connection, "bytes")
        await until(lambda: not talker.open_calls and not apis.gateway.shutdown.open_calls)


async def test_a_talker_without_word_times_says_so():
    async with gateway(*omni(talker=talk)) as apis, socket(apis, PATH) as connection:
        await send(connection, "session.config", **TIMED)
        await send(connection, "session.config", word_timestamps=True)
        assert "stream_audio" in (await read_until(connection, "error"))[0]["message"]
        await send(connection, "input.text", text="One.")
        await send(connection, "input.done")
        *_, last, done = await read_until(connection, "audio.done")
    assert (last["timestamps"], done["warnings"][0]["code"]) == (None, "no_word_timestamps")


async def test_a_drain_lets_the_utterance_finish():
    async with (
        gateway(Stage("thinker"), Stage("talker"), Stage("code2wav")) as apis,
        socket(apis, PATH) as connection,
    ):
        await send(connection, "session.config")
        await send(connection, "input.text", text="One. Two")
        await read_until(connection, "audio.done")
        apis.gateway.shutdown.begin()
        await send(connection, "input.done")
        *_, done, end, error = await read_until(connection, "error")
        assert (done["error"], end["total_sentences"], error["code"]) == (False, 2, "draining")


async def test_another_talker_takes_over_in_mid_text_and_gets_the_rest_too():
    received, taken_over = [], asyncio.Event()

    async def fails_once(requests, write):
        if sum(len(x.starts) for x in talkers) == 1:
            await write(ACCEPTED["talker"])
            await anext(requests)
            raise UnavailableError("Socket closed")
        await write(ACCEPTED["talker"])
        async for request in requests:
            received.append((request.frame.position, request.frame.text, request.frame.ends_segment))
            taken_over.set()
        await write(TalkResponse(frame=Frame(text="codes")))
        await write(TalkResponse(done=DONE))

    async def pieces():
        yield "Hé "
        await taken_over.wait()
        yield "there"

    talkers = Stage("talker", fails_once), Stage("talker", fails_once)
    async with gateway(Stage("thinker"), *talkers, Stage("code2wav")) as apis, client_of(apis) as client:
        events = [event async for event in client.speak_stream(pieces())]
    assert received == [(0, "Hé ", False), (3, "there", False), (8, "", True)]
    assert events[-1].done.audio_seconds


async def test_once_its_text_has_ended_a_stream_is_protected_like_any_listener():
    async def talks_on(requests, write):
        await write(ACCEPTED["talker"])
        async for request in requests:
            await write(TalkResponse(frame=request.frame))
        await for_ever()

    async with gateway(Stage("thinker"), Stage("talker", talks_on), Stage("code2wav")) as apis:
        call, request = Call(), SpeakRequest(text="Hello")
        async with apis.gateway.speak(request, call, each([" there"])) as events:
            await anext(events)
            await until(lambda: not call.listener.text_may_pause)


async def test_an_omni_model_reads_sentence_by_sentence_into_one_file():
    thinker, talker, _ = stages = omni(talker=talk)
    has_sound = asyncio.Event()

    async def requests():
        yield SpeakStreamRequest(start={"text": "One. Tw", "speech": {"format": "wav"}})
        await has_sound.wait()
        yield SpeakStreamRequest(text="o.")

    async with gateway(*stages) as apis:
        file = b""
        async for event in apis.grpc.SpeakStream(requests()):
            file += event.audio
            has_sound.set()
    assert [start.say for start in thinker.starts] == ["One.", "Two."]
    assert {start.sampling.seed for start in talker.starts} == {event.done.seed}
    assert file.count(b"RIFF") == 1
    assert len(file.partition(b"data")[2]) - 4 == event.done.audio_seconds * 48_000 == 12_000


async def test_the_client_raises_the_servers_errors_and_those_of_its_text():
    async def broken():
        yield "Hello"
        raise KeyError("mine")

    async with (
        gateway(Stage("thinker"), Stage("talker"), Stage("code2wav")) as apis,
        client_of(apis) as client,
    ):
        for pieces, error in ((broken(), KeyError), (each([" ", ""]), InvalidRequestError)):
            with pytest.raises(error):
                _ = [event async for event in client.speak_stream(pieces)]


@pytest.mark.slow
async def test_the_default_model_starts_early_and_gives_the_same_sound_however_the_text_is_cut(compact):
    with Client(compact.grpc_address) as client:
        whole = client.speak(TEXT, seed=1).audio
        assert len(whole) > 5 * 48_000
        for pieces in (TEXT, cut(TEXT, 0)):
            assert b"".join(event.audio for event in client.speak_stream(pieces, seed=1)) == whole
    async with websockets.connect(compact.url.replace("http", "ws") + PATH, proxy=None) as connection:
        await send(connection, "session.config", stream_audio=True, response_format="pcm", seed=1)
        await send(connection, "input.text", text=TEXT[:45])
        seen = await read_until(connection, "bytes")
        await send(connection, "input.text", text=TEXT[45:])
        await send(connection, "input.done")
        seen += await read_until(connection, "session.done")
    assert b"".join(message.get("data", b"") for message in seen) == whole


async def test_the_default_model_gives_each_words_time(compact):
    async with websockets.connect(compact.url.replace("http", "ws") + PATH, proxy=None) as connection:
        await send(connection, "session.config", **TIMED)
        for piece in ("Café ti", "me. Come ", "in!"):
            await send(connection, "input.text", text=piece)
        await send(connection, "input.done")
        _, *chunks, last, done = await read_until(connection, "audio.done")
    assert sum(len(base64.b64decode(x["audio_b64"])) for x in chunks) == done["total_bytes"]
    assert [x["word"] for x in last["timestamps"]] == ["Café", "time.", "Come", "in!"]
    times = [x[end] for x in last["timestamps"] for end in ("start_ms", "end_ms")]
    assert times == sorted(times)
    assert last["chunk_end_ms"] / 2 < times[-1] <= last["chunk_end_ms"] == round(done["total_bytes"] / 48)
