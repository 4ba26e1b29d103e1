"""How much silence ends a turn. Silence counts from where VAD finds it, 50 to 100 ms after the last word."""

import numpy as np

from tutti_gateway.api.realtime.audio.voice_activity import WINDOW_MS
from tutti_gateway.api.schemas.realtime import TurnDetection

# The turn model is asked once, after this much silence. People pause for less between words, in mid-sentence.
# Asking again later does not help: given a long silence, the model calls nearly any turn complete.
JUDGE_MS = 5 * WINDOW_MS
# By eagerness: probabilities that the turn is complete, and the silence that then ends it. Linear in between.
# Measure a change with benchmarks/turn_detection.py.
_SILENCE_MS = {
    "high": ((0.4, 0.7), (576, 224)),
    "medium": ((0.3, 0.6, 0.85), (2000, 1000, 256)),
    "low": ((0.3, 0.6, 0.95), (4000, 2000, 576)),
}
_EARLIEST_PAUSE_MS, _LATEST_PAUSE_MS = WINDOW_MS, 6 * WINDOW_MS
# About how long a reply's first sound takes.
_REPLY_MS = 9 * WINDOW_MS


def closing_silence_ms(rule: TurnDetection, completeness: float | None) -> float:
    """`completeness` is the turn model's probability, if it gave one."""
    if completeness is None or not rule.is_semantic:
        return max(rule.silence_duration_ms, JUDGE_MS if rule.is_semantic else WINDOW_MS)
    return float(np.interp(completeness, *_SILENCE_MS.get(rule.eagerness, _SILENCE_MS["medium"])))


def pause_ms(rule: TurnDetection) -> int:
    """The silence after which the reply starts early. The sooner that is, the more replies are wasted."""
    if not rule.create_response:  # No reply waits, and an early cut can lose a soft last consonant.
        return JUDGE_MS if rule.is_semantic else _LATEST_PAUSE_MS
    if rule.is_semantic:
        return _EARLIEST_PAUSE_MS
    return min(max(rule.silence_duration_ms - _REPLY_MS, _EARLIEST_PAUSE_MS), _LATEST_PAUSE_MS)
