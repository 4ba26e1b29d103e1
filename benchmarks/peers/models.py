"""The same weights in each peer's format. Each copy is made when it is first needed, and kept."""

import functools
import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import safetensors.torch
import torch
import transformers
from gguf import TokenType
from huggingface_hub import snapshot_download

from benchmarks.peers import FOLDER, kept, overlay
from tests.support.gguf_files import CHATML
from tutti.catalogue import PRESETS
from tutti.gguf.header import read_header
from tutti.hub import ModelFiles
from tutti.settings import ModelSettings

COMPACT, WHISPER = PRESETS["compact"].checkpoint, ModelSettings().asr_model
SMOLLM2 = "HuggingFaceTB/SmolLM2-360M-Instruct"
RANDOM_QWEN = "Qwen2.5-1.5B-random"
VOCABULARIES = FOLDER / "llama.cpp/models"
_QWEN_SIZES = {
    "vocab_size": 151936,
    "hidden_size": 1536,
    "intermediate_size": 8960,
    "num_hidden_layers": 28,
    "num_attention_heads": 12,
    "num_key_value_heads": 2,
    "max_position_embeddings": 32768,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e6},
    "tie_word_embeddings": True,
}


@functools.cache
def checkpoint(model):
    """The folder of a model on the hub, or of RANDOM_QWEN."""
    if model == RANDOM_QWEN:
        return kept(model, _write_random_qwen)
    return Path(
        snapshot_download(model, allow_patterns=["*config.json", "tokenizer.json", "model.safetensors"])
    )


def gguf(model, kind):
    """`kind` is f16 or bf16, or one of llama-quantize's, as Q8_0 or Q4_K_M."""

    def make(path):
        if kind in ("f16", "bf16"):
            convert_to_gguf(checkpoint(model), path, kind)
        else:
            _run([FOLDER / "llama.cpp/build/bin/llama-quantize", gguf(model, "bf16"), path, kind])

    return kept(f"{Path(model).name}-{kind}.gguf", make)


def convert_to_gguf(folder, path, kind, *flags):
    source = FOLDER / "llama.cpp"
    command = [sys.executable, source / "convert_hf_to_gguf.py", folder, "--outtype", kind, *flags]
    _run([*command, "--outfile", path], {"PYTHONPATH": str(source / "converter-needs")})


def openvino_int8(model):
    """With a scale for each row. OpenVINO rounds the activations as it runs, on a CPU where that pays."""

    def make(path):
        task = "automatic-speech-recognition" if model == WHISPER else "text-generation"
        export = [sys.executable, "-m", "optimum.commands.optimum_cli", "export", "openvino"]
        flags = ["--model", checkpoint(model), "--task", f"{task}-with-past", "--weight-format", "int8"]
        _run([*export, *flags, path], overlay("openvino"))

    return kept(f"{Path(model).name}-openvino-int8", make)


def ctranslate2_int8(model):
    """For faster-whisper."""

    def make(path):
        convert = [sys.executable, "-m", "ctranslate2.converters.transformers", "--model", checkpoint(model)]
        flags = ["--quantization", "int8", "--copy_files", "tokenizer.json", "preprocessor_config.json"]
        _run([*convert, *flags, "--output_dir", path], overlay("faster-whisper"))

    return kept(f"{Path(model).name}-ctranslate2-int8", make)


def w8a8(model):
    """vLLM rounds no weights on a CPU, so this does, in compressed-tensors' format."""

    def make(path):
        source = checkpoint(model)
        tensors = safetensors.torch.load_file(source / "model.safetensors")
        for name in [name for name in tensors if name.endswith("_proj.weight")]:
            scale = tensors[name].float().abs().amax(dim=1, keepdim=True) / 127
            tensors[name], tensors[f"{name}_scale"] = (tensors[name] / scale).round().to(torch.int8), scale
        kind = {"num_bits": 8, "type": "int", "symmetric": True}
        scheme = {
            "targets": ["Linear"],
            "weights": kind | {"strategy": "channel", "dynamic": False},
            "input_activations": kind | {"strategy": "token", "dynamic": True},
        }
        config = json.loads((source / "config.json").read_text())
        config["quantization_config"] = {
            "quant_method": "compressed-tensors",
            "format": "int-quantized",
            "config_groups": {"all": scheme},
            "ignore": ["lm_head"],
        }
        shutil.copytree(source, path, ignore=shutil.ignore_patterns("*.safetensors"))
        (path / "config.json").write_text(json.dumps(config))
        safetensors.torch.save_file(tensors, path / "model.safetensors")

    return kept(f"{Path(model).name}-w8a8", make)


def vocabulary_header(path):
    return read_header(path.name, path.name, ModelFiles(str(path.parent)).first_bytes)


def _run(command, variables=None):
    done = subprocess.run(command, env=os.environ | (variables or {}), capture_output=True, text=True)
    assert not done.returncode, done.stdout[-2000:] + done.stderr[-4000:]


def _write_random_qwen(folder):
    """Qwen2.5-1.5B's sizes in bfloat16, with Qwen's tokenizer from llama.cpp's source."""
    keys = vocabulary_header(VOCABULARIES / "ggml-vocab-qwen2.gguf").keys
    tokens, types = keys["tokenizer.ggml.tokens"].decode(), keys["tokenizer.ggml.token_type"]
    words = transformers.Qwen2Tokenizer(
        vocab={
            token: n for n, token in enumerate(tokens) if types[n] in (TokenType.NORMAL, TokenType.CONTROL)
        },
        merges=[tuple(pair.split(" ")) for pair in keys["tokenizer.ggml.merges"].decode()],
        eos_token="<|im_end|>",
        extra_special_tokens=["<|im_start|>"],
        chat_template=CHATML,
    )
    words.save_pretrained(folder, save_jinja_files=False)
    config = transformers.Qwen2Config(**_QWEN_SIZES, eos_token_id=words.eos_token_id, dtype="bfloat16")
    with torch.device("meta"):
        model = transformers.Qwen2ForCausalLM(config)
    config.architectures = [type(model).__name__]
    config.save_pretrained(folder)
    random = torch.Generator().manual_seed(0)
    tensors = {
        name: torch.empty(weight.shape, dtype=torch.bfloat16).normal_("norm" in name, 0.02, generator=random)
        for name, weight in model.named_parameters()
    }
    # A reply of broken UTF-8 may be held back or refused, so all tokens but plain words get small logits.
    scales = torch.tensor([1 if re.fullmatch("Ġ?[A-Za-z]+", token) else 1 / 8 for token in tokens])
    tensors["model.embed_tokens.weight"] *= scales[:, None].bfloat16()
    safetensors.torch.save_file(tensors, folder / "model.safetensors", {"format": "pt"})
