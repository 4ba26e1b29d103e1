"""A phrase in the notation that Kokoro was trained on, which is that of its makers' phonemizer, misaki.

It is IPA with one character for each diphthong and affricate, and arrows for Mandarin's tones.
"""

import functools
import re
from collections.abc import Callable, Iterator

import regex

from tutti_talker.tts.espeak import phonemize_text

MANDARIN = "cmn"
# The model takes 510, but its makers find that it rushes long before that.
MOST_PHONEMES = 300

_SINGLE = {"aɪ": "I", "aʊ": "W", "eɪ": "A", "ɔɪ": "Y", "oʊ": "O", "əʊ": "Q", "tʃ": "ʧ", "dʒ": "ʤ"}
# Patterns and their replacements, in order. U+0329 marks a syllabic consonant.
_ENGLISH = {
    **_SINGLE,
    "ʔˌ?n\u0329": "tn", "(.)\u0329": r"ᵊ\1", "(?<=[^ ˈˌaeiouæɐɑɒɔəɛɜɪʊʌᵻAIOQWY])əl(?![ˈˌ])": "ᵊl",
    "eə": "ɛː", "e": "A", "ʲ(?=[oə])": "j", "ɚɹ?": "əɹ", "r": "ɹ", "x|c\u0327": "k", "ɬ": "l",
    "ɐ(?=[^ ])": "ə", "ɾ": "T", "ʔ": "t", "o": "ɔ", "[ʲ\u0303]": "",
}  # fmt: skip
_OTHER = {**_SINGLE, "c\u0327": "ç"}
_REWRITES = {
    "en-us": {**_ENGLISH, "ɜːɹ?": "ɜɹ", "ɪə": "iə", "ː": ""},
    "en": {**_ENGLISH, "iə": "ɪə"},
    "it": {**_OTHER, "ts": "ʦ", "dz": "ʣ"},
}
# From the IPA of pinyin-to-ipa. U+032F marks a diphthong's glide.
_MANDARIN_REWRITES = {
    "˧˩˧": "↓", "˧˥": "↗", "˥˩": "↘", "˥": "→",
    "ts": "ʦ", "ʈʂ": "ꭧ", "tɕ": "ʨ", "[ɻɹ]\u0329": "ɨ", "\u032f": "",
}  # fmt: skip
_HAN_OR_MARKS = regex.compile(r"(\p{Han}+)|([,.;:!?]+)(?= |$)")


def phonemize(espeak_voice: str, phrase: str) -> str:
    if espeak_voice == MANDARIN:
        return _mandarin(phrase)
    return _rewritten(
        "".join(phonemize_text(espeak_voice, phrase)), _REWRITES.get(espeak_voice, _OTHER)
    ).strip()


def _rewritten(phonemes: str, rewrites: dict[str, str]) -> str:
    for pattern, replacement in rewrites.items():
        phonemes = re.sub(pattern, replacement, phonemes)
    return phonemes


def _mandarin(phrase: str) -> str:
    """Words in Latin script are read as English."""
    parts = _HAN_OR_MARKS.split(phrase)
    said = ""
    for other, han, marks in zip(parts[::3], [*parts[1::3], ""], [*parts[2::3], ""], strict=True):
        if other.strip():
            said += f" {phonemize('en-us', other)}"
        said += f" {load_mandarin()(han)}" if han else marks or ""
    return " ".join(said.split())


@functools.cache
def load_mandarin() -> Callable[[str], str]:
    """The dictionaries are large, so they are loaded on first use."""
    import pypinyin
    import rjieba
    from pinyin_to_ipa import pinyin_to_ipa

    def word(text: str) -> str:
        # Tones are the dictionary's, as in training: the model applies tone sandhi itself.
        pinyin = pypinyin.lazy_pinyin(
            text, pypinyin.Style.TONE3, errors="ignore", neutral_tone_with_five=True
        )
        return "".join(_rewritten("".join(pinyin_to_ipa(each)[0]), _MANDARIN_REWRITES) for each in pinyin)

    return lambda text: " ".join(map(word, rjieba.cut(text)))


def split(phonemes: str, budget: int) -> Iterator[str]:
    """Cuts at commas to keep each part within `budget`, and anywhere to keep it within the limit."""
    budget = min(budget, MOST_PHONEMES)
    while len(phonemes) > budget:
        pauses = [match.end() for match in re.finditer(r"[,;:] ", phonemes[:MOST_PHONEMES])]
        # A part of a word or two is spoken badly.
        pauses = [at for at in pauses if 20 <= at <= len(phonemes) - 20]
        if pauses:
            cut = max((at for at in pauses if at <= budget), default=pauses[0])
        elif len(phonemes) > MOST_PHONEMES:
            cut = phonemes.rfind(" ", 1, min(MOST_PHONEMES, len(phonemes) - 20)) + 1 or MOST_PHONEMES
        else:
            break
        yield phonemes[:cut].strip()
        phonemes, budget = phonemes[cut:], min(budget + cut // 2, MOST_PHONEMES)
    yield phonemes
