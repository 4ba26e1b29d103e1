"""A person on a call, with a microphone and a loudspeaker that run in real time, and what they ask.

The server's own TTS says their words, and its ASR checks what they hear.
"""

import asyncio
import io
import os
import re
import time
import wave
from typing import Literal

import openai
import pydantic

URL = os.environ["CLIENTS_SERVER_URL"]
REALTIME_URL = f"{URL.replace('http', 'ws', 1)}/v1/realtime"
MODEL = "compact"
RATE = 24_000
BYTES_PER_SECOND = 2 * RATE
FRAME_SECONDS = 0.02

QUESTION = "What is the capital of France?"
STORY = "Tell me a long story about a dragon."
WEATHER_QUESTION = "What is the weather in Paris?"
# The default model repeats a result reliably only if it is worded like an answer.
FORECAST = "The weather in Paris is snowy."
FACT = "Paris is a city in France. Give the city and its country."
# These only stop a hang.
_WAIT_SECONDS = 60
_LONGEST_ANSWER_SECONDS = 10


class Place(pydantic.BaseModel, extra="forbid"):
    """A city and its country."""

    city: str
    country: Literal["France", "Japan", "Peru"]


class WrongAnswerError(AssertionError):
    """All went well, but the model said something else."""


def expect(word, answer):
    if word.lower() not in str(answer).lower():
        raise WrongAnswerError(f"{word!r} is not in {answer!r}")


def expect_exactly(text, transcript):
    if re.findall(r"\w+", text.lower()) != re.findall(r"\w+", transcript.lower()):
        raise WrongAnswerError(f"{text!r} was heard as {transcript!r}")


def wav_file(pcm):
    file = io.BytesIO()
    with wave.open(file, "wb") as sound:
        sound.setparams((1, 2, RATE, 0, "NONE", ""))
        sound.writeframes(pcm)
    return file.getvalue()


class Loudspeaker:
    def __init__(self):
        self.sound = b""
        # How many times it was stopped while it played.
        self.interruptions = 0
        self.ends_at = 0.0

    @property
    def seconds_left(self):
        return max(self.ends_at - time.monotonic(), 0)

    def play(self, pcm):
        self.sound += pcm
        self.ends_at = max(self.ends_at, time.monotonic()) + len(pcm) / BYTES_PER_SECOND

    def stop(self):
        # A framework that paces its output is only a frame ahead, and may pause between sentences.
        if time.monotonic() < self.ends_at + 0.5:
            self.interruptions += 1
        self.sound, self.ends_at = b"", 0.0


class Caller:
    def __init__(self):
        self.loudspeaker = Loudspeaker()
        # A test adds what the framework reports to these.
        self.errors, self.transcripts, self.cities = [], [], []
        self._unsaid = b""
        self._client = openai.AsyncOpenAI(base_url=f"{URL}/v1", api_key="none")

    async def __aenter__(self):
        return self

    async def __aexit__(self, *_):
        await self._client.close()

    async def speech(self, text):
        options = {"model": "tts-1", "voice": "alloy", "response_format": "pcm", "extra_body": {"seed": 1}}
        return (await self._client.audio.speech.create(input=text, **options)).content

    async def transcribe(self, file):
        heard = await self._client.audio.transcriptions.create(model="whisper-1", file=file, language="en")
        return heard.text

    async def microphone(self):
        """Frames of what the caller says, and of silence between."""
        size, due = round(BYTES_PER_SECOND * FRAME_SECONDS), time.monotonic()
        while True:
            frame, self._unsaid = self._unsaid[:size], self._unsaid[size:]
            yield frame.ljust(size, b"\0")
            due += FRAME_SECONDS
            await asyncio.sleep(due - time.monotonic())

    async def say(self, text):
        self._unsaid += bytes(BYTES_PER_SECOND // 2) + await self.speech(text)

    async def until(self, condition):
        async with asyncio.timeout(_WAIT_SECONDS):
            while not condition():
                assert not self.errors, self.errors
                await asyncio.sleep(0.05)

    async def hear(self, word):
        """Listens until the word is spoken, or the reply has gone on or stayed silent too long."""
        speaker, sound = self.loudspeaker, b""

        def is_time_to_check():
            new_seconds = (len(speaker.sound) - len(sound)) / BYTES_PER_SECOND
            return new_seconds > 3 or time.monotonic() > speaker.ends_at + (0.3 if new_seconds else 10)

        await self.until(lambda: speaker.sound)
        while True:
            await self.until(is_time_to_check)
            is_over = speaker.sound == sound or len(sound) > _LONGEST_ANSWER_SECONDS * BYTES_PER_SECOND
            sound = speaker.sound
            heard = await self.transcribe(wav_file(sound))
            if is_over or word.lower() in heard.lower():
                return expect(word, heard)

    def weather(self, city):
        """What each framework's tool does."""
        self.cities.append(city)
        return FORECAST


async def spoken_turn(caller):
    await caller.say(QUESTION)
    await caller.hear("Paris")
    await caller.until(lambda: "capital of france" in " ".join(caller.transcripts).lower())


async def interruption(caller, after_seconds=1):
    await caller.say(STORY)
    await caller.until(lambda: caller.loudspeaker.sound)
    await asyncio.sleep(after_seconds)
    await caller.say(QUESTION)
    await caller.until(lambda: "france" in " ".join(caller.transcripts).lower())
    if not caller.loudspeaker.interruptions:
        raise WrongAnswerError("The story was over before the question, or was not stopped by it.")
    await caller.hear("Paris")


async def tool_call(caller):
    await caller.say(WEATHER_QUESTION)
    await caller.hear("snow")
    expect("Paris", caller.cities)
