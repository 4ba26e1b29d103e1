"""A thinker on vLLM beside a native one, and what each answers."""

import collections
import contextlib
import json

import grpc
import psutil
import pytest
import torch

from tests.support.processes import ServerProcess, StageProcess, wait_for
from tutti.v1.thinker_pb2 import ThinkRequest
from tutti.v1.thinker_pb2_grpc import ThinkerServiceStub
from tutti_runtime.stage.frames import from_wire

# `plain_cpu` has no kernels but those of PyTorch.
PLAIN = {"compilation_config": {"custom_ops": ["none"]}, "use_fp64_gumbel": True, "block_size": 16}


def on_vllm(cache_bytes=8 << 20, prefix="--", **arguments):
    flags = {
        "engine": "vllm",
        "engine-args": json.dumps(PLAIN | arguments),
        "kv-cache-memory-bytes": cache_bytes,
    }
    return [word for name, value in flags.items() for word in (prefix + name, value)]


def vllm_processes(process):
    children = psutil.Process(process.popen.pid).children(recursive=True)
    return [child for child in children if child.name().startswith("VLLM::")]


def wait_until_gone(processes):
    def runs(process):
        with contextlib.suppress(psutil.NoSuchProcess):
            return process.status() != psutil.STATUS_ZOMBIE

    assert processes
    wait_for(lambda: not any(map(runs, processes)), 30)


class ThinkerPair(contextlib.ExitStack):
    """`tutti serve` on vLLM, and a gateway that puts a native thinker before the same talker and code2wav."""

    def __init__(self, model, both, only_vllm):
        super().__init__()
        self._model, self._both, self._only_vllm = model, both, only_vllm

    def __enter__(self):
        with contextlib.ExitStack() as stack:
            flags = [*self._both, *self._only_vllm, "--image-model", "none"]
            self.server = stack.enter_context(ServerProcess("serve", self._model, *flags))
            native = stack.enter_context(StageProcess("thinker", "--model", self._model, *self._both))
            stages = {role: stage.address for role, stage in self.server.ready().stages().items()}
            self.vllm, self.native = stages["thinker"], native.ready().address
            chain = [x for role, at in (stages | {"thinker": self.native}).items() for x in (f"--{role}", at)]
            self.native_server = stack.enter_context(ServerProcess("gateway", *chain)).ready()
            self.push(stack.pop_all())
        return self

    def __exit__(self, *details):
        print(self.server.log)  # Only it says why an engine died, and pytest shows it with a failure.
        workers = vllm_processes(self.server)
        super().__exit__(*details)
        wait_until_gone(workers)

    def agree(self, **start):
        """Checks that both thinkers answer alike, and gives vLLM's answer."""
        answer = think(self.vllm, **start)
        assert_same(answer, think(self.native, **start))
        return answer


def think(address, **start):
    """The answer, as lists of messages by kind."""
    answer = collections.defaultdict(list)
    with grpc.insecure_channel(address) as channel:
        for message in ThinkerServiceStub(channel).Think(iter([ThinkRequest(start=start)]), timeout=300):
            answer[message.WhichOneof("kind")].append(getattr(message, message.WhichOneof("kind")))
    return answer


def tokens(answer):
    return [delta.token_id for delta in answer["delta"]]


def text(answer):
    return "".join(delta.text for delta in answer["delta"])


def rows(answer):
    """Each of the frames' tensors, whole."""
    names = answer["frame"][0].tensors if answer["frame"] else ()
    return {name: torch.cat([from_wire(frame.tensors[name]) for frame in answer["frame"]]) for name in names}


def assert_same(answer, expected):
    def exact(one):
        deltas = [
            (d.token_id, d.text, d.reasoning, d.tool_calls, d.HasField("logprob")) for d in one["delta"]
        ]
        (done,), spoken = one["done"], "".join(frame.text for frame in one["frame"])
        return one["accepted"], one["notice"], deltas, spoken, done.finish_reason, done.tokens

    def logprobs(one):
        return [entry.logprob for delta in one["delta"] for entry in (delta.logprob, *delta.top_logprobs)]

    assert exact(answer) == exact(expected)
    assert logprobs(answer) == pytest.approx(logprobs(expected), abs=5e-4)
    torch.testing.assert_close(rows(answer), rows(expected), atol=2e-4, rtol=0)
