"""The thinker's decoder as a model that vLLM can load: a config, and links to the shards that it needs."""

import hashlib
import json
import shutil
import tempfile
from pathlib import Path
from typing import Any

from tutti.hub import ModelFiles, cache_folder
from tutti.quantization import MODELSLIM_DESCRIPTION
from tutti_thinker.family import ThinkerFamily
from tutti_thinker.vllm.quantized import modelslim_config, quantization_config

ARCHITECTURE = "TuttiThinker"


def model_folder(family: ThinkerFamily, files: ModelFiles) -> Path:
    """Named by a hash of its content, since the name is part of vLLM's key for compiled graphs."""
    own = _media_config(family) if family.timeline else files.read_json("config.json")
    config = own | {"tie_word_embeddings": family.head_is_tied}
    shards = [path.absolute() for path in family.decoder_files]
    if quantization := quantization_config(files, family.prefix, shards):
        config["quantization_config"] = quantization
    contents = {"config.json": config, MODELSLIM_DESCRIPTION: modelslim_config(files, family.prefix)}
    texts = {name: json.dumps(content) for name, content in contents.items() if content}
    name = hashlib.sha256(f"{texts}{shards}".encode()).hexdigest()[:16]
    try:
        root = cache_folder() / "vllm"
        root.mkdir(parents=True, exist_ok=True)
        staging = Path(tempfile.mkdtemp(dir=root))
    except OSError:  # With no home or a read-only one, only the reuse of compiled graphs is lost.
        return _filled(Path(tempfile.mkdtemp(prefix="tutti-vllm-")), texts, shards)
    try:
        _filled(staging, texts, shards).rename(root / name)
    except OSError:  # An earlier start has made it.
        shutil.rmtree(staging)
    return root / name


def _filled(folder: Path, texts: dict[str, str], shards: list[Path]) -> Path:
    for name, text in texts.items():
        (folder / name).write_text(text)
    for shard in shards:
        (folder / shard.name).symlink_to(shard)
    return folder


def _media_config(family: ThinkerFamily) -> dict[str, Any]:
    """A multimodal thinker runs on vLLM's Qwen2 layers, or on its Qwen3 MoE layers."""
    sizes, experts = family.sizes, family.sizes.experts
    additions = len(family.config.get("vision_config", {}).get("deepstack_visual_indexes", ()))
    config: dict[str, Any] = {
        "architectures": [ARCHITECTURE],
        "model_type": "qwen3_moe" if experts else "qwen2",
        "vocab_size": family.vocabulary_size,
        "num_hidden_layers": sizes.layers,
        "hidden_size": sizes.hidden,
        "num_attention_heads": sizes.heads,
        "num_key_value_heads": sizes.kv_heads,
        "head_dim": sizes.head_dim,
        "intermediate_size": sizes.ffn,
        "rms_norm_eps": sizes.eps,
        "attention_bias": sizes.qkv_bias,
        "max_position_embeddings": sizes.max_positions + spare_rows(family),
        # This makes vLLM ask the model for three-axis positions. The model applies them itself.
        "rope_parameters": {"rope_type": "default", "mrope_section": sizes.rope["mrope_section"]},
        "tutti": {"prefix": family.prefix, "keep": family.keep, "rope": sizes.rope, "additions": additions},
    }
    if experts:
        config |= {
            "num_experts": experts.count,
            "num_experts_per_tok": experts.per_token,
            "moe_intermediate_size": experts.ffn,
            "norm_topk_prob": experts.normalized,
            "shared_expert_intermediate_size": experts.shared_ffn,
            "mlp_only_layers": sorted(experts.dense_layers),
        }
    return config


def spare_rows(family: ThinkerFamily) -> int:
    """vLLM computes a row only to choose the next token, so the context's last state needs one more."""
    return 1 if family.states_name else 0
