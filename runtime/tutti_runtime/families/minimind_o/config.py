"""What MiniMind-O's thinker and talker must agree on."""

from typing import Any

from tutti.hub import ModelFiles
from tutti_runtime.checkpoints.reader import Checkpoint
from tutti_runtime.layers.config import DecoderConfig

BRIDGE = "minimind_o.bridge"

END_TOKEN = 2
# "<think>\n" at the end of a prompt, and "</think>\n\n". The talker does not speak the tokens between.
THINK_START = (25, 234)
THINK_END = (26, 234, 234)

# The authors' values for settings that the weights' shapes do not reveal.
_DEFAULTS = {
    "max_position_embeddings": 32768,
    "rope_theta": 1e6,
    "eos_token_id": END_TOKEN,
    "tie_word_embeddings": True,
    "num_experts_per_tok": 1,
    "norm_topk_prob": True,
    "audio_ids": [16],
    "image_ids": [12],
    "audio_hidden_size": 512,
    "image_hidden_size": 768,
    "image_token_len": 64,
}
_YARN = {"rope_type": "yarn", "factor": 16, "original_max_position_embeddings": 2048, "attention_factor": 1.0}


def read_config(files: ModelFiles, checkpoint: Checkpoint) -> dict[str, Any]:
    """config.json, or for the authors' bare .pth files what their shapes imply."""
    return _DEFAULTS | (files.read_json("config.json", optional=True) or _implied_config(checkpoint))


def thinker_config(config: dict[str, Any]) -> DecoderConfig:
    rope = {"rope_theta": config["rope_theta"]} | (_YARN if config.get("inference_rope_scaling") else {})
    return DecoderConfig.read(
        config | {"rope_parameters": rope}, qk_norm=True, moe=bool(config.get("use_moe"))
    )


def _implied_config(checkpoint: Checkpoint) -> dict[str, Any]:
    def size(name: str, axes: int = 1) -> int:
        return len(checkpoint.take(f"{name}.weight", *[None] * axes))

    block = "model.layers.0"
    head_dim = size(f"{block}.self_attn.q_norm")
    experts = checkpoint.count(f"{block}.mlp.experts")
    ffn = size(f"{block}.mlp{'.experts.0' if experts else ''}.up_proj", 2)
    return {
        "num_hidden_layers": checkpoint.count("model.layers"),
        "hidden_size": size("model.norm"),
        "head_dim": head_dim,
        "num_attention_heads": size(f"{block}.self_attn.q_proj", 2) // head_dim,
        "num_key_value_heads": size(f"{block}.self_attn.k_proj", 2) // head_dim,
        "intermediate_size": ffn,
        "moe_intermediate_size": ffn,
        "use_moe": bool(experts),
        "num_experts": experts,
        "num_talker_hidden_layers": checkpoint.count("talker.layers"),
        "talker_hidden_size": size("talker.norm"),
    }
