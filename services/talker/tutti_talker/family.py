"""What the talker's service asks of a model family."""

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
        """Yields `accepted` before it reads a row, and `done` last. Closing the generator frees all it holds.

        The service has checked the voice and the ranges of `sampling` and `speed`, and has set the seed.
        It cuts large frames into pieces.
        """

    @abstractmethod
    def current_load(self) -> StageLoad: ...
