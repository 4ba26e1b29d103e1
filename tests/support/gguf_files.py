"""GGUF files, written by the `gguf` library in the way of llama.cpp's converter."""

import json

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type
from gguf import GGUFValueType, TokenType

CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
# Widths that are whole blocks of 32.
TINY = {"hidden_size": 64, "intermediate_size": 96, "vocab_size": 272}


def write(path, keys, tensors=None, **options):
    """`tensors` has each one's array and type. An array of a quantized type holds its bytes."""
    writer = gguf.GGUFWriter(path, keys.get("general.architecture", "llama"), **options)
    for key, value in keys.items():
        if key != "general.architecture" and value is not None:
            is_count = type(value) is int and value >= 0
            writer.add_key_value(
                key, value, GGUFValueType.UINT32 if is_count else GGUFValueType.get_type(value)
            )
    for name, (array, kind) in (tensors or {}).items():
        writer.add_tensor(name, array, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def size_keys(config):
    """From a config as transformers has it."""
    kind = config["model_type"]
    sizes = {
        "block_count": config["num_hidden_layers"],
        "context_length": config["max_position_embeddings"],
        "embedding_length": config["hidden_size"],
        "feed_forward_length": config["intermediate_size"],
        "attention.head_count": config["num_attention_heads"],
        "attention.head_count_kv": config["num_key_value_heads"],
        "attention.key_length": config.get("head_dim"),
        "attention.value_length": config.get("head_dim"),
        "attention.layer_norm_rms_epsilon": config["rms_norm_eps"],
        "rope.freq_base": float(config["rope_parameters"]["rope_theta"]),
    }
    return {"general.architecture": kind} | {f"{kind}.{key}": value for key, value in sizes.items()}


def tensors_of(model, type_of):
    """`type_of` gives a matrix's type from its name. The model is left with the values that were stored."""
    config, tensors = model.config, {}
    architecture = next(x for x, name in gguf.MODEL_ARCH_NAMES.items() if name == config.model_type)
    names = gguf.get_tensor_name_map(architecture, config.num_hidden_layers)
    for name, weight in model.named_parameters():
        stored = names.get_name(name, (".weight", ".bias"))
        kind = type_of(stored) if weight.ndim == 2 else Type.F32
        array = gguf.quantize(weight.detach().numpy().copy(), kind)
        weight.detach().numpy()[:] = gguf.dequantize(array, kind)
        if config.model_type == "llama" and ("q_proj" in name or "k_proj" in name):
            array = (
                array.reshape(-1, 2, config.head_dim // 2, *array.shape[1:])
                .swapaxes(1, 2)
                .reshape(array.shape)
            )
        tensors[stored] = array, kind
    return tensors


def byte_vocabulary(size=TINY["vocab_size"]):
    """A token for each byte, ChatML's, and padding."""
    spelled = list(gguf.vocab.bytes_to_unicode().values())
    tokens = [*spelled, "ab", "<|im_start|>", "<|im_end|>", "<think>"]
    types = [*[TokenType.NORMAL] * 257, TokenType.CONTROL, TokenType.CONTROL, TokenType.USER_DEFINED]
    padding = range(len(tokens), size)
    return vocabulary_keys(
        model="gpt2",
        pre="qwen2",
        tokens=tokens + [f"[PAD{n}]" for n in padding],
        token_type=[*map(int, types), *(int(TokenType.UNUSED) for _ in padding)],
        merges=["a b"],
        eos_token_id=258,
    ) | {"tokenizer.chat_template": CHATML}


def vocabulary_of(files, pre):
    """The byte-level tokenizer of a checkpoint."""
    whole, config = (
        json.loads(files.get("tokenizer.json").read_text()),
        files.read_json("tokenizer_config.json"),
    )
    ids, merges = whole["model"]["vocab"], whole["model"]["merges"]
    special = {token["id"] for token in whole["added_tokens"]}
    return vocabulary_keys(
        model="gpt2",
        pre=pre,
        tokens=sorted(ids, key=ids.get),
        token_type=[int(TokenType.CONTROL if n in special else TokenType.NORMAL) for n in range(len(ids))],
        merges=[merge if isinstance(merge, str) else " ".join(merge) for merge in merges],
        eos_token_id=ids[config["eos_token"]],
    ) | {"tokenizer.chat_template": config["chat_template"]}


def vocabulary_keys(**values):
    return {f"tokenizer.ggml.{name}": value for name, value in values.items()}


def blank_model(kind="llama", hidden=32):
    """The keys and tensors of a one-block model, for tests that need no torch."""
    config = {"model_type": kind, "num_hidden_layers": 1, "max_position_embeddings": 64, "rms_norm_eps": 1e-5}
    config |= {"hidden_size": hidden, "intermediate_size": hidden, "rope_parameters": {"rope_theta": 500}}
    config |= {"num_attention_heads": 2, "num_key_value_heads": 2}
    matrices = ("attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down")
    shapes = {"token_embd": (TINY["vocab_size"], hidden)} | {f"blk.0.{x}": (hidden, hidden) for x in matrices}
    shapes |= dict.fromkeys(("blk.0.attn_norm", "blk.0.ffn_norm", "output_norm"), (hidden,))
    tensors = {f"{name}.weight": (np.ones(shape, np.float32), Type.F32) for name, shape in shapes.items()}
    return size_keys(config) | byte_vocabulary(), tensors


def random_blocks(kind, outputs, inputs, seed=0):
    """Any bytes are a valid tensor of most types, but for those that make a scale infinite or NaN."""
    weights, size = gguf.GGML_QUANT_SIZES[kind]
    blocks = np.random.default_rng(seed).integers(
        256, size=(2 * outputs * inputs // weights + 50, size), dtype=np.uint8
    )
    with np.errstate(all="ignore"):
        is_sound = np.abs(gguf.dequantize(blocks, kind)).max(axis=1) < 1e6
    return np.resize(blocks[is_sound], (outputs, inputs // weights * size))
