"""POST /v1/audio/transcriptions."""

import contextlib
import html
import math
from collections.abc import AsyncGenerator, AsyncIterator
from typing import Any

from python_multipart.exceptions import FormParserError
from starlette.datastructures import UploadFile
from starlette.formparsers import MultiPartException, MultiPartParser
from starlette.responses import Response

from tutti.errors import InvalidRequestError, quoted
from tutti.v1.gateway_pb2 import TranscribeResponse
from tutti.v1.prompt_pb2 import Media, Recording, Segment, TranscriptDone
from tutti_gateway.api.encoding import Json, json_response
from tutti_gateway.api.rest.exchange import EVENT_STREAM, Exchange
from tutti_gateway.api.schemas.audio import TranscriptionRequest
from tutti_gateway.api.schemas.base import validated
from tutti_gateway.api.schemas.errors import invalid
from tutti_gateway.gateway import Gateway

_TIMED_FORMATS = ("srt", "vtt", "verbose_json")
_MAX_FIELDS = 64
_BOOLEANS = {"true": True, "1": True, "false": False, "0": False}
_FORM_TYPES: dict[str, Any] = {"temperature": float, "seed": int, "stream": lambda x: _BOOLEANS[x.lower()]}


async def answer_transcription(gateway: Gateway, exchange: Exchange) -> None:
    form = await _read_form(exchange)
    exchange.body = b""
    shape = form.response_format
    if form.stream and shape in _TIMED_FORMATS:
        raise invalid("stream", f"cannot give {shape}. Leave it out, or set response_format to json.")
    recording = Recording(
        media=Media(data=form.file),
        language=form.language,
        prompt=form.prompt,
        temperature=form.temperature,
        timestamps=shape in _TIMED_FORMATS,
        seed=form.seed,
    )
    async with gateway.transcribe(recording, exchange.call, form.model) as events:
        if form.stream:
            await _send_events(exchange, events)
        else:
            *parts, last = [event async for event in events]
            await exchange.respond(_response(shape, [part.segment for part in parts], last.done))


async def _read_form(exchange: Exchange) -> TranscriptionRequest:
    async def body() -> AsyncGenerator[bytes, None]:
        yield exchange.body

    remedy = "Send multipart/form-data with the recording as `file`."
    if not exchange.headers.get("content-type", "").lower().startswith("multipart/form-data"):
        raise invalid("file", f"is missing. {remedy}")
    try:
        form = await MultiPartParser(exchange.headers, body(), max_files=1, max_fields=_MAX_FIELDS).parse()
    except (MultiPartException, FormParserError, UnicodeError) as error:
        raise InvalidRequestError(f"The form cannot be read: {quoted(str(error), 120)}. {remedy}") from None
    try:
        upload = form.get("file")
        if not isinstance(upload, UploadFile) or not (file := await upload.read()):
            raise invalid("file", f"is missing or empty. {remedy}")
    finally:
        await form.close()
    values: Json = {}
    for key, text in form.multi_items():
        if isinstance(text, str) and text:
            name = key.removesuffix("[]")
            values[name] = f"{values[name]},{text}" if name in values else _form_value(name, text)
    return validated(TranscriptionRequest.model_validate, {"file": file, **values})


def _form_value(name: str, text: str) -> object:
    """A form has only strings. One that does not convert stays a string, and is refused as such."""
    with contextlib.suppress(ValueError, KeyError):
        return _FORM_TYPES[name](text)
    return text


async def _send_events(exchange: Exchange, events: AsyncIterator[TranscribeResponse]) -> None:
    text = ""
    async for event in events:
        if not exchange.streaming:
            await exchange.begin(EVENT_STREAM)
        if event.HasField("done"):
            await exchange.event({"type": "transcript.text.done", "text": text})
        elif delta := event.segment.text if text else event.segment.text.lstrip():
            text += delta
            await exchange.event({"type": "transcript.text.delta", "delta": delta})
    await exchange.end(b"data: [DONE]\n\n")


def _response(shape: str, segments: list[Segment], done: TranscriptDone) -> Response:
    if shape in ("srt", "vtt"):
        return Response(subtitles(segments, shape), media_type="text/vtt" if shape == "vtt" else "text/plain")
    text = "".join(segment.text for segment in segments).lstrip()
    if shape == "text":
        return Response(f"{text}\n", media_type="text/plain")
    answer: Json = {"text": text, "usage": {"type": "duration", "seconds": math.ceil(done.duration_seconds)}}
    if shape == "verbose_json":
        answer |= {"task": "transcribe", "language": done.language, "duration": done.duration_seconds}
        answer["segments"] = [
            {"id": number, "start": segment.start_seconds, "end": segment.end_seconds, "text": segment.text}
            for number, segment in enumerate(segments)
        ]
    return json_response(answer)


def subtitles(segments: list[Segment], shape: str) -> str:
    cues = ["WEBVTT\n\n"] if shape == "vtt" else []
    for number, segment in enumerate((s for s in segments if s.text.strip()), 1):
        times = f"{_timestamp(segment.start_seconds)} --> {_timestamp(segment.end_seconds)}"
        # A blank line would end the cue.
        words = " ".join(segment.text.split())
        if shape == "vtt":
            cues.append(f"{times}\n{html.escape(words, quote=False)}\n\n")
        else:
            cues.append(f"{number}\n{times.replace('.', ',')}\n{words}\n\n")
    return "".join(cues)


def _timestamp(seconds: float) -> str:
    minutes, milliseconds = divmod(round(seconds * 1000), 60_000)
    return f"{minutes // 60:02}:{minutes % 60:02}:{milliseconds / 1000:06.3f}"
