"""The speech stream with `word_timestamps`: audio as `audio.chunk` messages, then the words' times."""

import base64
import itertools
from collections.abc import AsyncIterator

from tutti.sound import SAMPLE_BYTES, SAMPLE_RATE
from tutti.v1.gateway_pb2 import SpeakResponse
from tutti.v1.stage_pb2 import Notice
from tutti.v1.talker_pb2 import WordTime
from tutti_gateway.api.encoding import Json

_NO_TIMES = Notice(
    code="no_word_timestamps",
    message="This model does not know when it says each word. Use a text-to-speech talker, such as Piper.",
)


class TimedSpeech:
    """One sentence. Pass its further text and its events through this, and send each `chunk`."""

    def __init__(self, text: str) -> None:
        self._pieces, self._numbers, self._sent_bytes = [text], itertools.count(), 0
        self._words: list[WordTime] = []

    async def noting_text(self, more: AsyncIterator[str]) -> AsyncIterator[str]:
        async for piece in more:
            self._pieces.append(piece)
            yield piece

    async def noting_words(self, events: AsyncIterator[SpeakResponse]) -> AsyncIterator[SpeakResponse]:
        async for event in events:
            self._words += event.words.words
            yield event

    def chunk(self, pcm: bytes) -> Json:
        start, self._sent_bytes = self._sent_bytes, self._sent_bytes + len(pcm)
        return {
            "chunk_id": next(self._numbers),
            "chunk_start_ms": _ms(start / SAMPLE_BYTES / SAMPLE_RATE),
            "chunk_end_ms": _ms(self._sent_bytes / SAMPLE_BYTES / SAMPLE_RATE),
            "sample_rate": SAMPLE_RATE,
            "audio_b64": base64.b64encode(pcm).decode(),
            "timestamps": None,
        }

    def last_chunk(self, notices: list[Notice]) -> Json:
        """It has no audio, and spans the whole sentence."""
        chunk = self.chunk(b"") | {"chunk_start_ms": 0}
        if self._sent_bytes and not self._words:
            notices.append(_NO_TIMES)
            return chunk
        text, starts = "".join(self._pieces), [0, *(x.text_end for x in self._words)]
        times = [
            {
                "word": text[at : x.text_end].strip(),
                "start_ms": _ms(x.start_seconds),
                "end_ms": _ms(x.end_seconds),
            }
            for at, x in zip(starts, self._words, strict=False)
        ]
        return chunk | {"timestamps": times}


def _ms(seconds: float) -> int:
    return round(seconds * 1000)
