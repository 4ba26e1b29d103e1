"""The quantized products and the experts' products, from the vendor's descriptions, in float64.

M is rows, K inputs, N outputs and E experts.
"""

import torch

from torch_npu import chip
from torch_npu.chip import require
from torch_npu.operators import read
from torch_npu.tensor import vendor

_LONGEST_SIDE = 65535
# The schemas take a dtype as its number.
_QINT8 = 12
_DTYPES = {5: torch.float16, 15: torch.bfloat16}


def _rows(x):
    require(x.ndim == 2 and x.dtype.itemsize == 2, "rows are [M, K], in 16 bits")
    return read(x)[0]


def _int8(x):
    return x.round().clamp(-128, 127)


def _per_token(x):
    scales = x.abs().amax(1) / 127
    return _int8((x / scales[:, None]).nan_to_num(0)), scales


def _levels(weight):
    """An int32 holds eight signed values of the last axis, the first in its lowest bits."""
    if weight.dtype == torch.int8:
        return weight.held.double()
    require(not chip.IS_310P, "there are no 4-bit weights")
    require(weight.dtype == torch.int32 and weight.is_contiguous(), "4-bit weights are contiguous int32")
    nibbles = torch.stack([weight.held >> 4 * place & 15 for place in range(8)], dim=-1).flatten(-2)
    return torch.where(nibbles > 7, nibbles - 16, nibbles).double()


def _antiquantized(levels, scale, offset, group, like):
    """`levels` are [..., K, N], and `scale` and `offset` are [..., groups, N]."""
    given = [x for x in (scale, offset) if x is not None]
    require(all(x.is_contiguous() for x in given), "scales and offsets are contiguous")
    require(len({x.shape for x in given}) == 1, "scales and offsets have one shape")
    _, scales, *offsets = read(like, *given)
    *experts, inputs, outputs = levels.shape
    shapes = [(*experts, -(-inputs // group), outputs)] if group else [(*experts, outputs), (1, outputs)]
    require(scale.shape in shapes, "there is a scale for each output and group")
    groups = torch.arange(inputs) // (group or inputs)
    scales, *offsets = (x.view(*experts, -1, outputs)[..., groups, :] for x in (scales, *offsets))
    return sum(offsets, levels) * scales


@vendor("npu_quantize")
def quantize(input, scales, zero_points, dtype, axis=1, div_mode=True):
    require((dtype, axis, div_mode) == (_QINT8, -1, False), "only factors on the last axis are simulated")
    require(scales.shape == zero_points.shape == input.shape[-1:], "each input has a scale and a zero point")
    x, factors, shifts = read(input, scales, zero_points)
    return _int8(x * factors + shifts).to(torch.int8)


@vendor("npu_dynamic_quant")
def dynamic_quant(input):
    require(not chip.IS_310P, "npu_dynamic_quant is not for this chip")
    levels, scales = _per_token(_rows(input))
    return levels.to(torch.int8), scales.float()


@vendor("npu_trans_quant_param")
def trans_quant_param(scale):
    """A packed scale keeps ten bits of its fraction."""
    require(scale.dtype == torch.float32 and scale.ndim == 1, "scales are float32 [N]")
    return scale.held.view(torch.int32).long() & 0xFFFFE000 | 1 << 46


@vendor("npu_quant_matmul")
def quant_matmul(x1, x2, scale, pertoken_scale=None, bias=None, output_dtype=None):
    require(x1.dtype == x2.dtype == torch.int8 and x1.ndim == x2.ndim == 2, "both factors are int8 matrices")
    require(max(x2.shape) <= _LONGEST_SIDE, "a side is at most 65535")
    require(all(x is None or x.shape == x2.shape[1:] for x in (scale, bias)), "a scale or a bias is not [N]")
    dtype = _DTYPES[output_dtype]
    if chip.IS_310P:
        require(pertoken_scale is None, "there is no pertoken_scale")
        is_tiled = x2.format == chip.FRACTAL_NZ and x2.held.T.is_contiguous()
        require(is_tiled or 1 in x2.shape, "the weight is the transpose of [N, K] in FRACTAL_NZ")
    if dtype == torch.float16 and pertoken_scale is None:
        require(scale.dtype == torch.int64, "for float16, the scales are packed into int64")
        require(bias is None or bias.dtype == torch.int32, "with packed scales, the bias is int32")
        scales = scale.held.int().view(torch.float32)
    else:
        require(scale.dtype == torch.float32, "the scales are float32")
        require(bias is None or bias.dtype in (torch.int32, torch.float32), "the bias is int32 or float32")
        scales = scale.held
    if pertoken_scale is not None:
        is_right = pertoken_scale.dtype == torch.float32 and pertoken_scale.shape == x1.shape[:1]
        require(is_right, "pertoken_scale is float32 [M]")
        scales = scales * pertoken_scale.held[:, None]
    product = x1.held.double() @ x2.held.double()
    if bias is not None and bias.dtype == torch.int32:
        return ((product + bias.held) * scales).to(dtype)
    return (product * scales + (0 if bias is None else bias.held)).to(dtype)


@vendor("npu_weight_quant_batchmatmul")
def weight_quant_matmul(
    x,
    weight,
    antiquant_scale,
    antiquant_offset=None,
    quant_scale=None,
    quant_offset=None,
    bias=None,
    antiquant_group_size=0,
):
    rows, levels, group = _rows(x), _levels(weight), antiquant_group_size
    require(quant_scale is None and quant_offset is None, "a quantized result is not simulated")
    require(weight.format == chip.ND and weight.ndim == 2, "the weight is ND [K, N]")
    require(max(levels.shape) <= _LONGEST_SIDE, "a side is at most 65535")
    require(group % 32 == 0 and group < len(levels), "a group is a multiple of 32, and less than K")
    require(not (chip.IS_310P and group), "the vendor never gives this chip groups")
    y = rows @ _antiquantized(levels, antiquant_scale, antiquant_offset, group, x)
    if bias is not None:
        wanted = torch.float32 if x.dtype == torch.bfloat16 else torch.float16
        require(
            bias.dtype == wanted and bias.is_contiguous(), "the bias is float32 for bfloat16, else float16"
        )
        y += bias.held
    return y.to(x.dtype)


def _group_runs(group_list, are_counts, experts, rows):
    """Each expert's rows."""
    require(group_list.dtype == torch.int64, "group_list is int64")
    require(len(group_list) == experts <= 1024, "there is one group for each of at most 1024 experts")
    ends = (group_list.held.cumsum(0) if are_counts else group_list.held).tolist()
    require(ends == sorted(ends) and ends[-1] == rows, "group_list does not cover the rows")
    return list(map(slice, [0, *ends], ends))


@vendor("npu_grouped_matmul")
def grouped_matmul(x, weight, group_list, split_item=0, group_type=None, group_list_type=0, **quantization):
    (x,), (weight,) = x, weight
    require((split_item, group_type) == (2, 0), "only one tensor, grouped by rows, is simulated")
    runs = _group_runs(group_list, group_list_type, len(weight), len(x))
    rows, matrices, dtype = (_plain_experts if weight.is_floating_point() else _integer_experts)(
        x, weight, **quantization
    )
    require(matrices.shape[1] == rows.shape[1], "weights are [E, in, out]")
    return [torch.cat([rows[run] @ matrix for run, matrix in zip(runs, matrices, strict=True)]).to(dtype)]


def _plain_experts(x, weight):
    require(weight.dtype == x.dtype, "the dtypes differ")
    if chip.IS_310P:
        require(weight.format == chip.FRACTAL_NZ, "the experts' weights are FRACTAL_NZ")
        require(weight.shape[2] % 16 == 0, "the experts' outputs are aligned to 16")
    return read(x)[0], weight.held.double(), x.dtype


def _integer_experts(
    x, weight, output_dtype, scale=None, per_token_scale=None, antiquant_scale=None, antiquant_offset=None
):
    require(not chip.IS_310P, "npu_grouped_matmul takes only float16")
    require(weight.format == chip.ND and weight.is_contiguous(), "the weights are contiguous, in ND")
    levels, dtype = _levels(weight), _DTYPES[output_dtype]
    if x.dtype == torch.int8:
        (scales,), (row_scales,) = scale, per_token_scale
        wanted = torch.bfloat16 if dtype == torch.bfloat16 else torch.float32
        require(weight.dtype == torch.int8, "int8 rows go with int8 weights")
        require(scales.dtype == wanted, "the scales are bfloat16 for bfloat16, else float32")
        require(scales.shape == levels.shape[::2], "the scales are [E, N]")
        require(row_scales.dtype == torch.float32 and row_scales.shape == x.shape[:1], "a row has a scale")
        rows, matrices = x.held.double() * row_scales.held[:, None], levels * scales.held[:, None]
    else:
        require(antiquant_offset and dtype == x.dtype, "offsets are given, and the result is as the rows")
        (scales,), (offsets,), group = antiquant_scale, antiquant_offset, 0
        if scales.ndim == 3:
            require(weight.dtype == torch.int32, "only 4-bit experts have groups")
            group, rest = divmod(levels.shape[1], scales.shape[1])
            require(not rest, "the groups divide K")
        rows, matrices = _rows(x), _antiquantized(levels, scales, offsets, group, x)
    return rows, matrices, dtype


@vendor("npu_quant_grouped_matmul_dequant")
def quant_grouped_matmul_dequant(x, quantized_weight, weight_scale, group_list, quant_mode="pertoken"):
    weight = quantized_weight
    require(chip.IS_310P and quant_mode == "pertoken", "only the 310P's form is simulated")
    require(
        weight.dtype == torch.int8 and weight.format == chip.FRACTAL_NZ, "the weights are int8 FRACTAL_NZ"
    )
    require(not any(side % 16 for side in weight.shape[1:]), "the experts' sides are aligned to 16")
    require(weight_scale.dtype == torch.float32, "the scales are float32")
    require(weight_scale.shape == weight.shape[:2], "weights are [E, N, K], and scales [E, N]")
    levels, scales = _per_token(_rows(x))
    rows, matrices = levels * scales[:, None], weight.held.double() * weight_scale.held[:, :, None]
    runs = _group_runs(group_list, False, len(weight), len(x))
    return torch.cat([rows[run] @ matrix.T for run, matrix in zip(runs, matrices, strict=True)]).half()
