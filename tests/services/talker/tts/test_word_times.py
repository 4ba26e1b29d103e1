"""From spoken words back to written ones, and from phonemes to words."""

import itertools
import random

import numpy as np
import pytest

from tutti.v1.talker_pb2 import TalkStart
from tutti_runtime.stage.frames import Rows
from tutti_talker.text.phrases import Phrase
from tutti_talker.text.sources import words_of
from tutti_talker.tts.languages import Voices
from tutti_talker.tts.reader import read_phrases
from tutti_talker.tts.word_times import Timing, WordTimer

VOICES = Voices({"en": "en", "zh": "cmn"})
BITS = "the cat 1. 2nd $3.50 % + - | ✅ : 你好， 世界。 <b> & &amp; 3/4/2025 Mr. ° 5 kg * x² … Привет \n"


async def phrases_of(parts, include_words=True, follows=True):
    async def messages():
        for part in parts:
            yield Rows({}, part, 0, False)

    start = TalkStart(voice="en", voice_follows_language=follows, include_words=include_words)
    return [item[1] async for item in read_phrases(messages(), VOICES, start) if isinstance(item, tuple)]


@pytest.mark.parametrize("follows", [False, True])
async def test_each_spoken_word_is_traced_to_its_written_word(follows):
    text = "# Hi\n😀 Pay $5.20 on May 3rd for [3 cats](http://a.b/c), <b>Dr.</b> Li"
    said = {}
    for phrase in await phrases_of([text], follows=follows):
        for word, end in zip(words_of([phrase.text]), phrase.sources, strict=True):
            said.setdefault(end, []).append(word.strip(".,"))
    written = [text[start:end].strip() for start, end in itertools.pairwise([0, *said])]
    assert list(zip(written, map(" ".join, said.values()), strict=True)) == [
        ("# Hi", "Hi"),
        ("😀 Pay", "Pay"),
        ("$5.20", "5 dollars and 20 cents"),
        ("on", "on"),
        ("May", "May"),
        ("3rd", "third"),
        ("for", "for"),
        ("[3", "3"),
        ("cats](http://a.b/c),", "cats"),
        ("<b>Dr.</b>", "Doctor"),
        ("Li", "Li"),
    ]


async def test_tracing_changes_no_phrase_and_does_not_depend_on_the_messages():
    bits = BITS.split(" ")
    draw = random.Random(0)
    for _ in range(60):
        text = "".join(bit + draw.choice(["", " ", " "]) for bit in draw.choices(bits, k=14))
        whole, cut = await phrases_of([text]), draw.randrange(len(text))
        assert whole == await phrases_of([text], include_words=False)
        sources = [source for phrase in whole for source in phrase.sources]
        assert sources == sorted(sources)
        assert all(0 < source <= len(text) for source in sources)
        assert sources == [x for phrase in await phrases_of([text[:cut], text[cut:]]) for x in phrase.sources]


def timed(timer, text, sources, phonemes, alone):
    """Each phoneme lasts a second."""
    timing = Timing(phonemes, np.arange(len(phonemes) + 1.0), len(phonemes))
    words = timer.add(Phrase(text, True, sources), [timing], alone.__getitem__).words
    return [(word.text_end, word.start_seconds, word.end_seconds) for word in words]


def test_words_are_found_where_the_phonemizer_joins_and_splits_them():
    alone = {"of": "ˈʌv", "the": "ðˈə", "21,": "vɛ̃t e œn,", "cats.": "kæts.", "你好。": "ni xau."}
    timer = WordTimer()
    assert timed(timer, "of the 21, cats.", (2, 6, 10, 16), "ʌvðə vɛt e œn, kæts.", alone) == [
        (2, 0, 2),
        (6, 2, 4),
        (10, 5, 13),
        (16, 15, 19),
    ]
    assert timed(timer, "你好。", (19,), "ni xau.", alone) == [(17, 20, 22), (18, 22, 24), (19, 24, 26)]
