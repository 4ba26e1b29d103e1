"""Every vocoder as a GPU runs it: in a few shapes, each captured at start-up, and with no host read."""

import asyncio

import numpy as np
import pytest

from tests.support.code2wav_calls import frames_named, vocode
from tests.support.golden import MINIMIND
from tests.support.graphs import ReplayingBackend
from tests.support.mimi import tiny_mimi
from tests.support.piper import channel_to, trio
from tests.support.qwen import tiny
from tutti import catalogue, plugins
from tutti.settings import StageSettings
from tutti.v1.code2wav_pb2_grpc import Code2WavServiceStub
from tutti_code2wav.service import Code2Wav
from tutti_runtime.backends import Backend

# Each call's segments, in codec or latent frames. They end early and late in chunks of every size.
SEGMENTS = {
    "piper": [(1, 47), (31,), (20, 3), (158,)],
    "minimind-o": [(1, 4), (2,), (18, 3), (46,)],
    "qwen3_omni_moe": [(1, 5), (3,), (13, 2), (45,)],
    "qwen2_5_omni": [(1, 37), (35,), (73,), (251,)],
}
# A graph of the diffusion transformer is slow to capture without a GPU, so it gets no batches here.
BATCH = {"qwen2_5_omni": 1, "piper": 2}


class NoSoftmaxOfNothing(ReplayingBackend):
    """Some devices give NaN for a query that sees no key."""

    def attend_all(self, q, k, v, mask=None):
        return super().attend_all(q, k, v, mask) / mask.any(-1, keepdim=True)


def started(family, settings, backend):
    stage, model = Code2Wav(settings), catalogue.resolve(settings.model)
    stage._info = stage.load(plugins.load("families.code2wav", family, "family"), model, backend)
    return stage


def settings_of(family, folder):
    if family == "piper":
        return {"voice": (str(trio(folder)),)}
    if family == "minimind-o":
        return {"model": str(MINIMIND), "codec_model": str(tiny_mimi())}
    return {"model": str(tiny(family))}


async def sounds(stage, family):
    spec, random, voices = stage.info.takes[0], np.random.default_rng(0), list(stage.info.voices) or [""]

    def random_frames(count):
        shape = (count, spec.width)
        return random.standard_normal(shape, "f4") if family == "piper" else random.integers(64, size=shape)

    async with channel_to(stage) as channel:
        stub = Code2WavServiceStub(channel)
        calls = [
            vocode(
                stub,
                list(frames_named(spec.name, *map(random_frames, counts))),
                voices[n % len(voices)],
                seed=n,
            )
            for n, counts in enumerate(SEGMENTS[family])
        ]
        return [sound.samples for sound in await asyncio.gather(*calls)]


@pytest.mark.parametrize(
    "family",
    [
        pytest.param(name, marks=pytest.mark.slow if name == "qwen2_5_omni" else ())
        for name in plugins.names("families.code2wav")
        # Kokoro needs real frames, so tests/system/test_kokoro.py has this test for it.
        if name != "style_text_to_speech_2"
    ],
)
async def test_replays_give_the_cpus_sound_and_no_request_brings_a_new_shape(family, tmp_path):
    settings = StageSettings(max_num_seqs=BATCH.get(family, 4), threads=1, **settings_of(family, tmp_path))
    card = NoSoftmaxOfNothing(threads=1)
    stage = started(family, settings, card)
    recorded, replays = card.graphs.count, card.graphs.replays
    found = await sounds(stage, family)
    assert card.graphs.count == recorded <= 18 and card.graphs.replays > replays
    expected = await sounds(started(family, settings, Backend("cpu", settings)), family)
    for samples, wanted in zip(found, expected, strict=True):
        assert wanted.std() > 0.002
        np.testing.assert_allclose(samples, wanted, rtol=0, atol=2e-5)
