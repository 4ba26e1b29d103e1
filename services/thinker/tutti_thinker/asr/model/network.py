"""Whisper's encoder and decoder, on a back end's operations. Nothing here changes after loading."""

from typing import Any

from tutti_runtime.backends.base import Backend
from tutti_runtime.checkpoints.reader import Checkpoint
from tutti_thinker.asr.model.decoder import Decoder
from tutti_thinker.asr.model.encoder import Encoder
from tutti_thinker.asr.model.layers import Loader


class WhisperModel:
    def __init__(self, config: dict[str, Any], checkpoint: Checkpoint, backend: Backend) -> None:
        load = Loader(checkpoint, backend, config["d_model"])
        # The decoder first, to lower peak memory: loading its embedding makes large temporary copies.
        self.decoder = Decoder(load, config)
        self.encoder = Encoder(load, config)
        checkpoint.finish()
