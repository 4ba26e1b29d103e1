"""MiniMind-O's vision and audio encoders. Each is a separate checkpoint, loaded on first use."""

import math
import re
import threading
from collections.abc import Callable, Iterator
from typing import Any, Generic, TypeVar

import numpy as np
import torch
from torch import Tensor
from transformers import audio_utils

from tutti.errors import InvalidRequestError, SetupError
from tutti.hub import ModelFiles
from tutti.v1.prompt_pb2 import DETAIL_LOW, MediaOptions
from tutti_runtime.backends.base import Backend, Op
from tutti_runtime.checkpoints.reader import Checkpoint
from tutti_runtime.media.audio import Samples
from tutti_thinker.media import SAMPLE_RATE
from tutti_thinker.media.encoder_loader import load_encoder
from tutti_thinker.media.patches import Plan
from tutti_thinker.media.picture import read_picture

T = TypeVar("T")

_WINDOW, _HOP, _MELS = 400, 160, 80
# Low frame rate (LFR): each token stacks seven filterbank frames, with a stride of six.
_STACKED, _STRIDE = 7, 6
# SenseVoice's positions end at 2,048 tokens, about two minutes.
_CHUNK_TOKENS = 2000
_SENSEVOICE_NAMES = {
    "input_layernorm": "norm1",
    "post_attention_layernorm": "norm2",
    "self_attn.o_proj": "self_attn.linear_out",
    "self_attn.fsmn.conv": "self_attn.fsmn_block",
    "mlp.fc1": "feed_forward.w_1",
    "mlp.fc2": "feed_forward.w_2",
}


class _Lazy(Generic[T]):
    """Loads a value on first use. If that fails, only one request fails, and the next one tries again."""

    def __init__(self, load: Callable[[], T]) -> None:
        self._load = load
        self._lock = threading.Lock()
        self._value: T | None = None

    def get(self) -> T:
        with self._lock:
            if self._value is None:
                try:
                    self._value = self._load()
                except SetupError as error:
                    # Not UnavailableError: from a stage, that status means that the stage is down.
                    raise SetupError(error.message, code="encoder_unavailable") from error
            return self._value


class SiglipEncoder:
    """Resizes every picture to the same square."""

    def __init__(self, name: str, tokens: int, width: int, project: Op, backend: Backend) -> None:
        self._files = ModelFiles(name, "--vision-encoder")
        self._side, self._width = math.isqrt(tokens), width
        self._project, self._backend = project, backend
        self._parts = _Lazy(self._load)

    def plan_picture(self, data: bytes, options: MediaOptions, max_tokens: int | None) -> tuple[Plan, str]:
        # `detail: low` comes with a max_pixels, but is only a hint.
        if options.HasField("min_pixels") or (
            options.HasField("max_pixels") and options.detail != DETAIL_LOW
        ):
            raise InvalidRequestError(
                "This model sees every picture at one size. Leave out min_pixels and max_pixels.",
                code="unsupported_parameter",
            )
        return Plan(1, 0, 0, 0, (1, self._side, self._side), self._side**2), ""

    def see_picture(self, data: bytes, plan: Plan) -> Tensor:
        picture = read_picture(data)
        processor, module = self._parts.get()
        pixels = processor(picture, return_tensors="pt").pixel_values
        return self._project(module(self._backend.place(pixels)).last_hidden_state[0])[:, None].cpu()

    def _load(self) -> tuple[Any, Any]:
        # Imported here, since serving text should not pay for them.
        from transformers.models.siglip.image_processing_pil_siglip import SiglipImageProcessorPil
        from transformers.models.siglip.modeling_siglip import SiglipVisionModel

        config = self._files.read_json("config.json")
        config = config.get("vision_config", config) | {"vision_use_head": False}
        checkpoint = Checkpoint(self._files)
        name = "vision_model" if "vision_model.post_layernorm.weight" in checkpoint else ""
        module = load_encoder(SiglipVisionModel, config, checkpoint, name, self._backend)
        checkpoint.finish(
            lambda key: key.removeprefix("vision_model.").startswith(("head.", "text_model.", "logit_"))
        )
        found = module.embeddings.num_patches, module.config.hidden_size
        _check_fit(self._files, found, (self._side**2, self._width), "--vision-encoder")
        return SiglipImageProcessorPil.from_dict(self._files.read_json("preprocessor_config.json")), module


class SenseVoiceEncoder:
    tokens_per_second = SAMPLE_RATE / _HOP / _STRIDE

    def __init__(self, name: str, width: int, project: Op, backend: Backend) -> None:
        self._files = ModelFiles(name, "--audio-encoder")
        self._width, self._project, self._backend = width, project, backend
        self._parts = _Lazy(self._load)

    def __call__(self, samples: Samples) -> Iterator[Tensor]:
        (shift, scale), module = self._parts.get()
        features = (stacked_filterbank(samples) + shift) * scale
        for chunk in features.tensor_split(math.ceil(len(features) / _CHUNK_TOKENS)):
            x = self._backend.place(chunk[None])
            hidden = module(x, x.new_ones(x.shape[:2], dtype=torch.long)).last_hidden_state[0]
            yield self._project(hidden)[:, None].cpu()

    def _load(self) -> tuple[tuple[Tensor, Tensor], Any]:
        from transformers.models.fun_asr_nano.modeling_fun_asr_nano import FunAsrNanoEncoder

        cmvn = _read_cmvn(self._files)
        checkpoint = _SenseVoiceCheckpoint(self._files)
        config = checkpoint.config()
        _check_fit(self._files, config["hidden_size"], self._width, "--audio-encoder")
        module = load_encoder(FunAsrNanoEncoder, config, checkpoint, "", self._backend)
        checkpoint.finish(lambda name: not name.startswith("encoder."))
        return cmvn, module


def stacked_filterbank(samples: Samples) -> Tensor:
    """Kaldi's log filterbank with no dither, as [tokens, 560]."""
    filters = audio_utils.mel_filter_bank(257, _MELS, 20, SAMPLE_RATE / 2, SAMPLE_RATE, None, "kaldi", True)
    frames = audio_utils.spectrogram(
        np.pad(samples, (0, max(0, _WINDOW - len(samples)))) * 32768,
        audio_utils.window_function(_WINDOW, "hamming", periodic=False),
        _WINDOW,
        _HOP,
        fft_length=512,
        power=2,
        center=False,
        preemphasis=0.97,
        mel_filters=filters,
        mel_floor=float(np.finfo(np.float32).eps),
        log_mel="log",
        remove_dc_offset=True,
    ).T
    around = np.arange(0, len(frames), _STRIDE)[:, None] + np.arange(_STACKED) - _STACKED // 2
    return torch.from_numpy(frames[around.clip(0, len(frames) - 1)]).flatten(1)


def _read_cmvn(files: ModelFiles) -> tuple[Tensor, Tensor]:
    """The mean and variance normalization (CMVN) of the features: a shift, then a scale."""
    path = files.get("am.mvn")
    text = path.read_text("utf-8-sig", errors="replace")
    found = [re.search(rf"<{tag}>[^\[]*\[([-+.\deE\s]*)\]", text) for tag in ("AddShift", "Rescale")]
    shift, scale = (match[1].split() if match else [] for match in found)
    if {len(shift), len(scale)} != {_STACKED * _MELS}:
        raise SetupError(f"{path} lacks its AddShift or Rescale vector. Download it again.")
    return torch.tensor(list(map(float, shift))), torch.tensor(list(map(float, scale)))


def _check_fit(files: ModelFiles, found: object, wanted: object, flag: str) -> None:
    if found != wanted:
        raise SetupError(
            f"{files.name} gives features of size {found}, and the model takes {wanted}. Change {flag}."
        )


class _SenseVoiceCheckpoint(Checkpoint):
    """FunASR's file, under the names that transformers gives the same encoder."""

    def __init__(self, files: ModelFiles) -> None:
        super().__init__(files, ("model.pt",))
        self._first, self._second = (
            [
                f"encoder.{stack}.{number}"
                for stack in stacks
                for number in range(self.count(f"encoder.{stack}"))
            ]
            for stacks in (("encoders0", "encoders"), ("tp_encoders",))
        )

    def config(self) -> dict[str, int]:
        inner, hidden = super().take("encoder.encoders0.0.feed_forward.w_1.weight", None, None).shape
        taps = super().take("encoder.encoders0.0.self_attn.fsmn_block.weight", hidden, 1, None).shape[2]
        return {
            "hidden_size": hidden,
            "intermediate_size": inner,
            "fsmn_kernel_size": taps,
            "num_hidden_layers": len(self._first) + len(self._second),
            "num_timestamp_prediction_layers": len(self._second),
        }

    def take(self, name: str, *shape: int | None) -> Tensor:
        _, number, *middle, leaf = name.split(".")
        layer, part = [*self._first, *self._second][int(number)], ".".join(middle)
        if part == "final_layernorm":
            return super().take(f"encoder.{'after' if layer in self._first else 'tp'}_norm.{leaf}", *shape)
        if part in _SENSEVOICE_NAMES:
            return super().take(f"{layer}.{_SENSEVOICE_NAMES[part]}.{leaf}", *shape)
        fused = super().take(f"{layer}.self_attn.linear_q_k_v.{leaf}", 3 * (shape[0] or 0), *shape[1:])
        return fused.chunk(3)["qkv".index(middle[-1][0])]
