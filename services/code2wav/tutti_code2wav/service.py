"""Code2wav's gRPC service."""

import functools
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Sequence
from typing import Any

import grpc
import numpy as np
from torch import Tensor

from tutti import rpc, sampling, tensors
from tutti.activities import Activity
from tutti.catalogue import Model
from tutti.errors import TuttiError
from tutti.pieces import PIECE_BYTES
from tutti.seeds import seed_of
from tutti.v1 import code2wav_pb2_grpc
from tutti.v1.code2wav_pb2 import Samples, VocodeAccepted, VocodeRequest, VocodeResponse, VocodeStart
from tutti.v1.stage_pb2 import FINISH_REASON_LENGTH, FINISH_REASON_STOP, StageInfo, StageLoad
from tutti_code2wav.family import Chunk, VocoderFamily, VocoderStream
from tutti_runtime.backends import Backend
from tutti_runtime.stage import unused_sampling
from tutti_runtime.stage.clock import Clock
from tutti_runtime.stage.frames import Rows, read_rows
from tutti_runtime.stage.host import Stage
from tutti_runtime.stage.scheduling.deadline_worker import DeadlineWorker
from tutti_runtime.stage.scheduling.speech_meter import speech_meter
from tutti_runtime.stage.voices import choose_voice

_PIECE_SAMPLES = PIECE_BYTES // 4
# Seconds of speech a second.
_AMPLE_RATE = 4


class Code2Wav(Stage, code2wav_pb2_grpc.Code2WavServiceServicer):
    role = "code2wav"
    service_name = "tutti.v1.Code2WavService"
    default_port = 50063
    core_share = 0.5
    # Vocoders are small, and rounding errors in them can be heard.
    auto_dtype = "float32"

    def attach(self, server: grpc.aio.Server) -> None:
        code2wav_pb2_grpc.add_Code2WavServiceServicer_to_server(self, server)

    def load(self, family: type[VocoderFamily[Any]], model: Model, backend: Backend) -> StageInfo:
        self._family = family(model, backend, self.settings)
        largest = self._family.info.max_num_seqs or self.settings.max_num_seqs or backend.vocoder_batch
        self._batch_sizes = _batch_sizes(largest, backend)
        self._worker = DeadlineWorker(backend, self._decode, self._batch_sizes[-1], self._seconds_of)
        job = None
        for job in self._family.warm_up_jobs(every_shape=backend.fixed_shapes):
            # The largest first, so that the graphs of the others fit in its memory.
            for copies in reversed(self._batch_sizes) if backend.fixed_shapes else [1]:
                self._worker.warm_up(job, copies)
        if job is not None and speech_meter.read().single_rate < _AMPLE_RATE:
            self._worker.warm_up(job)  # A first run is slow, so it tells little of the speed.
        info = StageInfo(max_num_seqs=self._batch_sizes[-1])
        info.MergeFrom(self._family.info)
        return info

    def current_load(self) -> StageLoad:
        return self._worker.current_load()

    async def Vocode(self, requests: AsyncIterator[VocodeRequest], context: rpc.Context) -> None:  # type: ignore[override]
        async with self.call(context):
            start = await rpc.read_start(requests, VocodeStart)
            sampling.check(start.sampling)
            start.sampling.seed = seed_of(start.sampling)
            start.voice = choose_voice(start.voice, self.info.voices)
            notices = unused_sampling.review(start.sampling, "The vocoder")
            stream = self._family.open(start)
            await context.write(VocodeResponse(accepted=VocodeAccepted(sample_rate=stream.sample_rate)))
            for notice in notices:
                await context.write(VocodeResponse(notice=notice))
            messages = read_rows(rpc.read_each(requests, "frame"), self.info.takes)
            reply = _Reply(start, stream, self._worker, functools.partial(self._open_for, start))
            await rpc.write_all(context, reply.responses(messages))

    def _open_for(self, start: VocodeStart, voice: str) -> VocoderStream[Any]:
        """A stream for the frames that name `voice`. A vocoder without voices decodes them all alike."""
        voice = choose_voice(voice, self.info.voices) if voice and self.info.voices else start.voice
        return self._family.open(VocodeStart(voice=voice, sampling=start.sampling))

    def _seconds_of(self, samples: tensors.Array) -> float:
        return len(samples) / self._family.info.sample_rate if self._family.info.sample_rate else 0

    def _decode(self, jobs: list[Any]) -> list[tensors.Array]:
        size = next(size for size in self._batch_sizes if size >= len(jobs))
        waveforms = self._family.decode(jobs + jobs[-1:] * (size - len(jobs)))
        return [_playable(samples) for samples in waveforms[: len(jobs)]]


def _batch_sizes(largest: int, backend: Backend) -> Sequence[int]:
    """The sizes that batches are padded to. Not `bucket`: a device without graphs may compile each too."""
    if not backend.fixed_shapes:
        return range(1, largest + 1)
    return [*(1 << power for power in range((largest - 1).bit_length())), largest]


def _playable(samples: Tensor) -> tensors.Array:
    array = samples.cpu().float().numpy()
    if np.isnan(array).any():
        raise TuttiError(
            "The vocoder overflowed. Check the talker's frames, or run it in float32, as --device cpu does."
        )
    return array.clip(-1, 1)


class _Reply:
    """Turns one call's frames into samples. It reads a message only when the earlier ones are decoded."""

    def __init__(
        self,
        start: VocodeStart,
        stream: VocoderStream[Any],
        worker: DeadlineWorker[Any, tensors.Array],
        open_for: Callable[[str], VocoderStream[Any]],
    ) -> None:
        self._stream, self._open_for = stream, open_for
        self._voice, self._accepted_rate = "", stream.sample_rate
        self._worker = worker
        self._resume = start.resume_sample
        self._max_frames = start.sampling.max_tokens or None
        self._clock = Clock()
        self._frames = 0
        self._reason = FINISH_REASON_STOP

    async def responses(self, messages: AsyncIterator[Rows]) -> AsyncGenerator[VocodeResponse, None]:
        position = 0
        async for chunk in self._chunks(messages):
            length = chunk.skippable_samples
            if length is not None and position + length <= self._resume:
                position += length
                continue
            samples = await self._worker.run(chunk.job, self._clock, chunk.group)
            rate = self._stream.sample_rate
            other_rate = 0 if rate == self._accepted_rate else rate
            for first in range(max(0, self._resume - position), len(samples), _PIECE_SAMPLES):
                piece = samples[first : first + _PIECE_SAMPLES]
                self._clock.mark_output(len(piece) / rate)
                audio = Samples(
                    position=position + first, samples=tensors.encode(piece), sample_rate=other_rate
                )
                with self._clock.spending(Activity.OUTPUT_WAIT):
                    yield VocodeResponse(audio=audio)
            position += len(samples)
        yield VocodeResponse(done=self._clock.done(self._frames, self._reason))

    async def _chunks(self, messages: AsyncIterator[Rows]) -> AsyncIterator[Chunk[Any]]:
        async for message in messages:
            self._clock.mark_input()
            if message.voice != self._voice:
                for chunk in self._stream.end_segment():
                    yield chunk
                self._stream, self._voice = self._open_for(message.voice), message.voice
            for chunk in self._stream.push(self._within_limit(message)):
                yield chunk
            if self._reason == FINISH_REASON_LENGTH:
                break
            if message.ends_segment:
                for chunk in self._stream.end_segment():
                    yield chunk
        for chunk in self._stream.end_segment():
            yield chunk

    def _within_limit(self, message: Rows) -> dict[str, Tensor]:
        count = len(next(iter(message.tensors.values())))
        if self._max_frames is not None and self._frames + count > self._max_frames:
            count, self._reason = self._max_frames - self._frames, FINISH_REASON_LENGTH
        self._frames += count
        return {name: tensor[:count] for name, tensor in message.tensors.items()}
