"""Checks a request's voice name, for both the talker and code2wav."""

from collections.abc import Sequence

from tutti.errors import InvalidRequestError, quoted

_MAX_LISTED = 12


def choose_voice(asked: str, voices: Sequence[str]) -> str:
    """Voice names are case-insensitive. An empty name means the default voice."""
    if not asked:
        return voices[0] if voices else ""
    for voice in voices:
        if voice.casefold() == asked.casefold():
            return voice
    more = f" and {len(voices) - _MAX_LISTED} more" if len(voices) > _MAX_LISTED else ""
    remedy = f"Choose from: {', '.join(voices[:_MAX_LISTED])}{more}." if voices else "Leave it out."
    raise InvalidRequestError(
        f"There is no voice {quoted(asked)}. {remedy}", param="voice", code="unknown_voice"
    )
