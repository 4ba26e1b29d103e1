"""Whisper's encoder, which may condense the silence that pads a window to 30 s."""

import functools
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from tutti_runtime.backends.base import integers
from tutti_runtime.media.cancel import Cancelled, never, stop_if
from tutti_thinker.asr.model.layers import Loader, join_heads, projections, split_heads

# One row stands for this many rows of a window's silence. With 29, the logits move three times as far from
# the full window's, and with 59 Whisper loses its way.
_SILENCE_STRIDE = 13


class Rows(NamedTuple):
    """The rows of a window whose closing silence is condensed. Both are on the host."""

    positions: Tensor
    # How many of the full window's rows each stands for. Attention weighs it so.
    counts: Tensor


class _EncoderLayer:
    def __init__(self, load: Loader, name: str, heads: int, inner: int) -> None:
        self._backend, linear, width = load.backend, load.encoder_linear, load.width
        self._head_shape = (heads, load.width // heads)
        self._attention_norm = load.norm(f"{name}.self_attn_layer_norm")
        self._qkv = linear(projections(f"{name}.self_attn", "q", "k", "v"), width, width)
        self._out = linear(projections(f"{name}.self_attn", "out"), width, width)
        self._mlp_norm = load.norm(f"{name}.final_layer_norm")
        self._up = linear([f"{name}.fc1"], inner, width, gelu=True)
        self._down = linear([f"{name}.fc2"], width, inner)

    def encode(self, x: Tensor, counts: Tensor | None, cancelled: Cancelled) -> Tensor:
        stop_if(cancelled)
        q, k, v = split_heads(self._qkv(self._attention_norm(x)), self._head_shape)
        x = self._out(join_heads(self._backend.attend_counted(q, k, v, counts)), x)
        stop_if(cancelled)
        return self._down(self._up(self._mlp_norm(x)), x)


class Encoder:
    def __init__(self, load: Loader, config: dict[str, Any]) -> None:
        name, width, backend = "model.encoder", load.width, load.backend
        self._backend = backend
        first = load.matrix(f"{name}.conv1", width, config["num_mel_bins"], 3)
        self._conv1 = backend.conv1d(first, load.bias(f"{name}.conv1", width), padding=1)
        # The second convolution has a stride of 2. It runs as a linear layer over windows of three frames.
        second = load.matrix(f"{name}.conv2", width, width, 3).mT.flatten(1)
        bias = load.bias(f"{name}.conv2", width)
        self._conv2 = load.with_gelu(functools.partial(backend.encoder_linear, second, bias))
        positions = load.matrix(f"{name}.embed_positions", config["max_source_positions"], width)
        self._positions = backend.place(positions)
        sizes = config["encoder_attention_heads"], config["encoder_ffn_dim"]
        count = config["encoder_layers"]
        self._layers = [_EncoderLayer(load, f"{name}.layers.{i}", *sizes) for i in range(count)]
        self._norm = load.norm(f"{name}.layer_norm")

    def condensed(self, features: Tensor) -> Rows | None:
        """Rows for the full window, if the features are shorter. Those must end in silence.

        Whisper has only ever heard 30 s. Cutting the silence off moves its logits several times as far.
        """
        last = len(self._positions) - 1
        cells = (last - features.shape[1] // 2) // _SILENCE_STRIDE
        if cells <= 0:
            return None
        dense = last - cells * _SILENCE_STRIDE
        positions = [*range(dense), *range(dense + _SILENCE_STRIDE // 2, last, _SILENCE_STRIDE), last]
        return Rows(integers(positions), integers([1] * dense + [_SILENCE_STRIDE] * cells + [1]))

    def __call__(self, features: Tensor, cancelled: Cancelled = never, rows: Rows | None = None) -> Tensor:
        """[mels, frames] to [frames / 2, width] for any window up to the full one, or else to `rows`."""
        x = self._backend.gelu(self._conv1(self._backend.place(features)[None]))[0]
        x = self._conv2(F.pad(x.mT, (0, 0, 1, 1)).unfold(0, 3, 2).mT.flatten(1))
        if rows is None:
            x = x + self._positions[: len(x)]
        else:  # Silence gives the same row everywhere, except for the last, which sees the edge.
            sources = torch.cat([rows.positions[:-1].clamp(max=len(x) - 2), integers([len(x) - 1])])
            places = self._positions.index_select(0, self._backend.place(rows.positions))
            x = x.index_select(0, self._backend.place(sources)) + places
        for layer in self._layers:
            x = layer.encode(x, rows.counts if rows else None, cancelled)
        return self._norm(x)
