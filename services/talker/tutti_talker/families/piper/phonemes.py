"""A phrase as a Piper voice's phoneme ids."""

import itertools
from collections.abc import Iterator

from tutti_runtime.families.piper.voice import Voice
from tutti_talker.tts.espeak import espeak as espeak  # Released under this module's name.
from tutti_talker.tts.espeak import phonemize_text

_START, _END, _BLANK = "^", "$", "_"
# The encoder's memory grows with the square of this, and a phrase of digits has ten phonemes a character.
MOST_PHONEMES = 400


def check(voice: Voice) -> None:
    if not all(mark in voice.phoneme_ids for mark in (_START, _END, _BLANK)):
        raise voice.unsupported(f"its phoneme_id_map lacks one of {_START} {_END} {_BLANK}")
    try:
        phonemize(voice, "a")
    except RuntimeError as error:
        raise voice.unsupported(f"espeak-ng has no language {voice.espeak_voice!r}") from error


def phonemize(voice: Voice, phrase: str) -> list[str]:
    return phonemize_text(voice.espeak_voice, phrase, voice.vowel_clusters)


def phoneme_ids(voice: Voice, phrase: str) -> list[list[int]]:
    """The encoder's inputs: usually one list; none for a silent phrase, and several for a very long one."""
    return [ids_of(voice, piece) for piece in phoneme_pieces(voice, phrase)]


def phoneme_pieces(voice: Voice, phrase: str) -> list[list[str]]:
    known = [phoneme for phoneme in phonemize(voice, phrase) if phoneme in voice.phoneme_ids]
    return [piece for piece in _pieces(known) if any(map(str.isalpha, piece))]


def ids_of(voice: Voice, piece: list[str]) -> list[int]:
    table = voice.phoneme_ids
    return [number for mark in (_START, *piece) for number in (*table[mark], *table[_BLANK])] + [*table[_END]]


def id_edges(voice: Voice, piece: list[str]) -> list[int]:
    """How many of the piece's ids come before each phoneme, and before the end mark."""
    table = voice.phoneme_ids
    return list(itertools.accumulate(len(table[mark]) + len(table[_BLANK]) for mark in (_START, *piece)))


def _pieces(phonemes: list[str]) -> Iterator[list[str]]:
    while len(phonemes) > MOST_PHONEMES:
        spaces = (at for at in range(MOST_PHONEMES, MOST_PHONEMES // 2, -1) if phonemes[at] == " ")
        cut = next(spaces, MOST_PHONEMES)
        yield phonemes[:cut]
        phonemes = phonemes[cut:]
    yield phonemes[:-1] if phonemes[-1:] == [" "] else phonemes
