"""Voice activity detection (VAD) with Silero's model, for the gateway and the thinker."""

import functools
from importlib.metadata import distribution
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

RATE = 16_000
# The samples that one probability stands for: 32 ms.
WINDOW = 512
# The model also reads this many samples from the end of the previous window.
_OVERLAP = 64


class Silero:
    """The model's state on one stream of mono samples at `RATE`."""

    def __init__(self) -> None:
        self._unread: NDArray[np.float32] = np.zeros(_OVERLAP, np.float32)
        self.forget()

    def forget(self) -> None:
        """Resets what the model remembers of the sound so far."""
        self._hidden = self._cell = np.zeros((1, 1, 128), np.float32)

    def probabilities(self, samples: NDArray[np.float32]) -> NDArray[np.float32]:
        """The probability of speech in each window that `samples` completes."""
        samples = np.concatenate((self._unread, samples))
        count = (len(samples) - _OVERLAP) // WINDOW
        self._unread = samples[count * WINDOW :]
        if not count:
            return np.zeros(0, np.float32)
        windows = np.lib.stride_tricks.sliding_window_view(samples, _OVERLAP + WINDOW)[::WINDOW]
        inputs = {"input": np.ascontiguousarray(windows), "h": self._hidden, "c": self._cell}
        found, self._hidden, self._cell = _model().run(["speech_probs", "hn", "cn"], inputs)
        return np.ravel(found)


def onnx_session(path: Path) -> Any:
    """Runs on the caller's thread alone."""
    import onnxruntime  # A gateway that serves no Realtime session does not load it.

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = options.inter_op_num_threads = 1
    # On x86 without VNNI, the default int8 products saturate. Smart Turn then ends turns too early.
    options.add_session_config_entry("session.x64quantprecision", "1")
    return onnxruntime.InferenceSession(str(path), options, providers=["CPUExecutionProvider"])


@functools.cache
def _model() -> Any:
    """Only the file of `silero-vad` is read. Importing that package would import torch."""
    # This export takes any number of windows in one call.
    path = distribution("silero-vad").locate_file("silero_vad/data/silero_vad_16k_sequence.onnx")
    return onnx_session(Path(str(path)))
