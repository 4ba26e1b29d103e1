"""Recording a function's device work once for each shape of its arguments, and replaying it."""

import contextlib
import dataclasses
import gc
import itertools
import logging
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterator
from typing import Any, TypeVar

import torch
from torch import Tensor

from tutti.errors import SetupError

logger = logging.getLogger(__name__)

Leaf = TypeVar("Leaf")


class RecordingError(SetupError):
    """A step could not be captured. Unlike other setup errors, this is a fault and not a refusal."""


@dataclasses.dataclass(frozen=True)
class _Recording:
    graph: Any
    inputs: list[Tensor]
    outputs: Any


class Graphs(ABC):
    """All the graphs of one device. They share a memory pool, so only one runs at a time."""

    # Graphs per function. Further shapes run eagerly: replacing old graphs could mean recording for ever.
    limit = 64

    def __init__(self, module: Any, device: torch.device) -> None:
        """`module` is `torch.cuda`, or a module with the same API."""
        self.module = module
        self.pool = module.graph_pool_handle()
        self.stream = module.Stream(device)
        self.lock = threading.RLock()
        # Graphs are never freed, because a pool cannot be used again after its last graph is freed.
        self.recordings: dict[Callable[..., Any], dict[Hashable, _Recording]] = {}
        self._buffers: dict[Hashable, Tensor] = {}
        self._recording = False

    @abstractmethod
    def new_graph(self) -> Any: ...

    @abstractmethod
    def capturing(self, graph: Any) -> contextlib.AbstractContextManager[Any]:
        """Records this thread's work into `graph`, on `self.stream` and in `self.pool`."""

    def replay(self, graph: Any, arguments: tuple[Any, ...]) -> None:
        """`arguments` are this call's own, for a device that needs their host values at each replay."""
        graph.replay()

    def call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        tensors: list[Tensor] = []
        key = torch.is_inference_mode_enabled(), _signature(arguments, tensors)
        with self.lock:
            known = self.recordings.setdefault(function, {})
            if self._recording or (key not in known and len(known) >= self.limit):
                return function(*arguments)
            if key not in known:
                result, known[key] = self._record(function, arguments)
                if len(known) == self.limit:
                    logger.info("%d graphs are recorded; further shapes run without one", self.limit)
                return result
            recording = known[key]
            _fill(recording.inputs, tensors)
            self.replay(recording.graph, arguments)
            # The next replay of any graph may overwrite the outputs.
            return map_tensors(torch.clone, recording.outputs)

    def _record(self, function: Callable[..., Any], arguments: tuple[Any, ...]) -> tuple[Any, _Recording]:
        static = self._buffers_like(arguments, "inputs")
        _fill(_tensors(static), _tensors(arguments))
        self._recording = True
        try:
            # Run it first: capture computes nothing, and cannot compile kernels or set up libraries.
            result = map_tensors(torch.clone, function(*static))
            graph, outputs = self.new_graph(), self._buffers_like(result, "outputs")
            try:
                with _gc_disabled(), self.capturing(graph):
                    _fill(_tensors(outputs), _tensors(function(*static)))
            except RuntimeError as error:
                raise RecordingError(
                    f"A step cannot be recorded as a graph ({error}). Start the stage with --enforce-eager."
                ) from error
        finally:
            self._recording = False
        return result, _Recording(graph, _tensors(static), outputs)

    def _buffers_like(self, tree: Any, side: str) -> Any:
        """All graphs share the buffers, since a vocoder's state for each shape would take gigabytes."""
        numbers = itertools.count()

        def buffer(like: Tensor) -> Tensor:
            key = side, next(numbers), like.dtype, torch.is_inference_mode_enabled()
            if key not in self._buffers or len(self._buffers[key]) < like.numel():
                self._buffers[key] = like.new_empty(like.numel())  # Earlier graphs keep the smaller one.
            return self._buffers[key][: like.numel()].view(like.shape)

        return map_tensors(buffer, tree)


@contextlib.contextmanager
def _gc_disabled() -> Iterator[None]:
    """The collector might free an old graph, and destroying one ends the recording of another."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _fill(buffers: list[Tensor], tensors: list[Tensor]) -> None:
    for buffer, tensor in zip(buffers, tensors, strict=True):
        buffer.copy_(tensor)


def _tensors(tree: Any) -> list[Tensor]:
    found: list[Tensor] = []
    _signature(tree, found)
    return found


def map_tensors(change: Callable[[Tensor], Tensor], tree: Any) -> Any:
    """A copy of nested tuples, lists, dicts and dataclasses, with each tensor changed."""
    return map_leaves(change, tree, Tensor)


def map_leaves(change: Callable[[Leaf], object], tree: Any, kind: type[Leaf]) -> Any:
    if isinstance(tree, kind):
        return change(tree)
    if isinstance(tree, dict):
        return {name: map_leaves(change, value, kind) for name, value in tree.items()}
    if isinstance(tree, tuple | list):
        return getattr(tree, "_make", type(tree))(map_leaves(change, value, kind) for value in tree)
    if dataclasses.is_dataclass(tree) and not isinstance(tree, type):
        return dataclasses.replace(tree, **map_leaves(change, _compared_fields(tree), kind))
    return tree


def _signature(tree: Any, tensors: list[Tensor]) -> Hashable:
    """What a graph freezes of `tree`: shapes, dtypes and host values. Its tensors are added to `tensors`."""
    if isinstance(tree, Tensor):
        tensors.append(tree)
        return tree.shape, tree.dtype
    if isinstance(tree, dict):
        return tuple((name, _signature(value, tensors)) for name, value in tree.items())
    if isinstance(tree, tuple | list):
        return tuple(_signature(value, tensors) for value in tree)
    if dataclasses.is_dataclass(tree) and not isinstance(tree, type):
        return _signature(_compared_fields(tree), tensors)
    value: Hashable = tree
    return value


def _compared_fields(record: Any) -> dict[str, Any]:
    """A field with `compare=False` is a host value that `Graphs.replay` deals with."""
    return {field.name: getattr(record, field.name) for field in dataclasses.fields(record) if field.compare}
