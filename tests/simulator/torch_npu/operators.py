"""Norms, activations, rotary positions and experts, from the vendor's descriptions, in float64.

Each takes only the arguments that it simulates, so any other is a TypeError.
"""

import torch

from torch_npu import chip
from torch_npu.chip import require
from torch_npu.tensor import vendor


def read(*tensors):
    """Their values. They must be plain, not empty, and of one floating-point dtype."""
    require(all(x.format == chip.ND for x in tensors), "a tensor is not in the ND layout")
    require(all(x.numel() for x in tensors), "a tensor is empty")
    require(len({x.dtype for x in tensors}) == 1 and tensors[0].is_floating_point(), "the dtypes differ")
    return [x.held.double() for x in tensors]


@vendor("npu_format_cast")
def format_cast(input, acl_format):
    require(acl_format in (chip.ND, chip.FRACTAL_NZ), f"the format {acl_format} is not simulated")
    if acl_format == chip.FRACTAL_NZ:
        require(input.dtype.itemsize <= 2 and input.is_contiguous(), "FRACTAL_NZ is contiguous, and narrow")
        require(input.ndim > 1 and min(input.shape[-2:]) > 1, "FRACTAL_NZ is not for a side of 1")
    return input.held.clone()


@vendor("get_npu_format")
def get_format(input):
    return input.format


def _norm(x, gamma, epsilon, dtype):
    require(gamma.shape == x.shape[-1:], "gamma has the length of the last axis")
    rstd = ((x * x).sum(-1, keepdim=True) / x.shape[-1] + epsilon) ** -0.5
    return (x * rstd * gamma).to(dtype), rstd.float()


@vendor("npu_rms_norm")
def rms_norm(input, gamma, epsilon=1e-6):
    return _norm(*read(input, gamma), epsilon, input.dtype)


@vendor("npu_add_rms_norm")
def add_rms_norm(x1, x2, gamma, epsilon=1e-6):
    require(x1.shape == x2.shape, "x1 and x2 have one shape")
    first, second, weight = read(x1, x2, gamma)
    return *_norm(first + second, weight, epsilon, x1.dtype), (first + second).to(x1.dtype)


@vendor("npu_gelu")
def gelu(input, approximate="none"):
    (x,) = read(input)
    require(approximate == "none", "only the exact form is simulated")
    return (x * (1 + (x / 2**0.5).erf()) / 2).to(input.dtype)


@vendor("npu_swiglu")
def swiglu(input):
    (x,), half = read(input), input.shape[-1] // 2
    require(input.is_contiguous(), "npu_swiglu takes a contiguous tensor")
    require(input.shape[-1] % (32 if chip.IS_310P else 2) == 0, "npu_swiglu's last axis is not aligned")
    return (x[..., :half] / (1 + (-x[..., :half]).exp()) * x[..., half:]).to(input.dtype)


def _turned(tensor, cos, sin):
    x, c, s = read(tensor, cos, sin)
    half = x.shape[-1] // 2
    require(x.ndim == 4 and c.shape == s.shape == (1, x.shape[1], 1, 2 * half), "rotary's layout is BSND")
    turned = x * c
    turned[..., :half] -= x[..., half:] * s[..., :half]
    turned[..., half:] += x[..., :half] * s[..., half:]
    return turned.to(tensor.dtype)


@vendor("npu_rotary_mul")
def rotary_mul(input, r1, r2):
    require(not chip.IS_310P, "npu_rotary_mul is documented only with the compiler on")
    require(input.shape[-1] < 896 and max(input.shape[0], input.shape[2]) < 1000, "a size is too large")
    return _turned(input, r1, r2)


@vendor("npu_apply_rotary_pos_emb", overwrites=("query", "key"))
def apply_rotary(query, key, cos, sin):
    require(query.shape[-1] in (64, 128), "npu_apply_rotary_pos_emb takes heads of 64 or 128")
    for x in (query, key):
        x.held.copy_(_turned(x, cos, sin))


@vendor("npu_moe_gating_top_k_softmax")
def gating(x, finished=None, k=1):
    (logits,) = read(x)
    require(finished is None and x.ndim == 2 and 0 < k <= min(1024, x.shape[1]), "k or a shape is wrong")
    if chip.IS_310P:
        require(x.dtype == torch.float16 and len(x) <= 1024, "gating is for 1024 rows of float16 at most")
    probs = (logits - logits.amax(1, keepdim=True)).exp()
    ids = probs.argsort(dim=1, descending=True, stable=True)[:, :k]
    rows = torch.arange(len(x))[:, None] + len(x) * torch.arange(k)
    return (probs.gather(1, ids) / probs.sum(1, keepdim=True)).to(x.dtype), ids.int(), rows.int()


@vendor("npu_moe_init_routing_v2")
def routing(
    x,
    expert_idx,
    active_num,
    expert_num,
    active_expert_range,
    expert_tokens_num_type=0,
    expert_tokens_num_flag=False,
):
    read(x)
    ids = expert_idx.held.flatten().tolist()
    require(expert_idx.dtype == torch.int32 and x.ndim == 2 and len(expert_idx) == len(x), "ids are [T, k]")
    require(active_num == len(ids) and list(active_expert_range) == [0, expert_num], "not all are active")
    order = sorted(range(len(ids)), key=ids.__getitem__)
    places = torch.empty(len(ids), dtype=torch.int32)
    places[order] = torch.arange(len(ids), dtype=torch.int32)
    groups = torch.bincount(torch.tensor(ids), minlength=expert_num)
    if chip.IS_310P:
        require(x.shape[1] % 16 == 0, "routed rows are aligned to 16")
        groups = groups.cumsum(0).int()
    elif not expert_tokens_num_flag:
        groups = torch.full_like(groups, -1)
    else:
        require(expert_tokens_num_type == 1, "only counts are simulated")
    return x.held[[at // expert_idx.shape[1] for at in order]], places, groups, torch.empty(0)


@vendor("npu_moe_token_unpermute")
def unpermute(permuted_tokens, sorted_indices, probs):
    rows, weights = read(permuted_tokens, probs)
    require(probs.dtype.itemsize == 2 and sorted_indices.dtype == torch.int32, "a dtype is wrong")
    require(sorted_indices.shape == (probs.numel(),) == rows.shape[:1], "there is one index for each row")
    places = sorted_indices.held.long().view(probs.shape)
    return sum(weights[:, j, None] * rows[places[:, j]] for j in range(probs.shape[1])).to(probs.dtype)
