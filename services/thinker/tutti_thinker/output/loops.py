"""Finds a reply that has fallen into a repetition loop.

A loop is a long run of text in which nothing is new, and which holds its own material several times over.
So a chorus that returns after each verse is none, nor is a table or a count, where every row is new.
The result depends on the tokens alone, so a resumed reply ends at the same place.
"""

import codecs
import enum
import functools
import re
from collections import deque
from collections.abc import Hashable, Sequence

from tutti.v1.stage_pb2 import Notice
from tutti_thinker.prompt.tokenizer import ChatTokenizer

LOOP_NOTICE = Notice(
    code="repetition_loop",
    message="The reply was ended because the model kept repeating itself. Ask in other words or use a larger "
    "model. A request that sets its own token limit is never ended this way.",
)
STRING_LOOP_NOTICE = Notice(
    code="repetition_loop",
    message="A string in the JSON was closed because the model kept repeating itself in it. Ask in other "
    "words or use a larger model. This is never done to a request that sets its own token limit.",
)

# A run is a loop once it has this many copies of its material, and a margin of tokens on top.
_COPIES = 3
_PROSE_MARGIN = 64
# Code, tables, digits and rules of dashes repeat by nature.
_DATA_MARGIN = 640
# The answers of a quiz and the days of a plan come from a few. They count as data, unless all are equal.
_SAME_ENTRY_MARGIN = 128
# Longer than a row of a truth table, in which every short sequence of tokens has been seen before.
_NGRAM = 32
_MAX_SENTENCE_CHARACTERS = 400
# A wish for repetition is looked for in this much of the prompt's end.
_REQUEST_TOKENS = 256

_SENTENCE_END = re.compile(r"(?<=\D[.!?])\s|[\n。！？，]")
# "12.", "1.12" or "Day 12:". Items that differ only in this are the same item.
_ITEM_LABEL = re.compile(r"\W*(?P<name>[^\W\d]+ ?)?\d+(?:(?:\.\d+)+|[.):、：])\W*(?=[^\W\d])")
_THREE_WORDS = re.compile(r"\w+\W+\w+\W+\w|[\u3040-\u9fff]{5}")
_DATA_MARK = re.compile(r"[|{}\[\]<>=\t]")
_TIMES = re.compile(
    r"(?:(\d[\d,]{0,8})|(?:teen|ty|hundred|dozen|[十百])(?:[- ]?\w{1,5})??|(thousand|千))"
    r" ?(?:more )?(?:times\b(?! \d)|x\b(?! ?[-+=\d])|(?:copies|lines|rows|repetitions)\b|[遍次])",
    re.IGNORECASE,
)
# Without such a word, "it failed 5000 times" would allow a loop that fills the context.
_ASKS = re.compile(
    r"\b(?:say|write|repeat|print|type|output|list|give|generate|make|copy|sing)\b|[说写念唱]|重复|输出",
    re.IGNORECASE,
)
_MOST_COPIES_UNASKED = 100
_NUMBERED_LINE = re.compile(r"\n[^\w\n]*(?:[^\W\d]+ )?(\d{1,3})[.):、：][^\d\n]")


class _Kind(enum.IntEnum):
    """A run is of the highest kind among its items."""

    NO_WORDS = enum.auto()
    PROSE = enum.auto()
    ENTRY = enum.auto()
    DATA = enum.auto()


class _StaleRun:
    """The latest run of items that have all been seen before. Sizes are in tokens."""

    def __init__(self) -> None:
        self._seen: set[int] = set()
        self._in_run: set[int] = set()
        self._length = self._material = 0
        self._kind = _Kind.NO_WORDS

    def add(self, item: Hashable, size: int, kind: _Kind) -> None:
        key = hash(item)
        if key not in self._seen:
            self._seen.add(key)
            self._in_run.clear()
            self._length = self._material = 0
            self._kind = _Kind.NO_WORDS
            return
        self._length += size
        self._material += size * (key not in self._in_run)
        self._in_run.add(key)
        self._kind = max(self._kind, kind)

    def exceeds(self, copies: float, margin_share: float) -> bool:
        margin = _PROSE_MARGIN if self._kind is _Kind.PROSE else _DATA_MARGIN
        if self._kind is _Kind.ENTRY and len(self._in_run) == 1:
            margin = _SAME_ENTRY_MARGIN
        return self._length > copies * self._material + margin_share * margin


class LoopDetector:
    """Follows tokens, for exact loops, and sentences, for numbered loops and those in changing order."""

    def __init__(self, tokenizer: ChatTokenizer, prompt: Sequence[int]) -> None:
        self._tokenizer, self._prompt = tokenizer, prompt
        self._utf8 = codecs.getincrementaldecoder("utf-8")("replace")
        self._ngrams, self._sentences = _StaleRun(), _StaleRun()
        self._recent: deque[int] = deque(maxlen=_NGRAM)
        self._sentence, self._sentence_tokens = "", 0
        self._in_code = False

    def add(self, token: int) -> None:
        text = self._utf8.decode(self._tokenizer.token_bytes(token))
        self._recent.append(token)
        self._ngrams.add(tuple(self._recent), 1, self._kind_of(text))
        self._sentence_tokens += 1
        *ended, rest = _SENTENCE_END.split(self._sentence + text)
        self._sentence = rest[-_MAX_SENTENCE_CHARACTERS:]
        for sentence in filter(str.strip, ended):
            self._add_sentence(sentence.strip())

    @property
    def is_loop(self) -> bool:
        return self._exceeds(_COPIES, 1)

    @property
    def may_be_loop(self) -> bool:
        """True well before `is_loop`."""
        return self._exceeds(1, 0.25)

    def _add_sentence(self, sentence: str) -> None:
        self._in_code ^= sentence.startswith("```")
        label = _ITEM_LABEL.match(sentence)
        item = sentence[label.end() :] if label else sentence
        kind = self._kind_of(item)
        if kind is _Kind.PROSE and ((label and label["name"]) or not _THREE_WORDS.search(item)):
            kind = _Kind.ENTRY
        self._sentences.add(item, self._sentence_tokens, kind)
        self._sentence_tokens = 0

    def _kind_of(self, text: str) -> _Kind:
        if self._in_code or _DATA_MARK.search(text):
            return _Kind.DATA
        return _Kind.PROSE if any(map(str.isalpha, text)) else _Kind.NO_WORDS

    def _exceeds(self, copies: float, margin_share: float) -> bool:
        for run in (self._ngrams, self._sentences):
            if run.exceeds(copies, margin_share) and run.exceeds(copies + self._copies_asked, margin_share):
                return True
        return False

    @functools.cached_property
    def _copies_asked(self) -> float:
        """As in "say hello 50 times", or one verdict for each item of a numbered list."""
        tail = b"".join(map(self._tokenizer.token_bytes, self._prompt[-_REQUEST_TOKENS:]))
        request = tail.decode(errors="replace")
        found = _TIMES.findall(request)
        counts = (int(digits.replace(",", "")) if digits else 1000 if big else 100 for digits, big in found)
        times = max(counts, default=0)
        if not _ASKS.search(request):
            times = min(times, _MOST_COPIES_UNASKED)
        items = max(map(int, _NUMBERED_LINE.findall(request)), default=0)
        return max(1.5 * times, items)  # Models count badly.


class StringLoopDetector:
    """Finds a loop inside one string of a JSON text. Repetition between strings is data, and never a loop."""

    def __init__(self, tokenizer: ChatTokenizer, prompt: Sequence[int]) -> None:
        self._tokenizer, self._prompt = tokenizer, prompt
        self._string: LoopDetector | None = None
        self._escaped = False
        self.closed_a_loop = False

    def add(self, token: int) -> None:
        for byte in self._tokenizer.token_bytes(token):
            if byte == ord('"') and not self._escaped:
                self.closed_a_loop |= self.is_loop
                self._string = None if self._string else LoopDetector(self._tokenizer, self._prompt)
            self._escaped = byte == ord("\\") and not self._escaped
        if self._string:
            self._string.add(token)

    @property
    def is_loop(self) -> bool:
        return self._string is not None and self._string.is_loop
