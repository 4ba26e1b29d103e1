"""Quantized checkpoints: each published format is read into one of two kinds of weight."""
