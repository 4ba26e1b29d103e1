"""The model that vLLM runs for a thinker with media: vLLM's own Qwen blocks, with Tutti's inputs and states.

vLLM's classes for these checkpoints have encoders of their own, round positions, and keep no states.
"""

import dataclasses
from collections.abc import Iterable, Sequence
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor, nn
from vllm.compilation.decorators import support_torch_compile
from vllm.config import VllmConfig
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers.logits_processor import LogitsProcessor
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead
from vllm.model_executor.models.extract_hidden_states import CacheOnlyAttentionLayer
from vllm.model_executor.models.interfaces import SupportsMRoPE, SupportsMultiModal
from vllm.model_executor.models.qwen2 import Qwen2Model
from vllm.model_executor.models.qwen3_moe import Qwen3MoeModel
from vllm.model_executor.models.utils import AutoWeightsLoader
from vllm.multimodal import MULTIMODAL_REGISTRY

from tutti.settings import ComputeSettings
from tutti_runtime.backends import Backend
from tutti_runtime.checkpoints.quantized.tensors import published_name
from tutti_runtime.layers.rotary import Rotary
from tutti_thinker.family import is_decoders
from tutti_thinker.vllm.multimodal import ItemInfo, NoDummies, NoProcessor, prompt_positions, unpacked
from tutti_thinker.vllm.states_connector import STATES_LAYER, by_blocks

_compiled = support_torch_compile(dynamic_arg_dims={"positions": -1, "inputs_embeds": 0})


class _ApplyRotary(nn.Module):
    """Replaces a layer's rotary embedding, whose table has only integer positions."""

    def __init__(self, backend: Backend, head_dim: int) -> None:
        super().__init__()
        self._backend, self._heads = backend, (-1, head_dim)

    def forward(self, angles: tuple[Tensor, Tensor], q: Tensor, k: Tensor) -> tuple[Tensor, Tensor]:
        q, k = self._backend.rotate(q.unflatten(1, self._heads), k.unflatten(1, self._heads), *angles)
        return q.flatten(1), k.flatten(1)


class _Blocks:
    """A mixin for one of vLLM's models. It runs the layers as `Decoder` runs the native ones."""

    config: Any
    layers: Sequence[Any]
    norm: Any

    def adapt(self, max_rows: int) -> None:
        config, like = self.config, self.norm.weight
        dtype = str(like.dtype).removeprefix("torch.")
        backend = Backend(str(like.device), ComputeSettings(dtype=dtype, threads=torch.get_num_threads()))
        self.rotary = Rotary(config.head_dim, config.tutti["rope"], backend)
        self.keep = config.tutti["keep"]
        # Filled before each step. A replayed graph reads it, so its address must not change.
        self.additions = backend.zeros(max_rows, config.tutti["additions"], config.hidden_size)
        for layer in self.layers:
            layer.self_attn.rotary_emb = _ApplyRotary(backend, config.head_dim)

    def forward(self, positions: Tensor, inputs_embeds: Tensor) -> tuple[Tensor, Tensor]:
        """The final hidden states after the norm, and those of layer `keep`."""
        angles = self.rotary(unpacked(positions))
        x, residual, kept = inputs_embeds, None, None
        for index, layer in enumerate(self.layers):
            x, residual = layer(angles, x, residual)
            if index == self.keep:
                kept = x + residual
            if index < self.additions.shape[1]:
                x = x + self.additions[: x.shape[0], index]
        x = self.norm(x, residual)[0]
        return x, x if kept is None else kept


@_compiled
class _DenseBlocks(_Blocks, Qwen2Model):
    pass


@_compiled
class _ExpertBlocks(_Blocks, Qwen3MoeModel):
    pass


def _store(layer: CacheOnlyAttentionLayer, rows: Tensor) -> None:
    """Calling the layer would store nothing under vllm-ascend, whose forward context has no slots."""
    if metadata := get_forward_context().attn_metadata:  # vLLM's profiling runs have none.
        # A padding row has the slot -1. It goes to the first block, which no request gets.
        slots = metadata[layer.layer_name].slot_mapping[: len(rows)].clamp(min=0).long()
        cache = by_blocks(layer.kv_cache)
        cache[slots // cache.shape[1], slots % cache.shape[1]] = rows[: len(slots)]


@MULTIMODAL_REGISTRY.register_processor(NoProcessor, info=ItemInfo, dummy_inputs=NoDummies)
class MediaThinker(nn.Module, SupportsMultiModal, SupportsMRoPE):
    # A quantized checkpoint's config names the layers that vLLM fuses by their parts.
    packed_modules_mapping: ClassVar = {
        "qkv_proj": ["q_proj", "k_proj", "v_proj"],
        "gate_up_proj": ["gate_proj", "up_proj"],
    }

    def __init__(self, *, vllm_config: VllmConfig, prefix: str = "") -> None:
        super().__init__()
        self.config = config = vllm_config.model_config.hf_config
        assert vllm_config.model_config.uses_mrope, "vLLM would give this model positions of one axis"
        blocks = _DenseBlocks if config.model_type == "qwen2" else _ExpertBlocks
        # vLLM looks a layer up by this name in the checkpoint's description of its quantization.
        prefix = config.tutti["prefix"]
        self.model = blocks(vllm_config=vllm_config, prefix=f"{prefix}model")
        self.model.adapt(vllm_config.scheduler_config.max_num_batched_tokens)
        self.lm_head = ParallelLMHead(
            config.vocab_size,
            config.hidden_size,
            quant_config=vllm_config.quant_config,
            prefix=f"{prefix}lm_head",
        )
        if config.tie_word_embeddings:
            self.lm_head = self.lm_head.tie_weights(self.model.embed_tokens)
        self.logits_processor = LogitsProcessor(config.vocab_size)
        self.states = None
        if config.tutti["keep"] is not None:
            # The talker's states are stored in vLLM's KV cache, so a prefix-cache hit finds them too.
            cache = dataclasses.replace(vllm_config.cache_config, cache_dtype="auto")
            name = f"{STATES_LAYER}.{config.num_hidden_layers}"
            self.states = CacheOnlyAttentionLayer(1, config.hidden_size, cache, name)

    def get_language_model(self) -> nn.Module:
        return self

    def get_mrope_input_positions(
        self, input_tokens: list[int], mm_features: list[Any]
    ) -> tuple[Tensor, np.int64]:
        return prompt_positions(len(input_tokens), mm_features)

    def embed_multimodal(self, rows: Iterable[Tensor], **_: object) -> list[Tensor]:
        """Each item as [rows, hidden * (1 + additions)]. Audio has no additions."""
        width = self.config.hidden_size * (1 + self.model.additions.shape[1])
        return [nn.functional.pad(item, (0, width - item.shape[1])) for item in rows]

    def embed_input_ids(
        self,
        input_ids: Tensor,
        multimodal_embeddings: Sequence[Tensor] | None = None,
        *,
        is_multimodal: Tensor | None = None,
    ) -> Tensor:
        x: Tensor = self.model.embed_input_ids(input_ids)
        self.model.additions[: len(x)] = 0
        if multimodal_embeddings and is_multimodal is not None:
            indices = is_multimodal.nonzero()[:, 0].to(x.device)
            rows = torch.cat(list(multimodal_embeddings)).to(x.dtype).unflatten(1, (-1, x.shape[1]))
            x[indices], self.model.additions[indices] = rows[:, 0], rows[:, 1:]
        return x

    def forward(
        self, input_ids: Tensor | None, positions: Tensor, inputs_embeds: Tensor, **_: object
    ) -> Tensor:
        hidden: Tensor
        outputs: tuple[Tensor, Tensor] = self.model(positions, inputs_embeds)
        hidden, kept = outputs
        if self.states is not None:
            _store(self.states, kept)
        return hidden

    def compute_logits(self, hidden_states: Tensor) -> Tensor | None:
        logits: Tensor | None = self.logits_processor(self.lm_head, hidden_states)
        return logits

    def load_weights(self, weights: Iterable[tuple[str, Tensor]]) -> set[str]:
        prefix = self.config.tutti["prefix"]
        named = ((published_name(name), weight) for name, weight in weights)
        own = ((name.removeprefix(prefix), weight) for name, weight in named if is_decoders(name, prefix))
        return set(AutoWeightsLoader(self).load_weights(own))
