"""Piper's second half: the waveform decoder, rebuilt in torch from the voice's graph."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from tutti.catalogue import Model
from tutti.settings import StageSettings
from tutti.v1.code2wav_pb2 import VocodeStart
from tutti.v1.stage_pb2 import StageInfo
from tutti_code2wav.families.piper.onnx_steps import read_steps
from tutti_code2wav.family import Chunk, VocoderFamily, VocoderStream
from tutti_code2wav.layers.conv_decoder import ConvDecoder
from tutti_code2wav.streaming.windows import Window, Windows
from tutti_runtime.backends import Backend
from tutti_runtime.checkpoints.onnx_graph import UnsupportedGraphError
from tutti_runtime.families.piper.voice import LATENT, SPEAKER_INPUT, Voice, latent_spec, served_voices

# Latent frames in each chunk. At 22,050 Hz the first is 0.37 s, enough to last until the next under load.
# A chunk cannot be interrupted, so the largest sets how long a new request may wait.
_SIZES = (32, 48, 80)


@dataclass(frozen=True)
class _Speaker:
    decoder: ConvDecoder
    number: int
    sample_rate: int


_Job = tuple[_Speaker, Window]


class _Stream(VocoderStream[_Job]):
    def __init__(self, speaker: _Speaker) -> None:
        self.sample_rate = speaker.sample_rate
        self._speaker = speaker
        self._windows = Windows(_SIZES, before=speaker.decoder.margin, after=speaker.decoder.margin)

    def push(self, tensors: dict[str, Tensor]) -> Iterator[Chunk[_Job]]:
        return map(self._chunk, self._windows.push(tensors[LATENT]))

    def end_segment(self) -> Iterator[Chunk[_Job]]:
        return map(self._chunk, self._windows.end_segment())

    def _chunk(self, window: Window) -> Chunk[_Job]:
        decoder = self._speaker.decoder
        samples = (window.stop - window.start) * decoder.samples_per_row
        return Chunk(
            (self._speaker, window), group=(decoder, decoder.group_of(window)), skippable_samples=samples
        )


class PiperVocoder(VocoderFamily[_Job]):
    def __init__(self, model: Model, backend: Backend, settings: StageSettings) -> None:
        self._voices = served_voices(model, settings.voice)
        self._speakers: dict[str, _Speaker] = {}
        widths = []
        for voice in self._voices:
            decoder, width = _load(voice, backend)
            widths.append(width)
            for name, number in voice.speakers.items():
                self._speakers[name] = _Speaker(decoder, number, voice.sample_rate)
        self.info = StageInfo(
            dtype=backend.convolution_precision,
            takes=[latent_spec(widths)],
            voices=self._speakers,
            sample_rate=self._voices[0].sample_rate,
        )

    def open(self, start: VocodeStart) -> VocoderStream[_Job]:
        return _Stream(self._speakers[start.voice])

    def decode(self, jobs: list[_Job]) -> list[Tensor]:
        speakers, windows = zip(*jobs, strict=True)
        decoder: ConvDecoder = speakers[0].decoder
        return decoder.decode(windows, [speaker.number for speaker in speakers])

    def warm_up_jobs(self, every_shape: bool) -> Iterator[_Job]:
        """Nearly every request begins with a window of the first shape."""
        for voice in self._voices:
            speaker = self._speakers[voice.name]
            for stop in speaker.decoder.stops[: None if every_shape else 1]:
                frames = torch.zeros(stop + speaker.decoder.margin, self.info.takes[0].width)
                yield speaker, Window(frames, 0, stop)


def _load(voice: Voice, backend: Backend) -> tuple[ConvDecoder, int]:
    graph = voice.read_graph(lazy=True)
    all_speakers = {SPEAKER_INPUT: torch.arange(voice.speaker_count)}
    try:
        steps, fixed = read_steps(graph.model.graph, graph.latent, all_speakers, backend)
    except UnsupportedGraphError as error:
        raise voice.unsupported(str(error)) from error
    except IndexError as error:
        raise voice.unsupported("its graph has fewer speakers than its .onnx.json says") from error
    return ConvDecoder(graph.latent, steps, fixed, backend, _SIZES), graph.width
