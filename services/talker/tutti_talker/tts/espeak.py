"""Phonemes from espeak-ng. This is the only file that uses piper-tts, which is GPL-3."""

import functools
import threading
from collections.abc import Iterable

from piper.phonemize_espeak import EspeakPhonemizer

# espeak-ng keeps its voice and its position in the text in globals.
_ESPEAK_LOCK = threading.Lock()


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


@functools.cache
def espeak() -> EspeakPhonemizer:
    """The one instance in this process.

    A second initialization frees espeak-ng's phoneme table, which is still in use, so later phrases come out
    empty or wrong. `piper.PiperVoice.synthesize` initializes it too, and must not run in the same process.
    """
    return EspeakPhonemizer()
