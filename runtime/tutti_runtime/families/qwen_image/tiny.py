"""Builds a tiny Qwen-Image checkpoint, in the layout that diffusers saves."""

from pathlib import Path
from typing import Any, TypeVar

import diffusers
import torch
import transformers
from tokenizers.pre_tokenizers import ByteLevel
from torch import nn

M = TypeVar("M", bound=nn.Module)

BYTES = sorted(ByteLevel.alphabet())

# Qwen/Qwen-Image's own.
_SCHEDULE: dict[str, Any] = {
    "base_image_seq_len": 256,
    "max_image_seq_len": 8192,
    "base_shift": 0.5,
    "max_shift": 0.9,
    "shift_terminal": 0.02,
    "use_dynamic_shifting": True,
}
TINY_TEXT = {
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e6, "mrope_section": [2, 3, 3]},
}
TINY_DENOISER = {
    "num_layers": 2,
    "num_attention_heads": 2,
    "attention_head_dim": 16,
    "axes_dims_rope": (4, 6, 6),
    "in_channels": 16,
    "out_channels": 4,
    "joint_attention_dim": 32,
}
TINY_VAE = {
    "base_dim": 8,
    "z_dim": 4,
    "dim_mult": [1, 2, 2, 2],
    "num_res_blocks": 1,
    "latents_mean": [0.3, -0.2, 0.1, -0.4],
    "latents_std": [1.5, 0.7, 2.0, 1.2],
}


def seeded(module: M, gain: float = 1.0) -> M:
    generator = torch.Generator().manual_seed(0)
    for name, weight in module.named_parameters():
        weight.data.normal_(generator=generator)
        if weight.squeeze().ndim > 1:
            weight.data.mul_(gain / weight[0].numel() ** 0.5)
        else:
            weight.data.mul_(0.1).add_("norm" in name and "bias" not in name)
    return module.eval()


def save_qwen_image(
    folder: Path,
    text: dict[str, Any] = TINY_TEXT,
    denoiser: dict[str, Any] = TINY_DENOISER,
    vae: dict[str, Any] = TINY_VAE,
    tokenizer: Any = None,
) -> Path:
    """In bfloat16, as published."""
    words = [*BYTES, "<|endoftext|>"]
    tokenizer = tokenizer or transformers.Qwen2Tokenizer({word: n for n, word in enumerate(words)}, [])
    tokenizer.add_special_tokens({"additional_special_tokens": ["<|im_start|>", "<|im_end|>"]})
    config = transformers.Qwen2_5_VLConfig(
        text_config={"vocab_size": len(tokenizer), "bos_token_id": None, "eos_token_id": None, **text},
        vision_config={
            "depth": 1,
            "hidden_size": 16,
            "intermediate_size": 16,
            "num_heads": 2,
            "out_hidden_size": 16,
        },
    )
    untyped: Any = diffusers  # Its type hints do not show that its models are torch modules.
    untyped.QwenImagePipeline(
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(**_SCHEDULE),
        vae=seeded(untyped.AutoencoderKLQwenImage(**vae)).bfloat16(),
        text_encoder=seeded(transformers.Qwen2_5_VLForConditionalGeneration(config)).bfloat16(),
        tokenizer=tokenizer,
        transformer=seeded(untyped.QwenImageTransformer2DModel(**denoiser)).bfloat16(),
    ).save_pretrained(folder)
    return folder
