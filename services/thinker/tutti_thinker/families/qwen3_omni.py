"""Qwen3-Omni's thinker: an MoE decoder, with visual features added after its first layers (DeepStack)."""

import dataclasses
from typing import Any

import torch
from torch import Tensor
from transformers.models.qwen3_omni_moe.modeling_qwen3_omni_moe import (
    Qwen3OmniMoeAudioEncoder,
    Qwen3OmniMoeVisionEncoder,
)

from tutti.hub import ModelFiles
from tutti_runtime.checkpoints.reader import Checkpoint
from tutti_runtime.families.qwen_omni import tensor_names
from tutti_runtime.layers.config import DecoderConfig
from tutti_thinker.families.qwen_omni_base import QwenOmniThinker
from tutti_thinker.prompt.layout import Timeline, marker_ids


class Qwen3OmniThinker(QwenOmniThinker):
    vision_type = Qwen3OmniMoeVisionEncoder
    audio_type = Qwen3OmniMoeAudioEncoder
    # The authors advise short, plain speech, on which the talker is steadier. A client with instructions of
    # its own decides on the length itself.
    speech_system_addition = (
        "Unless told otherwise, write only words to be said aloud, in the user's language: no lists, "
        "symbols or stage directions."
    )
    speech_system_prompt = (
        "You are a voice assistant. Answer as in a conversation, in at most 50 words unless asked for more. "
        + speech_system_addition
    )

    def read_decoder(self, config: dict[str, Any]) -> tuple[DecoderConfig, int | None]:
        sizes = DecoderConfig.read(config["thinker_config"]["text_config"], qk_norm=True, moe=True)
        # This model always uses interleaved M-RoPE, whether or not the config says so.
        sizes = dataclasses.replace(sizes, rope=sizes.rope | {"mrope_interleaved": True})
        keep = None
        if config.get("enable_audio_output", True):
            self.states_name = tensor_names.QWEN3_STATES
            keep = config["talker_config"]["accept_hidden_layer"] - 1
        return sizes, keep

    def load_encoders(self, config: dict[str, Any], files: ModelFiles, checkpoint: Checkpoint) -> None:
        super().load_encoders(config, files, checkpoint)
        rate = config["position_id_per_seconds"]
        self.timeline = Timeline(marker_ids(config, "image", "video", "audio"), rate, whole_steps=False)

    def talker_rows(self, kept: Tensor, ids: Tensor, is_media: Tensor) -> Tensor:
        return torch.where(is_media, kept, self.embedding(ids))
