"""A talker's request in the engine: sampling codes, sending codec frames, resuming and finishing."""

import math
from collections.abc import Mapping, Sequence
from typing import Generic

import numpy as np
from torch import Tensor

from tutti import sampling, tensors
from tutti.errors import InvalidRequestError
from tutti.v1.stage_pb2 import FINISH_REASON_LENGTH, FINISH_REASON_STOP, FinishReason
from tutti.v1.talker_pb2 import TalkResponse, TalkResume, TalkStart
from tutti.v1.tensor_pb2 import Frame
from tutti_runtime.engine.request import States
from tutti_runtime.engine.sample_spec import IdCounts, Noise, SampleSpec
from tutti_runtime.engine.sampler import NEUTRAL
from tutti_runtime.stage.frames import RowReader
from tutti_runtime.stage.voices import choose_voice
from tutti_talker.autoregressive.network import Net, TalkerSpec
from tutti_talker.autoregressive.streaming_input import Ids, StreamingInputRequest


class SpeechRequest(StreamingInputRequest, Generic[Net]):
    """By default each step samples one whole codec frame. A family with a delay pattern overrides that."""

    def __init__(self, start: TalkStart, network: Net, max_model_len: int) -> None:
        super().__init__(profile := network.profile, max_model_len)
        self.network, self.step_speech_seconds = network, profile.frame_seconds
        self.voice = profile.voices.get(choose_voice(start.voice, list(profile.voices)), 0)
        self.sampling = sampling.with_defaults(start.sampling, profile.sampling, NEUTRAL)
        # The ids that each step sampled.
        self.steps: list[Ids] = []
        # The first codebook's ids so far. The repetition penalty applies once to each.
        self.history = IdCounts()
        self._chosen = [IdCounts() for _ in range(profile.lanes)]
        stop_ids = (i for i in self.sampling.stop_token_ids if i < profile.vocabulary_size)
        self._end_ids = {*profile.end_ids, *stop_ids}
        self._banned_early = list(self._end_ids)
        self._banned = list(profile.end_ids) if self.sampling.ignore_eos else []
        self.forced = _resumed_codes(start.resume, profile)
        self._frames = len(self.forced)
        self.force()

    def force(self) -> None:
        """Records the frames of a resumed request as steps, so that they are not sampled again."""
        for codes in self.forced:
            self.record(codes)

    def lane_draws(self) -> Sequence[SampleSpec | None]:
        """How to sample each codebook (`lane`) at this step. The code predictor gets one entry."""
        specs = [self.draw(0, self.history)]
        return [*specs, self.draw(1, {})] if self.network.predictor else specs

    def frame(self, index: int) -> Ids | None:
        """That codec frame's codes, or None until all are sampled."""
        return self.steps[index] if index < len(self.steps) else None

    def draws(self) -> Sequence[SampleSpec | None]:
        return self.lane_draws() if self.choice_is_due else ()

    def draw(self, lane: int, repeated: Mapping[int, int]) -> SampleSpec:
        step, settings = len(self.steps), self.sampling
        return SampleSpec(
            settings,
            Noise(settings.seed, "talker", step, (lane,)),
            repeated,
            chosen=self._chosen[lane] if lane < len(self._chosen) else {},
            banned=self._banned_early if step < settings.min_tokens else self._banned,
        )

    def choose(self, choices: list[int | None], logits: Tensor) -> None:
        self.record(tuple(i for i in choices if i is not None))

    def record(self, ids: Ids) -> None:
        self.steps.append(ids)
        self.unpaired.append(ids)
        self.history[ids[0]] = 1
        for counts, chosen in zip(self._chosen, ids, strict=False):
            counts.add(chosen)

    def settle(self, states: States) -> None:
        codes = self.frame(self._frames)
        if self.silent or (codes and not self._end_ids.isdisjoint(codes[: self.profile.lanes])):
            self._finish(FINISH_REASON_STOP)
            return
        if codes:
            self._send(codes)
        self.advance()
        if len(self.steps) >= (self.sampling.max_tokens or math.inf) or self.starved:
            self._finish(FINISH_REASON_LENGTH)

    def _send(self, codes: Ids) -> None:
        encoded = {self.profile.gives.name: tensors.encode(np.array([codes], np.int32))}
        self.outbox.append(TalkResponse(frame=Frame(position=self._frames, tensors=encoded)))
        self._frames += 1
        self.clock.mark_output(self.profile.frame_seconds)

    def _finish(self, reason: FinishReason.ValueType) -> None:
        self.finished = True
        cached = min(self.cached or 0, self.prompt_inputs)
        self.outbox.append(TalkResponse(done=self.clock.done(self._frames, reason, cached)))


def _resumed_codes(resume: TalkResume, profile: TalkerSpec) -> list[Ids]:
    spec, size = profile.gives, profile.codebook_size
    reader = RowReader([spec])
    found = (reader.read(frame) for frame in resume.frames)
    codes = [tuple(ids) for part in found if part for ids in part.tensors[spec.name].long().tolist()]
    if len(codes) != resume.position or not all(0 <= code < size for ids in codes for code in ids):
        raise InvalidRequestError(
            f"To resume at row {resume.position}, send that many rows of {spec.name}, each code below "
            f"{size}. There are {len(codes)}.",
            param="resume",
        )
    return codes
