"""A spoken turn whose sound goes to the thinker as it arrives.

The thinker only works ahead, and fills its caches. The final transcript and the reply are ordinary requests,
which fail over like any other, and are right whether or not that work was done.
"""

import asyncio
import contextlib
import logging
import secrets
from collections.abc import AsyncGenerator, AsyncIterator, Callable
from typing import NamedTuple, Protocol

from tutti import pieces
from tutti.errors import TuttiError, UnavailableError
from tutti.sound import BYTES_PER_MS, MAX_TURN_MS, whole_file
from tutti.v1.gateway_pb2 import ChatStart, TranscribeResponse
from tutti.v1.prompt_pb2 import Media, Recording, Segment
from tutti.v1.stage_pb2 import MODALITY_AUDIO
from tutti.v1.thinker_pb2 import HearRequest, LiveSound, LiveStart, PartialTranscript
from tutti_gateway.admission import Admission
from tutti_gateway.metrics import Metrics
from tutti_gateway.pipeline.call import Call
from tutti_gateway.pipeline.hearing.captions import Captions
from tutti_gateway.pipeline.stage_call import StageCall
from tutti_gateway.routing.cache_affinity import CacheKeys, cache_keys
from tutti_gateway.routing.model import Model
from tutti_gateway.routing.models import Models
from tutti_gateway.routing.stages import Stages

logger = logging.getLogger(__name__)

# A microphone's pieces are as short as 10 ms, and each message costs both sides CPU time.
_MIN_PIECE_BYTES = 100 * BYTES_PER_MS
# Sound beyond this is left to the final request.
_MAX_BYTES = MAX_TURN_MS * BYTES_PER_MS
# The turn itself may be what crashes the replicas, so it must not be tried on all of them.
_ATTEMPTS = 3
_RETRY_SECONDS = 0.25
_PREVIOUS_CHARACTERS = 1000


class _Gateway(Protocol):
    stages: Stages
    models: Models
    metrics: Metrics
    admission: Admission

    def transcribe(
        self, recording: Recording, call: Call
    ) -> contextlib.AbstractAsyncContextManager[AsyncGenerator[TranscribeResponse, None]]: ...


class _Settled(NamedTuple):
    """The start of a long turn, up to the byte `end`, whose transcript is final."""

    end: int = 0
    text: str = ""
    language: str = ""

    def precede(self, recording: Recording) -> None:
        recording.previous_language = self.language
        recording.previous_text = self.text[-_PREVIOUS_CHARACTERS:]


class LiveTurn:
    def __init__(self, gateway: _Gateway, options: Recording) -> None:
        # The requests that gain from its work have this among their wanted cache keys.
        self.cache_key = secrets.randbits(63)
        self._gateway, self._options = gateway, options
        self._pcm = bytearray()
        self._pushed = asyncio.Event()
        self._has_ended = False
        self._settled = [_Settled()]
        # The latest partial transcript of the sound after the settled part.
        self._draft = ""
        self._captions = Captions()

    def push(self, pcm: bytes) -> None:
        """Adds 16-bit mono PCM at 24 kHz."""
        if not self._has_ended and len(self._pcm) < _MAX_BYTES:
            self._pcm += pcm
            self._pushed.set()

    async def run(
        self,
        new_call: Callable[[], Call],
        on_delta: Callable[[str], None] | None = None,
        context: ChatStart | None = None,
    ) -> None:
        """Streams the sound until it is cancelled, or no thinker takes it. A stage's failure is not raised.

        `on_delta` gets the transcript's words as they become stable. `context` is the request for the reply,
        without this turn.
        """
        try:
            async with asyncio.TaskGroup() as group:
                for model, start in self._starts(context):
                    group.create_task(self._stream_with_retries(model, start, new_call, on_delta))
        finally:
            self._has_ended, self._pcm = True, bytearray()

    @contextlib.asynccontextmanager
    async def transcribe(
        self, pcm: bytes, call: Call
    ) -> AsyncIterator[AsyncGenerator[TranscribeResponse, None]]:
        """Like `Gateway.transcribe`, for the turn from its start. Only what is not settled is sent."""
        settled = next(x for x in reversed(self._settled) if x.end < len(pcm) or not x.end)
        recording = Recording(media=Media(data=whole_file(pcm[settled.end :], "wav")), draft=self._draft)
        recording.MergeFrom(self._options)
        settled.precede(recording)
        call.cache_keys = CacheKeys(wanted=[self.cache_key])
        async with (
            self._gateway.transcribe(recording, call) as events,
            contextlib.aclosing(self._after(settled, events)) as whole,
        ):
            yield whole

    def last_delta(self, transcript: str) -> str:
        """The words of the final transcript that `on_delta` has not had."""
        return self._captions.rest_of(transcript, self._settled[-1].text)

    def _starts(self, context: ChatStart | None) -> list[tuple[Model, LiveStart]]:
        """One for the model that transcribes, and one for the model that replies, if that is another."""
        models = self._gateway.models
        try:
            transcriber = models.find(self._options.model, "transcription")
            replier = models.find(context.model, "chat").for_prompt(context.prompt) if context else None
        except TuttiError:  # The final request reports it.
            return []
        starts = {transcriber.name: (transcriber, LiveStart(transcription=self._options))}
        if context and replier:
            _, start = starts.setdefault(replier.name, (replier, LiveStart()))
            start.context.CopyFrom(context.prompt)
            start.speaks = MODALITY_AUDIO in context.modalities
        return list(starts.values())

    async def _stream_with_retries(
        self,
        model: Model,
        start: LiveStart,
        new_call: Callable[[], Call],
        on_delta: Callable[[str], None] | None,
    ) -> None:
        for _ in range(_ATTEMPTS):
            call = new_call()
            try:
                await self._stream(model, HearRequest(live=start), call, on_delta)
                return
            except TuttiError as error:
                logger.debug("the live turn of %s lost its thinker: %s", call.id, error.code)
                if not isinstance(error, UnavailableError):
                    return
            await asyncio.sleep(_RETRY_SECONDS)

    async def _stream(
        self, model: Model, first: HearRequest, call: Call, on_delta: Callable[[str], None] | None
    ) -> None:
        keys = cache_keys(first.live.context)
        call.cache_keys = CacheKeys([*keys.created[-1:], *keys.wanted], [self.cache_key, *keys.created])
        (thinker,) = model.choose(["thinker"], call.cache_keys)
        if not thinker.info.hears_live:
            return
        origin = 0
        if first.live.HasField("transcription"):
            origin = self._settled[-1].end
            self._settled[-1].precede(first.live.transcription)
        media = call.uploads.detach(pieces.media_of(first.live.context), HearRequest)
        gateway = self._gateway
        with contextlib.closing(StageCall(gateway.stages, gateway.metrics, call, thinker, "Hear")) as stage:
            stage.stream.begin([first, *media])
            sending = asyncio.create_task(self._send(stage, model, origin))
            try:
                while not (response := await stage.read()).HasField("done"):
                    if (delta := self._take(response.partial, origin)) and on_delta:
                        on_delta(delta)
            finally:
                sending.cancel()

    async def _send(self, stage: StageCall, model: Model, position: int) -> None:
        while True:
            while len(self._pcm) - position < _MIN_PIECE_BYTES:
                self._pushed.clear()
                await self._pushed.wait()
            sound = LiveSound(pcm=bytes(self._pcm[position : position + pieces.PIECE_BYTES]))
            sound.is_busy = not self._gateway.admission.has_spare_time(model)
            position += len(sound.pcm)
            await stage.stream.send(HearRequest(sound=sound).SerializeToString(), stage.hop)

    def _take(self, partial: PartialTranscript, origin: int) -> str:
        """Gives the captions' delta. `origin` is the byte at which the thinker's stream began."""
        if not partial.settled_ms:
            self._draft = partial.text
            return self._captions.add(partial.text)
        end, before = origin + partial.settled_ms * BYTES_PER_MS, self._settled[-1]
        # The one before is kept for a pause that began just before this end.
        self._settled[1:] = [before, _Settled(end, before.text + partial.text, partial.language)]
        self._draft = ""
        return self._captions.settle(partial.text)

    async def _after(
        self, settled: _Settled, events: AsyncIterator[TranscribeResponse]
    ) -> AsyncGenerator[TranscribeResponse, None]:
        """The transcript of the whole turn, from that of the sound after `settled`."""
        seconds, rest = settled.end / BYTES_PER_MS / 1000, ""
        if settled.text:
            segment = Segment(end_seconds=seconds, text=settled.text, language=settled.language)
            yield TranscribeResponse(segment=segment)
        async for event in events:
            if event.HasField("done"):
                event.done.duration_seconds += seconds
                event.done.language = event.done.language or settled.language
                if settled is self._settled[-1]:  # The turn may go on after this pause.
                    self._draft = rest
            else:
                event.segment.start_seconds += seconds
                event.segment.end_seconds += seconds
                rest += event.segment.text
            yield event
