"""A GGUF header in transformers' terms: the config, the sampling defaults and the names of the tensors."""

import math
from collections.abc import Iterator
from typing import Any

from tutti.errors import quoted
from tutti.gguf.header import Header

# Llama 3 stores the divisor of each rotary frequency, in place of its `rope_scaling`.
ROPE_DIVISORS = "rope_freqs.weight"

# llama.cpp's names for them are also transformers' model types.
_ARCHITECTURES = ("llama", "qwen2", "qwen3")
_DENSE_ONLY = f"Tutti reads GGUF files of dense text models ({', '.join(_ARCHITECTURES)})."
_OTHER_EDITION = "Serve its safetensors edition, in 16 bits or as AWQ, GPTQ or FP8."
_SAMPLING = {
    "temp": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "penalty_repeat": "repetition_penalty",
}
# Files from before those keys have lost their authors' values, and are known by how llama.cpp runs them.
_LLAMA_CPP_SAMPLING = {"temperature": 0.8, "top_k": 40, "top_p": 0.95}
# Qwen3's authors publish the same values for every size.
_AUTHORS_SAMPLING = {"qwen3": {"temperature": 0.6, "top_k": 20, "top_p": 0.95}}
_ROPE_SCALING = {
    "original_context_length": "original_max_position_embeddings",
    "yarn_attn_factor": "attention_factor",
    "yarn_beta_fast": "beta_fast",
    "yarn_beta_slow": "beta_slow",
}

# A tensor's name in the file, its name in transformers, and its shape.
_Tensor = tuple[str, str, tuple[int, ...]]


def model_config(header: Header) -> dict[str, Any]:
    """What config.json would hold. Raises SetupError for a model that Tutti cannot run."""
    kind = _architecture(header)

    def size(key: str, default: int | None = None) -> int:
        if (value := header.get(f"{kind}.{key}", int, default)) <= 0:
            raise header.error(f"has {value} in the key {kind}.{key}")
        return value

    hidden, heads = size("embedding_length"), size("attention.head_count")
    head_dim = size("attention.key_length", hidden // heads)
    for key in ("attention.value_length", "rope.dimension_count"):
        if size(key, head_dim) != head_dim:
            fault = f"has a {kind}.{key} that differs from its heads' width, which Tutti does not run"
            raise header.error(fault, "Choose another model.")
    if not header.tensors.get("token_embd.weight", (0, ()))[1]:
        raise header.error("lacks the tensor token_embd.weight")
    return {
        "model_type": kind,
        "vocab_size": header.tensors["token_embd.weight"].shape[0],
        "hidden_size": hidden,
        "intermediate_size": size("feed_forward_length"),
        "num_hidden_layers": size("block_count"),
        "num_attention_heads": heads,
        "num_key_value_heads": size("attention.head_count_kv", heads),
        "head_dim": head_dim,
        "max_position_embeddings": size("context_length"),
        "rms_norm_eps": header.get(f"{kind}.attention.layer_norm_rms_epsilon", float),
        "rope_parameters": _rope(header, kind),
        "attention_bias": "blk.0.attn_output.bias" in header.tensors,
        "mlp_bias": "blk.0.ffn_down.bias" in header.tensors,
        "tie_word_embeddings": "output.weight" not in header.tensors,
        "quantization_config": {"quant_method": "gguf"},
    }


def generation_config(header: Header) -> dict[str, Any]:
    stored = {}
    for short, name in _SAMPLING.items():
        if (key := f"general.sampling.{short}") in header.keys:
            value = header.get(key, float)
            if not math.isfinite(value):
                raise header.error(f"has {value} in the key {key}")
            stored[name] = max(int(value), 0) if name == "top_k" else round(value, 6)  # From float32.
    return stored or _AUTHORS_SAMPLING.get(header.keys["general.architecture"], _LLAMA_CPP_SAMPLING)


def tensor_names(header: Header, config: dict[str, Any]) -> dict[str, str]:
    """Each tensor's name in the file, by its name in transformers. The file must hold exactly these."""
    names = {}
    for stored, name, shape in _tensors(header, config):
        if stored not in header.tensors:
            raise header.error(f"lacks the tensor {stored}")
        if (found := header.tensors[stored].shape) != shape:
            raise header.error(f"has {stored} in the shape {list(found)}, but its keys imply {list(shape)}")
        names[name] = stored
    if unknown := header.tensors.keys() - names.values():
        fault = (
            f"has the tensor {quoted(min(unknown))}, which Tutti's {config['model_type']} has no place for"
        )
        raise header.error(fault, "Choose another model.")
    return names


def _architecture(header: Header) -> str:
    if header.keys.get("general.type") in ("adapter", "imatrix"):
        fault = f"is an {header.keys['general.type']} (general.type), not a whole model"
        raise header.error(fault, "Name the model's own file, with any adapter merged into it.")
    kind = header.get("general.architecture", str)
    if kind == "clip":
        fault = "is an mmproj file (general.architecture is 'clip'), which holds only a model's encoders"
        raise header.error(fault, f"{_DENSE_ONLY} For pictures or sound, serve the safetensors edition.")
    if kind.startswith(("qwen2vl", "qwen3vl")):
        fault = f"is the text part of a vision or omni model (general.architecture is {quoted(kind)})"
        raise header.error(fault, f"It has no encoders, talker or vocoder. {_OTHER_EDITION}")
    if header.keys.get(f"{kind}.expert_count"):
        raise header.error(f"is a mixture of experts ({quoted(f'{kind}.expert_count')})", _DENSE_ONLY)
    if kind not in _ARCHITECTURES:
        raise header.error(f"has the general.architecture {quoted(kind)}", _DENSE_ONLY)
    if header.keys.get(f"{kind}.pooling_type"):
        raise header.error(f"is an embedding model ({kind}.pooling_type)", "Choose a chat model.")
    return kind


def _rope(header: Header, kind: str) -> dict[str, Any]:
    rope = {"rope_type": "default", "rope_theta": header.get(f"{kind}.rope.freq_base", float, 10000.0)}
    scaling = f"{kind}.rope.scaling"
    method = header.get(f"{scaling}.type", str, "linear")
    factor = header.get(f"{scaling}.factor", float, header.get(f"{kind}.rope.scale_linear", float, 0.0))
    if method not in ("none", "linear", "yarn"):
        raise header.error(f"has {quoted(method)} in {scaling}.type", "Tutti has linear and yarn scaling.")
    if method == "none" or not factor:
        return rope
    given = {name: f"{scaling}.{key}" for key, name in _ROPE_SCALING.items()}
    more = {name: header.get(key, float) for name, key in given.items() if key in header.keys}
    return rope | {"rope_type": method, "factor": factor} | more


def _tensors(header: Header, config: dict[str, Any]) -> Iterator[_Tensor]:
    table = config["vocab_size"], config["hidden_size"]
    yield "token_embd.weight", "model.embed_tokens.weight", table
    yield "output_norm.weight", "model.norm.weight", table[1:]
    if not config["tie_word_embeddings"]:
        yield "output.weight", "lm_head.weight", table
    if ROPE_DIVISORS in header.tensors:
        yield ROPE_DIVISORS, ROPE_DIVISORS, (config["head_dim"] // 2,)
    for index in range(config["num_hidden_layers"]):
        for stored, name, shape in _block(config):
            yield f"blk.{index}.{stored}", f"model.layers.{index}.{name}", shape


def _block(config: dict[str, Any]) -> Iterator[_Tensor]:
    hidden, ffn, head = config["hidden_size"], config["intermediate_size"], config["head_dim"]
    queries, keys = config["num_attention_heads"] * head, config["num_key_value_heads"] * head
    qkv_bias = config["attention_bias"] or config["model_type"] == "qwen2"
    for stored, name, shape, has_bias in (
        ("attn_norm", "input_layernorm", (hidden,), False),
        ("attn_q", "self_attn.q_proj", (queries, hidden), qkv_bias),
        ("attn_k", "self_attn.k_proj", (keys, hidden), qkv_bias),
        ("attn_v", "self_attn.v_proj", (keys, hidden), qkv_bias),
        ("attn_output", "self_attn.o_proj", (hidden, queries), config["attention_bias"]),
        ("ffn_norm", "post_attention_layernorm", (hidden,), False),
        ("ffn_gate", "mlp.gate_proj", (ffn, hidden), config["mlp_bias"]),
        ("ffn_up", "mlp.up_proj", (ffn, hidden), config["mlp_bias"]),
        ("ffn_down", "mlp.down_proj", (hidden, ffn), config["mlp_bias"]),
    ):
        yield f"{stored}.weight", f"{name}.weight", shape
        if has_bias:
            yield f"{stored}.bias", f"{name}.bias", shape[:1]
    if config["model_type"] == "qwen3":
        yield from ((f"attn_{x}_norm.weight", f"self_attn.{x}_norm.weight", (head,)) for x in "qk")
