"""Quantized editions of a real model, each made by its format's own tool."""
