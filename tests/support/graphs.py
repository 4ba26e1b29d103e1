"""Graph replay on the CPU. The replayer is the real one; only the graph under it is a stand-in."""

import contextlib
import types

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from tutti.settings import ComputeSettings
from tutti_runtime.backends.accelerator import Accelerator
from tutti_runtime.backends.base import Backend
from tutti_runtime.backends.graphs import Graphs

ATEN = torch.ops.aten
# Each of these hands a value to the host, gives a shape that depends on values, or uploads a host tensor.
HOST_OPERATORS = {ATEN._local_scalar_dense, ATEN.item, ATEN.is_nonzero, ATEN.equal, ATEN.nonzero}
HOST_OPERATORS |= {ATEN.masked_select, ATEN._unique2, ATEN.lift_fresh, ATEN.lift_fresh_copy}
HOST_METHODS = {
    "item",
    "tolist",
    "numpy",
    "cpu",
    "__bool__",
    "__int__",
    "__float__",
    "__index__",
    "__array__",
}


class HostReadError(Exception):
    pass


class NoHostMethods(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        name = getattr(function, "__name__", "")
        indices = args[1] if name in ("__getitem__", "__setitem__") else ()
        indices = indices if isinstance(indices, tuple) else (indices,)
        if name in HOST_METHODS or any(getattr(index, "dtype", None) == torch.bool for index in indices):
            raise HostReadError(name)
        return function(*args, **(kwargs or {}))


def _tensors(tree):
    return [x for x in tree_leaves(tree) if isinstance(x, torch.Tensor)]


def _address(tensor):
    return tensor.untyped_storage().data_ptr()


class RecordedGraph(TorchDispatchMode):
    """As a card's graph does, it replays operators on the very memory that they were recorded with."""

    def __init__(self):
        super().__init__()
        self._steps = []
        self._made = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator.overloadpacket in HOST_OPERATORS:
            raise HostReadError(str(operator))
        kwargs = kwargs or {}
        result = operator(*args, **kwargs)
        given = set(map(_address, _tensors((args, kwargs))))
        made = [(n, x) for n, x in enumerate(_tensors(result)) if _address(x) not in given]
        self._made += [x for _, x in made]
        if made or operator._schema.is_mutable:
            self._steps.append((operator, args, kwargs, made))
        return result

    @contextlib.contextmanager
    def capturing(self):
        with NoHostMethods(), self:
            yield
        self.spoil()

    def spoil(self):
        """What another graph in the same pool may do to this one's memory."""
        with torch.inference_mode():
            for tensor in self._made:
                tensor.untyped_storage().fill_(255)

    def replay(self):
        for operator, args, kwargs, made in self._steps:
            results = _tensors(operator(*args, **kwargs))
            for number, tensor in made:
                tensor.copy_(results[number])


class RecordedGraphs(Graphs):
    def __init__(self):
        module = types.SimpleNamespace(graph_pool_handle=object, Stream=lambda device: None)
        super().__init__(module, torch.device("cpu"))
        self.count = self.replays = 0
        self._last = None

    def new_graph(self):
        self.count += 1
        return RecordedGraph()

    def capturing(self, graph):
        return graph.capturing()

    def replay(self, graph, arguments):
        if self._last not in (None, graph):
            self._last.spoil()
        self._last = graph
        self.replays += 1
        graph.replay()


class ReplayingBackend(Backend):
    """Does what a card's back end does: pads to buckets, records each shape once, and replays that."""

    fixed_shapes = is_asynchronous = True
    capture = Accelerator.capture

    def __init__(self, **settings):
        super().__init__("cpu", ComputeSettings(**settings))
        self.graphs = None if self.settings.enforce_eager else RecordedGraphs()

    def bucket(self, size):
        return max(4, 1 << (size - 1).bit_length())

    table_width = bucket
