"""Audio encoders: from samples to embeddings, [tokens, depth, hidden] on the host."""

import math
from collections.abc import Iterator
from typing import Any, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from transformers import WhisperFeatureExtractor

from tutti_runtime.backends import Backend
from tutti_runtime.checkpoints.reader import Checkpoint
from tutti_thinker.media import SAMPLE_RATE
from tutti_thinker.media.encoder_loader import load_encoder

_HOP = 160
# Anything shorter would leave no token after the encoder's strides.
_MIN_SAMPLES = SAMPLE_RATE // 10
_CHUNK_FRAMES = 3000


class AudioEncoderProtocol(Protocol):
    @property
    def tokens_per_second(self) -> float: ...

    def __call__(self, samples: NDArray[np.float32]) -> Iterator[Tensor]:
        """The embeddings, chunk by chunk."""


class AudioEncoder:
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
        self.tokens_per_second = tokens_per_second
        self._pads_with_silence = pads_with_silence
        self._backend = backend
        self._module = load_encoder(kind, config, checkpoint, name, backend)
        sizes = self._module.config
        self._extractor = WhisperFeatureExtractor(feature_size=sizes.num_mel_bins)
        self._window = getattr(sizes, "n_window_infer", 2 * sizes.n_window)

    def __call__(self, samples: NDArray[np.float32]) -> Iterator[Tensor]:
        """No attention crosses a window, so a cut there changes nothing."""
        mel, place = self._mel(samples), self._backend.place
        step = self._window * math.ceil(_CHUNK_FRAMES / self._window)
        # The last chunk keeps a whole window, since a shorter one alone would be padded differently.
        for chunk in mel.tensor_split(list(range(step, mel.shape[1] - self._window, step)), dim=1):
            output = self._module(place(chunk), feature_lens=place(torch.tensor([chunk.shape[1]])))
            yield output.last_hidden_state[:, None].cpu()

    def _mel(self, samples: NDArray[np.float32]) -> Tensor:
        samples = np.pad(samples, (0, max(0, _MIN_SAMPLES - len(samples))))
        frames = len(samples) // _HOP
        if self._pads_with_silence:
            # The authors pad to 300 s and mask. That changes only the frames that overlap the audio.
            frames, samples = math.ceil(len(samples) / _HOP), np.pad(samples, (0, 5 * _HOP))
        found = self._extractor(
            samples, sampling_rate=SAMPLE_RATE, padding="do_not_pad", truncation=False, return_tensors="pt"
        )
        mel: Tensor = found.input_features[0, :, :frames]
        return mel
