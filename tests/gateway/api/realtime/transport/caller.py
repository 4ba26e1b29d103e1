"""A WebRTC client for tests: aiortc, held to loopback."""

import asyncio
import contextlib
import json

import aioice
import av
import numpy as np
import openai
from aiortc import (
    AudioStreamTrack,
    RTCBundlePolicy,
    RTCConfiguration,
    RTCPeerConnection,
    RTCSessionDescription,
)
from aiortc.mediastreams import MediaStreamError

from tests.gateway.api.realtime.client import Client
from tests.gateway.scripted import until
from tutti_gateway.api.realtime.transport.ice import use_agent

CALLS = "/v1/realtime/calls"
SDP = {"content-type": "application/sdp"}


class LoopbackAgent(aioice.Connection):
    async def get_component_candidates(self, component, addresses, timeout=5):
        return await super().get_component_candidates(component, ["127.0.0.1"])


class Microphone(AudioStreamTrack):
    """Sends what it is told to say, faster than real time, and nothing at all in between."""

    def __init__(self):
        super().__init__()
        self._frames, self._position = asyncio.Queue(), 0

    @property
    def is_idle(self):
        return self._frames.empty()

    def say(self, pcm):
        for start in range(0, len(pcm), 960):
            self._frames.put_nowait(pcm[start : start + 960].ljust(960, b"\0"))

    async def recv(self):
        samples = np.frombuffer(await self._frames.get(), "<i2")[None]
        frame = av.AudioFrame.from_ndarray(samples, "s16", "mono")
        frame.sample_rate, frame.pts = 24_000, self._position
        self._position += frame.samples
        await asyncio.sleep(0.002)
        return frame


class Caller(Client):
    def __init__(self, has_channel=True):
        super().__init__(self)
        self.peer = RTCPeerConnection(RTCConfiguration([], bundlePolicy=RTCBundlePolicy.MAX_BUNDLE))
        self.microphone, self.agent = Microphone(), LoopbackAgent(ice_controlling=True)
        use_agent(self.peer.addTrack(self.microphone).transport.transport, self.agent)
        self._messages, self._frames = asyncio.Queue(), []
        self.peer.on("track", self._record)
        if has_channel:
            self.channel = self.peer.createDataChannel("oai-events")
            self.channel.on("message", self._messages.put_nowait)

    async def offer(self):
        await self.peer.setLocalDescription()
        return self.peer.localDescription.sdp

    async def take(self, response):
        assert response.status_code == 201, response.text
        self.answer, self.location = response.text, response.headers["location"]
        await self.peer.setRemoteDescription(RTCSessionDescription(self.answer, "answer"))

    async def dial(self, apis, **session):
        await self.take(await apis.http.post(CALLS, files=form(await self.offer(), session)))

    async def send_raw(self, text):
        self.channel.send(text)

    async def recv_bytes(self):
        return await self._messages.get()

    async def ask(self, text):
        item = {"type": "message", "role": "user", "content": [{"type": "input_text", "text": text}]}
        await self.send("conversation.item.create", item=item)
        await self.send("response.create")

    def heard(self):
        """The frames of 20 ms that were not silent, at 48 kHz."""
        return [frame for frame in self._frames if np.abs(frame).max() > 1000]

    async def until_silent(self):
        await until(lambda: np.abs(self._frames[-5:]).max() < 1000)

    async def _record(self, track):
        with contextlib.suppress(MediaStreamError):
            while True:
                self._frames.append((await track.recv()).to_ndarray()[0, ::2].astype(int))


def form(offer, session):
    return {"sdp": (None, offer), "session": (None, json.dumps(session))}


@contextlib.asynccontextmanager
async def caller(**options):
    client = Caller(**options)
    try:
        yield client
    finally:
        await client.peer.close()


def sdk(apis, key="none"):
    return openai.AsyncOpenAI(
        base_url=str(apis.http.base_url.join("/v1")), api_key=key, http_client=apis.http
    )
