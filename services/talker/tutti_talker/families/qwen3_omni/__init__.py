"""Qwen3-Omni's talker and its code predictor."""

from tutti_talker.families.qwen3_omni.talker import Qwen3OmniTalker

__all__ = ["Qwen3OmniTalker"]
