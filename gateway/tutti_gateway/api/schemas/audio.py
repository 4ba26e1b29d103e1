"""The bodies of POST /v1/audio/speech and POST /v1/audio/transcriptions, which translations share."""

import itertools
from collections.abc import Sequence
from typing import Annotated, Literal

from pydantic import Field

from tutti.errors import quoted
from tutti.v1.stage_pb2 import Notice
from tutti_gateway.api.schemas.base import Items, about
from tutti_gateway.api.schemas.common import AudioFormat, JsonRequest, RestRequest, Seed, Speed, Voice
from tutti_gateway.api.schemas.fields import AnyHint, Count, Hint, Ignored, Number, Rule
from tutti_gateway.pipeline.validation import MAX_SPEECH_CHARACTERS

# About as much as Whisper reads of a prompt: 223 tokens.
_PROMPT_BYTES = 600


class SpeechRequest(JsonRequest):
    input: Annotated[str, Rule(minLength=1, maxLength=MAX_SPEECH_CHARACTERS)]
    voice: Voice = ""
    speed: Speed | None = None
    seed: Seed | None = None
    max_new_tokens: Count | None = about("The most codec frames that the talker makes.")
    response_format: AudioFormat = about("All are mono at 24 kHz.", "mp3")
    stream_format: Literal["audio", "sse"] | None = about("Unset: `audio`, except for `wav` and `flac`.")
    instructions: Annotated[object, Hint("", note="Choose the manner with `voice` and `speed`.")] = None
    language: Annotated[object, Hint("auto", "Auto", "", note="The text and the voice decide it.")] = None
    user: Ignored = None
    metadata: Ignored = None


class TranscriptionRequest(RestRequest):
    file: bytes = Field(description="The recording.")
    language: str = about("A code such as `en`. Unset, it is detected.", "")
    prompt: str = about("Text that came before.", "")
    temperature: Annotated[Number, Rule(minimum=0)] = 0
    seed: Seed | None = None
    response_format: Literal["json", "text", "srt", "vtt", "verbose_json"] = about(
        "Only `json` and `text` can be streamed.", "json"
    )
    timestamp_granularities: Items[Literal["segment", "word"]] = about(
        "With `word`, `verbose_json` also has `words`.", []
    )
    chunking_strategy: Annotated[object, Hint("auto")] = None
    keywords: Items[str] = about("Names and terms to spell so. They go before `prompt`.", [])
    languages: Annotated[Items[str] | None, Hint(note="Name one as `language`.")] = None
    include: AnyHint = None
    known_speaker_names: AnyHint = None
    known_speaker_references: AnyHint = None
    user: Ignored = None


def prompt_with_keywords(own: str, given: Sequence[str]) -> tuple[str, list[Notice]]:
    """Whisper spells a word as its prompt does. The keywords take the room that the client's own leaves."""
    keywords, room = [*filter(None, given)], _PROMPT_BYTES - len(own.encode())
    ends = itertools.accumulate(len(f"{keyword}, ".encode()) for keyword in keywords)
    used = keywords[: sum(end <= room for end in ends)]
    prompt = f"{', '.join(used)}. {own}".rstrip() if used else own
    if used == keywords:
        return prompt, []
    message = f"keywords from {quoted(keywords[len(used)])} on have no effect. Send fewer, or less prompt."
    return prompt, [Notice(code="parameter_ignored", message=message)]
