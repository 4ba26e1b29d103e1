"""LiveKit's AgentSession, with the caller in place of a room."""

import asyncio
import contextlib
import time

import pytest
from livekit import rtc
from livekit.agents import Agent, AgentSession, ChatContext, function_tool
from livekit.agents.utils import http_context
from livekit.agents.voice import io
from livekit.plugins import openai

from examples.livekit_agent import make_session
from tests.clients.caller import FACT, MODEL, RATE, Place, expect, interruption, spoken_turn, tool_call

# LiveKit lets nothing interrupt the first three seconds, while its echo canceller adapts.
WARM_UP_SECONDS = 3


class Microphone(io.AudioInput):
    def __init__(self, caller):
        super().__init__(label="caller")
        self._frames = caller.microphone()

    async def __anext__(self):
        pcm = await anext(self._frames)
        return rtc.AudioFrame(pcm, RATE, 1, len(pcm) // 2)


class Loudspeaker(io.AudioOutput):
    def __init__(self, caller):
        super().__init__(
            label="caller", capabilities=io.AudioOutputCapabilities(pause=False), sample_rate=RATE
        )
        self._speaker, self._seconds, self._end = caller.loudspeaker, 0.0, None

    async def capture_frame(self, frame):
        await super().capture_frame(frame)
        if not self._seconds:
            self.on_playback_started(created_at=time.time())
        self._seconds += frame.duration
        self._speaker.play(bytes(frame.data))

    def flush(self):
        super().flush()
        if self._seconds and not self._end:
            self._end = asyncio.get_running_loop().call_later(self._speaker.seconds_left, self._finish, False)

    def clear_buffer(self):
        if self._seconds:
            super().flush()
            self._finish(True)
            self._speaker.stop()

    def _finish(self, interrupted):
        if self._end:
            self._end.cancel()
        played, self._seconds, self._end = self._seconds - self._speaker.seconds_left, 0.0, None
        self.on_playback_finished(playback_position=played, interrupted=interrupted)


def cascade(**stt):
    return AgentSession(stt=openai.STT(**stt), llm=openai.LLM(model=MODEL), tts=openai.TTS())


def streaming_stt():
    return cascade(use_realtime=True)


def streaming_stt_with_own_vad():
    return cascade(model="gpt-live-transcribe")


def realtime():
    return make_session()


def responses():
    llm = openai.responses.LLM(model=MODEL, use_websocket=False)
    return AgentSession(stt=openai.STT(), llm=llm, tts=openai.TTS())


@contextlib.asynccontextmanager
async def running(new_session, caller, tools=()):
    async with http_context.open(), new_session() as session:
        session.input.audio, session.output.audio = Microphone(caller), Loudspeaker(caller)
        session.on("error", lambda event: caller.errors.append(event.error))
        session.on("user_input_transcribed", lambda x: x.is_final and caller.transcripts.append(x.transcript))
        await session.start(Agent(instructions="You are a helpful assistant.", tools=list(tools)))
        yield session


@pytest.mark.parametrize("session", [cascade, streaming_stt, streaming_stt_with_own_vad, responses, realtime])
async def test_a_spoken_turn(caller, session):
    async with running(session, caller):
        await spoken_turn(caller)


@pytest.mark.parametrize("session", [cascade, realtime])
async def test_an_interruption(caller, session):
    async with running(session, caller):
        await interruption(caller, WARM_UP_SECONDS)


@pytest.mark.parametrize("session", [cascade, realtime])
async def test_a_tool_call(caller, session):
    @function_tool
    async def get_weather(city: str):
        """Get the weather in a city."""
        return caller.weather(city)

    async with running(session, caller, [get_weather]):
        await tool_call(caller)


@pytest.mark.parametrize("session", [cascade, realtime])
async def test_the_agent_speaks_first(caller, session):
    async with running(session, caller) as session:
        session.generate_reply(instructions="Greet the user.")
        await caller.until(lambda: len(caller.loudspeaker.sound) > RATE)


async def test_structured_output():
    context = ChatContext()
    context.add_message(role="user", content=FACT)
    async with openai.LLM(model=MODEL) as llm, llm.chat(chat_ctx=context, response_format=Place) as stream:
        text = "".join([piece async for piece in stream.to_str_iterable()])
    expect("Paris", Place.model_validate_json(text).city)
