"""What is drawn inside a step's graph must be what the CPU's sampler draws after the step."""

import types

import pytest
import torch

from tests.support.engines import LocalThinker
from tests.support.golden import MINIMIND
from tests.support.graphs import ReplayingBackend
from tests.support.qwen import tiny
from tests.support.talkers import QWEN3, LocalTalker, case
from tests.support.tiny import random_prompt
from tutti import seeds
from tutti_runtime.backends.bundle import Bundle
from tutti_runtime.engine import device_sampler
from tutti_runtime.engine.sample_spec import Noise, SampleSpec
from tutti_runtime.engine.sampler import NEUTRAL
from tutti_runtime.engine.step_sampler import StepSampler
from tutti_runtime.stage.frames import from_wire

SAMPLINGS = [
    {"temperature": 0},
    {"temperature": 0, "repetition_penalty": 3, "logit_bias": {9: 2}},
    {"temperature": 1.5, "top_k": 5, "top_p": 0.9, "repetition_penalty": 1.3},
    {"temperature": 2, "top_p": 0.99, "presence_penalty": 1},
    {"temperature": 1, "min_p": 0.1, "frequency_penalty": -1, "min_tokens": 4},
]


@pytest.fixture(params=[1024, 8], ids=["a nucleus that fits", "a nucleus that is too wide"])
def candidates(request, monkeypatch):
    """Checks afterwards that rows were sampled again on the host if, and only if, they had to be."""
    least_kept, sample, again = device_sampler._least_kept, StepSampler._sample, []

    def narrowed(probs, top_k, top_p, count):
        return least_kept(probs, top_k, top_p, request.param if count == 1024 else count)

    def counted(self, specs, logits):
        again.extend(specs if self._backend.is_asynchronous else ())
        return sample(self, specs, logits)

    monkeypatch.setattr(device_sampler, "_least_kept", narrowed)
    monkeypatch.setattr(StepSampler, "_sample", counted)
    yield
    assert bool(again) == (request.param == 8)


def test_a_mixed_batch_gives_the_cpus_tokens_and_states(candidates):
    def run(backend):
        thinker = LocalThinker(tiny(QWEN3), backend)
        name = thinker.family.states_name
        options = [{"seed": n, **each} for n, each in enumerate(SAMPLINGS)]
        options.append({"seed": 9, "temperature": 1, "form": {"output_format": {"regex": "[a-f]{4,30}"}}})
        replies = thinker.run(
            *(
                thinker.reply(random_prompt(4 + n, n), frames={"tensors": [name]}, max_tokens=6 + n, **each)
                for n, each in enumerate(options)
            )
        )
        states = [from_wire(frame.tensors[name]) for reply in replies for frame in reply.messages("frame")]
        return [reply.tokens for reply in replies], torch.cat(states)

    (tokens, states), (expected, expected_states) = run(ReplayingBackend()), run(None)
    assert tokens == expected
    torch.testing.assert_close(states, expected_states, atol=2e-4, rtol=0)


def test_the_code_predictor_in_the_graph_gives_the_cpus_codes(candidates):
    def run(backend):
        talker, options = LocalTalker(QWEN3, backend), [{"temperature": 0}, {"temperature": 1, "seed": 3}]
        return [speech.codes for speech in talker.run(*(talker.speech(case(QWEN3), **x) for x in options))]

    assert run(ReplayingBackend()) == run(None)


def test_the_draws_of_a_full_batch_of_eight_codebooks_are_a_small_upload():
    decoder = types.SimpleNamespace(config=types.SimpleNamespace(hidden=8))
    model = types.SimpleNamespace(decoder=decoder, head=lambda hidden: torch.zeros(1, 8, 2112))
    specs = [[SampleSpec(NEUTRAL, Noise(0, "talker", 0))] * 8] * 64
    draws = StepSampler(model, ReplayingBackend()).draws(specs, is_decode=True)
    assert Bundle.of(draws, torch.device("cpu")).data.nbytes < 2 << 20


def test_a_steps_noise_is_made_while_the_step_before_it_runs(monkeypatch):
    thinker, events = LocalThinker(MINIMIND, ReplayingBackend()), []
    generator, read = seeds.generator, thinker.engine._runner.read
    reply = thinker.reply([5, 6], temperature=1, max_tokens=3, ignore_eos=True)
    monkeypatch.setattr(seeds, "generator", lambda *key: events.append(key[2]) or generator(*key))
    thinker.engine._runner.read = lambda *arguments: events.append("read") or read(*arguments)
    thinker.run(reply)
    assert events == [0, 1, "read", 2, "read", 3, "read"]
