import asyncio
import contextlib
import socket

import numpy as np
import pytest

from tests.gateway.scripted import ACCEPTED, Stage, for_ever, gateway, think, until
from tests.support import clips
from tutti.client import AsyncClient, Client, media, serve, turn
from tutti.client.results import Picture, pictures_of
from tutti.errors import (
    DeadlineError,
    InvalidRequestError,
    SetupError,
    UnauthenticatedError,
    UnavailableError,
)
from tutti.v1.gateway_pb2 import GatewayServiceDrawResponse
from tutti.v1.stage_pb2 import MODALITY_AUDIO, MODALITY_TEXT

SHORT = {"temperature": 0, "max_tokens": 10, "seed": 1}


def address_of(apis):
    return f"127.0.0.1:{apis.gateway.settings.grpc_port}"


async def test_both_clients_transcribe_speak_and_agree(compact, tmp_path):
    (tmp_path / "question").write_bytes(clips.question("What is the capital of France?"))
    with Client(compact.grpc_address) as client:
        reply = client.chat(tmp_path / "question", speak=True, **SHORT)
        reply.save(tmp_path / "reply.flac")
        said = client.speak("Good morning.", seed=1)
        heard = client.transcribe(tmp_path / "reply.flac")
        assert client.describe().model == "compact"
    assert "Paris" in reply.text
    assert "Paris" in heard.text
    assert (heard.language, heard.seconds) == ("en", pytest.approx(len(reply.audio) / 48_000, abs=0.01))
    async with AsyncClient(compact.grpc_address) as client:
        again = await client.chat(tmp_path / "question", speak=True, **SHORT)
        assert (again.text, again.audio, again.history) == (reply.text, reply.audio, reply.history)
        assert (await client.speak("Good morning.", seed=1)).audio == said.audio != b""
        assert await client.transcribe(tmp_path / "reply.flac") == heard
        assert (await client.describe()).model == "compact"


async def test_history_options_and_a_large_file_arrive():
    sound = clips.encode(np.zeros(16_000 * 160), 16_000, "wav")
    pieces = []

    async def read_then_think(requests, write):
        while sum(map(len, pieces)) < len(sound):
            pieces.append((await anext(requests)).media_piece)
        await think(requests, write)

    thinker = Stage("thinker", read_then_think, inputs=[MODALITY_TEXT, MODALITY_AUDIO])
    async with gateway(thinker, api_key="k") as apis, AsyncClient(address_of(apis), api_key="k") as client:
        first = await client.chat(media(sound), "What?", system="Be brief.", stop="END")
        second = await client.chat("Why?", history=first.history, system="Be kind.")
    assert len(sound) > 4 << 20
    assert b"".join(pieces) == sound
    assert (first.text, first.audio, first.finish_reason) == ("Hello there.", None, "stop")
    assert thinker.starts[0].sampling.stop == ["END"]
    assert [message.role for message in thinker.starts[1].prompt.messages] == [
        "system",
        "user",
        "assistant",
        "user",
    ]
    assert second.history[0] == turn("system", "Be kind.")
    assert second.history[1].parts[0].media.data == sound
    with pytest.raises(InvalidRequestError, match="speak=True"):
        first.save("never.wav")


async def test_an_option_that_is_none_is_absent():
    async with gateway(Stage("thinker")) as apis, AsyncClient(address_of(apis)) as client:
        reply = await client.chat("Hi", history=None, system=None, voice=None)
    assert reply.history == [turn("user", "Hi"), turn("assistant", "Hello there.")]


async def test_closing_a_stream_cancels_it_and_a_deadline_ends_it():
    async def stall(requests, write):
        await write(ACCEPTED["thinker"])
        await for_ever()

    thinker = Stage("thinker", stall)
    async with gateway(thinker) as apis, AsyncClient(address_of(apis)) as client:
        async with contextlib.aclosing(client.stream("Hi")) as events:
            await anext(events)
            assert thinker.open_calls == 1
        await until(lambda: not thinker.open_calls)
        with Client(address_of(apis)) as blocking, Client(address_of(apis), timeout=0.2) as hurried:
            with contextlib.closing(blocking.stream("Hi")) as events:
                await asyncio.to_thread(next, events)
                assert thinker.open_calls == 1
            await until(lambda: not thinker.open_calls)
            with pytest.raises(DeadlineError):
                await asyncio.to_thread(hurried.chat, "Hi")


async def test_errors_name_their_cause():
    async with gateway(Stage("thinker"), api_key="k") as apis, AsyncClient(address_of(apis)) as client:
        with pytest.raises(UnauthenticatedError):
            await client.chat("Hi")
        with pytest.raises(TypeError, match="no option max_token"):
            await client.chat("Hi", max_token=3)
        with pytest.raises(InvalidRequestError, match="not a sound"):
            await client.chat(b"words")
        blocking = Client(address_of(apis), api_key="k")
        with blocking, pytest.raises(InvalidRequestError, match=r"cannot draw.*--image-model"):
            await asyncio.to_thread(blocking.draw, "a cat")
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        lonely = Client(f"127.0.0.1:{reserved.getsockname()[1]}")
        with lonely, pytest.raises(UnavailableError, match="tutti serve"):
            lonely.chat("Hi")


@pytest.mark.parametrize(
    ("settings", "words"),
    [({"devise": "cpu"}, "no setting devise"), ({"talker_threads": 0}, "talker_threads is 0")],
)
def test_a_bad_setting_starts_nothing(settings, words):
    with pytest.raises(SetupError, match=words), serve(**settings):
        pass


def test_pictures_are_joined_from_their_pieces_and_put_in_order():
    pieces = [
        {"number": 1, "seed": 8, "width": 2, "height": 3, "data": b"a", "continues": True},
        {"number": 1, "data": b"b"},
        {"number": 0, "seed": 7, "width": 2, "height": 3, "data": b"c"},
    ]
    events = [
        GatewayServiceDrawResponse(progress={}),
        *(GatewayServiceDrawResponse(picture=x) for x in pieces),
    ]
    assert pictures_of(events) == [Picture(b"c", 7, 2, 3), Picture(b"ab", 8, 2, 3)]
