"""A talker that reads text and is not autoregressive: it computes all frames of a phrase at once."""

import asyncio
import functools
from abc import abstractmethod
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import ClassVar

from tutti import tensors
from tutti.tensors import Array
from tutti.v1.stage_pb2 import FINISH_REASON_LENGTH, FINISH_REASON_STOP, Notice, StageLoad
from tutti.v1.talker_pb2 import TalkAccepted, TalkResponse, TalkStart
from tutti.v1.tensor_pb2 import Frame
from tutti_runtime.backends import Backend
from tutti_runtime.stage import unused_sampling
from tutti_runtime.stage.clock import Clock
from tutti_runtime.stage.frames import Rows
from tutti_runtime.stage.scheduling.deadline_worker import DeadlineWorker
from tutti_talker.family import TalkerFamily
from tutti_talker.text.phrases import Phrase, warm_up
from tutti_talker.tts.languages import Voices
from tutti_talker.tts.reader import read_phrases
from tutti_talker.tts.word_times import Timing, WordTimer


@dataclass(frozen=True)
class Job:
    start: TalkStart
    voice: str
    phrase: Phrase
    # The phrase's number in the reply, and how many frames come before it.
    index: int = 0
    position: int = 0


@dataclass(frozen=True)
class Segment:
    """A phrase, or a part of a long one, that the vocoder decodes on its own."""

    frames: int
    # Gives its tensors, of shape [frames, width]. A resumed reply does not call it for frames already sent.
    compute: Callable[[], Mapping[str, Array]]
    timing: Timing | None = None


@dataclass(frozen=True)
class _Result:
    # Where the phrase ends, in frames of the reply.
    end: int
    # Its rows from the resume position to `max_tokens`, with the seconds that they play for.
    frames: list[tuple[float, Frame]]
    timings: list[Timing]

    def seconds(self) -> float:
        return sum(seconds for seconds, _ in self.frames)


class PhraseTalker(TalkerFamily):
    name: ClassVar[str]
    # The sampling parameters that have an effect, besides `max_tokens`.
    applied_sampling: ClassVar[tuple[str, ...]] = ()

    def __init__(self, backend: Backend, languages: Mapping[str, str]) -> None:
        """`languages` has each voice's language, the default voice first."""
        self._worker = DeadlineWorker(backend, self._run_each, speech_seconds=_Result.seconds)
        self._voices = Voices(languages)
        for language in set(languages.values()):
            warm_up(language)

    @abstractmethod
    def synthesize(self, job: Job) -> Iterator[Segment]:
        """Runs on the worker thread. The same job must give the same frames."""

    @abstractmethod
    def frame_rate(self, voice: str) -> float: ...

    def phonemize(self, voice: str, text: str) -> str:
        """To find words among the phonemes. A family whose segments have a `timing` implements it."""
        raise NotImplementedError

    async def load_voice(self, voice: str) -> None:
        """Called before each phrase, for a family that loads a voice on first use."""

    def warm_up(self, voice: str) -> None:
        self._worker.warm_up(Job(TalkStart(voice=voice), voice, Phrase("1, 2, 3.", True)))

    def current_load(self) -> StageLoad:
        return self._worker.current_load()

    async def talk(self, start: TalkStart, rows: AsyncIterator[Rows]) -> AsyncGenerator[TalkResponse, None]:
        notices = unused_sampling.review(start.sampling, f"{self.name}'s talker", self.applied_sampling)
        await self.load_voice(start.voice)
        yield TalkResponse(accepted=TalkAccepted())
        for notice in notices:
            yield TalkResponse(notice=notice)
        clock, limit, timer = Clock(), _limit(start), WordTimer()
        index = position = 0
        async for item in read_phrases(rows, self._voices, start):
            if isinstance(item, Notice):
                yield TalkResponse(notice=item)
                continue
            voice, phrase = item
            await self.load_voice(voice)
            result = await self._worker.run(Job(start, voice, phrase, index, position), clock)
            for seconds, frame in result.frames:
                clock.mark_output(seconds)
                yield TalkResponse(frame=frame)
            if start.include_words and result.timings:
                phonemize = functools.partial(self.phonemize, voice)
                yield TalkResponse(
                    words=await asyncio.to_thread(timer.add, phrase, result.timings, phonemize)
                )
            index, position = index + 1, result.end
            if position > limit:
                break
        reason = FINISH_REASON_LENGTH if position > limit else FINISH_REASON_STOP
        yield TalkResponse(done=clock.done(min(position, limit), reason))

    def _run_each(self, jobs: list[Job]) -> list[_Result]:
        return [self._run(job) for job in jobs]

    def _run(self, job: Job) -> _Result:
        position, frames, timings = job.position, [], []
        voice = "" if job.voice == job.start.voice else job.voice
        for segment in self.synthesize(job):
            first = max(position, job.start.resume.position)
            end = min(position + segment.frames, _limit(job.start))
            if first < end:
                wanted = slice(first - position, end - position)
                rows = {name: tensors.encode(tensor[wanted]) for name, tensor in segment.compute().items()}
                # A family may leave out the silence around a phrase.
                whole = (
                    segment.timing.seconds if segment.timing else segment.frames / self.frame_rate(job.voice)
                )
                frame = Frame(position=first, tensors=rows, ends_segment=True, voice=voice)
                frames.append((whole * (end - first) / segment.frames, frame))
            position += segment.frames
            timings += [segment.timing] if segment.timing else []
        return _Result(position, frames, timings)


def _limit(start: TalkStart) -> int:
    return start.sampling.max_tokens or 2**32 - 1
