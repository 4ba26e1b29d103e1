"""Kokoro's spec."""

from tutti.families import FamilySpec, Preset

SPEC = FamilySpec(memory_weights={}, presets={"kokoro": Preset("onnx-community/Kokoro-82M-v1.0-ONNX")})
