"""The input audio buffer, with turn detection by VAD. Times count from the session's first audio."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from tutti.errors import InvalidRequestError, TooLargeError
from tutti.sound import BYTES_PER_MS, MAX_TURN_MS
from tutti_gateway.api.realtime.audio.voice_activity import WINDOW_MS, VoiceActivity
from tutti_gateway.api.realtime.turns import endpointing
from tutti_gateway.api.schemas.realtime import MAX_PADDING_MS, TurnDetection

# A click or a knock is shorter, and must not interrupt a reply.
_ONSET_MS = 3 * WINDOW_MS
# A note of music or a clatter can pass for speech for a few windows, but seldom with confidence. So a sound
# that would interrupt a reply must add up this much log-odds. Clear speech does so in 3 to 6 windows.
_BARGE_IN_EVIDENCE = 20.0
# Speech goes on until its probability falls this far below the threshold, as Silero's makers advise.
_HYSTERESIS = 0.15
_WINDOW_BYTES = WINDOW_MS * BYTES_PER_MS
_MIN_COMMIT_MS = 100
_KEPT_SILENCE_MS = 3 * MAX_PADDING_MS


@dataclass(frozen=True)
class SpeechStarted:
    at_ms: int


@dataclass
class SpeechStopped:
    at_ms: int
    pcm: bytes
    # `semantic_vad` was asked for, but silence alone decided.
    lacks_model: bool = False


@dataclass(frozen=True)
class IdleTimeout:
    start_ms: int
    end_ms: int
    pcm: bytes


Mark = SpeechStarted | SpeechStopped | IdleTimeout


class InputAudioBuffer:
    def __init__(
        self, rule: TurnDetection | None, judge: Callable[[bytearray], float | None] = lambda _: None
    ) -> None:
        """`judge` gives the probability that a turn is complete, or None if it cannot."""
        self._rule, self._judge = rule, judge
        self._vad: VoiceActivity | None = None
        self._buffer = bytearray()
        self._dropped_bytes = 0
        self._scored_ms = self._voiced_ms = self._quiet_ms = self._idle_ms = 0
        # The log-odds of speech, added up since the sum was last at 0, and that time.
        self._evidence, self._evidence_ms = 0.0, 0
        self._start_ms: int | None = None  # None between turns.
        # What `judge` said in this pause.
        self._completeness: float | None = None
        # Set during a pause: the turn's end, unless the speaker continues. The turn's audio ends there even
        # if the silence goes on, so that a reply that was started at the pause is still valid.
        self.pause: SpeechStopped | None = None

    @property
    def has_turn(self) -> bool:
        """Whether it holds the start of a turn. Without turn detection, any audio is one."""
        return self._start_ms is not None if self._rule else bool(self._buffer)

    @property
    def turn_bytes(self) -> int:
        return len(self._buffer) if self.has_turn else 0

    def turn_audio(self, offset: int) -> bytes:
        """The open turn's audio from this byte on."""
        return bytes(self._buffer[offset:])

    def set_turn_detection(self, rule: TurnDetection | None) -> None:
        self._rule = rule
        if rule is None:
            self._vad = None
            self._reset_turn()

    def check_room(self, seconds: float) -> None:
        if not self._rule and len(self._buffer) / BYTES_PER_MS + seconds * 1000 > MAX_TURN_MS:
            raise TooLargeError(
                f"The input audio buffer holds at most {MAX_TURN_MS // 60_000} minutes. Commit or clear it.",
                param="audio",
                code="input_audio_buffer_full",
            )

    def add(self, pcm: bytes, during_reply: bool = False) -> list[Mark]:
        if self._rule and not self._vad:
            self._vad = VoiceActivity()
            self._scored_ms = (self._dropped_bytes + len(self._buffer)) // BYTES_PER_MS
        self._buffer += pcm
        if not (self._rule and self._vad):
            return []
        events = []
        # A window at a time, so that the result does not depend on how the client cuts its audio.
        for start in range(0, len(pcm), _WINDOW_BYTES):
            for probability in self._vad.probabilities(pcm[start : start + _WINDOW_BYTES]):
                events.append(event := self._add_window(probability, self._rule, during_reply))
                if isinstance(event, SpeechStopped):
                    # Having just heard a voice, the model is far readier to take music for one.
                    self._vad.forget()
                if isinstance(event, SpeechStopped | IdleTimeout):
                    during_reply |= self._rule.create_response  # It starts before the next window is heard.
        if self._start_ms is None:
            self._drop_until(self._scored_ms - _KEPT_SILENCE_MS)
        return [event for event in events if event]

    def commit(self, last: bytes = b"") -> bytes:
        """`last` is audio that the decoder had held back."""
        if (held := (len(self._buffer) + len(last)) // BYTES_PER_MS) < _MIN_COMMIT_MS:
            raise InvalidRequestError(
                f"The input audio buffer holds {held} ms. Append at least {_MIN_COMMIT_MS} ms first.",
                code="input_audio_buffer_commit_empty",
            )
        self._buffer += last
        pcm = bytes(self._buffer)
        self.clear()
        return pcm

    def clear(self) -> None:
        self._dropped_bytes += len(self._buffer)
        self._buffer.clear()
        self._vad = None
        self._reset_turn()

    def _add_window(self, probability: float, rule: TurnDetection, during_reply: bool) -> Mark | None:
        self._scored_ms += WINDOW_MS
        if self._start_ms is None:
            return self._detect_start(probability, rule, during_reply) or self._detect_idle(
                rule, during_reply
            )
        if probability >= rule.threshold:
            self._quiet_ms, self.pause, self._completeness = 0, None, None
        elif self._quiet_ms or probability < max(rule.threshold - _HYSTERESIS, rule.threshold / 2):
            self._quiet_ms += WINDOW_MS
        return self._detect_end(rule, is_too_long=self._scored_ms - self._start_ms >= MAX_TURN_MS)

    def _detect_end(self, rule: TurnDetection, is_too_long: bool) -> SpeechStopped | None:
        end = self._offset(self._scored_ms)
        is_judged = rule.is_semantic and self._quiet_ms == endpointing.JUDGE_MS
        if is_judged:
            self._completeness = self._judge(self._buffer[:end])
        is_over = is_too_long or self._quiet_ms >= endpointing.closing_silence_ms(rule, self._completeness)
        if self.pause is None and (is_over or self._quiet_ms >= endpointing.pause_ms(rule)):
            self.pause = SpeechStopped(self._scored_ms, bytes(self._buffer[:end]))
        if self.pause and is_judged:
            self.pause.lacks_model = self._completeness is None
        if not is_over:
            return None
        stopped = self.pause
        self._drop_until(self._scored_ms)
        self._reset_turn()
        return stopped

    def _detect_idle(self, rule: TurnDetection, during_reply: bool) -> IdleTimeout | None:
        self._idle_ms = 0 if during_reply or not rule.idle_timeout_ms else self._idle_ms + WINDOW_MS
        # A sound that may yet start a turn puts the timeout off.
        if not rule.idle_timeout_ms or self._idle_ms < rule.idle_timeout_ms or self._voiced_ms:
            return None
        start, end = self._scored_ms - self._idle_ms, self._scored_ms
        idle = IdleTimeout(start, end, bytes(self._buffer[self._offset(start) : self._offset(end)]))
        self._drop_until(end)
        self._reset_turn()
        return idle

    def _detect_start(
        self, probability: float, rule: TurnDetection, during_reply: bool
    ) -> SpeechStarted | None:
        self._voiced_ms = self._voiced_ms + WINDOW_MS if probability >= rule.threshold else 0
        gain = _log_odds(probability) - _log_odds(min(rule.threshold, 0.99))
        self._evidence = max(self._evidence + gain, 0)
        self._evidence_ms = self._evidence_ms + WINDOW_MS if self._evidence else 0
        if self._voiced_ms < _ONSET_MS or (during_reply and self._evidence < _BARGE_IN_EVIDENCE):
            return None
        onset_ms = max(self._voiced_ms, self._evidence_ms)
        self._drop_until(self._scored_ms - onset_ms - rule.prefix_padding_ms)
        self._start_ms = self._dropped_bytes // BYTES_PER_MS
        return SpeechStarted(self._start_ms)

    def _reset_turn(self) -> None:
        self.pause = self._start_ms = self._completeness = None
        self._voiced_ms = self._quiet_ms = self._idle_ms = self._evidence_ms = 0
        self._evidence = 0

    def _offset(self, ms: int) -> int:
        return min(max(ms * BYTES_PER_MS - self._dropped_bytes, 0), len(self._buffer))

    def _drop_until(self, ms: int) -> None:
        count = self._offset(ms)
        del self._buffer[:count]
        self._dropped_bytes += count


def _log_odds(probability: float) -> float:
    """Bounded, so that no single window decides."""
    bounded = min(max(probability, 0.01), 0.999)
    return math.log(bounded / (1 - bounded))
