"""Qwen-Image: its prompt encoder, denoising steps and VAE."""

from tutti_diffusion.families.qwen_image.pipeline import QwenImage

__all__ = ["QwenImage"]
