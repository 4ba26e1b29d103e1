"""The back-end interface, written in plain PyTorch so that it runs on any device as it stands.

A tuned back end overrides what it can do better. T is rows (tokens), B sequences, H query heads,
G key-value heads and D the size of a head.
"""

import functools
import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import ArrayLike
from torch import Tensor, nn

from tutti.errors import SetupError
from tutti.settings import ComputeSettings
from tutti.tensors import Array

# A layer whose weights were placed and packed when it was made.
Op = Callable[[Tensor], Tensor]
# The same for many experts. It takes rows sorted by expert, and where each expert's rows end (int32).
GroupedOp = Callable[[Tensor, Tensor], Tensor]
# One layer's cache, in a form that only its back end knows.
Kv = Any
Step = TypeVar("Step", bound=Callable[..., Any])

_HOST_CACHE_BYTES = 512 << 20


@dataclass(frozen=True)
class Layout:
    """Where one step's sequences lie in the cache, in host integers. Those with one new row come first."""

    new: list[int]
    # Rows in all, the new ones included.
    total: list[int]
    tables: list[list[int]]
    # For each new row: block * block_size + offset.
    slots: list[int]


@dataclass(frozen=True)
class Plan:
    """A `Layout` as attention reads it. A back end may extend it with what its kernels need."""

    slots: Tensor  # [T]
    tables: Tensor  # [B, blocks]
    lengths: Tensor  # [B]
    # (new, total) for each sequence with several new rows. Empty in a decode step.
    chunks: tuple[tuple[int, int], ...]


@dataclass(frozen=True)
class DenseBlock:
    """The parts of a decoder block with one MLP, in the order of their use, as one back end made them."""

    attention_norm: Tensor
    qkv: Op
    # For q and for k, if the model has them.
    head_norms: tuple[Tensor, Tensor] | None
    out: Op
    mlp_norm: Tensor
    gate_up: Op
    down: Op
    heads: int
    kv_heads: int
    eps: float


# Runs a slice of some blocks. From x, its residual, the rotary cos and sin, and the cache of every one of
# the blocks, to the next x and residual.
BlocksOp = Callable[[slice, Tensor, Tensor, tuple[Tensor, Tensor], list[Kv], Plan], tuple[Tensor, Tensor]]
# From one row of logits, its temperature, top-k, top-p and the race's noise (None if greedy) to an id, or
# to None if the logits overflowed.
Chooser = Callable[[Array, float, int, float, Array | None], int | None]


class Backend:
    block_size = 16
    # Defaults for --max-num-batched-tokens, and for code2wav's --max-num-seqs.
    step_tokens = 2048
    vocoder_batch = 16
    # Whether it has `--quantization int8`, and whether that is sure to be faster.
    has_int8 = prefers_int8 = False

    def __init__(self, device: str, settings: ComputeSettings, core_share: float = 1.0) -> None:
        self.settings = settings
        self.device = _present_device(device)
        self.dtype: torch.dtype = (
            self.auto_dtype() if settings.dtype == "auto" else getattr(torch, settings.dtype)
        )
        if settings.quantization == "int8" and not self.has_int8:
            raise SetupError(
                "--quantization int8 runs only on Tutti's own CPU kernels, which need --device cpu, a C "
                "compiler, the native engine and any --dtype but float16. Leave the flag out, or give it to "
                "one stage, as --talker-quantization."
            )
        self.threads = settings.threads or self.auto_threads(core_share)
        torch.set_num_threads(self.threads)
        # The back ends of the other devices in `--device a,b`.
        self.further_parts: list[Backend] = []

    @classmethod
    def device_count(cls) -> int:
        """How many cards of this kind the machine has. `--device auto` takes a back end that finds one."""
        return 0

    @classmethod
    def drivers(cls) -> dict[str, str]:
        """The versions of the vendor's software that is there, by name. It works without a card."""
        return {}

    @classmethod
    def refusal(cls, role: str, family: str, settings: ComputeSettings) -> str | None:
        """Why this device cannot run that stage, or None."""
        return None

    @property
    def parts(self) -> list["Backend"]:
        """One back end for each device that a decoder's layers are split over."""
        return [self, *self.further_parts]

    @property
    def fixed_shapes(self) -> bool:
        """Whether a new shape costs a compilation or a graph. Vocoders then pad their chunks to a few."""
        return self.device.type != "cpu"

    def auto_threads(self, core_share: float) -> int:
        return max(1, round(_cores() * core_share))

    def auto_dtype(self) -> torch.dtype:
        return torch.float32

    @property
    def dtype_name(self) -> str:
        return str(self.dtype).removeprefix("torch.")

    @property
    def precision(self) -> str:
        """The narrowest type that it multiplies in, which may be narrower than its tensors."""
        return self.dtype_name

    @property
    def convolution_precision(self) -> str:
        return self.precision

    def summary(self) -> str:
        return f"{self.device}, {self.dtype_name}, {self.threads} thread(s)"

    def enter_thread(self) -> None:
        """Every thread that computes calls this first."""
        torch.set_num_threads(self.threads)
        torch.set_grad_enabled(False)
        self.make_current()

    def make_current(self) -> None:
        """Makes this the device that the thread's kernels are launched on."""

    def is_lost(self) -> bool:
        """Asked after a failed step: whether the device will fail all further work in this process."""
        return False

    def upload(self, tensor: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        """The tensor on this device, in its own dtype unless one is given."""
        return tensor.to(self.device, dtype)

    def place(self, tensor: Tensor) -> Tensor:
        """The tensor on this device, in this dtype if it is floating-point."""
        return self.upload(tensor, self.dtype if tensor.is_floating_point() else None)

    # Memory

    def reserve_for(self, work: Callable[[], object], times: int = 1) -> None:
        """Keeps the memory that `work` needs, `times` at once, out of the cache. A card runs it to see."""

    def cache_budget(self, weight_bytes: int, one_sequence_bytes: int) -> int:
        """Bytes for the KV cache on this device, asked once the weights are loaded."""
        import psutil  # Only hosts need it.

        # Host memory is shared with everything else, so the cache grows only with the model.
        wanted = max(_HOST_CACHE_BYTES, weight_bytes, one_sequence_bytes)
        return min(wanted, psutil.virtual_memory().available // 2)

    def memory_use(self) -> tuple[int, int]:
        """Bytes of the device's memory that this process holds, and all that it has. It never waits."""
        import psutil

        return psutil.Process().memory_info().rss, psutil.virtual_memory().total

    def release_spare_memory(self) -> None:
        """Gives back what loading left behind."""

    def zeros(self, *shape: int) -> Tensor:
        return torch.zeros(shape, dtype=self.dtype, device=self.device)

    def new_kv(self, blocks: int, kv_heads: int, head_dim: int) -> Kv:
        return self.zeros(2, blocks, self.block_size, kv_heads, head_dim)

    def cached_head_dim(self, head_dim: int) -> int:
        """What the cache stores of a head, padding included."""
        return head_dim

    # Graphs

    def bucket(self, size: int) -> int:
        """What a decode step's batch is padded to. Replay needs few distinct shapes."""
        return size

    def table_width(self, blocks: int) -> int:
        """The same for a block table."""
        return blocks

    def capture(self, step: Step) -> Step:
        """A function that does what `step` does. It may replay a graph for each shape of its arguments.

        They are device tensors and hashable values, nested in tuples, lists, dicts and dataclasses. `step`
        must not write to them, read a tensor on the host, or upload one. Its results are the caller's own.
        """
        return step

    def plan(self, layout: Layout) -> Plan:
        tables = np.zeros((len(layout.tables), self.table_width(max(map(len, layout.tables)))), np.int64)
        for row, own in zip(tables, layout.tables, strict=True):
            row[: len(own)] = own
        slots, table, lengths = (self.upload(integers(x)) for x in (layout.slots, tables, layout.total))
        chunks = tuple(pair for pair in zip(layout.new, layout.total, strict=True) if pair[0] > 1)
        return Plan(slots, table, lengths, chunks)

    # Layers

    def embedding(self, weight: Tensor) -> Op:
        return functools.partial(F.embedding, weight=self.place(weight))

    def linear(self, weight: Tensor, bias: Tensor | None = None) -> Op:
        """[..., in] to [..., out]. `weight` is [out, in], on the host, in the checkpoint's dtype."""
        return functools.partial(F.linear, weight=self.place(weight), bias=self._place_optional(bias))

    def grouped_linear(self, weights: Tensor) -> GroupedOp:
        """One product for all experts. `weights` is [experts, out, in]."""
        padding = -weights.shape[2] % 8  # torch wants rows that start at multiples of 16 bytes.
        stacked = self.place(F.pad(weights, (0, padding)) if padding else weights).mT
        return lambda x, ends: F.grouped_mm(F.pad(x, (0, padding)), stacked, offs=ends)

    def experts(
        self, gate_up: Tensor, down: Tensor, per_token: int, normalized: bool
    ) -> Callable[[Tensor, Tensor], Tensor]:
        """Takes x [T, hidden] and the router's logits [T, experts]. Weights are [experts, out, in].

        Rows are sorted by expert, so all experts take two products, and no shape depends on the routing.
        """
        widen, narrow = self.grouped_linear(gate_up), self.grouped_linear(down)
        numbers = self.place(torch.arange(len(down)))

        def mix(x: Tensor, logits: Tensor) -> Tensor:
            weights, chosen = logits.softmax(dim=-1, dtype=torch.float32).topk(per_token)
            if normalized:
                weights = weights / weights.sum(dim=-1, keepdim=True)
            experts, order = chosen.flatten().sort()
            ends = torch.searchsorted(experts, numbers, right=True, out_int32=True)
            y = narrow(self.swiglu(widen(x.index_select(0, order // per_token), ends)), ends)
            y = torch.empty_like(y).index_copy_(0, order, y).view(*chosen.shape, -1)
            return (y * weights[..., None].to(y.dtype)).sum(dim=1)

        return mix

    def fuse(self, blocks: list[DenseBlock]) -> BlocksOp | None:
        """All the blocks as one call, on a device where calls are dear and no graph saves them."""
        return None

    def chooser(self) -> Chooser | None:
        """What draws for the sampler, on a device where its many small operations are dear."""
        return None

    def adapt(self, module: nn.Module) -> None:
        """Replaces the parts of a stock module that this device cannot run, or runs badly."""

    def conv1d(self, weight: Tensor, bias: Tensor | None, *, padding: int = 0, dilation: int = 1) -> Op:
        """Over [B, channels, time]."""
        weight, bias = self.place(weight), self._place_optional(bias)
        return lambda x: F.conv1d(x, weight, bias, padding=padding, dilation=dilation)

    def conv_transpose1d(self, weight: Tensor, bias: Tensor | None, *, stride: int, padding: int = 0) -> Op:
        weight, bias = self.place(weight), self._place_optional(bias)
        return lambda x: F.conv_transpose1d(x, weight, bias, stride=stride, padding=padding)

    def conv2d(self, weight: Tensor, bias: Tensor | None) -> Op:
        """Over [B, channels, height, width], which it keeps. The weight's height and width are odd."""
        weight, bias = self.place(weight).contiguous(), self._place_optional(bias)
        return lambda x: F.conv2d(x, weight, bias, padding="same")

    def leaky_residual(self, convolve: Op, slope: float) -> Callable[..., Tensor]:
        """One of its convolutions, after a leaky ReLU. Further arguments are added to the result."""
        return lambda x, *addends: sum(addends, convolve(x if slope == 1 else F.leaky_relu(x, slope)))

    def depthwise_conv1d(self, taps: Tensor, bias: Tensor | None = None, *, stride: int = 1) -> Op:
        """Filters each channel of [B, time, channels] with its own row of `taps`, without padding."""
        weight, bias = self.place(taps)[:, None, None], self._place_optional(bias)

        def convolve(x: Tensor) -> Tensor:
            # Only in two dimensions does torch convolve with the channels last, and so without a copy.
            planes = x[:, None].permute(0, 3, 1, 2)
            return F.conv2d(planes, weight, bias, (1, stride), groups=len(weight))[:, :, 0].mT

        return convolve

    def snake(self, rate: Tensor, gain: Tensor) -> Op:
        """x + gain * sin²(rate * x) on [B, time, channels], with a rate and a gain for each channel."""
        rate, gain = self.place(rate), self.place(gain)
        return lambda x: torch.addcmul(x, (x * rate).sin_().square_(), gain)

    def _place_optional(self, tensor: Tensor | None) -> Tensor | None:
        return None if tensor is None else self.place(tensor)

    # Operations

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        return F.rms_norm(x, weight.shape, weight, eps)

    def add_rms_norm(self, x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
        """The norm of the sum, and the sum."""
        residual = x + residual
        return self.rms_norm(residual, weight, eps), residual

    def swiglu(self, gate_up: Tensor) -> Tensor:
        gate, up = gate_up.chunk(2, dim=-1)
        return F.silu(gate) * up

    def elu(self, x: Tensor) -> Tensor:
        return F.elu(x)

    def repeat_ends(self, x: Tensor, before: int, after: int) -> Tensor:
        """[B, time, channels], padded in time with copies of its first and last rows."""
        return torch.cat((x[:, :1].expand(-1, before, -1), x, x[:, -1:].expand(-1, after, -1)), dim=1)

    def rotate(self, q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
        """Rotary positions on q [T, H, D] and k [T, G, D], which may be overwritten. cos, sin: [T, 1, D]."""

        def turn(x: Tensor) -> Tensor:
            first, second = x.chunk(2, dim=-1)
            return x * cos + torch.cat((-second, first), dim=-1) * sin

        return turn(q), turn(k)

    def write_kv(self, kv: Kv, k: Tensor, v: Tensor, plan: Plan) -> None:
        kv[0].flatten(0, 1).index_copy_(0, plan.slots, k)
        kv[1].flatten(0, 1).index_copy_(0, plan.slots, v)

    def attend(self, q: Tensor, kv: Kv, plan: Plan) -> Tensor:
        """Causal attention of q [T, H, D] over each sequence's rows in the cache. Gives [T, H * D]."""
        singles = len(plan.lengths) - len(plan.chunks)
        if not plan.chunks:
            return self.attend_decode(q, kv, plan.tables, plan.lengths)
        parts = []
        if singles:
            parts.append(self.attend_decode(q[:singles], kv, plan.tables[:singles], plan.lengths[:singles]))
        queries = q[singles:].split([new for new, _ in plan.chunks])
        for query, table, (_, total) in zip(queries, plan.tables[singles:], plan.chunks, strict=True):
            parts.append(self.attend_prefill(query, kv, table, total))
        return torch.cat(parts)

    def attend_decode(self, q: Tensor, kv: Kv, tables: Tensor, lengths: Tensor) -> Tensor:
        """One new row for each of B sequences."""
        batch, kv_heads, head_dim = len(q), kv.shape[-2], kv.shape[-1]
        rows = kv.index_select(1, tables.flatten()).view(2, batch, -1, kv_heads, head_dim)
        seen = torch.arange(rows.shape[2], device=q.device) < lengths[:, None]
        # The mask does not hide a NaN that another request left in the unused end of a block.
        k, v = rows.masked_fill_(~seen[:, :, None, None], 0).transpose(2, 3)
        # The heads that share a key take the place of the query axis, so no key is copied for each head.
        grouped = q.reshape(batch, kv_heads, -1, head_dim)
        return F.scaled_dot_product_attention(grouped, k, v, seen[:, None, None]).flatten(1)

    def attend_prefill(self, q: Tensor, kv: Kv, table: Tensor, total: int) -> Tensor:
        """The last rows of one sequence of `total`."""
        blocks = table[: -(-total // self.block_size)]
        k, v = kv.index_select(1, blocks).flatten(1, 2)[:, None, :total].transpose(2, 3)
        mask = None
        if len(q) < total:
            mask = torch.ones(len(q), total, dtype=torch.bool, device=q.device).tril_(total - len(q))
        out = F.scaled_dot_product_attention(
            q.transpose(0, 1)[None], k, v, mask, is_causal=mask is None, enable_gqa=True
        )
        return out[0].transpose(0, 1).flatten(1)

    def attend_all(self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None = None) -> Tensor:
        """Attention with no cache, as in an encoder, on [B, heads, rows, D]. True in `mask` means seen."""
        return F.scaled_dot_product_attention(q, k, v, mask)

    def attend_to(self, k: Tensor, v: Tensor) -> Op:
        """`attend_all` for keys and values that many queries will read, as a decoder reads its encoder's."""
        return functools.partial(self.attend_all, k=k.contiguous(), v=v.contiguous())


def integers(values: ArrayLike) -> Tensor:
    """On the host. For the short lists of every step, this is several times faster than `torch.tensor`."""
    return torch.from_numpy(np.asarray(values, np.int64))


def _present_device(name: str) -> torch.device:
    try:
        return torch.empty(0, device=name).device
    except (RuntimeError, AssertionError, ImportError) as error:
        reason = str(error).strip().splitlines()[0][:120]
        raise SetupError(
            f"The device {name} cannot be used ({reason}). Install a build of torch and a driver for it, "
            "or choose --device cpu."
        ) from error


def _cores() -> int:
    """Physical cores that this process may run on. A second thread on a core only slows matrix products."""
    import psutil

    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(allowed, psutil.cpu_count(logical=False) or allowed)
