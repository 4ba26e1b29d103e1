"""The input audio buffer, and where turns begin and end in it. Times count from the session's first sound."""

from dataclasses import dataclass

from tutti.errors import InvalidRequestError, TooLargeError
from tutti_gateway.api.realtime.audio_formats import BYTES_PER_MS
from tutti_gateway.api.realtime.options import MAX_PADDING_MS, TurnDetection
from tutti_gateway.api.realtime.voice_activity import WINDOW_MS, VoiceActivity

MAX_TURN_MS = 600_000
# A silence of this length may be the end of the turn. A turn's sound ends here, however long the wait for
# more, so that what was worked out at the pause still holds.
PAUSE_MS = 6 * WINDOW_MS
# A click or a knock is shorter, and must not interrupt a reply.
_ONSET_MS = 3 * WINDOW_MS
# Speech goes on until its chance falls this far below the threshold, as Silero's makers advise.
_HYSTERESIS = 0.15
_LEAST_COMMIT_MS = 100
_KEPT_SILENCE_MS = 3 * MAX_PADDING_MS


@dataclass(frozen=True)
class SpeechStarted:
    at_ms: int


@dataclass(frozen=True)
class SpeechStopped:
    at_ms: int
    pcm: bytes


class InputAudioBuffer:
    def __init__(self) -> None:
        self._rule: TurnDetection | None = None
        self._activity: VoiceActivity | None = None
        self._buffer = bytearray()
        self._dropped_bytes = 0
        self._judged_ms = self._voiced_ms = self._quiet_ms = 0
        self._start_ms: int | None = None
        # How the turn will stop, unless the speaker goes on.
        self.pause: SpeechStopped | None = None

    @property
    def is_in_turn(self) -> bool:
        return self._start_ms is not None

    def set_turn_detection(self, rule: TurnDetection | None) -> None:
        self._rule = rule
        if rule is None:
            self._activity = None
            self._forget_turn()

    def check_room(self, seconds: float) -> None:
        if not self._rule and len(self._buffer) / BYTES_PER_MS + seconds * 1000 > MAX_TURN_MS:
            raise TooLargeError(
                f"The input audio buffer holds at most {MAX_TURN_MS // 60_000} minutes. Commit or clear it.",
                param="audio",
                code="input_audio_buffer_full",
            )

    def add(self, pcm: bytes) -> list[SpeechStarted | SpeechStopped]:
        if self._rule and not self._activity:
            self._activity, self._judged_ms = VoiceActivity(), self._end_ms()
        self._buffer += pcm
        if not (self._rule and self._activity):
            return []
        marks = [self._judge(chance, self._rule) for chance in self._activity.chances(pcm)]
        if not self.is_in_turn:
            self._drop_until(self._judged_ms - _KEPT_SILENCE_MS)
        return [mark for mark in marks if mark]

    def commit(self) -> bytes:
        if (held := len(self._buffer) // BYTES_PER_MS) < _LEAST_COMMIT_MS:
            raise InvalidRequestError(
                f"The input audio buffer holds {held} ms. Append at least {_LEAST_COMMIT_MS} ms first.",
                code="input_audio_buffer_commit_empty",
            )
        pcm = bytes(self._buffer)
        self.clear()
        return pcm

    def clear(self) -> None:
        self._dropped_bytes += len(self._buffer)
        self._buffer.clear()
        self._activity = None
        self._forget_turn()

    def _judge(self, chance: float, rule: TurnDetection) -> SpeechStarted | SpeechStopped | None:
        self._judged_ms += WINDOW_MS
        if self._start_ms is None:
            return self._await_speech(chance, rule)
        if chance >= rule.threshold:
            self._quiet_ms, self.pause = 0, None
        elif self._quiet_ms or chance < max(rule.threshold - _HYSTERESIS, rule.threshold / 2):
            self._quiet_ms += WINDOW_MS
        is_silent = self._quiet_ms >= max(rule.silence_duration_ms, WINDOW_MS)
        is_over = is_silent or self._judged_ms - self._start_ms >= MAX_TURN_MS
        if self.pause is None and (is_over or self._quiet_ms >= PAUSE_MS):
            self.pause = SpeechStopped(self._judged_ms, bytes(self._buffer[: self._offset(self._judged_ms)]))
        if not is_over:
            return None
        stopped = self.pause
        self._drop_until(self._judged_ms)
        self._forget_turn()
        return stopped

    def _await_speech(self, chance: float, rule: TurnDetection) -> SpeechStarted | None:
        self._voiced_ms = self._voiced_ms + WINDOW_MS if chance >= rule.threshold else 0
        if self._voiced_ms < _ONSET_MS:
            return None
        self._drop_until(self._judged_ms - self._voiced_ms - rule.prefix_padding_ms)
        self._start_ms = self._dropped_bytes // BYTES_PER_MS
        return SpeechStarted(self._start_ms)

    def _forget_turn(self) -> None:
        self.pause = self._start_ms = None
        self._voiced_ms = self._quiet_ms = 0

    def _end_ms(self) -> int:
        return (self._dropped_bytes + len(self._buffer)) // BYTES_PER_MS

    def _offset(self, ms: int) -> int:
        return min(max(ms * BYTES_PER_MS - self._dropped_bytes, 0), len(self._buffer))

    def _drop_until(self, ms: int) -> None:
        count = self._offset(ms)
        del self._buffer[:count]
        self._dropped_bytes += count
