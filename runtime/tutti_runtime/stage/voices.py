"""The check of a request's voice, which the talker and code2wav make alike."""

from collections.abc import Sequence

from tutti.errors import InvalidRequestError, quoted

_MOST_LISTED = 12


def choose_voice(asked: str, voices: Sequence[str]) -> str:
    """The voice to use: `asked` in any case, or the default if it is empty."""
    if not asked:
        return voices[0] if voices else ""
    for voice in voices:
        if voice.casefold() == asked.casefold():
            return voice
    more = f" and {len(voices) - _MOST_LISTED} more" if len(voices) > _MOST_LISTED else ""
    remedy = f"Choose from: {', '.join(voices[:_MOST_LISTED])}{more}." if voices else "Leave it out."
    raise InvalidRequestError(
        f"There is no voice {quoted(asked)}. {remedy}", param="voice", code="unknown_voice"
    )
