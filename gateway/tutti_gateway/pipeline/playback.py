"""What a client hears if it plays a reply's audio as it arrives: its buffer, and its underruns."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence

from tutti_gateway.routing.replica import Replica

# Any player buffers at least this much before it starts.
_BUFFER_SECONDS = 0.05

# Waits for the event. If the flag allows it, a long wait ends in a refusal.
Waiter = Callable[[asyncio.Event, bool], Awaitable[None]]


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


class Listener:
    """The client of one live spoken reply. The relay keeps it up to date, and admission lets it play."""

    def __init__(
        self, queue: str, on_change: Callable[["Listener"], None], wait: Waiter, now: Callable[[], float]
    ) -> None:
        self.queue = queue
        # The replicas that still work for it.
        self.replicas: Sequence[Replica] = ()
        # The seconds of the stages' speech that it plays in a second.
        self.speed = 1.0
        # Its text comes from the client, so a lack of sound may be no fault of the stages.
        self.text_may_pause = False
        self.client_is_stalled: Callable[[], bool] = lambda: False
        # The sound that the gateway holds, and the sound that it has passed on.
        self.held_seconds = self.sent_seconds = 0.0
        self.last_sound_at = self.dry_at = 0.0
        self.arrived_at = now()
        # It has sound to play, and is not admitted yet.
        self.is_waiting = False
        self.is_playing = False
        self._on_change, self._wait, self._now = on_change, wait, now
        self._admitted = asyncio.Event()

    @property
    def buffered_seconds(self) -> float:
        """The sound that it has been sent, and has yet to play."""
        return max(self.dry_at - self._now(), 0)

    @property
    def dry_seconds(self) -> float:
        """How long ago it played the last of its sound."""
        return max(self._now() - self.dry_at, 0)

    @property
    def slack(self) -> float:
        """How long it could play if the stages made nothing more."""
        return self.buffered_seconds + self.held_seconds

    @property
    def stages_are_too_slow(self) -> bool:
        """It would run dry even if it were alone."""
        return any(0 < replica.speech.single_rate < self.speed for replica in self.replicas)

    def add_sound(self, seconds: float) -> None:
        self.held_seconds += seconds
        self.last_sound_at = self._now()
        self._on_change(self)

    def set_replicas(self, replicas: Sequence[Replica]) -> None:
        self.replicas = replicas
        self._on_change(self)

    async def wait_to_play(self, has_sent_text: bool = False) -> None:
        """Returns without suspending if it plays already, or is admitted at once."""
        if not self.is_playing:
            self.is_waiting = True
            self._admitted.clear()
            self._on_change(self)
            if self.is_waiting:
                # A refusal invites a retry. That would repeat what was sent, or be just as slow.
                may_refuse = not (has_sent_text or self.sent_seconds or self.stages_are_too_slow)
                await self._wait(self._admitted, may_refuse)

    def admit(self) -> None:
        self.is_playing, self.is_waiting = True, False
        self.dry_at = max(self.dry_at, self._now())
        self._admitted.set()

    def send(self, seconds: float) -> None:
        self.held_seconds -= seconds
        self.sent_seconds += seconds
        self.dry_at = max(self.dry_at, self._now()) + seconds
