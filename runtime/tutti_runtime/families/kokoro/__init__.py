"""Kokoro, a StyleTTS 2 model, from its ONNX export."""
