"""A byte for each weight, int8 or FP8, with scales beside it: block FP8, compressed-tensors and ModelSlim."""

import torch
from torch import Tensor

from tutti.quantization import Scheme
from tutti_runtime.checkpoints.quantized.stored_layer import FLOATS, StoredLayer, group_size, pieces
from tutti_runtime.checkpoints.quantized.weights import Fp8Weight, InputRounding, IntegerWeight

_NUMBERS = (*FLOATS, torch.int8, torch.int32)


def read_bytes(layer: StoredLayer) -> IntegerWeight | Fp8Weight:
    stored = layer.get("weight", (torch.int8, torch.float8_e4m3fn), None, None)
    values, inputs = stored.view(torch.uint8), stored.shape[1]
    scheme, scales = _scales(layer, stored)
    group = group_size(scheme, inputs)
    if scheme.kind == "fp8":
        if (values & 0x7F).max() == 0x7F:
            raise layer.damaged("weight", "holds NaN")
        rounding = InputRounding() if scheme.fp8_inputs else None
        return Fp8Weight(values=values, inputs=inputs, group=group, scales=scales, input_rounding=rounding)
    return IntegerWeight(
        values=values.bitwise_xor_(0x80),
        bits=8,
        inputs=inputs,
        group=group,
        scales=scales,
        offsets=_offsets(layer, scales),
        input_rounding=_input_rounding(layer, scheme),
    )


def static_bias(layer: StoredLayer) -> Tensor:
    """The bias within ModelSlim's `quant_bias`, which also undoes the offset of the rounded inputs."""
    levels = layer.get("weight", (torch.int8,), None, None)
    stored = layer.get("quant_bias", (torch.int32,), len(levels))
    steps = stored + levels.sum(1, dtype=torch.int32).double() * _input_offset(layer)
    # A layer without a bias is left with only the error of rounding.
    return (
        torch.zeros(len(levels)) if steps.abs().max() <= 1 else steps.float() * _deq_scale(layer, len(levels))
    )


def _scales(layer: StoredLayer, stored: Tensor) -> tuple[Scheme, Tensor]:
    """The layer's scheme, and its scales as [outputs, groups]."""
    (outputs, inputs), kind = stored.shape, "int" if stored.dtype == torch.int8 else "fp8"
    layer.scheme("weight", stored, lambda x: (x.kind, x.bits) == (kind, 8))
    if "deq_scale" in layer:
        part, scales = "deq_scale", _deq_scale(layer, outputs) / _input_scale(layer)
    else:
        # Despite its name, block FP8's scale multiplies too.
        is_inverse = "weight_scale_inv" in layer or ("weight_scale" not in layer and _is_block_fp8(layer))
        scales = layer.scales(part := "weight_scale_inv" if is_inverse else "weight_scale")
    table = scales.reshape(1, 1) if scales.numel() == 1 else scales.reshape(len(scales), -1)

    def fits(scheme: Scheme) -> bool:
        shape = pieces(outputs, scheme.block_outputs), pieces(inputs, group_size(scheme, inputs))
        is_whole = table.numel() == 1 and scheme.group is None
        return (scheme.kind, scheme.bits) == (kind, 8) and (table.shape == shape or is_whole)

    scheme = layer.scheme(part, scales, fits)
    repeats = outputs if len(table) == 1 else scheme.block_outputs
    return scheme, table.repeat_interleave(repeats, dim=0)[:outputs]


def _is_block_fp8(layer: StoredLayer) -> bool:
    return layer.quantization.format == "fp8" and layer.quantization.schemes[0].group is not None


def _offsets(layer: StoredLayer, scales: Tensor) -> Tensor | None:
    if layer.quantization.format == "modelslim":
        part, is_optional = "weight_offset", "deq_scale" in layer
    else:
        part, is_optional = "weight_zero_point", any(x.symmetric for x in layer.quantization.schemes)
    if is_optional and part not in layer:
        return None
    zeros = layer.finite(part, layer.get(part, _NUMBERS).float())
    if zeros.numel() not in (1, scales.numel()):
        raise layer.damaged(part, f"has the shape {list(zeros.shape)}, not {list(scales.shape)}")
    return -zeros.reshape(-1, min(zeros.numel(), scales.shape[1])) * scales if zeros.any() else None


def _input_rounding(layer: StoredLayer, scheme: Scheme) -> InputRounding | None:
    if "deq_scale" in layer and any(x.int8_inputs for x in layer.quantization.schemes):
        return InputRounding(_input_scale(layer), _input_offset(layer))
    if not scheme.int8_inputs:
        return None
    return (
        InputRounding(_input_scale(layer), _input_offset(layer))
        if "input_scale" in layer
        else InputRounding()
    )


def _deq_scale(layer: StoredLayer, outputs: int) -> Tensor:
    """The inputs' scale times each output's. In a float16 model, an int64 holds the bits of each float32."""
    scales = layer.get("deq_scale", (*FLOATS, torch.int64), outputs)
    return layer.finite(
        "deq_scale", scales.float() if scales.dtype in FLOATS else scales.int().view(torch.float32)
    )


def _input_scale(layer: StoredLayer) -> float:
    if (scale := _number(layer, "input_scale")) <= 0:
        raise layer.damaged("input_scale", f"is {scale}, which is not positive")
    return scale


def _input_offset(layer: StoredLayer) -> float:
    part = "input_offset" if "deq_scale" in layer else "input_zero_point"
    return _number(layer, part) if part in layer or "deq_scale" in layer else 0.0


def _number(layer: StoredLayer, part: str) -> float:
    tensor = layer.finite(part, layer.get(part, _NUMBERS).float())
    if tensor.min() != tensor.max():
        raise layer.damaged(part, f"has the shape {list(tensor.shape)}, not one value for all inputs")
    return float(tensor.max())
