"""Qwen omni checkpoints of true width with random weights, cut in depth to fit a small machine."""

import torch

from tests.support.qwen_sizes import PUBLISHED
from tutti_runtime.families.qwen_omni.tiny import save_checkpoint
from tutti_runtime.families.qwen_omni.tiny_configs import merged

NAMES = {"qwen2_5_omni": "Qwen2.5-Omni-7B", "qwen3_omni_moe": "Qwen3-Omni-30B-A3B-Instruct"}

# Tutti and transformers, in two dtypes, hold the weights at once: 8 bytes a parameter. A whole vocabulary
# would not fit beside that, and would be most of so shallow a thinker, so it shrinks as the depth does.
_CUTS = {
    "qwen2_5_omni": {
        "thinker_config": {
            "text_config": {"num_hidden_layers": 1, "vocab_size": 5440},
            "audio_config": {"encoder_layers": 1},
            "vision_config": {"depth": 1, "fullatt_block_indexes": [0]},
        },
        "talker_config": {"num_hidden_layers": 1},
        "token2wav_config": {
            "dit_config": {"num_hidden_layers": 1, "look_ahead_layers": [0], "look_backward_layers": [0]}
        },
    },
    "qwen3_omni_moe": {
        "thinker_config": {
            "text_config": {"num_hidden_layers": 1, "vocab_size": 3168},
            "audio_config": {"encoder_layers": 1},
            "vision_config": {"depth": 1, "deepstack_visual_indexes": []},
        },
        "talker_config": {
            "accept_hidden_layer": 1,
            "text_config": {"num_hidden_layers": 1},
            "code_predictor_config": {"num_hidden_layers": 1},
        },
        "code2wav_config": {"num_hidden_layers": 1},
    },
}
_SAID = {
    "qwen2_5_omni": "Layers: thinker 1 of 28, talker 1 of 24, DiT 1 of 22, BigVGAN whole. Vocabulary 1/28.",
    "qwen3_omni_moe": "Layers: thinker 1 of 48, talker 1 of 20, code predictor 1 of 5, vocoder's transformer "
    "1 of 8, its convolutions whole. All 128 experts. Vocabulary 1/48.",
}


def save_cut(folder, kind, tiny):
    widths = {} if tiny else PUBLISHED[NAMES[kind]][1]
    return save_checkpoint(folder, kind, merged(widths, _CUTS[kind]), torch.bfloat16)


def describe_cut(kind, tiny):
    if tiny:
        return f"{NAMES[kind]} with tiny widths: these figures mean nothing."
    return f"{NAMES[kind]} at true width, random weights. {_SAID[kind]}"
