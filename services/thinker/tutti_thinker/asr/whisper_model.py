"""Whisper's encoder and decoder, on a back end's operations. Nothing here changes after loading."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tutti_runtime.backends.base import Backend, Op
from tutti_runtime.checkpoints.reader import Checkpoint
from tutti_runtime.media.cancel import Cancelled, never, stop_if


@dataclass
class DecoderState:
    """For each layer: cross-attention to one window, and a KV cache, [2, beams, heads, tokens, D]."""

    audio: list[Op]
    text: list[Tensor]
    # Tokens fed so far. Lowering it forgets the later ones.
    length: int = 0

    def branched(self, beams: int) -> "DecoderState":
        """A state with that many copies of the one text."""
        return DecoderState(self.audio, [torch.cat([text] * beams, 1) for text in self.text], self.length)

    def follow(self, parents: Sequence[int]) -> None:
        """Gives each beam the text of its parent."""
        moves = [(beam, parent) for beam, parent in enumerate(parents) if beam != parent]
        for text in self.text:
            copies = [(beam, text[:, parent, :, : self.length].clone()) for beam, parent in moves]
            for beam, copy in copies:
                text[:, beam, :, : self.length] = copy


@dataclass
class _Loader:
    checkpoint: Checkpoint
    backend: Backend
    width: int
    # The back end's `linear` or `encoder_linear`.
    product: Callable[[Tensor, Tensor], Op]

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
        return self.product(self.matrix(name, outputs, inputs), self.bias(name, outputs))

    def projections(self, attention: str, *parts: str) -> Op:
        """Some of an attention's q, k, v and out, fused into one product."""
        names = [f"{attention}.{part}_proj" for part in parts]
        weight = torch.cat([self.matrix(name, self.width, self.width) for name in names])
        return self.product(weight, torch.cat([self.bias(name, self.width) for name in names]))

    def norm(self, name: str) -> Op:
        weight = self.checkpoint.take(f"{name}.weight", self.width)
        return self.backend.layer_norm(weight, self.bias(name, self.width), eps=1e-5)


def _joined(heads: Tensor) -> Tensor:
    """[beams, heads, tokens, D] to [beams * tokens, width]."""
    return heads.transpose(1, 2).reshape(len(heads) * heads.shape[2], -1)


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

    def encode(self, x: Tensor, cancelled: Cancelled) -> Tensor:
        stop_if(cancelled)
        q, k, v = self._split(self._qkv(self._attention_norm(x)))
        x = x + self._out(self._attend(q, k, v))
        stop_if(cancelled)
        return self._feed_forward(x)

    def _split(self, fused: Tensor, beams: int = 1) -> Tensor:
        """[beams * tokens, parts * width] to [parts, beams, heads, tokens, D]."""
        return fused.view(beams, len(fused) // beams, -1, *self._head_shape).permute(2, 0, 3, 1, 4)

    def _attend(self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None = None) -> Tensor:
        return _joined(self._backend.attend_all(q, k, v, mask))

    def _feed_forward(self, x: Tensor) -> Tensor:
        return x + self._down(self._backend.gelu(self._up(self._mlp_norm(x))))


class _DecoderLayer(_EncoderLayer):
    """An encoder layer, plus a KV cache and cross-attention to the audio."""

    def __init__(self, load: _Loader, name: str, heads: int, inner: int) -> None:
        super().__init__(load, name, heads, inner)
        self._audio_norm = load.norm(f"{name}.encoder_attn_layer_norm")
        self._audio_q = load.projections(f"{name}.encoder_attn", "q")
        self._audio_kv = load.projections(f"{name}.encoder_attn", "k", "v")
        self._audio_out = load.projections(f"{name}.encoder_attn", "out")

    def audio_keys_and_values(self, encoded: Tensor) -> Tensor:
        return self._split(self._audio_kv(encoded))

    def text_cache(self, tokens: int) -> Tensor:
        heads, head_dim = self._head_shape
        return self._backend.zeros(2, 1, heads, tokens, head_dim)

    def decode(self, x: Tensor, text: Tensor, audio: Op, mask: Tensor | None) -> tuple[Tensor, Tensor]:
        """Gives the output and the cross-attention's queries.

        `text` is the cache up to the end of `x`, whose keys and values are written here.
        """
        qkv = self._split(self._qkv(self._attention_norm(x)), beams=text.shape[1])
        text[:, :, :, -qkv.shape[3] :] = qkv[1:]
        x = x + self._out(self._attend(qkv[0], text[0], text[1], mask))
        q = self._split(self._audio_q(self._audio_norm(x)))[0]
        return self._feed_forward(x + self._audio_out(_joined(audio(q)))), q


class _Encoder:
    def __init__(self, load: _Loader, config: dict[str, Any]) -> None:
        name, width, backend = "model.encoder", load.width, load.backend
        self._backend = backend
        first = load.matrix(f"{name}.conv1", width, config["num_mel_bins"], 3)
        self._conv1 = backend.conv1d(first, load.bias(f"{name}.conv1", width), padding=1)
        # The second convolution has a stride of 2. It runs as a linear layer over windows of three frames.
        second = load.matrix(f"{name}.conv2", width, width, 3).flatten(1)
        self._conv2 = load.product(second, load.bias(f"{name}.conv2", width))
        positions = load.matrix(f"{name}.embed_positions", config["max_source_positions"], width)
        self._positions = backend.place(positions)
        sizes = config["encoder_attention_heads"], config["encoder_ffn_dim"]
        count = config["encoder_layers"]
        self._layers = [_EncoderLayer(load, f"{name}.layers.{i}", *sizes) for i in range(count)]
        self._norm = load.norm(f"{name}.layer_norm")

    def __call__(self, features: Tensor, cancelled: Cancelled = never) -> Tensor:
        """[mels, frames] to [frames / 2, width], for any window up to the full one."""
        x = self._backend.gelu(self._conv1(self._backend.place(features)[None]))[0]
        x = self._backend.gelu(self._conv2(F.pad(x, (1, 1)).unfold(1, 3, 2).transpose(0, 1).flatten(1)))
        x = x + self._positions[: len(x)]
        for layer in self._layers:
            x = layer.encode(x, cancelled)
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

    def start(self, encoded: Tensor, tokens: int = 0, cancelled: Cancelled = never) -> DecoderState:
        """A state with room for `tokens`, or for as many as the model can take."""
        state = DecoderState([], [layer.text_cache(tokens or self.max_tokens) for layer in self._layers])
        for layer in self._layers:
            stop_if(cancelled)
            state.audio.append(self._backend.attend_to(*layer.audio_keys_and_values(encoded)))
        return state

    def feed(self, state: DecoderState, tokens: list[int]) -> Tensor:
        """Adds the tokens to the one text. Gives the logits for the next one, as float32 on the host."""
        return self.feed_each(state, tokens, 1)[0]

    def feed_each(self, state: DecoderState, tokens: list[int], count: int) -> Tensor:
        """Like `feed`, but gives the logits after each of the last `count` tokens."""
        return self._logits(self._run(state, [tokens])[0][-count:])

    def step(self, state: DecoderState, tokens: list[int]) -> Tensor:
        """Adds one token to each beam. Gives the logits for each."""
        return self._logits(self._run(state, [[token] for token in tokens])[0])

    def attention(
        self, state: DecoderState, tokens: list[int], encoded: Tensor, heads: Sequence[Sequence[int]]
    ) -> Tensor:
        """Adds the tokens. Gives how each (layer, head) attends to `encoded`: [heads, tokens, frames]."""
        queries = self._run(state, [tokens])[1]
        keys = {n: self._layers[n].audio_keys_and_values(encoded)[0] for n in {layer for layer, _ in heads}}
        q = torch.stack([queries[layer][0, head] for layer, head in heads]).float().cpu()
        k = torch.stack([keys[layer][0, head] for layer, head in heads]).float().cpu()
        return torch.softmax(q @ k.mT * q.shape[-1] ** -0.5, -1)

    def _run(self, state: DecoderState, beams: list[list[int]]) -> tuple[Tensor, list[Tensor]]:
        count = len(beams[0])
        begin, end = state.length, state.length + count
        mask, queries = None, []
        if count > 1:
            mask = self._backend.place(torch.ones(count, end, dtype=torch.bool).tril_(begin))
        x = self._embed(self._backend.place(torch.tensor(beams).flatten())) + self._positions[begin:end]
        for layer, text, audio in zip(self._layers, state.text, state.audio, strict=True):
            x, q = layer.decode(x, text[:, :, :, :end], audio, mask)
            queries.append(q)
        state.length = end
        return x, queries

    def _logits(self, x: Tensor) -> Tensor:
        return self._head(self._norm(x)).float().cpu()


class WhisperModel:
    def __init__(self, config: dict[str, Any], checkpoint: Checkpoint, backend: Backend) -> None:
        load = _Loader(checkpoint, backend, config["d_model"], backend.linear)
        # The decoder first, to lower peak memory: loading its embedding makes large temporary copies.
        self.decoder = _Decoder(load, config)
        self.encoder = _Encoder(replace(load, product=backend.encoder_linear), config)
        checkpoint.finish()
