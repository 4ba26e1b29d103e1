"""Seeded pipelines, saved by diffusers, with weights large enough that the prompt shows in the pixels."""

import functools
import tempfile
from pathlib import Path

import diffusers
import numpy as np
import torch
import transformers
from diffusers.pipelines.stable_diffusion import StableDiffusionSafetyChecker

from tutti_runtime.families.qwen_image.tiny import BYTES, save_qwen_image, seeded

_HOME = tempfile.TemporaryDirectory(prefix="tutti-pipelines-")


@functools.cache
def tiny_qwen_image():
    return save_qwen_image(Path(_HOME.name) / "qwen-image")


@functools.cache
def tiny_lcm():
    """The same pipeline, scheduler and safety checker as the default image model's."""
    folder = Path(_HOME.name) / "lcm"
    words = [*BYTES, *(f"{byte}</w>" for byte in BYTES), "<|startoftext|>", "<|endoftext|>"]
    text = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    ids = {"vocab_size": len(words), "bos_token_id": len(words) - 2, "eos_token_id": len(words) - 1}
    unet = diffusers.UNet2DConditionModel(
        sample_size=16,
        block_out_channels=(8, 8),
        layers_per_block=1,
        down_block_types=("DownBlock2D", "CrossAttnDownBlock2D"),
        up_block_types=("CrossAttnUpBlock2D", "UpBlock2D"),
        cross_attention_dim=16,
        attention_head_dim=2,
        norm_num_groups=2,
        time_cond_proj_dim=8,
    )
    vae = diffusers.AutoencoderKL(
        block_out_channels=(8, 8),
        down_block_types=("DownEncoderBlock2D",) * 2,
        up_block_types=("UpDecoderBlock2D",) * 2,
        norm_num_groups=2,
    )
    sight = transformers.CLIPConfig(vision_config=text | {"image_size": 16, "patch_size": 8})
    diffusers.LatentConsistencyModelPipeline(
        vae=seeded(vae),
        text_encoder=seeded(transformers.CLIPTextModel(transformers.CLIPTextConfig(**text, **ids))),
        tokenizer=transformers.CLIPTokenizer(
            {word: n for n, word in enumerate(words)}, [], model_max_length=77
        ),
        unet=seeded(unet),
        scheduler=diffusers.LCMScheduler(),
        safety_checker=StableDiffusionSafetyChecker(sight),
        feature_extractor=transformers.CLIPImageProcessorPil(size=16, crop_size=16),
    ).save_pretrained(folder)
    index = folder / "model_index.json"
    index.write_text(index.read_text().replace("CLIPImageProcessorPil", "CLIPImageProcessor"))
    return folder


@functools.cache
def reference(folder, dtype):
    pipeline = diffusers.DiffusionPipeline.from_pretrained(folder, dtype=dtype)
    pipeline.set_progress_bar_config(disable=True)
    return pipeline


def expected_pixels(folder, seed, steps, dtype=torch.float32, **options):
    generator = torch.Generator().manual_seed(seed)
    output = reference(folder, dtype)(num_inference_steps=steps, generator=generator, **options)
    return np.asarray(output.images[0])


def assert_same_picture(found, expected):
    """Sums taken in another order may round a rare value to the next level."""
    difference = np.abs(np.asarray(found, int) - expected)
    assert expected.std() > 10
    assert difference.max() <= 1
    assert difference.mean() < 0.01
