"""The base class of the Ascend 910 and 310P back ends."""

import functools
import logging
import os
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tutti.errors import SetupError
from tutti.settings import ComputeSettings
from tutti_runtime.backends.accelerator import Accelerator
from tutti_runtime.backends.ascend import driver
from tutti_runtime.backends.base import GroupedOp, Kv, Layout, Op, Plan
from tutti_runtime.backends.graphs import Graphs

logger = logging.getLogger(__name__)

# The causal operators take one square mask of this size, and derive the rest from the sequence lengths.
MASK_SIDE = 2048
# The matrix units work on square tiles of this size.
TILE = 16
_ROTARY_HEADS = (64, 128)
_PREVENT_CAPTURE = {"ASCEND_LAUNCH_BLOCKING": "1", "TASK_QUEUE_ENABLE": "2"}
_GATING_ROWS = 1024

# Takes rows sorted by expert, of an aligned width; int64 groups; and whether those are each expert's count
# or running totals.
ExpertsProduct = Callable[[Tensor, Tensor, bool], Tensor]


@dataclass(frozen=True)
class AscendPlan(Plan):
    """`tables` and `lengths` are int32 here, as the operators require."""

    slots_int32: Tensor
    layout: Layout = field(compare=False)

    @property
    def is_uncached_prefill(self) -> bool:
        """Whether it is a prefill that reads nothing from the cache."""
        return bool(self.chunks) and self.layout.new == self.layout.total


@dataclass
class Cache:
    keys: Tensor
    values: Tensor
    heads: int
    # The keys and values of a prefill with no cached prefix, passed from `write_kv` to `attend`.
    uncached: tuple[Tensor, Tensor] | None = None


class _Activation(nn.Module):
    def __init__(self, function: Op) -> None:
        super().__init__()
        self._function = function

    def forward(self, x: Tensor) -> Tensor:
        return self._function(x)


class AscendBackend(Accelerator, ABC):
    device_type = "npu"
    requirements = (
        "the Ascend driver, CANN 9.1 (for the 310P, NNAL too) and torch-npu 2.10 (`make install "
        "DEVICE=ascend910` or `DEVICE=ascend310p`), then source their set_env.sh"
    )
    # On boards that share the host's memory, an upload that does not block can race with its first use.
    pins_memory = False
    widens_fp8 = True
    is_asynchronous = True
    block_size = 128

    # Its name in --device.
    chip: str
    # The head sizes that its attention supports. Others are padded with zeros.
    head_sizes: tuple[int, ...]
    most_sequences: int  # In one batch.
    has_private_layouts: bool

    def __init__(self, device: str, settings: ComputeSettings, core_share: float = 1.0) -> None:
        index = device.partition(":")[2]
        found = driver.found_chip(int(index) if index.isdecimal() else 0)
        if found not in (None, self.chip):
            remedy = f"--device {found}" if driver.is_supported(found) else "--device cpu"
            raise SetupError(
                f"The device {device} cannot be used: this machine's chip is {found}. Tutti runs on the 910 "
                f"of the A2 and A3 generations, and on the 310P. Choose {remedy}."
            )
        if (settings.max_num_seqs or 0) > self.most_sequences:
            raise SetupError(f"An {self.chip} takes {self.most_sequences} at once. Lower --max-num-seqs.")
        self.ops: Any = driver.load_torch_npu()
        super().__init__(device, settings, core_share)
        # All three are process-wide. With the compiler on, every new shape costs a compilation.
        self.module.set_compile_mode(jit_compile=False)
        self.module.config.allow_internal_format = self.has_private_layouts
        self.module.conv.allow_hf32 = False

    @classmethod
    def device_count(cls) -> int:
        return int(driver.load_torch_npu().npu.device_count()) if driver.found_chip() == cls.chip else 0

    @classmethod
    def drivers(cls) -> dict[str, str]:
        return driver.installed_versions()

    def new_graphs(self) -> Graphs | None:
        for name, value in _PREVENT_CAPTURE.items():
            if os.environ.get(name) == value:
                logger.warning("%s=%s rules out graphs, so every step runs eagerly", name, value)
                return None
        return self._new_graphs()

    @abstractmethod
    def _new_graphs(self) -> Graphs: ...

    def summary(self) -> str:
        return f"{super().summary()}, {self.module.get_device_name(self.device)}"

    def upload(self, tensor: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        """Converts on the host, since the chip may lack the dtype that the tensor comes in."""
        if not tensor.is_cpu:
            return super().upload(tensor, dtype)
        dtype = dtype or (torch.float32 if tensor.dtype == torch.float64 else tensor.dtype)
        return super().upload(_converted(tensor, dtype))

    def cast(self, tensor: Tensor) -> Tensor:
        return _converted(tensor, self.dtype) if tensor.is_floating_point() else tensor

    # The cache

    @abstractmethod
    def _new_blocks(self, blocks: int, heads: int, size: int, dtype: torch.dtype) -> Tensor:
        """One layer's keys, or its values."""

    @abstractmethod
    def _write(self, kv: Cache, k: Tensor, v: Tensor, slots: Tensor) -> None:
        """k and v are contiguous [T, G, D], with padded heads."""

    @abstractmethod
    def _attend(self, q: Tensor, kv: Cache, plan: AscendPlan, scale: float) -> Tensor:
        """q and the result are [T, H, D], with padded heads."""

    @abstractmethod
    def _attend_windows(self, q: Tensor, k: Tensor, v: Tensor, lengths: list[int], scale: float) -> Tensor:
        """As `attend_windows`, with padded heads."""

    def table_width(self, blocks: int) -> int:
        """Attention reads only as far as the lengths say, so a wide table is free and needs fewer graphs."""
        return super().table_width(max(blocks, 256)) if self.graphs else blocks

    def cached_head_dim(self, head_dim: int) -> int:
        if head_dim > self.head_sizes[-1]:
            raise SetupError(
                f"The model's attention heads have {head_dim} channels, and an {self.chip} takes at most "
                f"{self.head_sizes[-1]}. Choose another model or device."
            )
        return min(size for size in self.head_sizes if size >= head_dim)

    def new_kv(self, blocks: int, kv_heads: int, head_dim: int) -> Kv:
        if self.dtype == torch.float32:
            raise SetupError(f"The KV cache of an {self.chip} cannot be float32. Leave out --dtype.")
        size = self.cached_head_dim(head_dim)
        keys, values = (self._new_blocks(blocks, kv_heads, size, self.dtype) for _ in range(2))
        return Cache(keys, values, kv_heads)

    def plan(self, layout: Layout) -> Plan:
        plan = super().plan(layout)
        return AscendPlan(
            plan.slots, plan.tables.int(), plan.lengths.int(), plan.chunks, plan.slots.int(), layout
        )

    def write_kv(self, kv: Kv, k: Tensor, v: Tensor, plan: Plan) -> None:
        assert isinstance(plan, AscendPlan)
        k, v = self._pad_heads(k), self._pad_heads(v)
        self._write(kv, k, v, plan.slots_int32)
        kv.uncached = (k, v) if plan.is_uncached_prefill else None

    def attend(self, q: Tensor, kv: Kv, plan: Plan) -> Tensor:
        assert isinstance(plan, AscendPlan)
        out = self._attend(self._pad_heads(q), kv, plan, q.shape[2] ** -0.5)
        kv.uncached = None
        return out[:, :, : q.shape[2]].flatten(1)

    def attend_windows(self, q: Tensor, k: Tensor, v: Tensor, lengths: list[int]) -> Tensor:
        """Full attention inside each window of `lengths` tokens. Inputs and result are [T, heads, D]."""
        size = q.shape[2]
        q, k, v = map(self._pad_heads, (q, k, v))
        return self._attend_windows(q, k, v, lengths, size**-0.5)[:, :, :size]

    def _pad_heads(self, x: Tensor) -> Tensor:
        return padded(x, self.cached_head_dim(x.shape[-1]))

    # Layers

    def _matrix(self, weight: Tensor) -> Tensor:
        """A weight on the device, in the layout that the chip multiplies by."""
        return self.place(weight.contiguous())

    def linear(self, weight: Tensor, bias: Tensor | None = None) -> Op:
        matrix, offset = self._matrix(weight), self._place_optional(bias)
        # For an input that is not contiguous, torch would expand the weight and lose its layout.
        return lambda x: F.linear(x.reshape(-1, x.shape[-1]), matrix, offset).view(*x.shape[:-1], -1)

    def grouped_linear(self, weights: Tensor) -> GroupedOp:
        _, outputs, inputs = weights.shape
        multiply = self._grouped(weights)
        return lambda x, ends: multiply(padded(x, aligned(inputs)), ends.long(), False)[:, :outputs]

    def _grouped(self, weights: Tensor) -> ExpertsProduct:
        matrices = self._matrix(F.pad(weights, (0, -weights.shape[2] % TILE, 0, -weights.shape[1] % TILE)).mT)
        return functools.partial(self._grouped_matmul, matrices)

    def _grouped_matmul(
        self, matrices: Tensor, x: Tensor, groups: Tensor, counts: bool, **quantization: Any
    ) -> Tensor:
        grouping = {"group_list": groups, "group_list_type": int(counts), "group_type": 0, "split_item": 2}
        products: list[Tensor] = self.ops.npu_grouped_matmul([x], [matrices], **grouping | quantization)
        return products[0]

    @abstractmethod
    def _route(self, x: Tensor, chosen: Tensor, **options: Any) -> tuple[Tensor, Tensor, Tensor, bool]:
        """Rows sorted by expert, the index that unsorts them, and the rest that `ExpertsProduct` takes."""

    def experts(
        self, gate_up: Tensor, down: Tensor, per_token: int, normalized: bool
    ) -> Callable[[Tensor, Tensor], Tensor]:
        if self.dtype == torch.float32:  # The unpermute operator supports only 16-bit types.
            return super().experts(gate_up, down, per_token, normalized)
        count, _, ffn = down.shape
        halves = F.pad(gate_up.unflatten(1, (2, ffn)), (0, 0, 0, -ffn % TILE))
        products = self._grouped(halves.flatten(1, 2)), self._grouped(down)
        return self._fused_mixture(*products, count, per_token, normalized)

    def _fused_mixture(
        self,
        project_up: ExpertsProduct,
        project_down: ExpertsProduct,
        count: int,
        per_token: int,
        normalized: bool,
    ) -> Callable[[Tensor, Tensor], Tensor]:
        sizes = {"expert_num": count, "active_expert_range": [0, count]}

        def mix(x: Tensor, logits: Tensor) -> Tensor:
            hidden = x.shape[1]
            weights, chosen = self._gate(logits, per_token)
            if normalized:
                weights = weights / weights.sum(dim=-1, keepdim=True)
            rows, unsort, groups, counts = self._route(
                padded(x, aligned(hidden)), chosen, active_num=chosen.numel(), **sizes
            )
            y = project_down(self.swiglu(project_up(rows, groups, counts)), groups, counts)
            mixed: Tensor = self.ops.npu_moe_token_unpermute(y, unsort, probs=weights)
            return mixed[:, :hidden]

        return mix

    def _gate(self, logits: Tensor, per_token: int) -> tuple[Tensor, Tensor]:
        # With more than `_GATING_ROWS` rows, the 310P silently gives wrong results.
        parts = [self.ops.npu_moe_gating_top_k_softmax(x, k=per_token) for x in logits.split(_GATING_ROWS)]
        return joined([part[0] for part in parts]), joined([part[1] for part in parts])

    def conv_transpose1d(self, weight: Tensor, bias: Tensor | None, *, stride: int, padding: int = 0) -> Op:
        """As a plain convolution with a channel for each phase. The native one is slow and float32 only."""
        _, outputs, size = weight.shape
        phases = F.pad(weight, (0, -size % stride)).unflatten(2, (-1, stride)).flip(2)
        convolve = self.conv1d(
            phases.permute(1, 3, 0, 2).flatten(0, 1).contiguous(),
            None if bias is None else bias.repeat_interleave(stride),
            padding=phases.shape[2] - 1,
        )

        def upsample(x: Tensor) -> Tensor:
            whole = torch.unflatten(convolve(x), 1, (outputs, stride)).mT.flatten(2)
            return whole[:, :, padding : (x.shape[2] - 1) * stride + size - padding]

        return upsample

    def adapt(self, module: nn.Module) -> None:
        from tutti_runtime.backends.hf_encoders import adapt_encoder  # transformers is slow to import.

        def attend(q: Tensor, k: Tensor, v: Tensor, bounds: Tensor, longest: int) -> Tensor:
            return self.attend_windows(q, k, v, [length for length in bounds.cpu().diff().tolist() if length])

        adapt_encoder(module, self, self.chip, attend)
        for name, layer in list(module.named_modules()):
            is_exact = isinstance(layer, nn.GELU) and layer.approximate == "none"
            if is_exact or type(layer).__name__ == "GELUActivation":
                module.set_submodule(name, _Activation(self.gelu))
        if type(module).__name__ == "QwenImageTransformer2DModel":
            # Not at the top: it imports diffusers, which only the diffusion stage has.
            from tutti_runtime.backends.ascend.qwen_image_attention import use_real_numbers

            use_real_numbers(module, self)

    # Operations

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        normed: Tensor = self.ops.npu_rms_norm(x, weight, eps)[0]
        return normed

    def add_rms_norm(self, x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
        normed, _, total = self.ops.npu_add_rms_norm(x, residual, weight, eps)
        return normed, total

    def gelu(self, x: Tensor) -> Tensor:
        """On an NPU, torch's own is always the tanh form."""
        activated: Tensor = self.ops.npu_gelu(x, approximate="none")
        return activated

    def swiglu(self, gate_up: Tensor) -> Tensor:
        gated: Tensor = self.ops.npu_swiglu(gate_up.contiguous())
        return gated

    def rotate(self, q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
        if q.shape[2] not in _ROTARY_HEADS:
            return self._rotate_any_size(q, k, cos, sin)
        q, k = self.ops.npu_apply_rotary_pos_emb(*(x.contiguous()[None] for x in (q, k, cos, sin)))
        return q[0], k[0]

    def _rotate_any_size(self, q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
        return super().rotate(q, k, cos, sin)


def aligned(size: int) -> int:
    return size + -size % TILE


def padded(x: Tensor, width: int) -> Tensor:
    """Contiguous, with zeros after its last axis up to `width`."""
    return (F.pad(x, (0, width - x.shape[-1])) if x.shape[-1] < width else x).contiguous()


def joined(parts: list[Tensor]) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts)


def causal_mask(masked: float, dtype: torch.dtype) -> Tensor:
    """A host tensor, with `masked` above the diagonal."""
    return torch.full((MASK_SIDE, MASK_SIDE), masked, dtype=dtype).triu_(1)


def _converted(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    converted = tensor.to(dtype)
    if dtype == torch.float16 != tensor.dtype and converted.isinf().any():
        _refuse_overflow(tensor, converted)
    return converted


def _refuse_overflow(tensor: Tensor, converted: Tensor) -> None:
    lost = tensor[converted.isinf() & tensor.isfinite()]
    if len(lost):
        raise SetupError(
            f"A tensor of shape {list(tensor.shape)} holds the value {lost[0].item():.3g}, and float16 ends "
            "at 65504. Run this stage on a device that has bfloat16, or on the CPU."
        )
