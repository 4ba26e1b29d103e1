"""The operations that all three APIs share: chat, speak, transcribe and draw.

Each is a context manager that waits for admission and then gives a stream of events. A bad request fails
before the first event. Leaving the block cancels the stages.
"""

import contextlib
import functools
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Collection, Iterator, Sequence
from typing import TypeVar, cast

from tutti import pieces, sampling
from tutti.errors import InvalidRequestError, UnavailableError
from tutti.seeds import new_seed, nth_seed, seed_of
from tutti.settings import DEFAULT_MODEL, GatewaySettings
from tutti.shutdown import DRAINING, Shutdown
from tutti.v1.code2wav_pb2 import VocodeStart
from tutti.v1.gateway_pb2 import (
    ChatResponse,
    ChatStart,
    GatewayServiceDescribeResponse,
    GatewayServiceDrawRequest,
    GatewayServiceDrawResponse,
    SpeakRequest,
    SpeakResponse,
    SpeechOptions,
    TranscribeResponse,
)
from tutti.v1.prompt_pb2 import Recording
from tutti.v1.stage_pb2 import (
    MODALITY_AUDIO,
    MODALITY_CODES,
    MODALITY_TEXT,
    Modality,
    Sampling,
)
from tutti.v1.talker_pb2 import TalkResume
from tutti.v1.thinker_pb2 import (
    DetokenizeRequest,
    DetokenizeResponse,
    FrameRequest,
    HearRequest,
    ThinkStart,
    TokenizeRequest,
    TokenizeResponse,
)
from tutti_gateway import voices
from tutti_gateway.admission import Admission
from tutti_gateway.media.audio_encoder import format_name
from tutti_gateway.media.fetch import Fetcher
from tutti_gateway.metrics import Metrics
from tutti_gateway.pipeline import choices, images, validation
from tutti_gateway.pipeline.call import Call
from tutti_gateway.pipeline.hearing.live_turn import LiveTurn
from tutti_gateway.pipeline.relay import Relay
from tutti_gateway.pipeline.stage_call import StageCall
from tutti_gateway.pipeline.streamed_text import speak_by_sentence
from tutti_gateway.routing.cache_affinity import cache_keys
from tutti_gateway.routing.model import ROLES_FOR, Model
from tutti_gateway.routing.models import Models
from tutti_gateway.routing.pool import Resolver, look_up
from tutti_gateway.routing.replica import Replica
from tutti_gateway.routing.stages import Stages

T = TypeVar("T")
Operation = contextlib.AbstractAsyncContextManager[AsyncGenerator[T, None]]

SHUTTING_DOWN = "The gateway is shutting down. Send the request again."


class Gateway:
    def __init__(self, settings: GatewaySettings, resolve: Resolver = look_up) -> None:
        self.settings = settings
        self._fetcher = Fetcher(settings)
        self.stages = Stages(settings, resolve)
        self.models = Models(self.stages, settings.required_models)
        self.metrics = Metrics(self.stages, self.models)
        self.shutdown = Shutdown()
        self.admission = Admission(settings, self.stages, self.models, self.metrics)
        self.audio_by_default = "audio" in settings.default_modalities

    @contextlib.contextmanager
    def open_request(self, call: Call, api: str, route: str) -> Iterator[None]:
        """Wraps every request: counts and logs it, refuses it during a drain, or makes the drain wait."""
        with contextlib.ExitStack() as stack:
            stack.callback(call.release)
            call.is_live = api == "realtime"
            stack.enter_context(self.metrics.request(call, api, route))
            if self.shutdown.begun.is_set():
                raise UnavailableError(SHUTTING_DOWN, code=DRAINING)
            with self.shutdown.holding():
                yield

    def chat(self, start: ChatStart, call: Call) -> Operation[ChatResponse]:
        """Once it has begun, `start.model` is the name that the reply should give."""
        asked = start.model

        def find_model() -> Model:
            model = self.models.find(asked, "chat")
            start.model = model.name
            return model.for_prompt(start.prompt)

        events = functools.partial(self._chat, start, call)
        speaks = MODALITY_AUDIO in start.modalities if start.modalities else self.audio_by_default
        return self._run(find_model, events, call, speaks=speaks)

    def speak(
        self, request: SpeakRequest, call: Call, more: AsyncIterator[str] | None = None
    ) -> Operation[SpeakResponse]:
        """`more` gives the rest of the text, as it is written."""
        call.is_paced_by_client = more is not None
        events = functools.partial(self._speak, request, call, more=more)
        return self._run(lambda: self.models.find(request.model, "speech"), events, call, speaks=True)

    def transcribe(self, recording: Recording, call: Call, model: str = "") -> Operation[TranscribeResponse]:
        events = functools.partial(self._transcribe, recording, call)
        return self._run(lambda: self.models.find(model or recording.model, "transcription"), events, call)

    def listen(self, options: Recording) -> LiveTurn:
        """A turn that is still being spoken. `options` are those of its transcript."""
        return LiveTurn(self, options)

    def draw(self, request: GatewayServiceDrawRequest, call: Call) -> Operation[GatewayServiceDrawResponse]:
        events = functools.partial(images.draw, self.stages, self.metrics, request, call)
        return self._run(lambda: self.models.find(request.model, "images"), events, call, draws=True)

    async def tokenize(self, request: TokenizeRequest, call: Call) -> TokenizeResponse:
        return cast(TokenizeResponse, await self._ask_tokenizer("Tokenize", request, call))

    async def detokenize(self, request: DetokenizeRequest, call: Call) -> DetokenizeResponse:
        return cast(DetokenizeResponse, await self._ask_tokenizer("Detokenize", request, call))

    def voice_map(self, model: Model) -> Sequence[str]:
        asked = self.settings.voice_map
        return voices.map_for(model, self.models.all, asked) if asked else ()

    async def describe(self) -> GatewayServiceDescribeResponse:
        await self.stages.refresh()
        return self.models.describe()

    @contextlib.asynccontextmanager
    async def _run(
        self,
        find_model: Callable[[], Model],
        run: Callable[[Model], AsyncGenerator[T, None]],
        call: Call,
        draws: bool = False,
        speaks: bool = False,
    ) -> AsyncIterator[AsyncGenerator[T, None]]:
        call.speaks_live = speaks and call.is_streamed
        call.is_live |= call.speaks_live
        self.admission.check_room(draws)
        model = find_model()
        if model.name:
            call.log_fields["model"] = model.name
        # The replicas may change during the wait, so the model is looked up again.
        async with self.admission.queue(model).slot(call), contextlib.aclosing(run(find_model())) as events:
            yield events

    async def _ask_tokenizer(
        self, method: str, request: TokenizeRequest | DetokenizeRequest, call: Call
    ) -> object:
        """It runs no model, so it does not wait for admission."""
        (thinker,) = self.models.find(request.model, "chat").choose(["thinker"])
        with contextlib.closing(StageCall(self.stages, self.metrics, call, thinker, method)) as stage:
            stage.send_all([request])
            return await stage.read()

    def _chat(self, start: ChatStart, call: Call, model: Model) -> AsyncGenerator[ChatResponse, None]:
        outputs = start.modalities or [MODALITY_AUDIO if self.audio_by_default else MODALITY_TEXT]
        roles = self._roles_for(model, outputs)
        count = choices.count_choices(start, is_text_only=roles == ROLES_FOR[MODALITY_TEXT])
        call.cache_keys = cache_keys(start.prompt, call.cache_keys.wanted)
        chain = model.choose(roles, call.cache_keys)
        validation.check_prompt(start.prompt)
        validation.fit_to_thinkers(start, model)
        for media in pieces.media_of(start.prompt):
            validation.check_input(media.modality, model, self.models, "messages")
        # Every choice goes to the same replica, whose cache has the prompt.
        reply = functools.partial(self._reply, start, call, model, chain, seed_of(start.sampling))
        return reply(0) if count == 1 else choices.all_choices(reply, count)

    async def _reply(
        self, start: ChatStart, call: Call, model: Model, chain: list[Replica], first_seed: int, choice: int
    ) -> AsyncGenerator[ChatResponse, None]:
        seed = nth_seed(first_seed, choice)
        think = ThinkStart(
            sampling=_seeded(start.sampling, seed, "thinker"), resume_token_ids=start.resume_token_ids
        )
        think.sampling.seed = seed
        with contextlib.closing(Relay(self.stages, self.metrics, call, seed)) as relay:
            resume = start.resume_codes if start.HasField("resume_codes") else None
            _open_streams(
                relay,
                chain,
                think,
                start.speech,
                self.voice_map(model),
                resume,
                sends_codes=MODALITY_CODES in start.modalities,
                include_words=start.include_words,
            )
            # The streams are open by now, so a stage that drains waits for this fetch too.
            await self._fetcher.fill(pieces.media_of(start.prompt), call.uploads.add)
            think.prompt.CopyFrom(start.prompt)
            relay.think(think)
            async for event in relay.events():
                event.choice = choice
                yield event

    def _speak(
        self, request: SpeakRequest, call: Call, model: Model, more: AsyncIterator[str] | None
    ) -> AsyncGenerator[SpeakResponse, None]:
        talker = model.choose(["talker", "code2wav"])[0].info
        validation.check_speech_text(request.text)
        if more and talker.takes:  # Its thinker needs a whole text.
            return speak_by_sentence(request, more, lambda each: self._read_aloud(each, call, model))
        return self._read_aloud(request, call, model, more)

    async def _read_aloud(
        self, request: SpeakRequest, call: Call, model: Model, more: AsyncIterator[str] | None = None
    ) -> AsyncGenerator[SpeakResponse, None]:
        chain = model.choose(["talker", "code2wav"])
        talker = chain[0].info
        # A talker that reads hidden states needs the thinker, which is teacher-forced with the text.
        if talker.takes:
            chain = model.choose(model.roles)
        seed = seed_of(request.speech.talker_sampling)
        unspeakable = None
        with contextlib.closing(Relay(self.stages, self.metrics, call, seed)) as relay:
            think = ThinkStart(say=request.text, sampling=Sampling(seed=seed))
            voice_map = self.voice_map(model)
            _open_streams(relay, chain, think, request.speech, voice_map, include_words=request.include_words)
            if talker.takes:
                relay.think(think)
            else:
                await relay.say(request.text, more)
            async for event in relay.events():
                if event.notice.code == "unspeakable_script":
                    unspeakable = event.notice
                elif unspeakable and not event.HasField("notice") and not relay.summary.audio_seconds:
                    raise InvalidRequestError(unspeakable.message, param="input", code=unspeakable.code)
                if (kind := event.WhichOneof("kind")) in ("audio", "words", "notice", "done"):
                    yield SpeakResponse(**{kind: getattr(event, kind)})

    async def _transcribe(
        self, recording: Recording, call: Call, model: Model
    ) -> AsyncGenerator[TranscribeResponse, None]:
        (thinker,) = model.choose(["thinker"], call.cache_keys)
        recording.media.modality = MODALITY_AUDIO
        if not recording.HasField("seed"):
            recording.seed = new_seed()
        with contextlib.closing(StageCall(self.stages, self.metrics, call, thinker, "Hear")) as stage:
            await self._fetcher.fill([recording.media], call.uploads.add)
            media = call.uploads.detach([recording.media], HearRequest)
            stage.send_all([HearRequest(start=recording), *media])
            while not (response := await stage.read()).HasField("done"):
                yield TranscribeResponse(segment=response.segment)
            stage.finish(response.done.stage)
        yield TranscribeResponse(done=response.done)

    def _roles_for(self, model: Model, outputs: Collection[Modality.ValueType]) -> tuple[str, ...]:
        if not set(outputs) <= {MODALITY_TEXT, MODALITY_AUDIO, MODALITY_CODES}:
            raise InvalidRequestError("modalities may hold only TEXT, AUDIO and CODES.", param="modalities")
        roles = max((ROLES_FOR[output] for output in outputs), key=len)
        if missing := [role for role in roles if role not in model.roles]:
            remedy = self.models.remedy(lambda other: set(roles) <= set(other.roles), DEFAULT_MODEL)
            raise InvalidRequestError(
                f"The model {model.name or 'here'} cannot give audio, since it has no "
                f"{' or '.join(missing)} stage. {remedy} Or ask for text only.",
                param="modalities",
                code="unsupported_modality",
            )
        return roles


def _open_streams(
    relay: Relay,
    chain: list[Replica],
    think: ThinkStart,
    speech: SpeechOptions,
    voice_map: Sequence[str],
    resume: TalkResume | None = None,
    sends_codes: bool = False,
    include_words: bool = False,
) -> None:
    """Opens a stream to each stage of the chain, and tells `think` which frames are needed."""
    stages, seed = {replica.role: replica for replica in chain}, relay.summary.seed
    if talker := stages.get("talker"):
        tensors = [spec.name for spec in talker.info.takes]
        think.frames.CopyFrom(FrameRequest(tensors=tensors, lead_token_ids=talker.info.lead_token_ids))
        seeded = _seeded(speech.talker_sampling, seed, "talker")
        talk = voices.talk_start(speech, talker.info, voice_map, seeded, resume)
        talk.include_words = include_words
        stretch = voices.take_speed(talk, talker.info) if "code2wav" in stages else 1
        relay.open_talker(talker, talk, sends_codes)
        if code2wav := stages.get("code2wav"):
            voice = talk.voice if code2wav.info.voices else ""
            start = VocodeStart(voice=voice, sampling=_seeded(speech.code2wav_sampling, seed, "code2wav"))
            relay.open_code2wav(code2wav, start, format_name(speech.format or "pcm", "format"), stretch)
    if thinker := stages.get("thinker"):
        relay.open(thinker)


def _seeded(asked: Sampling, seed: int, role: str) -> Sampling:
    try:
        sampling.check(asked)
    except InvalidRequestError as error:
        # Each of these messages begins with its parameter's name. In REST, the thinker's are top-level.
        param = error.param if role == "thinker" else f"speech.{role}_sampling.{error.param}"
        raise InvalidRequestError(f"The {role}'s {error.message}", param=param) from None
    return sampling.with_defaults(asked, Sampling(seed=seed))
