"""A causal transformer with sliding-window attention, run a chunk at a time."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tutti_code2wav.layers.weights import Weights
from tutti_code2wav.streaming.cache import StreamingCache
from tutti_runtime.backends.base import Op
from tutti_runtime.layers.rotary import Rotary

# Rotary embedding's cos and sin.
Angles = tuple[Tensor, Tensor]


def rotary_for(config: Any, head_dim: int, weights: Weights) -> Rotary:
    trained = {"original_max_position_embeddings": config.max_position_embeddings}
    return Rotary(head_dim, trained | config.rope_parameters, weights.backend)


class SlidingWindowTransformer:
    def __init__(self, config: Any, weights: Weights, *, classic: bool = False) -> None:
        """A `classic` one has LayerNorm and GELU in place of RMSNorm and SwiGLU, and no norm at its end."""
        self._context = config.sliding_window - 1
        head_dim = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
        self._rotary = rotary_for(config, head_dim, weights)
        self._layers = [
            _Layer(config, head_dim, weights / "layers" / number, classic)
            for number in range(config.num_hidden_layers)
        ]
        self._norm = None if classic else _norm(config, weights / "norm", classic)

    def __call__(self, x: Tensor, starts: Tensor, cache: StreamingCache) -> Tensor:
        """x is [batch, time, hidden], and `starts` [batch] has each request's first position."""
        offsets = torch.arange(-self._context, x.shape[1], device=x.device)
        keys = starts[:, None] + offsets
        queries = keys[:, self._context :]
        distance = queries[:, :, None] - keys[:, None]
        mask = (distance >= 0) & (distance <= self._context) & (keys[:, None] >= 0)
        angles = self._rotary(queries.flatten())
        flat = x.flatten(0, 1)
        for layer in self._layers:
            flat = layer(flat, angles, mask[:, None], cache)
        return (self._norm(flat) if self._norm else flat).view_as(x)


class _Layer:
    def __init__(self, config: Any, head_dim: int, weights: Weights, classic: bool) -> None:
        hidden = config.hidden_size
        self._backend = weights.backend
        self._context = config.sliding_window - 1
        self._heads = [config.num_attention_heads, config.num_key_value_heads, config.num_key_value_heads]
        sizes = {f"{name}_proj": heads * head_dim for name, heads in zip("qkv", self._heads, strict=True)}
        attention, bias = weights / "self_attn", config.attention_bias
        self._qkv = attention.linear(sizes, hidden, bias=bias)
        self._out = attention.linear({"o_proj": hidden}, sizes["q_proj"], bias=bias)
        self._mlp = _mlp(config, weights / "mlp", classic)
        self._attention_norm = _norm(config, weights / "input_layernorm", classic)
        self._attention_scale = weights.vector("self_attn_layer_scale.scale", hidden)
        self._mlp_norm = _norm(config, weights / "post_attention_layernorm", classic)
        self._mlp_scale = weights.vector("mlp_layer_scale.scale", hidden)

    def __call__(self, x: Tensor, angles: Angles, mask: Tensor, cache: StreamingCache) -> Tensor:
        attended = self._attend(self._attention_norm(x), angles, mask, cache)
        x = torch.addcmul(x, attended, self._attention_scale)
        return torch.addcmul(x, self._mlp(self._mlp_norm(x)), self._mlp_scale)

    def _attend(self, x: Tensor, angles: Angles, mask: Tensor, cache: StreamingCache) -> Tensor:
        q, k, v = self._qkv(x).view(len(x), sum(self._heads), -1).split(self._heads, dim=1)
        q, k = self._backend.rotate(q, k, *angles)
        q, k, v = (part.unflatten(0, (len(mask), -1)) for part in (q, k, v))
        k, v = cache.extend(k, self._context), cache.extend(v, self._context)
        if (group_size := self._heads[0] // self._heads[1]) > 1:
            k, v = k.repeat_interleave(group_size, dim=2), v.repeat_interleave(group_size, dim=2)
        mixed = self._backend.attend_all(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), mask)
        return self._out(mixed.transpose(1, 2).reshape(len(x), -1))


def _norm(config: Any, weights: Weights, classic: bool) -> Op:
    scale = weights.vector("weight", config.hidden_size)
    if classic:
        shift = weights.vector("bias", config.hidden_size)
        return lambda x: F.layer_norm(x, scale.shape, scale, shift, config.norm_eps)
    backend = weights.backend
    return lambda x: backend.rms_norm(x, scale, config.rms_norm_eps)


def _mlp(config: Any, weights: Weights, classic: bool) -> Op:
    hidden, inner = config.hidden_size, config.intermediate_size
    outputs = {"fc1": inner} if classic else {"gate_proj": inner, "up_proj": inner}
    up = weights.linear(outputs, hidden, bias=False)
    down = weights.linear({"fc2" if classic else "down_proj": hidden}, inner, bias=False)
    activate = weights.backend.gelu if classic else weights.backend.swiglu
    return lambda x: down(activate(up(x)))
