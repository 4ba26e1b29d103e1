"""Speech from a text that arrives in pieces: its limit, its sentences, and their speech joined again."""

import asyncio
import contextlib
import re
from collections.abc import AsyncGenerator, AsyncIterator, Callable

import numpy as np

from tutti.errors import InvalidRequestError
from tutti.sound import SAMPLE_RATE
from tutti.v1.gateway_pb2 import ReplyDone, SpeakRequest, SpeakResponse
from tutti.v1.stage_pb2 import FINISH_REASON_LENGTH, Notice
from tutti_gateway.media.audio_encoder import StreamEncoder, format_name
from tutti_gateway.pipeline.validation import MAX_SPEECH_CHARACTERS

_MAX_SENTENCE_CHARACTERS = 500
# Neither looks past the end that it finds, so the cuts depend on the text and not on its pieces.
_SENTENCE_END = re.compile(r"""[.!?…؟।]["'”’»)\]*_]*\s|[。！？]|\n\s*?\n""")
_CLAUSE_END = re.compile(rf"{_SENTENCE_END.pattern}|[,;:،]\s|[，；：]")
# A title, an initial, dotted letters such as "e.g.", or the number of a list's item.
_NOT_AN_END = re.compile(r"(\b(Dr|Mr|Mrs|Ms|Prof|St|vs|[A-Z])|\.[a-z]|(^|\n)\s*\d{1,2})\.\s\Z")

_Events = AsyncGenerator[SpeakResponse, None]


async def limited(first: str, more: AsyncIterator[str]) -> AsyncIterator[str]:
    """The pieces of `more` that are not empty."""
    length = len(first)
    async for text in more:
        if (length := length + len(text)) > MAX_SPEECH_CHARACTERS:
            problem = f"The text passes the limit of {MAX_SPEECH_CHARACTERS} characters. Send it in parts."
            raise InvalidRequestError(problem, param="input")
        if text:
            yield text


async def first_words(text: str, more: AsyncIterator[str]) -> str:
    """`text`, and as much of `more` as it takes to have something that is not blank."""
    pieces = [text]
    while not pieces[-1].strip() and (piece := await anext(more, None)) is not None:
        pieces.append(piece)
    return "".join(pieces)


async def sentences(first: str, more: AsyncIterator[str], by_clause: bool = False) -> AsyncIterator[str]:
    """Each sentence as soon as it is complete, without the white space around it."""
    held, piece = "", first
    while True:
        held += piece
        while length := _first_sentence(held := held.lstrip(), _CLAUSE_END if by_clause else _SENTENCE_END):
            yield held[:length].rstrip()
            held = held[length:]
        try:
            piece = await anext(more)
        except StopAsyncIteration:
            break
    if held:
        yield held.rstrip()


def _first_sentence(text: str, ending: re.Pattern[str]) -> int:
    """Its length, or 0 if it is not complete."""
    for end in ending.finditer(text, 0, _MAX_SENTENCE_CHARACTERS):
        sentence = text[: end.end()]
        is_in_code = sentence.count("```") % 2
        if any(map(str.isalnum, sentence)) and not is_in_code and not _NOT_AN_END.search(sentence):
            return end.end()
    if len(text) < _MAX_SENTENCE_CHARACTERS:
        return 0
    return text.rfind(" ", 0, _MAX_SENTENCE_CHARACTERS) + 1 or _MAX_SENTENCE_CHARACTERS


async def speak_by_sentence(
    request: SpeakRequest, more: AsyncIterator[str], speak: Callable[[SpeakRequest], _Events]
) -> _Events:
    """One file from a request for each sentence. `done` has the first one's timings."""
    name = format_name(request.speech.format or "pcm", "format")
    encoder = await asyncio.to_thread(StreamEncoder, name, SAMPLE_RATE)
    each, total = SpeakRequest(speech=request.speech), ReplyDone()
    each.speech.format = "pcm"
    notices: list[Notice] = []
    async for each.text in sentences(request.text, more):
        async with contextlib.aclosing(speak(each)) as events:
            async for event in events:
                if event.HasField("done"):
                    _add(total, event.done)
                    each.speech.talker_sampling.seed = total.seed
                elif event.HasField("audio"):
                    samples = np.frombuffer(event.audio, "<i2") / 32768
                    yield SpeakResponse(audio=await asyncio.to_thread(encoder.encode, samples))
                elif event.notice not in notices:
                    notices.append(event.notice)
                    yield event
    if rest := await asyncio.to_thread(encoder.finish):
        yield SpeakResponse(audio=rest)
    yield SpeakResponse(done=total)


def _add(total: ReplyDone, done: ReplyDone) -> None:
    if not total.stages:
        total.CopyFrom(done)
        return
    total.audio_seconds += done.audio_seconds
    total.prompt_tokens += done.prompt_tokens
    total.completion_tokens += done.completion_tokens
    total.total_seconds = done.total_seconds
    if done.finish_reason == FINISH_REASON_LENGTH:
        total.finish_reason = done.finish_reason
