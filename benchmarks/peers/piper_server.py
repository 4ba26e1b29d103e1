"""The stock Piper, and as much of `/v1/audio/speech` as `speech-to-speech` needs to call it."""

import functools

from fastapi import FastAPI
from fastapi.responses import StreamingResponse
from huggingface_hub import hf_hub_download
from piper import PiperVoice

_VOICE = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"

app = FastAPI()


@functools.cache
def load_voice():
    hf_hub_download("rhasspy/piper-voices", f"{_VOICE}.json")
    return PiperVoice.load(hf_hub_download("rhasspy/piper-voices", _VOICE))


@app.get("/health")
def health():
    return {"sample_rate": load_voice().config.sample_rate}


@app.post("/v1/audio/speech")
def speak(body: dict):
    chunks = load_voice().synthesize(body["input"])
    return StreamingResponse((chunk.audio_int16_bytes for chunk in chunks), media_type="audio/pcm")
