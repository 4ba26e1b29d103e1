"""Integers packed into 32-bit words: AWQ, GPTQ, and compressed-tensors' pack-quantized.

A word's first value is in its lowest bits. So along the inputs, its bytes are already an `IntegerWeight`'s.
The weights are moved as words and bytes, and never unpacked.
"""

import torch
from torch import Tensor

from tutti_runtime.checkpoints.quantized.stored_layer import StoredLayer, group_size, pieces
from tutti_runtime.checkpoints.quantized.weights import IntegerWeight

_WORDS = (torch.int32,)
_INDICES = (torch.int32, torch.int64)
_LOW_NIBBLES = 0x0F0F0F0F
# The outputs that an AWQ word holds, from its lowest nibble up.
AWQ_ORDER = [0, 2, 4, 6, 1, 3, 5, 7]
# A word with 1 in each value, by bits.
WORD_OF_ONES = {4: 0x11111111, 8: 0x01010101}


def read_awq(layer: StoredLayer) -> IntegerWeight:
    words = layer.get("qweight", _WORDS, None, None)
    inputs, outputs = len(words), 8 * words.shape[1]
    scales = layer.scales("scales", None, outputs)
    scheme = layer.scheme(
        "scales", scales, lambda x: x.bits == 4 and len(scales) == pieces(inputs, group_size(x, inputs))
    )
    if inputs % 2:
        raise layer.damaged("qweight", f"has an odd number of rows, {inputs}")
    zeros = _unpacked(layer.get("qzeros", _WORDS, len(scales), outputs // 8), 4)
    zeros = zeros.view(len(scales), -1, 8)[..., torch.tensor(AWQ_ORDER).argsort()].flatten(1)
    # Two inputs share a byte. The words' low nibbles fill one set of bytes, and their high nibbles another.
    even, odd = words[0::2], words[1::2]
    low = even & _LOW_NIBBLES | (odd & _LOW_NIBBLES) << 4
    high = even >> 4 & _LOW_NIBBLES | odd & ~_LOW_NIBBLES
    values = torch.empty(outputs // 8, 8, inputs // 2, dtype=torch.uint8)
    for first, half in enumerate((low, high)):
        values[:, AWQ_ORDER[first::2]] = _transposed(half.view(torch.uint8)).view(len(values), 4, -1)
    return _weight(values.flatten(0, 1), 4, inputs, group_size(scheme, inputs), scales.T, zeros.T)


def read_gptq(layer: StoredLayer) -> IntegerWeight:
    words = layer.get("qweight", _WORDS, None, None)
    outputs = words.shape[1]
    scales = layer.scales("scales", None, outputs)
    zeros = layer.get("qzeros", _WORDS, len(scales), None)
    bits = layer.scheme("qzeros", zeros, lambda x: zeros.shape[1] == pieces(outputs * x.bits, 32)).bits
    inputs = len(words) * 32 // bits
    scheme = layer.scheme(
        "scales", scales, lambda x: x.bits == bits and len(scales) == pieces(inputs, group_size(x, inputs))
    )
    if layer.quantization.format == "gptq":
        # Version 1 subtracts from whole words, so a zero of 0 has borrowed from the next value.
        zeros = zeros + WORD_OF_ONES[bits]
    zeros = _unpacked(zeros, bits)[:, :outputs]
    # Some symmetric files name the wrong version. Other engines do not notice, since they skip these zeros.
    is_symmetric = all(x.symmetric for x in layer.quantization.schemes) and zeros.min() == zeros.max()
    group = group_size(scheme, inputs)
    order = _order(layer, "g_idx", inputs, group) if "g_idx" in layer or scheme.reordered else None
    values = _transposed(_reordered(words, bits, order)).view(torch.uint8)
    return _weight(values, bits, inputs, group, scales.T, None if is_symmetric else zeros.T, order)


def read_pack_quantized(layer: StoredLayer) -> IntegerWeight:
    outputs, inputs = layer.get("weight_shape", _INDICES, 2).tolist()
    words, scales = layer.get("weight_packed", _WORDS, outputs, None), layer.scales("weight_scale")
    bits = layer.scheme(
        "weight_packed", words, lambda x: x.kind == "int" and words.shape[1] == pieces(inputs * x.bits, 32)
    ).bits
    scales = scales.reshape(1, 1).expand(outputs, 1) if scales.numel() == 1 else scales
    scheme = layer.scheme(
        "weight_scale",
        scales,
        lambda x: x.bits == bits and scales.shape == (outputs, pieces(inputs, group_size(x, inputs))),
    )
    schemes, group, zeros, order = layer.quantization.schemes, group_size(scheme, inputs), None, None
    if "weight_zero_point" in layer or not any(x.symmetric for x in schemes):
        zeros = _compressed_zeros(layer, bits, scales)
    if "weight_g_idx" in layer or all(x.reordered for x in schemes):
        order = _order(layer, "weight_g_idx", inputs, group)
    if order is not None:
        words = _transposed(_reordered(_transposed(words), bits, order))
    values = words.view(torch.uint8)[:, : pieces(inputs * bits, 8)].contiguous()
    return _weight(values, bits, inputs, group, scales, zeros, order)


def _compressed_zeros(layer: StoredLayer, bits: int, scales: Tensor) -> Tensor:
    """They are packed along the outputs, except in old files and where a whole tensor has one."""
    zeros = layer.get("weight_zero_point", (torch.int32, torch.int8))
    is_plain = zeros.dtype == torch.int8
    rows = len(scales) if is_plain else pieces(len(scales) * bits, 32)
    if zeros.shape != (rows, scales.shape[1]) and not (is_plain and zeros.numel() == 1):
        cause = f"has the shape {list(zeros.shape)}, not {[rows, scales.shape[1]]}"
        raise layer.damaged("weight_zero_point", cause)
    if is_plain:
        return zeros.int() + (1 << bits - 1)
    return _unpacked(_transposed(zeros), bits)[:, : len(scales)].T


def _order(layer: StoredLayer, part: str, inputs: int, group: int) -> Tensor | None:
    """The inputs sorted by group, or None if they already are. `part` gives each input's group."""
    groups, in_order = layer.get(part, _INDICES, inputs).long(), torch.arange(inputs) // group
    # compressed-tensors fills it with -1 until it is used.
    if groups.equal(in_order) or (part == "weight_g_idx" and (groups == -1).all()):
        return None
    groups, order = groups.sort(stable=True)
    if not groups.equal(in_order):
        raise layer.damaged(part, f"does not divide {inputs} inputs into groups of {group}")
    return order


def _reordered(words: Tensor, bits: int, order: Tensor | None) -> Tensor:
    """`words` are [packed inputs, outputs]. Input i of the result is their input order[i]."""
    if order is None:
        return words
    per_word, result = 32 // bits, torch.zeros_like(words)
    for place in range(per_word):
        inputs = order[place::per_word]
        taken = words.index_select(0, inputs // per_word)
        taken >>= (inputs % per_word * bits).int()[:, None]
        result[: len(taken)] |= taken.bitwise_and_((1 << bits) - 1).bitwise_left_shift_(place * bits)
    return result


def _transposed(matrix: Tensor) -> Tensor:
    # `contiguous` keeps the strides of a single row or column, which then cannot be viewed as bytes.
    return matrix.T.clone(memory_format=torch.contiguous_format)


def _unpacked(words: Tensor, bits: int) -> Tensor:
    values = words.view(torch.uint8)
    return values if bits == 8 else torch.stack((values & 15, values >> 4), dim=-1).flatten(1)


def _weight(
    values: Tensor,
    bits: int,
    inputs: int,
    group: int,
    scales: Tensor,
    zeros: Tensor | None,
    order: Tensor | None = None,
) -> IntegerWeight:
    """`zeros` [outputs, groups] are the values that stand for 0."""
    middle, scales, offsets = 1 << bits - 1, scales.contiguous(), None
    if zeros is not None and (zeros != middle).any():
        offsets = (middle - zeros.contiguous().float()) * scales
    return IntegerWeight(
        values=values, bits=bits, inputs=inputs, group=group, scales=scales, offsets=offsets, order=order
    )
