"""The interface that a model family implements for code2wav. A frame is a codec frame or a latent frame."""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

from torch import Tensor

from tutti.catalogue import Model
from tutti.settings import StageSettings
from tutti.v1.code2wav_pb2 import VocodeStart
from tutti.v1.stage_pb2 import StageInfo
from tutti_runtime.backends import Backend

Job = TypeVar("Job")


@dataclass(frozen=True)
class Chunk(Generic[Job]):
    """One piece of audio that is still to be decoded."""

    # What `decode` gets. A vocoder with state puts the request's state in it.
    job: Job
    # Only chunks of one group share a batch.
    group: Hashable = None
    # How many samples it gives, if no later chunk depends on its decoding. A resumed stream then skips it.
    skippable_samples: int | None = None


class VocoderStream(ABC, Generic[Job]):
    """One request's state. It runs on the event loop, so it only splits frames into chunks.

    Each chunk is decoded before the next is asked for. Chunk boundaries must depend on the frames alone,
    never on how they were split into messages.
    """

    sample_rate: int

    @abstractmethod
    def push(self, tensors: dict[str, Tensor]) -> Iterator[Chunk[Job]]:
        """The chunks that these new frames complete."""

    @abstractmethod
    def end_segment(self) -> Iterator[Chunk[Job]]:
        """The chunks for any frames still buffered. More frames may follow."""


class VocoderFamily(ABC, Generic[Job]):
    # Its `takes`, `voices` and default `sample_rate`, and `max_num_seqs` if it limits its batches.
    info: StageInfo

    @abstractmethod
    def __init__(self, model: Model, backend: Backend, settings: StageSettings) -> None:
        """Loads the model."""

    @abstractmethod
    def open(self, start: VocodeStart) -> VocoderStream[Job]:
        """The service has checked the voice and `sampling`, and has set the seed."""

    @abstractmethod
    def decode(self, jobs: list[Job]) -> Sequence[Tensor]:
        """Each job's samples, on any device. The jobs are of one group.

        It runs on the worker thread. A batch that fails, even after this returns, is run again job by job,
        and a batch is padded with repeats, so a job must give the same samples each time.

        Where the back end has `fixed_shapes`, use only a few shapes, and run through its `capture`.
        """

    @abstractmethod
    def warm_up_jobs(self, every_shape: bool) -> Iterator[Job]:
        """The jobs to decode, in order, before the stage serves: a small one, or one of each shape."""
