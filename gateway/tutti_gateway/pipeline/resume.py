"""What the gateway keeps of a reply, so that another replica can take it up.

It keeps what was chosen, which is small: tokens, text and codes. Hidden states and latents are made again.
"""

from collections.abc import Iterable, Sequence
from typing import Any

from google.protobuf.message import Message

from tutti import pieces
from tutti.errors import UnavailableError
from tutti.tensors import is_float
from tutti.v1.code2wav_pb2 import VocodeRequest, VocodeStart
from tutti.v1.stage_pb2 import Credit
from tutti.v1.talker_pb2 import TalkRequest, TalkStart
from tutti.v1.tensor_pb2 import Frame, TensorSpec
from tutti.v1.thinker_pb2 import ThinkRequest, ThinkStart

# Codes go back to a talker in one message. This is over twenty minutes of any family's speech.
MAX_KEPT_BYTES = 3 << 20


class FrameHistory:
    """The frames that one stage has given."""

    def __init__(self, tensors: Iterable[TensorSpec] = ()) -> None:
        self.is_kept = not any(is_float(spec.dtype) for spec in tensors)
        self.start_over()

    def start_over(self) -> None:
        self.rows = 0
        self.messages = 0
        # The stage is between two pieces of a frame.
        self.is_torn = False
        self._frames: list[bytes] = []
        self._room = MAX_KEPT_BYTES

    def add(self, frame: Frame) -> None:
        if not self.is_torn:
            self.rows += _rows(frame)
        self.is_torn = frame.continues
        self.messages += 1
        if self.is_kept and self._room >= 0:
            self._frames.append(data := frame.SerializeToString())
            self._room -= len(data)
            if self._room < 0 or self.is_torn:
                self._frames, self._room = [], -1

    def frames(self) -> list[Frame]:
        if self._room < 0:
            raise UnavailableError(
                "A stage was lost, and this reply is too long for another replica to take up. Ask again.",
                code="stage_unavailable",
            )
        return [Frame.FromString(data) for data in self._frames]


def _rows(frame: Frame) -> int:
    for tensor in frame.tensors.values():
        return tensor.shape[0] if tensor.shape else 0
    return len(frame.text)


class ResumeState:
    """How far each stage of one reply has come, and the messages that open a stream there."""

    def __init__(self) -> None:
        self.think, self.talk, self.vocode = ThinkStart(), TalkStart(), VocodeStart()
        self.credit: Credit | None = None
        self.trails = {"thinker": FrameHistory(), "talker": FrameHistory()}
        # What the talker reads where there is no thinker.
        self.said: list[Frame] = []
        self._media: list[bytes] = []

    def set_prompt(self, start: ThinkStart) -> None:
        self._media = pieces.detach_media(pieces.media_of(start.prompt))
        # A copy, since a message keeps the memory of the fields that were cleared.
        self.think.CopyFrom(start)
        self.think.takes_further = True

    def opening(self, role: str) -> Sequence[Message]:
        if role == "thinker":
            media = [ThinkRequest(media_piece=piece) for piece in self._media]
            credit = [ThinkRequest(credit=self.credit)] if self.credit else []
            return [ThinkRequest(start=self.think), *media, *credit]
        given = self.trails["talker"]
        if role == "code2wav":
            return [VocodeRequest(start=self.vocode), *(VocodeRequest(frame=x) for x in given.frames())]
        first = TalkRequest(start=self.talk)
        if given.rows:
            first.start.resume.position += given.rows
            first.start.resume.frames.extend(given.frames())
        return [first, *(TalkRequest(frame=x) for x in self.said or self.trails["thinker"].frames())]


class RepeatFilter:
    """Picks out what a stage says again at the start of a new stream."""

    def __init__(self, role: str) -> None:
        self._role = role
        # Hashes of the messages that every stream must give alike, and how many of them this one has given.
        self._fixed: list[int] = []
        self._given = 0
        self._notices: list[Message] = []
        self._old_notices: list[Message] = []

    def start_over(self) -> None:
        self._given, self._old_notices = 0, list(self._notices)

    def is_new(self, response: Any) -> bool:
        kind = response.WhichOneof("kind")
        if kind in ("accepted", "segment"):
            return self._is_next(hash(response.SerializeToString()))
        if kind == "notice":
            if response in self._old_notices:
                return False
            self._notices.append(response)
        elif kind == "done" and self._given < len(self._fixed):
            raise self._disagreement()
        return True

    def _is_next(self, key: int) -> bool:
        self._given += 1
        if self._given > len(self._fixed):
            self._fixed.append(key)
            return True
        if self._fixed[self._given - 1] != key:
            raise self._disagreement()
        return False

    def _disagreement(self) -> UnavailableError:
        return UnavailableError(
            f"A stage was lost, and the {self._role} that took over read the request differently. Ask again.",
            code="stage_unavailable",
            stage=self._role,
        )
