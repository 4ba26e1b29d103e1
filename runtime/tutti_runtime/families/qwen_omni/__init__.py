"""What the stages of Qwen2.5-Omni and Qwen3-Omni share."""
