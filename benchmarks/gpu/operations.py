"""Single operations at the Qwen omni models' sizes. Each gives a line with its error and its speed."""

import functools
import itertools

import torch

from benchmarks.gpu.bench import against, plain_backend, relative_error
from benchmarks.gpu.encoders import AttentionCalls, encoder_runs
from tests.support.qwen_sizes import PUBLISHED
from tutti_runtime.backends.base import Layout
from tutti_runtime.doctor.conformance import CHECKS
from tutti_runtime.doctor.conformance.harness import Harness
from tutti_runtime.doctor.conformance.quantized_ops import random_weight

# Larger steps are prefills, which have no graph.
_MAX_DECODE_ROWS = 64
# In one graph, so that filling its inputs counts for little.
_REPEATS = 10
_ERROR, _FP8_ERROR = 0.02, 0.06


def conforms(bench, dtype, number):
    return CHECKS[number].run(bench.backend(dtype))


def _weight(harness, layout, outputs, inputs):
    """A few random rows, repeated in a random order: a whole weight would take seconds."""
    weight, plain = random_weight(harness, layout, 64, inputs)
    rows = torch.randint(64, (outputs,), generator=harness.generator)
    return weight[rows], plain.to(harness.backend.dtype)[rows]


def _random(backend, *shape):
    return torch.randn(shape, device=backend.device, dtype=backend.dtype)


def _step_seconds(bench, backend, step, *inputs):
    """As the engine runs it: a decode step in a graph, which also shows that it can be recorded."""
    if len(inputs[0]) > _MAX_DECODE_ROWS:
        return bench.seconds(lambda: step(*inputs))
    repeated = backend.capture(lambda *given: [step(*given) for _ in range(_REPEATS)][-1])
    return bench.seconds(lambda: repeated(*inputs)) / _REPEATS


def quantized_mlp(bench, layout):
    """One of Qwen2.5-Omni-7B's, against the same weights in 16 bits."""
    backend, (hidden, inner) = bench.backend(), bench.size((3584, 18944), (128, 128))
    shapes = (2 * inner, hidden), (hidden, inner)
    weights, plains = zip(*(_weight(Harness(backend), layout, *shape) for shape in shapes), strict=True)
    backend.linear(plains[0])(_random(backend, 256, hidden))  # cuBLAS keeps a workspace from its first use.
    before = bench.allocated()
    quantized = list(map(backend.quantized_linear, weights))
    bits = 8 * (bench.allocated() - before) / (3 * hidden * inner)

    def mlp(gate_up, down, x):
        return down(backend.swiglu(gate_up(x)))

    ours, theirs = functools.partial(mlp, *quantized), functools.partial(mlp, *map(backend.linear, plains))
    cells, errors = [], []
    for rows in (1, 16, 64, 256, 2048):
        x = _random(backend, rows, hidden)
        errors.append(relative_error(ours(x), theirs(x), _FP8_ERROR if "FP8" in layout else _ERROR))
        cells.append(f"{rows}: {against(*(_step_seconds(bench, backend, f, x) for f in (ours, theirs)))}")
    return f"{bits:.2f} bits, error {max(errors):.1e}; by rows, {', '.join(cells)}"


def experts(bench, layout):
    """A layer of Qwen3-Omni's. In 16 bits it is against plain PyTorch, and else against those."""
    backend, (count, hidden, inner) = bench.backend(), bench.size((128, 2048, 768), (8, 128, 128))
    harness, shapes = Harness(backend), ((2 * inner, hidden), (hidden, inner))
    pairs = [[_weight(harness, layout or "int4", *shape) for _ in range(count)] for shape in shapes]
    plains = [torch.stack([plain for _, plain in each]) for each in pairs]
    if layout:
        ours = backend.quantized_experts(*([weight for weight, _ in each] for each in pairs), 8, True)
    else:
        ours = backend.experts(*plains, 8, True)
    peer = backend if layout else plain_backend(backend.device, backend.dtype_name)
    theirs, cells, errors = peer.experts(*plains, 8, True), [], []
    for rows in bench.size((1, 64, 2048, 8192), (1, 65)):
        inputs = _random(backend, rows, hidden), _random(backend, rows, count)
        errors.append(relative_error(ours(*inputs), theirs(*inputs), _ERROR))
        seconds = _step_seconds(bench, backend, ours, *inputs), _step_seconds(bench, peer, theirs, *inputs)
        cells.append(f"{rows}: {against(*seconds)}")
    return f"error {max(errors):.1e}; by rows, {', '.join(cells)}"


def prefill_attention(bench, new, total):
    """Qwen2.5-Omni-7B's heads, against plain PyTorch."""
    backend, (new, total) = bench.backend(), bench.size((new, total), (new // 64, total // 64))
    blocks = total // backend.block_size
    kv, q = _random(backend, 2, blocks, backend.block_size, 4, 128), _random(backend, new, 28, 128)
    layout = Layout([new], [total], [torch.randperm(blocks).tolist()], [0] * new)
    sides = backend, plain_backend(backend.device, backend.dtype_name)
    ours, theirs = (functools.partial(side.attend, q, kv, side.plan(layout)) for side in sides)
    error, seconds = relative_error(ours(), theirs(), _ERROR), bench.seconds(ours)
    rate = 4 * 28 * 128 * new * (total - new / 2) / seconds / 1e12
    return f"error {error:.1e}, {against(seconds, bench.seconds(theirs))}, {rate:.0f} TFLOP/s"


def new_shapes(bench):
    """Whisper's decoder, whose every token has a new number of keys, against torch with cuDNN allowed."""
    backend, lengths = bench.backend(), itertools.count(2)

    def token():
        keys = _random(backend, 1, 20, next(lengths), 64)
        backend.attend_all(keys[:, :, -1:], keys, keys)

    ours = bench.seconds(token)
    backend.expect_repeated_shapes()
    return against(ours, bench.seconds(token))


def encoder(bench, model, medium):
    """Eight layers, on a picture of 1,296 tokens or 30 s of sound, against transformers' attention."""
    kind, sizes = PUBLISHED[model]
    layers = {"audio_config": {"encoder_layers": 8}, "vision_config": {"depth": 8}}
    sizes = {name: sizes["thinker_config"][name] | own for name, own in layers.items()}
    amount = bench.size(72, 18) if medium == "vision" else bench.size(3000, 300)
    runs = encoder_runs(kind, {"thinker_config": bench.size(sizes, layers)}, medium, amount, bench.backend())
    results, counts = [], []
    for encode in runs:
        with AttentionCalls() as calls:
            results.append(encode())
        counts.append(calls.count)
    assert counts[0] == 8 or bench.device == "cpu", f"it made {counts[0]} calls of attention"
    error, seconds = relative_error(*results, 0.05), map(bench.seconds, runs)
    return f"error {error:.1e}, {counts[0]} calls against {counts[1]}, {against(*seconds)}"
