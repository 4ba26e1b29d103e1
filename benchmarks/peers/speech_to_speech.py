"""Hugging Face's `speech-to-speech` on `compact`'s models, in the fastest set-up that was found for it.

That is faster-whisper in int8, llama.cpp's server with q8_0, and Piper behind a small speech endpoint.
"""

import os
import subprocess
import sys

from benchmarks.peers.piper_server import RATE
from benchmarks.peers.servers import FOLDER, Server, llama_cpp
from tutti.settings import ModelSettings

_HOME = FOLDER / "speech-to-speech"
_CONVERT = """
import sys
from ctranslate2.converters import TransformersConverter
files = ["tokenizer.json", "preprocessor_config.json"]
TransformersConverter(sys.argv[1], copy_files=files).convert(sys.argv[2], quantization="int8")
"""


def speech_to_speech(stack, max_tokens):
    """Starts its three processes, which end with `stack`, and gives its address."""
    variables = {"PYTHONPATH": str(_HOME), "HF_HUB_DISABLE_TELEMETRY": "1", "OPENAI_API_KEY": "none"}
    if not (whisper := _HOME / "whisper").exists():
        command = [sys.executable, "-c", _CONVERT, ModelSettings().asr_model, whisper]
        subprocess.run(command, env=os.environ | variables, check=True)
    # At a low priority, the rest of a reply does not delay the speech of its first sentence.
    writer = stack.enter_context(llama_cpp("q8_0", "--n-predict", max_tokens, "--prio", -1))
    voice = stack.enter_context(
        Server([sys.executable, "-m", "uvicorn", "benchmarks.peers.piper_server:app"])
    )
    flags = {
        "stt": "faster-whisper",
        "faster_whisper_stt_model_name": whisper,
        "faster_whisper_stt_compute_type": "int8",
        "llm_backend": "chat-completions",
        "responses_api_base_url": f"{writer.ready().url}/v1",
        "tts": "openai",
        "openai_tts_base_url": f"{voice.ready().url}/v1",
        "openai_tts_sample_rate": RATE,
        "stream_batch_sentences": 1,
        "enable_live_transcription": "false",
        "speculative_reopen_ms": 400,
        "device": "cpu",
    }
    variables |= {
        "HF_HUB_OFFLINE": "1",
        "TORCH_HOME": str(_HOME / "torch_home"),
        "NLTK_DATA": str(_HOME / "nltk_data"),
    }
    arguments = [x for name, value in flags.items() for x in (f"--{name}", value)]
    program = [sys.executable, _HOME / "bin/speech-to-speech", "serve"]
    return (
        stack.enter_context(Server(program, *arguments, "--no_smart_turn", env=variables))
        .ready("/v1/usage")
        .url
    )
