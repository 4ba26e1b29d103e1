"""Request checks that all APIs share. They run before the request is sent to a stage."""

from collections.abc import Iterable

from google.protobuf.message import Message

from tutti.errors import InvalidRequestError, NotFoundError, quoted
from tutti.pieces import media_of
from tutti.v1 import stage_pb2
from tutti.v1.prompt_pb2 import Prompt
from tutti.v1.stage_pb2 import StageInfo

MAX_SPEECH_CHARACTERS = 100_000
_MAX_MESSAGE_BYTES = 4 << 20

_MEDIA_NAMES = {
    stage_pb2.MODALITY_AUDIO: "audio",
    stage_pb2.MODALITY_IMAGE: "a picture (image)",
    stage_pb2.MODALITY_VIDEO: "a video",
}


def check_model(asked: str, served: str, aliases: Iterable[str] = ()) -> None:
    if asked not in ("", served, *aliases):
        raise NotFoundError(
            f"The model {quoted(asked)} is not served here. Ask for {served!r}, or leave `model` out.",
            param="model",
            code="model_not_found",
        )


def check_prompt(prompt: Prompt, thinker: StageInfo) -> None:
    parts = (part for message in prompt.messages for part in message.parts)
    if not prompt.token_ids and not any(part.text.strip() or part.HasField("media") for part in parts):
        raise InvalidRequestError("messages is empty. Send a message with some content.", param="messages")
    for media in media_of(prompt):
        if media.modality not in _MEDIA_NAMES:
            raise InvalidRequestError("Set each file's modality to AUDIO, IMAGE or VIDEO.", param="messages")
        if media.modality not in thinker.inputs:
            raise InvalidRequestError(
                f"The model {thinker.model} cannot take {_MEDIA_NAMES[media.modality]} as input. "
                "Leave it out, or serve a model that can.",
                param="messages",
                code="unsupported_modality",
            )


def check_start_size(start: Message) -> None:
    if (size := start.ByteSize()) > _MAX_MESSAGE_BYTES:
        raise InvalidRequestError(
            f"The prompt is too long: without its media it has {size} bytes, and the limit is "
            f"{_MAX_MESSAGE_BYTES}. Shorten it.",
            param="messages",
            code="context_length_exceeded",
        )


def check_speech_text(text: str) -> None:
    if not text.strip():
        raise InvalidRequestError("input is empty. Give the text to read aloud.", param="input")
    if len(text) > MAX_SPEECH_CHARACTERS:
        raise InvalidRequestError(
            f"input has {len(text)} characters, and the limit is {MAX_SPEECH_CHARACTERS}. Send it in parts.",
            param="input",
        )
