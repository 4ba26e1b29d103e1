"""Kokoro's first half, in ONNX Runtime: text in; each frame's phoneme features, pitch and energy out."""

import asyncio
import itertools
import re
from collections.abc import Iterator, Sequence

import numpy as np
import onnx

from tutti.catalogue import Model
from tutti.errors import SetupError, TuttiError
from tutti.settings import StageSettings
from tutti.tensors import Array
from tutti.v1.stage_pb2 import SpeedRange, StageInfo
from tutti_runtime.backends import Backend
from tutti_runtime.checkpoints.onnx_session import open_session
from tutti_runtime.families.kokoro import graph
from tutti_talker.families.kokoro import phonemes
from tutti_talker.families.kokoro.voices import find_voices
from tutti_talker.tts.phrase_talker import Job, PhraseTalker, Segment
from tutti_talker.tts.word_times import Timing

_INPUTS = {
    "input_ids": onnx.TensorProto.INT64,
    "style": onnx.TensorProto.FLOAT,
    "speed": onnx.TensorProto.FLOAT,
}
_OUTPUTS = [graph.PHONEMES_VALUE, graph.PITCH_VALUE, graph.ENERGY_VALUE]
_BOUNDARY_ID = 0
# Enough of a frame's features to tell one phoneme from the next.
_TELLING_FEATURES = 16
# The voice sounds each phoneme about this much before the frames that the durations give it.
_LEAD_FRAMES = 3
# Durations are rounded to whole frames of 25 ms, so far from 1 the speech is not at the speed asked for.
_SPEEDS = SpeedRange(slowest=0.8, fastest=1.25)
# The vocoder decodes a segment at once, so a long one must follow enough speech to hide that wait.
_FIRST_PHONEMES, _FRAMES_FOR_ANOTHER_PHONEME = 60, 4
# The predicted log energy is about -9 in silence, and above 0 in speech.
_SILENT_ENERGY = -6
_ONSET_FRAMES, _CLAUSE_PAUSE_FRAMES, _SENTENCE_PAUSE_FRAMES = 2, 2, 12
# With the marks after them. A lone letter, as in "T恤", is part of a Chinese word.
_ENGLISH_WORDS = re.compile(r"([A-Za-zÀ-ÿ][ -~À-ÿ]*[A-Za-zÀ-ÿ][ -~]*)")


class KokoroTalker(PhraseTalker):
    name = "Kokoro"

    def __init__(self, model: Model, backend: Backend, settings: StageSettings) -> None:
        self._files = model.files()
        self._listed = {voice.name: voice for voice in find_voices(settings.voice, self._files)}
        default = next(iter(self._listed))
        # A broken file stops the start, and not a request.
        self._styles = {
            name: voice.read(self._files)
            for name, voice in self._listed.items()
            if voice.path or name == default
        }
        self._loaded: set[str] = set()
        self._vocabulary: dict[str, int] = self._files.read_json("tokenizer.json")["model"]["vocab"]
        with graph.reading(model) as whole:
            self._session = open_session(whole, _INPUTS, _OUTPUTS, backend.threads)
        languages = {name: voice.espeak_voice.partition("-")[0] for name, voice in self._listed.items()}
        british = {name: "en-GB" for name, voice in self._listed.items() if voice.espeak_voice == "en"}
        super().__init__(backend, languages | british)
        self._english = next((name for name, language in languages.items() if language == "en"), None)
        self._load(default)
        self.warm_up(default)
        self.info = StageInfo(
            family=graph.FAMILY,
            device="cpu",
            dtype="float32",
            gives=graph.FRAME,
            voices=self._listed,
            max_num_seqs=1,
            speeds=_SPEEDS,
        )

    def frame_rate(self, voice: str) -> float:
        return graph.SAMPLE_RATE / graph.SAMPLES_PER_FRAME

    async def load_voice(self, voice: str) -> None:
        if voice not in self._loaded:
            try:
                await asyncio.to_thread(self._load, voice)
            except SetupError as error:
                raise TuttiError(error.message, param="voice", code="voice_unavailable") from error

    def _load(self, voice: str) -> None:
        if voice not in self._styles:
            self._styles[voice] = self._listed[voice].read(self._files)
        if self._listed[voice].espeak_voice == phonemes.MANDARIN:
            phonemes.load_mandarin()
            if self._english:
                self._load(self._english)
        self._loaded.add(voice)

    def synthesize(self, job: Job) -> Iterator[Segment]:
        budget = _FIRST_PHONEMES + job.position // _FRAMES_FOR_ANOTHER_PHONEME
        parts = [
            (voice, part)
            for voice, text in self._by_voice(job)
            for part in phonemes.split(self.phonemize(voice, text), budget)
            if any(map(str.isalpha, part))
        ]
        for number, (voice, part) in enumerate(parts, 1):
            frames = self.encode([self._vocabulary[phoneme] for phoneme in part], voice, job.start.speed or 1)
            ends_sentence = job.phrase.ends_sentence and number == len(parts)
            frames[graph.PLAYED] = _played(frames[graph.ENERGY], ends_sentence)
            yield Segment(
                len(frames[graph.PITCH]), frames.copy, _timing(part, frames, self.frame_rate(voice))
            )

    def _by_voice(self, job: Job) -> list[tuple[str, str]]:
        """The Mandarin voices garble English words, so an English voice says even a single one."""
        is_mandarin = self._listed[job.voice].espeak_voice == phonemes.MANDARIN
        if not (is_mandarin and self._english and job.start.voice_follows_language):
            return [(job.voice, job.phrase.text)]
        voices = itertools.cycle((job.voice, self._voices.for_language("en", job.start.voice)))
        return list(zip(voices, _ENGLISH_WORDS.split(job.phrase.text), strict=False))

    def phonemize(self, voice: str, text: str) -> str:
        said = phonemes.phonemize(self._listed[voice].espeak_voice, text)
        return "".join(filter(self._vocabulary.__contains__, said))

    def encode(self, ids: Sequence[int], voice: str, speed: float) -> dict[str, Array]:
        styles = self._styles[voice]
        style = styles[min(len(ids), len(styles)) - 1][None]
        feed = {
            "input_ids": np.array([[_BOUNDARY_ID, *ids, _BOUNDARY_ID]], np.int64),
            "style": style,
            "speed": np.array([speed], np.float32),
        }
        features, pitch, energy = self._session.run(None, feed)
        return {
            graph.PHONEMES: features[0].T,
            graph.PITCH: pitch.reshape(-1, 2),
            graph.ENERGY: energy.reshape(-1, 2),
            graph.STYLE: style[:, : graph.STYLE_WIDTH].repeat(features.shape[2], axis=0),
        }


def _timing(part: str, frames: dict[str, Array], frame_rate: float) -> Timing:
    """A phoneme's features are repeated for each of its frames, so they change where the next begins."""
    features = frames[graph.PHONEMES][:, :_TELLING_FEATURES]
    starts = np.flatnonzero((features[1:] != features[:-1]).any(axis=1))
    played = frames[graph.PLAYED].cumsum() / frame_rate
    return Timing(part, played[np.maximum(starts - _LEAD_FRAMES, 0)], float(played[-1]))


def _played(energy: Array, ends_sentence: bool) -> Array:
    """The model puts up to a second of silence around each phrase, which would make a reply halting."""
    loud = np.flatnonzero(energy.max(axis=1) > _SILENT_ENERGY)
    played = np.zeros((len(energy), 1), np.float32)
    if len(loud):
        pause = _SENTENCE_PAUSE_FRAMES if ends_sentence else _CLAUSE_PAUSE_FRAMES
        played[max(loud[0] - _ONSET_FRAMES, 0) : loud[-1] + 1 + pause] = 1
    return played
