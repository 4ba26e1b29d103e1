"""Times one streamed request at the client: TTFT, time to first audio, and playback underruns."""

import base64
import io
import time
import wave
from dataclasses import dataclass

import httpx

from tutti.errors import TuttiError
from tutti.rest import CHAT, Json, async_events

# OpenAI's pcm16: two bytes a sample, at 24 kHz.
_PCM_BYTES_A_SECOND = 48_000


@dataclass
class Measurement:
    """Times are seconds from when the request was due."""

    first_token: float | None = None
    first_audio: float | None = None
    total: float = 0.0
    # The server's count, or else the chunks that had text.
    tokens: int = 0
    audio_seconds: float = 0.0
    # How often a player that starts at the first audio has nothing to play, and for how long in all.
    underruns: int = 0
    underrun_seconds: float = 0.0
    error: str | None = None

    @property
    def real_time_factor(self) -> float | None:
        return self.total / self.audio_seconds if self.audio_seconds else None

    def hear(self, seconds: float, now: float) -> None:
        """Records that `seconds` of audio arrived at the time `now`."""
        if self.first_audio is None:
            self.first_audio = now
        elif (gap := now - self.first_audio - self.audio_seconds - self.underrun_seconds) > 0:
            self.underruns += 1
            self.underrun_seconds += gap
        self.audio_seconds += seconds


async def measure(client: httpx.AsyncClient, body: bytes, due: float | None = None) -> Measurement:
    """`due` is on `time.perf_counter`'s clock. If the request is sent late, that delay counts."""
    start = time.perf_counter() if due is None else due
    result, counted, has_finished = Measurement(), 0, False
    try:
        async for chunk in async_events(client, CHAT, body):
            # vLLM-Omni puts a count of 0 on its audio chunks.
            counted = max(counted, (chunk.get("usage") or {}).get("completion_tokens") or 0)
            now = time.perf_counter() - start
            for choice in chunk.get("choices") or ():
                _record_delta(result, choice.get("delta") or {}, chunk.get("modality"), now)
                has_finished |= bool(choice.get("finish_reason"))
        if not has_finished:
            result.error = "The stream ended without a finish_reason."
    except TuttiError as error:
        result.error = error.message
    except (ValueError, TypeError, AttributeError, EOFError, wave.Error) as error:
        result.error = f"A chunk is not in OpenAI's or vLLM-Omni's shape: {error}."
    result.tokens, result.total = counted or result.tokens, time.perf_counter() - start
    return result


def _record_delta(result: Measurement, delta: Json, modality: str | None, now: float) -> None:
    audio, content = delta.get("audio") or {}, delta.get("content")
    # vLLM-Omni sends audio in place of the text.
    sound, text = (content, None) if modality == "audio" and content else (audio.get("data"), content)
    has_other_tokens = any(map(delta.get, ("reasoning_content", "reasoning", "tool_calls")))
    if text or audio.get("transcript") or has_other_tokens:
        result.tokens += 1
        if result.first_token is None:
            result.first_token = now
    if sound and (seconds := _seconds(base64.b64decode(sound))):
        result.hear(seconds, now)


def _seconds(sound: bytes) -> float:
    if not sound.startswith(b"RIFF"):
        return len(sound) / _PCM_BYTES_A_SECOND
    with wave.open(io.BytesIO(sound)) as file:
        # A streamed header has no valid length, so count the samples.
        size = len(file.readframes(len(sound)))
        return size / float(file.getsampwidth() * file.getnchannels() * file.getframerate())
