"""Speech to text with Whisper: splits a recording into windows, and retries those with a poor result."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
import torch
from numpy.random import Generator
from transformers.models.whisper.feature_extraction_whisper import WhisperFeatureExtractor

from tutti.errors import SetupError, quoted
from tutti.hub import ModelFiles
from tutti.seeds import generator
from tutti.v1.prompt_pb2 import Recording
from tutti_runtime.backends.base import Backend
from tutti_runtime.checkpoints.reader import Checkpoint
from tutti_runtime.media.audio import Samples
from tutti_runtime.media.cancel import Cancelled, never
from tutti_thinker.asr.pauses import loud_span, quietest
from tutti_thinker.asr.whisper_decode import DecodingOptions, DecodingResult, Window, repeating_tail
from tutti_thinker.asr.whisper_model import WhisperModel
from tutti_thinker.asr.whisper_tokenizer import WhisperTokenizer
from tutti_thinker.media import SAMPLE_RATE

_FULL_WINDOW = 30 * SAMPLE_RATE
# The encoder's time grows with its window, but under 8 s Whisper makes more errors and repeats itself.
_SHORT_WINDOWS = (8 * SAMPLE_RATE, 10 * SAMPLE_RATE, 15 * SAMPLE_RATE, 20 * SAMPLE_RATE)
# Whisper knows that the speech is over from the silence after it.
_SHORT_WINDOW_MARGIN = 2 * SAMPLE_RATE
# A long recording is cut at the best pause in this last part of each window.
_CUT_RANGE = 8 * SAMPLE_RATE

# A short window's result must pass all three thresholds. Otherwise the full window is used.
_MIN_AVG_LOGPROB = -0.3
_MIN_LANGUAGE_PROB = 0.5
_MAX_NO_SPEECH_PROB = 0.4
# The score is the no-speech probability minus the average log probability. Above this, the text is dropped.
# OpenAI's two separate limits (0.6 and -1) let "Thank you." through on noise.
_MAX_HALLUCINATION_SCORE = 1.5
# Added to the temperature for each attempt at a window whose text is a repetition loop.
_TEMPERATURE_INCREMENTS = (0.0, 0.4, 0.8)
_UNSPACED_LANGUAGES = frozenset({"zh", "yue", "ja", "th", "lo", "my", "km", "bo"})


@dataclass(frozen=True)
class Segment:
    """A part of a transcript. Times are seconds from the start of the recording."""

    start: float
    end: float
    text: str
    language: str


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
        self._extractor = WhisperFeatureExtractor(feature_size=config["num_mel_bins"])
        backend.release_spare_memory()
        # The first pass over each shape is slow, and most questions use this one.
        self._window(np.zeros(SAMPLE_RATE, np.float32), _SHORT_WINDOWS[0], DecodingOptions())

    def transcribe(
        self, samples: Samples, request: Recording, cancelled: Cancelled = never
    ) -> Iterator[Segment]:
        """Transcribes mono 16 kHz samples, a window at a time. `request` gives only the options."""
        # In a longer recording Whisper may stop before the end of a window, and timestamps show where.
        timed = request.timestamps or len(samples) > _SHORT_WINDOWS[-1]
        language = self.tokenizer.language_code(request.language)
        prompt_tokens = self.tokenizer.prompt_tokens(request.prompt)
        options = DecodingOptions(language, prompt_tokens, timed, request.temperature, cancelled)
        first = True
        for segments in self._transcribe_windows(samples, options, request.seed):
            for segment in segments if request.timestamps else [_merged(segments)]:
                yield replace(segment, text=segment.text.lstrip()) if first else segment
                first = False

    def _transcribe_windows(
        self, samples: Samples, options: DecodingOptions, seed: int
    ) -> Iterator[list[Segment]]:
        """The segments of each window that has any. Windows meet in pauses and never overlap."""
        begin = 0
        while begin < len(samples):
            end = len(samples)
            if end - begin > _FULL_WINDOW:
                end = quietest(samples, begin + _FULL_WINDOW - _CUT_RANGE, begin + _FULL_WINDOW)
            audio = samples[begin:end]
            if result := self._transcribe_window(audio, options, generator(seed, "whisper", begin)):
                segments, used = self._segments(result, audio)
                if segments:
                    options = replace(options, language=result.language)
                    yield [_shifted(segment, begin / SAMPLE_RATE) for segment in segments]
                end = begin + used
            begin = end

    def _transcribe_window(
        self, audio: Samples, options: DecodingOptions, rng: Generator
    ) -> DecodingResult | None:
        """The tokens of up to one full window, or None if nobody speaks."""
        if loud_span(audio) == (0, 0):
            return None
        if size := next((x for x in self._short_windows if len(audio) + _SHORT_WINDOW_MARGIN <= x), 0):
            window = self._window(audio, size, options)
            if window.language_prob >= _MIN_LANGUAGE_PROB and window.no_speech_prob <= _MAX_NO_SPEECH_PROB:
                result = window.decode(options.temperature, rng, stop_at_repeat=True)
                if result.ended and result.avg_logprob >= _MIN_AVG_LOGPROB:
                    return result
        window = self._window(audio, _FULL_WINDOW, options)
        return self._decode_with_fallback(window, options.temperature, rng)

    def _window(self, audio: Samples, size: int, options: DecodingOptions) -> Window:
        features = self._extractor(audio, sampling_rate=SAMPLE_RATE, max_length=size)["input_features"][0]
        return Window(self._model, self.tokenizer, torch.from_numpy(features), audio, options)

    def _decode_with_fallback(
        self, window: Window, temperature: float, rng: Generator
    ) -> DecodingResult | None:
        """Retries a loop at a higher temperature. People repeat words too, so only an endless one counts."""
        for increment in _TEMPERATURE_INCREMENTS:
            result = window.decode(temperature + increment, rng)
            words = [i for i, token in enumerate(result.tokens) if token < self.tokenizer.end]
            looped = 0 if result.ended else repeating_tail(self.tokenizer.text_tokens(result.tokens))
            score = window.no_speech_prob - result.avg_logprob
            if window.no_speech_prob > _MAX_NO_SPEECH_PROB and (looped or score > _MAX_HALLUCINATION_SCORE):
                return None
            if not looped:
                return result
        return replace(result, tokens=result.tokens[: words[-looped]])

    def _segments(self, result: DecodingResult, audio: Samples) -> tuple[list[Segment], int]:
        """The result's segments, and how many of the samples they cover."""
        tokenizer, seconds = self.tokenizer, len(audio) / SAMPLE_RATE
        segments: list[Segment] = []
        start, words = 0.0, []
        for token in result.tokens:
            if token < tokenizer.first_timestamp:
                words.append(token)
                continue
            time = min(tokenizer.seconds(token), seconds)
            segments.append(Segment(start, time, tokenizer.text(words), result.language))
            start, words = time, []
        segments = [segment for segment in segments if segment.text.strip()]
        stopped_early = not words or not result.ended
        if segments and stopped_early and (rest := _resume_position(audio, segments[-1].end)):
            return [*segments[:-1], replace(segments[-1], end=rest / SAMPLE_RATE)], rest
        if (text := tokenizer.text(words)).strip():
            segments.append(Segment(start, seconds, text, result.language))
        return segments, len(audio)


def _resume_position(audio: Samples, seconds: float) -> int:
    """Where to resume if there is still sound well after the last transcribed word, or else 0."""
    position, slack = round(seconds * SAMPLE_RATE), SAMPLE_RATE // 2
    if position <= slack or loud_span(audio)[1] < position + 2 * slack:
        return 0
    return quietest(audio, position - slack, position + slack)


def _shifted(segment: Segment, seconds: float) -> Segment:
    """The segment with its times and leading space as they are in the whole transcript."""
    text = segment.text.rstrip()
    if segment.language not in _UNSPACED_LANGUAGES:
        text = f" {text.lstrip()}"
    return Segment(round(segment.start + seconds, 3), round(segment.end + seconds, 3), text, segment.language)


def _merged(segments: list[Segment]) -> Segment:
    return replace(segments[0], end=segments[-1].end, text="".join(segment.text for segment in segments))
