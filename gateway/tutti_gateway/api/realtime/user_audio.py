"""Something that the user said. Its transcript is made once, for the client and all later prompts."""

import asyncio
import contextlib

from tutti.errors import TuttiError
from tutti.sound import whole_file
from tutti.v1.prompt_pb2 import Media, Part, Recording
from tutti.v1.stage_pb2 import MODALITY_AUDIO
from tutti_gateway.api.realtime.audio_formats import seconds_of
from tutti_gateway.api.realtime.options import Transcription
from tutti_gateway.api.realtime.session_tasks import Work


class Clip:
    def __init__(self, pcm: bytes, work: Work, hints: Transcription | None) -> None:
        self.seconds = seconds_of(pcm)
        self.file = whole_file(pcm, "wav")
        self.transcript: str | None = None
        self.hints = hints
        # Such a thinker would only transcribe the sound again, so it is given the words.
        self.stands_as_text = bool(work.gateway.stages.known("thinker").asr_model)
        self._work = work
        self._hearing: asyncio.Task[TuttiError | None] | None = None

    def hear(self) -> asyncio.Task[TuttiError | None]:
        """Begins the transcript, unless it has been begun. The task gives its failure."""
        self._hearing = self._hearing or self._work.begin(self._transcribe())
        return self._hearing

    def discard(self) -> None:
        if self._hearing:
            self._hearing.cancel()

    async def part(self, is_needed: bool) -> Part:
        """Its place in a prompt. One that could not be heard fails only a reply that needs it."""
        if not self.stands_as_text:
            return Part(media=Media(modality=MODALITY_AUDIO, data=self.file))
        if is_needed and self.hear().done() and self.transcript is None:
            self._hearing = None
        failure = await asyncio.shield(self.hear())
        if failure and is_needed:
            raise failure
        return Part(text=self.transcript or "")

    async def _transcribe(self) -> TuttiError | None:
        hints = self.hints or Transcription()
        recording = Recording(media=Media(data=self.file), language=hints.language, prompt=hints.prompt)
        try:
            async with self._work.hearing:
                with self._work.request("transcription") as call:
                    events = self._work.gateway.transcribe(recording, call)
                    async with self._work.gateway.admission.replies.place(call), contextlib.aclosing(events):
                        self.transcript = "".join([event.segment.text async for event in events]).strip()
        except Exception as error:
            return self._work.explained(error)
        if self.stands_as_text:
            self.file = b""
        return None
