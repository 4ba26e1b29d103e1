"""Qwen2.5-Omni-7B with random weights of true size."""

import os

import torch

from tests.support.qwen_sizes import PUBLISHED
from tutti_runtime.families.qwen_omni.tiny import save_checkpoint
from tutti_runtime.families.qwen_omni.tiny_configs import merged

# The prompts are text, so the encoders never run.
SHALLOW_ENCODERS = {
    "thinker_config": {
        "audio_config": {"encoder_layers": 1},
        "vision_config": {"depth": 1, "fullatt_block_indexes": [0]},
    }
}


def random_weights(root, is_tiny):
    kind, sizes = PUBLISHED["Qwen2.5-Omni-7B"]
    folder = root / ("tiny" if is_tiny else "7B")
    if not folder.exists():
        sizes, unfinished = merged({} if is_tiny else sizes, SHALLOW_ENCODERS), root / f"new-{os.getpid()}"
        save_checkpoint(unfinished, kind, sizes, torch.bfloat16).rename(folder)
    return folder
