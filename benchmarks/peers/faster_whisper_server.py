"""faster-whisper at its fastest behind `/v1/audio/transcriptions`: int8, greedy, its VAD, in batches."""

import os
from typing import Annotated

from fastapi import FastAPI, Form, UploadFile
from faster_whisper import BatchedInferencePipeline, WhisperModel

from benchmarks.peers import THREADS


def transcriber():
    model = WhisperModel(os.environ["PEER_MODEL"], "cpu", compute_type="int8", cpu_threads=THREADS)
    app, pipeline = FastAPI(), BatchedInferencePipeline(model)
    app.get("/health")(lambda: None)

    @app.post("/v1/audio/transcriptions")
    async def transcribe(file: UploadFile, language: Annotated[str, Form()]):
        segments, _ = pipeline.transcribe(file.file, language, beam_size=1, batch_size=8)
        return {"text": "".join(segment.text for segment in segments)}

    return app
