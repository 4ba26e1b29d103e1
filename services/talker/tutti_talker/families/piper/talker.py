"""Piper's first half: text in, the waveform decoder's latent out, a phrase at a time."""

import functools
from collections.abc import AsyncGenerator, AsyncIterator
from dataclasses import dataclass

import numpy as np

from tutti import seeds, tensors
from tutti.catalogue import Model
from tutti.settings import StageSettings
from tutti.tensors import Array
from tutti.v1.stage_pb2 import FINISH_REASON_LENGTH, FINISH_REASON_STOP, Notice, StageInfo, StageLoad
from tutti.v1.talker_pb2 import TalkAccepted, TalkResponse, TalkStart
from tutti.v1.tensor_pb2 import Frame
from tutti_runtime.backends import Backend
from tutti_runtime.families.piper.voice import LATENT, Voice, find_voices, latent_spec
from tutti_runtime.stage import unused_sampling
from tutti_runtime.stage.clock import Clock
from tutti_runtime.stage.deadline_worker import DeadlineWorker
from tutti_runtime.stage.frames import Rows
from tutti_talker.families.piper.encoder import Noise, PiperEncoder
from tutti_talker.families.piper.phonemes import check, phoneme_ids
from tutti_talker.families.piper.prosody import at_speed, draw_noise, with_pause
from tutti_talker.family import TalkerFamily
from tutti_talker.text.phrases import Phrase
from tutti_talker.text.reader import read_phrases

_SENTENCE_PAUSE_SECONDS = 0.3


@dataclass(frozen=True)
class _Job:
    encoder: PiperEncoder
    start: TalkStart
    phrase: Phrase
    # The phrase's number in the reply, and how many latent frames come before it.
    index: int
    position: int


class PiperTalker(TalkerFamily):
    def __init__(self, model: Model, backend: Backend, settings: StageSettings) -> None:
        self._worker = DeadlineWorker(backend, _synthesize_each)
        self._encoders: dict[str, PiperEncoder] = {}
        for voice in find_voices(settings.voice):
            check(voice)
            encoder = PiperEncoder(voice, backend.threads)
            self._encoders |= dict.fromkeys(voice.speakers, encoder)
            self._worker.warm_up(_Job(encoder, TalkStart(voice=voice.name), Phrase("1, 2, 3.", True), 0, 0))
        self.info = StageInfo(
            device="cpu",
            dtype="float32",
            gives=[latent_spec(encoder.width for encoder in self._encoders.values())],
            voices=self._encoders,
            max_num_seqs=1,
        )

    def current_load(self) -> StageLoad:
        return self._worker.current_load()

    async def talk(self, start: TalkStart, rows: AsyncIterator[Rows]) -> AsyncGenerator[TalkResponse, None]:
        notices = unused_sampling.review(start.sampling, "Piper's talker", applied=("temperature", "top_p"))
        yield TalkResponse(accepted=TalkAccepted())
        for notice in notices:
            yield TalkResponse(notice=notice)
        encoder, clock = self._encoders[start.voice], Clock()
        limit = start.sampling.max_tokens or np.inf
        index = position = 0
        language = encoder.voice.espeak_voice.partition("-")[0].lower()
        async for item in read_phrases(rows, language, encoder.voice.name):
            if isinstance(item, Notice):
                yield TalkResponse(notice=item)
                continue
            count, latent = await self._worker.run(_Job(encoder, start, item, index, position), clock)
            if len(latent):
                clock.mark_output(len(latent) / _frame_rate(encoder.voice))
                first, encoded = max(position, start.resume.position), {LATENT: tensors.encode(latent)}
                yield TalkResponse(frame=Frame(position=first, tensors=encoded, ends_segment=True))
            index, position = index + 1, position + count
            if position > limit:
                break
        reason = FINISH_REASON_LENGTH if position > limit else FINISH_REASON_STOP
        yield TalkResponse(done=clock.done(int(min(position, limit)), reason))


def _frame_rate(voice: Voice) -> float:
    return voice.sample_rate / voice.samples_per_row


def _synthesize_each(jobs: list[_Job]) -> list[tuple[int, Array]]:
    return [_synthesize(job) for job in jobs]


def _synthesize(job: _Job) -> tuple[int, Array]:
    """How many latent frames the phrase has, and those between the resume position and `max_tokens`."""
    encoder, start, voice = job.encoder, job.start, job.encoder.voice
    first, limit = start.resume.position, start.sampling.max_tokens or np.inf
    pieces = phoneme_ids(voice, job.phrase.text)
    parts = [np.empty((0, encoder.width), np.float32)]
    position = job.position
    for number, ids in enumerate(pieces):
        noise = _noise(job, number)
        encoded = encoder.encode(ids, voice.speakers[start.voice], noise)
        durations = encoded.durations
        if job.phrase.ends_sentence and number == len(pieces) - 1:
            durations = with_pause(durations, round(_SENTENCE_PAUSE_SECONDS * _frame_rate(voice)))
        durations = at_speed(durations, start.speed or 1)
        end = position + int(durations.sum())
        wanted = slice(max(first - position, 0), int(min(end, limit)) - position)
        if wanted.start < wanted.stop:
            parts.append(encoder.latent(encoded, durations, noise)[wanted])
        position = end
    return position - job.position, np.concatenate(parts)


def _noise(job: _Job, piece: int) -> Noise:
    sampling = job.start.sampling
    return functools.partial(
        draw_noise,
        seeds.generator(sampling.seed, "talker", job.index, piece),
        sampling.temperature if sampling.HasField("temperature") else 1,
        sampling.top_p if sampling.HasField("top_p") else 1,
    )
