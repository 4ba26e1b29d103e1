"""OpenVINO GenAI's pipelines, behind as much of OpenAI's API as the benchmarks need."""

import asyncio
import itertools
import json
import os
import wave
from pathlib import Path
from typing import Annotated

import numpy as np
import openvino
import openvino_genai as genai
import tokenizers
from fastapi import FastAPI, Form, UploadFile
from fastapi.responses import StreamingResponse

from benchmarks.peers import THREADS

_PROPERTIES = {"INFERENCE_NUM_THREADS": THREADS}


def chat():
    """Greedy replies of exactly `max_tokens`, streamed, with continuous batching."""
    folder, scheduler = Path(os.environ["PEER_MODEL"]), genai.SchedulerConfig()
    # By default it would cut a long prompt into steps of 256 tokens, and grow its cache as it goes.
    scheduler.max_num_batched_tokens, scheduler.cache_size = 2048, 1
    properties = _PROPERTIES | {"KV_CACHE_PRECISION": "f16"}  # Its default of 8 bits is no faster.
    pipeline = genai.ContinuousBatchingPipeline(folder, scheduler, "CPU", properties)
    # Its own detokenizer is a model, which costs more for each token.
    words, template = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json")), pipeline.get_tokenizer()
    app, numbers = FastAPI(), itertools.count()
    app.get("/health")(lambda: None)

    async def reply(prompt, count):
        config = genai.GenerationConfig(max_new_tokens=count, min_new_tokens=count, ignore_eos=True)
        ids = np.array([words.encode(prompt, add_special_tokens=False).ids], np.int64)
        handle, sent = pipeline.add_request(next(numbers), openvino.Tensor(ids), config), 0
        while sent < count:
            # The replies take turns, and the first that finds no token waiting runs a step for all.
            await asyncio.sleep(0)
            if not handle.can_read():
                pipeline.step()
            if handle.can_read() and (new := handle.read()[0].generated_ids):
                sent += len(new)
                yield _event(choices=[{"delta": {"content": words.decode(new, skip_special_tokens=False)}}])
        yield _event(choices=[{"finish_reason": "length"}], usage={"completion_tokens": sent})
        yield "data: [DONE]\n\n"

    @app.post("/v1/chat/completions")
    async def complete(body: dict):
        prompt = template.apply_chat_template(body["messages"], add_generation_prompt=True)
        return StreamingResponse(reply(prompt, body["max_tokens"]), media_type="text/event-stream")

    return app


def transcriber():
    """Greedy, for a WAV file of 16 bits at 16 kHz. The pipeline takes one window after the other."""
    app, pipeline = FastAPI(), genai.WhisperPipeline(os.environ["PEER_MODEL"], "CPU", **_PROPERTIES)
    app.get("/health")(lambda: None)

    @app.post("/v1/audio/transcriptions")
    async def transcribe(file: UploadFile, language: Annotated[str, Form()]):
        with wave.open(file.file, "rb") as sound:
            samples = np.frombuffer(sound.readframes(sound.getnframes()), "<i2") / 32768
        return {"text": pipeline.generate(samples.tolist(), language=f"<|{language}|>").texts[0]}

    return app


def _event(**chunk):
    return f"data: {json.dumps(chunk)}\n\n"
