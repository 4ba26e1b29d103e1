"""POST /v1/audio/speech."""

import asyncio
from collections.abc import AsyncIterator

from starlette.responses import Response

from tutti.errors import InvalidRequestError
from tutti.sound import whole_file
from tutti.v1.gateway_pb2 import ReplyDone, SpeakRequest, SpeakResponse, SpeechOptions
from tutti.v1.stage_pb2 import FINISH_REASON_LENGTH, Notice, Sampling
from tutti_gateway.api.encoding import Base64Stream, Json, warnings_header, warnings_json
from tutti_gateway.api.rest.exchange import EVENT_STREAM, Exchange
from tutti_gateway.api.schemas.audio import SpeechRequest
from tutti_gateway.gateway import Gateway
from tutti_gateway.media.audio_encoder import FORMATS, format_name

_Events = AsyncIterator[SpeakResponse]

_CUT_SHORT = Notice(
    code="speech_cut_short",
    message="The speech is cut short, as the model's room for it ran out. Send the text in parts.",
)


async def answer_speech(gateway: Gateway, exchange: Exchange) -> None:
    body = SpeechRequest.from_json(exchange.body)
    audio_format = format_name(body.response_format or "mp3", "response_format")
    implied = None if FORMATS[audio_format].states_length else "audio"
    stream_format = body.stream_format or ("sse" if body.stream else implied)
    request, notices = (
        speak_request(body, body.input, audio_format if stream_format else "pcm"),
        body.ignored_hints(),
    )
    exchange.call.is_streamed = bool(stream_format)
    async with gateway.speak(request, exchange.call) as events:
        # The status and the headers wait for the first audio, since the text may have nothing to speak.
        while (first := await anext(events)).HasField("notice"):
            notices.append(first.notice)
        # A caller who sets `max_new_tokens` expects the speech to stop there.
        rest = without_notices(first, events, notices, warns=not body.max_new_tokens)
        if stream_format == "sse":
            await _send_events(exchange, rest, notices)
        else:
            await (_send_bytes if stream_format else _send_whole)(exchange, rest, notices, audio_format)


def speak_request(body: SpeechRequest, text: str, audio_format: str) -> SpeakRequest:
    sampling = Sampling(seed=body.seed, max_tokens=body.max_new_tokens)
    speech = SpeechOptions(voice=body.voice, format=audio_format, speed=body.speed, talker_sampling=sampling)
    return SpeakRequest(model=body.model, text=text, speech=speech)


async def without_notices(event: SpeakResponse, rest: _Events, notices: list[Notice], warns: bool) -> _Events:
    """Yields the audio and `done`. Notices go to `notices`, with `warns` also one for speech cut short."""
    while not event.HasField("done"):
        if event.HasField("notice"):
            notices.append(event.notice)
        else:
            yield event
        event = await anext(rest)
    if warns and event.done.finish_reason == FINISH_REASON_LENGTH:
        notices.append(_CUT_SHORT)  # This route has no `finish_reason`.
    yield event


async def _send_whole(exchange: Exchange, events: _Events, notices: list[Notice], audio_format: str) -> None:
    pcm = b"".join([event.audio async for event in events])
    file = await asyncio.to_thread(whole_file, pcm, audio_format)
    await exchange.respond(Response(file, 200, warnings_header(notices), FORMATS[audio_format].media_type))


async def _send_bytes(exchange: Exchange, events: _Events, notices: list[Notice], audio_format: str) -> None:
    await exchange.begin(FORMATS[audio_format].media_type, warnings_header(notices))
    async for event in events:
        if event.audio:
            await exchange.write(event.audio)
    if _CUT_SHORT in notices:
        # The headers are already sent, so only a broken stream can tell the client.
        raise InvalidRequestError(_CUT_SHORT.message, param="input", code=_CUT_SHORT.code)
    await exchange.end()


async def _send_events(exchange: Exchange, events: _Events, notices: list[Notice]) -> None:
    await exchange.begin(EVENT_STREAM, warnings_header(notices))
    encoder = Base64Stream()
    async for event in events:
        if text := encoder.finish() if event.HasField("done") else encoder.encode(event.audio):
            await exchange.event({"type": "speech.audio.delta", "audio": text})
    await exchange.event({"type": "speech.audio.done", "usage": _usage(event.done), **warnings_json(notices)})
    await exchange.end()


def _usage(done: ReplyDone) -> Json:
    # A talker that reads text needs no thinker, and nothing else counts the text's tokens.
    tokens = {stage.role: stage.done.tokens for stage in done.stages}
    read, made = tokens.get("thinker", 0), tokens["talker"]
    return {"input_tokens": read, "output_tokens": made, "total_tokens": read + made}
