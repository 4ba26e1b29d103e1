"""The CUDA back end's kernels without a card. Each job sets Triton up its own way, so run it as a program."""

import collections
import dataclasses
import functools
import json
import sys
import types
from unittest import mock

import torch
from triton.backends.compiler import GPUTarget
from triton.runtime import driver

from tests.support.cuda import interpreter, operators
from tests.support.graphs import RecordedGraph
from tutti.settings import ComputeSettings
from tutti_runtime.backends.base import Layout
from tutti_runtime.backends.cuda import products
from tutti_runtime.backends.cuda.triton_ops import TritonBackend
from tutti_runtime.doctor.conformance import CHECKS, quantized_ops, run_checks
from tutti_runtime.doctor.conformance.harness import Harness

OPERATIONS = {*vars(TritonBackend), *vars(products.TritonProducts), "attend", "capture"}
OPERATIONS |= {"experts", "quantized_experts"}
# Its groups straddle the kernels' steps.
ODD = {"odd": dataclasses.replace(quantized_ops.LAYOUTS["AWQ"], group=24, is_reordered=True)}


class Interpreted(TritonBackend):
    """Needs TRITON_INTERPRET=1."""

    def __init__(self, dtype="float32", capability=80, **settings):
        super().__init__("cpu", ComputeSettings(dtype=dtype, threads=1, **settings))
        self.capability, self.launches = divmod(int(capability), 10), collections.Counter()

    def launch(self, kernel, *arguments, **constants):
        self.launches[kernel.__name__] += 1
        # The interpreter reads tensors on the host, which a card does not.
        with (
            interpreter.with_narrow_floats(),
            torch._C.DisableTorchFunction(),
            torch._C._DisableTorchDispatch(),
            interpreter.with_checked_addresses(arguments),
        ):
            super().launch(kernel, *arguments, **constants)

    def precompile(self, work):
        pass


def conform(dtype, capability, *names):
    """The checks whose names begin with one of `names`, or else all of them."""
    checks = [x for x in CHECKS if x.operation in OPERATIONS and x.name.startswith(names or "")]
    return [vars(outcome) for outcome in run_checks(Interpreted(dtype, capability), checks)]


def _weight(harness, name, outputs, inputs):
    with mock.patch.dict(quantized_ops.LAYOUTS, ODD):
        return quantized_ops.random_weight(harness, name, outputs, inputs)


def _error(backend, multiply, x, expected, *others):
    """As a share of a typical result. A read on the host fails, as it would in a graph."""
    x, graph = backend.place(x), RecordedGraph()
    with graph.capturing():
        found = multiply(x, *others)
        graph._made.clear()
    assert found.dtype == backend.dtype and found.shape == expected.shape
    return float((found - expected).abs().max() / expected.square().mean().sqrt())


def linear(dtype, capability, outputs, inputs, *kinds):
    """For each kind and number of rows: the error, and the kernels that ran."""
    backend, results, outputs, inputs = Interpreted(dtype, capability), {}, int(outputs), int(inputs)
    for kind in kinds:
        (weight, plain), bias = _weight(Harness(backend), kind, outputs, inputs), torch.randn(outputs) / 4
        multiply = backend.quantized_linear(weight, bias)
        for rows in (3, 70, 129):
            x = torch.randn(1, rows, inputs).to(backend.dtype).float()
            backend.launches.clear(), operators.calls.clear()
            with mock.patch.object(products, "_DEQUANTIZED_AT_ONCE", 256 * inputs):
                error = _error(backend, multiply, x, x @ plain.float().T + bias)
            results[f"{kind}, {rows}"] = error, sorted(backend.launches + operators.calls)
    return results


def mixed_experts(dtype, *counts):
    """A layer whose experts differ in their layouts and orders, and one of which gets no rows."""
    backend, inputs = Interpreted(dtype), 136
    harness, kinds = Harness(backend), [["odd"], ["AWQ", "Q6_K"], ["block FP8"], ["odd"]]
    experts = [[_weight(harness, name, 40 // len(own), inputs)[0] for name in own] for own in kinds]
    plain = [torch.cat([weight.dequantized() for weight in own]) for own in experts]
    experts, plain = [*experts, experts[0], [plain[1]]], [*plain, plain[0], plain[1]]
    multiply, errors = backend.mixed_grouped_linear(experts), []
    for count in map(int, counts):
        sizes = [1, count, 2, count + 1, 0, 3 * count]
        x, ends = torch.randn(sum(sizes), inputs).to(backend.dtype).float(), torch.tensor(sizes).cumsum(0)
        expected = torch.cat([rows @ weight.T for rows, weight in zip(x.split(sizes), plain, strict=True)])
        errors.append(_error(backend, multiply, x, expected, ends.int()))
    return errors


def unknown_layout():
    """What `linear` gives if torch were to order the words of its 4-bit tiles in another way."""
    places = operators._nibble_places
    with mock.patch.object(operators, "_nibble_places", lambda *n: tuple(x.flip(3) for x in places(*n))):
        return linear("bfloat16", 80, 8, 128, "AWQ")


def think(*kinds):
    """How far each tiny thinker's logits lie from plain PyTorch's."""
    from tests.support.engines import LocalThinker
    from tests.support.qwen import tiny
    from tests.support.tiny import random_prompt

    def logits(kind, backend):
        thinker = LocalThinker(tiny(kind), backend)
        replies = thinker.run(*(thinker.reply(random_prompt(n, n), max_tokens=3) for n in (3, 19)))
        return torch.stack([row for reply in replies for row in reply.logits])

    fused = functools.partial(Interpreted, max_num_batched_tokens=16)
    return {kind: float((logits(kind, fused()) - logits(kind, None)).abs().max()) for kind in kinds}


class Compiling(TritonBackend):
    """Compiles each kernel for the very arguments that it would be launched with."""

    def __init__(self, dtype, capability):
        super().__init__("cpu", ComputeSettings(dtype=dtype, threads=1))
        self.capability, self.compiled = divmod(int(capability), 10), {}
        self._has_tiles = self.capability >= (8, 0) and dtype == "bfloat16"
        target = GPUTarget("cuda", int(capability), 32)
        answers = {"get_current_target": lambda: target, "get_current_device": lambda: 0}
        driver.set_active(types.SimpleNamespace(**answers, get_current_stream=lambda device: 0))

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

    def report(self):
        """For each kernel variant, its name, its shared memory and the size of its machine code."""
        return [(x.name, x.metadata.shared, len(x.asm["cubin"])) for x in self.compiled.values()]


def compile_decoder(capability, dtype, *head_shapes):
    backend = Compiling(dtype, capability)
    for shape in head_shapes:
        for new, total in [([1], [1]), ([1] * 16, [4000] * 16), ([1, 9], [33, 25]), ([17], [17])]:
            backend.step(*map(int, shape.split("x")), new, total)
    return backend.report()


def compile_products(capability, dtype, *kinds):
    """What loading compiles, and how many more kernels the steps then need."""
    backend, layers, grouped = Compiling(dtype, capability), [], []
    for kind in kinds:
        if kind == "plain experts":
            grouped.append(backend.grouped_linear(torch.zeros(4, 256, 1024)))
        elif kind.endswith(" experts"):
            weight = _weight(Harness(backend), kind.removesuffix(" experts"), 256, 1024)[0]
            grouped.append(backend.quantized_grouped_linear([weight] * 4))
        else:
            weight, _ = _weight(Harness(backend), kind, 256, 1024)
            layers.append(backend.quantized_linear(weight, torch.zeros(256)))
    loaded = backend.report()
    for rows in (1, 2, 16, 17, 64, 128, 144, 301):
        for layer in layers:
            layer(backend.zeros(rows, 1024))
        for layer in grouped:
            layer(backend.zeros(rows, 1024), torch.zeros(4, dtype=torch.int32))
    return loaded, len(backend.compiled) - len(loaded)


if __name__ == "__main__":
    torch.manual_seed(0)
    stand_ins = operators.register()
    print(json.dumps([globals()[name](*arguments) for name, *arguments in json.loads(sys.argv[1])]))
