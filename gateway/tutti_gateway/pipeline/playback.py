"""What a listener who plays a reply from its first sound would hear."""

# Any player holds at least this much before it starts.
_BUFFER_SECONDS = 0.05


class Playback:
    def __init__(self) -> None:
        self.underruns = 0
        self._runs_dry_at: float | None = None

    def add(self, seconds: float, now: float) -> float:
        """Takes `seconds` of speech. Returns the silence that came before it, if the listener had run dry."""
        silence = 0.0 if self._runs_dry_at is None else max(now - self._runs_dry_at, 0.0)
        if self._runs_dry_at is None or silence:
            self._runs_dry_at = now + _BUFFER_SECONDS
        self._runs_dry_at += seconds
        self.underruns += bool(silence)
        return silence
