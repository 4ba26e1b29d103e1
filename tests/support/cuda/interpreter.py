"""Triton's interpreter, with bfloat16, FP8 and a check of addresses added. Needs TRITON_INTERPRET=1."""

import contextlib
from unittest import mock

import torch
import triton.language as tl
from triton.runtime import interpreter

_TYPES = {tl.float32: torch.float32, tl.float16: torch.float16, tl.bfloat16: torch.bfloat16}
_TYPES[tl.float8e4nv] = torch.float8_e4m3fn
_create_dot = interpreter.InterpreterBuilder.create_dot


def _convert(array, source, target, rounding_mode):
    """Its own version truncates to bfloat16, and drops the carry when it rounds to FP8."""
    found = torch.tensor(array.reshape(-1).view("uint8")).view(_TYPES[source]).float().to(_TYPES[target])
    return found.view(torch.uint8).numpy().view(f"uint{target.primitive_bitwidth}").reshape(array.shape)


def _dot(builder, a, b, *others):
    """Its own version multiplies bfloat16's bits as integers."""
    return _create_dot(builder, builder.cast_impl(a, tl.float32), builder.cast_impl(b, tl.float32), *others)


@contextlib.contextmanager
def with_narrow_floats():
    with (
        mock.patch.object(interpreter, "_convert_float", _convert),
        mock.patch.object(interpreter.InterpreterBuilder, "create_dot", _dot),
    ):
        yield


@contextlib.contextmanager
def with_checked_addresses(arguments):
    """A read past a tensor's end may give the right result here, and an illegal access on a card."""
    storages = [x.untyped_storage() for x in arguments if isinstance(x, torch.Tensor)]
    spans = [range(x.data_ptr(), x.data_ptr() + x.nbytes()) for x in storages]

    def checked(name, mask_position):
        access = getattr(interpreter.InterpreterBuilder, name)

        def check(builder, pointers, *others):
            if (used := pointers.data[others[mask_position].data.astype(bool)]).size:
                low, high = int(used.min()), int(used.max())
                assert any(low in span and high in span for span in spans), "an address is out of bounds"
            return access(builder, pointers, *others)

        return mock.patch.object(interpreter.InterpreterBuilder, name, check)

    with checked("create_masked_load", 0), checked("create_masked_store", 1):
        yield
