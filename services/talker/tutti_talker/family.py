"""The interface that a model family implements for the talker."""

from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, AsyncIterator

from tutti.catalogue import Model
from tutti.settings import StageSettings
from tutti.v1.stage_pb2 import StageInfo, StageLoad
from tutti.v1.talker_pb2 import TalkResponse, TalkStart
from tutti_runtime.backends import Backend
from tutti_runtime.stage.frames import Rows


class TalkerFamily(ABC):
    # Its `takes`, `gives`, `voices` and limits.
    info: StageInfo

    @abstractmethod
    def __init__(self, model: Model, backend: Backend, settings: StageSettings) -> None:
        """Loads the model and warms it up."""

    @abstractmethod
    def talk(self, start: TalkStart, rows: AsyncIterator[Rows]) -> AsyncGenerator[TalkResponse, None]:
        """Yields `accepted` before it reads any input, and `done` last. Closing it frees its resources.

        The service has checked the voice and the ranges of `sampling` and `speed`, and has set the seed.
        The service also splits large frames to fit gRPC's message limit.
        """

    @abstractmethod
    def current_load(self) -> StageLoad: ...
