"""Qwen-Image: its entry in the catalogue, and its tiny checkpoint."""
