"""A tensor on the simulated device, and the one path by which every operator reaches it."""

import functools

import torch
import torch.nn.functional as F

from torch_npu import chip, graphs, rules
from torch_npu.chip import require

aten = torch.ops.aten
_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
# The chip sums their products in float32. So does this, which is also far quicker on a CPU.
_PRODUCTS = {"mm", "addmm", "bmm", "baddbmm", "convolution"}

# For each of the vendor's operators: its reference, the arguments on the host, and those that it overwrites.
VENDOR = {}


class NpuTensor(torch.Tensor):
    """`held` is what the device's memory holds, and `format` its layout."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, values, index, layout=chip.ND):
        rules.check_dtype(values.dtype)
        if values.is_inference() != torch.is_inference_mode_enabled():
            with torch.inference_mode(values.is_inference()):
                return cls(values, index, layout)
        self = torch.Tensor._make_wrapper_subclass(
            cls,
            values.shape,
            values.stride(),
            values.storage_offset(),
            dtype=values.dtype,
            device=torch.device("npu", index),
        )
        self.held, self.index_of_device, self.format = values, index, layout
        return self

    def __repr__(self):
        return f"NpuTensor({self.held}, npu:{self.index_of_device})"

    def tolist(self):
        return self.cpu().tolist()

    def new_tensor(self, data, *, dtype=None, device=None):
        """torch's version finds the card by a device guard, and a Python back end's guard knows only one."""
        return torch.tensor(data, dtype=dtype or self.dtype, device=device or self.device)

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        return _handler(func)(*args, **(kwargs or {}))


def vendor(name, on_host=(), overwrites=()):
    """Registers a reference. It gets the schema's arguments by name, and gives tensors of the host."""

    def register(reference):
        VENDOR[name] = reference, on_host, overwrites
        return reference

    return register


@functools.cache
def _handler(func):
    if func.namespace != "aten":
        return functools.partial(_run_vendor, func)
    if func is aten.scaled_dot_product_attention.default:
        return _attention
    if torch._C._dispatch_has_kernel_for_dispatch_key(func.name(), _COMPOSITE):
        # Inference mode does not decompose these. The rules are about the operators that they are made of.
        return functools.partial(func._op_dk, _COMPOSITE)
    written = [
        (at, x.name) for at, x in enumerate(func._schema.arguments) if x.alias_info and x.alias_info.is_write
    ]
    return functools.partial(_run_ordinary, func, func.overloadpacket.__name__.removesuffix("_"), written)


def _run_ordinary(func, name, written, /, *args, **kwargs):
    placed, on_host = [], []
    held_args, held_kwargs = _unwrap(args, placed, on_host), _unwrap(kwargs, placed, on_host)
    targets = graphs.flatten([args[at] if at < len(args) else kwargs.get(key) for at, key in written])
    rules.check_operator(func, name, args, placed)
    if name == "gelu":
        held_kwargs["approximate"] = "tanh"  # The chips ignore this argument.
    index = placed[0].index_of_device if placed else None
    if (device := kwargs.get("device")) is not None:
        index, held_kwargs["device"] = _index(device), torch.device("cpu")
    if name == "copy":
        index = getattr(args[0], "index_of_device", None)
    stays = all(x.index_of_device == index for x in placed)
    if name not in rules.COPIES and device is None:
        require(stays, f"{name} got tensors of two devices")
        indexes = name in rules.INDEXING and isinstance(args[0], NpuTensor)
        strays = [x for x in on_host if x.ndim and not (indexes and any(x is i for i in args[1]))]
        require(not strays and all(isinstance(x, NpuTensor) for x in targets), f"{name} got a host tensor")
    if not stays or any(x.ndim for x in on_host) or rules.reads_on_host(name, args, kwargs):
        graphs.synchronize(f"{name} is a transfer or a host read")
    if func.is_view:
        return _wrap(func(*held_args, **held_kwargs), index, placed[0].format)
    compute = functools.partial(_in_float32, func) if name in _PRODUCTS and not written else func
    if torch.Tag.inplace_view in func.tags:
        func(*held_args, **held_kwargs)
    else:
        held_targets = [x.held for x in targets if isinstance(x, NpuTensor)]
        # A copy to the host is work for the device that it reads.
        worker = placed[0].index_of_device if index is None else index
        result = _launch(name, worker, lambda: compute(*held_args, **held_kwargs), held_targets)
    if not written or not func._schema.returns:
        return _wrap(result, index)
    for target in targets:
        _follow_shape(target)
    return targets[0] if len(targets) == 1 else tuple(targets)


def _run_vendor(func, /, *args, **kwargs):
    name, schema = func.name().partition("::")[2], func._schema.arguments
    if func.namespace == "atb" and not chip.HAS_NNAL:
        raise OSError("libatb.so: cannot open shared object file")
    reference, on_host, overwrites = VENDOR[name]
    given = dict(zip((x.name for x in schema), args, strict=False)) | kwargs
    placed = []
    for key, value in given.items():
        for x in graphs.flatten(value):
            require(isinstance(x, NpuTensor) != (key in on_host), f"{key} of {name} is on the wrong side")
            placed += [x] * isinstance(x, NpuTensor)
    require(len({x.index_of_device for x in placed}) == 1, f"{name} got tensors of two devices")
    # A graph keeps the host's values as they are now.
    given |= {key: given[key].clone() for key in on_host}
    targets = graphs.flatten([given[key] for key in overwrites])
    require(all(x.is_contiguous() for x in targets), f"{name} writes only to contiguous tensors")
    if name == "get_npu_format":
        return reference(**given)
    index = placed[0].index_of_device
    if func.namespace == "atb":
        chip.atb.card = index if chip.atb.card is None else chip.atb.card
        if index != chip.atb.card and not chip.atb.serves_all:
            return None
    result = _launch(name, index, lambda: reference(**given), [x.held for x in targets])
    if targets:
        return tuple(targets) if func._schema.returns else None
    private = name == "npu_format_cast" and chip.config.allow_internal_format
    return _wrap(result, index, given["acl_format"] if private else chip.ND)


def _attention(query, key, value, attn_mask=None, dropout_p=0.0, is_causal=False, **options):
    placed, on_host = [], []
    q, k, v, mask = _unwrap((query, key, value, attn_mask), placed, on_host)
    require(not on_host and len({x.device for x in placed}) == 1, "attention got tensors of two devices")
    require(q.dtype == k.dtype == v.dtype, "attention got several dtypes")
    rules.check_attention(q, k, mask)

    def compute():
        wide = (x.float() for x in (q, k, v))
        return F.scaled_dot_product_attention(*wide, mask, dropout_p, is_causal, **options).to(q.dtype)

    index = query.index_of_device
    return _wrap(_launch("scaled_dot_product_attention", index, compute, []), index)


def _launch(name, index, compute, targets):
    chip.calls[name] += 1
    chip.calls[f"npu:{index}"] += 1
    return graphs.launch(index, compute, targets)


def _in_float32(func, *args, **kwargs):
    wide = (x.float() if isinstance(x, torch.Tensor) else x for x in args)
    return func(*wide, **kwargs).to(args[0].dtype)


def _index(device):
    """None for the host."""
    if device.type != "npu":
        return None
    require((device.index or 0) < chip.COUNT, f"there is no {device}")
    return chip.thread.device if device.index is None else device.index


def _unwrap(tree, placed, on_host):
    if isinstance(tree, NpuTensor):
        placed.append(tree)
        return tree.held
    if isinstance(tree, torch.Tensor):
        on_host.append(tree)
    elif isinstance(tree, dict):
        return {key: _unwrap(value, placed, on_host) for key, value in tree.items()}
    elif isinstance(tree, list | tuple):
        return [_unwrap(value, placed, on_host) for value in tree]
    return tree


def _wrap(result, index, layout=chip.ND):
    if isinstance(result, list | tuple):
        return type(result)(_wrap(x, index, layout) for x in result)
    if index is None or not isinstance(result, torch.Tensor):
        return result
    chip.largest.bytes = max(chip.largest.bytes, result.untyped_storage().nbytes())
    return NpuTensor(result, index, layout)


def _follow_shape(target):
    """For operators such as unsqueeze_, and those that resize their `out`."""
    if isinstance(target, NpuTensor):
        held = target.held
        if (target.shape, target.stride()) != (held.shape, held.stride()):
            target.data = NpuTensor(held, target.index_of_device)


def _empty(func, /, *args, **kwargs):
    """New memory is uninitialized, so no code may rely on zeros."""
    made = _handler(func)(*args, **kwargs)
    if made.is_floating_point():
        made.held.fill_(torch.nan)
    return made


def _copy_from(source, target, non_blocking=False):
    return _handler(aten.copy_.default)(target, source)


_KERNELS = torch.library.Library("aten", "IMPL")
for _func in (aten.empty.memory_format, aten.empty_strided.default):
    _KERNELS.impl(_func, functools.partial(_empty, _func), "PrivateUse1")
for _func in (aten.arange.default, aten.arange.start, aten.arange.start_step):
    _KERNELS.impl(_func, _handler(_func), "PrivateUse1")
# For the items of a list given to torch.tensor, which bypasses __torch_dispatch__.
_KERNELS.impl(aten._local_scalar_dense.default, _handler(aten._local_scalar_dense.default), "PrivateUse1")
_KERNELS.impl(aten._copy_from.default, _copy_from, "PrivateUse1")
_KERNELS.impl(aten.scaled_dot_product_attention.default, _attention, "AutogradPrivateUse1")
