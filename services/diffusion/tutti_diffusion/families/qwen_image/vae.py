"""Qwen-Image's VAE: latents to pixels."""

from pathlib import Path
from typing import Any

import torch
from diffusers import AutoencoderKLQwenImage
from diffusers.models.autoencoders.autoencoder_kl_qwenimage import QwenImageCausalConv3d
from torch import Tensor, nn

from tutti.hub import read_json
from tutti.tensors import Array
from tutti_diffusion.family import overflowed
from tutti_diffusion.loading.files import part_weights
from tutti_runtime.backends import Backend
from tutti_runtime.layers.hf_modules import PackedLinear, load_module


class _SingleFrameConv(QwenImageCausalConv3d):
    """The VAE was made for video. A single image is padded with zeros in time, so a 2D kernel is enough."""

    def __init__(self, video: QwenImageCausalConv3d, backend: Backend) -> None:
        nn.Module.__init__(self)
        self._convolve = backend.conv2d(video.weight[:, :, -1], video.bias)

    def forward(self, x: Tensor, cache_x: Tensor | None = None) -> Tensor:
        return self._convolve(x[:, :, 0])[:, :, None]


class Decoder:
    def __init__(self, folder: Path, backend: Backend) -> None:
        config, checkpoint = read_json(folder / "config.json"), part_weights(folder)
        self._vae: Any = load_module(
            lambda: AutoencoderKLQwenImage.from_config(config), checkpoint, "", backend
        )
        checkpoint.finish()
        self._vae.encoder = nn.Identity()
        for name, layer in list(self._vae.named_modules()):
            if isinstance(layer, QwenImageCausalConv3d):
                self._vae.set_submodule(name, _SingleFrameConv(layer, backend))
            elif isinstance(layer, nn.Conv2d):
                self._vae.set_submodule(name, PackedLinear(backend.conv2d(layer.weight, layer.bias), backend))
        self.scale: int = self._vae.spatial_compression_ratio
        self._mean, self._std = (
            backend.place(torch.tensor(values)).view(-1, 1, 1)
            for values in (self._vae.config.latents_mean, self._vae.config.latents_std)
        )

    def decode(self, latents: Tensor, tiled: bool) -> Array:
        """[channels, height, width] to uint8 [height * scale, width * scale, 3]."""
        self._vae.use_tiling = tiled
        image: Tensor = self._vae.decode((latents * self._std + self._mean)[None, :, None]).sample[0, :, 0]
        if image.isnan().any():
            raise overflowed()
        levels = (image * 0.5 + 0.5).clamp(0, 1).float().mul(255).round()
        return levels.to(torch.uint8).permute(1, 2, 0).cpu().numpy()
