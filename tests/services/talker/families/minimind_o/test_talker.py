import dataclasses
import functools

import pytest
import torch

from tests.support.engines import run_to_rest
from tests.support.golden import CASES, DATA, VARIANTS, recorded, save_voices, thinker_rows
from tutti import catalogue, tensors
from tutti.settings import ComputeSettings, ModelSettings
from tutti.tensors import TOKEN_IDS
from tutti.v1.stage_pb2 import FINISH_REASON_STOP
from tutti.v1.talker_pb2 import TalkStart
from tutti_runtime.backends import select_backend
from tutti_runtime.engine.core import Engine
from tutti_talker.families.minimind_o.talker import MiniMindSpeechRequest, Network


class Watched(MiniMindSpeechRequest):
    def __init__(self, *arguments):
        self.logits = {}
        super().__init__(*arguments)

    def choose(self, choices, logits):
        self.logits[len(self.steps)] = logits
        super().choose(choices, logits)

    @property
    def frames(self):
        return [message.frame for message in self.outbox if message.HasField("frame")]

    @property
    def codes(self):
        return [tensors.decode(frame.tensors["mimi.codes"])[0].tolist() for frame in self.frames]


@pytest.fixture(scope="module")
def talker(tmp_path_factory):
    settings = ModelSettings(voice=(str(save_voices(tmp_path_factory.mktemp("voices") / "voices.pt")),))
    backend = select_backend(ComputeSettings(device="cpu"))

    @functools.cache
    def load(variant):
        return Network(catalogue.resolve(str(DATA / variant)), backend, settings)

    return lambda variant: (load(variant), Engine(load(variant), backend))


def speech_for(network, variant, case, **more):
    sampling = {"temperature": 0, "max_tokens": CASES[variant][case]["max_new_tokens"]}
    return Watched(
        TalkStart(voice=case if "voice" in case else "plain", sampling=sampling, **more), network, 512
    )


@pytest.mark.parametrize("case", CASES["dense"])
@pytest.mark.parametrize("variant", VARIANTS)
def test_logits_inputs_and_codes_equal_the_recording_when_rows_come_one_by_one(talker, variant, case):
    (network, engine), expected = talker(variant), recorded(variant, case)
    speech = speech_for(network, variant, case)
    engine.add(speech)
    for row in range(len(expected["bridge"])):
        if not speech.finished:
            speech.receive(thinker_rows(variant, case, row, row + 1))
            engine.settle(speech)
            run_to_rest(engine)
            assert speech.computed <= row + 1
    assert speech.finished
    assert speech.codes == CASES[variant][case]["frames"]
    steps = [step for step in speech.logits if step < 16]
    assert len(steps) >= 9
    logits = torch.stack([speech.logits[step][:, ::33] for step in steps])
    torch.testing.assert_close(logits, expected["audio_logits"][steps], atol=1e-4, rtol=0)
    fed = speech.inputs(0, len(speech.keys))["ids"][:, :8]
    assert fed.tolist() == expected["fed"][:8, : len(fed)].T.tolist()


@pytest.mark.parametrize("variant", VARIANTS)
def test_all_cases_in_one_batch_and_resumed(talker, variant):
    (network, engine), sent = talker(variant), {}
    for cut in (0, 3):
        speeches = {}
        for case in CASES[variant]:
            resume = {"position": cut, "frames": sent.get(case, [])[:cut]}
            speeches[case] = speech_for(network, variant, case, resume=resume)
            speeches[case].receive(thinker_rows(variant, case))
        run_to_rest(engine, *speeches.values())
        for case, speech in speeches.items():
            assert speech.codes == CASES[variant][case]["frames"][cut:]
            sent[case] = speech.frames


def test_a_reply_that_ends_while_it_thinks_is_silent(talker):
    network, engine = talker("dense")
    speech, rows = speech_for(network, "dense", "thinking"), thinker_rows("dense", "thinking")
    ids = rows.tensors[TOKEN_IDS]
    ids[rows.prompt_rows + 2] = 2
    speech.receive(dataclasses.replace(rows, tensors={name: x[:30] for name, x in rows.tensors.items()}))
    run_to_rest(engine, speech)
    assert (speech.codes, speech.outbox[-1].done.finish_reason) == ([], FINISH_REASON_STOP)


def test_the_first_voice_given_is_the_default(talker):
    assert list(talker("dense")[0].profile.voices) == ["voice", "voice_long", "plain"]
