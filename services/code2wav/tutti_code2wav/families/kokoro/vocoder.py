"""Kokoro's second half: a phrase's frames in, its samples out."""

from collections.abc import Callable, Iterator

import onnx
import torch
import torch.nn.functional as F
from torch import Tensor

from tutti.catalogue import Model
from tutti.settings import StageSettings
from tutti.v1.code2wav_pb2 import VocodeStart
from tutti.v1.stage_pb2 import StageInfo
from tutti_code2wav.families.kokoro.decoder import SPECTRA_PER_FRAME, Decoder, Phrase, Weights
from tutti_code2wav.family import Chunk, VocoderFamily, VocoderStream
from tutti_code2wav.streaming.windows import Window, Windows
from tutti_runtime.backends import Backend
from tutti_runtime.checkpoints.onnx_session import open_session
from tutti_runtime.families.kokoro import graph

# The lengths that a phrase is padded to where the back end has fixed shapes. The last is 32 s, which is
# more than the talker puts in a segment. A longer one is decoded in parts.
_SIZES = (64, 128, 256, 512, 1280)
_WIDTHS = [spec.width for spec in graph.FRAME]
_WINDOW, _HOP = 20, graph.SAMPLES_PER_FRAME // SPECTRA_PER_FRAME


class _Stream(VocoderStream[Tensor]):
    sample_rate = graph.SAMPLE_RATE

    def __init__(self) -> None:
        self._windows = Windows(_SIZES[-1:])

    def push(self, tensors: dict[str, Tensor]) -> Iterator[Chunk[Tensor]]:
        rows = torch.cat([tensors[spec.name].float() for spec in graph.FRAME], 1)
        return map(_chunk, self._windows.push(rows))

    def end_segment(self) -> Iterator[Chunk[Tensor]]:
        return map(_chunk, self._windows.end_segment())


def _chunk(window: Window) -> Chunk[Tensor]:
    played = int(window.rows[:, -1].count_nonzero())
    return Chunk(window.rows, skippable_samples=played * graph.SAMPLES_PER_FRAME)


class KokoroVocoder(VocoderFamily[Tensor]):
    def __init__(self, model: Model, backend: Backend, settings: StageSettings) -> None:
        self._backend = backend
        with graph.reading(model) as whole:
            weights = Weights(whole.graph, backend)
            self._decoder = Decoder(weights)
            self._inverse_basis = weights.named("generator.stft.istft.stft.inverse_basis")[:, 0]
            self._window_sum = weights.named("generator.stft.istft.stft.window_sum")
            # The harmonic source stays in ONNX Runtime. The phases of its near-empty bins come from rounding,
            # so any other implementation gives the decoder a different input.
            pitch = {graph.PITCH_VALUE: onnx.TensorProto.FLOAT}
            self._source = open_session(whole, pitch, [graph.EXCITATION_VALUE], threads=1)
        self._run: Callable[..., Tensor] = backend.capture(self._spectra)
        self.info = StageInfo(
            family=graph.FAMILY,
            dtype=backend.convolution_precision,
            takes=graph.FRAME,
            sample_rate=graph.SAMPLE_RATE,
            # A phrase has thousands of positions, so a batch would add only padding.
            max_num_seqs=1,
        )

    def open(self, start: VocodeStart) -> VocoderStream[Tensor]:
        return _Stream()

    def decode(self, jobs: list[Tensor]) -> list[Tensor]:
        return [self._decode(rows) for rows in jobs]

    def warm_up_jobs(self, every_shape: bool) -> Iterator[Tensor]:
        # The largest first, so that the graphs of the others fit in its memory.
        return (torch.ones(size, sum(_WIDTHS)) for size in (reversed(_SIZES) if every_shape else [24]))

    def _decode(self, rows: Tensor) -> Tensor:
        phonemes, pitch, energy, style, played = rows.split(_WIDTHS, 1)
        (excitation,) = self._source.run(None, {graph.PITCH_VALUE: pitch.reshape(1, -1).numpy()})
        inputs = [phonemes, self._decoder.prosody(pitch, energy), torch.from_numpy(excitation[0]).T]
        place, padding = self._backend.place, None
        if self._backend.fixed_shapes:
            extra = next(size for size in _SIZES if size >= len(rows)) - len(rows)
            inputs = [
                F.pad(x, (0, 0, 0, extra * rate))
                for x, rate in zip(inputs, (1, 1, SPECTRA_PER_FRAME), strict=True)
            ]
            padding = place(torch.tensor([extra]))
        spectra = self._run(*(place(x[None].contiguous()) for x in inputs), place(style[:1]), padding)
        samples = self._inverse_stft(spectra[0].cpu().float()[: len(rows) * SPECTRA_PER_FRAME + 1])
        return samples.view(len(rows), -1)[played[:, 0] != 0].flatten()

    def _spectra(
        self, phonemes: Tensor, prosody: Tensor, excitation: Tensor, style: Tensor, padding: Tensor | None
    ) -> Tensor:
        return self._decoder(phonemes, prosody, excitation, Phrase(style, phonemes.shape[1], padding))

    def _inverse_stft(self, spectra: Tensor) -> Tensor:
        """As the graph has it: only the first window is divided by the sum of the windows."""
        log_magnitude, angle = spectra.chunk(2, 1)
        magnitude, phase = log_magnitude.exp(), angle.sin()
        windows = torch.cat((magnitude * phase.cos(), magnitude * phase.sin()), 1) @ self._inverse_basis
        length = (len(windows) - 1) * _HOP + _WINDOW
        samples = F.fold(windows.T, (1, length), (1, _WINDOW), stride=_HOP).flatten()
        half = _WINDOW // 2
        samples[half:_WINDOW] /= self._window_sum[half:]
        return samples[half:-half] * (_WINDOW / _HOP)
