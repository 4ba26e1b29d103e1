"""The GGUF files that Tutti and llama.cpp are compared on. Each is made once, and kept beside the peers."""

import re
import subprocess

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type
from huggingface_hub import snapshot_download

from benchmarks.peers.servers import FOLDER, converted
from tests.support.gguf_files import size_keys, write
from tutti.gguf.header import Strings, read_header
from tutti.hub import ModelFiles

SMOLLM2 = "HuggingFaceTB/SmolLM2-360M-Instruct"
VOCABULARIES = FOLDER / "llama.cpp/models"
_Q6_K_BYTES = gguf.GGML_QUANT_SIZES[Type.Q6_K][1]
_QWEN = {
    "model_type": "qwen2",
    "vocab_size": 151936,
    "hidden_size": 1536,
    "intermediate_size": 8960,
    "num_hidden_layers": 28,
    "num_attention_heads": 12,
    "num_key_value_heads": 2,
    "max_position_embeddings": 32768,
    "rms_norm_eps": 1e-6,
    "rope_parameters": {"rope_theta": 1e6},
}


def smollm2(kind):
    """The real model, converted and quantized by llama.cpp. `kind` is as Q4_0 or Q4_K_M."""
    name = SMOLLM2.rpartition("/")[2]
    path = FOLDER / f"{name}-{kind}.gguf"
    if not path.exists():
        folder = snapshot_download(
            SMOLLM2, allow_patterns=["*config.json", "tokenizer.json", "*.safetensors"]
        )
        program, partial = FOLDER / "llama.cpp/build/bin/llama-quantize", path.with_suffix(".partial")
        subprocess.run(
            [program, converted(folder, name, "bf16"), partial, kind], capture_output=True, check=True
        )
        partial.rename(path)
    return path


def vocabulary_header(path):
    return read_header(path.name, path.name, ModelFiles(str(path.parent)).first_bytes)


def random_qwen():
    """Qwen2.5-1.5B's sizes and Qwen's tokenizer, in the types that llama-quantize gives for Q4_0."""
    path = FOLDER / "Qwen2.5-1.5B-random-Q4_0.gguf"
    if not path.exists():
        keys = vocabulary_header(VOCABULARIES / "ggml-vocab-qwen2.gguf").keys
        words = {key: _plain(value) for key, value in keys.items() if key.startswith("tokenizer.")}
        tensors = _random_tensors()
        # A reply of broken UTF-8 may be held back or refused, so all tokens but plain words get small logits.
        is_rare = [not re.fullmatch("Ġ?[A-Za-z]+", token) for token in words["tokenizer.ggml.tokens"]]
        scales = tensors["token_embd.weight"][0].view(np.float16).reshape(len(is_rare), -1, _Q6_K_BYTES // 2)
        scales[is_rare, :, -1] /= 8
        write(path.with_suffix(".partial"), size_keys(_QWEN) | words, tensors).rename(path)
    return path


def _plain(value):
    if isinstance(value, Strings):
        return value.decode()
    return value.tolist() if isinstance(value, memoryview) else value


def _random_tensors():
    rng, hidden, ffn = np.random.default_rng(0), _QWEN["hidden_size"], _QWEN["intermediate_size"]
    keys = hidden // _QWEN["num_attention_heads"] * _QWEN["num_key_value_heads"]

    def matrix(outputs, inputs, kind=Type.Q4_0, scale=0.005):
        weights, size = gguf.GGML_QUANT_SIZES[kind]
        count = outputs * inputs // weights
        blocks = rng.bit_generator.random_raw(count * size // 8).view(np.uint8).reshape(count, size)
        # The block's float16 scale, of either sign so that the weights' mean is 0.
        scales = blocks.view(np.uint16)[:, 0 if kind == Type.Q4_0 else -1]
        scales[:] = scales & 0x8000 | np.float16(scale).view(np.uint16)
        return blocks.reshape(outputs, -1), kind

    def vector(size, value):
        return np.full(size, value, np.float32), Type.F32

    # The head is tied, so llama-quantize gives the table the head's type.
    tensors = {"token_embd.weight": matrix(_QWEN["vocab_size"], hidden, Type.Q6_K, 2e-5)}
    shapes = {"attn_q": (hidden, hidden), "attn_k": (keys, hidden), "attn_v": (keys, hidden)}
    biases = {f"{name}.bias": vector(shape[0], 0.01) for name, shape in shapes.items()}
    shapes |= {"attn_output": (hidden, hidden), "ffn_gate": (ffn, hidden), "ffn_up": (ffn, hidden)}
    for index in range(_QWEN["num_hidden_layers"]):
        block = {
            f"{name}.weight": matrix(*shape) for name, shape in (shapes | {"ffn_down": (hidden, ffn)}).items()
        }
        block |= biases | {f"{name}_norm.weight": vector(hidden, 1) for name in ("attn", "ffn")}
        tensors |= {f"blk.{index}.{name}": tensor for name, tensor in block.items()}
    return tensors | {"output_norm.weight": vector(hidden, 1)}
