"""The back-end interface. It is plain PyTorch, so it runs unchanged on any device that torch supports."""

from tutti_runtime.backends.codec_ops import CodecOps
from tutti_runtime.backends.decoder_ops import (
    BlocksOp,
    Chooser,
    DecoderOps,
    DenseBlock,
    GroupedOp,
    Kv,
    Layout,
    Plan,
    integers,
)
from tutti_runtime.backends.device import Op, Step

__all__ = [
    "Backend",
    "BlocksOp",
    "Chooser",
    "DenseBlock",
    "GroupedOp",
    "Kv",
    "Layout",
    "Op",
    "Plan",
    "Step",
    "integers",
]


class Backend(DecoderOps, CodecOps):
    """Every member has a working default. Override only what your device does faster, or cannot do that way.

    Start with these ten:

    - `Device`: `device_count`, `auto_dtype` and `capture` (graph replay).
    - `DecoderOps`: `linear`, `rms_norm`, and for paged attention `new_kv`, `plan`, `write_kv` and `attend`.
    - `CodecOps`: `conv1d`.
    """
