"""Qwen-Image, a step at a time, on diffusers' denoiser and scheduler."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from diffusers import FlowMatchEulerDiscreteScheduler, QwenImageTransformer2DModel
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from tutti.catalogue import Model
from tutti.hub import ModelFiles
from tutti.settings import StageSettings
from tutti.v1.diffusion_pb2 import DrawStart
from tutti.v1.stage_pb2 import Notice
from tutti_diffusion.engine.picture import Finished, Picture
from tutti_diffusion.families.qwen_image.prompt_encoder import MAX_TOKENS, PromptEncoder
from tutti_diffusion.families.qwen_image.vae import Decoder
from tutti_diffusion.family import DiffusionFamily, unused, wants_tiles
from tutti_diffusion.loading.files import fetch, part_weights
from tutti_diffusion.loading.offload import Offloading
from tutti_diffusion.loading.portable_layers import make_portable
from tutti_diffusion.request import Capabilities
from tutti_runtime.backends import Backend
from tutti_runtime.families.qwen_image.spec import TRUE_CFG_SCALE
from tutti_runtime.layers.hf_modules import load_module

_PATCH = 2
# The authors' defaults.
_DEFAULT_CFG_SCALE, _DEFAULT_NEGATIVE_PROMPT = 4.0, " "
_BATCH_SIZE = 8


@dataclass
class _State:
    # [patches, channels * 4]
    latents: Tensor
    # The prompt's embeddings, then the negative prompt's if classifier-free guidance (CFG) is on.
    texts: list[Tensor]
    scheduler: Any


class QwenImage(DiffusionFamily):
    def __init__(self, model: Model, backend: Backend, settings: StageSettings) -> None:
        self._backend, self._settings = backend, settings
        folder, offload = fetch(model), settings.image_offload
        files = ModelFiles(str(folder), "--image-model")
        self._schedule = files.read_json("scheduler/scheduler_config.json")
        self._prompts = PromptEncoder(folder, backend if offload == "none" else Offloading(backend))
        config, checkpoint = files.read_json("transformer/config.json"), part_weights(folder / "transformer")
        given = settings.value_of(TRUE_CFG_SCALE)
        self._guides_by_default = not _is_distilled(config, self._schedule) if given is None else given > 1
        self._default_scale = given if given and given > 1 else _DEFAULT_CFG_SCALE
        self._denoiser: Any = load_module(
            lambda: QwenImageTransformer2DModel.from_config(config),
            checkpoint,
            "",
            Offloading(backend) if offload == "all" else backend,
        )
        if offload == "all":
            self.precision = backend.dtype_name
        checkpoint.finish()
        make_portable(self._denoiser)
        self._decoder = Decoder(folder / "vae", backend)
        self._patch_side = self._decoder.scale * _PATCH
        self.batch_size = settings.max_num_seqs or _BATCH_SIZE
        # With one step, shifting the schedule to its terminal sigma divides by zero.
        self.abilities = Capabilities(128 * self._decoder.scale, self._patch_side, 50, range(2, 201))

    def review(self, order: DrawStart) -> list[Notice]:
        notices = []
        if order.HasField("guidance_scale"):
            notices.append(unused("guidance_scale", "this model takes true_cfg_scale"))
        if order.HasField("negative_prompt") and not self._is_guided(order):
            notices.append(unused("negative_prompt", "true_cfg_scale is not above 1"))
        if any(map(self._prompts.is_cut, self._texts(order))):
            notices.append(
                Notice(code="prompt_cut", message=f"Only a prompt's first {MAX_TOKENS} tokens are read.")
            )
        return notices

    def rows(self, order: DrawStart) -> int:
        return len(self._texts(order)) * order.width * order.height // self._patch_side**2

    def advance(self, batch: list[Picture]) -> None:
        if stepping := [picture for picture in batch if picture.step < picture.order.steps]:
            self._step(stepping)
        for picture in batch:
            if picture.step == picture.order.steps and not picture.over:
                latents = picture.state.latents.T.unflatten(1, self._grid(picture))
                latents = F.pixel_shuffle(latents, _PATCH)
                pixels = self._decoder.decode(latents, wants_tiles(picture, self._settings))
                picture.end(Finished(picture.number, pixels))

    def _step(self, batch: list[Picture]) -> None:
        for picture in batch:
            picture.state = picture.state or self._begin(picture)
        for picture in batch:
            picture.begin_step()
        velocities = self._predict(batch).split([len(picture.state.texts) for picture in batch])
        for picture, velocity in zip(batch, velocities, strict=True):
            state, guided = picture.state, _guide(velocity, self._cfg_scale(picture.order))
            time = state.scheduler.timesteps[picture.step]
            state.latents = state.scheduler.step(guided, time, state.latents).prev_sample
        velocities[0][0, 0, 0].item()  # Waits for the device, so that the step is over when it is reported.
        for picture in batch:
            picture.end_step()

    def _grid(self, picture: Picture) -> tuple[int, int]:
        return picture.order.height // self._patch_side, picture.order.width // self._patch_side

    def _begin(self, picture: Picture) -> _State:
        down, across = self._grid(picture)
        shape = (self._denoiser.config.in_channels // _PATCH**2, down * _PATCH, across * _PATCH)
        # Sampled on the host, so that a seed gives the same noise on every device.
        generator = torch.Generator().manual_seed(picture.seed)
        noise = torch.randn(shape, generator=generator, dtype=self._backend.dtype)
        latents = self._backend.place(F.pixel_unshuffle(noise, _PATCH).flatten(1).T.contiguous())
        texts = [self._backend.place(self._prompts.encode(text)) for text in self._texts(picture.order)]
        return _State(latents, texts, self._scheduler(picture.order.steps, len(latents)))

    def _scheduler(self, steps: int, patches: int) -> Any:
        scheduler = FlowMatchEulerDiscreteScheduler.from_config(self._schedule)
        config = scheduler.config
        # A larger picture spends more of its steps at high noise.
        ratio = (patches - config.base_image_seq_len) / (config.max_image_seq_len - config.base_image_seq_len)
        shift = config.base_shift + ratio * (config.max_shift - config.base_shift)
        scheduler.set_timesteps(
            sigmas=np.linspace(1, 1 / steps, steps), mu=shift, device=self._backend.device
        )
        scheduler.set_begin_index(0)
        return scheduler

    def _predict(self, batch: list[Picture]) -> Tensor:
        """One pass for all texts of all pictures, each at its own time: [texts, patches, channels * 4]."""
        passes = [(picture, text) for picture in batch for text in picture.state.texts]
        lengths = torch.tensor([len(text) for _, text in passes])
        mask = torch.arange(int(lengths.max())) < lengths[:, None]
        times = torch.stack([picture.state.scheduler.timesteps[picture.step] for picture, _ in passes])
        velocities: Tensor = self._denoiser(
            hidden_states=torch.stack([picture.state.latents for picture, _ in passes]),
            timestep=self._backend.place(times) / 1000,
            encoder_hidden_states=pad_sequence([text for _, text in passes], batch_first=True),
            encoder_hidden_states_mask=None if mask.all() else self._backend.place(mask),
            img_shapes=[[(1, *self._grid(batch[0]))]],
        ).sample
        return velocities

    def _cfg_scale(self, order: DrawStart) -> float:
        return order.true_cfg_scale if order.HasField("true_cfg_scale") else self._default_scale

    def _is_guided(self, order: DrawStart) -> bool:
        """Either field asks for guidance. diffusers ignores a scale that comes without a negative prompt."""
        is_asked_for = order.HasField("negative_prompt") or order.HasField("true_cfg_scale")
        return (is_asked_for or self._guides_by_default) and self._cfg_scale(order) > 1

    def _texts(self, order: DrawStart) -> list[str]:
        negative = order.negative_prompt if order.HasField("negative_prompt") else _DEFAULT_NEGATIVE_PROMPT
        return [order.prompt, negative] if self._is_guided(order) else [order.prompt]


def _is_distilled(denoiser: dict[str, Any], schedule: dict[str, Any]) -> bool:
    """Such an edition has learnt the guidance. Lightning's mark is one shift for pictures of every size."""
    return bool(denoiser.get("guidance_embeds")) or schedule.get("base_shift", 0) == schedule.get("max_shift")


def _guide(velocities: Tensor, scale: float) -> Tensor:
    """CFG, rescaled so that each patch keeps the norm of its conditional prediction."""
    if len(velocities) == 1:
        return velocities[0]
    positive, negative = velocities
    mixed = negative + scale * (positive - negative)
    guided: Tensor = mixed * (positive.norm(dim=-1, keepdim=True) / mixed.norm(dim=-1, keepdim=True))
    return guided
