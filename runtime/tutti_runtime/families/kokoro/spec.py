"""Kokoro's spec."""

from tutti.families import FamilySpec, Preset

# For a vocoder, `suits_int8` allows convolutions in bfloat16 or int16.
_KOKORO = Preset("onnx-community/Kokoro-82M-v1.0-ONNX", suits_int8=True)

SPEC = FamilySpec(memory_weights={}, presets={"kokoro": _KOKORO})
