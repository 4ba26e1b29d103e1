"""The Qwen omni models' encoders with random weights, as transformers runs them and as a back end does."""

import copy

import torch
import transformers
from torch.overrides import TorchFunctionMode

from tutti_runtime.families.qwen_omni.tiny import random_weight
from tutti_runtime.families.qwen_omni.tiny_configs import model_config

_PREFIXES = {"qwen2_5_omni": "Qwen2_5Omni", "qwen3_omni_moe": "Qwen3OmniMoe"}


class AttentionCalls(TorchFunctionMode):
    count = 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        self.count += "attention" in getattr(function, "__name__", "")
        return function(*args, **(kwargs or {}))


def encoder_runs(kind, sizes, medium, amount, backend):
    """Two functions that encode the same input: on the back end's attention, and on transformers' own.

    `medium` is "vision" or "audio", and `amount` a picture's side in patches, or a sound's frames.
    """
    modeling = getattr(getattr(transformers.models, kind), f"modeling_{kind}")
    encoder = getattr(modeling, f"{_PREFIXES[kind]}{medium.title()}Encoder")
    settings = model_config(kind, sizes)["thinker_config"][f"{medium}_config"]
    config = encoder.config_class.from_dict(settings, attn_implementation="sdpa")
    plain = encoder(config).eval().requires_grad_(False)
    for name, weight in plain.named_parameters():
        weight.copy_(random_weight(name, weight.shape))
    adapted = copy.deepcopy(plain.to(backend.device, backend.dtype))
    backend.adapt(adapted)
    if medium == "vision":
        shape, grid = (
            (amount**2, 3 * config.temporal_patch_size * config.patch_size**2),
            [[1, amount, amount]],
        )
    else:
        shape, grid = (config.num_mel_bins, amount), [amount]
    x = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    inputs = backend.place(x), backend.place(torch.tensor(grid))
    return lambda: adapted(*inputs).last_hidden_state, lambda: plain(*inputs).last_hidden_state
