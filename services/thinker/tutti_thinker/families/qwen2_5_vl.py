"""Qwen2.5-VL: Qwen2.5's decoder with a vision encoder. Whisper does its ASR, and Piper its TTS."""

from typing import Any

from transformers.models.qwen2_5_vl.modeling_qwen2_5_vl import Qwen2_5_VisionTransformerPretrainedModel

from tutti.hub import ModelFiles
from tutti_runtime.checkpoints.reader import Checkpoint
from tutti_runtime.layers.config import DecoderConfig
from tutti_thinker.families.qwen_vision import QwenVisionEncoder
from tutti_thinker.family import ThinkerFamily
from tutti_thinker.prompt.layout import Timeline, marker_ids


class QwenVlThinker(ThinkerFamily):
    def read_decoder(self, config: dict[str, Any]) -> tuple[DecoderConfig, int | None]:
        return DecoderConfig.read(config.get("text_config") or config, qkv_bias=True), None

    def load_encoders(self, config: dict[str, Any], files: ModelFiles, checkpoint: Checkpoint) -> None:
        kind, vision = Qwen2_5_VisionTransformerPretrainedModel, config["vision_config"]
        self.vision = QwenVisionEncoder(
            kind, vision, files, checkpoint, "visual", self.backend, self.settings.max_input_pixels
        )
        self.timeline = Timeline(marker_ids(config, "image", "video"), vision["tokens_per_second"])
