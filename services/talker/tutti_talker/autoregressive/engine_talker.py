"""A talker family on the shared engine. A subclass names its network class and its request class."""

import contextlib
from collections.abc import AsyncGenerator, AsyncIterator
from typing import Generic

import torch

from tutti import sampling
from tutti.catalogue import Model
from tutti.errors import InvalidRequestError, SetupError
from tutti.settings import StageSettings
from tutti.v1.stage_pb2 import Sampling, SpeedRange, StageInfo, StageLoad
from tutti.v1.talker_pb2 import TalkAccepted, TalkResponse, TalkStart
from tutti_runtime.backends import Backend
from tutti_runtime.engine.core import Engine
from tutti_runtime.engine.loop import StepLoop
from tutti_runtime.stage.frames import Rows
from tutti_talker.autoregressive.network import TOKEN_IDS, Net
from tutti_talker.autoregressive.speech_request import SpeechRequest
from tutti_talker.family import TalkerFamily

_WARM_UP_STEPS = 3


class EngineTalker(TalkerFamily, Generic[Net]):
    network_type: type[Net]
    speech_type: type[SpeechRequest[Net]]

    def __init__(self, model: Model, backend: Backend, settings: StageSettings) -> None:
        try:
            self._network = self.load_network(model, backend, settings)
        except KeyError as error:
            raise SetupError(
                f"The model {model.checkpoint} does not say what its talker's {error} is. Download it "
                "again, or serve it with --text-only."
            ) from error
        self._engine = Engine(self._network, backend, self._network.predictor)
        profile = self._network.profile
        self.info = StageInfo(
            takes=profile.takes,
            gives=[profile.gives],
            voices=list(profile.voices),
            lead_token_ids=profile.lead_token_ids,
            max_model_len=self._engine.max_model_len,
            max_num_seqs=self._engine.max_num_seqs,
            speeds=SpeedRange(slowest=1, fastest=1),
        )
        self._warm_up()
        self._loop = StepLoop(self._engine)

    def load_network(self, model: Model, backend: Backend, settings: StageSettings) -> Net:
        return self.network_type(model, backend)

    async def talk(self, start: TalkStart, rows: AsyncIterator[Rows]) -> AsyncGenerator[TalkResponse, None]:
        name = self._network.profile.name
        sampling.refuse(start.sampling, ("stop", "logprobs", "logit_bias"), f"{name}'s talker")
        request = self._new_request(start)
        yield TalkResponse(accepted=TalkAccepted())
        async with contextlib.aclosing(self._loop.stream(request, request.updates(rows))) as responses:
            async for response in responses:
                yield response

    def current_load(self) -> StageLoad:
        return self._engine.load()

    def _new_request(self, start: TalkStart) -> SpeechRequest[Net]:
        return self.speech_type(start, self._network, self._engine.max_model_len)

    def _warm_up(self) -> None:
        profile = self._network.profile
        prompt = [*profile.lead_token_ids, *profile.warm_up_prompt]
        tokens = torch.tensor(prompt + [0] * _WARM_UP_STEPS)[:, None]
        dummy = {spec.name: torch.ones(len(tokens), spec.width) for spec in profile.takes}
        request = self._new_request(TalkStart(sampling=Sampling(ignore_eos=True, max_tokens=_WARM_UP_STEPS)))
        try:
            request.receive(Rows(dummy | {TOKEN_IDS.name: tokens}, "", len(prompt), False))
        except InvalidRequestError as error:
            raise SetupError("The talker's context holds no prompt at all. Raise --max-model-len.") from error
        self._engine.run_alone(request)
