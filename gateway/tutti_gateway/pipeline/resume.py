"""The state that lets another replica resume a request, and the filter for what that replica repeats.

Only sampled outputs are kept, which are small: tokens, text and codes. Hidden states and latents are
recomputed.
"""

from collections.abc import Hashable, Iterable, Sequence
from typing import Any

from google.protobuf.message import Message

from tutti import pieces
from tutti.errors import UnavailableError
from tutti.tensors import is_float
from tutti.v1.code2wav_pb2 import VocodeRequest, VocodeStart
from tutti.v1.stage_pb2 import Credit, StageInfo
from tutti.v1.talker_pb2 import TalkRequest, TalkStart
from tutti.v1.tensor_pb2 import Frame, TensorSpec
from tutti.v1.thinker_pb2 import ThinkRequest, ThinkStart
from tutti_gateway.media.uploads import MediaPiece, Uploads

# Codes go back to a talker in one message. This is over twenty minutes of any family's speech.
MAX_KEPT_BYTES = 3 << 20


class FrameHistory:
    """The frames that one stage has sent. They are stored only if they hold no floats."""

    def __init__(self, tensors: Iterable[TensorSpec] = ()) -> None:
        self.is_kept = not any(is_float(spec.dtype) for spec in tensors)
        self.restart()

    def restart(self) -> None:
        # The position that the next frame begins at.
        self.position = 0
        self.messages = 0
        # The stage has sent only some pieces of its last frame.
        self.is_mid_frame = False
        self._frames: list[bytes] = []
        self._free_bytes = MAX_KEPT_BYTES

    def add(self, frame: Frame) -> None:
        if not self.is_mid_frame:
            self.position += _length(frame)
        self.is_mid_frame = frame.continues
        self.messages += 1
        if self.is_kept and self._free_bytes >= 0:
            self._frames.append(data := frame.SerializeToString())
            self._free_bytes -= len(data)
            if self._free_bytes < 0 or self.is_mid_frame:
                self._frames, self._free_bytes = [], -1

    def frames(self) -> list[Frame]:
        if self._free_bytes < 0:
            raise UnavailableError(
                "A stage was lost, and this reply is too long for another replica to take up. Ask again.",
                code="stage_unavailable",
            )
        return [Frame.FromString(data) for data in self._frames]


def _length(frame: Frame) -> int:
    for tensor in frame.tensors.values():
        return tensor.shape[0] if tensor.shape else 0
    return len(frame.text)


class ResumeState:
    """The progress of each stage of one reply, and the messages that open a stream at that point."""

    def __init__(self) -> None:
        self.think, self.talk, self.vocode = ThinkStart(), TalkStart(), VocodeStart()
        self.credit: Credit | None = None
        self.histories = {"thinker": FrameHistory(), "talker": FrameHistory()}
        # The talker's input when there is no thinker.
        self.text_frames: list[Frame] = []
        self._media: list[MediaPiece] = []

    def set_prompt(self, start: ThinkStart, uploads: Uploads) -> None:
        self._media = uploads.detach(pieces.media_of(start.prompt), ThinkRequest)
        # A copy, since a message keeps the memory of the fields that were cleared.
        self.think.CopyFrom(start)
        self.think.takes_further = True

    def set_talker(self, start: TalkStart, info: StageInfo) -> None:
        self.talk = start
        self.histories = {"thinker": FrameHistory(info.takes), "talker": FrameHistory(info.gives)}

    def first_messages(self, role: str) -> Sequence[Message | MediaPiece]:
        if role == "thinker":
            credit = [ThinkRequest(credit=self.credit)] if self.credit else []
            return [ThinkRequest(start=self.think), *self._media, *credit]
        codes = self.histories["talker"]
        if role == "code2wav":
            return [VocodeRequest(start=self.vocode), *(VocodeRequest(frame=x) for x in codes.frames())]
        first = TalkRequest(start=self.talk)
        if codes.position:
            first.start.resume.position += codes.position
            first.start.resume.frames.extend(codes.frames())
        inputs = self.text_frames or self.histories["thinker"].frames()
        return [first, *(TalkRequest(frame=x) for x in inputs)]


class RepeatFilter:
    """Finds the responses that a stage sends again after a failover."""

    def __init__(self, role: str) -> None:
        self._role = role
        # Hashes of the messages that must be equal on every stream, and how many this stream has sent.
        self._expected: list[int] = []
        self._received = 0
        # The other messages that may come again: those seen so far, and those of the earlier streams.
        self._seen: set[Hashable] = set()
        self._seen_earlier: set[Hashable] = set()

    def restart(self) -> None:
        self._received, self._seen_earlier = 0, set(self._seen)

    def is_new(self, response: Any) -> bool:
        if "kind" not in response.DESCRIPTOR.oneofs_by_name:  # The only answer of a unary call.
            return True
        kind = response.WhichOneof("kind")
        if kind in ("accepted", "segment"):
            return self._is_next(hash(response.SerializeToString()))
        if kind == "notice":
            return self._is_first(response.SerializeToString())
        # The diffusion stage starts again from its first step, with the same seed.
        if kind == "progress":
            return self._is_first((kind, response.progress.step))
        if kind == "frame" and self._role == "diffusion":
            return self._is_first((kind, response.frame.position))
        if kind == "done" and self._received < len(self._expected):
            raise self._mismatch()
        return True

    def _is_first(self, key: Hashable) -> bool:
        self._seen.add(key)
        return key not in self._seen_earlier

    def _is_next(self, key: int) -> bool:
        self._received += 1
        if self._received > len(self._expected):
            self._expected.append(key)
            return True
        if self._expected[self._received - 1] != key:
            raise self._mismatch()
        return False

    def _mismatch(self) -> UnavailableError:
        return UnavailableError(
            f"A stage was lost, and the {self._role} that took over read the request differently. Ask again.",
            code="stage_unavailable",
            stage=self._role,
        )
