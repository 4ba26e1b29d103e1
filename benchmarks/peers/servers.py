"""The peers' servers, each in the settings that may be its best. All speak OpenAI's API on loopback."""

import contextlib
import ctypes.util
import json
import sys
import tempfile
from pathlib import Path

import httpx
import torch
from huggingface_hub import snapshot_download

from benchmarks.peers import FOLDER, THREADS, kept, models, overlay
from tests.support.processes import HOST, Process
from tutti.rpc import free_port

CLIENTS, CONTEXT = 8, 2048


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


def llama_cpp(model, weights, *flags, clients=CLIENTS):
    sizes = ("--threads", THREADS, "--parallel", clients, "--ctx-size", clients * CONTEXT)
    # Greedy decoding needs no other sampler, and new prompts gain nothing from old ones saved aside.
    lean = ("--samplers", "top_k", "--top-k", 1, "--cache-ram", 0, "--log-disable")
    program = [FOLDER / "llama.cpp/build/bin/llama-server"]
    return Server(program, "--model", models.gguf(model, weights), *sizes, *lean, *flags)


def llama_cpp_vision(model, weights, encoder_weights, longest_edge, *flags):
    """It scales a picture's long side to `longest_edge`, which it reads from the encoder's file."""
    folder = Path(snapshot_download(model, allow_patterns=["*.json", "model.safetensors"]))

    def convert_encoder(path):
        with tempfile.TemporaryDirectory() as copy:
            for file in ("config.json", "model.safetensors"):
                Path(copy, file).symlink_to(folder / file)
            config = json.loads((folder / "preprocessor_config.json").read_text())
            config["size"] = {"longest_edge": longest_edge}
            Path(copy, "preprocessor_config.json").write_text(json.dumps(config))
            models.convert_to_gguf(copy, path, encoder_weights, "--mmproj")

    name = f"{Path(model).name}-encoder-{longest_edge}-{encoder_weights}.gguf"
    return llama_cpp(model, weights, "--mmproj", kept(name, convert_encoder), *flags, clients=1)


def vllm(model, weights, *flags):
    """`weights` is int8, bfloat16 or float32."""
    home = FOLDER / "vllm"
    # With its worker in a process of its own, or pinned to cores, a small machine is several times slower.
    variables = {
        "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
        "VLLM_CPU_OMP_THREADS_BIND": "nobind",
        "OMP_NUM_THREADS": str(THREADS),
        "KMP_BLOCKTIME": "1",
        "LD_PRELOAD": f"{ctypes.util.find_library('tcmalloc_minimal') or ''} {home / 'lib/libiomp5.so'}",
        "VLLM_HOST_IP": HOST,
        "GLOO_SOCKET_IFNAME": "lo",
        "PYTHONPATH": "",
    }
    variables |= dict.fromkeys(
        ("VLLM_CACHE_ROOT", "VLLM_CONFIG_ROOT", "TORCHINDUCTOR_CACHE_DIR"), str(home / "cache")
    )
    folder, dtype = models.checkpoint(model), weights
    if weights == "int8":  # Its head is not rounded, and a CPU that emulates bfloat16 is slow at it.
        folder, dtype = models.w8a8(model), "bfloat16" if torch.cpu._is_avx512_bf16_supported() else "float32"
    flags += ("--model", folder, "--dtype", dtype, "--max-model-len", CONTEXT)
    program = [home / "bin/python", "-P", "-m", "vllm.entrypoints.openai.api_server"]
    return Server(program, *flags, "--kv-cache-memory-bytes", 1 << 30, env=variables)


def openvino(model):
    app = "transcriber" if model == models.WHISPER else "chat"
    return _minimal_server("openvino", f"openvino_server:{app}", models.openvino_int8(model))


def faster_whisper(model):
    return _minimal_server(
        "faster-whisper", "faster_whisper_server:transcriber", models.ctranslate2_int8(model)
    )


def _minimal_server(peer, app, folder):
    program = [sys.executable, "-m", "uvicorn", "--no-access-log", "--factory", f"benchmarks.peers.{app}"]
    return Server(program, env=overlay(peer) | {"PEER_MODEL": str(folder)})
