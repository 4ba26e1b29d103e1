"""The warning for a reply whose text has nothing that can be read aloud."""

from tutti.v1.stage_pb2 import Notice

_NOTHING_TO_SAY = Notice(
    code="nothing_to_say",
    message="The text has only emoji, punctuation or markup, so nothing in it is spoken. Use words.",
)


class EmptySpeech:
    def __init__(self, talker_reads_text: bool) -> None:
        self._talker_reads_text = talker_reads_text
        self._has_text = self._has_words = self._is_reported = False

    def add_text(self, text: str) -> None:
        self._has_text |= bool(text.strip())
        self._has_words |= any(map(str.isalnum, text))

    def add_notice(self, notice: Notice) -> None:
        self._is_reported |= notice.code == "unspeakable_script"

    def warning(self, has_frames: bool) -> Notice | None:
        """For the whole text. An omni talker may make a sound for any text, so its frames prove nothing."""
        is_spoken = has_frames if self._talker_reads_text else self._has_words
        # A reply without text, such as a tool call, is meant to be silent.
        if is_spoken or not self._has_text or self._is_reported:
            return None
        self._is_reported = True
        return _NOTHING_TO_SAY
