"""The decoder of Llama and its relatives, over a paged cache. The rows of all sequences are concatenated."""

import functools
import itertools
from collections.abc import Sequence

import torch
from torch import Tensor

from tutti.errors import SetupError
from tutti_runtime.backends.base import Angles, Backend, DenseBlock, Kv, Layout, Op, Plan
from tutti_runtime.backends.decoder_ops import TextParts, TextStep
from tutti_runtime.backends.graphs import map_tensors
from tutti_runtime.checkpoints.reader import Checkpoint
from tutti_runtime.layers.config import DecoderConfig
from tutti_runtime.layers.linear import fused_linear
from tutti_runtime.layers.mlp import Mlp, feed_forward
from tutti_runtime.layers.rotary import Rotary


class Attention:
    def __init__(self, config: DecoderConfig, checkpoint: Checkpoint, name: str, backend: Backend) -> None:
        self._config, self._backend = config, backend
        self._head_counts = [config.heads, config.kv_heads, config.kv_heads]
        sizes = {
            f"{name}.{x}_proj": n * config.head_dim for x, n in zip("qkv", self._head_counts, strict=True)
        }
        self.qkv = fused_linear(
            checkpoint, backend, sizes, config.hidden, bias=config.qkv_bias, in_decoder=True
        )
        width = config.heads * config.head_dim
        self.out = fused_linear(
            checkpoint,
            backend,
            {f"{name}.o_proj": config.hidden},
            width,
            bias=config.out_bias,
            in_decoder=True,
        )
        self.head_norms = None
        if config.qk_norm:
            q, k = (checkpoint.take(f"{name}.{x}_norm.weight", config.head_dim) for x in "qk")
            self.head_norms = backend.place(q), backend.place(k)

    def __call__(self, x: Tensor, angles: Angles, kv: Kv, plan: Plan) -> Tensor:
        config, backend = self._config, self._backend
        q, k, v = self.qkv(x).view(x.shape[0], -1, config.head_dim).split_with_sizes(self._head_counts, 1)
        if self.head_norms:
            q = backend.rms_norm(q, self.head_norms[0], config.eps)
            k = backend.rms_norm(k, self.head_norms[1], config.eps)
        q, k = backend.rotate(q, k, *angles)
        backend.write_kv(kv, k, v, plan)
        return self.out(backend.attend(q, kv, plan))


class Block:
    def __init__(
        self, config: DecoderConfig, checkpoint: Checkpoint, name: str, index: int, backend: Backend
    ) -> None:
        self._config, self._add_norm = config, backend.add_rms_norm
        self.attention_norm = backend.place(checkpoint.take(f"{name}.input_layernorm.weight", config.hidden))
        self.attention = Attention(config, checkpoint, f"{name}.self_attn", backend)
        self.mlp_norm = backend.place(
            checkpoint.take(f"{name}.post_attention_layernorm.weight", config.hidden)
        )
        self.mlp = feed_forward(config, checkpoint, f"{name}.mlp", index, backend)

    def __call__(
        self, x: Tensor, residual: Tensor, angles: Angles, kv: Kv, plan: Plan
    ) -> tuple[Tensor, Tensor]:
        x, residual = self._add_norm(x, residual, self.attention_norm, self._config.eps)
        x = self.attention(x, angles, kv, plan)
        x, residual = self._add_norm(x, residual, self.mlp_norm, self._config.eps)
        return self.mlp(x), residual

    def parts(self) -> DenseBlock:
        config, attention = self._config, self.attention
        mlp, experts = (self.mlp, None) if isinstance(self.mlp, Mlp) else (self.mlp.shared, self.mlp.routed)
        first = self.attention_norm, attention.qkv, attention.head_norms, attention.out
        second = self.mlp_norm, mlp.gate_up if mlp else None, mlp.down if mlp else None
        return DenseBlock(*first, *second, config.heads, config.kv_heads, config.eps, experts)


class DeviceShard:
    """The decoder blocks on one device."""

    def __init__(
        self, config: DecoderConfig, checkpoint: Checkpoint, name: str, layers: range, backend: Backend
    ) -> None:
        self.backend, self._config = backend, config
        backend.make_current()
        self.rotary = Rotary(config.head_dim, config.rope, backend)
        self._layers = layers
        self.blocks = [Block(config, checkpoint, f"{name}.layers.{i}", i, backend) for i in layers]
        parts = [block.parts() for block in self.blocks]
        may_fuse = backend.fuses_experts or not any(block.experts for block in parts)
        self.run_blocks = (may_fuse and backend.fuse(parts)) or self._run_each

    def new_cache(self, blocks: int) -> list[Kv]:
        self.backend.make_current()
        return [
            self.backend.new_kv(blocks, self._config.kv_heads, self._config.head_dim) for _ in self.blocks
        ]

    def __call__(
        self,
        cache: list[Kv],
        keep: int | None,
        plan: Plan,
        x: Tensor,
        residual: Tensor,
        positions: Tensor,
        additions: Tensor | None,
    ) -> tuple[Tensor, Tensor, Tensor | None]:
        angles, kept, start = self.rotary(positions), None, 0
        added = 0 if additions is None else additions.shape[1]
        # Blocks run together, up to the next one whose output is needed here.
        for index in (i for i in self._layers if i < added or i in (keep, self._layers.stop - 1)):
            stop = index - self._layers.start + 1
            x, residual = self.run_blocks(slice(start, stop), x, residual, angles, cache, plan)
            if index == keep:
                kept = x + residual
            if additions is not None and index < added:
                x = x + additions[:, index]
            start = stop
        return x, residual, kept

    def _run_each(
        self, layers: slice, x: Tensor, residual: Tensor, angles: Angles, cache: list[Kv], plan: Plan
    ) -> tuple[Tensor, Tensor]:
        for block, kv in zip(self.blocks[layers], cache[layers], strict=True):
            x, residual = block(x, residual, angles, kv, plan)
        return x, residual


class Decoder:
    """The weights, split evenly over the back end's devices. `CachedDecoder` runs them."""

    def __init__(
        self,
        config: DecoderConfig,
        checkpoint: Checkpoint,
        name: str,
        backend: Backend,
        keep: int | None = None,
    ) -> None:
        """`keep` is the block, from 0, whose output is needed later. One past the last is the final norm."""
        self.config, self.backend, self.keep = config, backend, keep
        self.kept_width = 0 if keep is None else config.hidden
        parts = backend.parts
        if len(parts) > config.layers:
            raise SetupError(f"The model has only {config.layers} layers. Name at most that many devices.")
        bounds = [config.layers * number // len(parts) for number in range(len(parts) + 1)]
        self.stretches = [  # One shard for each device.
            DeviceShard(config, checkpoint, name, range(*ends), part)
            for ends, part in zip(itertools.pairwise(bounds), parts, strict=True)
        ]
        backend.make_current()
        self.norm = backend.place(checkpoint.take(f"{name}.norm.weight", config.hidden))
        self.weight_bytes = checkpoint.bytes_taken


class CachedDecoder:
    """A decoder with a KV cache of `blocks` blocks. Its inputs and results are on the first device."""

    def __init__(self, decoder: Decoder, blocks: int) -> None:
        self._decoder, self._parts = decoder, decoder.backend.parts
        self._caches = [shard.new_cache(blocks) for shard in decoder.stretches]
        pairs = zip(decoder.stretches, self._caches, strict=True)
        self._eager = [functools.partial(shard, cache, decoder.keep) for shard, cache in pairs]
        # A graph cannot span devices, so a split decoder has graphs of its own on each.
        self._replayed = [part.capture(run) for part, run in zip(self._parts, self._eager, strict=True)]
        decoder.backend.make_current()

    def text_step(self, embedding: Op, head: Op, logits: Tensor) -> TextStep | None:
        """The decode step from tokens to `logits` as one call, if the back end has one."""
        decoder, shard = self._decoder, self._decoder.stretches[0]
        if decoder.keep is not None or decoder.stretches[1:]:
            return None
        blocks = shard.run_blocks, shard.rotary, self._caches[0]
        return decoder.backend.fuse_text_step(TextParts(embedding, *blocks, decoder.norm, head, logits))

    def plans(self, layout: Layout) -> list[Plan]:
        return [part.plan(layout) for part in self._parts]

    def __call__(
        self, x: Tensor, positions: Tensor, plans: Sequence[Plan], additions: Tensor | None = None
    ) -> tuple[Tensor, Tensor | None]:
        """The final hidden states after the norm, and the output of block `keep`. Each is [rows, hidden].

        `additions` [rows, n, hidden] are added to the outputs of the first n blocks.
        """
        decoder = self._decoder
        inputs = x, torch.zeros_like(x), positions, additions
        x, residual, kept = (
            self._run_split(plans, *inputs) if plans[1:] else self._eager[0](plans[0], *inputs)
        )
        x = decoder.backend.add_rms_norm(x, residual, decoder.norm, decoder.config.eps)[0]
        return x, x if decoder.keep == decoder.config.layers else kept

    def _run_split(
        self, plans: Sequence[Plan], x: Tensor, residual: Tensor, *fixed: Tensor | None
    ) -> tuple[Tensor, Tensor, Tensor | None]:
        first, kept = self._parts[0], None
        runs = self._eager if plans[0].chunks else self._replayed
        try:
            for part, run, plan in zip(self._parts, runs, plans, strict=True):
                part.make_current()
                x, residual, found = run(plan, *map_tensors(part.upload, (x, residual, *fixed)))
                kept = kept if found is None else first.upload(found)
        finally:
            first.make_current()
        return first.upload(x), first.upload(residual), kept
