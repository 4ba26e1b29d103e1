"""Qwen2.5-Omni's thinker."""

from typing import Any

from torch import Tensor
from transformers.models.qwen2_5_omni.modeling_qwen2_5_omni import (
    Qwen2_5OmniAudioEncoder,
    Qwen2_5OmniVisionEncoder,
)

from tutti.hub import ModelFiles
from tutti_runtime.checkpoints.reader import Checkpoint
from tutti_runtime.families.qwen_omni import tensor_names
from tutti_runtime.layers.config import DecoderConfig
from tutti_thinker.families.qwen_omni_base import QwenOmniThinker
from tutti_thinker.prompt.layout import Timeline, marker_ids


class Qwen25OmniThinker(QwenOmniThinker):
    vision_type = Qwen2_5OmniVisionEncoder
    audio_type = Qwen2_5OmniAudioEncoder
    pads_with_silence = True
    states_name = tensor_names.QWEN2_5_STATES
    # The talker was trained with exactly this system prompt.
    speech_system_prompt = (
        "You are Qwen, a virtual human developed by the Qwen Team, Alibaba Group, capable of perceiving "
        "auditory and visual inputs, as well as generating text and speech."
    )

    def read_decoder(self, config: dict[str, Any]) -> tuple[DecoderConfig, int | None]:
        sizes = DecoderConfig.read(config["thinker_config"]["text_config"], qkv_bias=True)
        return sizes, sizes.layers

    def load_encoders(self, config: dict[str, Any], files: ModelFiles, checkpoint: Checkpoint) -> None:
        super().load_encoders(config, files, checkpoint)
        rate = config["position_id_per_seconds"]
        markers, turn = marker_ids(config, "image", "video", "audio"), int(rate * config["seconds_per_chunk"])
        self.timeline = Timeline(markers, rate, turn_steps=turn, markers_coincide=True)

    def talker_rows(self, kept: Tensor, ids: Tensor, is_media: Tensor) -> Tensor:
        return kept + self.embedding(ids) * ~is_media
