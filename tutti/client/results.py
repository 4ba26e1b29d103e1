"""A call's events, gathered into one result."""

import os
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from tutti.errors import InvalidRequestError
from tutti.playback import SpeechFile
from tutti.v1.gateway_pb2 import (
    ChatResponse,
    GatewayServiceDrawResponse,
    ReplyDone,
    SpeakResponse,
    TranscribeResponse,
)
from tutti.v1.prompt_pb2 import Message, Part, Segment, ToolCall
from tutti.v1.stage_pb2 import FinishReason, Notice
from tutti.v1.thinker_pb2 import TokenLogprob


@dataclass(frozen=True)
class Reply:
    text: str
    # 16-bit mono PCM at 24 kHz. None if speech was not asked for.
    audio: bytes | None = field(repr=False)
    # "stop", "length" or "tool_calls".
    finish_reason: str
    reasoning: str
    tool_calls: list[ToolCall]
    logprobs: list[TokenLogprob] = field(repr=False)
    warnings: list[Notice]
    # The token counts, the seed, and each stage's and hop's timings.
    done: ReplyDone = field(repr=False)
    # The conversation with this reply at its end. Pass it on as `history`.
    history: list[Message] = field(repr=False)
    _other_choices: Sequence["Reply"] = field(default=(), repr=False)

    @property
    def choices(self) -> list["Reply"]:
        """All `n` replies. This one is the first."""
        return [self, *self._other_choices]

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the speech. The extension gives the format."""
        if self.audio is None:
            raise InvalidRequestError("This reply has no speech. Ask with speak=True.")
        file = SpeechFile(Path(path))
        file.write(self.audio)
        file.finish()


@dataclass(frozen=True)
class Transcript:
    text: str
    language: str
    seconds: float
    segments: list[Segment] = field(repr=False)
    warnings: list[Notice] = field(default_factory=list)


@dataclass(frozen=True)
class Picture:
    # A file in the format that was asked for.
    data: bytes = field(repr=False)
    seed: int
    width: int
    height: int

    def save(self, path: str | os.PathLike[str]) -> None:
        Path(path).write_bytes(self.data)


def reply_of(events: Sequence[ChatResponse | SpeakResponse], turns: Sequence[Message] = ()) -> Reply:
    deltas = [event.delta for event in events if isinstance(event, ChatResponse) and event.HasField("delta")]
    text = "".join(delta.text for delta in deltas)
    calls = [call for delta in deltas for call in delta.tool_calls]
    answer = Message(role="assistant", parts=[Part(text=text)], tool_calls=calls)
    done = events[-1].done
    has_speech = any(stage.role == "code2wav" for stage in done.stages)
    return Reply(
        text=text,
        audio=b"".join(event.audio for event in events) if has_speech else None,
        finish_reason=FinishReason.Name(done.finish_reason).removeprefix("FINISH_REASON_").lower(),
        reasoning="".join(delta.reasoning for delta in deltas),
        tool_calls=calls,
        logprobs=[delta.logprob for delta in deltas if delta.HasField("logprob")],
        warnings=[event.notice for event in events if event.HasField("notice")],
        done=done,
        history=[*turns, answer] if turns else [],
    )


def choices_of(events: Iterable[ChatResponse], turns: Sequence[Message] = ()) -> Reply:
    """The first reply, which holds the others."""
    by_choice: defaultdict[int, list[ChatResponse]] = defaultdict(list)
    for event in events:
        by_choice[event.choice].append(event)
    first, *others = (reply_of(by_choice[choice], turns) for choice in sorted(by_choice))
    return replace(first, _other_choices=tuple(others))


def transcript_of(events: Sequence[TranscribeResponse]) -> Transcript:
    segments, done = [event.segment for event in events if event.HasField("segment")], events[-1].done
    text = "".join(segment.text for segment in segments).strip()
    return Transcript(text, done.language, done.duration_seconds, segments, list(done.notices))


def pictures_of(events: Iterable[GatewayServiceDrawResponse]) -> list[Picture]:
    pieces = [event.picture for event in events if event.HasField("picture")]
    pictures, file = {}, []
    for piece in pieces:
        file.append(piece)
        if not piece.continues:
            first, data = file[0], b"".join(part.data for part in file)
            pictures[first.number], file = Picture(data, first.seed, first.width, first.height), []
    return [pictures[number] for number in sorted(pictures)]
