"""The requests of a chaos run. Each is a generator of an answer's parts: text, and 16-bit samples."""

import base64
import contextlib
import json

import grpc
import httpx

from tests.gateway.api.realtime import client as realtime_client
from tests.gateway.scripted import events
from tests.support import clips
from tests.support.qwen_media import picture
from tutti.rest import data_url
from tutti.v1.gateway_pb2 import ChatRequest, SpeakRequest, TranscribeRequest
from tutti.v1.gateway_pb2_grpc import GatewayServiceStub
from tutti.v1.stage_pb2 import MODALITY_AUDIO, MODALITY_TEXT

QUESTIONS = ("Why is the sky blue?", "Name three rivers.", "What do bees make?", "Describe the sea.")
_SAYINGS = (
    "Good morning. Come in.",
    "One, two, and three.",
    "The train is late. Sorry.",
    "Yes. No. Perhaps.",
)
_TOKENS = 10


class StageUnavailableError(Exception):
    """The server reported that a stage is down."""


def _raise(error):
    raise (
        StageUnavailableError(error["message"])
        if error["code"] == "stage_unavailable"
        else AssertionError(error)
    )


class Client(contextlib.AsyncExitStack):
    def __init__(self, gateway, variants, talker_sampling):
        super().__init__()
        self._url, self._talker = gateway.url, talker_sampling
        # For each question: its stop strings, and the text before the first.
        self._stops = {}
        # With no connection kept, the gateway's files can be counted.
        limits = httpx.Limits(max_keepalive_connections=0)
        self._http = httpx.AsyncClient(base_url=self._url, timeout=None, verify=False, limits=limits)
        channel = grpc.aio.insecure_channel(gateway.grpc_address)
        self._grpc = GatewayServiceStub(channel)
        self.push_async_callback(self._http.aclose)
        self.push_async_callback(channel.close)
        self._sounds = [clips.encode(*clips.spoken(question)) for question in QUESTIONS[:variants]]

    def text(self, n):
        return self._whole(self._chat(n))

    def text_stream(self, n):
        return self._streamed(self._chat(n))

    def spoken(self, n):
        return self._whole(self._chat(n, speaks=True))

    def spoken_stream(self, n):
        return self._streamed(self._chat(n, speaks=True))

    def audio_question(self, n):
        part = {"type": "input_audio", "input_audio": {"data": base64.b64encode(self._sounds[n]).decode()}}
        return self._streamed(
            self._chat(n, speaks=True) | {"messages": [{"role": "user", "content": [part]}]}
        )

    def picture_question(self, n):
        part = {"type": "image_url", "image_url": {"url": data_url(picture(n))}}
        return self._streamed(
            self._chat(n, speaks=True) | {"messages": [{"role": "user", "content": [part]}]}
        )

    async def stopped(self, n):
        """The first call for a question chooses its stop strings, from the reply without any."""
        body = self._chat(n) | {"max_tokens": 3 * _TOKENS, "ignore_eos": True}
        if n not in self._stops:
            text = _text([part async for part in self._whole(body)])
            stop = text[len(text) * 2 // 3 :][:8]
            # The second never matches, but the thinker holds text back until it knows that.
            self._stops[n] = [stop, text[1 : len(text) // 2] + "\x7f\x7f"], text[: text.index(stop)]
        stops, expected = self._stops[n]
        parts = [part async for part in self._streamed(body | {"stop": stops})]
        assert _text(parts) == expected
        yield expected

    async def tool_call(self, n, speaks=False):
        tools = [{"type": "function", "function": {"name": "weather"}}]
        body = self._chat(n, speaks) | {"tools": tools, "max_tokens": None, "temperature": 0}
        parts = [part async for part in (self._streamed if speaks else self._whole)(body)]
        assert _text(parts).count('"name": "weather"') == 1
        for part in parts:
            yield part

    def spoken_tool_call(self, n):
        return self.tool_call(n, speaks=True)

    def grpc_text(self, n, modality=MODALITY_TEXT):
        start = {
            "prompt": {"messages": [{"role": "user", "parts": [{"text": QUESTIONS[n]}]}]},
            "sampling": {"seed": n, "temperature": 0.7, "max_tokens": _TOKENS},
            "modalities": [modality],
            "speech": {"talker_sampling": self._talker} if modality == MODALITY_AUDIO else None,
        }
        return _grpc_parts(self._grpc.Chat(iter([ChatRequest(start=start)])))

    def grpc_spoken(self, n):
        return self.grpc_text(n, MODALITY_AUDIO)

    def grpc_speech(self, n):
        request = SpeakRequest(text=_SAYINGS[n], speech={"talker_sampling": {"seed": n}})
        return _grpc_parts(self._grpc.Speak(request))

    def grpc_transcript(self, n):
        request = TranscribeRequest(start={"media": {"data": self._sounds[n]}})
        return _grpc_parts(self._grpc.Transcribe(iter([request])))

    async def transcript(self, n):
        async with self._post("audio/transcriptions", files={"file": self._sounds[n]}) as response:
            yield json.loads(await response.aread())["text"]

    async def speech(self, n):
        body = {"input": _SAYINGS[n], "response_format": "pcm", "seed": n}
        async with self._post("audio/speech", json=body) as response:
            try:
                async for data in response.aiter_bytes():
                    yield data
            except httpx.RemoteProtocolError as error:  # Raw audio has no other way to report a failure.
                raise StageUnavailableError(str(error)) from error

    async def realtime(self, n):
        async with realtime_client.connect(self._url) as client:
            await client.write(QUESTIONS[n])
            options = {"max_output_tokens": _TOKENS, "seed": n, "temperature": 0.7}
            await client.send("response.create", response=options)
            while (event := json.loads(await client.connection.recv_bytes()))["type"] != "response.done":
                if event["type"] == "error":
                    _raise(event["error"])
                elif event["type"] == "response.output_audio.delta":
                    yield base64.b64decode(event["delta"])
                elif event["type"] == "response.output_audio_transcript.delta":
                    yield event["delta"]
            if event["response"]["status"] == "failed":
                _raise({"message": "", **event["response"]["status_details"]["error"]})

    @contextlib.asynccontextmanager
    async def _post(self, path, **options):
        async with self._http.stream("POST", f"/v1/{path}", **options) as response:
            if response.is_error:
                _raise(json.loads(await response.aread())["error"])
            yield response

    async def _whole(self, body):
        async with self._post("chat/completions", json=body) as response:
            for part in _parts(json.loads(await response.aread())["choices"][0]["message"]):
                yield part

    async def _streamed(self, body):
        async with self._post("chat/completions", json=body | {"stream": True}) as response:
            async for event in events(response):
                if event == "[DONE]":
                    return
                if "error" in event:
                    _raise(event["error"])
                for part in _parts(event["choices"][0]["delta"]):
                    yield part
        raise AssertionError("The stream ended with neither [DONE] nor an error.")

    def _chat(self, n, speaks=False):
        body = {"messages": [{"role": "user", "content": QUESTIONS[n]}], "max_tokens": _TOKENS}
        speech = {"modalities": ["text", "audio"], "audio": {"format": "pcm16"}} if speaks else {}
        if speaks and self._talker:
            speech["sampling_params_list"] = [{}, self._talker]
        return body | {"seed": n, "temperature": 0.7} | speech


def _text(parts):
    return "".join(part for part in parts if isinstance(part, str))


def _parts(message):
    yield (message.get("reasoning_content") or "") + (message.get("content") or "")
    yield from map(json.dumps, message.get("tool_calls", ()))
    yield base64.b64decode((message.get("audio") or {}).get("data", ""))


async def _grpc_parts(call):
    try:
        async for event in call:
            part = getattr(event, kind := event.WhichOneof("kind"))
            if kind in ("audio", "delta", "segment"):
                yield part if kind == "audio" else part.text
        assert kind == "done"
    except grpc.aio.AioRpcError as error:
        _raise({"code": dict(tuple(error.trailing_metadata())).get("tutti-code"), "message": error.details()})
    finally:
        call.cancel()
