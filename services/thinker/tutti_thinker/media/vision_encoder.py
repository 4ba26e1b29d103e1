"""transformers' vision and audio encoders, on a back end. Each gives [tokens, depth, hidden] on the host.

A family must load without PyAV and Pillow, as under `make check-gpu`, so only reading a file imports them.
"""

import math
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np
import torch
from torch import Tensor
from transformers import WhisperFeatureExtractor

from tutti.hub import ModelFiles
from tutti.v1.prompt_pb2 import MediaOptions
from tutti_runtime.backends import Backend
from tutti_runtime.checkpoints.reader import Checkpoint
from tutti_runtime.layers.hf_modules import PackedLinear, load_module
from tutti_thinker.media import RATE
from tutti_thinker.media.patches import Plan, VisionSpec, step_patches

if TYPE_CHECKING:
    from tutti_runtime.media.audio import Samples

_HOP = 160
# Anything shorter would leave no token after the encoder's strides.
_LEAST_SAMPLES = RATE // 10
_PIECE_FRAMES = 3000
_PROBE_TOKENS_A_SIDE = 32


def load_encoder(
    kind: Any, config: dict[str, Any], checkpoint: Checkpoint, name: str, backend: Backend
) -> Any:
    settings = kind.config_class.from_dict(config, attn_implementation="sdpa")
    return load_module(lambda: kind(settings), checkpoint, name, backend)


class Eyes(Protocol):
    """Those that are a `VisionEncoder` take video too."""

    def plan_picture(self, data: bytes, options: MediaOptions, max_tokens: int | None) -> tuple[Plan, str]:
        """The size at which to look at it, and what was given up to come within `max_tokens`."""

    def see_picture(self, data: bytes, plan: Plan) -> Tensor: ...


class OwnEars(Protocol):
    @property
    def tokens_per_second(self) -> float: ...

    def __call__(self, samples: "Samples") -> Iterator[Tensor]:
        """The features piece by piece."""


class VisionEncoder:
    def __init__(
        self,
        kind: Any,
        config: dict[str, Any],
        files: ModelFiles,
        checkpoint: Checkpoint,
        name: str,
        backend: Backend,
    ) -> None:
        self.spec = VisionSpec.read(files)
        self._backend = backend
        self._module = load_encoder(kind, config, checkpoint, name, backend)
        # Its Conv3d sees one whole patch at a time, so it is a linear layer, which is far better supported.
        conv, stored = self._module.patch_embed.proj, f"{name}.patch_embed.proj"
        weight = checkpoint.take(f"{stored}.weight", *conv.weight.shape).flatten(1)
        embed = backend.linear(weight, None if conv.bias is None else checkpoint.take(f"{stored}.bias", None))
        self._module.patch_embed = PackedLinear(embed, backend)
        # Memory grows in step with the pixels, so a small picture shows what the largest will need.
        side = _PROBE_TOKENS_A_SIDE * self.spec.side
        blank, plan = np.zeros((side, side, 3), np.uint8), self.spec.plan(1, (side, side))
        times = math.ceil(self.spec.max_pixels / side**2)
        backend.reserve_for(lambda: self.see(step_patches([blank], self.spec), plan), times)

    def plan_picture(self, data: bytes, options: MediaOptions, max_tokens: int | None) -> tuple[Plan, str]:
        from tutti_thinker.media.picture import plan_picture

        plan = plan_picture(data, self.spec, options)
        if max_tokens is None or plan.tokens <= max_tokens or options.HasField("max_pixels"):
            return plan, ""
        least = options.min_pixels or self.spec.min_pixels
        fewer = MediaOptions(min_pixels=least, max_pixels=max(least, max_tokens * self.spec.side**2))
        small = plan_picture(data, self.spec, fewer)
        sizes = f"from {plan.width}×{plan.height} to {small.width}×{small.height}"
        return small, f"The picture was reduced {sizes} pixels to fit the context."

    def see_picture(self, data: bytes, plan: Plan) -> Tensor:
        from tutti_thinker.media.picture import picture_patches

        return self.see(picture_patches(data, self.spec, plan), plan)

    def see(self, patches: Tensor, plan: Plan) -> Tensor:
        """One picture, or one pair of frames. No attention crosses from one pair to the next."""
        place = self._backend.place
        output = self._module(place(patches), place(torch.tensor([[1, *plan.grid[1:]]])))
        return torch.stack([output.pooler_output, *output.get("deepstack_features", ())], dim=1).cpu()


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

    def __call__(self, samples: "Samples") -> Iterator[Tensor]:
        """No attention crosses a window, so a cut there changes nothing."""
        mel, place = self._mel(samples), self._backend.place
        step = self._window * math.ceil(_PIECE_FRAMES / self._window)
        # The last piece keeps a whole window, since a shorter one alone would be padded differently.
        for piece in mel.tensor_split(list(range(step, mel.shape[1] - self._window, step)), dim=1):
            output = self._module(place(piece), feature_lens=place(torch.tensor([piece.shape[1]])))
            yield output.last_hidden_state[:, None].cpu()

    def _mel(self, samples: "Samples") -> Tensor:
        samples = np.pad(samples, (0, max(0, _LEAST_SAMPLES - len(samples))))
        frames = len(samples) // _HOP
        if self._pads_with_silence:
            # The authors pad to 300 s and mask. Only the frames that touch the sound can tell.
            frames, samples = math.ceil(len(samples) / _HOP), np.pad(samples, (0, 5 * _HOP))
        found = self._extractor(
            samples, sampling_rate=RATE, padding="do_not_pad", truncation=False, return_tensors="pt"
        )
        mel: Tensor = found.input_features[0, :, :frames]
        return mel
