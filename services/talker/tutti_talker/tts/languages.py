"""Divides a reply between the served voices, so that each part is spoken by one that knows its language.

The script (writing system) decides first. Among languages in Latin script, a classifier reads each sentence.
"""

import functools
import itertools
import re
from collections.abc import Iterator, Mapping
from operator import itemgetter
from typing import Any

from tutti_talker.text.markup import MarkupFilter
from tutti_talker.text.unicode_filter import script_of, scripts_of

_LATIN = "Latin"
# Up to this many Latin words stay with the voice of their sentence, as in "我用 Visual Studio Code".
_MOST_EMBEDDED_WORDS = 3
# The classifier is little better than chance on fewer.
_LEAST_WORDS = 3
# The most that waits for a decision: text with words, and text with only digits and signs.
_MOST_HELD, _MOST_HELD_SIGNS = 120, 24
# Probabilities. At `_CERTAIN` the language in use continues, without waiting for the end of the sentence.
_CERTAIN, _LIKELY = 0.8, 0.6
# Another voice takes over only if the language in use is less probable than this. A reply seldom changes it.
_UNLIKELY_AT_FIRST, _UNLIKELY_LATER = 0.1, 0.005
_SENTENCE_END = re.compile(r"(?:[\n。！？।]|[.!?]\s)\Z")
_CLAUSE_END = re.compile(r"(?:[，、；：]|[,;:]\s)\Z")

# A voice, and text for it.
_Run = tuple[str, str]


class Voices:
    """The served voices by language. Where several know one, the first speaks it."""

    def __init__(self, locales: Mapping[str, str]) -> None:
        """`locales` has each voice's language as espeak-ng's code, with a region only in en-GB."""
        self.locales = locales
        self.languages = {voice: locale.partition("-")[0] for voice, locale in locales.items()}
        self._first: dict[str, str] = {}
        for voice, language in self.languages.items():
            self._first.setdefault(language, voice)
        self._latin = [language for language in self._first if scripts_of(language) == {_LATIN}]
        self._classifier = _classifier(frozenset(self._latin)) if len(self._latin) > 1 else None

    @property
    def is_multilingual(self) -> bool:
        return len(self._first) > 1

    def for_language(self, language: str, preferred: str) -> str:
        return preferred if self.languages[preferred] == language else self._first[language]

    def for_script(self, script: str, preferred: str) -> str | None:
        own = self.languages[preferred]
        if script == _LATIN:
            # Every voice reads Latin, but that of another script does so with an accent.
            known = sorted(self._latin, key=lambda language: (language != own, language != "en")) or [own]
        else:
            known = [language for language in (own, *self._first) if script in scripts_of(language)]
        return self.for_language(known[0], preferred) if known else None

    def probabilities(self, text: str) -> dict[str, float]:
        """Of the served languages in Latin script. Names are no evidence, and are left out."""
        first, *rest = text.split()
        words = [first, *(word for word in rest if not word.istitle())]
        return dict(self._classifier.rank(" ".join(words))) if self._classifier else {}


def _classifier(languages: frozenset[str]) -> Any:
    from py3langid import langid  # A server with one such language does not load it.

    classifier = langid.LanguageIdentifier.from_model_file(langid.MODEL_FILE, norm_probs=True)
    if not (known := languages & set(classifier.labels)):
        return None
    classifier.set_languages(sorted(known))
    return classifier


class VoiceChooser:
    """One reply's state. It reads a character at a time, so the result does not depend on the messages."""

    def __init__(self, voices: Voices, default: str) -> None:
        self._voices, self._default = voices, default
        self._for_script = functools.cache(lambda script: voices.for_script(script, default))
        # Tags and links would count as words.
        self._markup = MarkupFilter()
        self._voice = default
        self._latin_voice = self._for_script(_LATIN) or default
        self._has_spoken_latin = False
        # The script that this sentence was last given a voice for, and the text that awaits a decision.
        self._script: str | None = None
        self._held = self._last_two = ""
        # How many characters the runs will have in all, for the text so far.
        self.length = 0

    def push(self, text: str) -> list[_Run]:
        return self._read_all(self._markup.push(text))

    def finish(self) -> list[_Run]:
        return self._read_all(f"{self._markup.finish()}\n")

    def _read_all(self, text: str) -> list[_Run]:
        self.length += len(text)
        runs = itertools.groupby((run for char in text for run in self._read(char)), itemgetter(0))
        return [(voice, "".join(map(itemgetter(1), parts))) for voice, parts in runs]

    def _read(self, char: str) -> Iterator[_Run]:
        script, self._last_two = script_of(char), self._last_two[-1:] + char
        ends_sentence = bool(_SENTENCE_END.search(self._last_two))
        if script not in (None, _LATIN) and (voice := self._for_script(script)):
            if self._held:
                yield from self._release_before_other_script()
            self._held += char
            yield self._release(voice, script)
        elif self._script == _LATIN or (self._script and not self._held and script != _LATIN):
            yield self._voice, char
        else:
            self._held += char
            if not char.isalnum() or len(self._held) >= _MOST_HELD:
                yield from self._decide(ends_sentence)
        if ends_sentence:
            self._script = None

    def _decide(self, ends_sentence: bool) -> Iterator[_Run]:
        """Releases the held text, if enough of it is known."""
        held, words = self._held, _count_words(self._held)
        is_overdue = held[-1] == "\n" or len(held) >= (_MOST_HELD if words else _MOST_HELD_SIGNS)
        if not words:
            if is_overdue:
                yield self._release(self._voice, None)
        elif self._script and words <= _MOST_EMBEDDED_WORDS:
            if is_overdue or ends_sentence or _CLAUSE_END.search(held):
                yield self._release(self._voice, self._script)
        elif is_overdue or self._is_enough(words, ends_sentence):
            yield self._release_latin()

    def _is_enough(self, words: int, ends_sentence: bool) -> bool:
        if not (ends_sentence or (words >= _LEAST_WORDS and self._held[-1].isspace())):
            return False
        if self._voices.probabilities(self._held).get(self._latin_language, 1) >= _CERTAIN:
            return True
        # A reply's first word, such as "Hola.", is judged together with those after it.
        return ends_sentence and (words >= _LEAST_WORDS or self._has_spoken_latin)

    def _release_before_other_script(self) -> Iterator[_Run]:
        """A few words of the same sentence stay held, and go to the other script's voice."""
        ends = (end for end in range(len(self._held), 0, -1) if _SENTENCE_END.search(self._held, 0, end))
        cut = next(ends, 0)
        if _count_words(self._held[cut:]) > _MOST_EMBEDDED_WORDS:
            cut = len(self._held)
        if _count_words(self._held[:cut]):
            self._held, rest = self._held[:cut], self._held[cut:]
            yield self._release_latin()
            self._held = rest

    @property
    def _latin_language(self) -> str:
        return self._voices.languages[self._latin_voice]

    def _release_latin(self) -> _Run:
        found = self._voices.probabilities(self._held)
        if self._latin_language in found:
            voice = self._voices.for_language(best := max(found, key=found.__getitem__), self._default)
            is_easy = not self._has_spoken_latin or voice == self._for_script(_LATIN)
            unlikely = _UNLIKELY_AT_FIRST if is_easy else _UNLIKELY_LATER
            if found[best] >= _LIKELY and found[self._latin_language] < unlikely:
                self._latin_voice = voice
        self._has_spoken_latin = True
        return self._release(self._latin_voice, _LATIN)

    def _release(self, voice: str, script: str | None) -> _Run:
        text, self._held, self._voice, self._script = self._held, "", voice, script
        return voice, text


def _count_words(text: str) -> int:
    return sum(any(map(str.isalpha, word)) for word in text.split())
