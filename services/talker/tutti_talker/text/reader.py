"""A TTS talker's input as phrases, with a notice for any text that will not be heard."""

import asyncio
from collections.abc import AsyncIterator

from tutti.v1.stage_pb2 import Notice
from tutti_runtime.stage.frames import Rows
from tutti_talker.text.phrases import Phrase, Phraser

# Text is segmented on the event loop, so a long message is read in slices, to let other requests run.
_SLICE_CHARACTERS = 1024
_NOTHING_TO_SAY = Notice(
    code="nothing_to_say",
    message="There is no speech, because the text has only emoji, punctuation or markup. Use words.",
)


async def read_phrases(
    messages: AsyncIterator[Rows], language: str, voice_name: str
) -> AsyncIterator[Phrase | Notice]:
    phraser = Phraser(language)
    reported, has_text, has_speech = 0, False, False
    async for text, phrases in _segment(messages, phraser):
        has_text |= bool(text.strip())
        has_speech |= bool(phrases)
        # A message's notices come before its speech, since HTTP headers are sent with the first audio.
        for script in phraser.left_out[reported:]:
            reported += 1
            yield _unspeakable(script, voice_name)
        for phrase in phrases:
            yield phrase
    # A reply without text, such as a tool call, is meant to be silent.
    if has_text and not has_speech and not reported:
        yield _NOTHING_TO_SAY


async def _segment(
    messages: AsyncIterator[Rows], phraser: Phraser
) -> AsyncIterator[tuple[str, list[Phrase]]]:
    async for message in messages:
        text = f"{message.text}\n\n" if message.ends_segment else message.text
        phrases: list[Phrase] = []
        for first in range(0, len(text), _SLICE_CHARACTERS):
            if first:
                await asyncio.sleep(0)
            phrases += phraser.push(text[first : first + _SLICE_CHARACTERS])
        yield text, phrases
    yield "", phraser.finish()


def _unspeakable(script: str, voice_name: str) -> Notice:
    return Notice(
        code="unspeakable_script",
        message=f"The voice {voice_name} cannot speak the {script} script, so that text was left out of the "
        "speech. Start the server with a --voice for that language, and ask for it.",
    )
