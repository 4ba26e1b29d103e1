"""A decode step must be fit to record as a graph: no host read, and nothing frozen in but its shapes."""

import pytest
import torch

from tests.support.engines import LocalThinker, assert_same, reference_reply, run_to_rest
from tests.support.golden import CASE, CASES, DATA, MINIMIND, VARIANTS, thinker_rows
from tests.support.graphs import HostReadError, ReplayingBackend
from tests.support.qwen import KINDS, tiny
from tests.support.talkers import QWEN2_5, QWEN3, STEPS, LocalTalker, assert_as_the_reference, case
from tests.support.tiny import random_prompt, save_tiny
from tutti import catalogue, tensors
from tutti.errors import SetupError, TuttiError
from tutti.settings import ComputeSettings
from tutti.v1.stage_pb2 import Sampling
from tutti.v1.talker_pb2 import TalkStart
from tutti_runtime.backends.base import Backend
from tutti_runtime.engine.core import Engine
from tutti_runtime.engine.model_runner import ModelRunner
from tutti_runtime.engine.scheduler import Span
from tutti_runtime.engine.step_sampler import StepSampler
from tutti_runtime.stage.frames import from_wire
from tutti_talker.families.minimind_o.talker import MiniMindSpeechRequest, Network


@pytest.mark.parametrize("model_type", ["llama", "qwen2", "qwen3"])
def test_replay_with_new_inputs_equals_the_reference(tmp_path, model_type):
    model, backend = save_tiny(tmp_path, model_type), ReplayingBackend()
    thinker = LocalThinker(tmp_path, backend)
    jobs = [(random_prompt(length, length), count) for length, count in [(3, 30), (17, 9), (50, 20)]]
    replies = thinker.run(*(thinker.reply(prompt, max_tokens=count) for prompt, count in jobs))
    for reply, job in zip(replies, jobs, strict=True):
        assert_same(reply, reference_reply(model, *job))
    assert (backend.graphs.count, backend.graphs.replays) == (2, 27)


@pytest.mark.parametrize("kind", KINDS)
def test_qwen_thinkers_replay(kind):
    backend, prompt = ReplayingBackend(), random_prompt(20)
    replayed, eager = (
        LocalThinker(tiny(kind), b).answer(prompt, max_tokens=9, ignore_eos=True) for b in (backend, None)
    )
    assert_same(replayed, (eager.tokens, torch.stack(eager.logits)))
    assert backend.graphs.replays > backend.graphs.count


@pytest.mark.parametrize("variant", VARIANTS)
def test_minimind_thinker_replays(variant):
    backend, expected = ReplayingBackend(), CASES[variant]["text"]
    assert LocalThinker(DATA / variant, backend).answer(expected["prompt_ids"]).tokens == expected["text_ids"]
    assert backend.graphs.replays > backend.graphs.count


@pytest.mark.parametrize("variant", VARIANTS)
def test_minimind_talker_replays(variant):
    backend = ReplayingBackend()
    network = Network(catalogue.resolve(str(DATA / variant)), backend)
    speech = MiniMindSpeechRequest(TalkStart(sampling=Sampling(temperature=0)), network, 512)
    speech.receive(thinker_rows(variant))
    run_to_rest(Engine(network, backend), speech)
    frames = [message.frame.tensors["mimi.codes"] for message in speech.outbox if message.HasField("frame")]
    assert [tensors.decode(frame)[0].tolist() for frame in frames] == CASES[variant]["text"]["frames"]
    assert backend.graphs.replays > backend.graphs.count


@pytest.mark.parametrize("kind", [QWEN2_5, QWEN3])
def test_qwen_talkers_replay(kind):
    backend = ReplayingBackend()
    talker, cases = LocalTalker(kind, backend), [case(kind), case(kind, voice="chelsie", tokens=12)]
    *greedy, drawn = talker.run(*map(talker.speech, cases), talker.speech(cases[0], temperature=1, seed=3))
    for speech, expected in zip(greedy, cases, strict=True):
        assert_as_the_reference(speech, expected)
    assert drawn.codes == LocalTalker(kind).say(cases[0], temperature=1, seed=3).codes
    assert backend.graphs.count <= 3
    # After the prefill, Qwen3-Omni's code predictor has a graph of its own.
    assert backend.graphs.count + backend.graphs.replays == STEPS - 1 + (kind == QWEN3)


@pytest.mark.parametrize("name", ["dense", "moe", *KINDS])
def test_no_host_tensor_is_used_in_a_thinkers_forward_pass(name):
    """On the meta device, as on an accelerator, an operation that mixes in a host tensor fails."""
    backend = Backend("meta", ComputeSettings(dtype="bfloat16", max_model_len=64))
    thinker = LocalThinker(tiny(name) if name in KINDS else DATA / name, backend)
    assert_runs_on_device(thinker.family, thinker.reply([5]), backend)


@pytest.mark.parametrize("variant", VARIANTS)
def test_no_host_tensor_is_used_in_minimind_talkers_forward_pass(variant):
    backend = Backend("meta", ComputeSettings(dtype="bfloat16", max_model_len=64))
    network = Network(catalogue.resolve(str(DATA / variant)), backend)
    speech = MiniMindSpeechRequest(TalkStart(), network, 64)
    speech.receive(thinker_rows(variant))
    assert_runs_on_device(network, speech, backend)


class NoHostTensors(torch.utils._python_dispatch.TorchDispatchMode):
    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        found = [x for x in torch.utils._pytree.tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
        assert all(x.is_meta for x in found), operator
        return operator(*args, **(kwargs or {}))


def assert_runs_on_device(model, request, backend):
    def capture(step):
        def checked(*arguments):
            with NoHostTensors():
                return step(*arguments)

        return checked

    backend.capture, request.blocks = capture, [1]
    runner = ModelRunner(model, backend, 2, StepSampler(model, backend))
    assert runner.launch([Span(request, 0, 1)], [request.draws()]).logits.is_meta


@pytest.mark.parametrize(
    "read",
    [
        lambda x: x.sum().item(),
        lambda x: x.tolist(),
        lambda x: x.cpu(),
        lambda x: bool(x.any()),
        lambda x: x[x > 0],
        lambda x: x.nonzero(),
        lambda x: x + torch.tensor([1.0]),
    ],
)
def test_the_check_fails_a_step_that_reads_the_host(read):
    class Leaky(ReplayingBackend):
        def swiglu(self, gate_up):
            read(gate_up)
            return super().swiglu(gate_up)

    with pytest.raises(HostReadError):
        LocalThinker(MINIMIND, Leaky()).answer(CASE["prompt_ids"])


def test_enforce_eager_records_nothing():
    backend = ReplayingBackend(enforce_eager=True)
    assert LocalThinker(MINIMIND, backend).answer(CASE["prompt_ids"]).tokens == CASE["text_ids"]
    assert not backend.graphs


def test_the_context_shrinks_to_a_small_cache_unless_it_was_asked_for():
    assert 16 <= LocalThinker(MINIMIND, kv_cache_memory_bytes=50_000).engine.max_model_len < 100
    with pytest.raises(SetupError, match="Lower --max-model-len"):
        LocalThinker(MINIMIND, kv_cache_memory_bytes=50_000, max_model_len=100)
    with pytest.raises(SetupError, match="the model reads 512"):
        LocalThinker(MINIMIND, max_model_len=513)


@pytest.mark.parametrize("kind", KINDS)
def test_a_split_thinker_replays_on_each_device_and_gives_the_same(kind):
    split = ReplayingBackend(max_num_batched_tokens=16)
    split.further_parts = [ReplayingBackend()]
    prompt, results = random_prompt(20), []
    for backend in (split, None):
        thinker = LocalThinker(tiny(kind), backend)
        states = thinker.family.states_name
        reply = thinker.answer(prompt, max_tokens=6, frames={"tensors": [states]} if states else None)
        rows = [from_wire(frame.tensors[states]) for frame in reply.messages("frame")]
        results.append((torch.stack(reply.logits), torch.cat(rows) if states else None))
    torch.testing.assert_close(*results, atol=2e-4, rtol=0)
    assert all(part.graphs.replays > part.graphs.count > 0 for part in split.parts)


def test_more_devices_than_layers_are_refused():
    backend = ReplayingBackend()
    backend.further_parts = [ReplayingBackend() for _ in range(20)]
    with pytest.raises(SetupError, match="at most that many devices"):
        LocalThinker(MINIMIND, backend)


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
@pytest.mark.parametrize("temperature", [0, 1])
def test_logits_that_overflow_fail_only_their_own_request(value, temperature):
    thinker = LocalThinker(MINIMIND)
    head, engine = thinker.family.head, thinker.engine
    bad, good = thinker.reply([5, 6], temperature=temperature, top_p=0.9), thinker.reply(CASE["prompt_ids"])
    thinker.family.head = lambda hidden: head(hidden).index_put_(
        tuple(torch.tensor([[0], [0], [7]])), torch.tensor(value)
    )
    engine.add(bad)
    engine.add(good)
    engine.run(engine.schedule())
    with pytest.raises(TuttiError, match="overflowed float32"):
        engine.settle(bad)
    engine.remove(bad)
    engine.settle(good)
    assert (bad.tokens, good.tokens) == ([], CASE["text_ids"][:1])
