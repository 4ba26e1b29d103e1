"""Any other text-to-image pipeline of diffusers, through its own call, one picture at a time."""

import inspect
import pickle
import re
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch

from tutti.catalogue import Model
from tutti.errors import InvalidRequestError, SetupError, quoted
from tutti.settings import StageSettings
from tutti.v1.diffusion_pb2 import DrawStart
from tutti.v1.stage_pb2 import Notice
from tutti_diffusion.engine.picture import Finished, Picture
from tutti_diffusion.family import DiffusionFamily, overflowed, unused, wants_tiles
from tutti_diffusion.loading.files import fetch, pipeline_class
from tutti_diffusion.loading.portable_layers import make_portable
from tutti_diffusion.request import Capabilities
from tutti_runtime.backends import Backend

# The fields of a request that a pipeline may take under the same name.
_OPTIONS = ("prompt", "negative_prompt", "guidance_scale", "true_cfg_scale")
# Parameters that mark a pipeline for video or sound, or one that starts from a picture.
_OTHER_TASK = {"num_frames", "audio_length_in_s", "audio_end_in_s", "strength", "mask_image", "control_image"}
_MAX_STEPS = 1000


class _CancelledError(Exception):
    """An exception is the only way to stop that works in every pipeline's loop."""


class GenericPipeline(DiffusionFamily):
    def __init__(self, model: Model, backend: Backend, settings: StageSettings) -> None:
        self._settings = settings
        kind = pipeline_class(model)
        self._params = inspect.signature(kind.__call__).parameters
        if not {"num_inference_steps", "generator"} <= set(self._params) or _OTHER_TASK & set(self._params):
            raise _not_for_pictures(model)
        # It runs on torch alone, so only a smaller dtype makes it smaller or faster.
        self.precision = backend.dtype_name if settings.dtype == "auto" else settings.dtype
        dtype = getattr(torch, self.precision)
        try:
            pipeline = kind.from_pretrained(fetch(model), dtype=dtype, trust_remote_code=False)
        except (OSError, ValueError, pickle.UnpicklingError) as error:
            raise SetupError(
                f"The model {model.checkpoint} cannot be loaded: a file is missing, damaged or holds code, "
                f"which Tutti never runs ({quoted(str(error), 120)}). Download it again, as safetensors."
            ) from error
        pipeline.set_progress_bar_config(disable=True)
        for part in pipeline.components.values():
            if isinstance(part, torch.nn.Module):
                make_portable(part)
        if settings.image_offload == "none":
            pipeline.to(backend.device)
        elif settings.image_offload == "encoder":
            pipeline.enable_model_cpu_offload(device=backend.device)
        else:
            pipeline.enable_group_offload(backend.device, offload_type="leaf_level")
        self._pipeline = pipeline
        parts = pipeline.components
        self._denoiser = parts.get("unet") or parts.get("transformer")
        if self._denoiser is None:
            raise _not_for_pictures(model)
        self._special_text = _special_text(parts.values())
        self.abilities = self._capabilities()

    def review(self, order: DrawStart) -> list[Notice]:
        instead = {"true_cfg_scale": "guidance_scale"} if "guidance_scale" in self._params else {}
        return [
            unused(name, f"this model takes {instead.get(name, 'none')}")
            for name in _options(order)
            if name not in self._params
        ]

    def rows(self, order: DrawStart) -> int:
        return order.width * order.height // 64

    def advance(self, batch: list[Picture]) -> None:
        (picture,) = batch
        try:
            output = self._call(picture)
        except _CancelledError:
            return
        except ValueError as error:
            if picture.step:
                raise
            raise InvalidRequestError(f"The model refuses this request: {str(error)[:300]}") from error
        image = output.images[0]
        if np.isnan(image).any():
            raise overflowed()
        if any(getattr(output, "nsfw_content_detected", None) or ()):
            message = f"Picture {picture.number} is black: the model's own safety checker withheld it."
            picture.tell(Notice(code="picture_withheld", message=message))
        pixels = (image.clip(0, 1) * 255).round().astype(np.uint8)
        picture.end(Finished(picture.number, np.broadcast_to(pixels, (*pixels.shape[:2], 3))))

    def _call(self, picture: Picture) -> Any:
        def check(*_: object) -> None:
            if picture.over:
                raise _CancelledError

        def count(*_: object) -> None:
            # Some schedulers run more iterations than steps.
            if picture.step < picture.order.steps:
                picture.end_step()
            check()

        def on_step_end(_pipeline: object, _step: int, _time: object, tensors: object) -> object:
            count()
            return tensors

        if hasattr(vae := self._pipeline.components.get("vae"), "use_tiling"):
            vae.use_tiling = wants_tiles(picture, self._settings)
        kwargs = {name: self._as_text(value) for name, value in _options(picture.order).items()} | {
            "width": picture.order.width,
            "height": picture.order.height,
            "num_inference_steps": picture.order.steps,
            "generator": torch.Generator().manual_seed(picture.seed),
            "output_type": "np",
            "callback_on_step_end": on_step_end,
        }
        picture.begin_step()
        # Older pipelines have no callback, and run their denoiser once in a step.
        with self._denoiser.register_forward_hook(check if "callback_on_step_end" in self._params else count):
            return self._pipeline(**{name: value for name, value in kwargs.items() if name in self._params})

    def _as_text(self, value: Any) -> Any:
        """Puts a space into each special token that a prompt contains, so that it is read as plain text.

        The tokenizer cannot be told to split them: some pipelines wrap the prompt in such tokens themselves.
        """
        if not isinstance(value, str):
            return value
        return self._special_text.sub(lambda match: f"{match[0][0]} {match[0][1:]}", value)

    def _capabilities(self) -> Capabilities:
        pipeline, config, schedule = self._pipeline, self._denoiser.config, self._pipeline.scheduler.config
        scale = getattr(pipeline, "vae_scale_factor", 1)
        samples = getattr(pipeline, "default_sample_size", None) or config.get("sample_size") or 1024 // scale
        # A side holds whole patches. Their size is in the denoiser's config, or in the processor's.
        processor = getattr(getattr(pipeline, "image_processor", None), "config", {})
        patch = config.get("patch_size") if isinstance(config.get("patch_size"), int) else 1
        multiple = max(8, scale * patch, processor.get("vae_scale_factor", 1))
        # A distilled scheduler picks its steps from those of its teacher. Flow matching may list just one.
        most = schedule.get("original_inference_steps") or schedule.get("num_train_timesteps", _MAX_STEPS)
        steps = range(1, (most if 1 < most < _MAX_STEPS else _MAX_STEPS) + 1)
        default_steps = self._params["num_inference_steps"].default
        return Capabilities(
            side=int(np.max(samples)) * scale,
            multiple=multiple if "width" in self._params else None,
            default_steps=min(default_steps if isinstance(default_steps, int) else 50, steps[-1]),
            steps=steps,
            takes_prompt="prompt" in self._params,
        )


def _special_text(parts: Iterable[Any]) -> re.Pattern[str]:
    added = (token for part in parts for token in getattr(part, "added_tokens_decoder", {}).values())
    # SDXL pads with "!", which is text as well. CLIP reads all in lower case.
    spellings = {token.content for token in added if token.special and len(token.content) > 1}
    return re.compile("|".join(map(re.escape, sorted(spellings))) or "(?!)", re.IGNORECASE)


def _options(request: DrawStart) -> dict[str, Any]:
    return {field.name: value for field, value in request.ListFields() if field.name in _OPTIONS}


def _not_for_pictures(model: Model) -> SetupError:
    return SetupError(
        f"The model {model.checkpoint} is a {model.model_type}, which does not draw from text alone. "
        "Choose a text-to-image model."
    )
