"""What TF32 does to Qwen2.5-Omni's sound, simulated by rounding both factors of each matrix product."""

import pytest
import torch
from torch.overrides import TorchFunctionMode

from benchmarks.gpu.sound import MAX_NOISE_DECIBELS, noise_decibels, sound
from tests.support.qwen import tiny
from tests.support.qwen_sizes import PUBLISHED
from tutti.catalogue import Model
from tutti.settings import StageSettings
from tutti_code2wav.families.qwen2_5_omni.vocoder import Qwen25OmniVocoder
from tutti_runtime.backends import Backend
from tutti_runtime.families.qwen_omni.tiny_configs import merged

KIND = "qwen2_5_omni"
NARROW = {
    "dit_config": {"hidden_size": 128, "num_attention_heads": 2},
    "bigvgan_config": {"upsample_initial_channel": 192},
}
DEEP = {"token2wav_config": merged(PUBLISHED["Qwen2.5-Omni-7B"][1]["token2wav_config"], NARROW)}


def in_tf32(x):
    """The nearest values that have ten bits of fraction."""
    return ((x.view(torch.int32) + (1 << 12)) & -(1 << 13)).view(torch.float32)


class Tf32(TorchFunctionMode):
    """Attention is not among these: torch's float32 kernel for it does not heed the switch."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if function.__name__ in ("linear", "matmul"):
            args = [*map(in_tf32, args[:2]), *args[2:]]
            kwargs = {name: in_tf32(x) if name == "weight" else x for name, x in kwargs.items()}
        return function(*args, **kwargs)


class Tf32Backend(Backend):
    fast_precision = "tf32"

    def fast_float32(self):
        return Tf32()


def vocoder_of(folder, dtype):
    backend = Tf32Backend("cpu", StageSettings(threads=1))
    return Qwen25OmniVocoder(Model(str(folder), KIND), backend, StageSettings(dtype=dtype))


@pytest.mark.parametrize("sizes", [{}, pytest.param(DEEP, marks=pytest.mark.slow)], ids=["tiny", "deep"])
def test_its_error_is_far_below_the_speech_and_float32_by_name_has_none(sizes):
    fast, exact = (vocoder_of(tiny(KIND, **sizes), dtype) for dtype in ("auto", "float32"))
    assert (fast.info.dtype, exact.info.dtype) == ("tf32", "float32")
    noise = noise_decibels(sound(fast, 24), sound(exact, 24))
    print(f"{noise:.1f} dB")
    assert -100 < noise < MAX_NOISE_DECIBELS
