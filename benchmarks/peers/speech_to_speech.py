"""Hugging Face's `speech-to-speech` on `compact`'s models, in the fastest set-up that was found for it.

That is faster-whisper in int8, llama.cpp's server with q8_0, and Piper behind a small speech endpoint.
"""

import sys

from benchmarks.peers import FOLDER, overlay
from benchmarks.peers.models import COMPACT, WHISPER, ctranslate2_int8
from benchmarks.peers.piper_server import RATE
from benchmarks.peers.servers import Server, llama_cpp

_HOME = FOLDER / "speech-to-speech"


def speech_to_speech(stack, max_tokens):
    """Starts its three processes, which end with `stack`, and gives its address."""
    variables = overlay("speech-to-speech", "faster-whisper") | {"OPENAI_API_KEY": "none"}
    whisper = ctranslate2_int8(WHISPER)
    # At a low priority, the rest of a reply does not delay the speech of its first sentence.
    writer = stack.enter_context(llama_cpp(COMPACT, "Q8_0", "--n-predict", max_tokens, "--prio", -1))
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
