"""llama.cpp's server and vLLM on the default models, in each of the settings that may be their best."""

import contextlib
import ctypes.util
import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import httpx
import psutil
import safetensors.torch
import torch
from huggingface_hub import snapshot_download

from tests.support.processes import HOST, Process
from tutti.catalogue import PRESETS
from tutti.rpc import free_port

FOLDER = Path(__file__).parents[2] / ".peers"
MODEL = PRESETS["compact"].checkpoint
_THREADS = min(len(os.sched_getaffinity(0)), psutil.cpu_count(logical=False))
CLIENTS, CONTEXT = 8, 2048


def checkpoint():
    return Path(
        snapshot_download(MODEL, allow_patterns=["*config.json", "tokenizer.json", "model.safetensors"])
    )


class Server(Process):
    def __init__(self, program, *flags, env=None):
        port = free_port(HOST)
        self.url = f"http://{HOST}:{port}"
        super().__init__("--host", HOST, "--port", port, *flags, program=program, env=env)

    def ready(self, path="/health"):
        with httpx.Client(base_url=self.url) as client:

            def is_healthy():
                with contextlib.suppress(httpx.TransportError):
                    return client.get(path).is_success

            self.wait_until(is_healthy, seconds=900)  # vLLM compiles for minutes.
        return self


def llama_cpp(weights, *flags):
    """`weights` is q8_0, f16 or bf16."""
    return llama_server(converted(checkpoint(), "compact", weights), CLIENTS, *flags)


def llama_cpp_vision(model, weights, encoder_weights, longest_edge, *flags):
    """It scales a picture's long side to `longest_edge`, which it reads from the encoder's file."""
    folder = Path(snapshot_download(model, allow_patterns=["*.json", "model.safetensors"]))
    name = model.rpartition("/")[2]
    with tempfile.TemporaryDirectory() as copy:
        for file in ("config.json", "model.safetensors"):
            Path(copy, file).symlink_to(folder / file)
        config = json.loads((folder / "preprocessor_config.json").read_text())
        config["size"] = {"longest_edge": longest_edge}
        Path(copy, "preprocessor_config.json").write_text(json.dumps(config))
        encoder = converted(copy, f"{name}-encoder-{longest_edge}", encoder_weights, "--mmproj")
    return llama_server(converted(folder, name, weights), 1, "--mmproj", encoder, *flags)


def converted(folder, name, weights, *flags):
    source, gguf = FOLDER / "llama.cpp", FOLDER / f"{name}-{weights}.gguf"
    if not gguf.exists():
        convert = [sys.executable, source / "convert_hf_to_gguf.py", folder, "--outtype", weights, *flags]
        variables = os.environ | {"PYTHONPATH": str(source / "converter-needs")}
        subprocess.run([*convert, "--outfile", gguf], env=variables, capture_output=True, check=True)
    return gguf


def llama_server(gguf, clients, *flags):
    sizes = ("--threads", _THREADS, "--parallel", clients, "--ctx-size", clients * CONTEXT)
    # Greedy decoding needs no other sampler, and new prompts gain nothing from old ones saved aside.
    lean = ("--samplers", "top_k", "--top-k", 1, "--cache-ram", 0, "--log-disable")
    return Server([FOLDER / "llama.cpp/build/bin/llama-server"], "--model", gguf, *sizes, *lean, *flags)


def vllm(weights):
    """`weights` is int8, bfloat16 or float32."""
    home = FOLDER / "vllm"
    # With its worker in a process of its own, or pinned to cores, a small machine is several times slower.
    variables = {
        "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
        "VLLM_CPU_OMP_THREADS_BIND": "nobind",
        "OMP_NUM_THREADS": str(_THREADS),
        "KMP_BLOCKTIME": "1",
        "LD_PRELOAD": f"{ctypes.util.find_library('tcmalloc_minimal') or ''} {home / 'lib/libiomp5.so'}",
        "VLLM_HOST_IP": HOST,
        "GLOO_SOCKET_IFNAME": "lo",
        "VLLM_NO_USAGE_STATS": "1",
        "PYTHONPATH": "",
    }
    model, dtype = (_int8_checkpoint(), "bfloat16") if weights == "int8" else (checkpoint(), weights)
    flags = ("--model", model, "--dtype", dtype, "--max-model-len", CONTEXT)
    program = [home / "bin/python", "-P", "-m", "vllm.entrypoints.openai.api_server"]
    return Server(program, *flags, "--kv-cache-memory-bytes", 1 << 30, env=variables)


def _int8_checkpoint():
    """vLLM rounds no weights on a CPU, so this does, in compressed-tensors' W8A8 format."""
    folder = FOLDER / "compact-int8"
    if folder.exists():
        return folder
    tensors = safetensors.torch.load_file(checkpoint() / "model.safetensors")
    for name in [name for name in tensors if name.endswith("_proj.weight")]:
        scale = tensors[name].float().abs().amax(dim=1, keepdim=True) / 127
        tensors[name], tensors[f"{name}_scale"] = (tensors[name] / scale).round().to(torch.int8), scale
    kind = {"num_bits": 8, "type": "int", "symmetric": True}
    scheme = {
        "targets": ["Linear"],
        "weights": kind | {"strategy": "channel", "dynamic": False},
        "input_activations": kind | {"strategy": "token", "dynamic": True},
    }
    config = json.loads((checkpoint() / "config.json").read_text())
    config["quantization_config"] = {
        "quant_method": "compressed-tensors",
        "format": "int-quantized",
        "config_groups": {"all": scheme},
        "ignore": ["lm_head"],
    }
    shutil.copytree(checkpoint(), folder, ignore=shutil.ignore_patterns("*.safetensors"))
    (folder / "config.json").write_text(json.dumps(config))
    safetensors.torch.save_file(tensors, folder / "model.safetensors")
    return folder
