"""Qwen3-Omni's talker and its code predictor."""
