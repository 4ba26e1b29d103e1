"""Qwen2.5-Omni's vocoder: a diffusion transformer, then BigVGAN."""
