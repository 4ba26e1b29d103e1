"""POST /v1/audio/transcriptions and POST /v1/audio/translations."""

import asyncio
import contextlib
import math
from collections.abc import AsyncGenerator, AsyncIterator
from typing import Any

from python_multipart.exceptions import FormParserError
from starlette.datastructures import FormData, UploadFile
from starlette.formparsers import MultiPartException, MultiPartParser
from starlette.responses import Response

from tutti.errors import InvalidRequestError, quoted
from tutti.v1.gateway_pb2 import TranscribeResponse
from tutti.v1.prompt_pb2 import Media, Recording, Segment, TranscriptDone, Word
from tutti.v1.stage_pb2 import Notice
from tutti_gateway.api.encoding import Json, json_response, warnings_header, warnings_json
from tutti_gateway.api.rest.exchange import DONE_LINE, EVENT_STREAM, Exchange
from tutti_gateway.api.schemas.audio import TranscriptionRequest, prompt_with_keywords
from tutti_gateway.api.schemas.base import validated
from tutti_gateway.api.schemas.errors import invalid
from tutti_gateway.gateway import Gateway
from tutti_gateway.media.subtitles import subtitles

_SUBTITLE_TYPES = {"srt": "text/plain", "vtt": "text/vtt"}
_TIMED_FORMATS = (*_SUBTITLE_TYPES, "verbose_json")
_LIST_FIELDS = ("timestamp_granularities", "keywords", "languages")
# Each keyword is a field.
_MAX_FIELDS = 1000
_PIECE_BYTES = 1 << 20
# A larger form goes through a temporary file. Requests are parsed before they wait, so a file for every form
# could use up the open files. The limit on all bodies together leaves room for only 64 of these.
_MAX_IN_MEMORY_BYTES = 32 << 20
_BOOLEANS = {"true": True, "1": True, "false": False, "0": False}
_FORM_TYPES: dict[str, Any] = {"temperature": float, "seed": int, "stream": lambda x: _BOOLEANS[x.lower()]}


async def answer_transcription(gateway: Gateway, exchange: Exchange, translates: bool = False) -> None:
    form = await _read_form(exchange)
    shape = form.response_format
    if form.stream and shape in _TIMED_FORMATS:
        raise invalid("stream", f"cannot give {shape}. Leave it out, or set response_format to json.")
    asks_for_words = "word" in form.timestamp_granularities
    if asks_for_words and shape not in _TIMED_FORMATS:
        problem = f"cannot give words in {shape}. Set response_format to verbose_json."
        raise invalid("timestamp_granularities", problem, "unsupported_parameter")
    prompt, notices = prompt_with_keywords(form.prompt, form.keywords)
    notices += form.ignored_hints()
    recording = Recording(
        media=Media(data=exchange.call.uploads.add(form.file)),
        language=form.language,
        prompt=prompt,
        temperature=form.temperature,
        timestamps=shape in _TIMED_FORMATS,
        # Subtitles are cut between words.
        word_timestamps=asks_for_words or shape in _SUBTITLE_TYPES,
        translate=translates,
        seed=form.seed,
    )
    async with gateway.transcribe(recording, exchange.call, form.model) as events:
        if form.stream:
            await _send_events(exchange, events, notices)
        else:
            *parts, last = [event async for event in events]
            segments = [part.segment for part in parts]
            await exchange.respond(await _response(form, translates, segments, last.done, notices))


async def _read_form(exchange: Exchange) -> TranscriptionRequest:
    async def body() -> AsyncGenerator[bytes, None]:
        whole = exchange.take_body()
        for start in range(0, len(whole), _PIECE_BYTES):
            yield whole[start : start + _PIECE_BYTES]
            await asyncio.sleep(0)

    remedy = "Send multipart/form-data with the recording as `file`."
    if not exchange.headers.get("content-type", "").lower().startswith("multipart/form-data"):
        raise invalid("file", f"is missing. {remedy}")
    parser = MultiPartParser(exchange.headers, body(), max_files=1, max_fields=_MAX_FIELDS)
    if len(exchange.body) <= _MAX_IN_MEMORY_BYTES:
        parser.spool_max_size = _MAX_IN_MEMORY_BYTES
    try:
        form = await parser.parse()
    except (MultiPartException, FormParserError, UnicodeError) as error:
        raise InvalidRequestError(f"The form cannot be read: {quoted(str(error), 120)}. {remedy}") from None
    try:
        upload = form.get("file")
        if not isinstance(upload, UploadFile) or not (file := await upload.read()):
            raise invalid("file", f"is missing or empty. {remedy}")
    finally:
        await form.close()
    return validated(TranscriptionRequest.model_validate, {"file": file, **_form_values(form)})


def _form_values(form: FormData) -> Json:
    """OpenAI's SDKs write a list's items as `name[]`, and an object's fields as `name[field]`."""
    values: Json = {}
    for key, text in form.multi_items():
        if not (isinstance(text, str) and text):
            continue
        if (name := key.partition("[")[0] or key) in _LIST_FIELDS:
            values.setdefault(name, []).extend(item.strip() for item in text.split(","))
        else:
            values[name] = f"{values[name]},{text}" if name in values else _form_value(name, text)
    return values


def _form_value(name: str, text: str) -> object:
    """A form has only strings. One that does not convert stays a string, and is refused as such."""
    with contextlib.suppress(ValueError, KeyError):
        return _FORM_TYPES[name](text)
    return text


async def _send_events(
    exchange: Exchange, events: AsyncIterator[TranscribeResponse], notices: list[Notice]
) -> None:
    text = ""
    async for event in events:
        if not exchange.streaming:
            await exchange.begin(EVENT_STREAM)
        if event.HasField("done"):
            warnings = warnings_json([*notices, *event.done.notices])
            await exchange.event({"type": "transcript.text.done", "text": text, **warnings})
        elif delta := event.segment.text if text else event.segment.text.lstrip():
            text += delta
            await exchange.event({"type": "transcript.text.delta", "delta": delta})
    await exchange.end(DONE_LINE)


async def _response(
    form: TranscriptionRequest,
    translates: bool,
    segments: list[Segment],
    done: TranscriptDone,
    earlier: list[Notice],
) -> Response:
    shape, notices = form.response_format, [*earlier, *done.notices]
    headers = warnings_header(notices)
    if shape in _SUBTITLE_TYPES:
        cues = await asyncio.to_thread(subtitles, segments, shape, done.duration_seconds)
        return Response(cues, 200, headers, _SUBTITLE_TYPES[shape])
    text = "".join(segment.text for segment in segments).lstrip()
    if shape == "text":
        return Response(f"{text}\n", 200, headers, "text/plain")
    answer: Json = {"text": text, "usage": {"type": "duration", "seconds": math.ceil(done.duration_seconds)}}
    if shape == "verbose_json":
        # For a translation, OpenAI gives the language of the text, and spells it so.
        task, language = ("translate", "english") if translates else ("transcribe", done.language)
        answer |= {"task": task, "language": language, "duration": done.duration_seconds}
        answer["segments"] = [_segment_json(number, segment) for number, segment in enumerate(segments)]
        if "word" in form.timestamp_granularities:
            answer["words"] = [_word_json(word) for segment in segments for word in segment.words]
    return json_response(answer | warnings_json(notices), headers=headers)


def _segment_json(number: int, segment: Segment) -> Json:
    return {
        "id": number,
        "seek": segment.seek,
        "start": segment.start_seconds,
        "end": segment.end_seconds,
        "text": segment.text,
        "tokens": list(segment.token_ids),
        "temperature": segment.temperature,
        "avg_logprob": segment.avg_logprob,
        "compression_ratio": segment.compression_ratio,
        "no_speech_prob": segment.no_speech_prob,
        "language": segment.language,
    }


def _word_json(word: Word) -> Json:
    times = {"start": word.start_seconds, "end": word.end_seconds}
    return {"word": word.word.strip(), **times, "probability": word.probability}
