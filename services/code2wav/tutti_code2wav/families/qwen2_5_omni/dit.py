"""Qwen2.5-Omni's diffusion transformer (DiT): noise to a mel spectrogram, conditioned on the codes.

Attention stays inside blocks of mel frames, except in a few layers that also see the block before or after.
Those that look back cache one block's keys and values for each solver evaluation, so the past is never
recomputed. Only the look-ahead block at the end of a chunk is. Values are [batch, 2, blocks, frames, width],
where the 2 are classifier-free guidance's conditional and unconditional passes.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers.models.qwen2_5_omni.modeling_qwen2_5_omni import ECAPA_TimeDelayNet

from tutti_code2wav.layers.sliding_window_transformer import Angles, rotary_for
from tutti_code2wav.layers.weights import Weights
from tutti_code2wav.streaming.cache import StreamingCache

# Blocks at the end of a chunk that the next chunk computes again.
LOOK_AHEAD = 1

# The authors' sampler. The checkpoint does not record it.
_TIME_POINTS = 10
_GUIDANCE = 0.5
_TIME_FEATURES = 256
_EPS = 1e-6


@dataclass(frozen=True)
class _Chunk:
    """What every layer of every evaluation shares."""

    angles: Angles
    # The attention mask, for each choice of neighbouring blocks.
    masks: dict[range, Tensor]
    cache: StreamingCache


class Dit:
    def __init__(self, config: Any, weights: Weights) -> None:
        self._backend = backend = weights.backend
        self._repeats, hidden = config.repeats, config.hidden_size
        self._steps, times = _schedule()
        time_emb = _embed_times(times, weights / "time_embed.time_mlp", hidden)
        table = weights.take("text_embed.codec_embed.weight", config.num_embeds + 1, config.emb_dim)
        self._embed = backend.embedding(table)
        widths = [config.mel_dim, config.enc_dim, config.emb_dim, config.enc_emb_dim]
        weight, bias = (weights / "input_embed.proj").pair(hidden, sum(widths))
        mel, timbre, code, speaker = (part.contiguous() for part in weight.split(widths, dim=1))
        self._from_mel, self._from_code = backend.linear(mel), backend.linear(code)
        self._from_voice = torch.cat((timbre, speaker), dim=1).float(), bias.float()
        self._timbre = _timbre_encoder(config, weights / "input_embed.spk_encoder")
        self._rotary = rotary_for(config, config.head_dim, weights)
        self._layers = [
            _Layer(config, number, time_emb, weights / "transformer_blocks" / number)
            for number in range(config.num_hidden_layers)
        ]
        scale, shift = _modulations(time_emb, weights / "norm_out.linear", 2)
        self._last_norm = backend.place(torch.stack((1 + scale, shift), dim=1))
        self._to_mel = weights.linear({"proj_out": config.mel_dim}, hidden)
        self.sample = backend.capture(self._sample)

    def encode_voice(self, speaker: Tensor, recording: Tensor) -> Tensor:
        """A voice's conditioning [2, hidden], from its embedding [1, width] and mel [1, time, bins]."""
        speaker, recording = (torch.cat((x, torch.zeros_like(x))).float() for x in (speaker, recording))
        features = torch.cat((self._timbre(recording), speaker), dim=1)
        return F.linear(features, *self._from_voice).detach()

    def _sample(
        self, noise: Tensor, codes: Tensor, voices: Tensor, starts: Tensor, ends: Tensor, past: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        """The mel, shaped like `noise` [batch, blocks, frames, bins], and the next chunk's `past`.

        Each request's frames run from its entry in `starts` to that in `ends`. The rest is padding.
        """
        chunk = self._chunk(starts, ends, noise.shape[1], noise.shape[2], StreamingCache(past))
        both = torch.stack((codes, torch.zeros_like(codes)), dim=1)
        condition = self._from_code(self._embed(both)) + voices[:, :, None]
        condition = condition.repeat_interleave(self._repeats, dim=2).unflatten(2, noise.shape[1:3])
        counter = itertools.count()
        mel = _integrate(lambda mel: self._velocity(mel, condition, next(counter), chunk), noise, self._steps)
        return mel, chunk.cache.after()

    def _chunk(self, starts: Tensor, ends: Tensor, blocks: int, frames: int, cache: StreamingCache) -> _Chunk:
        offsets = torch.arange(-frames, (blocks + 1) * frames, device=starts.device).view(-1, frames)
        positions = (starts.view(-1, 1, 1, 1) + offsets).expand(-1, 2, -1, -1)
        real = (positions >= 0) & (positions < ends.view(-1, 1, 1, 1))
        spans = {layer.span for layer in self._layers}
        masks = {span: _neighbours(real, span).flatten(0, 2)[:, None, None] for span in spans}
        # A padding block must attend to something, or its NaN would reach the block that looks ahead to it.
        masks = {span: mask | ~mask.any(dim=-1, keepdim=True) for span, mask in masks.items()}
        return _Chunk(self._rotary(positions[:, :, 1:-1].flatten()), masks, cache)

    def _velocity(self, mel: Tensor, condition: Tensor, evaluation: int, chunk: _Chunk) -> Tensor:
        x = self._from_mel(mel)[:, None] + condition
        for layer in self._layers:
            x = layer(x, evaluation, chunk)
        conditional, unconditional = self._to_mel(_norm(x, *self._last_norm[evaluation])).unbind(1)
        return conditional + _GUIDANCE * (conditional - unconditional)


class _Layer:
    def __init__(self, config: Any, number: int, time_emb: Tensor, weights: Weights) -> None:
        self._backend = weights.backend
        self._heads, hidden = config.num_attention_heads, config.hidden_size
        # The offsets of the blocks that a block attends to.
        self.span = range(-(number in config.look_backward_layers), 1 + (number in config.look_ahead_layers))
        shift, scale, gate, mlp_shift, mlp_scale, mlp_gate = _modulations(
            time_emb, weights / "attn_norm.linear", 6
        )
        modulations = (1 + scale, shift, gate, 1 + mlp_scale, mlp_shift, mlp_gate)
        self._modulations = self._backend.place(torch.stack(modulations, dim=1))
        inner, wide = self._heads * config.head_dim, int(hidden * config.ff_mult)
        pairs = [(weights / f"attn.to_{name}").pair(inner, hidden) for name in "qkv"]
        channels = _deinterleave(inner, config.head_dim)
        weight, bias = (torch.cat((q[channels], k[channels], v)) for q, k, v in zip(*pairs, strict=True))
        self._qkv = self._backend.linear(weight, bias)
        self._out = weights.linear({"attn.to_out.0": hidden}, inner)
        self._up = weights.linear({"ff.ff.0": wide}, hidden)
        self._down = weights.linear({"ff.ff.3": hidden}, wide)

    def __call__(self, x: Tensor, evaluation: int, chunk: _Chunk) -> Tensor:
        scale, shift, gate, mlp_scale, mlp_shift, mlp_gate = self._modulations[evaluation]
        x = torch.addcmul(x, self._attend(_norm(x, scale, shift), chunk), gate)
        wide = F.gelu(self._up(_norm(x, mlp_scale, mlp_shift)), approximate="tanh")
        return torch.addcmul(x, self._down(wide), mlp_gate)

    def _attend(self, x: Tensor, chunk: _Chunk) -> Tensor:
        qkv = self._qkv(x).unflatten(-1, (3, self._heads, -1))
        # The model was trained with positions on its first head only.
        q, k, _ = qkv.flatten(0, 3)[:, :, :1].unbind(1)
        q[:], k[:] = self._backend.rotate(q, k, *chunk.angles)
        q, kv = qkv[..., 0, :, :], qkv[..., 1:, :, :]
        if len(self.span) > 1:
            last_wanted = kv[:, :, max(0, kv.shape[2] - 1 - LOOK_AHEAD), None]
            zeros = torch.zeros_like(last_wanted)
            before = chunk.cache.swap(last_wanted) if -1 in self.span else zeros
            kv = _neighbours(torch.cat((before, kv, zeros), dim=2), self.span)
        q, k, v = (part.flatten(0, 2).transpose(1, 2) for part in (q, *kv.unbind(-3)))
        mixed = self._backend.attend_all(q, k, v, chunk.masks[self.span])
        return self._out(mixed.transpose(1, 2).reshape(*x.shape[:-1], -1))


def _timbre_encoder(config: Any, weights: Weights) -> Callable[[Tensor], Tensor]:
    """It runs once for each voice, so it stays on the host, and no device needs its operations."""
    encoder = ECAPA_TimeDelayNet(config).eval().requires_grad_(False)
    encoder.load_state_dict({key: weights.take(key, *x.shape) for key, x in encoder.state_dict().items()})
    return encoder


def _neighbours(blocks: Tensor, span: range) -> Tensor:
    """For each block but the first and the last, the frames of all the blocks that it sees."""
    return torch.cat([blocks[:, :, 1 + offset : blocks.shape[2] - 1 + offset] for offset in span], dim=3)


def _deinterleave(width: int, head_dim: int) -> Tensor:
    """Reorders the first head's channels from interleaved RoPE (the checkpoint) to halves (back ends)."""
    channels = torch.arange(width)
    return torch.cat((channels[:head_dim:2], channels[1:head_dim:2], channels[head_dim:]))


def _norm(x: Tensor, scale: Tensor, shift: Tensor) -> Tensor:
    return F.layer_norm(x, scale.shape, scale, shift, _EPS)


def _schedule() -> tuple[list[float], Tensor]:
    """The length of each step, and the time of each evaluation."""
    even = torch.linspace(0, 1, _TIME_POINTS)
    # This is 1 - cos, rounded as the reference rounds it: the time embedding multiplies errors by 1000.
    points = even - (torch.cos(math.pi / 2 * even) - 1 + even)
    starts, steps = points[:-1], points.diff()
    times = (starts, starts + steps * (1 / 3), starts + steps * (2 / 3), points[1:])
    return steps.tolist(), torch.stack(times, dim=1).flatten()


def _integrate(velocity: Callable[[Tensor], Tensor], x: Tensor, steps: Sequence[float]) -> Tensor:
    """Kutta's three-eighths rule. It calls `velocity` in the order of `_schedule`'s times."""
    for step in steps:
        a = velocity(x)
        b = velocity(x + step / 3 * a)
        c = velocity(x + step * (b - a / 3))
        d = velocity(x + step * (a - b + c))
        x = x + step / 8 * (a + 3 * (b + c) + d)
    return x


def _embed_times(times: Tensor, weights: Weights, hidden: int) -> Tensor:
    half = _TIME_FEATURES // 2
    angles = 1000 * times[:, None] * torch.exp(torch.arange(half) * -(math.log(10_000) / (half - 1)))
    features = torch.cat((angles.sin(), angles.cos()), dim=1)
    return F.silu(_apply_once(F.silu(_apply_once(features, weights / 0, hidden)), weights / 2, hidden))


def _modulations(time_emb: Tensor, weights: Weights, count: int) -> tuple[Tensor, ...]:
    """Each is [evaluations, hidden]. The times never change, so these weights need not be kept."""
    return _apply_once(time_emb, weights, count * time_emb.shape[1]).chunk(count, dim=1)


def _apply_once(x: Tensor, weights: Weights, outputs: int) -> Tensor:
    weight, bias = weights.pair(outputs, x.shape[1])
    return F.linear(x, weight.float(), bias.float())
