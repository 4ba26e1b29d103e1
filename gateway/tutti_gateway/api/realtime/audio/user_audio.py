"""A clip of the user's audio. It is transcribed once, for the client and for all later prompts."""

import asyncio

from tutti.errors import TuttiError
from tutti.sound import whole_file
from tutti.v1.gateway_pb2 import TranscribeResponse
from tutti.v1.prompt_pb2 import Media, Part, Recording
from tutti.v1.stage_pb2 import MODALITY_AUDIO, Notice
from tutti_gateway.api.realtime.audio.formats import seconds_of
from tutti_gateway.api.realtime.options import transcriber_name
from tutti_gateway.api.realtime.session_tasks import SessionTasks
from tutti_gateway.api.schemas.realtime import Transcription
from tutti_gateway.gateway import Operation
from tutti_gateway.pipeline.call import Call
from tutti_gateway.pipeline.hearing.live_turn import LiveTurn


class AudioClip:
    """`sound` is PCM, or with `is_file` a whole file, whose length is known once it is transcribed."""

    def __init__(
        self,
        sound: bytes,
        tasks: SessionTasks,
        hints: Transcription | None,
        is_file: bool = False,
        live_turn: LiveTurn | None = None,
    ) -> None:
        self.seconds = 0.0 if is_file else seconds_of(sound)
        self.notices: list[Notice] = []
        # The transcript with the spaces around it, as the thinker gave it.
        self.text: str | None = None
        self.hints = hints
        # A thinker with an ASR model would only transcribe the audio again, so it gets the transcript.
        self.is_sent_as_text = bool(tasks.model.info.asr_model) or tasks.task == "transcription"
        # Set if a thinker heard it while it was spoken, and so has less left to do.
        self.live_turn = live_turn
        self._pcm = sound if live_turn and (hints or self.is_sent_as_text) else b""
        # A turn becomes a clip at each of its pauses, so no file is made that nothing would read.
        self._file = b""
        if not (live_turn and self.is_sent_as_text):
            self._file = sound if is_file else whole_file(sound, "wav")
        self._tasks = tasks
        self._transcription: asyncio.Task[TuttiError | None] | None = None

    @property
    def size(self) -> int:
        return len(self._file) + len(self._pcm)

    @property
    def transcript(self) -> str | None:
        return self.text and self.text.strip()

    def transcribe(self) -> asyncio.Task[TuttiError | None]:
        """Starts the transcription, unless it has started. The task returns its error, if any."""
        self._transcription = self._transcription or self._tasks.start(self._transcribe())
        return self._transcription

    def discard(self) -> None:
        if self._transcription:
            self._transcription.cancel()

    async def part(self, is_needed: bool) -> Part:
        """The clip as part of a prompt. A failed transcription fails only a reply that needs it."""
        if not self.is_sent_as_text:
            return Part(media=Media(modality=MODALITY_AUDIO, data=self._file))
        if is_needed and self.transcribe().done() and self.transcript is None:
            self._transcription = None
        failure = await asyncio.shield(self.transcribe())
        if failure and is_needed:
            raise failure
        return Part(text=self.transcript or "")

    async def _transcribe(self) -> TuttiError | None:
        try:
            async with self._tasks.transcription_slots:
                with self._tasks.request("transcription") as call:
                    async with self._request(call) as events:
                        *parts, last = [event async for event in events]
        except Exception as error:
            return self._tasks.explained(error)
        self.text, self._pcm = "".join(part.segment.text for part in parts), b""
        self.seconds, self.notices = self.seconds or last.done.duration_seconds, list(last.done.notices)
        if self.is_sent_as_text:
            self._file = b""
        return None

    def _request(self, call: Call) -> Operation[TranscribeResponse]:
        if self.live_turn:
            return self.live_turn.transcribe(self._pcm, call)
        recording = recording_options(self.hints, self._tasks)
        recording.media.data = self._file
        return self._tasks.gateway.transcribe(recording, call)


def recording_options(hints: Transcription | None, tasks: SessionTasks) -> Recording:
    hints = hints or Transcription()
    model = transcriber_name(hints.model or "", tasks)
    prompt, _ = hints.whole_prompt()
    return Recording(model=model, language=hints.language or "", prompt=prompt)
