"""Opens the checkpoint of the Mimi codec. The talker uses its encoder, and code2wav its decoder."""

from typing import Any

from transformers.models.mimi.configuration_mimi import MimiConfig

from tutti.errors import SetupError, quoted
from tutti.hub import ModelFiles
from tutti.settings import ModelSettings
from tutti_runtime.checkpoints.reader import Checkpoint
from tutti_runtime.families.minimind_o.spec import CODEC_MODEL

CODES = "mimi.codes"
# MiniMind-O uses the first 8 of Mimi's 32 codebooks.
CODEBOOKS = 8
CODE_COUNT = 2048

# What the talker's codes and the streamed decoder assume.
_REQUIRED = {
    "codebook_size": CODE_COUNT,
    "audio_channels": 1,
    "use_causal_conv": True,
    "use_conv_shortcut": False,
    "pad_mode": "constant",
    "trim_right_ratio": 1,
    "hidden_act": "gelu",
}


def open_mimi(settings: ModelSettings) -> tuple[Any, Checkpoint]:
    """Its config and its weights."""
    files = ModelFiles(settings.value_of(CODEC_MODEL), "--codec-model")
    stored = files.read_json("config.json")
    for key, wanted in {"model_type": "mimi", **_REQUIRED}.items():
        if (value := stored.get(key, _REQUIRED.get(key))) != wanted:
            raise SetupError(
                f"The codec {files.name} has the {key} {quoted(value)}, where MiniMind-O needs {wanted!r}. "
                "Give --codec-model a copy of kyutai/mimi."
            )
    # If taken from the file, this could name a kernel on the hub, which transformers would fetch and run.
    stored["attn_implementation"] = "sdpa"
    return MimiConfig(**stored), Checkpoint(files)
