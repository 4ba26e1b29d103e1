"""Whisper's decoder, for several texts in one step. The decode loops are in asr/window.py."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tutti_runtime.backends.base import Op, integers
from tutti_runtime.backends.cross_attention import CountedKeys, Sublayer, Text
from tutti_runtime.media.cancel import Cancelled, never, stop_if
from tutti_thinker.asr.model.layers import NORM_EPS, Loader, join_heads, projections, split_heads

_LEAST_ROOM = 32


@dataclass
class DecoderState:
    """One window's cross-attention, and the KV cache of a text or of its beams."""

    # For each layer.
    audio: list[Op]
    # [layers, 3, beams, heads, room, D]: see `Text`. It grows as needed.
    text: Tensor
    # Tokens fed so far. Lowering it forgets the later ones.
    length: int = 0
    # For each layer, what `audio` was made from.
    keys: list[CountedKeys] = field(default_factory=list)
    # For some (layer, head)s, the cross-attention's keys, [rows, D].
    kept_keys: dict[tuple[int, int], Tensor] = field(default_factory=dict)

    def branched(self, beams: int) -> "DecoderState":
        """A state with that many copies of the one text."""
        return replace(self, text=torch.cat([self.text] * beams, 2))

    def hearing(self, counts: Tensor) -> "DecoderState":
        """A state with no text, in which the window's rows count otherwise, or not at all."""
        room = torch.zeros_like(self.text[:, :, :1, :, :1].contiguous())
        return DecoderState([keys(counts) for keys in self.keys], room, keys=self.keys)

    def follow(self, parents: Sequence[int]) -> None:
        """Gives each beam the keys and values of its parent."""
        text = self.text[:, :2, :, :, : self.length]
        moves = {beam: parent for beam, parent in enumerate(parents) if beam != parent}
        kept = {parent: text[:, :, parent].clone() for parent in set(moves.values()) & set(moves)}
        for beam, parent in moves.items():
            text[:, :, beam] = kept.get(parent, text[:, :, parent])

    def reserve(self, tokens: int) -> None:
        if (room := self.text.shape[4]) < tokens:
            more = self.text.new_zeros(*self.text.shape[:4], tokens - room + _LEAST_ROOM, self.text.shape[5])
            self.text = torch.cat([self.text, more], 4)


class Feed(NamedTuple):
    """Tokens to add to one text. The logits after each of the last `wanted` are asked for."""

    state: DecoderState
    tokens: Sequence[int]
    wanted: int = 1


class _DecoderLayer:
    def __init__(self, load: Loader, name: str, heads: int, inner: int) -> None:
        self._backend = backend = load.backend
        self._head_shape = (heads, load.width // heads)
        own, audio, width = f"{name}.self_attn", f"{name}.encoder_attn", load.width

        def project(attention: str, *parts: str) -> Op:
            return load.linear(projections(attention, *parts), width, width)

        products = {
            own: (project(own, "q", "k", "v"), project(own, "out")),
            audio: (project(audio, "q"), project(audio, "out")),
            f"{name}.final": (
                load.linear([f"{name}.fc1"], inner, width),
                load.linear([f"{name}.fc2"], width, inner),
            ),
        }
        self.sublayers = [
            Sublayer(*load.norm_weights(f"{part}_layer_norm"), into, out)
            for part, (into, out) in products.items()
        ]
        self._norms = [
            backend.layer_norm(part.norm_weight, part.norm_bias, NORM_EPS) for part in self.sublayers
        ]
        self._audio_kv = load.encoder_linear(projections(audio, "k", "v"), width, width)

    def audio_keys_and_values(self, encoded: Tensor) -> Tensor:
        return split_heads(self._audio_kv(encoded), self._head_shape)

    def decode(self, x: Tensor, number: int, texts: Sequence[Text], masks: Sequence[Tensor | None]) -> Tensor:
        """The texts share each product, and attend one by one. `number` is this layer's."""
        (own, audio, mlp), sizes = self.sublayers, [text.beams * text.count for text in texts]
        caches = [text.cache[number, :, : text.beams, :, : text.length + text.count] for text in texts]
        parts = zip(own.into(self._norms[0](x)).split(sizes), caches, masks, strict=True)
        x = x + own.out(_concatenated([self._attend_to_text(*part) for part in parts]))
        attends = [text.cross_attention[number] for text in texts]
        queries = zip(audio.into(self._norms[1](x)).split(sizes), caches, attends, strict=True)
        x = x + audio.out(_concatenated([self._attend_to_audio(*part) for part in queries]))
        return x + mlp.out(self._backend.gelu(mlp.into(self._norms[2](x))))

    def _attend_to_text(self, fused: Tensor, cache: Tensor, mask: Tensor | None) -> Tensor:
        qkv = split_heads(fused, self._head_shape, beams=cache.shape[1])
        cache[:2, :, :, -qkv.shape[3] :] = qkv[1:]
        return join_heads(self._backend.attend_all(qkv[0], cache[0], cache[1], mask))

    def _attend_to_audio(self, queries: Tensor, cache: Tensor, attend: Op) -> Tensor:
        q = split_heads(queries, self._head_shape, beams=cache.shape[1])[0]
        cache[2, :, :, -q.shape[2] :] = q
        return join_heads(attend(split_heads(queries, self._head_shape)[0]))


def _concatenated(parts: list[Tensor]) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts)


class Decoder:
    def __init__(self, load: Loader, config: dict[str, Any]) -> None:
        name, width, backend = "model.decoder", load.width, load.backend
        self._backend = backend
        self.max_tokens: int = config["max_target_positions"]
        table, rows = f"{name}.embed_tokens", config["vocab_size"]
        self._head = load.head("proj_out" if "proj_out.weight" in load.checkpoint else table, rows)
        self._embed = backend.embedding(load.table(table, rows))
        self._positions = backend.place(load.matrix(f"{name}.embed_positions", self.max_tokens, width))
        heads, count = config["decoder_attention_heads"], config["decoder_layers"]
        self._head_shape = heads, width // heads
        self._layers = [
            _DecoderLayer(load, f"{name}.layers.{i}", heads, config["decoder_ffn_dim"]) for i in range(count)
        ]
        sublayers = [part for layer in self._layers for part in layer.sublayers]
        self._blocks = backend.fuse_cross_blocks(sublayers, heads, NORM_EPS) or self._layer_by_layer
        self._norm = load.norm(f"{name}.layer_norm")

    def start(
        self,
        encoded: Tensor,
        tokens: int = 0,
        cancelled: Cancelled = never,
        counts: Tensor | None = None,
        heads: Sequence[Sequence[int]] = (),
    ) -> DecoderState:
        """A state with room for `tokens` at first. It keeps the keys of `heads` for `attention`."""
        count, size = self._head_shape
        state = DecoderState(
            [], self._backend.zeros(len(self._layers), 3, 1, count, tokens or _LEAST_ROOM, size)
        )
        for number, layer in enumerate(self._layers):
            stop_if(cancelled)
            k, v = layer.audio_keys_and_values(encoded)
            state.keys.append(self._backend.counted_keys(k, v))
            state.audio.append(state.keys[-1](counts))
            state.kept_keys |= {(n, head): k[0, head].clone() for n, head in heads if n == number}
        return state

    def feed(self, state: DecoderState, tokens: list[int]) -> Tensor:
        """Adds the tokens to the one text. Gives the logits for the next one, as float32 on the host."""
        return self.feed_each(state, tokens, 1)[0]

    def feed_each(self, state: DecoderState, tokens: list[int], count: int) -> Tensor:
        """Like `feed`, but gives the logits after each of the last `count` tokens."""
        return self.feed_together([Feed(state, tokens, count)])[0]

    def feed_together(self, feeds: Sequence[Feed]) -> Sequence[Tensor]:
        """`feed_each` for several states, in one pass over the weights."""
        parts = self._run([(feed.state, [feed.tokens]) for feed in feeds]).split(
            [len(x.tokens) for x in feeds]
        )
        rows = _concatenated([part[-feed.wanted :] for part, feed in zip(parts, feeds, strict=True)])
        return self._logits(rows).split_with_sizes([feed.wanted for feed in feeds])

    def step(self, state: DecoderState, tokens: list[int]) -> Tensor:
        """Adds one token to each of the first beams. Gives the logits for each."""
        return self._logits(self._run([(state, [[token] for token in tokens])]))

    def attention(
        self,
        state: DecoderState,
        tokens: list[int],
        encoded: Tensor,
        heads: Sequence[Sequence[int]],
        earlier: int = 0,
    ) -> Tensor:
        """Adds the tokens. Gives how each (layer, head) attends to `encoded`: [heads, tokens, frames].

        So many `earlier` tokens, which the state already has, come first in the result.
        """
        first = state.length - earlier
        if tokens:
            self._run([(state, [tokens])])
        keys = state.kept_keys or self.start(encoded, heads=heads).kept_keys
        q = torch.stack([state.text[n, 2, 0, head, first : state.length] for n, head in heads]).float().cpu()
        k = torch.stack([keys[n, head][: len(encoded)] for n, head in heads]).float().cpu()
        return torch.softmax(q * q.shape[-1] ** -0.5 @ k.mT, -1)

    def _run(self, feeds: Sequence[tuple[DecoderState, Sequence[Sequence[int]]]]) -> Tensor:
        """Takes each state with the tokens for each of its beams."""
        texts, tokens, positions = [], list[int](), list[int]()
        for state, beams in feeds:
            begin, end = state.length, state.length + len(beams[0])
            state.reserve(end)
            state.length = end
            texts.append(Text(state.text, state.audio, begin, len(beams), end - begin))
            tokens += (token for beam in beams for token in beam)
            positions += [*range(begin, end)] * len(beams)
        ids, places = self._backend.place(integers([tokens, positions]))
        return self._blocks(self._embed(ids) + self._positions.index_select(0, places), texts)

    def _layer_by_layer(self, x: Tensor, texts: Sequence[Text]) -> Tensor:
        masks = [self._causal_mask(text) if text.count > 1 else None for text in texts]
        for number, layer in enumerate(self._layers):
            x = layer.decode(x, number, texts, masks)
        return x

    def _causal_mask(self, text: Text) -> Tensor:
        seen = torch.ones(text.count, text.length + text.count, dtype=torch.bool).tril_(text.length)
        return self._backend.place(seen)

    def _logits(self, x: Tensor) -> Tensor:
        return self._head(self._norm(x)).float().cpu()
