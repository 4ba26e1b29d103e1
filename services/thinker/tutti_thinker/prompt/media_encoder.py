"""Turns one media file into embeddings or a transcript, through the media cache.

A cache entry is one result for one file: its metadata, transcript, audio, or frames at one size. Or it is
one window of audio that was encoded while it was spoken.
Entries are independent, so any of them can be evicted.
"""

import asyncio
import hashlib
import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import cast

import torch
from torch import Tensor

from tutti.activities import Activity
from tutti.v1.prompt_pb2 import Media, MediaOptions, Recording
from tutti.v1.stage_pb2 import MODALITY_VIDEO, Notice
from tutti_runtime.media.audio import Samples
from tutti_runtime.media.cancel import Cancelled
from tutti_runtime.stage.clock import spending
from tutti_thinker.asr.transcriber import Transcriber
from tutti_thinker.media import SAMPLE_RATE
from tutti_thinker.media.audio_encoder import AudioEncoder, AudioEncoderProtocol
from tutti_thinker.media.cache import MediaCache
from tutti_thinker.media.patches import Plan
from tutti_thinker.media.video.probe import VideoInfo, probe_video
from tutti_thinker.media.vision_encoder import VideoEncoderProtocol, VisionEncoderProtocol
from tutti_thinker.media.workers import Workers
from tutti_thinker.prompt.layout import Features


@dataclass(frozen=True)
class MediaFile:
    data: bytes
    digest: bytes
    options: MediaOptions
    # Set for a video.
    info: VideoInfo | None = None


@dataclass(frozen=True)
class Transcript:
    text: str
    notices: list[Notice]
    nbytes: int


@dataclass(frozen=True)
class MediaEncoder:
    vision: VisionEncoderProtocol | None
    audio: AudioEncoderProtocol | None
    transcriber: Transcriber | None
    workers: Workers
    cache: MediaCache
    max_tokens: int

    async def open(self, media: Media) -> MediaFile:
        data = media.data
        digest = await asyncio.to_thread(lambda: hashlib.sha256(data).digest())

        async def probe(_: Cancelled) -> VideoInfo:
            return await self.workers.run(lambda: probe_video(data))

        info = await self.cache.get((digest, "header"), probe) if media.modality == MODALITY_VIDEO else None
        return MediaFile(data, digest, media.options, info)

    async def transcript(self, file: MediaFile) -> Transcript:
        async def compute(_: Cancelled) -> Transcript:
            assert self.transcriber
            recording = Recording(media=Media(data=file.data))
            text, notices = await self.transcriber.transcript(recording, self.max_tokens)
            return Transcript(text, notices, len(text))

        with spending(Activity.HEARING):
            return await self.cache.get((file.digest, "transcript"), compute)

    async def encode_audio(self, file: MediaFile) -> Features:
        key = file.digest + (b"sound track" if file.info else b"sound")

        async def compute(cancelled: Cancelled) -> Features:
            assert self.audio
            limit = self.max_tokens / self.audio.tokens_per_second
            start = file.info.start if file.info else None
            notices: list[Notice] = []
            async with self.workers.decoded(file.data, cancelled, start, limit, notices) as samples:
                if isinstance(self.audio, AudioEncoder):
                    features = await self._encode_by_window(self.audio, samples)
                else:
                    features = Features(key, await self._joined(self.audio(samples)))
                return replace(features, key=key, seconds=len(samples) / SAMPLE_RATE, notices=tuple(notices))

        with spending(Activity.HEARING):
            return await self.cache.get(key, compute)

    async def encode_windows(
        self, audio: AudioEncoder, samples: Samples, count: int, cancelled: Cancelled
    ) -> Features:
        """The first windows of a clip that is still growing. Each is encoded in spare time, and cached."""
        parts: list[Features] = []
        for window in (await self.workers.spare(lambda _: audio.windows(samples), cancelled))[:count]:
            if not (part := self.cache.find(window.key)):
                pieces = audio.encode([window])
                embeddings = await self.workers.spare(lambda _, x=pieces: next(x), cancelled)  # type: ignore[misc]
                self.cache.store(window.key, part := Features(window.key, embeddings))
            parts.append(part)
        return await self.workers.spare(lambda _: _concatenated(parts), cancelled)

    async def _encode_by_window(self, audio: AudioEncoder, samples: Samples) -> Features:
        """Takes the windows that `encode_windows` has cached, and encodes the runs between them."""
        windows = await self.workers.run(lambda: audio.windows(samples))
        found = [(window, self.cache.find(window.key)) for window in windows]
        parts: list[Features] = []
        for is_cached, group in itertools.groupby(found, lambda pair: bool(pair[1])):
            run, cached = zip(*group, strict=True)
            key = b"".join(window.key for window in run)
            parts += cached if is_cached else [Features(key, await self._joined(audio.encode(run)))]
        return await self.workers.run(lambda: _concatenated(parts))

    async def plan(self, file: MediaFile, max_tokens: int | None) -> tuple[Plan, str]:
        """The size to encode it at, and a notice (or "") if it was reduced to fit `max_tokens`."""
        vision, info = cast(VideoEncoderProtocol, self.vision), file.info
        if info:
            return await asyncio.to_thread(vision.plan_video, info, file.options, max_tokens)
        return await self.workers.run(lambda: vision.plan_picture(file.data, file.options, max_tokens))

    async def encode_visual(self, file: MediaFile, plan: Plan) -> Features:
        key = file.digest + hashlib.sha256(repr((bool(file.info), plan)).encode()).digest()

        def encoded(cancelled: Cancelled) -> Iterator[Tensor]:
            vision, info = cast(VideoEncoderProtocol, self.vision), file.info
            seen = (
                vision.see_video(file.data, info, plan, cancelled)
                if info
                else vision.see_picture(file.data, plan)
            )
            yield from [seen] if isinstance(seen, Tensor) else seen

        async def compute(cancelled: Cancelled) -> Features:
            steps, height, width = plan.grid
            merge = math.isqrt(steps * height * width // plan.tokens)
            grid = steps, height // merge, width // merge
            return Features(key, await self._joined(encoded(cancelled)), grid, plan.seconds_per_step)

        return await self.cache.get(key, compute)

    async def _joined(self, pieces: Iterator[Tensor]) -> Tensor:
        parts = [piece async for piece in self.workers.each(pieces)]
        return await self.workers.run(lambda: torch.cat(parts))


def _concatenated(parts: list[Features]) -> Features:
    keys = tuple((part.key, len(part.embeddings)) for part in parts)
    return Features(b"", torch.cat([part.embeddings for part in parts]), parts=keys)
