import pytest

from tutti_talker.text.phrases import Phraser
from tutti_talker.tts.espeak import phonemize_text


def sounds(text):
    phraser = Phraser()
    phrases = phraser.push(text) + phraser.finish()
    return ["".join(phonemize_text("en", phrase.text)) for phrase in phrases]


@pytest.mark.parametrize(
    ("written", "said"),
    [("Mr. Park.", "Mister Park."), ("J. K. Park.", "J K Park."), ("A ZIP code.", "A zip code.")],
)
def test_an_abbreviation_sounds_like_its_words(written, said):
    assert sounds(written) == sounds(said)


def test_a_title_ends_no_sentence():
    (phonemes,) = sounds("Mrs. Park.")
    assert phonemes.count(".") == 1
