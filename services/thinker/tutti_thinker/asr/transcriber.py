"""Transcribes recordings with Whisper on the media threads, so that the step loop never waits for it."""

import contextlib
import functools
import threading
from collections import defaultdict
from collections.abc import AsyncGenerator, AsyncIterator

from tutti.activities import Activity
from tutti.errors import InvalidRequestError
from tutti.v1.prompt_pb2 import Recording, Segment, TranscriptDone
from tutti.v1.stage_pb2 import Notice
from tutti.v1.thinker_pb2 import HearResponse, PartialTranscript
from tutti_runtime.backends import Backend
from tutti_runtime.media.audio import Samples
from tutti_runtime.media.cancel import Cancelled
from tutti_runtime.stage.clock import Clock
from tutti_thinker.asr.whisper import Whisper
from tutti_thinker.media import SAMPLE_RATE
from tutti_thinker.media.workers import LIVE_SECONDS, Workers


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
        spoken = defaultdict[str, float](float)
        async with contextlib.AsyncExitStack() as stack:
            stack.callback(cancelled.set)
            stack.enter_context(clock.spending(Activity.HEARING))
            decoding = self._workers.decoded(recording.media.data, cancelled.is_set, notices=notices)
            samples = await stack.enter_async_context(decoding)
            clock.mark_work()
            async for segment in self._segments(samples, recording, cancelled.is_set):
                clock.mark_output()
                spoken[segment.language] += segment.end_seconds - segment.start_seconds
                yield HearResponse(segment=segment)
        language = max(spoken, key=spoken.__getitem__, default=language)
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

    async def partial(self, samples: Samples, options: Recording, cancelled: Cancelled) -> PartialTranscript:
        """In spare time: the first window of a recording that goes on."""
        return await self._workers.spare(
            functools.partial(self._whisper.partial, samples, options), cancelled
        )

    async def _segments(
        self, samples: Samples, recording: Recording, cancelled: Cancelled
    ) -> AsyncIterator[Segment]:
        """A long recording gives way to live questions at each encoder layer and each decode step."""
        workers, transcribe = self._workers, functools.partial(self._whisper.transcribe, samples, recording)
        if len(samples) > LIVE_SECONDS * SAMPLE_RATE:
            async for segment in workers.each(
                transcribe(workers.priority.pausing(cancelled)), background=True
            ):
                yield segment
        else:
            # As one job, since between two the thread would begin another question's transcription.
            for segment in await workers.run(lambda: list(transcribe(cancelled))):
                yield segment
