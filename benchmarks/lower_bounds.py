"""What one client's token cannot be faster than: the model's own forward pass, and reading its weights."""

import ctypes
import functools
import os
import platform
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from benchmarks.client import TOKENS
from benchmarks.report import timed
from tests.support.engines import LocalThinker
from tutti_runtime.layers.decoder import CachedDecoder

_BYTES = {"int8": 1, "bfloat16": 2, "float32": 2}
# For each timing of a pattern.
_BYTES_TO_READ = 1 << 31
# The streams that each thread reads, and how many cache lines ahead it prefetches.
_PATTERNS = ((1, 0), (1, 64), (4, 32), (8, 0), (8, 16))
# Of the loop of multiply-adds: about a tenth of a second.
_STEPS = 50_000_000


class Floors:
    """Each method gives the seconds of one token, averaged over a reply."""

    def __init__(self, model, **settings):
        thinker = LocalThinker(model, **settings)
        family, backend = thinker.family, thinker.backend
        self._blocks = list(range(2 * TOKENS // backend.block_size))
        embedding, head, vocabulary = family.text_layers()
        decoder = CachedDecoder(family.decoder, len(self._blocks))
        self._step = decoder.text_step(embedding, head, backend.zeros(1, vocabulary))
        sizes = family.decoder.config
        block = 2 * (sizes.heads + sizes.kv_heads) * sizes.head_dim + 3 * sizes.ffn
        parameters = (sizes.layers * block + vocabulary) * sizes.hidden
        self.weight_bytes = parameters * _BYTES[backend.precision]
        self._threads = backend.threads

    def forward(self):
        """The one call of the kernels that the server makes, from a token to its logits."""

        def reply():
            for row in range(TOKENS, 2 * TOKENS):
                self._step([(row, row, self._blocks)])

        return timed(reply) / TOKENS

    def reading(self):
        return reading_seconds(self.weight_bytes, self._threads, max(2, _BYTES_TO_READ // self.weight_bytes))


def reading_seconds(size, threads, times):
    """A plain loop over so many bytes, on every thread, in the fastest of several patterns."""
    memory = np.ones(size + 64, np.uint8)  # numpy asks for huge pages, as the weights have.
    lines = memory[-memory.ctypes.data % 64 :][: size // 64 * 64].reshape(-1, 64)
    parts, reader = np.array_split(lines, threads), _compiled("bandwidth")

    def read(part, pattern):
        for _ in range(times):
            reader.read_all(ctypes.c_void_p(part.ctypes.data), *map(ctypes.c_long, (len(part), *pattern)))

    with ThreadPoolExecutor(threads) as pool:
        tries = ([pattern] * threads for pattern in _PATTERNS)
        return min(timed(lambda x=x: list(pool.map(read, parts, x))) for x in tries) / times


def multiply_adds_a_second(threads):
    """In float32, in a plain loop on every thread that reads no memory."""
    loop = _compiled("arithmetic").multiply_add
    loop.argtypes, loop.restype, counts = [ctypes.c_long], ctypes.c_long, []
    with ThreadPoolExecutor(threads) as pool:
        tries = [timed(lambda: counts.append(sum(pool.map(loop, [_STEPS] * threads)))) for _ in range(3)]
    return counts[0] / min(tries)


@functools.cache
def _compiled(name):
    native = "-march=native" if platform.machine() == "x86_64" else "-mcpu=native"
    with tempfile.TemporaryDirectory() as folder:
        source, built = Path(__file__).with_name(f"{name}.c"), f"{folder}/{name}.so"
        flags = native, "-O3", "-ffp-contract=fast", "-shared", "-fPIC"
        subprocess.run([os.environ.get("CC", "cc"), *flags, source, "-o", built], check=True)
        return ctypes.CDLL(built)
