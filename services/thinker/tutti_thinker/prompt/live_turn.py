"""Works ahead on a turn that is still being spoken, in the thinker's spare time.

An ASR model gives partial transcripts, and an audio encoder fills the media cache. The prompt so far goes
into the prefix cache. No request depends on any of it, so work is dropped when there is no time for it.
"""

import asyncio
import contextlib
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable

from tutti.errors import InvalidRequestError, UnavailableError
from tutti.shutdown import DRAINING
from tutti.sound import BYTES_PER_MS, MAX_TURN_MS, SAMPLE_BYTES, whole_file
from tutti.v1.prompt_pb2 import Recording, TranscriptDone
from tutti.v1.thinker_pb2 import HearResponse, LiveSound, LiveStart, PartialTranscript
from tutti_runtime.media.audio import Samples, decode_audio
from tutti_runtime.media.cancel import CancelledError
from tutti_thinker.asr.transcriber import Transcriber
from tutti_thinker.media.audio_encoder import AudioEncoder
from tutti_thinker.media.workers import Workers
from tutti_thinker.prompt.layout import Features
from tutti_thinker.prompt.media_encoder import MediaEncoder

# Prefills the context and this start of the turn. False if it had to give way to other work.
Prefill = Callable[[str | Features], Awaitable[bool]]

_MAX_BYTES = MAX_TURN_MS * BYTES_PER_MS
_PARTIAL_STEP_BYTES = 400 * BYTES_PER_MS
# Whisper's longest window, and enough after it to choose where it ends.
_PARTIAL_BYTES = 32_000 * BYTES_PER_MS
# About one block of the prefix cache, which keeps nothing shorter.
_PREFILL_STEP_CHARACTERS = 64
# Some steps read the whole turn. If each waits until the turn has grown by this share, their sum is linear.
_GROWTH = 1 / 32


class LiveTurn:
    def __init__(
        self,
        start: LiveStart,
        workers: Workers,
        transcriber: Transcriber | None,
        encoder: MediaEncoder | None,
        prefill: Prefill | None,
        draining: asyncio.Event,
    ) -> None:
        self._workers, self._encoder, self._prefill = workers, encoder, prefill
        asked = start.transcription
        self._options = Recording(
            language=asked.language,
            prompt=asked.prompt,
            translate=asked.translate,
            previous_language=asked.previous_language,
            previous_text=asked.previous_text,
        )
        self._transcriber = transcriber if start.HasField("transcription") else None
        audio = encoder.audio if encoder and not self._transcriber else None
        self._audio = audio if isinstance(audio, AudioEncoder) else None
        # The sound after the final text, if anything here reads it.
        self._pcm = bytearray()
        self._changed = asyncio.Event()
        self._draining = draining
        self._is_busy = self._is_closed = False
        # In bytes: where the sound ends, where the final text does, and where the last partial one did.
        self._received = self._settled = self._transcribed = 0
        self._settled_text = ""
        self._encoded_windows = 0
        # The start of the turn as the prompt will have it, and the same as it was last prefilled.
        self._heard: str | Features = ""
        self._prefilled: str | Features | None = None

    async def responses(self, sounds: AsyncIterator[LiveSound]) -> AsyncGenerator[HearResponse, None]:
        reading, drain = asyncio.create_task(self._read(sounds)), asyncio.create_task(self._draining.wait())
        for task in (reading, drain):
            task.add_done_callback(lambda _: self._changed.set())
        try:
            while not reading.done() or self._changed.is_set():
                await self._changed.wait()
                self._changed.clear()
                # A turn may stay open for any time, so a drain does not wait for it.
                if self._draining.is_set():
                    raise UnavailableError("The thinker is shutting down. Ask another.", code=DRAINING)
                with contextlib.suppress(CancelledError):
                    if not self._is_busy:
                        async for partial in self._work():
                            yield HearResponse(partial=partial)
            await reading
            yield HearResponse(done=TranscriptDone(duration_seconds=self._received / BYTES_PER_MS / 1000))
        finally:
            self._is_closed = True
            reading.cancel()
            drain.cancel()

    async def _read(self, sounds: AsyncIterator[LiveSound]) -> None:
        async for sound in sounds:
            pcm = sound.pcm[: _MAX_BYTES - self._received]
            self._received += len(pcm)
            if self._transcriber or self._audio:
                self._pcm += pcm
            self._is_busy = sound.is_busy
            self._changed.set()

    def _is_cancelled(self) -> bool:
        return self._is_closed or self._is_busy or self._draining.is_set()

    async def _work(self) -> AsyncIterator[PartialTranscript]:
        """Takes all the sound that has come, so a thinker that falls behind just does fewer steps."""
        while self._transcriber and self._received - self._transcribed >= _PARTIAL_STEP_BYTES:
            partial = await self._transcribe(self._transcriber)
            if partial.text or partial.settled_ms:
                yield partial
            if not partial.settled_ms:
                break
        if self._encoder and self._audio:
            await self._encode(self._encoder, self._audio)
        if self._prefill and self._has_grown():
            try:
                self._prefilled = self._heard if await self._prefill(self._heard) else self._prefilled
            except InvalidRequestError:  # Such as a full context. The reply's own request reports it.
                self._prefill = None

    async def _transcribe(self, transcriber: Transcriber) -> PartialTranscript:
        pcm = self._pcm[:_PARTIAL_BYTES]
        partial = await transcriber.partial(await self._decoded(pcm), self._options, self._is_cancelled)
        self._heard = (self._settled_text + partial.text).strip()
        if partial.settled_ms:
            del self._pcm[: partial.settled_ms * BYTES_PER_MS]
            self._settled = self._transcribed = self._settled + partial.settled_ms * BYTES_PER_MS
            partial.settled_ms = self._settled // BYTES_PER_MS
            self._settled_text += partial.text
            self._options.draft, self._options.previous_language = "", partial.language
            self._options.previous_text = partial.text or self._options.previous_text
        else:
            self._transcribed, self._options.draft = self._settled + len(pcm), partial.text
        return partial

    async def _encode(self, encoder: MediaEncoder, audio: AudioEncoder) -> None:
        seconds = min(len(self._pcm) / BYTES_PER_MS / 1000, encoder.max_tokens / audio.tokens_per_second)
        count = audio.whole_windows(seconds)
        if count > self._encoded_windows * (1 + _GROWTH) and encoder.cache.max_bytes:
            samples = await self._decoded(self._pcm[:])
            self._heard = await encoder.encode_windows(audio, samples, count, self._is_cancelled)
            self._encoded_windows = count

    def _has_grown(self) -> bool:
        heard, prefilled = self._heard, self._prefilled
        if isinstance(heard, str) and isinstance(prefilled, str):
            return len(heard) - len(prefilled) >= max(_PREFILL_STEP_CHARACTERS, _GROWTH * len(prefilled))
        return heard is not prefilled

    async def _decoded(self, pcm: bytearray) -> Samples:
        """By way of a file, so that the samples are exactly those of the final request."""
        whole = bytes(pcm[: len(pcm) - len(pcm) % SAMPLE_BYTES])
        return await self._workers.spare(
            lambda check: decode_audio(whole_file(whole, "wav"), cancelled=check), self._is_cancelled
        )
