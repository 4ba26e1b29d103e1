"""Dense Llama, Qwen2 (and 2.5) and Qwen3."""

from typing import Any

from tutti_runtime.layers.config import DecoderConfig
from tutti_thinker.family import ThinkerFamily


class DenseThinker(ThinkerFamily):
    def read_decoder(self, config: dict[str, Any]) -> tuple[DecoderConfig, int | None]:
        kind = config["model_type"]
        return DecoderConfig.read(config, qkv_bias=kind == "qwen2", qk_norm=kind == "qwen3"), None
