"""A clip that is encoded while it grows, window by window, against transformers on the whole clip."""

import functools

import numpy as np
import pytest
import torch

from tests.support import qwen_reference as reference
from tests.support.clips import encode
from tests.support.qwen import OMNI_KINDS, reference_model, tiny
from tutti import plugins
from tutti.hub import ModelFiles
from tutti.settings import ComputeSettings, ModelSettings
from tutti.v1.prompt_pb2 import Media
from tutti_runtime.backends import select_backend
from tutti_runtime.media.audio import decode_audio
from tutti_runtime.media.cancel import never
from tutti_thinker.media.cache import MediaCache
from tutti_thinker.media.workers import Workers
from tutti_thinker.prompt.media_encoder import MediaEncoder

WINDOW_SECONDS = dict(zip(OMNI_KINDS, (2, 8), strict=True))


@functools.cache
def family(kind):
    backend = select_backend(ComputeSettings(device="cpu"))
    return plugins.load("families.thinker", kind, "family")(
        ModelFiles(str(tiny(kind))), backend, ModelSettings()
    )


def expected(kind, data):
    inputs = reference.inputs(kind, [("user", [reference.File("audio", data)])])
    features = inputs["input_features"][0, :, : (frames := inputs["feature_attention_mask"].sum(1))]
    return reference_model(kind).thinker.model.audio_tower(features, feature_lens=frames).last_hidden_state


@pytest.mark.parametrize("kind", OMNI_KINDS)
@pytest.mark.parametrize(
    ("more_seconds", "last_level", "reused"),
    [(0.04, 0.01, 2), (0.37, 0.01, 2), (1.5, 0.01, 2), (0.37, 0.9, 1)],
    ids=["a few frames more", "a short end", "a longer end", "a loud end raises the floor"],
)
async def test_cached_windows_are_used_unless_their_features_changed(kind, more_seconds, last_level, reused):
    own, window = family(kind), WINDOW_SECONDS[kind] * 16000
    samples = np.random.default_rng(0).uniform(-0.1, 0.1, 2 * window + int(more_seconds * 16000))
    samples[:8000] = 0  # Only the first window reaches down to the floor.
    samples[2 * window + 600 :] *= 10 * last_level
    data = encode(samples.astype(np.float32), 16000)
    encoder = MediaEncoder(None, own.audio, None, Workers(own.backend), MediaCache(1 << 30), 4096)
    for count in (1, 2):
        so_far = decode_audio(data)[: count * window + 480]
        assert own.audio.whole_windows(len(so_far) / 16000 + 1e-6) == count
        early = await encoder.encode_windows(own.audio, so_far, count, never)
    whole = await encoder.encode_audio(await encoder.open(Media(data=data)))
    torch.testing.assert_close(whole.embeddings[:, 0], expected(kind, data), atol=1e-4, rtol=1e-4)
    assert len(set(early.parts) & set(whole.parts)) == reused
