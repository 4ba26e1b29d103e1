"""Counts underruns: the gaps that a client would hear if it played a reply's audio as it arrives."""

# Any player buffers at least this much before it starts.
_BUFFER_SECONDS = 0.05


class Playback:
    def __init__(self) -> None:
        self.underruns = 0
        self._empty_at: float | None = None

    def add(self, seconds: float, now: float) -> float:
        """Adds `seconds` of audio. Returns the length of the gap before it, or 0."""
        silence = 0.0 if self._empty_at is None else max(now - self._empty_at, 0.0)
        if self._empty_at is None or silence:
            self._empty_at = now + _BUFFER_SECONDS
        self._empty_at += seconds
        self.underruns += bool(silence)
        return silence
