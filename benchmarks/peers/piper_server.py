"""The stock Piper behind as much of `/v1/audio/speech` as `speech-to-speech` needs."""

from fastapi import FastAPI
from fastapi.responses import StreamingResponse

from benchmarks.peers.libraries import load_voice

app, _voice = FastAPI(), load_voice()


@app.get("/health")
def health():
    return {}


@app.post("/v1/audio/speech")
def speak(body: dict):
    return StreamingResponse(
        (x.audio_int16_bytes for x in _voice.synthesize(body["input"])), media_type="audio/pcm"
    )
