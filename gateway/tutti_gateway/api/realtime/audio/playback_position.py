"""How much of a spoken reply the client has played, and which words that is."""

import re
import time
import unicodedata

from tutti.v1.talker_pb2 import WordTime

# Usual for read English. A Chinese, Japanese or Korean character lasts about as long as three letters.
_LETTERS_PER_SECOND = 15
_WIDE_LETTERS = 3
_WORD = re.compile(r"\s*(?:[^\s\u0e00-\u0eff\u2e80-\U0003ffff]+|\S)")


class PlaybackPosition:
    def __init__(self, speed: float, plays_from: float = 0.0) -> None:
        """`plays_from` is when the audio before it will have been played, on `time.monotonic`'s clock."""
        self.text = ""
        self.seconds = 0.0
        # Empty for a talker that does not know its durations.
        self.words: list[WordTime] = []
        # The audio covers all of the text, so the true speaking rate is known.
        self.is_whole = False
        # Set if the gateway plays the audio itself, on a media track, and so needs no estimate.
        self.seconds_sent: float | None = None
        self._speed = speed
        self.played_out_at = plays_from

    def add_audio(self, seconds: float) -> None:
        self.seconds += seconds
        self.played_out_at = max(self.played_out_at, time.monotonic()) + seconds

    def seconds_played(self) -> float:
        """Assumes a client that plays each chunk as soon as it can."""
        if self.seconds_sent is not None:
            return self.seconds_sent
        return max(self.seconds - max(self.played_out_at - time.monotonic(), 0), 0)

    def words_within(self, seconds: float) -> str:
        """The text up to the last word of which at least half has been played."""
        if self.is_whole and seconds >= self.seconds:
            return self.text
        if not self.words:
            return self._estimate(seconds)
        heard = [x.text_end for x in self.words if (x.start_seconds + x.end_seconds) / 2 <= seconds]
        if self.is_whole and len(heard) == len(self.words):
            return self.text  # With any emoji after the last word.
        return self.text[: max(heard, default=0)]

    def _estimate(self, seconds: float) -> str:
        if self.is_whole and self.seconds:
            letters = _length(self.text) * (seconds / self.seconds)
        else:
            letters = seconds * _LETTERS_PER_SECOND * self._speed
        for word in _WORD.finditer(self.text):
            letters -= _length(word[0])
            if letters < 0:
                return self.text[: word.start()]
        return self.text


def _length(text: str) -> int:
    return sum(_WIDE_LETTERS if unicodedata.east_asian_width(letter) == "W" else 1 for letter in text)
