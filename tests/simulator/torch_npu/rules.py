"""What the chips refuse among torch's ordinary operators."""

import torch

from torch_npu import chip
from torch_npu.chip import require

_LACKING = {
    "kaiser_window": "kaiser_window has no kernel",
    "i0": "i0, which kaiser_window needs, has no kernel",
    "upsample_linear1d": "linear interpolation can crash",
    "_grouped_mm": "grouped_mm has no kernel",
}
_LACKING_ON_310P = {
    "index_fill": "index_fill has no kernel",
    "_fft_r2c": "stft has no kernel",
    "masked_scatter": "a write through a boolean mask crashes the device",
}
# Host and device tensors may meet in these: as source and target, or as the indexed and its indices.
COPIES = {"copy", "_to_copy"}
INDEXING = {"index", "index_put", "_index_put_impl"}
_DATA_DEPENDENT = {"_local_scalar_dense", "equal", "nonzero", "masked_select", "bincount", "unique_dim"}
_DATA_DEPENDENT |= {"_unique2", "unique_consecutive"}
# All that may be done with a weight in FRACTAL_NZ, other than by the vendor's operators.
_TAKES_NZ = {"t", "detach", "mm", "addmm"}


def check_dtype(dtype):
    require(dtype != torch.float64, "there is no float64")
    require(not dtype.is_complex, "complex numbers are not supported")
    require(dtype != torch.bfloat16 or chip.VERSIONS[chip.NAME] >= 220, "there is no bfloat16")


def check_operator(func, name, args, placed):
    """`name` has no trailing underscore, and `placed` are the arguments on the device."""
    require(name not in _LACKING, _LACKING.get(name))
    require(name in _TAKES_NZ or all(x.format == chip.ND for x in placed), f"{name} got a FRACTAL_NZ tensor")
    if name.startswith("replication_pad"):
        require(args[0].dtype != torch.bfloat16, "replicate padding fails in bfloat16")
    if name == "convolution":
        _check_convolution(*args)
    if name in ("mm", "bmm", "addmm", "baddbmm"):
        require(len({x.dtype for x in placed}) == 1, f"{name} got several dtypes")
    if chip.IS_310P:
        require(name not in _LACKING_ON_310P, _LACKING_ON_310P.get(name))
        require(torch.Tag.nondeterministic_seeded not in func.tags, "random numbers come from the host")
        if "index_put" in name:
            require(not _has_mask(args[1]), "a write through a boolean mask crashes the device")


def reads_on_host(name, args, kwargs):
    """Whether the host has to wait for a value, even if only to learn a shape."""
    if name == "repeat_interleave":
        return kwargs.get("output_size") is None
    return name in _DATA_DEPENDENT or (name in INDEXING and _has_mask(args[1]))


def check_attention(query, key, mask):
    require(not chip.IS_310P, "scaled_dot_product_attention has no fused kernel, and squares the memory")
    if mask is not None:
        require(mask.dtype == torch.bool, "the fused attention's mask is boolean")
        require(mask.shape[-2:] == (query.shape[-2], key.shape[-2]), "a mask needs a row for each query")


def _has_mask(indices):
    return any(index is not None and index.dtype == torch.bool for index in indices)


def _check_convolution(x, weight, bias, stride, padding, dilation, transposed, output_padding, groups):
    require(x.dtype == weight.dtype, "a convolution got several dtypes")
    require(not (chip.IS_310P and weight.ndim == 5), "Conv3d has no kernel")
    if transposed and weight.ndim == 3:
        require(x.dtype == torch.float32, "ConvTranspose1d is for float32 only")
        require(groups == 1, "a depthwise ConvTranspose1d takes minutes")
    if chip.thread.graph:
        on_demand = chip.compiler.jit_compile or chip.config.allow_internal_format
        require(not on_demand, "a convolution is captured only with the compiler and private layouts off")
