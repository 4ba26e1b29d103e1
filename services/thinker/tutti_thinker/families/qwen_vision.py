"""The vision encoder of Qwen2.5-VL and the Qwen omni models, which sees a picture whole, at almost any size.

A family must load without Pillow and PyAV, as under `make check-gpu`, so it imports them only for a file.
"""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from tutti.hub import ModelFiles
from tutti.v1.prompt_pb2 import MediaOptions
from tutti_runtime.backends import Backend
from tutti_runtime.checkpoints.reader import Checkpoint
from tutti_runtime.layers.hf_modules import PackedLinear
from tutti_runtime.media.cancel import Cancelled
from tutti_thinker.media.encoder_loader import load_encoder
from tutti_thinker.media.patches import Plan, VisionSpec, step_patches

if TYPE_CHECKING:
    from tutti_thinker.media.video.probe import VideoInfo

_PROBE_TOKENS_A_SIDE = 32
# As in vLLM, a little below the largest float16.
_FLOAT16_LIMIT = torch.finfo(torch.float16).max - 1000


class QwenVisionEncoder:
    """One of transformers' Qwen vision encoders. `kind` is its class."""

    def __init__(
        self,
        kind: Any,
        config: dict[str, Any],
        files: ModelFiles,
        checkpoint: Checkpoint,
        name: str,
        backend: Backend,
        max_pixels: int | None = None,
    ) -> None:
        """`max_pixels` takes the place of the checkpoint's default."""
        self.spec = self._published = spec = VisionSpec.read(files)
        if max_pixels:
            self.spec = replace(spec, max_pixels=max_pixels, min_pixels=min(spec.min_pixels, max_pixels))
        self._backend = backend
        self._module = load_encoder(kind, config, checkpoint, name, backend)
        # Its Conv3d covers one whole patch, so it equals a linear layer, which is far better supported.
        conv, stored = self._module.patch_embed.proj, f"{name}.patch_embed.proj"
        weight = checkpoint.take(f"{stored}.weight", *conv.weight.shape).flatten(1)
        embed = backend.linear(weight, None if conv.bias is None else checkpoint.take(f"{stored}.bias", None))
        self._module.patch_embed = PackedLinear(embed, backend)
        self._module.merger.register_forward_pre_hook(_clamp_float16)
        # Memory is linear in the pixels, so a small picture shows what the largest will need.
        side = _PROBE_TOKENS_A_SIDE * self.spec.side
        blank, plan = np.zeros((side, side, 3), np.uint8), self.spec.plan(1, (side, side))
        times = math.ceil(self.spec.max_pixels / side**2)
        backend.reserve_for(lambda: self.see(step_patches([blank], self.spec), plan), times)

    def plan_picture(self, data: bytes, options: MediaOptions, max_tokens: int | None) -> tuple[Plan, str]:
        from tutti_thinker.media.picture import plan_picture

        plan = plan_picture(data, self.spec, options)
        if max_tokens is None or plan.tokens <= max_tokens or options.HasField("max_pixels"):
            usual = plan if self.spec is self._published else plan_picture(data, self._published, options)
            return plan, _reduction(usual, plan, "the server's limit. Set max_pixels to keep more")
        least = options.min_pixels or self.spec.min_pixels
        fewer = MediaOptions(min_pixels=least, max_pixels=max(least, max_tokens * self.spec.side**2))
        small = plan_picture(data, self.spec, fewer)
        return small, _reduction(plan, small, "the context")

    def see_picture(self, data: bytes, plan: Plan) -> Tensor:
        from tutti_thinker.media.picture import picture_patches

        return self.see(picture_patches(data, self.spec, plan), plan)

    def plan_video(
        self, info: "VideoInfo", options: MediaOptions, max_tokens: int | None
    ) -> tuple[Plan, str]:
        from tutti_thinker.media.video.plan import plan_video

        return plan_video(info, self.spec, options, max_tokens)

    def see_video(self, data: bytes, info: "VideoInfo", plan: Plan, cancelled: Cancelled) -> Iterator[Tensor]:
        from tutti_thinker.media.video.patches import video_patches

        return (self.see(patches, plan) for patches in video_patches(data, info, self.spec, plan, cancelled))

    def see(self, patches: Tensor, plan: Plan) -> Tensor:
        """Encodes one picture, or one pair of frames. No attention crosses from one pair to the next."""
        place = self._backend.place
        output = self._module(place(patches), place(torch.tensor([[1, *plan.grid[1:]]])))
        return torch.stack([output.pooler_output, *output.get("deepstack_features", ())], dim=1).cpu()


def _reduction(wanted: Plan, plan: Plan, limit: str) -> str:
    sizes = f"from {wanted.width}×{wanted.height} to {plan.width}×{plan.height}"
    return f"The picture was reduced {sizes} pixels to fit {limit}." if plan.tokens < wanted.tokens else ""


def _clamp_float16(merger: object, inputs: tuple[Tensor]) -> Tensor:
    """The last block overflows float16 on some large pictures, and the merger's norm would make that NaN."""
    (x,) = inputs
    return x.clamp(-_FLOAT16_LIMIT, _FLOAT16_LIMIT) if x.dtype == torch.float16 else x
