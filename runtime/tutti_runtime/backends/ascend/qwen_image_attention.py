"""Qwen-Image's attention in real numbers. diffusers applies RoPE in complex ones, which Ascend lacks."""

import functools
from typing import Any

import torch
import torch.nn.functional as F
from diffusers.models.transformers.transformer_qwenimage import apply_rotary_emb_qwen
from torch import Tensor, nn

from tutti_runtime.backends.base import Backend

_CACHED_SIZES = 16


def use_real_numbers(denoiser: Any, backend: Backend) -> None:
    denoiser.pos_embed = _RealRotary(denoiser.pos_embed, backend)
    for block in denoiser.transformer_blocks:
        block.attn.set_processor(_JointAttention(backend))


class _RealRotary(nn.Module):
    """cos and sin, each [tokens, D], for the text and then the picture. They are computed on the host."""

    def __init__(self, original: nn.Module, backend: Backend) -> None:
        super().__init__()
        self._original, self._backend = original, backend
        self._cached = functools.lru_cache(_CACHED_SIZES)(self._compute)

    def forward(self, shapes: list[list[tuple[int, ...]]], max_txt_seq_len: int, **unused: Any) -> Any:
        return self._cached(tuple(shapes[0]), max_txt_seq_len)

    def _compute(self, shapes: tuple[tuple[int, ...], ...], text_len: int) -> list[Tensor]:
        picture, text = self._original([list(shapes)], max_txt_seq_len=text_len, device=torch.device("cpu"))
        rotations = torch.cat((text, picture))
        return [self._backend.upload(x.repeat_interleave(2, dim=1)) for x in (rotations.real, rotations.imag)]


class _JointAttention:
    def __init__(self, backend: Backend) -> None:
        self._backend = backend

    def __call__(
        self,
        attn: Any,
        hidden_states: Tensor,
        encoder_hidden_states: Tensor,
        encoder_hidden_states_mask: Tensor | None = None,
        attention_mask: None = None,
        image_rotary_emb: Any = None,
    ) -> tuple[Tensor, Tensor]:
        picture, text, valid = hidden_states, encoder_hidden_states, encoder_hidden_states_mask

        def heads(x: Tensor) -> Tensor:
            return torch.unflatten(x, 2, (attn.heads, -1)).transpose(1, 2)

        def rotated(*parts: Tensor) -> Any:
            return apply_rotary_emb_qwen(torch.cat(parts, dim=2), image_rotary_emb, use_real=True)

        q = rotated(attn.norm_added_q(heads(attn.add_q_proj(text))), attn.norm_q(heads(attn.to_q(picture))))
        k = rotated(attn.norm_added_k(heads(attn.add_k_proj(text))), attn.norm_k(heads(attn.to_k(picture))))
        v = torch.cat((heads(attn.add_v_proj(text)), heads(attn.to_v(picture))), dim=2)
        mask = None if valid is None else F.pad(valid, (0, picture.shape[1]), value=True)[:, None, None]
        mixed = self._backend.attend_all(q, k, v, mask).transpose(1, 2).flatten(2)
        return attn.to_out[0](mixed[:, text.shape[1] :]), attn.to_add_out(mixed[:, : text.shape[1]])
