"""A TTS talker's input as phrases with their voices, and a notice for any text that will not be heard."""

import asyncio
from collections import deque
from collections.abc import AsyncIterator, Iterator
from dataclasses import replace

from tutti.v1.stage_pb2 import Notice
from tutti.v1.talker_pb2 import TalkStart
from tutti_runtime.stage.frames import Rows
from tutti_talker.text.phrases import Phrase, Phraser
from tutti_talker.tts.languages import VoiceChooser, Voices

# Text is segmented on the event loop, so a long message is read in slices, to let other requests run.
_SLICE_CHARACTERS = 1024
_BREAK = "\n\n"

# A voice, and what it says.
Spoken = tuple[str, Phrase]


async def read_phrases(
    messages: AsyncIterator[Rows], voices: Voices, start: TalkStart
) -> AsyncIterator[Spoken | Notice]:
    reader = _Reader(voices, start)
    reported = set[str]()
    async for phrases in _segment(messages, reader):
        # A message's notices come before its speech, since HTTP headers are sent with the first audio.
        for script in reader.left_out():
            if script not in reported:
                reported.add(script)
                yield _unspeakable(script, start.voice, voices.for_script(script, start.voice))
        for phrase in phrases:
            yield phrase


class _Reader:
    """Each voice has its own `Phraser`, since a language has its own way to say numbers."""

    def __init__(self, voices: Voices, start: TalkStart) -> None:
        self._locales, self._voice = voices.locales, start.voice
        chooses = start.voice_follows_language and voices.is_multilingual
        self._chooser = VoiceChooser(voices, start.voice) if chooses else None
        self._phrasers: dict[str, Phraser] = {}
        self._is_mid_sentence = False
        self._traces_words = start.include_words
        # The characters read so far, and those up to the last visible one.
        self._length = self._text_end = 0
        # `_text_end` at each character that the chooser still holds.
        self._held_ends: deque[int] = deque()

    def left_out(self) -> list[str]:
        return [script for phraser in self._phrasers.values() for script in phraser.left_out]

    def push(self, text: str) -> list[Spoken]:
        if not self._traces_words:
            return self._push(text)
        spoken: list[Spoken] = []
        for char in text:
            self._length += 1
            if not char.isspace():
                self._text_end = self._length
            spoken += self._push(char)
        return spoken

    def end_segment(self) -> list[Spoken]:
        return self._push(_BREAK)

    def finish(self) -> list[Spoken]:
        last = self._push(None) if self._chooser else []
        return last + [(self._voice, phrase) for phrase in self._phraser().finish()]

    def _push(self, text: str | None) -> list[Spoken]:
        """None is the end of the text."""
        if self._chooser:
            before = self._chooser.length
            runs = self._chooser.finish() if text is None else self._chooser.push(text)
            added = self._chooser.length - before
        else:
            runs, added = [(self._voice, text or "")], len(text or "")
        if self._traces_words:
            self._held_ends.extend([self._text_end] * added)
        return list(self._read(runs))

    def _read(self, runs: list[tuple[str, str]]) -> Iterator[Spoken]:
        for voice, text in runs:
            if voice != self._voice:
                yield from ((self._voice, phrase) for phrase in self._end_run())
                self._voice = voice
            if visible := text.rstrip(" \t"):
                self._is_mid_sentence = visible[-1] not in "\n.!?。！？"
            yield from ((voice, phrase) for phrase in self._phrases(text))

    def _phrases(self, text: str) -> Iterator[Phrase]:
        phraser = self._phraser()
        if not self._traces_words:
            yield from phraser.push(text)
            return
        for char in text:
            phraser.text_end = self._held_ends.popleft()
            yield from phraser.push(char)

    def _end_run(self) -> list[Phrase]:
        phrases = self._phraser().push(_BREAK)
        if phrases and self._is_mid_sentence:
            # The next voice continues the sentence, so this one must not fall as at a full stop.
            phrases[-1] = replace(phrases[-1], text=f"{phrases[-1].text.rstrip('.:')},", ends_sentence=False)
        return phrases

    def _phraser(self) -> Phraser:
        if self._voice not in self._phrasers:
            self._phrasers[self._voice] = Phraser(self._locales[self._voice])
        return self._phrasers[self._voice]


async def _segment(messages: AsyncIterator[Rows], reader: _Reader) -> AsyncIterator[list[Spoken]]:
    async for message in messages:
        phrases: list[Spoken] = []
        for first in range(0, len(message.text), _SLICE_CHARACTERS):
            if first:
                await asyncio.sleep(0)
            phrases += reader.push(message.text[first : first + _SLICE_CHARACTERS])
        yield phrases + reader.end_segment() if message.ends_segment else phrases
    yield reader.finish()


def _unspeakable(script: str, voice: str, other: str | None) -> Notice:
    remedy = (
        f"Ask for the voice {other}, or name none."
        if other
        else "Start the server with a --voice or a --tts-model for that language."
    )
    return Notice(
        code="unspeakable_script",
        message=f"The voice {voice} cannot speak the {script} script, so that text was left out of the "
        f"speech. {remedy}",
    )
