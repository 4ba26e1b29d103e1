"""A vLLM platform plugin that lets the official wheel, which has kernels only for GPUs, run on a CPU.

It supplies the few missing kernels in plain PyTorch. Scheduler, cache, runner and models stay vLLM's own.
"""

import torch
import torch.nn.functional as F
import vllm
from vllm.platforms.cpu import CpuPlatform


def plugin():
    return f"{__name__}.PlainCpu"


@torch.library.custom_op("_C::init_cpu_memory_env", mutates_args=())
def _bind_memory(nodes: list[int]) -> None:
    pass


@torch.library.custom_op("_C::greedy_argmax", mutates_args=())
def _argmax(logits: torch.Tensor) -> torch.Tensor:
    return logits.argmax(dim=-1)


@torch.library.custom_op("_C::prepack_moe_weight", mutates_args=("packed",))
def _pack(weight: torch.Tensor, packed: torch.Tensor, isa: str) -> None:
    packed.copy_(weight)


@torch.library.custom_op("_C::cpu_fused_moe", mutates_args=("out",))
def _experts(
    out: torch.Tensor,
    x: torch.Tensor,
    gate_up: torch.Tensor,
    down: torch.Tensor,
    gate_up_bias: torch.Tensor | None,
    down_bias: torch.Tensor | None,
    weights: torch.Tensor,
    chosen: torch.Tensor,
    skip_weights: bool,
    activation: str,
    isa: str,
) -> None:
    gate, up = torch.einsum("th,tkih->tki", x, gate_up[chosen]).chunk(2, dim=-1)
    out.copy_(torch.einsum("tki,tkhi,tk->th", F.silu(gate) * up, down[chosen], weights.to(x.dtype)))


def _nibbles(words):
    return torch.stack([words >> 4 * place & 15 for place in range(8)], dim=-1).flatten(-2)


_ORDER = "Tensor? order, " if vllm.__version__ == "0.23.0" else ""


@torch.library.custom_op(
    "_C::cpu_gemm_wna16",
    mutates_args=("out",),
    schema=f"(Tensor x, Tensor words, Tensor(a!) out, Tensor scales, Tensor? zeros, {_ORDER}Tensor? bias, "
    "int per_word, str isa) -> ()",
)
def _four_bit_product(x, words, out, scales, zeros, *rest):
    """Each row of `words` has 16 outputs, for one input after another. `scales` is [groups, outputs]."""
    inputs, bias = x.shape[1], rest[-3]
    levels = _nibbles(words).view(len(words), inputs, 16).transpose(0, 1).flatten(1)
    groups = torch.arange(inputs) // (inputs // len(scales))
    weight = (levels - (8 if zeros is None else _nibbles(zeros)[groups])) * scales[groups].float()
    out.copy_(x.float() @ weight + (0 if bias is None else bias))


# vLLM 0.23 calls this as an operator, and 0.32 in place of a Triton kernel.
@torch.library.custom_op("_C::compute_slot_mapping_kernel_impl", mutates_args=("slots",))
def _fill_slots(
    starts: torch.Tensor, positions: torch.Tensor, tables: torch.Tensor, slots: torch.Tensor, block_size: int
) -> None:
    owners = torch.arange(len(starts) - 1).repeat_interleave(starts.diff())
    positions = positions[: len(owners)]
    slots[: len(owners)] = tables[owners, positions // block_size] * block_size + positions % block_size
    slots[len(owners) :] = -1


def _map_slots(tokens, max_tokens, starts, positions, tables, stride, slots, block_size, *_):
    _fill_slots(starts, positions, tables, slots, block_size)


class PlainCpu(CpuPlatform):
    # Ranking logprobs would otherwise wait for a C++ compiler.
    simple_compile_backend = "eager"

    @classmethod
    def import_kernels(cls):
        pass

    @classmethod
    def get_attn_backend_cls(cls, *_, **__):
        return "tests.vllm.plain_attention.PlainAttention"

    @classmethod
    def register_triton_kernel_overrides(cls):
        from vllm.triton_utils.dispatcher import register_kernels

        register_kernels({"vllm.v1.worker.block_table.ComputeSlotMappingKernel.kernel": _map_slots})
