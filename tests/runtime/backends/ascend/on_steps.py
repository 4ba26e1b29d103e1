"""A decode step is one upload, one graph and one read. test_simulated.py runs this file on the chip."""

import pytest
from torch_npu import chip

from benchmarks.gpu.transfers import Transfers
from tests.support import golden, talkers
from tests.support.engines import LocalThinker
from tests.support.qwen import tiny
from tests.support.tiny import random_prompt
from tutti import catalogue
from tutti.settings import StageSettings
from tutti.v1.talker_pb2 import TalkStart
from tutti_runtime.backends import select_backend
from tutti_runtime.engine.core import Engine
from tutti_talker.families.minimind_o import talker

SAMPLINGS = [
    {"temperature": 0},
    {"temperature": 0.8, "top_k": 20, "top_p": 0.9, "repetition_penalty": 1.1},
    {"temperature": 1, "min_p": 0.05, "frequency_penalty": 0.5, "min_tokens": 20},
]


@pytest.fixture
def backend():
    settings = {"max_num_seqs": 4, "kv_cache_memory_bytes": 4 << 20, "dtype": "float16"}
    return select_backend(StageSettings(device=f"ascend{chip.NAME}", threads=1, **settings))


def assert_one_of_each(engine, requests):
    def step():
        spans = engine.schedule()
        engine.run(spans)
        for span in spans:
            engine.settle(span.sequence)
        return [len(span) for span in spans]

    for request in requests:
        engine.add(request)
    while step() != [1] * len(requests):  # The first decode step records the graph.
        assert not any(request.finished for request in requests)
    replays, sent = chip.calls["replay"], [len(request.outbox) for request in requests]
    with Transfers() as transfers:
        assert step() == [1] * len(requests)
    assert transfers.counts == {"uploads": 1, "reads": 1}
    assert chip.calls["replay"] - replays == 1
    return [request.outbox[count:] for request, count in zip(requests, sent, strict=True)]


def test_a_thinker_draws_and_gives_the_talkers_states_for_the_whole_batch(backend):
    thinker = LocalThinker(golden.MINIMIND if chip.IS_310P else tiny(talkers.QWEN3), backend)
    frames = {"tensors": [thinker.family.states_name]}
    replies = [
        thinker.reply(random_prompt(5, n), frames=frames, ignore_eos=True, seed=n, **sampling)
        for n, sampling in enumerate(SAMPLINGS)
    ]
    messages = assert_one_of_each(thinker.engine, replies)
    assert sum(message.HasField("frame") for own in messages for message in own) >= 2


def test_a_talker_draws_eight_codebooks(backend):
    network = talker.Network(catalogue.resolve(str(golden.MINIMIND)), backend)
    speeches = [talker.MiniMindSpeechRequest(TalkStart(sampling=each), network, 512) for each in SAMPLINGS]
    for speech in speeches:
        speech.receive(golden.thinker_rows("dense"))
    assert_one_of_each(Engine(network, backend), speeches)


@pytest.mark.skipif(chip.IS_310P, reason="It refuses Qwen3-Omni's talker.")
def test_the_code_predictor_is_part_of_the_talkers_graph(backend):
    local = talkers.LocalTalker(talkers.QWEN3, backend)
    speeches = [local.open(ignore_eos=True, **sampling) for sampling in SAMPLINGS]
    for speech in speeches:
        speech.receive(talkers.thinker_rows(talkers.case(talkers.QWEN3), local.profile))
        speech.end_input()
    assert all(assert_one_of_each(local.engine, speeches))
