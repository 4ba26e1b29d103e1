"""Piper's vocoder, rebuilt from a voice's ONNX graph."""

from tutti_code2wav.families.piper.vocoder import PiperVocoder

__all__ = ["PiperVocoder"]
