"""Gets the model of `semantic_vad` in the background, at its first use. Until then, silence decides."""

import functools
import logging
import threading
import time
from pathlib import Path

import numpy as np

from tutti import hub, vad
from tutti.errors import SetupError
from tutti.settings import NO_MODEL
from tutti.sound import BYTES_PER_MS, SAMPLE_RATE
from tutti.v1.stage_pb2 import Notice
from tutti_gateway.api.realtime.audio.formats import Resampler
from tutti_gateway.api.realtime.turns.smart_turn import CONTEXT_MS, SmartTurn

logger = logging.getLogger(__name__)

FILE_NAME = "smart-turn-v3.2-cpu.onnx"
UNAVAILABLE = Notice(
    code="turn_model_unavailable",
    message="The model of semantic_vad is not loaded, so silence_duration_ms ended this turn. "
    "See --turn-model, and the gateway's log.",
)
_RETRY_SECONDS = 300


class TurnModel:
    def __init__(self, name: str) -> None:
        """`name` is a file, a folder or a name on the hub."""
        self._name = name
        self._model: SmartTurn | None = None
        # Held while a file on this machine is being loaded, but never during a download.
        self._loading = threading.Lock()
        self._retry_at = float("inf") if name == NO_MODEL else 0.0

    def prepare(self) -> None:
        """Returns at once."""
        if time.monotonic() >= self._retry_at:
            self._retry_at = float("inf")
            self._loading.acquire()
            # A daemon, so that a hub that does not answer cannot delay the gateway's exit.
            threading.Thread(target=self._load, name="turn-model", daemon=True).start()

    def probability(self, pcm: bytes | bytearray) -> float | None:
        """That the turn so far is complete, or None without the model. Call it off the event loop."""
        with self._loading:
            model = self._model
        if model is None:
            return None
        resampler = Resampler(SAMPLE_RATE, vad.RATE)
        resampled = resampler.convert(bytes(pcm[-CONTEXT_MS * BYTES_PER_MS :])) + resampler.finish()
        return model.probability(np.frombuffer(resampled, "<i2") / np.float32(32768))

    def _load(self) -> None:
        try:
            try:
                if path := self._local_file():
                    self._model = SmartTurn(path)
            finally:
                self._loading.release()
            if not self._model:
                logger.info(
                    "downloading %s for semantic_vad. Until it is here, silence ends turns", self._name
                )
                self._model = SmartTurn(hub.ModelFiles(self._name, "--turn-model").get(FILE_NAME))
        except Exception as error:
            problem = f"{self._name} is not Smart Turn v3 ({error}). Give --turn-model its {FILE_NAME}."
            reason = error if isinstance(error, SetupError) else problem
            logger.warning("semantic_vad has no model, so silence ends its turns. %s", reason)
            self._retry_at = time.monotonic() + _RETRY_SECONDS

    def _local_file(self) -> Path | None:
        if (path := hub.expanded(self._name)).is_file():
            return path
        if path.suffix == ".onnx":
            raise SetupError(f"There is no file {self._name}. Check --turn-model.")
        return hub.ModelFiles(self._name, "--turn-model").at_hand(FILE_NAME)


@functools.cache
def turn_model(name: str) -> TurnModel:
    """All sessions share one."""
    return TurnModel(name)
