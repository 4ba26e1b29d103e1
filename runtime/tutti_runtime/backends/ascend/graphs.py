"""Graph replay on both chips."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from tutti_runtime.backends.ascend.base import AscendPlan
from tutti_runtime.backends.base import Layout
from tutti_runtime.backends.graphs import Graphs


@dataclass(frozen=True)
class _Task:
    handle: Any
    event: Any
    arguments: dict[str, Any]


@dataclass(frozen=True)
class _Graph:
    recorded: Any
    tasks: list[_Task] = field(default_factory=list)


class DecodeGraphs(Graphs):
    """The 310P's graphs. Its decode attention reads the lengths on the device, so a plain replay is enough.

    Nothing else is recorded: the chip's layouts put convolutions on a path that cannot be captured.
    """

    # Each graph takes some of the chip's few streams. The vendor's guides record up to five.
    limit = 5

    def __init__(self, ops: Any, device: torch.device) -> None:
        super().__init__(ops.npu, device)

    def new_graph(self) -> Any:
        return self.module.NPUGraph()

    def capturing(self, graph: Any) -> contextlib.AbstractContextManager[Any]:
        return _capturing(self, graph)

    def call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        plan = _find_plan(arguments)
        return super().call(function, *arguments) if plan and not plan.chunks else function(*arguments)


class AscendGraphs(Graphs):
    """The 910's graphs. Its attention takes the sequences' lengths from the host, and a graph freezes those.

    So each attention call of a decode step is recorded as a task behind an event, and is issued again with
    the new lengths, from a second stream, while the graph runs the layers before it. torch_npu can do this
    by itself, but with one such stream for all devices, which rules out a split model.
    """

    def __init__(self, ops: Any, device: torch.device, block_size: int) -> None:
        super().__init__(ops.npu, device)
        self._ops, self._device, self._block_size = ops, device, block_size
        self._updates = self.module.Stream(device)
        # The size of the KV cache that was created last, which is the engine's.
        self.cache_blocks = 0
        # The layout of the current call, if its arguments include a plan, and the graph being recorded.
        self._layout: Layout | None = None
        self._graph: _Graph | None = None
        self._workspace: Tensor | None = None

    def new_graph(self) -> _Graph:
        return _Graph(self.module.NPUGraph())

    @contextlib.contextmanager
    def capturing(self, graph: _Graph) -> Iterator[None]:
        self._graph = graph
        try:
            with _capturing(self, graph.recorded):
                yield
        finally:
            self._graph = None

    def call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        plan = _find_plan(arguments)
        with self.lock:
            if self._recording:
                return function(*arguments)
            if plan and not self._is_one_call(plan):
                return function(*arguments)
            self._layout = plan.layout if plan else None
            return super().call(function, *arguments)

    def _is_one_call(self, plan: AscendPlan) -> bool:
        """Only a decode step whose attention need not be split has the same tasks each time."""
        blocks = sum(-(-total // self._block_size) for total in plan.layout.total)
        return not plan.chunks and blocks <= self.cache_blocks

    def updates_lengths(self, plan: AscendPlan) -> bool:
        """Whether this plan is being recorded as an argument, so that its lengths change on replay."""
        return self._graph is not None and plan.layout is self._layout

    def attend(self, **arguments: Any) -> Tensor:
        assert self._graph is not None
        module, query = self.module, arguments["query"]
        needed = self._ops._npu_fused_infer_attention_score_get_max_workspace(**arguments)
        if self._workspace is None or self._workspace.numel() < needed.numel():
            self._workspace = needed
        out = torch.empty_like(query)
        arguments |= {"workspace": self._workspace, "out": [out, query.new_empty(1)]}
        event = module.ExternalEvent()
        event.wait(self.stream)
        event.reset(self.stream)
        module.graph_task_group_begin(self.stream)
        self._ops.npu_fused_infer_attention_score.out(**arguments)
        self._graph.tasks.append(_Task(module.graph_task_group_end(self.stream), event, arguments))
        return out

    def replay(self, graph: _Graph, arguments: tuple[Any, ...]) -> None:
        module = self.module
        if not graph.tasks:
            graph.recorded.replay()
            return
        assert self._layout is not None
        lengths = {"actual_seq_lengths_kv": self._layout.total}
        # A task must not change under the last replay, nor its event be set before that one has reset it.
        module.current_stream(self._device).synchronize()
        graph.recorded.replay()
        with module.stream(self._updates):
            for task in graph.tasks:
                module.graph_task_update_begin(self._updates, task.handle)
                self._ops.npu_fused_infer_attention_score.out(**task.arguments | lengths)
                module.graph_task_update_end(self._updates)
                task.event.record(self._updates)


def _capturing(graphs: Graphs, graph: Any) -> contextlib.AbstractContextManager[Any]:
    # Other threads go on encoding media meanwhile.
    options = {"pool": graphs.pool, "stream": graphs.stream, "capture_error_mode": "thread_local"}
    capture: contextlib.AbstractContextManager[Any] = graphs.module.graph(graph, **options)
    return capture


def _find_plan(tree: Any) -> AscendPlan | None:
    if isinstance(tree, dict | tuple | list):
        branches = tree.values() if isinstance(tree, dict) else tree
        return next(filter(None, map(_find_plan, branches)), None)
    return tree if isinstance(tree, AscendPlan) else None
