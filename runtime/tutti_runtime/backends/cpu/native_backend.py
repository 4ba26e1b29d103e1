"""The CPU back end on our C kernels. They take raw addresses, so each call checks dtype and layout."""

import ctypes
import functools
import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import cast

import torch
import torch.nn.functional as F
from torch import Tensor

from tutti.settings import ComputeSettings
from tutti_runtime.backends.base import BlocksOp, DenseBlock, GroupedOp, Layout, Op, Plan, integers
from tutti_runtime.backends.cpu.build import digest_of
from tutti_runtime.backends.cpu.cross_attention import FusedCrossBlocks, PackedKeys
from tutti_runtime.backends.cpu.embedding import FloatEmbedding, QuantizedEmbedding
from tutti_runtime.backends.cpu.fused_blocks import FusedBlocks, RunPlan
from tutti_runtime.backends.cpu.fused_predictor import FusedPredictor
from tutti_runtime.backends.cpu.fused_text_step import FusedTextStep
from tutti_runtime.backends.cpu.matmul import (
    Convolution,
    GroupedMatmul,
    Matmul,
    Mixture,
    TransposedConvolution,
    as_rows,
    contiguous,
    strided,
)
from tutti_runtime.backends.cpu.packing import on_huge_pages, pack_floats, pack_int8, pack_quantized
from tutti_runtime.backends.cpu.sampling import choose_with_kernel
from tutti_runtime.backends.cpu.snake import snake
from tutti_runtime.backends.cpu.structs import StoredWeight
from tutti_runtime.backends.cpu.torch_backend import TorchCpuBackend, embedding_table
from tutti_runtime.backends.cross_attention import CountedKeys, CrossBlocksOp, Sublayer
from tutti_runtime.backends.decoder_ops import Chooser, PredictorOp, PredictorParts, TextParts, TextStep
from tutti_runtime.backends.packed_ops import PackedWeight
from tutti_runtime.checkpoints.quantized.weights import QuantizedWeight, Weight

# A long chunk's attention is split into runs of this many rows, which are the threads' tasks.
_RUN_ROWS = 12
_MAX_KEY_VALUES = 128 * 1024
# AMX's attention takes no counts, so it needs each key repeated. This is the most that they may grow.
_MAX_REPEATS_ON_TILES = 3


class NativeCpuBackend(TorchCpuBackend):
    """Its tensors are always float32. `--dtype bfloat16` and `--quantization` apply only to matmuls."""

    has_int8 = True

    def __init__(
        self, device: str, settings: ComputeSettings, core_share: float, kernels: ctypes.CDLL
    ) -> None:
        super().__init__(device, settings, core_share)
        self.dtype = torch.float32
        self.prefers_int8 = not kernels.emulates_int8()
        self._kernels = kernels
        # A subclass's own `fuse` may know only dense blocks.
        self.fuses_experts = not self._overrides("fuse")
        # Whether the inputs of quantized weights are rounded to int8.
        is_exact = settings.dtype == "float32" or settings.quantization == "none"
        self._rounds_inputs = settings.quantization == "int8" or (self.prefers_int8 and not is_exact)
        # Whether the KV cache is in bfloat16.
        self._packed_bf16 = self.precision != "float32"
        self._multiplies_bf16 = self._packed_bf16 and bool(kernels.multiplies_bfloat16())
        self._uses_amx = self._multiplies_bf16 and bool(kernels.multiplies_tiles())
        # Unlike torch's, this pool never waits for a descheduled thread, so it can use any idle core.
        kernels.use_threads(settings.threads or self.auto_threads(1))

    @functools.cached_property
    def is_batch_invariant(self) -> bool:  # type: ignore[override]
        """A subclass may have kernels of its own, so it must say so itself."""
        return type(self) is NativeCpuBackend

    @property
    def precision(self) -> str:
        # With int4, the layers that it spares are in int8.
        if self.settings.quantization in ("int8", "int4") and self._rounds_inputs:
            return "int8"
        return "bfloat16" if self.settings.dtype == "bfloat16" else "float32"

    @property
    def quantized_precision(self) -> str:
        return "int8" if self._rounds_inputs else "float32"

    @property
    def convolution_precision(self) -> str:
        """Never int8, whose noise would be audible in a vocoder's output."""
        if self.precision != "float32" and not self._multiplies_bf16 and not self._kernels.emulates_int16():
            return "int16"
        return "bfloat16" if self._multiplies_bf16 or self.settings.dtype == "bfloat16" else "float32"

    def summary(self) -> str:
        bits = self._kernels.panel_width() * 16
        amx = " and AMX" if self._uses_amx else ""
        return f"{self.device}, {self.precision}, {self.threads} thread(s), own {bits}-bit kernels{amx}"

    def new_kv(self, blocks: int, kv_heads: int, head_dim: int) -> Tensor:
        return self.zeros(blocks, kv_heads, 2, self.block_size, self.cached_head_dim(head_dim))

    def cached_head_dim(self, head_dim: int) -> int:
        return (head_dim + -head_dim % self.block_size) // (2 if self._packed_bf16 else 1)

    def plan(self, layout: Layout) -> RunPlan:
        runs, row = [], 0
        for sequence, (new, total) in enumerate(zip(layout.new, layout.total, strict=True)):
            for start in range(0, new, _RUN_ROWS):
                runs.append((sequence, row + start, min(_RUN_ROWS, new - start), total - new + start + 1))
            row += new
        last = None
        if layout.reads_last_rows and row >= 2 * len(layout.new) + _RUN_ROWS:  # It takes a second pass.
            last = integers(layout.last_rows()), self.plan(layout.of_last_rows())
        return RunPlan(**vars(super().plan(layout)), runs=integers(runs), last=last)

    @property
    def packing(self) -> str | None:
        products = ("linear", "encoder_linear", "grouped_linear", "experts")
        if self._overrides(*products, "quantized_linear", "quantized_experts"):
            return None  # Packed weights from the cache would bypass the subclass.
        return f"{digest_of(self._kernels)} {self.precision} {self.quantized_precision} {self._uses_amx}"

    def _overrides(self, *methods: str) -> bool:
        return any(getattr(type(self), name) is not getattr(NativeCpuBackend, name) for name in methods)

    def pack(self, weight: Weight) -> PackedWeight:
        if not isinstance(weight, Tensor):
            return pack_quantized(self._kernels, weight, rounds_inputs=self._rounds_inputs)
        if self.precision == "int8":
            return pack_int8(self._kernels, weight)
        return pack_floats(self._kernels, weight[:, None], in_bfloat16=self.precision == "bfloat16")

    def resident(self, weight: PackedWeight) -> PackedWeight:
        return on_huge_pages(weight)

    def packed_linear(self, weight: PackedWeight, bias: Tensor | None = None) -> Matmul:
        return Matmul.of(self._kernels, weight, bias)

    def linear(self, weight: Weight, bias: Tensor | None = None) -> Matmul:
        return self.packed_linear(on_huge_pages(self.pack(weight)), bias)

    quantized_linear = linear

    def embedding(self, weight: Tensor) -> Op:
        return FloatEmbedding(embedding_table(weight))

    def quantized_embedding(self, weight: QuantizedWeight) -> Op:
        """It reads the table where it lies, so one that is mapped from a file takes little memory."""
        is_narrow = weight.scales.itemsize == 2 and (
            weight.offsets is None or weight.offsets.dtype == weight.scales.dtype
        )
        dtype = weight.scales.dtype if is_narrow else torch.float32
        return QuantizedEmbedding(self._kernels, StoredWeight(weight, dtype))

    def joined_linear(self, layers: Sequence[Op]) -> Op:
        return Matmul.joined(self._kernels, cast(Sequence[Matmul], layers))

    def encoder_linear(self, weight: Tensor, bias: Tensor, *, gelu: bool = False) -> Callable[..., Tensor]:
        return self.packed_encoder_linear(on_huge_pages(self.pack_for_encoder(weight)), bias, gelu=gelu)

    def pack_for_encoder(self, weight: Tensor) -> PackedWeight:
        if self._uses_amx:  # On many rows, AMX in bfloat16 is faster than int8, and more exact.
            return pack_floats(self._kernels, weight[:, None], in_bfloat16=True)
        return self.pack(weight)

    def packed_encoder_linear(self, weight: PackedWeight, bias: Tensor, *, gelu: bool = False) -> Matmul:
        product = self.packed_linear(weight, bias)
        product.layer.gelu = gelu
        return product

    def grouped_linear(self, weights: Iterable[Weight]) -> GroupedOp:
        return GroupedMatmul(self._kernels, [on_huge_pages(self.pack(weight)) for weight in weights])

    quantized_grouped_linear = grouped_linear

    def packed_experts(
        self, gate_up: Sequence[PackedWeight], down: Sequence[PackedWeight], per_token: int, normalized: bool
    ) -> Callable[[Tensor, Tensor], Tensor]:
        products = GroupedMatmul(self._kernels, gate_up), GroupedMatmul(self._kernels, down)
        return self.mixture(*products, len(down), per_token, normalized)

    def mixture(
        self, project_up: GroupedOp, project_down: GroupedOp, count: int, per_token: int, normalized: bool
    ) -> Callable[[Tensor, Tensor], Tensor]:
        if isinstance(project_up, GroupedMatmul) and isinstance(project_down, GroupedMatmul):
            return Mixture(self._kernels, project_up, project_down, per_token, normalized)
        return super().mixture(project_up, project_down, count, per_token, normalized)

    def fuse(self, blocks: list[DenseBlock]) -> BlocksOp | None:
        if any(block.experts and not isinstance(block.experts.mix, Mixture) for block in blocks):
            return None
        return FusedBlocks(self._kernels, blocks, self._packed_bf16)

    def fuse_predictor(self, parts: PredictorParts) -> PredictorOp | None:
        blocks = self.fuse(parts.blocks)
        if not isinstance(blocks, FusedBlocks) or not all(isinstance(x, Matmul) for x in parts.heads):
            return None
        cache_blocks = parts.max_rows * -(-(len(parts.heads) + 1) // self.block_size)
        sizes = cache_blocks, parts.blocks[0].kv_heads, parts.angles[0].shape[-1]
        return FusedPredictor(self._kernels, blocks, parts, lambda: self.new_kv(*sizes))

    def fuse_text_step(self, parts: TextParts) -> TextStep | None:
        is_ours = isinstance(parts.embedding, FloatEmbedding | QuantizedEmbedding) and isinstance(
            parts.head, Matmul
        )
        if not (is_ours and isinstance(parts.blocks, FusedBlocks)) or self._overrides("plan", "add_rms_norm"):
            return None
        return FusedTextStep(self._kernels, parts)

    def chooser(self) -> Chooser:
        return functools.partial(choose_with_kernel, self._kernels.sample_id)

    def conv1d(self, weight: Tensor, bias: Tensor | None, *, padding: int = 0, dilation: int = 1) -> Op:
        return Convolution(
            self._kernels, self.convolution_precision, weight.transpose(1, 2), bias, dilation, padding
        )

    def conv_transpose1d(self, weight: Tensor, bias: Tensor | None, *, stride: int, padding: int = 0) -> Op:
        return TransposedConvolution(self._kernels, self.convolution_precision, weight, bias, stride, padding)

    def conv2d(self, weight: Tensor, bias: Tensor | None) -> Op:
        """torch's convolution is faster than ours here, with the channels last."""
        dtype = torch.bfloat16 if self._multiplies_bf16 else self.dtype

        def arranged(x: Tensor) -> Tensor:
            return x.to(dtype).contiguous(memory_format=torch.channels_last)

        weight, bias = arranged(weight), None if bias is None else bias.to(dtype)
        return lambda x: F.conv2d(arranged(x), weight, bias, padding="same").float()

    def leaky_residual(self, convolve: Op, slope: float) -> Callable[..., Tensor]:
        if slope > 1:  # The int16 kernel takes the larger of x and x * slope.
            return super().leaky_residual(convolve, slope)
        return cast(Convolution, convolve).after_leaky_relu(slope)

    def snake(self, rate: Tensor, gain: Tensor) -> Op:
        return snake(self._kernels, rate, gain)

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        x, width = contiguous(x), x.shape[-1]
        out = torch.empty_like(x)
        self._kernels.rms_norm(
            x.data_ptr(), None, None, out.data_ptr(), weight.data_ptr(), x.numel() // width, width, eps
        )
        return out

    def add_rms_norm(self, x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
        x, residual = contiguous(x), contiguous(residual)
        out, total = torch.empty_like(x), torch.empty_like(x)
        self._kernels.rms_norm(*map(Tensor.data_ptr, (x, residual, total, out, weight)), *x.shape, eps)
        return out, total

    def layer_norm(self, weight: Tensor, bias: Tensor, eps: float) -> Op:
        weight, bias, width = contiguous(weight.float()), contiguous(bias.float()), len(weight)

        def normalize(x: Tensor) -> Tensor:
            if x.shape[-1] != width:
                raise ValueError(f"A norm of {width} values was given {x.shape[-1]}.")
            x, out = contiguous(x), torch.empty(x.shape)
            pointers = map(Tensor.data_ptr, (x, weight, bias, out))
            self._kernels.layer_norm(*pointers, x.numel() // width, width, eps)
            return out

        return normalize

    def swiglu(self, gate_up: Tensor) -> Tensor:
        gate_up = contiguous(gate_up)
        rows, width = gate_up.shape
        out = torch.empty(rows, width // 2)
        self._kernels.swiglu(gate_up.data_ptr(), out.data_ptr(), rows, width // 2)
        return out

    def elu(self, x: Tensor) -> Tensor:
        x = contiguous(x)
        out = torch.empty_like(x)
        self._kernels.elu(x.data_ptr(), out.data_ptr(), x.numel())
        return out

    def rotate(self, q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
        cos, sin = contiguous(cos), contiguous(sin)
        for x in (q, k):
            self._kernels.rotate(*strided(x), cos.data_ptr(), sin.data_ptr(), *x.shape)
        return q, k

    def write_kv(self, kv: Tensor, k: Tensor, v: Tensor, plan: Plan) -> None:
        self._kernels.write_kv(
            kv.data_ptr(), *strided(k), *strided(v), plan.slots.data_ptr(), *k.shape, self._packed_bf16
        )

    def attend(self, q: Tensor, kv: Tensor, plan: Plan) -> Tensor:
        assert isinstance(plan, RunPlan)
        rows, heads, size = q.shape
        out = torch.empty(rows, heads * size)
        options = heads, kv.shape[1], size, self._packed_bf16
        self._kernels.attend(kv.data_ptr(), *strided(q), out.data_ptr(), *plan.arguments, *options)
        return out

    def attend_all(self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None = None) -> Tensor:
        if mask is None and q.shape[2] >= _RUN_ROWS and _fits_cpu_cache(k):
            return self._attend_on_tiles(q, k, v) if self._uses_amx else self.attend_to(k, v)(q)
        return super().attend_all(q, k, v, mask)

    def _attend_on_tiles(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        items, heads, queries, size = q.shape
        if not k.shape == v.shape == (items, heads, k.shape[2], size):
            raise ValueError(f"Keys of {list(k.shape)} were given queries of {list(q.shape)}.")
        rows, out = [as_rows(x) for x in (q, k, v)], torch.empty(items, queries, heads, size)
        operands = itertools.chain.from_iterable(map(strided, rows))
        self._kernels.attend_on_tiles(*operands, out.data_ptr(), *q.shape, k.shape[2])
        return out.transpose(1, 2)

    def attend_to(self, k: Tensor, v: Tensor) -> Op:
        return self._packed_keys(k, v) if _fits_cpu_cache(k) else super().attend_to(k, v)

    def attend_counted(self, q: Tensor, k: Tensor, v: Tensor, counts: Tensor | None) -> Tensor:
        if counts is None or (self._uses_amx and counts.sum() <= _MAX_REPEATS_ON_TILES * len(counts)):
            return super().attend_counted(q, k, v, counts)
        return self.counted_keys(k, v)(counts)(q)

    def counted_keys(self, k: Tensor, v: Tensor) -> CountedKeys:
        return self._packed_keys(k, v).counted

    def _packed_keys(self, k: Tensor, v: Tensor) -> PackedKeys:
        is_int16 = self.precision != "float32" and not self._kernels.emulates_int16()
        return PackedKeys(self._kernels, k, v, is_int16)

    def fuse_cross_blocks(
        self, sublayers: Sequence[Sublayer], heads: int, eps: float
    ) -> CrossBlocksOp | None:
        if self._overrides("linear", "packed_linear", "counted_keys"):
            return None
        return FusedCrossBlocks(self._kernels, sublayers, heads, eps)


def _fits_cpu_cache(k: Tensor) -> bool:
    """The kernel reads all of a head's keys for every few queries, so they must stay in the CPU cache."""
    return 0 < k.shape[2] * k.shape[3] <= _MAX_KEY_VALUES
