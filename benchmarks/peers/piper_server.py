"""The stock Piper, and as much of `/v1/audio/speech` as `speech-to-speech` needs to call it."""

import functools

from fastapi import FastAPI
from fastapi.responses import StreamingResponse
from huggingface_hub import hf_hub_download
from piper import PiperVoice

from tutti_gateway.api.realtime.audio.formats import Resampler

_VOICE = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
# The rate inside speech-to-speech. From Piper's own, its resampler takes many seconds for a sentence.
RATE = 16_000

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
    resampler = Resampler(load_voice().config.sample_rate, RATE)
    return StreamingResponse((resampler.convert(x.audio_int16_bytes) for x in chunks), media_type="audio/pcm")
