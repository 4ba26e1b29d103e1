"""Cuts a reply into the phrases that are spoken one at a time.

The first is short, so that speech starts soon, and the next ends at a natural pause. Later ones are whole
sentences, which sound better.
The word lists are English; other languages are cut by punctuation and length alone.
"""

import re
from dataclasses import dataclass, field, replace

import regex

from tutti_talker.text.chinese import CHINESE
from tutti_talker.text.english import BRITISH_ENGLISH, ENGLISH
from tutti_talker.text.english.abbreviations import SENTENCE_OPENERS
from tutti_talker.text.markup import CheckMarkReader, InchMarkReader, MarkupFilter
from tutti_talker.text.normalizer import JOIN, Normalizer
from tutti_talker.text.sources import Sources
from tutti_talker.text.unicode_filter import UnicodeFilter
from tutti_talker.text.word_normalizer import BREAK, DASH, WordNormalizer

# Any other language is left to espeak-ng.
_LANGUAGES = {"en": ENGLISH, "en-GB": BRITISH_ENGLISH, "cmn": CHINESE, "zh": CHINESE}

MAX_CHARACTERS = 240
# Phrases stay short until this many words are emitted: "Sure," is over before a long sentence is ready.
_OPENING_WORDS = 3
# From that length, an opening phrase may end at a natural pause. At this length it ends anywhere.
_MAX_OPENING_WORDS = 10
# The opening plays for only a second. So until this many words are emitted, a clause still ends a phrase.
_EARLY_WORDS = 6
_MAX_OPENING_CHARACTERS = 80

_SENTENCE_MARKS, _CLAUSE_MARKS = (".", "!", "?"), (",", ";", ":")
_MARKS = "".join(_SENTENCE_MARKS + _CLAUSE_MARKS)


def _words(text: str) -> frozenset[str]:
    return frozenset(text.split())


# A speaker may pause before these.
_PAUSE_BEFORE = _words(
    "and but or because that which who when where while if although since so as than with without in on at "
    "by for from to into about through between after before during"
)
# A speaker does not pause after these.
_NO_PAUSE_AFTER = _PAUSE_BEFORE | _words(
    "a an the of is are was were be been am has have had do does did will would can could should may might "
    "must not no my your his her its our their this these those some any each every very most more such i "
    "per near"
)
# Abbreviations that never end a sentence.
_TITLES = _words("Dr Mr Mrs Ms Mx Prof Rev Hon Gen Gov Sen Capt Col Lt Sgt Mt vs")
# Abbreviations that may also end a sentence. So may initials, and letters with dots such as "U.S."
_SUFFIXES = _words(
    "etc al Inc Ltd Co Corp Jr Sr St Ave Rd Blvd Dept ft lb lbs oz "
    "Jan Feb Mar Apr Jun Jul Aug Sep Sept Oct Nov Dec"
)
_DOTTED = re.compile(r"[^\W\d]|(?:[^\W\d]{1,2}[.]-?)+[^\W\d]")
# Abbreviations only when a number follows.
_BEFORE_NUMBERS = _words("No Fig Vol Eq pp")
_HAN = regex.compile(r"\p{Han}")
_LIST_NUMBER = re.compile(r"\d{1,3}\.")
_SPOKEN_SYMBOL = re.compile(r"[&%+=/@°±×÷−≈≠≤≥√∞§$€£¥₹¢]")


@dataclass(frozen=True)
class Phrase:
    text: str
    ends_sentence: bool
    # For each spoken word, where the written word ends in the reply's text.
    sources: tuple[int, ...] = field(default=(), compare=False)


def warm_up(language: str) -> None:
    """Prepares the language's rules, which the first reply with a number would otherwise wait for."""
    if rules := _LANGUAGES.get(language):
        rules.warm_up()


class Phraser:
    """One reply's text in, its phrases out. They depend on the text alone, not on how it was split."""

    def __init__(self, language: str = "en") -> None:
        self._markup = MarkupFilter()
        self._unicode = UnicodeFilter(language.partition("-")[0])
        rules = _LANGUAGES.get(language)
        self._check_marks = CheckMarkReader(*rules.yes_and_no) if rules else None
        self._inch_marks = InchMarkReader() if rules and rules.reads_inch_marks else None
        self._words = WordNormalizer(rules.spellings if rules else ())
        self._normalizer = Normalizer(rules) if rules else None
        self._segmenter = _Segmenter()
        self._sources = Sources()
        # Set it before each `push` to where that text ends in the reply, to get `Phrase.sources`.
        self.text_end = 0

    @property
    def left_out(self) -> list[str]:
        """The scripts (writing systems) seen so far that the language cannot speak."""
        return self._unicode.left_out

    def push(self, text: str) -> list[Phrase]:
        return self._cut(self._split(self._markup.push(text)))

    def finish(self) -> list[Phrase]:
        return self._cut([*self._split(f"{self._markup.finish()}\n"), BREAK])

    def _split(self, text: str) -> list[str]:
        for reader in (self._check_marks, self._inch_marks):
            text = reader.push(text) if reader else text
        return self._words.push(self._unicode.push(text))

    def _cut(self, words: list[str]) -> list[Phrase]:
        phrases = self._segmenter.push([said for word in words for said in self._read(word)])
        if not self.text_end:
            return phrases
        return [replace(x, sources=self._sources.take(x.text)) for x in phrases]

    def _read(self, word: str) -> list[str]:
        said = self._normalizer.read(word) if self._normalizer else [word]
        if self.text_end:
            self._sources.add(word, self.text_end, said)
        return said


class _Segmenter:
    """A reading such as "twelve dollars" arrives as one word, with JOIN for its spaces."""

    def __init__(self) -> None:
        self._held: list[str] = []
        self._ready: list[Phrase] = []
        self._words_out = 0
        # A list counts from 1, so any other number before a full stop just ends its sentence.
        self._next_in_list = {1}

    def push(self, words: list[str]) -> list[Phrase]:
        for word in ("," if word == DASH else word for word in words):
            if word == BREAK:
                self._cut(ends_sentence=True)
            elif any(map(str.isalnum, word)) or _SPOKEN_SYMBOL.search(word):
                self._add(word)
            elif self._held and word[-1] in _MARKS and self._held[-1][-1] not in _MARKS:
                self._held[-1] += word[-1]
                self._cut_after_last()
        ready, self._ready = self._ready, []
        return ready

    @property
    def _opening(self) -> bool:
        return self._words_out < _OPENING_WORDS

    @property
    def _early(self) -> bool:
        return self._words_out < _EARLY_WORDS

    def _length(self) -> int:
        return sum(map(_size, self._held)) + len(self._held)

    def _add(self, word: str) -> None:
        if self._held:
            self._cut_before(word)
        # Room is left for a punctuation mark that may be added at the end.
        while self._held and self._length() + _size(word) >= MAX_CHARACTERS:
            self._cut(self._best_pause())
        if self._numbers_an_item(word):
            self._next_in_list.add(int(word[:-1]) + 1)
            self._held.append(f"{word[:-1]},")
        else:
            self._held.append(word)
            self._cut_after_last()

    def _numbers_an_item(self, word: str) -> bool:
        if self._held:
            return word == "1." and self._held[-1].endswith(":")
        return bool(_LIST_NUMBER.fullmatch(word)) and int(word[:-1]) in self._next_in_list

    def _cut_before(self, word: str) -> None:
        """Makes the cuts that could not be decided without the next word."""
        last, least = self._held[-1], _OPENING_WORDS if self._opening else _EARLY_WORDS
        if last.endswith("."):
            if _starts_sentence(word, after=_stem(last)):
                self._cut(ends_sentence=True)
        elif self._early and _word_count(self._held) >= least and _can_pause(last, word):
            self._cut()

    def _cut_after_last(self) -> None:
        last = self._held[-1]
        if last.endswith(".") and _is_abbreviation(_stem(last)):
            return
        if last.endswith(_SENTENCE_MARKS):
            self._cut(ends_sentence=True)
        elif (self._early and last.endswith(_CLAUSE_MARKS)) or (self._opening and self._opening_is_long()):
            self._cut()

    def _opening_is_long(self) -> bool:
        count, last = _word_count(self._held), self._held[-1]
        # What a number counts comes in the next word.
        if (JOIN in last or any(map(str.isdigit, last))) and count < 2 * _MAX_OPENING_WORDS:
            return False
        if count >= _MAX_OPENING_WORDS or self._length() >= _MAX_OPENING_CHARACTERS:
            return True
        # A name or a formula may continue in the next word.
        return count >= _OPENING_WORDS and last.islower() and len(last) > 1 and last not in _NO_PAUSE_AFTER

    def _best_pause(self) -> int:
        """How many words of an overlong sentence to say now."""
        cuts = range(len(self._held), len(self._held) // 3, -1)
        after_clause = (at for at in cuts if self._held[at - 1].endswith(_CLAUSE_MARKS))
        before_connective = (at for at in cuts[1:] if _can_pause(self._held[at - 1], self._held[at]))
        return next(after_clause, None) or next(before_connective, len(self._held))

    def _cut(self, count: int | None = None, *, ends_sentence: bool = False) -> None:
        words = self._held[:count]
        del self._held[:count]
        text = " ".join(words).replace(JOIN, " ")
        if not any(map(str.isalnum, text)):
            return
        # The final mark sets the intonation: the voice falls at a full stop, and stays up at a comma.
        if ends_sentence and not text.endswith((*_SENTENCE_MARKS, ":")):
            text = f"{text.rstrip(',;')}."
        elif text[-1] not in _MARKS:
            text += ","
        self._words_out += _word_count(words)
        self._ready.append(Phrase(text, ends_sentence))


def _size(word: str) -> int:
    """A Han character takes as long to say as four letters."""
    return len(word) if word.isascii() else len(word) + 3 * len(_HAN.findall(word))


def _word_count(words: list[str]) -> int:
    text = " ".join(words)
    return max(len(text.split()), len(_HAN.findall(text)) * 2 // 3)


def _stem(word: str) -> str:
    """What comes before the final dot."""
    return word[:-1].rpartition(JOIN)[2]


def _can_pause(before: str, after: str) -> bool:
    return after in _PAUSE_BEFORE and before.lower() not in _NO_PAUSE_AFTER


def _is_abbreviation(stem: str) -> bool:
    return stem in _TITLES or stem in _SUFFIXES or stem in _BEFORE_NUMBERS or bool(_DOTTED.fullmatch(stem))


def _starts_sentence(word: str, after: str) -> bool:
    """Whether the dot of the abbreviation `after` was a full stop too."""
    if after in _TITLES:
        return False
    if after in _BEFORE_NUMBERS or after == "etc" or (len(after) == 1 and not after.isupper()):
        return word[0].isalpha() and not word[0].islower()
    return word.split()[0].rstrip(",") in SENTENCE_OPENERS
