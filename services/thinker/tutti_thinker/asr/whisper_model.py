"""Whisper's encoder and decoder, on a back end's operations. Nothing here changes after loading."""

import functools
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tutti_runtime.backends.base import Backend, Op
from tutti_runtime.checkpoints.reader import Checkpoint


@dataclass
class DecoderState:
    """For each layer: cross-attention to one window, and the text's KV cache, [2, 1, heads, tokens, D]."""

    audio: list[Op]
    text: list[Tensor]
    # Tokens fed so far. Lowering it forgets the later ones.
    length: int = 0


@dataclass
class _Loader:
    checkpoint: Checkpoint
    backend: Backend
    width: int

    def matrix(self, name: str, *shape: int) -> Tensor:
        """OpenAI's float32 files hold float16 values. As float16 they take half the memory."""
        stored = self.checkpoint.take(f"{name}.weight", *shape)
        if stored.dtype != torch.float32:
            return stored
        half = stored.half()
        return half if all(map(torch.equal, stored.split(4096), half.split(4096))) else stored

    def bias(self, name: str, size: int) -> Tensor:
        if name.endswith("k_proj"):  # Softmax would cancel a bias on the keys, so they have none.
            return torch.zeros(size)
        return self.checkpoint.take(f"{name}.bias", size).float()

    def linear(self, name: str, outputs: int, inputs: int) -> Op:
        return self.backend.linear(self.matrix(name, outputs, inputs), self.bias(name, outputs))

    def projections(self, attention: str, *parts: str) -> Op:
        """Some of an attention's q, k, v and out, fused into one product."""
        names = [f"{attention}.{part}_proj" for part in parts]
        weight = torch.cat([self.matrix(name, self.width, self.width) for name in names])
        return self.backend.linear(weight, torch.cat([self.bias(name, self.width) for name in names]))

    def norm(self, name: str) -> Op:
        weight = self.backend.place(self.checkpoint.take(f"{name}.weight", self.width))
        bias = self.backend.place(self.bias(name, self.width))
        return functools.partial(F.layer_norm, normalized_shape=(self.width,), weight=weight, bias=bias)


def _joined(heads: Tensor) -> Tensor:
    """[1, heads, tokens, D] to [tokens, width]."""
    return heads.transpose(1, 2).reshape(heads.shape[2], -1)


class _EncoderLayer:
    def __init__(self, load: _Loader, name: str, heads: int, inner: int) -> None:
        self._backend = load.backend
        self._head_shape = (heads, load.width // heads)
        self._attention_norm = load.norm(f"{name}.self_attn_layer_norm")
        self._qkv = load.projections(f"{name}.self_attn", "q", "k", "v")
        self._out = load.projections(f"{name}.self_attn", "out")
        self._mlp_norm = load.norm(f"{name}.final_layer_norm")
        self._up = load.linear(f"{name}.fc1", inner, load.width)
        self._down = load.linear(f"{name}.fc2", load.width, inner)

    def encode(self, x: Tensor) -> Tensor:
        q, k, v = self._split(self._qkv(self._attention_norm(x)))
        return self._feed_forward(x + self._out(self._attend(q, k, v)))

    def _split(self, fused: Tensor) -> Tensor:
        """[tokens, parts * width] to [parts, 1, heads, tokens, D]."""
        return fused.view(1, len(fused), -1, *self._head_shape).permute(2, 0, 3, 1, 4)

    def _attend(self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None = None) -> Tensor:
        return _joined(self._backend.attend_all(q, k, v, mask))

    def _feed_forward(self, x: Tensor) -> Tensor:
        return x + self._down(F.gelu(self._up(self._mlp_norm(x))))


class _DecoderLayer(_EncoderLayer):
    """An encoder layer, plus a KV cache and cross-attention to the audio."""

    def __init__(self, load: _Loader, name: str, heads: int, inner: int) -> None:
        super().__init__(load, name, heads, inner)
        self._audio_norm = load.norm(f"{name}.encoder_attn_layer_norm")
        self._audio_q = load.projections(f"{name}.encoder_attn", "q")
        self._audio_kv = load.projections(f"{name}.encoder_attn", "k", "v")
        self._audio_out = load.projections(f"{name}.encoder_attn", "out")

    def audio_cache(self, encoded: Tensor) -> Op:
        return self._backend.attend_to(*self._split(self._audio_kv(encoded)))

    def text_cache(self, tokens: int) -> Tensor:
        heads, head_dim = self._head_shape
        return self._backend.zeros(2, 1, heads, tokens, head_dim)

    def decode(self, x: Tensor, text: Tensor, audio: Op, mask: Tensor | None) -> Tensor:
        """`text` is the cache up to the end of `x`, whose keys and values are written here."""
        qkv = self._split(self._qkv(self._attention_norm(x)))
        text[:, :, :, -len(x) :] = qkv[1:]
        x = x + self._out(self._attend(qkv[0], text[0], text[1], mask))
        q = self._split(self._audio_q(self._audio_norm(x)))[0]
        return self._feed_forward(x + self._audio_out(_joined(audio(q))))


class _Encoder:
    def __init__(self, load: _Loader, config: dict[str, Any]) -> None:
        name, width, backend = "model.encoder", load.width, load.backend
        self._backend = backend
        first = load.matrix(f"{name}.conv1", width, config["num_mel_bins"], 3)
        self._conv1 = backend.conv1d(first, load.bias(f"{name}.conv1", width), padding=1)
        # The second convolution has a stride of 2. It runs as a linear layer over windows of three frames.
        second = load.matrix(f"{name}.conv2", width, width, 3).flatten(1)
        self._conv2 = backend.linear(second, load.bias(f"{name}.conv2", width))
        positions = load.matrix(f"{name}.embed_positions", config["max_source_positions"], width)
        self._positions = backend.place(positions)
        sizes = config["encoder_attention_heads"], config["encoder_ffn_dim"]
        count = config["encoder_layers"]
        self._layers = [_EncoderLayer(load, f"{name}.layers.{i}", *sizes) for i in range(count)]
        self._norm = load.norm(f"{name}.layer_norm")

    def __call__(self, features: Tensor) -> Tensor:
        """[mels, frames] to [frames / 2, width], for any window up to the full one."""
        x = F.gelu(self._conv1(self._backend.place(features)[None]))[0]
        x = F.gelu(self._conv2(F.pad(x, (1, 1)).unfold(1, 3, 2).transpose(0, 1).flatten(1)))
        x = x + self._positions[: len(x)]
        for layer in self._layers:
            x = layer.encode(x)
        return self._norm(x)


class _Decoder:
    def __init__(self, load: _Loader, config: dict[str, Any]) -> None:
        name, width, backend = "model.decoder", load.width, load.backend
        self._backend = backend
        self.max_tokens: int = config["max_target_positions"]
        table = load.matrix(f"{name}.embed_tokens", config["vocab_size"], width)
        self._embed = backend.embedding(table)
        if "proj_out.weight" in load.checkpoint:
            table = load.matrix("proj_out", config["vocab_size"], width)
        self._head = backend.linear(table)
        self._positions = backend.place(load.matrix(f"{name}.embed_positions", self.max_tokens, width))
        sizes = config["decoder_attention_heads"], config["decoder_ffn_dim"]
        count = config["decoder_layers"]
        self._layers = [_DecoderLayer(load, f"{name}.layers.{i}", *sizes) for i in range(count)]
        self._norm = load.norm(f"{name}.layer_norm")

    def start(self, encoded: Tensor) -> DecoderState:
        return DecoderState(
            [layer.audio_cache(encoded) for layer in self._layers],
            [layer.text_cache(self.max_tokens) for layer in self._layers],
        )

    def feed(self, state: DecoderState, tokens: list[int]) -> Tensor:
        """Adds the tokens. Gives the logits for the next one, as float32 on the host."""
        begin, end = state.length, state.length + len(tokens)
        mask = None
        if len(tokens) > 1:
            mask = self._backend.place(torch.ones(len(tokens), end, dtype=torch.bool).tril_(begin))
        x = self._embed(self._backend.place(torch.tensor(tokens))) + self._positions[begin:end]
        for layer, text, audio in zip(self._layers, state.text, state.audio, strict=True):
            x = layer.decode(x, text[:, :, :, :end], audio, mask)
        state.length = end
        return self._head(self._norm(x[-1:]))[0].float().cpu()


class WhisperModel:
    def __init__(self, config: dict[str, Any], checkpoint: Checkpoint, backend: Backend) -> None:
        load = _Loader(checkpoint, backend, config["d_model"])
        # The decoder first, to lower peak memory: loading its embedding makes large temporary copies.
        self.decoder = _Decoder(load, config)
        self.encoder = _Encoder(load, config)
        checkpoint.finish()
