"""Holds one reply to its grammar: which tokens may come next. Both engines use it.

A free reply must run without llguidance, as under `make check-gpu`, so it is imported only where it is used.
"""

import enum
import functools
import threading
import time
from collections.abc import Sequence, Set

import numpy as np

from tutti.errors import InvalidRequestError
from tutti.tensors import Array
from tutti_thinker.prompt.tokenizer import LINE_BREAKS, ChatTokenizer

# Masks are computed inside the step that all requests share. A usual one takes well under a millisecond.
_MASK_SECONDS, _MASK_SECONDS_PER_TOKEN = 1.0, 0.02
_FORCED_BYTES_READ = 16
_SPELLINGS_CACHED, _SHORT_CHARACTERS = 4096, 100


class Vocabulary:
    """A model's tokens in llguidance's form. That takes up to a second, so the first grammar builds it."""

    def __init__(self, tokenizer: ChatTokenizer, size: int, end_ids: Set[int]) -> None:
        self.tokenizer, self.size, self.end_ids = tokenizer, size, end_ids
        # The same keys are forced in reply after reply, and the tokenizer would wake its threads for each.
        self._spell_short = functools.lru_cache(_SPELLINGS_CACHED)(self._spell)
        self._building, self._is_built = threading.Lock(), False

    def build(self) -> None:
        with self._building:
            if not self._is_built:
                self._build(self.tokenizer, self.size)
                self._is_built = True

    def _build(self, tokenizer: ChatTokenizer, size: int) -> None:
        from llguidance import LLTokenizer, TokenizerWrapper

        # TokenizerWrapper reads these.
        self.tokens = [tokenizer.token_bytes(token) for token in range(size)]
        self.eos_token_id, self.bos_token_id = min(self.end_ids), None
        tags = {*tokenizer.tags("think"), *tokenizer.tags("tool_call"), *self.end_ids}
        self.special_token_ids = [i for i in range(size) if i in tags or tokenizer.is_special(i)]
        self.line_breaks = [token for token, data in enumerate(self.tokens) if data in LINE_BREAKS]
        self._special = set(self.special_token_ids)
        self.trie = LLTokenizer(TokenizerWrapper(self))
        self.quotes = self.trie.greedy_tokenize('"')

    def __call__(self, text: str) -> list[int]:
        """The tokens of a text that the grammar forces, spelled as the model is used to."""
        return self._spell_short(text) if len(text) <= _SHORT_CHARACTERS else self._spell(text)

    def _spell(self, text: str) -> list[int]:
        ids = self.tokenizer.encode_text(text)
        is_ordinary = all(token < self.size and token not in self._special for token in ids)
        # A tokenizer may normalize the text, or put a space before it.
        if is_ordinary and b"".join(self.tokens[token] for token in ids) == text.encode():
            return ids
        return self.trie.greedy_tokenize(text)

    def spelling(self, forced: bytes) -> list[int]:
        return self(forced.decode()) if len(forced) > 1 and forced.isascii() else []

    def stubs(self, forced: bytes) -> list[int]:
        """The tokens that spell only a part of the first token of `forced`."""
        ids = self.spelling(forced)
        first = self.tokens[ids[0]].decode() if ids else ""
        return [token for end in range(1, len(first)) for token in self.trie.greedy_tokenize(first[:end])[:1]]


def load_vocabulary(tokenizer: ChatTokenizer, size: int, model_end_ids: Set[int]) -> Vocabulary | None:
    end_ids = {token for token in {*model_end_ids, *tokenizer.end_ids} if token < size}
    return Vocabulary(tokenizer, size, end_ids) if end_ids and tokenizer.has_text else None


class Content(enum.IntEnum):
    """What a grammar allows."""

    # Free text, beside tool calls.
    TEXT = enum.auto()
    JSON = enum.auto()
    OTHER = enum.auto()


class Grammar:
    """A grammar that is compiled for one reply. Compiling releases the GIL, so do it in a thread."""

    def __init__(self, vocabulary: Vocabulary, source: str, content: Content, param: str = "") -> None:
        """`param` is the request's field, for errors."""
        from llguidance import LLMatcher

        from tutti_thinker.grammar.worker import LIMITS

        self.vocabulary, self.source, self.content, self.param = vocabulary, source, content, param
        vocabulary.build()
        self.matcher = LLMatcher(vocabulary.trie, source, log_level=0, limits=LIMITS)
        if self.matcher.is_error():
            raise _failure(param, self.matcher.get_error())


class Phase(enum.IntEnum):
    """Thinking comes before the grammar, and is free."""

    MAY_THINK = enum.auto()
    THINKING = enum.auto()
    AFTER_THINKING = enum.auto()
    IN_GRAMMAR = enum.auto()
    COMPLETE = enum.auto()


def first_phase(tokenizer: ChatTokenizer, prompt: Sequence[int]) -> Phase:
    tag = tokenizer.last_think_tag(prompt)
    if tag is None:
        return Phase.MAY_THINK if tokenizer.may_think else Phase.IN_GRAMMAR
    return Phase.THINKING if tag == tokenizer.tags("think")[0] else Phase.IN_GRAMMAR


class Constraint:
    """Its state is a function of the reply's tokens, so a resumed reply rebuilds it by adding them."""

    def __init__(self, grammar: Grammar, phase: Phase) -> None:
        self.grammar, self.first_phase, self.phase = grammar, phase, phase
        self._matcher = grammar.matcher.deep_copy()
        self._vocabulary = grammar.vocabulary
        self._think, self._end_think = self._vocabulary.tokenizer.tags("think")
        self._seconds_left = _MASK_SECONDS
        self._problem = ""

    def allowed(self, end_ids: Sequence[int], may_end: bool, ends_string: bool) -> Array:
        """The bitmask for SampleSpec.allowed. It is never empty, and a failure shows only in `check`.

        `end_ids` are allowed if the text is valid and `may_end`. The model's own is, if nothing else is.
        With `ends_string`, a closing quote is the only choice wherever it is one.
        """
        exit_id = self._vocabulary.eos_token_id
        if self.phase is Phase.THINKING:
            everything = np.full(-(-self._vocabulary.size // 8), 0xFF, np.uint8)
            return _with_bits(everything, [*end_ids, *self._vocabulary.end_ids], False)
        mask = self._grammar_mask()
        if ends_string and (quotes := [token for token in self._vocabulary.quotes if _has_bit(mask, token)]):
            return _with_bits(np.zeros_like(mask), quotes, True)
        is_valid = _has_bit(mask, exit_id)
        # After " " in place of ' "', a model has seen no quote that opens a string, so it writes nonsense.
        stubs = self._vocabulary.stubs(self._forced_bytes())
        wanted = _with_bits(mask.copy(), [exit_id, *stubs, *(() if may_end else end_ids)], False)
        _with_bits(wanted, end_ids if is_valid and may_end else (), True)
        if self.phase is Phase.MAY_THINK and self._think is not None:
            _with_bits(wanted, [self._think], True)
        elif self.phase is Phase.AFTER_THINKING:
            _with_bits(wanted, self._vocabulary.line_breaks, True)
        return wanted if wanted.any() else mask

    def forced_tokens(self) -> list[int]:
        """The usual spelling of the text that must come next. The model may choose another."""
        is_active = self.phase is Phase.IN_GRAMMAR and not self._problem
        return self._vocabulary.spelling(self._forced_bytes()) if is_active else []

    def add(self, token: int, ends_reply: bool) -> None:
        self._seconds_left = min(self._seconds_left + _MASK_SECONDS_PER_TOKEN, _MASK_SECONDS)
        if self.phase is Phase.THINKING:
            self.phase = Phase.AFTER_THINKING if token == self._end_think else Phase.THINKING
        elif self.phase is Phase.MAY_THINK and token == self._think:
            self.phase = Phase.THINKING
        elif self.phase is Phase.AFTER_THINKING and token in self._vocabulary.line_breaks:
            self.phase = Phase.IN_GRAMMAR
        elif self.phase is not Phase.COMPLETE:
            self._consume(token, ends_reply)

    def is_exit(self, token: int) -> bool:
        """Whether the token that was just added only marks the end of the grammar."""
        return self.phase is Phase.COMPLETE and token == self._vocabulary.eos_token_id

    def check(self) -> None:
        if self._problem:
            raise _failure(self.grammar.param, self._problem)

    def _forced_bytes(self) -> bytes:
        return self._matcher.compute_ff_bytes()[:_FORCED_BYTES_READ]

    def _grammar_mask(self) -> Array:
        if self.phase is Phase.COMPLETE or self._problem:  # vLLM may sample once more.
            nothing = np.zeros(-(-self._vocabulary.size // 8), np.uint8)
            return _with_bits(nothing, [self._vocabulary.eos_token_id], True)
        started = time.thread_time()
        mask = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        self._seconds_left -= time.thread_time() - started
        if self._seconds_left < 0:
            self._problem = "it takes too long to find the tokens that it allows"
        return mask

    def _consume(self, token: int, ends_reply: bool) -> None:
        matcher = self._matcher
        if ends_reply or token == self._vocabulary.eos_token_id:
            if matcher.is_accepting():
                self.phase = Phase.COMPLETE
                return
            if token in self._vocabulary.end_ids:
                self._problem = matcher.get_error() or "the reply reached a point where no token fits"
        if not matcher.consume_token(token):
            self._problem = self._problem or matcher.get_error()
        self.phase = Phase.COMPLETE if matcher.is_stopped() else Phase.IN_GRAMMAR


def _has_bit(mask: Array, token: int) -> bool:
    return bool(mask[token >> 3] >> (token & 7) & 1)


def _with_bits(mask: Array, tokens: Sequence[int], value: bool) -> Array:
    for token in tokens:
        bit = 1 << (token & 7)
        mask[token >> 3] = mask[token >> 3] | bit if value else mask[token >> 3] & (0xFF - bit)
    return mask


def _failure(param: str, problem: str) -> InvalidRequestError:
    reason = " ".join(problem.replace("<non-verbose/>", "").split())[:300]
    return InvalidRequestError(
        f"{param} cannot be enforced: {reason}. Simplify it.", param=param, code="invalid_grammar"
    )
