"""Audio encoders: from samples to embeddings, [tokens, depth, hidden] on the host."""

import hashlib
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from tutti_runtime.backends import Backend
from tutti_runtime.checkpoints.reader import Checkpoint
from tutti_thinker.media import SAMPLE_RATE
from tutti_thinker.media.encoder_loader import load_encoder

_HOP, _FFT = 160, 400
# In powers of ten.
_DYNAMIC_RANGE = 8
# The transform and the resampler both read ahead, so a clip's last frames change as it grows.
_EDGE_FRAMES = 3
# Anything shorter would leave no token after the encoder's strides.
_MIN_SAMPLES = SAMPLE_RATE // 10
_CHUNK_FRAMES = 3000


class AudioEncoderProtocol(Protocol):
    @property
    def tokens_per_second(self) -> float: ...

    def __call__(self, samples: NDArray[np.float32]) -> Iterator[Tensor]:
        """The embeddings, chunk by chunk."""


class Window(NamedTuple):
    # Windows with equal keys have equal embeddings.
    key: bytes
    # [mels, frames]
    mel: Tensor
    # Its place in the clip.
    number: int


class AudioEncoder:
    """An encoder whose attention stays within windows of a few seconds, so that each can be encoded alone."""

    def __init__(
        self,
        kind: Any,
        config: dict[str, Any],
        checkpoint: Checkpoint,
        name: str,
        backend: Backend,
        *,
        tokens_per_second: float,
        pads_with_silence: bool,
    ) -> None:
        from transformers import WhisperFeatureExtractor  # Slow to import, and not every thinker hears.

        self.tokens_per_second = tokens_per_second
        self._pads_with_silence = pads_with_silence
        self._backend = backend
        self._module = load_encoder(kind, config, checkpoint, name, backend)
        sizes = self._module.config
        self._filters = torch.from_numpy(WhisperFeatureExtractor(sizes.num_mel_bins).mel_filters.T).float()
        self._convolved_frames: int = 2 * sizes.n_window
        self._window: int = getattr(sizes, "n_window_infer", self._convolved_frames)

    def __call__(self, samples: NDArray[np.float32]) -> Iterator[Tensor]:
        return self.encode(self.windows(samples))

    def whole_windows(self, seconds: float) -> int:
        """How many windows of a clip of this length have frames that more sound would not reach into."""
        return max(0, int(seconds * SAMPLE_RATE / _HOP) - _EDGE_FRAMES) // self._window

    def windows(self, samples: NDArray[np.float32]) -> list[Window]:
        """Whisper's log-mel features, cut where no attention crosses."""
        samples = np.pad(samples, (0, max(0, _MIN_SAMPLES - len(samples))))
        frames = len(samples) // _HOP
        if self._pads_with_silence:
            # The authors pad to 300 s and mask. That changes only the frames that overlap the audio.
            frames, samples = math.ceil(len(samples) / _HOP), np.pad(samples, (0, 5 * _HOP))
        padded, step = torch.from_numpy(np.pad(samples, _FFT // 2, "reflect")), self._window * _HOP
        padded = padded[: (len(samples) // _HOP - 1) * _HOP + _FFT]
        # Each window has a transform of its own, so that its bits do not depend on the clip's length.
        starts = range(0, len(padded) - _FFT + 1, step)
        logs = [self._log_mel(padded[start : start + step - _HOP + _FFT]) for start in starts]
        # This floor ties all windows to the loudest. If that changes, so do their keys.
        floor = max(float(log.max()) for log in logs) - _DYNAMIC_RANGE
        kept = (log[:, : frames - at] for log, at in zip(logs, range(0, frames, self._window), strict=False))
        mels = (((log.clamp(min=floor) + 4) / 4).contiguous() for log in kept)
        return [Window(hashlib.sha256(mel.numpy().data).digest(), mel, n) for n, mel in enumerate(mels)]

    def encode(self, windows: Sequence[Window]) -> Iterator[Tensor]:
        """The embeddings of neighbouring windows, chunk by chunk."""
        count, place = math.ceil(_CHUNK_FRAMES / self._window), self._backend.place
        for first in range(0, len(windows), count):
            mel = place(torch.cat([window.mel for window in windows[first : first + count]], dim=1))
            lengths, padding = place(torch.tensor([mel.shape[1]])), {}
            if windows[first].number and (missing := self._convolved_frames - mel.shape[1]) > 0:
                # With the whole clip, its short end is padded, and the convolutions see that padding.
                padding = {"padded_feature": F.pad(mel, (0, missing))[None], "chunk_lengths": lengths}
            yield self._module(mel, feature_lens=lengths, **padding).last_hidden_state[:, None].cpu()

    def _log_mel(self, samples: Tensor) -> Tensor:
        spectrum = torch.stft(
            samples, _FFT, _HOP, window=torch.hann_window(_FFT), center=False, return_complex=True
        )
        return (self._filters @ spectrum.abs().square()).clamp(min=1e-10).log10()
