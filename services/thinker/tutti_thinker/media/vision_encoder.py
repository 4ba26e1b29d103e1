"""Vision encoders: from pixels to embeddings, [tokens, depth, hidden] on the host.

A family must load without Pillow, as under `make check-gpu`, so it is imported only to read a file.
"""

import math
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from tutti.hub import ModelFiles
from tutti.v1.prompt_pb2 import MediaOptions
from tutti_runtime.backends import Backend
from tutti_runtime.checkpoints.reader import Checkpoint
from tutti_runtime.layers.hf_modules import PackedLinear
from tutti_thinker.media.encoder_loader import load_encoder
from tutti_thinker.media.patches import Plan, VisionSpec, step_patches

_PROBE_TOKENS_A_SIDE = 32


class VisionEncoderProtocol(Protocol):
    """What the thinker needs to encode pictures. Only a `VisionEncoder` also takes video."""

    def plan_picture(self, data: bytes, options: MediaOptions, max_tokens: int | None) -> tuple[Plan, str]:
        """The size to encode it at, and a notice (or "") if it was reduced to fit `max_tokens`."""

    def see_picture(self, data: bytes, plan: Plan) -> Tensor:
        """Decodes the file, and returns its embeddings."""


class VisionEncoder:
    """One of transformers' Qwen vision encoders. `kind` is its class."""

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
        # Its Conv3d covers one whole patch, so it equals a linear layer, which is far better supported.
        conv, stored = self._module.patch_embed.proj, f"{name}.patch_embed.proj"
        weight = checkpoint.take(f"{stored}.weight", *conv.weight.shape).flatten(1)
        embed = backend.linear(weight, None if conv.bias is None else checkpoint.take(f"{stored}.bias", None))
        self._module.patch_embed = PackedLinear(embed, backend)
        # Memory is linear in the pixels, so a small picture shows what the largest will need.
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
        """Encodes one picture, or one pair of frames. No attention crosses from one pair to the next."""
        place = self._backend.place
        output = self._module(place(patches), place(torch.tensor([[1, *plan.grid[1:]]])))
        return torch.stack([output.pooler_output, *output.get("deepstack_features", ())], dim=1).cpu()
