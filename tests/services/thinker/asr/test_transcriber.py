"""Which recordings give way to live questions."""

import copy
import threading

import numpy as np
import pytest

from tests.support.clips import encode
from tutti.v1.prompt_pb2 import Media, Recording, Segment
from tutti_thinker.asr.transcriber import Transcriber
from tutti_thinker.asr.window import DecodingOptions
from tutti_thinker.media.workers import Workers


@pytest.mark.parametrize(("seconds", "threads", "gives_way"), [(5, "media", False), (40, "background", True)])
async def test_only_a_long_recording_gives_way(whisper, backend, monkeypatch, seconds, threads, gives_way):
    workers, waits, seen, model = Workers(backend), [], [], copy.copy(whisper)
    workers.priority._wait = lambda: waits.append(None)

    def transcribe(samples, recording, cancelled):
        waits.clear()
        cancelled()
        seen.append((threading.current_thread().name.partition("_")[0], bool(waits)))
        yield from (
            Segment(end_seconds=end, language=code) for end, code in [(1, "en"), (3, "es"), (1, "en")]
        )

    model.transcribe = transcribe
    monkeypatch.setattr("tutti_thinker.asr.transcriber.Whisper", lambda *_, **__: model)
    recording = Recording(media=Media(data=encode(np.zeros(seconds * 8000), 8000)))
    *_, last = [response async for response in Transcriber("", backend, workers, False).transcribe(recording)]
    assert seen == [(threads, gives_way)]
    assert last.done.language == "es"


def test_whisper_checks_its_turn_before_each_half_of_an_encoder_layer(whisper, monkeypatch):
    events = []
    for layer in whisper._model.encoder._layers:
        for name in ("_qkv", "_up"):
            product = getattr(layer, name)
            monkeypatch.setattr(layer, name, lambda x, product=product: events.append("work") or product(x))
    whisper.window(
        np.zeros(16000, np.float32), 16000, DecodingOptions(cancelled=lambda: events.append("check"))
    )
    assert " ".join(events).count("check work") == events.count("work") == 12
