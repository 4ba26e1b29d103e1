"""Gives our instances of transformers' encoders a back end's attention and norm."""

import functools
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.masking_utils import sdpa_mask

from tutti_runtime.backends.base import Backend

# Attention inside each window of q, k and v [rows, heads, D]. It also takes the windows' bounds, as running
# totals from 0 on the device, and the longest window's length.
WindowAttention = Callable[[Tensor, Tensor, Tensor, Tensor, int], Tensor]

_ENCODER_TYPES = {
    "fun_asr_nano_encoder",
    "qwen2_5_omni_audio_encoder",
    "qwen2_5_omni_vision_encoder",
    "qwen2_5_vl_vision",
    "qwen3_omni_moe_audio_encoder",
    "qwen3_omni_moe_vision_encoder",
    "siglip_vision_model",
}
_RMS_NORM_CLASSES = {"Qwen2_5_VLRMSNorm", "Qwen2_5OmniRMSNorm"}


def adapt_encoder(module: nn.Module, backend: Backend, kind: str, attend_windows: WindowAttention) -> None:
    """`kind` names the back end in transformers' registry. Any other module is left as it is."""
    config: Any = getattr(module, "config", None)
    if getattr(config, "model_type", None) in _ENCODER_TYPES:
        # An encoder passes all its windows in one call only if the attention's name has "flash" in it.
        name = f"tutti_flash_{kind}"
        AttentionInterface.register(name, functools.partial(_attention, backend, attend_windows))
        AttentionMaskInterface.register(name, sdpa_mask)
        config._attn_implementation = name
    for parent in list(module.modules()):
        for key, child in list(parent.named_children()):
            if type(child).__name__ in _RMS_NORM_CLASSES:
                setattr(parent, key, _FusedNorm(child, backend))


def _attention(
    backend: Backend,
    attend_windows: WindowAttention,
    module: nn.Module,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    attention_mask: Tensor | None,
    cu_seq_lens_q: Tensor | None = None,
    max_length_q: int = 0,
    **unused: Any,
) -> tuple[Tensor, None]:
    """From [B, heads, length, D] to [B, length, heads, D]. All these encoders scale by the head's size."""
    if cu_seq_lens_q is None:
        return backend.attend_all(q, k, v, attention_mask).transpose(1, 2), None
    q, k, v = (x[0].transpose(0, 1) for x in (q, k, v))
    return attend_windows(q, k, v, cu_seq_lens_q, max_length_q)[None], None


class _FusedNorm(nn.Module):
    def __init__(self, norm: Any, backend: Backend) -> None:
        super().__init__()
        self.weight, self._eps, self._backend = norm.weight, norm.variance_epsilon, backend

    def forward(self, x: Tensor) -> Tensor:
        return self._backend.rms_norm(x, self.weight, self._eps)
