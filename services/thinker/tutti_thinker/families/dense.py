"""Dense Llama, Qwen2 (and 2.5) and Qwen3."""

from typing import Any

from tutti.gguf.config import ROPE_DIVISORS
from tutti.hub import ModelFiles
from tutti.v1.stage_pb2 import Sampling
from tutti_runtime.checkpoints.reader import Checkpoint
from tutti_runtime.layers.config import DecoderConfig
from tutti_thinker.family import ThinkerFamily

# Qwen3's card has values for both modes, but its generation_config.json holds only those for thinking.
_QWEN3_THINKING = Sampling(temperature=0.6, top_k=20, top_p=0.95)
_QWEN3_DIRECT = Sampling(temperature=0.7, top_k=20, top_p=0.8)


class DenseThinker(ThinkerFamily):
    def read_config(self, files: ModelFiles, checkpoint: Checkpoint) -> dict[str, Any]:
        config = super().read_config(files, checkpoint)
        if ROPE_DIVISORS in checkpoint:
            config["rope_parameters"]["frequency_divisors"] = checkpoint.take(ROPE_DIVISORS, None).tolist()
        return config

    def read_decoder(self, config: dict[str, Any]) -> tuple[DecoderConfig, int | None]:
        kind = config["model_type"]
        # A file with other values was written for a fine-tune, or by the user.
        if kind == "qwen3" and self.sampling in (_QWEN3_THINKING, Sampling()):
            self.sampling_without_thinking = _QWEN3_DIRECT
        return DecoderConfig.read(config, qkv_bias=kind == "qwen2", qk_norm=kind == "qwen3"), None
