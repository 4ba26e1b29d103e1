"""Transcribes recordings with Whisper on the media threads, so that the step loop never waits for it."""

import contextlib
import threading
from collections.abc import AsyncGenerator

from tutti.errors import InvalidRequestError
from tutti.v1.prompt_pb2 import Recording, Segment, TranscriptDone
from tutti.v1.stage_pb2 import Notice
from tutti.v1.thinker_pb2 import HearResponse
from tutti_runtime.backends import Backend
from tutti_runtime.stage.clock import Clock
from tutti_thinker.asr.whisper import Whisper
from tutti_thinker.media import SAMPLE_RATE
from tutti_thinker.media.workers import Workers


class Transcriber:
    def __init__(self, name: str, backend: Backend, workers: Workers, full_window: bool) -> None:
        self._whisper = Whisper(name, backend, short_windows=not full_window)
        self._workers = workers

    async def transcribe(self, recording: Recording) -> AsyncGenerator[HearResponse, None]:
        """Segments, then `done`. Closing the generator stops the work."""
        clock, cancelled = Clock(), threading.Event()
        clock.mark_input()
        language = self._whisper.tokenizer.language_code(recording.language)
        notices: list[Notice] = []
        async with contextlib.AsyncExitStack() as stack:
            stack.callback(cancelled.set)
            decoding = self._workers.decoded(recording.media.data, cancelled.is_set, notices=notices)
            samples = await stack.enter_async_context(decoding)
            clock.mark_work()
            segments = self._whisper.transcribe(samples, recording, cancelled.is_set)
            async for segment in self._workers.each(segments):
                clock.mark_output()
                language = language or segment.language
                part = Segment(start_seconds=segment.start, end_seconds=segment.end, text=segment.text)
                yield HearResponse(segment=part)
        seconds = len(samples) / SAMPLE_RATE
        done = TranscriptDone(language=language, duration_seconds=seconds, stage=clock.done(0))
        done.notices.extend(notices)
        yield HearResponse(done=done)

    async def transcript(self, recording: Recording, max_words: int) -> tuple[str, list[Notice]]:
        """The whole transcript, and its warnings. Fails as soon as it is too long for the prompt."""
        text = ""
        async with contextlib.aclosing(self.transcribe(recording)) as responses:
            async for response in responses:
                text += response.segment.text
                if text.count(" ") > max_words:
                    raise InvalidRequestError(
                        f"Its transcript passes the model's context of {max_words} tokens. Send less of it.",
                        code="context_length_exceeded",
                    )
        return text, list(response.done.notices)
