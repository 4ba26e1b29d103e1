"""Qwen2.5-Omni's vocoder: a diffusion transformer, then BigVGAN."""

from tutti_code2wav.families.qwen2_5_omni.vocoder import Qwen25OmniVocoder

__all__ = ["Qwen25OmniVocoder"]
