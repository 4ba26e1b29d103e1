"""Qwen-Image: its prompt encoder, denoising steps and VAE."""
