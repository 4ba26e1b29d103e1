"""Qwen-Image's spec and tiny checkpoint."""
