"""The replayer, over graphs that rerun their operators on the memory that they were recorded with."""

import dataclasses
import gc
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from tests.support.graphs import RecordedGraphs, ReplayingBackend
from tutti.errors import SetupError


@dataclasses.dataclass(frozen=True)
class Extra:
    shift: torch.Tensor
    power: int
    note: list = dataclasses.field(compare=False, default_factory=list)


def step(inputs, extra):
    return {"sum": sum(inputs.values()) ** extra.power + extra.shift}, None


def arguments(rows=2, names="ab", power=1, dtype=torch.float32):
    inputs = {name: torch.randn(rows, dtype=dtype) for name in names}
    return inputs, Extra(torch.randn(1), power, [object()])


def test_each_shape_dtype_name_and_host_value_has_a_graph_and_results_stay_valid():
    backend = ReplayingBackend()
    kinds = [{}, {"rows": 3}, {"names": "ac"}, {"power": 2}, {"dtype": torch.float64}]
    calls = [arguments(**kind) for kind in kinds * 3]
    results = [backend.capture(step)(*call) for call in calls]
    torch.testing.assert_close(results, [step(*call) for call in calls], rtol=0, atol=0)
    assert (backend.graphs.count, backend.graphs.replays) == (5, 10)


def test_smaller_shapes_take_no_memory_of_their_own():
    graphs = RecordedGraphs()
    for rows in (9, 5, 2) * 2:
        x = torch.randn(rows, 3).T
        assert torch.equal(graphs.call(torch.neg, x), -x)
    held = [x for each in graphs.recordings[torch.neg].values() for x in (*each.inputs, each.outputs)]
    assert (len(held), len({x.data_ptr() for x in held})) == (6, 2)


def test_no_garbage_is_collected_during_a_recording():
    enabled = []
    RecordedGraphs().call(lambda x: enabled.append(gc.isenabled()), torch.ones(1))
    assert (enabled, gc.isenabled()) == ([True, False], True)


def test_a_replay_does_not_run_the_function():
    factor = [2]
    scaled = ReplayingBackend().capture(lambda x: x * factor[0])
    scaled(torch.ones(1))
    factor[0] = 100
    assert scaled(torch.tensor([3.0])) == 6


def test_a_replay_gets_this_calls_host_values():
    class Updating(RecordedGraphs):
        def replay(self, graph, given):
            told.append(given[1].note)
            super().replay(graph, given)

    graphs, told, calls = Updating(), [], [arguments() for _ in range(3)]
    for call in calls:
        graphs.call(step, *call)
    assert told == [extra.note for _, extra in calls[1:]]


def test_shapes_past_the_limit_run_eagerly():
    graphs = RecordedGraphs()
    graphs.limit = 2
    for rows in (1, 2, 3, 4) * 2:
        call = arguments(rows)
        torch.testing.assert_close(graphs.call(step, *call), step(*call))
    assert (graphs.count, graphs.replays) == (2, 2)


def test_a_captured_function_inside_another_is_part_of_its_graph():
    backend = ReplayingBackend()
    inner = backend.capture(lambda x: x + 1)
    outer = backend.capture(lambda x: inner(x) * 2)
    assert [float(outer(torch.full((1,), n))) for n in (1.0, 2.0, 3.0)] == [4, 6, 8]
    assert backend.graphs.count == 1


def test_threads_in_and_out_of_inference_mode_share_the_graphs():
    captured = ReplayingBackend().capture(step)

    def agrees(number):
        with torch.inference_mode(number % 2 == 0):
            call = arguments(1 + number % 3)
            return torch.equal(captured(*call)[0]["sum"], step(*call)[0]["sum"])

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(agrees, range(200)))


def test_a_failed_recording_names_the_remedy_and_leaves_no_graph():
    class Refusing(RecordedGraphs):
        def capturing(self, graph):
            if self.count == 1:
                raise RuntimeError("not permitted while capturing")
            return super().capturing(graph)

    graphs, call = Refusing(), arguments()
    with pytest.raises(SetupError, match=r"not permitted.*--enforce-eager"):
        graphs.call(step, *call)
    for _ in range(2):
        torch.testing.assert_close(graphs.call(step, *call), step(*call))
    assert graphs.replays == 1
