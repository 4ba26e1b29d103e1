"""A phrase as a Piper voice's phoneme ids. This is the only file that uses piper-tts, which is GPL-3."""

import functools
import threading
from collections.abc import Iterable, Iterator

from piper.phonemize_espeak import EspeakPhonemizer

from tutti_runtime.families.piper.voice import Voice

_START, _END, _BLANK = "^", "$", "_"
# The encoder's memory grows with the square of this, and a phrase of digits has ten phonemes a character.
MOST_PHONEMES = 400
# espeak-ng keeps its voice and its position in the text in globals.
_ESPEAK_LOCK = threading.Lock()


def check(voice: Voice) -> None:
    if not all(mark in voice.phoneme_ids for mark in (_START, _END, _BLANK)):
        raise voice.unsupported(f"its phoneme_id_map lacks one of {_START} {_END} {_BLANK}")
    try:
        phonemize(voice, "a")
    except RuntimeError as error:
        raise voice.unsupported(f"espeak-ng has no language {voice.espeak_voice!r}") from error


def phonemize(voice: Voice, phrase: str) -> list[str]:
    return phonemize_text(voice.espeak_voice, phrase, voice.vowel_clusters)


def phonemize_text(espeak_voice: str, phrase: str, clusters: Iterable[tuple[str, ...]] = ()) -> list[str]:
    with _ESPEAK_LOCK:
        sentences = espeak().phonemize(espeak_voice, phrase, set(clusters))
        # espeak-ng holds back the last dot of "Dr..", and would say "dot" before the next request's phrase.
        espeak().phonemize(espeak_voice, "")
    phonemes: list[str] = []
    for sentence in filter(None, sentences):
        # A phrase is at most one sentence, so a full stop inside it ends an abbreviation: no pause.
        if phonemes[-1:] == ["."]:
            phonemes.pop()
        phonemes += [" ", *sentence] if phonemes else sentence
    return phonemes


def phoneme_ids(voice: Voice, phrase: str) -> list[list[int]]:
    """The encoder's inputs: usually one list; none for a silent phrase, and several for a very long one."""
    table = voice.phoneme_ids
    known = [phoneme for phoneme in phonemize(voice, phrase) if phoneme in table]
    return [
        [number for mark in (_START, *piece) for number in (*table[mark], *table[_BLANK])] + [*table[_END]]
        for piece in _pieces(known)
        if any(map(str.isalpha, piece))
    ]


def _pieces(phonemes: list[str]) -> Iterator[list[str]]:
    while len(phonemes) > MOST_PHONEMES:
        spaces = (at for at in range(MOST_PHONEMES, MOST_PHONEMES // 2, -1) if phonemes[at] == " ")
        cut = next(spaces, MOST_PHONEMES)
        yield phonemes[:cut]
        phonemes = phonemes[cut:]
    yield phonemes[:-1] if phonemes[-1:] == [" "] else phonemes


@functools.cache
def espeak() -> EspeakPhonemizer:
    """The one instance in this process.

    A second initialization frees espeak-ng's phoneme table, which is still in use, so later phrases come out
    empty or wrong. `piper.PiperVoice.synthesize` initializes it too, and must not run in the same process.
    """
    return EspeakPhonemizer()
