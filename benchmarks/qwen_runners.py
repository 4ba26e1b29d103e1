"""The same jobs for Tutti and for transformers. Each method does one, and gives its seconds."""

import time
from concurrent.futures import ThreadPoolExecutor

import grpc
import torch

from benchmarks.report import timed
from tests.support import qwen_reference as reference
from tests.support.qwen import load_reference
from tutti.pieces import split_frame
from tutti.v1.code2wav_pb2 import VocodeRequest
from tutti.v1.code2wav_pb2_grpc import Code2WavServiceStub
from tutti.v1.gateway_pb2 import ChatRequest
from tutti.v1.gateway_pb2_grpc import GatewayServiceStub
from tutti.v1.stage_pb2 import MODALITY_AUDIO
from tutti.v1.talker_pb2 import TalkRequest
from tutti.v1.talker_pb2_grpc import TalkerServiceStub
from tutti.v1.tensor_pb2 import Frame
from tutti.v1.thinker_pb2 import ThinkRequest
from tutti.v1.thinker_pb2_grpc import ThinkerServiceStub
from tutti_runtime.stage.frames import to_wire

# The test tokenizer spends a token on each letter. This stands in for a system prompt of real length.
_SYSTEM = "Hi."
# The text that a talker is given when it is timed alone.
_SPOKEN_TOKENS = 2


def _prompt(question):
    turns = [("system", _SYSTEM), ("user", question)]
    return {"messages": [{"role": role, "parts": [{"text": text}]} for role, text in turns]}


def _exactly(tokens, **more):
    return {"max_tokens": tokens, "ignore_eos": True} | more


def _together(work, jobs):
    with ThreadPoolExecutor(len(jobs)) as pool:
        return timed(lambda: list(pool.map(work, jobs)))


class Tutti:
    def __init__(self, server):
        self._server, self._stages = server, server.stages()

    def _channel(self, role):
        return grpc.insecure_channel(self._stages[role].address)

    def first_audio(self, question, tokens, steps):
        start = {
            "prompt": _prompt(question),
            "modalities": [MODALITY_AUDIO],
            "sampling": _exactly(tokens, temperature=0),
            "speech": {"talker_sampling": _exactly(steps)},
        }
        with grpc.insecure_channel(self._server.grpc_address) as channel:
            events = GatewayServiceStub(channel).Chat(iter([ChatRequest(start=start)]))
            seconds = timed(lambda: next(event for event in events if event.audio))
        self._server.wait_until_idle()
        return seconds

    def write(self, questions, tokens):
        def ask(question):
            events = self._server.chat(prompt=_prompt(question), sampling=_exactly(tokens, temperature=0))
            assert len(events["delta"]) == tokens

        return _together(ask, questions)

    def talk(self, questions, steps):
        def ask(pieces):
            requests = [TalkRequest(start={"sampling": _exactly(steps)}), *pieces]
            with self._channel("talker") as channel:
                *_, last = TalkerServiceStub(channel).Talk(iter(requests))
            assert last.done.tokens == steps

        return _together(ask, list(map(self._thought, questions)))

    def _thought(self, question):
        """All that the thinker sends a talker."""
        talker = self._stages["talker"].info
        start = {
            "prompt": _prompt(question),
            "sampling": _exactly(_SPOKEN_TOKENS, temperature=0),
            "frames": {"tensors": [x.name for x in talker.takes], "lead_token_ids": talker.lead_token_ids},
        }
        with self._channel("thinker") as channel:
            responses = ThinkerServiceStub(channel).Think(iter([ThinkRequest(start=start)]))
            return [TalkRequest(frame=response.frame) for response in responses if response.HasField("frame")]

    def vocode(self, codes):
        """Frame by frame, as a talker sends them."""
        name = self._stages["code2wav"].info.takes[0].name
        frames = [Frame(position=n, tensors={name: to_wire(x[None].int())}) for n, x in enumerate(codes)]
        pieces = [VocodeRequest(frame=piece) for frame in frames for piece in split_frame(frame)]
        with self._channel("code2wav") as channel:
            requests = iter([VocodeRequest(start={}), *pieces])
            return timed(lambda: list(Code2WavServiceStub(channel).Vocode(requests)))


class Transformers:
    def __init__(self, folder, dtype):
        self.model, self._processor = load_reference(folder, dtype), reference.load_processor(folder)
        if self.model.config.model_type == "qwen2_5_omni":
            # A trained talker keeps to the codes in the vocoder's table. A random one must be kept there.
            self.model.talker.codec_head.weight[
                self.model.config.token2wav_config.dit_config.num_embeds :
            ] = 0

    def _encode(self, questions):
        chats = [[{"role": "system", "content": _SYSTEM}, {"role": "user", "content": x}] for x in questions]
        options = {"add_generation_prompt": True, "padding": True, "return_tensors": "pt"}
        template = self._processor.chat_template
        return dict(self._processor.tokenizer.apply_chat_template(chats, chat_template=template, **options))

    def _speech(self, questions, tokens, steps):
        options = reference.speech_options(self.model, tokens, steps)
        drawn = {"talker_do_sample": True, "talker_min_new_tokens": options["talker_max_new_tokens"]}
        return self._encode(questions) | options | drawn

    def prompt_tokens(self, question):
        return self._encode([question])["input_ids"].shape[1]

    def first_audio(self, question, tokens, steps):
        return timed(lambda: self.model.generate(**self._speech([question], tokens, steps)))

    def write(self, questions, tokens):
        options = {"do_sample": False, "min_new_tokens": tokens, "max_new_tokens": tokens}
        return timed(lambda: self.model.thinker.generate(**self._encode(questions), **options))

    def talk(self, questions, steps):
        """From the talker's first pass to the vocoder's."""
        passes = []
        with self.model.talker.register_forward_pre_hook(lambda *_: passes.append(time.perf_counter())):
            codes = reference.codes(self.model, **self._speech(questions, _SPOKEN_TOKENS, steps))
        seconds = time.perf_counter() - passes[0]
        assert codes.shape[-1] == steps
        return seconds

    @torch.inference_mode()
    def vocode(self, codes):
        if self.model.config.model_type == "qwen3_omni_moe":
            return timed(lambda: self.model.code2wav(codes.T[None]))
        voice = self.model.speaker_map["Chelsie"]
        return timed(lambda: self.model.token2wav(codes.T, voice["cond"], voice["ref_mel"]))
