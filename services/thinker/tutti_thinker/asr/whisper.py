"""Speech to text with Whisper: which windows a recording is heard in, and which readings are believed."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import numpy as np
import torch
from transformers.models.whisper.feature_extraction_whisper import WhisperFeatureExtractor

from tutti.errors import SetupError, quoted
from tutti.hub import ModelFiles
from tutti.seeds import generator
from tutti_runtime.backends.base import Backend
from tutti_runtime.checkpoints.reader import Checkpoint
from tutti_runtime.media.audio import Samples
from tutti_runtime.media.cancel import CancelledError
from tutti_thinker.asr.pauses import has_sound, loud_span, quietest
from tutti_thinker.asr.whisper_decode import Reading, Task, Window, repeating_tail
from tutti_thinker.asr.whisper_model import WhisperModel
from tutti_thinker.asr.whisper_tokenizer import Vocabulary
from tutti_thinker.media import RATE

_FULL_WINDOW = 30 * RATE
# The encoder's time grows with its window, but under 8 s Whisper starts to mishear and to repeat itself.
_SHORT_WINDOWS = (8 * RATE, 10 * RATE, 15 * RATE, 20 * RATE)
# Whisper knows that the speech is over from the silence after it.
_SHORT_WINDOW_MARGIN = 2 * RATE
# A long recording is cut at the best pause in this last part of each window.
_CUT_RANGE = 8 * RATE

# A short window is believed only within all three of these.
_SURE_LOGPROB = -0.3
_SURE_LANGUAGE = 0.5
_SURE_NO_SPEECH = 0.4
# Past this doubt, which is the chance of no speech less the mean log-probability, the words are invented.
# OpenAI's two separate limits (0.6 and -1) let "Thank you." through on noise.
_MAX_DOUBT = 1.5
# Added to the temperature for each further try at a window that loops.
_WARMER = (0.0, 0.4, 0.8)
_UNSPACED_LANGUAGES = frozenset({"zh", "yue", "ja", "th", "lo", "my", "km", "bo"})


@dataclass(frozen=True)
class Heard:
    """A stretch of a transcript. Times are seconds from the start of the recording."""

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
            self._vocabulary = Vocabulary(files, config)
            self._model = WhisperModel(config, Checkpoint(files), backend)
        except KeyError as error:
            raise SetupError(f"The files of {name} lack the setting {error}. Download it again.") from error
        self._extractor = WhisperFeatureExtractor(feature_size=config["num_mel_bins"])
        backend.release_spare_memory()
        # The first pass over each shape is slow, and most questions use this one.
        self._window(np.zeros(RATE, np.float32), _SHORT_WINDOWS[0], Task("", [], False, lambda: False))

    def check(self, language: str) -> str:
        """Whisper's code for a language given as "en", "en-US" or "English". Refuses an unknown one."""
        return self._vocabulary.language_code(language)

    def transcribe(
        self,
        samples: Samples,
        *,
        language: str = "",
        prompt: str = "",
        temperature: float = 0.0,
        seed: int = 0,
        timestamps: bool = False,
        cancelled: Callable[[], bool] = lambda: False,
    ) -> Iterator[Heard]:
        """Hears mono 16 kHz samples, a window at a time. Once `cancelled` is true, it just ends."""
        # In a longer recording Whisper may stop before the end of a window, and timestamps show where.
        timed = timestamps or len(samples) > _SHORT_WINDOWS[-1]
        task = Task(self.check(language), self._vocabulary.context(prompt), timed, cancelled)
        first = True
        try:
            for segments in self._hear_all(samples, task, temperature, seed):
                for segment in segments if timestamps else [_merged(segments)]:
                    yield replace(segment, text=segment.text.lstrip()) if first else segment
                    first = False
        except CancelledError:
            return

    def _hear_all(self, samples: Samples, task: Task, temperature: float, seed: int) -> Iterator[list[Heard]]:
        """The segments of each window that has any. Windows meet in pauses and never overlap."""
        begin = 0
        while begin < len(samples):
            end = len(samples)
            if end - begin > _FULL_WINDOW:
                end = quietest(samples, begin + _FULL_WINDOW - _CUT_RANGE, begin + _FULL_WINDOW)
            sound = samples[begin:end]
            if heard := self._hear(sound, task, temperature, generator(seed, "whisper", begin)):
                code, reading = heard
                segments, used = self._segments(reading, code, sound)
                if segments:
                    task = replace(task, language=code)
                    yield [_moved(segment, begin / RATE) for segment in segments]
                end = begin + used
            begin = end

    def _hear(
        self, sound: Samples, task: Task, temperature: float, draws: np.random.Generator
    ) -> tuple[str, Reading] | None:
        """The language and the words of up to one full window, or None if nobody speaks."""
        if not has_sound(sound):
            return None
        if size := next((x for x in self._short_windows if len(sound) + _SHORT_WINDOW_MARGIN <= x), 0):
            window = self._window(sound, size, task)
            if window.language_chance >= _SURE_LANGUAGE and window.no_speech <= _SURE_NO_SPEECH:
                reading = window.read(temperature, draws, stop_at_repeat=True)
                if reading.ended and reading.mean_logprob >= _SURE_LOGPROB:
                    return window.language, reading
        window = self._window(sound, _FULL_WINDOW, task)
        believed = self._read_in_full(window, temperature, draws)
        return None if believed is None else (window.language, believed)

    def _window(self, sound: Samples, size: int, task: Task) -> Window:
        features = self._extractor(sound, sampling_rate=RATE, max_length=size)["input_features"][0]
        return Window(self._model, self._vocabulary, torch.from_numpy(features), sound, task)

    def _read_in_full(self, window: Window, temperature: float, draws: np.random.Generator) -> Reading | None:
        """People repeat themselves too, so here a loop is only a repetition that never ends."""
        for warmer in _WARMER:
            reading = window.read(temperature + warmer, draws)
            words = [i for i, token in enumerate(reading.tokens) if token < self._vocabulary.end]
            looped = 0 if reading.ended else repeating_tail(self._vocabulary.words(reading.tokens))
            doubt = window.no_speech - reading.mean_logprob
            if window.no_speech > _SURE_NO_SPEECH and (looped or doubt > _MAX_DOUBT):
                return None
            if not looped:
                return reading
        return replace(reading, tokens=reading.tokens[: words[-looped]])

    def _segments(self, reading: Reading, language: str, sound: Samples) -> tuple[list[Heard], int]:
        """A reading's segments, and how many of the samples they account for."""
        vocabulary, seconds = self._vocabulary, len(sound) / RATE
        segments: list[Heard] = []
        start, words = 0.0, []
        for token in reading.tokens:
            if token < vocabulary.first_timestamp:
                words.append(token)
                continue
            time = min(vocabulary.seconds(token), seconds)
            segments.append(Heard(start, time, vocabulary.text(words), language))
            start, words = time, []
        segments = [segment for segment in segments if segment.text.strip()]
        stopped_early = not words or not reading.ended
        if segments and stopped_early and (rest := _unheard_from(sound, segments[-1].end)):
            return [*segments[:-1], replace(segments[-1], end=rest / RATE)], rest
        if (text := vocabulary.text(words)).strip():
            segments.append(Heard(start, seconds, text, language))
        return segments, len(sound)


def _unheard_from(sound: Samples, seconds: float) -> int:
    """Where to go on if there is still sound well after the last word that was written, or else 0."""
    position, slack = round(seconds * RATE), RATE // 2
    if position <= slack or loud_span(sound)[1] < position + 2 * slack:
        return 0
    return quietest(sound, position - slack, position + slack)


def _moved(segment: Heard, seconds: float) -> Heard:
    """The segment as part of the whole transcript."""
    text = segment.text.rstrip()
    if segment.language not in _UNSPACED_LANGUAGES:
        text = f" {text.lstrip()}"
    return Heard(round(segment.start + seconds, 3), round(segment.end + seconds, 3), text, segment.language)


def _merged(segments: list[Heard]) -> Heard:
    return replace(segments[0], end=segments[-1].end, text="".join(segment.text for segment in segments))
