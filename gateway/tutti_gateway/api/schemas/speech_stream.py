"""The messages that a client sends to the WebSocket /v1/audio/speech/stream."""

from typing import Annotated, Any, Literal

from pydantic import Field, TypeAdapter

from tutti_gateway.api.schemas.audio import SpeechRequest
from tutti_gateway.api.schemas.base import UNION, Schema
from tutti_gateway.api.schemas.common import AudioFormat, Voice
from tutti_gateway.api.schemas.fields import Hint, Only


class StreamConfig(SpeechRequest):
    type: Literal["session.config"]
    response_format: AudioFormat = "wav"
    stream_audio: bool = False
    split_granularity: Literal["none", "sentence", "clause"] | None = None
    word_timestamps: bool = False
    speaker: Voice = ""  # Another name for `voice`.
    task_type: Annotated[object, Only("CustomVoice")] = None
    x_vector_only_mode: Annotated[object, Only(False)] = None
    initial_codec_chunk_frames: Annotated[object, Hint()] = None
    non_streaming_mode: Annotated[object, Hint()] = None
    # These are for POST /v1/audio/speech.
    input: Annotated[str, Only("")] = ""
    stream: Annotated[bool, Only(False)] = False
    stream_format: Annotated[Any, Only(None)] = None


class InputText(Schema):
    type: Literal["input.text"]
    text: str = ""


class Command(Schema):
    type: Literal["input.done", "session.close"]


Message = StreamConfig | InputText | Command
MESSAGE = TypeAdapter[Message](Annotated[Message, Field(discriminator="type"), UNION])
