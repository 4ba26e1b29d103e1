"""Paged attention for `plain_cpu`. The cache is [blocks, heads, block size, key + value]."""

import torch
import torch.nn.functional as F
from vllm.model_executor.layers.activation import SiluAndMul
from vllm.v1.attention.backend import AttentionMetadataBuilder, MultipleOf
from vllm.v1.attention.backends.cpu_attn import CPUAttentionBackend, CPUAttentionBackendImpl


@SiluAndMul.register_oot
class _Gate(SiluAndMul):
    """vLLM 0.23's experts for a CPU build this in each step, when the config that it would read is gone."""

    def dispatch_forward(self, *_, **__):
        return self.forward_native


class _Builder(AttentionMetadataBuilder):
    def __init__(self, *arguments):
        super().__init__(*arguments)

    def build(self, common_prefix_len, common_attn_metadata, fast_build=False):
        return common_attn_metadata


class _Attention(CPUAttentionBackendImpl):
    def do_kv_cache_update(self, layer, key, value, kv_cache, slot_mapping):
        size, slots = kv_cache.shape[2], slot_mapping.clamp(min=0)
        kv_cache[slots // size, :, slots % size] = torch.cat([key, value], dim=-1)[: len(slots)]

    def forward(self, layer, query, key, value, kv_cache, attn_metadata, output, **_):
        if (step := attn_metadata) is None:
            return output
        starts = step.query_start_loc.tolist()
        for index, total in enumerate(step.seq_lens[: step.num_reqs].tolist()):
            rows = slice(*starts[index : index + 2])
            blocks = step.block_table_tensor[index, : -(-total // kv_cache.shape[2])]
            k, v = kv_cache[blocks].transpose(0, 1).flatten(1, 2)[:, :total].chunk(2, dim=-1)
            q = query[rows].transpose(0, 1)
            seen = torch.ones(q.shape[1], total, dtype=torch.bool).tril(total - q.shape[1])
            found = F.scaled_dot_product_attention(q, k, v, seen, scale=self.scale, enable_gqa=True)
            output[rows] = found.transpose(0, 1)
        return output


class PlainAttention(CPUAttentionBackend):
    forward_includes_kv_cache_update = False
    get_impl_cls = staticmethod(lambda: _Attention)
    get_builder_cls = staticmethod(lambda: _Builder)
    get_supported_kernel_block_sizes = staticmethod(lambda *_, **__: [MultipleOf(16)])
    get_supported_head_sizes = classmethod(lambda _: [])
