"""The CUDA back end's kernels without a card. Each job sets Triton up its own way, so run it as a program."""

import functools
import json
import sys
import types

import torch
from triton.backends.compiler import GPUTarget
from triton.runtime import driver

from tutti.settings import ComputeSettings
from tutti_runtime.backends.base import Layout
from tutti_runtime.backends.cuda.triton_ops import TritonBackend
from tutti_runtime.doctor.conformance import CHECKS, run_checks

OPERATIONS = {*vars(TritonBackend), "experts", "capture"}


def conform(dtype, *names):
    """Needs TRITON_INTERPRET=1. The checks whose names begin with one of `names`, or else all of them."""
    checks = [x for x in CHECKS if x.operation in OPERATIONS and x.name.startswith(names or "")]
    return [
        vars(outcome) for outcome in run_checks(TritonBackend("cpu", ComputeSettings(dtype=dtype)), checks)
    ]


def think(*kinds):
    """Needs TRITON_INTERPRET=1. How far each tiny thinker's logits lie from plain PyTorch's."""
    from tests.support.engines import LocalThinker
    from tests.support.qwen import tiny
    from tests.support.tiny import random_prompt

    def logits(kind, backend):
        thinker = LocalThinker(tiny(kind), backend)
        replies = thinker.run(*(thinker.reply(random_prompt(n, n), max_tokens=3) for n in (3, 19)))
        return torch.stack([row for reply in replies for row in reply.logits])

    fused = functools.partial(TritonBackend, "cpu", ComputeSettings(max_num_batched_tokens=16))
    return {kind: float((logits(kind, fused()) - logits(kind, None)).abs().max()) for kind in kinds}


class Compiling(TritonBackend):
    """Compiles each kernel for the very arguments that it would be launched with."""

    def __init__(self, dtype):
        super().__init__("cpu", ComputeSettings(dtype=dtype))
        self.compiled = {}

    def launch(self, kernel, grid, *arguments, **constants):
        found = kernel.warmup(*arguments, grid=grid, **constants, enable_fp_fusion=True)
        self.compiled[found.hash] = found

    def step(self, heads, kv_heads, size, new, total):
        rows, tables = sum(new), [[0] * -(-count // self.block_size) for count in total]
        plan, kv = self.plan(Layout(new, total, tables, [0] * rows)), self.new_kv(1, kv_heads, size)
        x, weight, angles = (
            self.zeros(rows, heads * size),
            self.zeros(heads * size),
            self.zeros(rows, 1, size),
        )
        self.add_rms_norm(x, x, weight, 1e-6)
        self.rms_norm(x, weight, 1e-6)
        q, k, v = self.zeros(rows, heads + 2 * kv_heads, size).split([heads, kv_heads, kv_heads], 1)
        self.rotate(q, k, angles, angles)
        self.write_kv(kv, k, v, plan)
        self.attend(q, kv, plan)
        self.swiglu(self.zeros(rows, 2 * 768))
        self.grouped_linear(torch.zeros(4, 768, 2048))(
            self.zeros(rows, 2048), torch.zeros(4, dtype=torch.int32)
        )


def compile_for(capability, dtype, *head_shapes):
    """For each kernel variant, its name, its shared memory and the size of its machine code."""
    target = GPUTarget("cuda", int(capability), 32)
    answers = {"get_current_target": lambda: target, "get_current_device": lambda: 0}
    driver.set_active(types.SimpleNamespace(**answers, get_current_stream=lambda device: 0))
    backend = Compiling(dtype)
    for shape in head_shapes:
        for new, total in [([1], [1]), ([1] * 16, [4000] * 16), ([1, 99], [33, 256]), ([17], [17])]:
            backend.step(*map(int, shape.split("x")), new, total)
    return [(x.name, x.metadata.shared, len(x.asm["cubin"])) for x in backend.compiled.values()]


if __name__ == "__main__":
    print(json.dumps(globals()[sys.argv[1]](*sys.argv[2:])))
