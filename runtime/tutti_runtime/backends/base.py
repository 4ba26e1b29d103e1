"""The back-end interface. It is plain PyTorch, so it runs unchanged on any device that torch supports."""

from tutti_runtime.backends.codec_ops import CodecOps
from tutti_runtime.backends.decoder_ops import Angles as Angles
from tutti_runtime.backends.decoder_ops import BlocksOp as BlocksOp
from tutti_runtime.backends.decoder_ops import Chooser as Chooser
from tutti_runtime.backends.decoder_ops import DenseBlock as DenseBlock
from tutti_runtime.backends.decoder_ops import GroupedOp as GroupedOp
from tutti_runtime.backends.decoder_ops import Kv as Kv
from tutti_runtime.backends.decoder_ops import Layout as Layout
from tutti_runtime.backends.decoder_ops import Plan as Plan
from tutti_runtime.backends.decoder_ops import integers as integers
from tutti_runtime.backends.device import Op as Op
from tutti_runtime.backends.device import Step as Step
from tutti_runtime.backends.packed_ops import PackedOps


class Backend(PackedOps, CodecOps):
    """Every member has a working default. Override only what your device does faster, or cannot do that way.

    Start with these ten:

    - `Device`: `device_count`, `auto_dtype` and `capture` (graph replay).
    - `DecoderOps`: `linear`, `rms_norm`, and for paged attention `new_kv`, `plan`, `write_kv` and `attend`.
    - `CodecOps`: `conv1d`.
    """
