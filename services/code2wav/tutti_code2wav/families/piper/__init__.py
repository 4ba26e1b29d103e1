"""Piper's vocoder, rebuilt from a voice's ONNX graph."""
