"""What the thinkers of Qwen2.5-Omni and Qwen3-Omni share."""

from typing import Any

from tutti.hub import ModelFiles
from tutti.v1.stage_pb2 import Sampling
from tutti_runtime.checkpoints.reader import Checkpoint
from tutti_thinker.families.qwen_vision import QwenVisionEncoder
from tutti_thinker.family import ThinkerFamily
from tutti_thinker.media.audio_encoder import AudioEncoder


class QwenOmniThinker(ThinkerFamily):
    prefix = "thinker."
    borrows_ears = False
    sampling = Sampling(temperature=0)
    # transformers' classes for its encoders.
    vision_type: type
    audio_type: type
    pads_with_silence = False

    def load_encoders(self, config: dict[str, Any], files: ModelFiles, checkpoint: Checkpoint) -> None:
        vision, pixels = config["vision_config"], self.settings.max_input_pixels
        self.vision = QwenVisionEncoder(
            self.vision_type, vision, files, checkpoint, "thinker.visual", self.backend, pixels
        )
        self.audio = AudioEncoder(
            self.audio_type,
            config["audio_config"],
            checkpoint,
            "thinker.audio_tower",
            self.backend,
            tokens_per_second=config["position_id_per_seconds"],
            pads_with_silence=self.pads_with_silence,
        )
