"""The thinker's gRPC service. Nothing here imports torch until the model is needed."""

import asyncio
import contextlib
import functools
from collections.abc import AsyncGenerator, AsyncIterator
from typing import TYPE_CHECKING, Any

import grpc

from tutti import catalogue, rpc, sampling
from tutti.catalogue import Model
from tutti.errors import InvalidRequestError, quoted
from tutti.pieces import MAX_MESSAGE_BYTES, attach_media, media_of
from tutti.seeds import new_seed, seed_of
from tutti.settings import DEFAULT_MODEL, item_limits
from tutti.v1 import thinker_pb2_grpc
from tutti.v1.prompt_pb2 import TOOL_MODE_REQUIRED, Prompt, Recording, Segment, TranscriptDone
from tutti.v1.stage_pb2 import (
    MODALITY_AUDIO,
    MODALITY_IMAGE,
    MODALITY_TEXT,
    MODALITY_VIDEO,
    Sampling,
    StageInfo,
    StageLoad,
)
from tutti.v1.thinker_pb2 import (
    Accepted,
    DetokenizeRequest,
    DetokenizeResponse,
    HearRequest,
    HearResponse,
    LiveStart,
    ThinkRequest,
    ThinkResponse,
    ThinkStart,
    TokenizeRequest,
    TokenizeResponse,
)
from tutti_runtime.stage.clock import Clock, call_clocks
from tutti_runtime.stage.host import Stage
from tutti_thinker.prompt import task_prompts

if TYPE_CHECKING:
    from tutti_runtime.backends import Backend
    from tutti_runtime.engine.loop import Update
    from tutti_thinker.family import ThinkerFamily
    from tutti_thinker.grammar.constraint import Grammar
    from tutti_thinker.output.reply import Reply
    from tutti_thinker.prompt.layout import Features, PromptRows
    from tutti_thinker.prompt.processor import ProcessedPrompt
    from tutti_thinker.prompt.speech_prompt import SpeechPrompt


class Thinker(Stage, thinker_pb2_grpc.ThinkerServiceServicer):
    role = "thinker"
    service_name = "tutti.v1.ThinkerService"
    default_port = 50061
    core_share = 1.0
    # True for an ASR model that is served alone. There is then no engine, and no prompt processor.
    _only_transcribes = False

    def attach(self, server: grpc.aio.Server) -> None:
        thinker_pb2_grpc.add_ThinkerServiceServicer_to_server(self, server)

    def unloaded_info(self) -> StageInfo:
        """Only the model's files say what it takes, so a request is checked against them after the load."""
        info = StageInfo(model=self.settings.model, inputs=[MODALITY_TEXT, MODALITY_IMAGE, MODALITY_VIDEO])
        info.constrains_output = True
        if self.settings.asr_model != "none":
            info.asr_model = self.settings.asr_model
            info.inputs.append(MODALITY_AUDIO)
        return info

    def load(self, family: type["ThinkerFamily"], model: Model, backend: "Backend") -> StageInfo:
        from tutti_thinker.media.workers import Workers

        self._workers = Workers(backend)
        if model.is_asr:
            return self._load_asr(family, model, backend)
        from tutti_runtime.engine.sampler import NEUTRAL
        from tutti_thinker.asr.transcriber import Transcriber
        from tutti_thinker.engines import choose_engine
        from tutti_thinker.grammar.compiler import GrammarCompiler
        from tutti_thinker.grammar.constraint import load_vocabulary
        from tutti_thinker.media.cache import MediaCache
        from tutti_thinker.output.talker_feed import offered_tensors
        from tutti_thinker.prompt.layout import lay_out
        from tutti_thinker.prompt.media_encoder import MediaEncoder
        from tutti_thinker.prompt.processor import PromptProcessor
        from tutti_thinker.prompt.tokenizer import load_tokenizer

        settings, files, workers = self.settings, model.files(), self._workers
        asr_model = settings.asr_model if family.borrows_ears and settings.asr_model != "none" else ""
        engine_type = choose_engine(settings, family, files)
        self._tokenizer = load_tokenizer(files)
        self._family = own = family(files, backend, settings, with_decoder=engine_type.needs_decoder)
        vocabulary = load_vocabulary(self._tokenizer, own.vocabulary_size, own.end_ids)
        self._grammars = GrammarCompiler(self._tokenizer, vocabulary)
        self._defaults = sampling.with_defaults(model.sampling, own.sampling, NEUTRAL)
        self._asr = Transcriber(asr_model, backend, workers, settings.asr_full_window) if asr_model else None
        self._engine = engine = engine_type(own, files)  # Last, since its KV cache takes the free memory.
        context, limits = engine.max_model_len, item_limits(settings.limit_mm_per_prompt)
        cache = MediaCache(settings.media_cache_bytes)
        encoder = MediaEncoder(own.vision, own.audio, self._asr, workers, cache, context)
        self._prompts = PromptProcessor(
            self._tokenizer, own.vocabulary_size, context, encoder, own.timeline, limits, own.around_pictures
        )
        warm_up = self._checked(ThinkStart(sampling=Sampling(max_tokens=3)))
        # Two tokens, to warm up prefill too. A model that is traced on one token accepts no other length.
        engine.start(self._reply(lay_out([0, 0], [], own.timeline), warm_up, Clock()))
        return StageInfo(
            inputs=self._prompts.inputs,
            gives=offered_tensors(own),
            max_model_len=context,
            max_num_seqs=engine.max_num_seqs,
            asr_model=asr_model,
            hears_live=True,
            constrains_output=True,
            vision_model="" if own.vision else catalogue.vision_model(model, settings),
        )

    def _load_asr(self, family: Any, model: Model, backend: "Backend") -> StageInfo:
        self._only_transcribes = True
        self._asr = family(model.checkpoint, backend, self._workers, self.settings.asr_full_window)
        return StageInfo(inputs=[MODALITY_AUDIO], hears_live=True)

    def current_load(self) -> StageLoad:
        return StageLoad() if self._only_transcribes else self._engine.load()

    async def Think(self, requests: AsyncIterator[ThinkRequest], context: rpc.Context) -> None:  # type: ignore[override]
        async with self.call(context):
            start = await rpc.read_start(requests, ThinkStart)
            await attach_media(media_of(start.prompt), rpc.read_each(requests, "media_piece"))
            if self.info.unloaded:  # A broken file should not wait for a download, or cause one.
                await asyncio.to_thread(_check_headers, start.prompt)
            await self._wait_for_language_model()
            await rpc.write_all(context, self._think(self._checked(start), requests))

    async def Hear(self, requests: AsyncIterator[HearRequest], context: rpc.Context) -> None:  # type: ignore[override]
        async with self.call(context):
            first = await anext(requests, None)
            if first and first.HasField("live"):
                await rpc.write_all(context, self._hear_live(first.live, requests))
                return
            recording = await rpc.start_of(first, Recording)
            await self.wait_until_loaded()
            recording.media.modality = MODALITY_AUDIO
            if not self._only_transcribes:
                self._prompts.check_media(recording.media)
            elif recording.media.url:
                raise InvalidRequestError("A stage fetches no URL. Send the file's bytes.", param="media")
            sampling.check(Sampling(temperature=recording.temperature))
            if not recording.HasField("seed"):
                recording.seed = new_seed()
            await attach_media([recording.media], rpc.read_each(requests, "media_piece"))
            transcribe = self._asr.transcribe if self._asr else self._transcribe_by_prompt
            await rpc.write_all(context, transcribe(recording))

    async def Tokenize(self, request: TokenizeRequest, context: rpc.Context) -> TokenizeResponse:
        async with self.call(context):
            await self._wait_for_language_model()
            opens_reply = request.add_generation_prompt or not request.HasField("add_generation_prompt")
            ids = await self._prompts.tokenize(request.prompt, opens_reply)
            response = TokenizeResponse(token_ids=ids, max_model_len=self.info.max_model_len)
            if request.return_token_strs:
                response.token_strs.extend(
                    await asyncio.to_thread(list, map(self._tokenizer.token_name, ids))
                )
            _check_answer_size(response.ByteSize(), "prompt")
            return response

    async def Detokenize(self, request: DetokenizeRequest, context: rpc.Context) -> DetokenizeResponse:
        async with self.call(context):
            await self._wait_for_language_model()
            self._prompts.check_ids(request.token_ids, "tokens")
            response = DetokenizeResponse(
                text=await asyncio.to_thread(self._tokenizer.decode, request.token_ids)
            )
            _check_answer_size(response.ByteSize(), "tokens")
            return response

    async def _wait_for_language_model(self) -> None:
        await self.wait_until_loaded()
        if self._only_transcribes:
            raise InvalidRequestError(
                f"This model only transcribes. Call Hear, or serve a chat model such as {DEFAULT_MODEL}.",
                code="unsupported_modality",
            )

    def _speech_prompt(self, is_spoken: bool, is_read_aloud: bool = False) -> "SpeechPrompt | None":
        from tutti_thinker.prompt.speech_prompt import SpeechPrompt

        speech = SpeechPrompt(self._family.speech_system_prompt, self._family.speech_system_addition)
        # Advice on what to write has no place where the text is given.
        is_needless = is_read_aloud and speech.addition
        return speech if is_spoken and self._family.states_name and not is_needless else None

    async def _prepare(
        self, prompt: Prompt, speech: "SpeechPrompt | None"
    ) -> tuple["ProcessedPrompt", "Grammar | None"]:
        from tutti_thinker.prompt.tools.router import needs_routing, route

        processed = None
        if needs_routing(prompt, self._tokenizer):
            await self._grammars.check_strict_tools(prompt)
            # First, so that an error names the caller's own message. The router finds its audio in the cache.
            processed = await self._prompts.process(prompt, speech=speech)
            await route(prompt, self._tokenizer, self._first_token)
        grammar, notices = await self._grammars.compile(prompt)
        if processed is None or prompt.tool_choice.mode == TOOL_MODE_REQUIRED:
            processed = await self._prompts.process(prompt, speech=speech)
        processed.notices += notices
        return processed, grammar

    async def _first_token(self, start: ThinkStart) -> int:
        reply = self._reply((await self._prompts.process(start.prompt)).rows, self._checked(start), Clock())
        async with contextlib.aclosing(self._engine.stream(reply, _credit(reply, None))) as responses:
            return (await anext(responses)).delta.token_id

    async def _think(
        self, start: ThinkStart, requests: AsyncIterator[ThinkRequest] | None = None
    ) -> AsyncGenerator[ThinkResponse, None]:
        clock = Clock()
        clock.mark_input()
        if start.say:
            task_prompts.read_aloud(start, self._tokenizer, self._family.end_ids)
        speech = self._speech_prompt(bool(start.frames.tensors), bool(start.say))
        processed, grammar = await self._prepare(start.prompt, speech)
        clock.mark_prepared()
        start.prompt.ClearField("messages")
        if start.say:
            self._prompts.check_length(len(processed.rows.ids) + len(start.resume_token_ids))
        reply = self._reply(processed.rows, start, clock, grammar)
        accepted = Accepted(prompt_tokens=len(processed.rows.ids), transcripts=processed.transcripts)
        yield ThinkResponse(accepted=accepted)
        for notice in processed.notices:
            yield ThinkResponse(notice=notice)
        async with contextlib.aclosing(self._engine.stream(reply, _credit(reply, requests))) as responses:
            async for response in self._workers.priority.live_at_first(responses):
                yield response

    async def _hear_live(
        self, start: LiveStart, requests: AsyncIterator[HearRequest]
    ) -> AsyncGenerator[HearResponse, None]:
        from tutti_thinker.prompt.live_turn import LiveTurn

        call_clocks.set([])  # Its prefills must not count among the timings of requests.
        await attach_media(media_of(start.context), rpc.read_each(requests, "media_piece"))
        await self.wait_until_loaded()
        encoder = None if self._only_transcribes else self._prompts.encoder
        prefill = functools.partial(self._prefill, start) if encoder and start.HasField("context") else None
        turn = LiveTurn(start, self._workers, self._asr, encoder, prefill, self.shutdown.begun)
        sounds = rpc.read_each(requests, "sound")
        async with contextlib.aclosing(turn.responses(sounds)) as responses:
            async for response in responses:
                yield response

    async def _prefill(self, live: LiveStart, heard: "str | Features") -> bool:
        """Fills the prefix cache for a turn that begins with `heard`. False if it gave way to a request."""
        if not self._workers.priority.is_idle:
            return False
        start = self._checked(ThinkStart(prompt=live.context, sampling=Sampling(max_tokens=1)))
        text, audio = (heard, None) if isinstance(heard, str) else ("", heard)
        start.prompt.messages.add(role="user").parts.add(text=text)
        processed = await self._prompts.process(start.prompt, audio, self._speech_prompt(live.speaks))
        reply = self._reply(processed.rows, start, Clock())

        async def run() -> None:
            async with contextlib.aclosing(self._engine.stream(reply, _credit(reply, None))) as responses:
                await anext(responses)

        return await self._workers.priority.run_if_idle(run)

    async def _transcribe_by_prompt(self, recording: Recording) -> AsyncGenerator[HearResponse, None]:
        """A model with its own audio encoder needs no ASR model: it is prompted for a transcript."""
        start, encoder = self._checked(task_prompts.transcribe(recording)), self._prompts.encoder
        audio = await encoder.encode_audio(await encoder.open(recording.media))
        seconds = audio.seconds
        start.sampling.max_tokens = task_prompts.max_transcript_tokens(seconds)
        async with contextlib.aclosing(self._think(start)) as responses:
            async for response in responses:
                if response.delta.text:
                    yield HearResponse(segment=Segment(end_seconds=seconds, text=response.delta.text))
        task_prompts.check_transcript(response.done, seconds)
        done = TranscriptDone(language=recording.language, duration_seconds=seconds, stage=response.done)
        done.notices.extend(audio.notices)
        yield HearResponse(done=done)

    def _checked(self, start: ThinkStart) -> ThinkStart:
        from tutti_thinker.output.logprob_tokens import resolve_logprob_tokens
        from tutti_thinker.prompt.processor import turns_thinking_off

        sampling.check(start.sampling)
        start.sampling.seed = seed_of(start.sampling)
        defaults, direct = [self._defaults], self._family.sampling_without_thinking
        if direct and self._tokenizer.can_toggle_thinking and turns_thinking_off(start.prompt):
            defaults.insert(0, direct)
        start.sampling.CopyFrom(sampling.with_defaults(start.sampling, *defaults))
        self._prompts.check_ids(start.resume_token_ids, "resume_token_ids")
        self._prompts.check_ids(start.sampling.stop_token_ids, "stop_token_ids")
        self._prompts.check_ids(list(start.sampling.logit_bias), "logit_bias")
        resolve_logprob_tokens(start.sampling, self._tokenizer)
        self._prompts.check_ids(start.sampling.logprob_token_ids, "logprob_token_ids")
        self._prompts.check_ids(start.frames.lead_token_ids, "lead_token_ids")
        for name in start.frames.tensors:
            if all(name != spec.name for spec in self.info.gives):
                raise InvalidRequestError(
                    f"This thinker gives no tensor {quoted(name)}. Describe lists those that it gives.",
                    param="frames",
                )
        return start

    def _reply(
        self, prompt: "PromptRows", start: ThinkStart, clock: Clock, grammar: "Grammar | None" = None
    ) -> "Reply":
        from tutti_thinker.output.reply import Reply

        return Reply(prompt, start, self._family, self._tokenizer, self._engine.max_model_len, clock, grammar)


def _check_answer_size(size: int, param: str) -> None:
    if size > MAX_MESSAGE_BYTES:
        raise InvalidRequestError(
            f"The answer has {size} bytes, over the limit of {MAX_MESSAGE_BYTES}. Send {param} in parts.",
            param=param,
        )


def _check_headers(prompt: Prompt) -> None:
    from tutti_thinker.prompt.headers import check_headers

    check_headers(prompt)


async def _credit(reply: "Reply", requests: AsyncIterator[ThinkRequest] | None) -> AsyncIterator["Update"]:
    if requests is not None:
        async for credit in rpc.read_each(requests, "credit"):
            yield functools.partial(reply.grant, credit.rows)
    yield reply.end_credit
