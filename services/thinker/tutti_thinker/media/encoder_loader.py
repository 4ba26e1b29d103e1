"""Builds one of transformers' encoders on a back end, with a checkpoint's weights."""

from typing import Any

from tutti_runtime.backends import Backend
from tutti_runtime.checkpoints.reader import Checkpoint
from tutti_runtime.layers.hf_modules import load_module


def load_encoder(
    kind: Any, config: dict[str, Any], checkpoint: Checkpoint, name: str, backend: Backend
) -> Any:
    settings = kind.config_class.from_dict(config, attn_implementation="sdpa")
    return load_module(lambda: kind(settings), checkpoint, name, backend)
