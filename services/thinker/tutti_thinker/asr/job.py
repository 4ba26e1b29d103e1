"""One recording's transcription: which passes each window gets, and which results are accepted."""

import functools
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import NamedTuple, Protocol

from tutti.seeds import generator
from tutti_runtime.media.audio import Samples
from tutti_thinker.asr.alignment import token_starts
from tutti_thinker.asr.languages import choose_language, language_runs, rival_language
from tutti_thinker.asr.model.tokenizer import WhisperTokenizer
from tutti_thinker.asr.numbers import with_whole_numbers
from tutti_thinker.asr.segments import Heard
from tutti_thinker.asr.speech import Span, Speech
from tutti_thinker.asr.window import (
    CONTEXT_TOKENS,
    Attempt,
    DecodingOptions,
    DecodingResult,
    Window,
    repeating_tail,
)
from tutti_thinker.media import SAMPLE_RATE

FULL_WINDOW = 30 * SAMPLE_RATE

# A result below this is replaced by that of a beam search.
_MIN_AVG_LOGPROB = -0.3
# Below either of these on a condensed window, the full one is tried. A lone word is always less sure.
_MIN_CONDENSED_AVG_LOGPROB, _MIN_LANGUAGE_PROB = -0.5, 0.5
_MIN_WORD_AVG_LOGPROB = -0.8
# A word spoken alone often starts with the clip, and Whisper mishears it unless some silence comes first.
_WORD_LENGTH, _WORD_LEAD = SAMPLE_RATE * 3 // 2, SAMPLE_RATE * 24 // 100
# It gets no beam search: in so few tokens, a likely full stop would decide between the candidates.
_WORD_TOKENS = 3
# In average log probability.
_MIN_RIVAL_LEAD = 0.1
# Added to the temperature for each further attempt at a window whose text is a repetition loop.
_TEMPERATURE_INCREMENTS = (0.4, 0.8)

# A window is taken for speech if it has a clear utterance, or if the VAD takes this share of it for speech.
_MIN_SPEECH_SHARE = 0.4
# In any other, Whisper decides. Its doubt is the no-speech probability minus the average log probability:
# about 1.3 to 3 for music and noise, and under 0.8 for singing and whispering. The second limit is for a
# window in which the VAD finds nothing. It also needs more tokens than "Thanks for watching!" has.
_MAX_DOUBT, _MAX_DOUBT_UNAIDED, _MIN_TOKENS_UNAIDED = 1.2, 0.8, 6

# In a longer window Whisper may leave out speech, so its words are held against the VAD.
_CHECKED_LENGTH = 6 * SAMPLE_RATE
# No token takes this much speech.
_MAX_TOKEN_LENGTH = SAMPLE_RATE * 3 // 2
# How often a window with a bad result may be halved.
_MAX_SPLITS = 2


class WindowEncoder(Protocol):
    """What a job needs of `Whisper`."""

    tokenizer: WhisperTokenizer
    is_exact: bool

    def window_sizes(self, length: int) -> list[int]: ...

    def window(self, audio: Samples, size: int, options: DecodingOptions, lead: int = 0) -> Window: ...


class _Started(NamedTuple):
    """A window and its first result, made before the text that precedes it was known."""

    window: Window
    language: str
    result: DecodingResult


@dataclass(frozen=True)
class Job:
    """One recording's transcription."""

    whisper: WindowEncoder
    speech: Speech
    options: DecodingOptions
    seed: int
    timed: bool
    previous_language: str = ""
    previous_tokens: tuple[int, ...] = ()
    splits: int = 0

    def start_together(self, spans: list[Span]) -> dict[Span, _Started]:
        """The first pass over each window, in steps that they share."""
        windows = [self._first_window(span) for span in spans]
        results = windows[0].decode_together([*map(self._attempt, spans, windows)])
        return {
            span: _Started(window, window.language, result)
            for span, window, result in zip(spans, windows, results, strict=True)
        }

    def hear(self, span: Span, started: _Started | None = None) -> list[Heard]:
        """What is said in one of the VAD's windows."""
        if not self.speech.has_sound(span):
            return []
        window = self._with_language(span, started.window) if started else self._first_window(span)
        if len(window.languages) > 1 and (parts := self._by_language(span, window)):
            return [heard for part, language in parts for heard in self._in(language).hear(part)]
        if window.is_condensed and self.whisper.is_exact and window.language != "en":
            window = self._window(span, full=True)
        is_valid = started and (started.window, started.language) == (window, window.language)
        result = started.result if started and is_valid else self._decode(span, window)
        if window.is_condensed and self._is_clear(span) and not _is_plausible(window, result):
            window = self._window(span, full=True)
            window.draft = result.tokens
            result = self._decode(span, window)
        if not self._is_speech(span, window, result):
            return []
        return self._checked(span, window, self._improved(span, window, result))

    def guess(self, span: Span) -> list[Heard]:
        """A quick result for clear speech: one greedy pass over a condensed window, with no checks."""
        if not self.speech.utterances(span, clear=True):
            return []
        window = self._window(span)
        result = window.decode(0.0, generator(self.seed, "whisper", span.begin), _repeats)
        return [Heard(span, window.language, window.no_speech_prob, result.shortened(_looped(result)), [])]

    def _in(self, language: str) -> "Job":
        return replace(self, options=replace(self.options, language=language))

    def _first_window(self, span: Span) -> Window:
        is_english = (self.options.language or self.previous_language) in ("", "en")
        is_question = is_english and len(self.speech.samples) <= FULL_WINDOW
        return self._window(span, full=self.options.translate or (self.whisper.is_exact and not is_question))

    def _window(self, span: Span, full: bool = False) -> Window:
        lead = _WORD_LEAD if span.length <= _WORD_LENGTH else 0
        size = FULL_WINDOW if full else self.whisper.window_sizes(lead + span.length)[0]
        window = self.whisper.window(self.speech.samples[span.begin : span.end], size, self.options, lead)
        return self._with_language(span, window)

    def _with_language(self, span: Span, window: Window) -> Window:
        spoken = self.speech.length_in(span)
        if len(window.languages) > 1:
            window.language = choose_language(window.languages, spoken, self.previous_language)
        return window

    def _by_language(self, span: Span, window: Window) -> list[tuple[Span, str]]:
        """The span in parts of one language, or [] if it is all in one."""

        def roughly(part: Span) -> dict[str, float]:
            return window.languages_between(*((at - span.begin) / SAMPLE_RATE for at in part))

        def exactly(part: Span) -> dict[str, float]:
            return self._window(part).languages

        rival = rival_language(window.languages, window.language, self.speech.length_in(span))
        utterances = self.speech.utterances(span, clear=True)
        runs = language_runs(utterances, window.language, roughly, exactly, rival)
        cuts = [(one.end + other.begin) // 2 for (one, _), (other, _) in pairwise(runs)]
        edges = pairwise([span.begin, *cuts, span.end])
        return [(Span(*edge), language) for edge, (_, language) in zip(edges, runs, strict=False)]

    def _attempt(self, span: Span, window: Window) -> Attempt:
        temperature, rng = self.options.temperature, generator(self.seed, "whisper", span.begin)
        if not self._is_clear(span):  # On music Whisper may ramble until the limit.
            return window.attempt(temperature, rng, functools.partial(_is_hopeless, window))
        return window.attempt(temperature, rng, lambda result: window.is_condensed and _repeats(result))

    def _decode(self, span: Span, window: Window) -> DecodingResult:
        return window.decode_together([self._attempt(span, window)])[0]

    def _improved(self, span: Span, window: Window, result: DecodingResult) -> DecodingResult:
        """The best of a first result and of those that its faults call for."""
        temperature, rng = self.options.temperature, generator(self.seed, "whisper", span.begin)
        result = self._in_better_language(span, window, result)
        if not temperature and (best := self._searched(window, result)) and best.ended:
            return best
        if self._may_split(span):
            return result
        for increment in _TEMPERATURE_INCREMENTS:
            if _looped(result):
                result = window.decode(temperature + increment, rng)
        return result.shortened(_looped(result))

    def _searched(self, window: Window, result: DecodingResult) -> DecodingResult | None:
        """A beam search's result if Whisper is unsure, or else the result with its numbers whole."""
        if len(result.tokens) <= _WORD_TOKENS:
            return None
        if result.avg_logprob < _MIN_AVG_LOGPROB:
            return window.beam_search()
        # Only here is the text before given as context: where Whisper is unsure, it would copy that text.
        tokenizer = self.whisper.tokenizer
        context = self.previous_tokens if window.language == self.previous_language else ()
        prompt = tokenizer.prompt_tokens(tokenizer.text(context[-CONTEXT_TOKENS:]))
        return with_whole_numbers(result, window, tokenizer, prompt)

    def _in_better_language(self, span: Span, window: Window, result: DecodingResult) -> DecodingResult:
        """Changes the window's language if its rival gives a clearly likelier text."""
        first = window.language
        rival = rival_language(window.languages, first, self.speech.length_in(span))
        if not rival or self.options.temperature or self.options.translate:
            return result
        window.language = rival
        other = window.decode(0.0, generator(self.seed, "whisper", span.begin), _repeats)
        if other.ended and other.avg_logprob > result.avg_logprob + _MIN_RIVAL_LEAD:
            return other
        window.language = first
        return result

    def _is_clear(self, span: Span) -> bool:
        speech = self.speech
        return (
            bool(speech.utterances(span, clear=True))
            or speech.length_in(span) > _MIN_SPEECH_SHARE * span.length
        )

    def _is_speech(self, span: Span, window: Window, result: DecodingResult) -> bool:
        if self._is_clear(span):
            return True
        doubt = window.no_speech_prob - result.avg_logprob
        if self.speech.utterances(span):
            return result.ended and doubt <= _MAX_DOUBT
        return result.ended and doubt <= _MAX_DOUBT_UNAIDED and len(result.tokens) >= _MIN_TOKENS_UNAIDED

    def _may_split(self, span: Span) -> bool:
        return span.length > _CHECKED_LENGTH and self.splits < _MAX_SPLITS

    def _checked(self, span: Span, window: Window, result: DecodingResult) -> list[Heard]:
        """The result with its times. If it is unfinished or omits speech, the span is heard in two parts."""
        starts = []
        if result.ended or not self._may_split(span):
            if self.timed or span.length > _CHECKED_LENGTH:
                starts = token_starts(window.attention(result.tokens), span.begin)
            if not self._may_split(span) or (fault := self._left_out(span, starts)) is None:
                return [Heard(span, window.language, window.no_speech_prob, result, starts)]
        else:
            fault = span.begin + span.length // 2
        reach = _CHECKED_LENGTH // 4
        fault = min(max(fault, span.begin + 2 * reach), span.end - 2 * reach)
        cut = self.speech.best_pause(Span(fault - reach, fault + reach))
        job = replace(self._in(window.language), splits=self.splits + 1)
        return [*job.hear(Span(span.begin, cut)), *job.hear(Span(cut, span.end))]

    def _left_out(self, span: Span, starts: list[int]) -> int | None:
        """Where the text first omits speech: the omission's edge that is nearer the span's middle."""
        for begin, end in pairwise([*starts, span.end]):
            if self.speech.length_in(Span(begin, end)) > _MAX_TOKEN_LENGTH:
                return min(begin, end, key=lambda at: abs(2 * at - span.begin - span.end))
        return None


def _repeats(result: DecodingResult) -> bool:
    return repeating_tail(result.tokens) > 0


def _is_plausible(window: Window, result: DecodingResult) -> bool:
    if len(result.tokens) <= _WORD_TOKENS:
        return result.ended and result.avg_logprob >= _MIN_WORD_AVG_LOGPROB
    knows_language = window.languages[window.language] >= _MIN_LANGUAGE_PROB
    return result.ended and knows_language and result.avg_logprob >= _MIN_CONDENSED_AVG_LOGPROB


def _is_hopeless(window: Window, result: DecodingResult) -> bool:
    return len(result.tokens) >= 8 and window.no_speech_prob - result.avg_logprob > 1.25 * _MAX_DOUBT


def _looped(result: DecodingResult) -> int:
    """How many tokens at the end are a loop. People repeat words too, so only an endless one counts."""
    return 0 if result.ended else repeating_tail(result.tokens)
