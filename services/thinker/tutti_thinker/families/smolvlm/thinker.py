"""The thinker of the model types `idefics3` and `smolvlm`. Whisper does its ASR, and Piper its TTS."""

from typing import Any

from transformers.models.idefics3.configuration_idefics3 import Idefics3VisionConfig
from transformers.models.llama.configuration_llama import LlamaConfig

from tutti.errors import SetupError, quoted
from tutti.hub import ModelFiles
from tutti.v1.stage_pb2 import Sampling
from tutti_runtime.checkpoints.reader import Checkpoint
from tutti_runtime.layers.config import DecoderConfig
from tutti_thinker.families.smolvlm.encoder import TileEncoder
from tutti_thinker.family import ThinkerFamily
from tutti_thinker.prompt.layout import Markers, Timeline

# transformers' values for a config.json that leaves them out.
_DEFAULTS = {"image_token_id": 128257, "scale_factor": 2}


class SmolVlmThinker(ThinkerFamily):
    decoder_name = "model.text_model"
    sampling = Sampling(temperature=0)

    def read_config(self, files: ModelFiles, checkpoint: Checkpoint) -> dict[str, Any]:
        """The published files leave out every size that equals transformers' default."""
        config = files.read_json("config.json")
        text, vision = config.get("text_config") or {}, config.get("vision_config") or {}
        if (kind := text.get("model_type", "llama")) != "llama":
            raise SetupError(
                f"The model {files.name} has a {quoted(kind)} decoder. Choose one that has Llama's."
            )
        sizes = {
            "text_config": LlamaConfig.from_dict(text).to_dict(),
            "vision_config": Idefics3VisionConfig().to_dict() | vision,
        }
        return _DEFAULTS | config | sizes

    def read_decoder(self, config: dict[str, Any]) -> tuple[DecoderConfig, int | None]:
        return DecoderConfig.read(config["text_config"]), None

    def load_encoders(self, config: dict[str, Any], files: ModelFiles, checkpoint: Checkpoint) -> None:
        self.vision = TileEncoder(config, files, checkpoint, self.backend)
        # The markers differ from tile to tile, so they are in each plan's texts.
        markers = Markers([], config["image_token_id"], [])
        self.timeline = Timeline({"image": markers, "video": markers})
