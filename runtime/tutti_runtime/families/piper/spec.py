"""Piper's spec. A voice's name or .onnx file is a model too, as in `--tts-model en_US-john-medium`."""

from tutti.families import FamilySpec, Preset
from tutti.hub import ModelFiles

REPOSITORY = "rhasspy/piper-voices"

SPEC = FamilySpec(
    memory_weights={},
    presets={"piper": Preset(REPOSITORY)},
    weight_files=dict.fromkeys(("*.onnx", "[a-z][a-z]_[A-Z][A-Z]-*-*", "piper-voices"), ModelFiles),
)
