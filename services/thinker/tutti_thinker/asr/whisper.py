"""Speech to text with Whisper: takes a recording in windows that the VAD chooses, and checks each result.

Every sample belongs to one window, and windows meet in pauses. So no word is lost or doubled at a seam.
"""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from tutti.errors import SetupError, quoted
from tutti.hub import ModelFiles
from tutti.v1.prompt_pb2 import Recording, Segment
from tutti.v1.thinker_pb2 import PartialTranscript
from tutti_runtime.backends.base import Backend
from tutti_runtime.checkpoints.reader import Checkpoint
from tutti_runtime.media.audio import Samples
from tutti_runtime.media.cancel import Cancelled, never
from tutti_thinker.asr.job import FULL_WINDOW, Job
from tutti_thinker.asr.model.log_mel import LogMel
from tutti_thinker.asr.model.network import WhisperModel
from tutti_thinker.asr.model.tokenizer import WhisperTokenizer
from tutti_thinker.asr.segments import segments_of
from tutti_thinker.asr.speech import Span, Speech
from tutti_thinker.asr.window import (
    FRAME_RATE,
    DecodingOptions,
    Window,
)
from tutti_thinker.media import SAMPLE_RATE

# So much of the silence after the audio is encoded row by row, and the rest is condensed.
_MARGIN = SAMPLE_RATE // 2
_ROW = SAMPLE_RATE // FRAME_RATE
# Windows are decoded together until they are this long, or their keys and values could take this much memory.
_BATCH_LENGTH, _BATCH_BYTES = 90 * SAMPLE_RATE, 256 << 20
# With this much sound after a window, its end is where it will be in the whole recording.
_SETTLING_MARGIN = 2 * SAMPLE_RATE


class Whisper:
    """Holds no request's state, so any number of threads may use one."""

    def __init__(self, name: str, backend: Backend, short_windows: bool = True) -> None:
        self._short_windows = short_windows
        # Whoever asks for full precision gets the full window, except for a short recording in English.
        self.is_exact = backend.settings.quantization == "none" or backend.settings.dtype == "float32"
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
        window_bytes = 8 * config["decoder_layers"] * config["max_source_positions"] * config["d_model"]
        self._batch_windows = max(1, _BATCH_BYTES // window_bytes)
        self._log_mel = LogMel(config["num_mel_bins"])
        backend.release_spare_memory()
        # The first pass is slow.
        silence = np.zeros(SAMPLE_RATE, np.float32)
        self.window(silence, SAMPLE_RATE + _MARGIN, DecodingOptions())
        Speech(silence).next_window(0)

    def transcribe(
        self, samples: Samples, request: Recording, cancelled: Cancelled = never
    ) -> Iterator[Segment]:
        """Transcribes mono 16 kHz samples, a window at a time. `request` gives only the options."""
        job = self._job(samples, request, cancelled)
        is_first = not job.previous_language
        for spans in _batches(job.speech, self._batch_windows):
            started = job.start_together(spans) if len(spans) > 1 else {}
            for span in spans:
                for heard in job.hear(span, started.pop(span, None)):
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

    def _job(self, samples: Samples, request: Recording, cancelled: Cancelled) -> Job:
        tokenizer = self.tokenizer
        language, prompt = tokenizer.language_code(request.language), tokenizer.prompt_tokens(request.prompt)
        draft = tokenizer.text_tokens(request.draft)
        options = DecodingOptions(language, prompt, request.translate, request.temperature, cancelled, draft)
        timed = request.timestamps or request.word_timestamps
        previous = (
            tokenizer.language_code(request.previous_language),
            tokenizer.text_tokens(request.previous_text),
        )
        return Job(self, Speech(samples, cancelled), options, request.seed, timed, *previous)

    def window_sizes(self, length: int) -> list[int]:
        """The windows to try for so many samples: one whose silence is condensed, then the full one."""
        size = length + _MARGIN + -length % _ROW
        return [size, FULL_WINDOW] if self._short_windows and size < FULL_WINDOW else [FULL_WINDOW]

    def window(self, audio: Samples, size: int, options: DecodingOptions, lead: int = 0) -> Window:
        """`lead` samples of silence go before the audio. The silence after `size` is condensed."""
        features, seconds = self._log_mel(np.pad(audio, (lead, 0)), size), len(audio) / SAMPLE_RATE
        return Window(self._model, self.tokenizer, features, seconds, options, lead / SAMPLE_RATE)


def _batches(speech: Speech, size: int) -> Iterator[list[Span]]:
    """The windows that have sound. The first comes alone, so that its text need not wait for others."""
    span, batch, most = Span(0, 0), list[Span](), 1
    while span.end < len(speech.samples):
        span = speech.next_window(span.end)
        batch += [span] if speech.has_sound(span) else []
        if len(batch) == most or sum(each.length for each in batch) >= _BATCH_LENGTH:
            speech.read_ahead(span.end + _BATCH_LENGTH + 2 * FULL_WINDOW)
            yield batch
            batch, most = [], size
    yield batch
