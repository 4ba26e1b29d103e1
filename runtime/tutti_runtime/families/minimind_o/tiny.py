"""Builds a tiny dense MiniMind-O checkpoint, without its audio and vision encoders."""

import json
import math
from pathlib import Path
from typing import Any

import torch

from tutti_runtime.families.minimind_o.mimi import CODE_COUNT, CODEBOOKS
from tutti_runtime.tiny.tokenizer import save_tokenizer

TINY = {
    "model_type": "minimind-o",
    "vocab_size": 320,
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 96,
    "talker_hidden_size": 128,
    "num_talker_hidden_layers": 2,
    "max_position_embeddings": 2048,
    "rms_norm_eps": 1e-6,
}
_AUDIO_IDS = 2112
_SPEAKER_WIDTH = 192

_Shapes = dict[str, tuple[int, ...]]


def save_minimind_o(folder: Path, config: dict[str, Any] = TINY, adapter_rank: int = 16) -> Path:
    """Pickled bfloat16, as published. No id that would end the speech is ever likely."""
    generator, weights = torch.Generator().manual_seed(0), {}
    for name, shape in (_thinker(config) | _talker(config, adapter_rank)).items():
        noise = torch.randn(shape, generator=generator)
        noise = noise / shape[1] ** 0.5 if len(shape) == 2 else 0.1 * noise + ("bias" not in name)
        if name.startswith("talker.lm_head"):
            noise[CODE_COUNT:] = 0
        weights[name] = noise.bfloat16()
    weights["lm_head.weight"] = weights["model.embed_tokens.weight"]
    folder.mkdir(parents=True)
    (folder / "config.json").write_text(json.dumps(config))
    torch.save(weights, folder / "pytorch_model.bin")
    save_tokenizer(folder, "qwen2_5_vl")  # Any that has ChatML's markers will do.
    return folder


def _thinker(config: dict[str, Any]) -> _Shapes:
    hidden, layers = config["hidden_size"], config["num_hidden_layers"]
    heads, kv_heads, size = config["num_attention_heads"], config["num_key_value_heads"], config["head_dim"]
    shapes = _decoder("model", hidden, layers, heads, kv_heads, size, config["intermediate_size"])
    for name, width in (("audio_proj.mlp", 512), ("vision_proj.mlp", 768)):
        shapes |= _biased(f"{name}.0", width) | _biased(f"{name}.1", hidden, width)
        shapes |= _biased(f"{name}.3", hidden, hidden)
    return shapes | {"model.embed_tokens.weight": (config["vocab_size"], hidden)}


def _talker(config: dict[str, Any], rank: int) -> _Shapes:
    hidden, layers = config["talker_hidden_size"], config["num_talker_hidden_layers"]
    shapes = _decoder("talker", hidden, layers, 8, 4, hidden // 8, math.ceil(math.pi * hidden / 64) * 64)
    for name, width in (("talker.embed_proj", config["hidden_size"]), ("talker.codec_proj", hidden)):
        shapes |= _biased(f"{name}.0", width, width) | _biased(f"{name}.2", hidden, width)
        shapes[f"{name}.3.weight"] = (hidden,)
    for codebook in range(CODEBOOKS):
        shapes[f"talker.embed_tokens.adapters.{codebook}.0.weight"] = (_AUDIO_IDS, rank)
        shapes[f"talker.embed_tokens.adapters.{codebook}.2.weight"] = (hidden, rank)
        shapes[f"talker.lm_head.adapters.{codebook}.0.weight"] = (rank, hidden)
        shapes[f"talker.lm_head.adapters.{codebook}.2.weight"] = (_AUDIO_IDS, rank)
    return shapes | {
        "talker.embed_tokens.base.weight": (_AUDIO_IDS, hidden),
        "talker.lm_head.base.weight": (_AUDIO_IDS, hidden),
        "talker.spk_proj.weight": (hidden, _SPEAKER_WIDTH),
        "talker.text_scale": (),
        "talker.audio_scale": (),
    }


def _decoder(name: str, hidden: int, layers: int, heads: int, kv_heads: int, size: int, ffn: int) -> _Shapes:
    block: _Shapes = {
        "input_layernorm": (hidden,),
        "self_attn.q_proj": (heads * size, hidden),
        "self_attn.k_proj": (kv_heads * size, hidden),
        "self_attn.v_proj": (kv_heads * size, hidden),
        "self_attn.o_proj": (hidden, heads * size),
        "self_attn.q_norm": (size,),
        "self_attn.k_norm": (size,),
        "post_attention_layernorm": (hidden,),
        "mlp.gate_proj": (ffn, hidden),
        "mlp.up_proj": (ffn, hidden),
        "mlp.down_proj": (hidden, ffn),
    }
    shapes = {f"{name}.layers.{n}.{key}.weight": shape for n in range(layers) for key, shape in block.items()}
    return shapes | {f"{name}.norm.weight": (hidden,)}


def _biased(name: str, *shape: int) -> _Shapes:
    return {f"{name}.weight": shape, f"{name}.bias": shape[:1]}
