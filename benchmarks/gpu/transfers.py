"""Counts what crosses between the host and a card."""

from collections import Counter

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

_FROM_A_LIST = torch.ops.aten.lift_fresh.default


class Transfers(TorchDispatchMode):
    """`counts` has the "uploads" and the "reads" of the operators that run within it."""

    def __init__(self):
        super().__init__()
        self.counts = Counter()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **(kwargs or {}))
        given = [x for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
        made = [x for x in tree_leaves(result) if x is not None]
        if any(map(_is_on_card, made)):
            self.counts["uploads"] += operator is _FROM_A_LIST or any(x.is_cpu and x.ndim for x in given)
        elif made:
            self.counts["reads"] += any(map(_is_on_card, given))
        return result


def _is_on_card(value):
    return isinstance(value, torch.Tensor) and not value.is_cpu
