"""What transformers' Qwen vocoders make of a whole reply's codes."""

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

from tests.support.qwen import reference_model
from tutti import seeds


def reference_waveform(kind, codes, voice="Chelsie", seed=0, model=None):
    """float32 samples for codes [frames, width]. Only Qwen2.5-Omni reads `voice` and `seed`.

    Tutti streams Qwen3-Omni's exactly, and Qwen2.5-Omni's to within `STREAMED_ERROR`.
    """
    model = model or reference_model(kind)
    if not len(codes):
        return np.empty(0, "f4")
    with torch.no_grad():
        if kind == "qwen3_omni_moe":
            return model.code2wav(torch.as_tensor(np.asarray(codes)).long().T[None]).flatten().numpy()
        mel = reference_mel(codes, voice, seed, model)
        return model.token2wav.code2wav_bigvgan_model(mel.T[None]).flatten().numpy()


# A bound on `relative_error` for the tiny Qwen2.5-Omni, whose waveform is usually off by 1e-4.
STREAMED_ERROR = 1e-3


def relative_error(actual, expected):
    assert actual.shape == expected.shape
    return float(np.linalg.norm(actual - expected) / np.linalg.norm(expected))


def reference_mel(codes, voice="Chelsie", seed=0, model=None):
    """Qwen2.5-Omni's mel [frames, bins], from the noise that Tutti draws for this seed."""
    model = model or reference_model("qwen2_5_omni")
    dit, speaker = model.token2wav.code2wav_dit_model, model.speaker_map[voice]
    codes = torch.as_tensor(np.asarray(codes)).long().view(1, -1)
    with _SeededNoise(seed, dit.block_size):
        return dit.sample(speaker["cond"].float(), speaker["ref_mel"].float(), codes)[0].T


class _SeededNoise(TorchFunctionMode):
    """Answers the sampler's one call of torch.randn."""

    def __init__(self, seed, block):
        super().__init__()
        self._seed, self._block = seed, block

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function is not torch.randn:
            return function(*args, **(kwargs or {}))
        _, frames, bins = args[0]
        blocks = [
            seeds.generator(self._seed, "code2wav", first).standard_normal((self._block, bins), np.float32)
            for first in range(0, frames, self._block)
        ]
        return torch.from_numpy(np.concatenate(blocks))[None, :frames]
