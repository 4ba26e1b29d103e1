"""Tutti's three stages in one thread, with real frames between them but no gRPC."""

import time

import torch

from benchmarks.gpu.transfers import Transfers
from tutti import catalogue
from tutti.hub import ModelFiles
from tutti.sampling import with_defaults
from tutti.settings import StageSettings
from tutti.v1.code2wav_pb2 import VocodeStart
from tutti.v1.stage_pb2 import Sampling
from tutti.v1.talker_pb2 import TalkStart
from tutti.v1.thinker_pb2 import ThinkStart
from tutti_code2wav.families.qwen2_5_omni.vocoder import Qwen25OmniVocoder
from tutti_code2wav.families.qwen3_omni import Qwen3OmniVocoder
from tutti_runtime.engine.core import Engine
from tutti_runtime.engine.sampler import NEUTRAL
from tutti_runtime.stage.clock import Clock
from tutti_runtime.stage.frames import RowReader
from tutti_talker.families.qwen2_5_omni import Qwen25OmniTalker
from tutti_talker.families.qwen3_omni.talker import Qwen3OmniTalker
from tutti_thinker.families.qwen2_5_omni import Qwen25OmniThinker
from tutti_thinker.families.qwen3_omni import Qwen3OmniThinker
from tutti_thinker.output.reply import Reply
from tutti_thinker.prompt.layout import lay_out
from tutti_thinker.prompt.tokenizer import load_tokenizer

FAMILIES = {
    "qwen2_5_omni": (Qwen25OmniThinker, Qwen25OmniTalker, Qwen25OmniVocoder),
    "qwen3_omni_moe": (Qwen3OmniThinker, Qwen3OmniTalker, Qwen3OmniVocoder),
}


class Chain:
    def __init__(self, folder, new_backend, dtype="auto"):
        # `catalogue.resolve` asks the entry points, which a bare checkout lacks.
        model = catalogue.Model(str(folder), ModelFiles(str(folder)).read_json("config.json")["model_type"])
        thinker, talker, vocoder = FAMILIES[model.model_type]
        backend = new_backend(dtype)
        self._family = thinker(model.files(), backend, StageSettings())
        self._tokenizer = load_tokenizer(model.files())
        self._thinker = Engine(self._family, backend)
        backend = new_backend(dtype)
        self._network, self._speech_type = talker.network_type(model, backend), talker.speech_type
        self._talker = Engine(self._network, backend, self._network.predictor)
        self._vocoder = vocoder(model, new_backend("float32"), StageSettings(dtype=dtype))

    def rates(self, prompts, tokens, steps):
        """The seconds of the thinker alone, then of the talker alone, with all the prompts at once."""
        replies = [self._reply(prompt, tokens) for prompt in prompts]
        frames, thinking = _run_alone(self._thinker, replies)
        codes, talking = _run_alone(self._talker, [self._speech_for(own, steps) for own in frames])
        assert {reply.sampling_state.count for reply in replies} == {tokens}
        assert set(map(len, codes)) == {steps}
        return thinking, talking

    def decode_transfers(self, prompts):
        """What crosses to and from the card in a decode step of each stage, with all prompts at once."""
        replies = [self._reply(prompt, 8) for prompt in prompts]
        thinker = _decode_transfers(self._thinker, replies)
        speeches = [self._speech_for(_frames(reply), 16) for reply in replies]
        return {"thinker": thinker, "talker": _decode_transfers(self._talker, speeches)}

    def first_audio(self, prompt, tokens, steps, **sampling):
        """The seconds to the first samples, the codes that led to them, and the samples."""
        began = time.perf_counter()
        reply, speech = self._reply(prompt, tokens), self._speech(steps, **sampling)
        rows, codes = RowReader(self._network.profile.takes), RowReader(self._vocoder.info.takes)
        stream = self._vocoder.open(VocodeStart(voice=next(iter(self._vocoder.info.voices), "")))
        self._thinker.add(reply)
        self._talker.add(speech)
        try:
            while not speech.finished:
                _step(self._thinker)
                _pass_on(_frames(reply), rows, speech)
                if reply.finished:
                    speech.end_input()
                self._talker.settle(speech)
                _step(self._talker)
                for chunk in (x for frame in _frames(speech) for x in stream.push(codes.read(frame).tensors)):
                    with torch.inference_mode():
                        samples = self._vocoder.decode([chunk.job])[0].cpu()
                    if len(samples):
                        return time.perf_counter() - began, speech.steps, samples
        finally:
            self._thinker.remove(reply)
            self._talker.remove(speech)
        raise AssertionError("The speech ended before the vocoder's first chunk.")

    def _reply(self, prompt, tokens):
        profile = self._network.profile
        start = ThinkStart(
            sampling=with_defaults(Sampling(temperature=0, max_tokens=tokens, ignore_eos=True), NEUTRAL),
            frames={"tensors": [x.name for x in profile.takes], "lead_token_ids": profile.lead_token_ids},
        )
        rows = lay_out(prompt, [], self._family.timeline)
        return Reply(rows, start, self._family, self._tokenizer, self._thinker.max_model_len, Clock())

    def _speech_for(self, frames, steps):
        speech = self._speech(steps)
        _pass_on(frames, RowReader(self._network.profile.takes), speech)
        speech.end_input()
        return speech

    def _speech(self, steps, **sampling):
        start = TalkStart(sampling=Sampling(max_tokens=steps, ignore_eos=True, seed=0, **sampling))
        return self._speech_type(start, self._network, self._talker.max_model_len)


def _step(engine):
    if spans := engine.schedule():
        engine.run(spans)
    for span in spans:
        engine.settle(span.sequence)
    return bool(spans)


def _frames(request):
    messages, request.outbox = request.outbox, []
    return [message.frame for message in messages if message.HasField("frame")]


def _pass_on(frames, reader, speech):
    for frame in frames:
        speech.receive(reader.read(frame))


def _decode_transfers(engine, requests):
    """Of the fourth step, which comes after the prefill and after the recording. The requests then finish."""
    for request in requests:
        engine.add(request)
    for _ in range(3):
        _step(engine)
    with Transfers() as transfers:
        assert _step(engine)
    _run_alone(engine, [])
    return transfers.counts


def _run_alone(engine, requests):
    """Each request's frames, and the seconds for all. Each step ends by waiting for the card."""
    began = time.perf_counter()
    for request in requests:
        engine.add(request)
    while _step(engine):
        pass
    return list(map(_frames, requests)), time.perf_counter() - began
