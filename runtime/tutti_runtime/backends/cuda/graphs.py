"""Capture and replay of CUDA graphs."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

from tutti_runtime.backends.graphs import Graphs


class CudaGraphs(Graphs):
    """Graphs update the random generator's tensors, which may need inference mode to be written."""

    # Eight batch sizes, four context lengths and three kinds of sampling, with some to spare.
    limit = 128

    def new_graph(self) -> Any:
        return self.module.CUDAGraph()

    @contextlib.contextmanager
    def capturing(self, graph: Any) -> Iterator[None]:
        # `torch.cuda.graph` would synchronize the whole card and empty its caches, stalling other threads.
        with self.module.stream(self.stream):
            with torch.inference_mode():
                graph.capture_begin(self.pool, capture_error_mode="thread_local")
            try:
                yield
            finally:
                graph.capture_end()

    @torch.inference_mode()
    def replay(self, graph: Any, arguments: tuple[Any, ...]) -> None:
        graph.replay()
