"""Quantized linear layers and experts. Nothing here reads a value on the host, so steps can be captured.

With few rows, a product is limited by reading the weight, so it is dequantized in registers. With many, it is
limited by arithmetic, so the weight is dequantized once, piece by piece, for cuBLAS.
"""

import functools
import logging
import math
from collections import defaultdict
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from tutti_runtime.backends.base import GroupedOp, Op
from tutti_runtime.backends.cuda.packed_attention import AMPERE
from tutti_runtime.backends.cuda.triton_launcher import TritonLauncher, padded, tiles
from tutti_runtime.backends.cuda.weight_stack import TILE_INPUTS, WeightStack, fits_tiles, stack_key
from tutti_runtime.checkpoints.quantized.weights import Fp8Weight, IntegerWeight, QuantizedWeight, Weight

logger = logging.getLogger(__name__)

# The first compute capability with FP8 units.
_ADA = 8, 9
# Where `grouped_mm` has a kernel. On other cards, and in other dtypes, it reads `ends` on the host.
_GROUPED_MM_MAJORS = 9, 10
_MAX_GROUPED_MM_EXPERTS = 1023
# torch's 4-bit kernel reads all of x for every 8 outputs, so it is fast only for a few rows.
_FEW_ROWS = 16
_MAX_FUSED_ROWS = 128
_DEQUANTIZED_AT_ONCE = 1 << 26
# A product's inputs are split until there are about this many programs: a few for each SM.
_PROGRAMS = 256
_MIN_SHARE = 512
_ROW_TILE = 1024


class _Tile(NamedTuple):
    rows: int
    columns: int
    # Of one row of x, in each step of the loop over the inputs.
    step_bytes: int
    warps: int


_SMALL, _MEDIUM, _LARGE = _Tile(16, 64, 256, 4), _Tile(64, 64, 256, 4), _Tile(128, 128, 128, 8)


class _Experts(NamedTuple):
    """The experts whose weights share a layout, and fill the outputs from `first_output` on."""

    stack: WeightStack
    # int32 [experts]: each one's place in the stack, or -1.
    positions: Tensor
    first_output: int


class TritonProducts(TritonLauncher):
    @property
    def _uses_tensor_cores(self) -> bool:
        """Without them, Triton's larger tiles do not fit in registers."""
        return self.capability >= AMPERE and self.dtype != torch.float32

    # Linear layers

    def quantized_linear(self, weight: QuantizedWeight, bias: Tensor | None = None) -> Op:
        if isinstance(weight, IntegerWeight) and fits_tiles(weight) and self._has_tiles:
            stack = WeightStack.in_tiles(weight, self)
        else:
            stack = WeightStack.of([weight], self)
        bias = self._place_optional(bias)
        for_few = self._tiled_product if stack.format == "tiles" else self._fused_product
        for_many = self._fp8_product if self._fits_fp8_units(weight) else self._dequantized_product
        most_fused = _MAX_FUSED_ROWS if self._uses_tensor_cores else _FEW_ROWS
        products = (_FEW_ROWS, for_few), (most_fused, self._fused_product), (math.inf, for_many)

        def multiply(x: Tensor) -> Tensor:
            rows = x.reshape(-1, stack.inputs)
            rows = rows.contiguous() if stack.orders is None else rows.index_select(1, stack.orders[0])
            product = next(each for most, each in products if len(rows) <= most)
            return product(rows, stack, bias).view(*x.shape[:-1], stack.outputs)

        counts = 1, most_fused, most_fused + 1
        self.precompile(lambda: [multiply(self.zeros(count, stack.inputs)) for count in counts])
        return multiply

    def _tiled_product(self, x: Tensor, stack: WeightStack, bias: Tensor | None) -> Tensor:
        assert stack.scales is not None
        out: Tensor = torch.ops.aten._weight_int4pack_mm(x, stack.values, stack.group, stack.scales[0])
        return out if bias is None else out.add_(bias)

    def _fused_product(self, x: Tensor, stack: WeightStack, bias: Tensor | None) -> Tensor:
        tile = _SMALL if len(x) <= _SMALL.rows else _MEDIUM
        wanted = _PROGRAMS // tiles(stack.outputs, tile.columns)
        most = max(1, min(wanted, stack.inputs // _MIN_SHARE))
        constants = self._constants(stack, tile, stack.outputs, most)
        splits = tiles(stack.inputs, constants["SHARE"])
        out = x.new_empty(splits, len(x), stack.outputs, dtype=torch.float32 if splits > 1 else x.dtype)
        grid = tiles(len(x), tile.rows), tiles(stack.outputs, tile.columns), splits
        arguments = x, stack.values, stack.scales, bias, None, None, out, len(x)
        self.launch(self._product_kernels.product, grid, *arguments, **constants, EXPERTS=0, PADDED=0)
        return out.sum(0).to(x.dtype) if splits > 1 else out[0]

    def _dequantized_product(self, x: Tensor, stack: WeightStack, bias: Tensor | None) -> Tensor:
        # Pieces begin at round numbers, where cuBLAS is fastest.
        step = tiles(_DEQUANTIZED_AT_ONCE // stack.inputs, 256) * 256
        if stack.outputs <= step:
            return F.linear(x, self._dequantized(stack, 0, stack.outputs), bias)
        out = x.new_empty(len(x), stack.outputs)
        for number, part in enumerate(out.split(step, dim=1)):
            torch.mm(x, self._dequantized(stack, number * step, part.shape[1]).T, out=part)
        return out if bias is None else out.add_(bias)

    def _dequantized(self, stack: WeightStack, first: int, count: int) -> Tensor:
        out, columns = stack.values.new_empty(count, stack.inputs, dtype=self.dtype), 32
        grid = tiles(stack.inputs, TILE_INPUTS), tiles(count, columns)
        arguments, constants = (stack.values, stack.scales, out, first, count), stack.constants(TILE_INPUTS)
        self.launch(self._product_kernels.dequantize, grid, *arguments, **constants, COLUMNS=columns)
        return out

    def _fits_fp8_units(self, weight: QuantizedWeight) -> bool:
        """Only a checkpoint that was made for rounded inputs gets them."""
        if not isinstance(weight, Fp8Weight) or weight.input_rounding is None or weight.offsets is not None:
            return False
        fits = weight.group >= weight.inputs and all(size % 16 == 0 for size in weight.shape)
        return fits and self.capability >= _ADA and self.dtype == torch.bfloat16

    def _fp8_product(self, x: Tensor, stack: WeightStack, bias: Tensor | None) -> Tensor:
        assert stack.scales is not None
        fp8 = torch.float8_e4m3fn
        rounded, scales = torch.empty_like(x, dtype=fp8), x.new_empty(len(x), 1, dtype=torch.float32)
        sizes = {"WIDTH": stack.inputs, "TILE": _ROW_TILE}
        self.launch(self._product_kernels.round_to_fp8, (len(x),), x, rounded, scales, **sizes)
        weight, weight_scales = stack.values[0].view(fp8).T, stack.scales.view(1, -1).float()
        return torch._scaled_mm(rounded, weight, scales, weight_scales, bias, out_dtype=x.dtype)

    @functools.cached_property
    def _has_tiles(self) -> bool:
        """Whether torch's 4-bit kernel runs here. Prefill reads its layout, which torch does not promise."""
        if self.capability < AMPERE or self.dtype != torch.bfloat16:
            return False
        values = torch.randint(256, (16, TILE_INPUTS), generator=torch.Generator().manual_seed(0)).byte()
        sample = IntegerWeight(
            values=values, inputs=2 * TILE_INPUTS, group=TILE_INPUTS, scales=torch.ones(16, 2), bits=4
        )
        stack = WeightStack.in_tiles(sample, self)
        with torch.cuda.device_of(stack.values):
            is_known = torch.equal(self._dequantized(stack, 0, 16).cpu().float(), sample.dequantized())
        if not is_known:
            logger.warning("torch %s has an unknown 4-bit layout, so Triton is used", torch.__version__)
        return is_known

    # Experts

    def grouped_linear(self, weights: Tensor) -> GroupedOp:
        count, outputs, inputs = weights.shape
        has_kernel = self.capability[0] in _GROUPED_MM_MAJORS and self.dtype == torch.bfloat16
        if has_kernel and count <= _MAX_GROUPED_MM_EXPERTS and outputs % 8 == inputs % 8 == 0:
            stacked = self.place(weights).contiguous().mT
            return lambda x, ends: F.grouped_mm(x.contiguous(), stacked, offs=ends)
        positions = self.upload(torch.arange(count), torch.int32)
        return self._grouped([_Experts(WeightStack.of_plain(weights, self), positions, 0)], outputs)

    def quantized_grouped_linear(self, weights: Sequence[QuantizedWeight]) -> GroupedOp:
        return self.mixed_grouped_linear([[weight] for weight in weights])

    def mixed_grouped_linear(self, experts: Sequence[Sequence[Weight]]) -> GroupedOp:
        alike: dict[tuple[int, Hashable], dict[int, Weight]] = defaultdict(dict)
        for expert, weights in enumerate(experts):
            for number, weight in enumerate(weights):
                alike[sum(map(len, weights[:number])), stack_key(weight)][expert] = weight
        parts = []
        for (first_output, _), members in alike.items():
            positions = torch.full((len(experts),), -1)
            positions[list(members)] = torch.arange(len(members))
            stack = WeightStack.of(list(members.values()), self)
            parts.append(_Experts(stack, self.upload(positions, torch.int32), first_output))
        return self._grouped(parts, sum(map(len, experts[0])))

    def _grouped(self, parts: Sequence[_Experts], outputs: int) -> GroupedOp:
        count, inputs = len(parts[0].positions), parts[0].stack.inputs
        choices = (_SMALL, _MEDIUM, _LARGE) if self._uses_tensor_cores else (_SMALL,)

        def multiply(x: Tensor, ends: Tensor, tile: _Tile | None = None) -> Tensor:
            tile = tile or next((each for each in choices if len(x) <= each.rows * count), choices[-1])
            x, out = x.contiguous(), x.new_empty(len(x), outputs)
            for part in parts:
                self._experts_product(x, ends, part, out, tile)
            return out

        no_rows = self.upload(torch.zeros(count, dtype=torch.int32))
        self.precompile(lambda: [multiply(self.zeros(1, inputs), no_rows, tile) for tile in choices])
        return multiply

    def _experts_product(self, x: Tensor, ends: Tensor, part: _Experts, out: Tensor, tile: _Tile) -> None:
        kernels, stack, routing = self._product_kernels, part.stack, (ends, part.positions)
        sizes = {"EXPERTS": len(ends), "PADDED": padded(len(ends))}
        if stack.orders is not None:
            given, x, grid = x, torch.empty_like(x), (len(x), tiles(stack.inputs, _ROW_TILE))
            widths = {"INPUTS": stack.inputs, "TILE": _ROW_TILE}
            self.launch(kernels.reorder, grid, given, stack.orders, *routing, x, **widths, **sizes)
        # However the rows are routed, each expert has at most one tile that is not full.
        grid = min(len(x), len(x) // tile.rows + len(ends)), tiles(stack.outputs, tile.columns)
        arguments = x, stack.values, stack.scales, None, *routing, out[:, part.first_output :], len(x)
        self.launch(kernels.product, grid, *arguments, **self._constants(stack, tile, out.shape[1]), **sizes)

    def _constants(self, stack: WeightStack, tile: _Tile, stride: int, splits: int = 1) -> dict[str, Any]:
        step = tile.step_bytes // self.dtype.itemsize
        share = tiles(stack.inputs, splits * step) * step
        sizes = {"ROWS": tile.rows, "COLUMNS": tile.columns, "STRIDE": stride, "SHARE": share}
        return stack.constants(step) | sizes | {"num_warps": tile.warps}
