"""espeak-ng has one state for the whole process, which every request shares."""

import random

from tests.support.piper import MEDIUM
from tutti_runtime.families.piper.voice import find_voices
from tutti_talker.families.piper.phonemes import phonemize
from tutti_talker.text.phrases import Phraser

BITS = [*"ab Z.,!?;:-'\"()[]<>&1\n\x01Bé…。¿ж—%$/", "[[", "]]", "..", "Dr.", "a.m.", "9" * 30]


def test_no_reply_changes_how_the_next_is_said():
    (voice,) = find_voices([MEDIUM])
    expected, draw = phonemize(voice, "Good day."), random.Random(0)
    texts = ["(Ask the Dr.).", *("".join(draw.choices(BITS, k=6)) for _ in range(300))]
    for text in texts:
        phraser = Phraser()
        for phrase in phraser.push(text) + phraser.finish():
            phonemize(voice, phrase.text)
            assert phonemize(voice, "Good day.") == expected, text
