"""Speech to text with Whisper: takes a recording in windows that the VAD chooses, and checks each result.

Every sample belongs to one window, and windows meet in pauses. So no word is lost or doubled at a seam.
"""

import functools
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np

from tutti.errors import SetupError, quoted
from tutti.hub import ModelFiles
from tutti.seeds import generator
from tutti.v1.prompt_pb2 import Recording, Segment
from tutti.v1.thinker_pb2 import PartialTranscript
from tutti_runtime.backends.base import Backend
from tutti_runtime.checkpoints.reader import Checkpoint
from tutti_runtime.media.audio import Samples
from tutti_runtime.media.cancel import Cancelled, never
from tutti_thinker.asr.alignment import token_starts
from tutti_thinker.asr.languages import choose_language, language_runs, rival_language
from tutti_thinker.asr.log_mel import LogMel
from tutti_thinker.asr.segments import Heard, segments_of
from tutti_thinker.asr.speech import Span, Speech
from tutti_thinker.asr.whisper_decode import (
    CONTEXT_TOKENS,
    DecodingOptions,
    DecodingResult,
    Window,
    repeating_tail,
)
from tutti_thinker.asr.whisper_model import WhisperModel
from tutti_thinker.asr.whisper_tokenizer import WhisperTokenizer
from tutti_thinker.media import SAMPLE_RATE

_FULL_WINDOW = 30 * SAMPLE_RATE
# The encoder's time grows with its window, but under 8 s Whisper makes more errors and repeats itself.
# These are for questions in English. In other languages even they cost several points of word error rate.
_SHORT_WINDOWS = (8 * SAMPLE_RATE, 10 * SAMPLE_RATE, 15 * SAMPLE_RATE, 20 * SAMPLE_RATE)
# Whisper knows that the speech is over from the silence after it.
_SHORT_WINDOW_MARGIN = 2 * SAMPLE_RATE
# With this much sound after a window, its end is where it will be in the whole recording.
_SETTLING_MARGIN = 2 * SAMPLE_RATE

# A result below this is replaced by that of a beam search.
_MIN_AVG_LOGPROB = -0.3
# A short window's result must pass that and these two. Otherwise the full one, far slower, is used.
_MIN_LANGUAGE_PROB = 0.5
_MAX_NO_SPEECH_PROB = 0.4
# For clear speech without timestamps, it need only pass the first of them and this.
_MIN_SHORT_AVG_LOGPROB = -0.4
# A word spoken alone often starts with the clip, and Whisper mishears it unless some silence comes first.
_WORD_LENGTH, _WORD_LEAD = SAMPLE_RATE * 3 // 2, SAMPLE_RATE * 24 // 100
# It gets no beam search: in so few tokens, a likely full stop would decide between the candidates.
_WORD_TOKENS = 3
_SPLIT_NUMBER = re.compile(r"\d(-|, ?|\.)\d")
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


class Whisper:
    """Holds no request's state, so any number of threads may use one."""

    def __init__(self, name: str, backend: Backend, short_windows: bool = True) -> None:
        self._short_windows = _SHORT_WINDOWS if short_windows else ()
        files = ModelFiles(name, "--asr-model")
        config = files.read_json("config.json")
        if config.get("model_type") != "whisper":
            raise SetupError(
                f"{name} is not a Whisper model: its model_type is {quoted(config.get('model_type'))}. "
                "Give --asr-model one such as openai/whisper-base."
            )
        try:
            self.tokenizer = WhisperTokenizer(files, config)
            self._model = WhisperModel(config, Checkpoint(files), backend)
        except KeyError as error:
            raise SetupError(f"The files of {name} lack the setting {error}. Download it again.") from error
        self._log_mel = LogMel(config["num_mel_bins"])
        backend.release_spare_memory()
        # The first pass over each shape is slow, and most questions use this one.
        silence = np.zeros(SAMPLE_RATE, np.float32)
        self.window(silence, _SHORT_WINDOWS[0], DecodingOptions())
        Speech(silence).next_window(0)

    def transcribe(
        self, samples: Samples, request: Recording, cancelled: Cancelled = never
    ) -> Iterator[Segment]:
        """Transcribes mono 16 kHz samples, a window at a time. `request` gives only the options."""
        job = self._job(samples, request, cancelled)
        is_first, span = not job.previous_language, Span(0, 0)
        while span.end < len(samples):
            span = job.speech.next_window(span.end)
            for heard in job.hear(span):
                for segment in segments_of(heard, job.speech, self.tokenizer, request, is_first):
                    is_first = False
                    yield segment
                job = replace(job, previous_language=heard.language, previous_tokens=heard.result.tokens)

    def partial(
        self, samples: Samples, request: Recording, cancelled: Cancelled = never
    ) -> PartialTranscript:
        """For a recording that goes on: its first window, settled if later sound cannot change it."""
        job = self._job(samples, request, cancelled)
        span = job.speech.next_window(0)
        is_settled = len(samples) - span.end >= _SETTLING_MARGIN
        partial = PartialTranscript(language=job.previous_language)
        if is_settled:
            partial.settled_ms = span.end * 1000 // SAMPLE_RATE
        for heard in job.hear(span) if is_settled else job.guess(Span(0, len(samples))):
            for segment in segments_of(heard, job.speech, self.tokenizer, request, not partial.language):
                partial.text, partial.language = partial.text + segment.text, segment.language
        return partial

    def _job(self, samples: Samples, request: Recording, cancelled: Cancelled) -> "_Job":
        tokenizer = self.tokenizer
        language, prompt = tokenizer.language_code(request.language), tokenizer.prompt_tokens(request.prompt)
        draft = tokenizer.text_tokens(request.draft)
        options = DecodingOptions(language, prompt, request.translate, request.temperature, cancelled, draft)
        timed = request.timestamps or request.word_timestamps
        previous = (
            tokenizer.language_code(request.previous_language),
            tokenizer.text_tokens(request.previous_text),
        )
        return _Job(self, Speech(samples, cancelled), options, request.seed, timed, *previous)

    def window_sizes(self, length: int) -> list[int]:
        """The windows to try for so many samples: the shortest that fits, then the full one."""
        return [
            *[size for size in self._short_windows if length + _SHORT_WINDOW_MARGIN <= size][:1],
            _FULL_WINDOW,
        ]

    def window(self, audio: Samples, size: int, options: DecodingOptions, lead: int = 0) -> Window:
        """`lead` samples of silence go before the audio."""
        features, seconds = self._log_mel(np.pad(audio, (lead, 0)), size), len(audio) / SAMPLE_RATE
        return Window(self._model, self.tokenizer, features, seconds, options, lead / SAMPLE_RATE)


@dataclass(frozen=True)
class _Job:
    """One recording's transcription."""

    whisper: Whisper
    speech: Speech
    options: DecodingOptions
    seed: int
    timed: bool
    previous_language: str = ""
    previous_tokens: tuple[int, ...] = ()
    splits: int = 0

    def hear(self, span: Span) -> list[Heard]:
        """What is said in one of the VAD's windows."""
        if not (self.speech.utterances(span) or self.speech.sound_in(span)):
            return []
        is_english = (self.options.language or self.previous_language) in ("", "en")
        may_shorten = len(self.speech.samples) <= _FULL_WINDOW and is_english
        size, *larger = self.whisper.window_sizes(span.length) if may_shorten else [_FULL_WINDOW]
        window = self._window(span, size)
        if len(window.languages) > 1 and (parts := self._by_language(span, window)):
            return [heard for part, language in parts for heard in self._in(language).hear(part)]
        if larger:
            if result := self._decode_short(span, window):
                return self._checked(span, window, result)
            draft, window = window.draft, self._window(span, _FULL_WINDOW)
            window.draft = draft
        result = self._decode_full(span, window)
        return self._checked(span, window, result) if result else []

    def guess(self, span: Span) -> list[Heard]:
        """A quick result for clear speech: one greedy pass over the shortest window, with no checks."""
        if not self.speech.utterances(span, clear=True):
            return []
        window = self._window(span, self.whisper.window_sizes(span.length)[0])
        result = window.decode(0.0, generator(self.seed, "whisper", span.begin), _repeats)
        return [Heard(span, window.language, window.no_speech_prob, result.shortened(_looped(result)), [])]

    def _in(self, language: str) -> "_Job":
        return replace(self, options=replace(self.options, language=language))

    def _window(self, span: Span, size: int) -> Window:
        lead = _WORD_LEAD if size == _FULL_WINDOW and span.length <= _WORD_LENGTH else 0
        window = self.whisper.window(self.speech.samples[span.begin : span.end], size, self.options, lead)
        spoken = self.speech.length_in(span)
        if len(window.languages) > 1:
            window.language = choose_language(window.languages, spoken, self.previous_language)
        return window

    def _by_language(self, span: Span, window: Window) -> list[tuple[Span, str]]:
        """The span in parts of one language, or [] if it is all in one."""

        def roughly(part: Span) -> dict[str, float]:
            return window.languages_between(*((at - span.begin) / SAMPLE_RATE for at in part))

        def exactly(part: Span) -> dict[str, float]:
            return self._window(part, self.whisper.window_sizes(part.length)[0]).languages

        runs = language_runs(self.speech.utterances(span, clear=True), window.language, roughly, exactly)
        cuts = [(one.end + other.begin) // 2 for (one, _), (other, _) in pairwise(runs)]
        edges = pairwise([span.begin, *cuts, span.end])
        return [(Span(*edge), language) for edge, (_, language) in zip(edges, runs, strict=False)]

    def _decode_short(self, span: Span, window: Window) -> DecodingResult | None:
        """The result, if it is English and Whisper is sure of it."""
        is_english = window.language == "en" and window.languages["en"] >= _MIN_LANGUAGE_PROB
        # A doubtful short window gives the right words more often than the right times.
        is_strict = self.timed or not self._is_clear(span)
        if not is_english or (is_strict and window.no_speech_prob > _MAX_NO_SPEECH_PROB):
            return None
        rng = generator(self.seed, "whisper", span.begin)
        result = window.decode(self.options.temperature, rng, _repeats)
        window.draft = result.tokens
        least = _MIN_AVG_LOGPROB if is_strict else _MIN_SHORT_AVG_LOGPROB
        is_likely = result.ended and result.avg_logprob >= least
        if not is_likely or not self._is_speech(span, window, result):
            return None
        if result.avg_logprob >= _MIN_AVG_LOGPROB:
            return result
        best = None if self.options.temperature else self._searched(window, result)
        return best if best and best.ended and not _repeats(best) else None

    def _decode_full(self, span: Span, window: Window) -> DecodingResult | None:
        """The best result, or None if nobody speaks."""
        temperature, rng = self.options.temperature, generator(self.seed, "whisper", span.begin)
        if self._is_clear(span):
            result = window.decode(temperature, rng)
        else:  # On music Whisper may ramble until the limit.
            result = window.decode(temperature, rng, functools.partial(_is_hopeless, window))
        if not self._is_speech(span, window, result):
            return None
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
        """A beam search's result, where that is likely to be better. It takes twice as long."""
        if len(result.tokens) <= _WORD_TOKENS:
            return None
        if result.avg_logprob < _MIN_AVG_LOGPROB:
            return window.beam_search()
        # Token by token, a number comes out in pieces, as "5-00". Only here is the text before it given as
        # context: where Whisper is unsure, it would copy that text.
        tokenizer = self.whisper.tokenizer
        if not _SPLIT_NUMBER.search(tokenizer.text(result.tokens)):
            return None
        context = self.previous_tokens if window.language == self.previous_language else ()
        return window.beam_search(tokenizer.prompt_tokens(tokenizer.text(context[-CONTEXT_TOKENS:])))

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


def _is_hopeless(window: Window, result: DecodingResult) -> bool:
    return len(result.tokens) >= 8 and window.no_speech_prob - result.avg_logprob > 1.25 * _MAX_DOUBT


def _looped(result: DecodingResult) -> int:
    """How many tokens at the end are a loop. People repeat words too, so only an endless one counts."""
    return 0 if result.ended else repeating_tail(result.tokens)
