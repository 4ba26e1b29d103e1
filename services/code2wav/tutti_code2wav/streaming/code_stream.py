"""One request's speech codes, for a vocoder that passes state from each chunk to the next."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

import torch
from torch import Tensor

from tutti.errors import InvalidRequestError
from tutti.v1.stage_pb2 import StageInfo
from tutti_code2wav.family import Chunk, VocoderStream
from tutti_code2wav.streaming.windows import Window, Windows

State = TypeVar("State")


@dataclass
class CodeJob(Generic[State]):
    """Decoding reads `before` and sets `after`, so it can be retried."""

    window: Window
    before: State
    after: State | None = None


class CodeStream(VocoderStream[CodeJob[State]]):
    def __init__(
        self,
        info: StageInfo,
        code_count: int,
        sizes: Sequence[int],
        start: State,
        group: Callable[[CodeJob[State]], Hashable],
        after: int = 0,
    ) -> None:
        """Each segment begins in the state `start`. `sizes` and `after` are as `Windows` takes them."""
        self.sample_rate, (self._spec,) = info.sample_rate, info.takes
        self._code_count, self._group = code_count, group
        self._sizes, self._after, self._start = sizes, after, start
        self._begin_segment()

    def push(self, tensors: dict[str, Tensor]) -> Iterator[Chunk[CodeJob[State]]]:
        codes = tensors[self._spec.name].long()
        if len(wrong := codes[(codes < 0) | (codes >= self._code_count)]):
            raise InvalidRequestError(
                f"The tensor {self._spec.name!r} holds the code {int(wrong[0])}, but this vocoder's codes "
                f"run from 0 to {self._code_count - 1}. Check that the talker runs the same model."
            )
        return self._chunks(self._windows.push(codes))

    def end_segment(self) -> Iterator[Chunk[CodeJob[State]]]:
        yield from self._chunks(self._windows.end_segment())
        self._begin_segment()

    def warm_up_jobs(self, frames: int) -> Iterator[CodeJob[State]]:
        zeros = torch.zeros(frames, self._spec.width)
        for chunks in (self.push({self._spec.name: zeros}), self.end_segment()):
            yield from (chunk.job for chunk in chunks)

    def _begin_segment(self) -> None:
        # The sizes start again too, so a chunk with an empty cache has only one shape.
        self._state, self._windows = self._start, Windows(self._sizes, after=self._after)

    def _chunks(self, windows: Iterator[Window]) -> Iterator[Chunk[CodeJob[State]]]:
        for window in windows:
            job = CodeJob(window, self._state)
            yield Chunk(job, self._group(job))
            assert job.after is not None, "Each chunk is decoded before the next is asked for."
            self._state = job.after
