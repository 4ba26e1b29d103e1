"""Piper's spec. A voice's name or .onnx file is a model too, as in `--tts-model en_US-john-medium`."""

from tutti.families import FamilySpec, Preset
from tutti.hub import ModelFiles

REPOSITORY = "rhasspy/piper-voices"
# With the quality, since a language model's name may also begin with a locale.
_VOICE_NAMES = [f"[a-z][a-z]_[A-Z][A-Z]-*-{quality}" for quality in ("x_low", "low", "medium", "high")]

SPEC = FamilySpec(
    memory_weights={},
    presets={"piper": Preset(REPOSITORY)},
    weight_files=dict.fromkeys(("*.onnx", *_VOICE_NAMES, "piper-voices"), ModelFiles),
)
