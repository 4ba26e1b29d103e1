"""A card that runs our kernels, none of which reads a value on the host, and so can replay graphs."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

from tutti_runtime.backends.cuda import CudaBackend
from tutti_runtime.backends.cuda.triton_ops import FusedBackend
from tutti_runtime.backends.graphs import Graphs


class CudaGraphs(Graphs):
    """Graphs update the random generator's tensors, and only inference mode may do so whoever made them."""

    def new_graph(self) -> Any:
        return self.module.CUDAGraph()

    @contextlib.contextmanager
    def capturing(self, graph: Any) -> Iterator[None]:
        # `torch.cuda.graph` would first wait for the whole card and empty its caches, under other threads.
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


class TunedCudaBackend(FusedBackend, CudaBackend):
    def new_graphs(self) -> Graphs:
        return CudaGraphs(self.module, self.device)

    def summary(self) -> str:
        return f"{super().summary()}, Triton kernels, {'graphs' if self.graphs else 'eager'}"
