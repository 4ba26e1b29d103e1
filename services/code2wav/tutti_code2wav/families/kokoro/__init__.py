"""Kokoro's vocoder, an iSTFTNet, rebuilt from the weights of its ONNX graph."""
