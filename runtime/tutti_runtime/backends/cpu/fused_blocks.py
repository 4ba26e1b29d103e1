"""All of a decoder's blocks in one call of the C kernels."""

import ctypes
import functools
from dataclasses import dataclass, replace
from typing import cast

import torch
from torch import Tensor

from tutti_runtime.backends.base import Angles, DenseBlock, Plan
from tutti_runtime.backends.cpu.matmul import Matmul, Mixture, addresses, contiguous

_POINTER_BYTES = ctypes.sizeof(ctypes.c_void_p)


@dataclass(frozen=True)
class RunPlan(Plan):
    runs: Tensor
    # The only rows whose results are read, and a plan for them alone.
    last: "tuple[Tensor, RunPlan] | None" = None

    @functools.cached_property
    def arguments(self) -> tuple[int, int, int, int]:
        """The tables and the runs, as attention's kernel takes them."""
        return self.tables.data_ptr(), self.tables.shape[1], self.runs.data_ptr(), self.runs.shape[0]


class _Block(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_void_p) for name in ("qkv", "out", "gate_up", "down")),
        *((name, ctypes.c_void_p) for name in ("experts", "router", "shared_gate")),
        *((name, ctypes.c_void_p) for name in ("attention_norm", "mlp_norm", "q_norm", "k_norm")),
        *((name, ctypes.c_long) for name in ("heads", "kv_heads", "packed_bf16")),
        ("eps", ctypes.c_double),
    )


class FusedBlocks:
    def __init__(self, kernels: ctypes.CDLL, blocks: list[DenseBlock], packed_bf16: bool) -> None:
        self._owners = blocks  # They keep alive what the addresses point at.
        self._blocks = (_Block * len(blocks))(*(_as_struct(block, packed_bf16) for block in blocks))
        self.address = ctypes.addressof(self._blocks)
        self._hidden, self._run = len(blocks[0].attention_norm), kernels.run_blocks
        self._cache: list[Tensor] = []
        self._addresses = addresses([])

    def __call__(
        self, layers: slice, x: Tensor, residual: Tensor, angles: Angles, cache: list[Tensor], plan: Plan
    ) -> tuple[Tensor, Tensor]:
        assert isinstance(plan, RunPlan)
        if not plan.last or layers.stop < len(self._blocks) or layers.stop - layers.start < 2:
            return self._run_blocks(layers, x, residual, angles, cache, plan)
        # Of the other rows, the last block needs only the keys and values.
        (rows, own_plan), final, (cos, sin) = plan.last, slice(layers.stop - 1, layers.stop), angles
        x, residual = self._run_blocks(slice(layers.start, final.start), x, residual, angles, cache, plan)
        self._run_blocks(final, x, residual, angles, cache, replace(plan, runs=plan.runs[:0]))
        x[rows], residual[rows] = self._run_blocks(
            final, x[rows], residual[rows], (cos[rows], sin[rows]), cache, own_plan
        )
        return x, residual

    def _run_blocks(
        self, layers: slice, x: Tensor, residual: Tensor, angles: Angles, cache: list[Tensor], plan: RunPlan
    ) -> tuple[Tensor, Tensor]:
        x, residual, cos, sin = map(contiguous, (x, residual, *angles))
        shape = (plan.slots.shape[0], self._hidden)
        if not x.shape == residual.shape == shape:
            raise ValueError(f"A step of {list(shape)} was given {list(x.shape)}.")
        if cache is not self._cache:
            self._cache, self._addresses = cache, addresses(cache)
        result, caches = torch.empty(2, *shape), ctypes.byref(self._addresses, layers.start * _POINTER_BYTES)
        tensors = (tensor.data_ptr() for tensor in (x, residual, result, cos, sin, plan.slots))
        first = ctypes.byref(self._blocks[layers.start])
        self._run(first, caches, layers.stop - layers.start, *tensors, *plan.arguments, shape[0])
        x, residual = result.unbind()
        return x, residual


def _as_struct(block: DenseBlock, packed_bf16: bool) -> _Block:
    experts = block.experts
    routed = (experts.mix, experts.router, experts.shared_gate) if experts else (None, None, None)
    parts = block.qkv, block.out, block.gate_up, block.down, *routed
    layers = [None if x is None else cast(Matmul | Mixture, x).address for x in parts]
    norms = [x.data_ptr() for x in (block.attention_norm, block.mlp_norm, *(block.head_norms or ()))]
    return _Block(
        *layers, *norms, heads=block.heads, kv_heads=block.kv_heads, packed_bf16=packed_bf16, eps=block.eps
    )
