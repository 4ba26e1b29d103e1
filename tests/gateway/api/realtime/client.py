"""A Realtime client for tests: OpenAI's own, with each event checked against the SDK's types."""

import asyncio
import base64
import contextlib
import functools
import json

import av
import openai
import pydantic
import websockets
from openai.types.realtime import RealtimeServerEvent

from tests.support.clips import spoken

MANUAL = {"audio": {"input": {"turn_detection": None}}}
TRANSCRIBED = "conversation.item.input_audio_transcription.completed"
_EVENTS = pydantic.TypeAdapter(RealtimeServerEvent)


@functools.cache
def speech(text, rate=24_000):
    """16-bit PCM of someone saying `text`."""
    samples, own_rate = spoken(text)
    frame = av.AudioFrame.from_ndarray(samples[None].copy(), "flt", "mono")
    frame.sample_rate = own_rate
    return b"".join(x.to_ndarray().tobytes() for x in av.AudioResampler("s16", "mono", rate).resample(frame))


def silence(ms):
    return bytes(48 * ms)


def sound_of(events):
    return b"".join(base64.b64decode(x.delta) for x in events if x.type == "response.output_audio.delta")


def kinds(events):
    return [event.type for event in events]


class Client:
    def __init__(self, connection):
        self.connection = connection
        self.seen = []

    async def send(self, kind, **fields):
        await self.connection.send_raw(json.dumps({"type": kind, **fields}))

    async def until(self, kind):
        """The events up to the next of this kind. An error that is not waited for fails the test."""
        start = len(self.seen)
        async with asyncio.timeout(100):
            while len(self.seen) == start or self.seen[-1].type != kind:
                self.seen.append(event := _EVENTS.validate_json(await self.connection.recv_bytes()))
                assert event.type != "error" or kind == "error", event
        return self.seen[start:]

    async def next(self, kind):
        return (await self.until(kind))[-1]

    async def update(self, **session):
        await self.connection.session.update(session={"type": "realtime", **session})
        return (await self.next("session.updated")).session

    async def settled(self):
        """Every event that was due when the server had read all that was sent."""
        await self.send("conversation.item.retrieve", item_id="none")
        return (await self.until("error"))[:-1]

    async def append(self, data, size=4800):
        for start in range(0, len(data), size):
            audio = base64.b64encode(data[start : start + size]).decode()
            await self.connection.input_audio_buffer.append(audio=audio)

    async def write(self, text, role="user", **fields):
        part = {"type": "output_text" if role == "assistant" else "input_text", "text": text}
        item = {"type": "message", "role": role, "content": [part]}
        await self.connection.conversation.item.create(item=item, **fields)
        return (await self.next("conversation.item.done")).item

    async def respond(self, **response):
        await self.connection.response.create(response=response)
        return (await self.next("response.done")).response


@contextlib.asynccontextmanager
async def connect(url, api_key="none", **options):
    http = openai.DefaultAsyncHttpxClient(verify=False)  # Loading the CA bundle costs more than most tests.
    async with (
        openai.AsyncOpenAI(base_url=f"{str(url).rstrip('/')}/v1", api_key=api_key, http_client=http) as sdk,
        sdk.realtime.connect(**{"model": "gpt-realtime", **options}) as connection,
    ):
        client = Client(connection)
        await client.next("session.created")
        yield client
        # With many events unread, the client would not see the server's answer to its close.
        await asyncio.gather(connection.close(), _skip_the_rest(connection))


async def _skip_the_rest(connection):
    with contextlib.suppress(websockets.ConnectionClosed):
        while True:
            await connection.recv_bytes()
