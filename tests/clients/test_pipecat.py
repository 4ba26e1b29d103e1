"""Pipecat's pipelines, with the caller in place of a transport."""

import asyncio
import contextlib
import functools

import numpy as np
import pytest
from pipecat.audio.vad.silero import SileroVADAnalyzer
from pipecat.frames.frames import InputAudioRawFrame, InterruptionFrame, LLMRunFrame, TranscriptionFrame
from pipecat.observers.base_observer import BaseObserver
from pipecat.pipeline.pipeline import Pipeline
from pipecat.pipeline.worker import PipelineWorker
from pipecat.processors.aggregators.llm_context import LLMContext
from pipecat.processors.aggregators.llm_response_universal import (
    LLMContextAggregatorPair,
    LLMUserAggregatorParams,
)
from pipecat.services.llm_service import FunctionCallParams
from pipecat.services.openai.llm import OpenAILLMService
from pipecat.services.openai.realtime import events
from pipecat.services.openai.realtime.llm import OpenAIRealtimeLLMService
from pipecat.services.openai.responses.llm import OpenAIResponsesHttpLLMService
from pipecat.services.openai.stt import OpenAIRealtimeSTTService, OpenAISTTService
from pipecat.services.openai.tts import OpenAITTSService
from pipecat.transports.base_input import BaseInputTransport
from pipecat.transports.base_output import BaseOutputTransport
from pipecat.transports.base_transport import TransportParams
from pipecat.workers.runner import WorkerRunner
from soxr import ResampleStream

from examples.pipecat_bot import make_bot
from tests.clients.caller import (
    FACT,
    MODEL,
    QUESTION,
    RATE,
    REALTIME_URL,
    URL,
    Place,
    expect,
    interruption,
    spoken_turn,
    tool_call,
)


class Microphone(BaseInputTransport):
    def __init__(self, caller):
        super().__init__(TransportParams(audio_in_enabled=True))
        self._caller = caller

    async def start(self, frame):
        await super().start(frame)
        await self.set_transport_ready(frame)
        self._recording = self.create_task(self._record())

    async def cancel(self, frame):
        await self.cancel_task(self._recording)
        await super().cancel(frame)

    async def _record(self):
        resampler = ResampleStream(RATE, self.sample_rate, 1, "int16")
        async for pcm in self._caller.microphone():
            if audio := resampler.resample_chunk(np.frombuffer(pcm, np.int16)).tobytes():
                await self.push_audio_frame(InputAudioRawFrame(audio, self.sample_rate, 1))


class Loudspeaker(BaseOutputTransport):
    def __init__(self, caller):
        super().__init__(TransportParams(audio_out_enabled=True))
        self._speaker = caller.loudspeaker

    async def start(self, frame):
        await super().start(frame)
        await self.set_transport_ready(frame)

    async def process_frame(self, frame, direction):
        await super().process_frame(frame, direction)
        if isinstance(frame, InterruptionFrame):
            self._speaker.stop()

    async def write_audio_frame(self, frame):
        self._speaker.play(frame.audio)
        await asyncio.sleep(self._speaker.seconds_left - 0.1)
        return True


class Transcripts(BaseObserver):
    def __init__(self, caller):
        super().__init__()
        self._caller = caller

    async def on_push_frame(self, data):
        if isinstance(data.frame, TranscriptionFrame):
            self._caller.transcripts.append(data.frame.text)


def llm(service=OpenAILLMService):
    return service(settings=service.Settings(model=MODEL))


def cascade(user):
    return [OpenAISTTService(), user, llm(), OpenAITTSService()]


def streaming_stt(user):
    return [OpenAIRealtimeSTTService(api_key="none", base_url=REALTIME_URL), user, llm(), OpenAITTSService()]


def responses(user):
    return [OpenAISTTService(), user, llm(OpenAIResponsesHttpLLMService), OpenAITTSService()]


def realtime(user, tools=None, **audio):
    """Pipecat shows no transcripts unless they are asked for."""
    heard = events.AudioInput(transcription=events.InputAudioTranscription(), **audio)
    session = events.SessionProperties(audio=events.AudioConfiguration(input=heard), tools=tools)
    settings = OpenAIRealtimeLLMService.Settings(session_properties=session)
    return [user, OpenAIRealtimeLLMService(api_key="none", base_url=REALTIME_URL, settings=settings)]


def realtime_with_hints(user):
    noise_reduction = events.InputAudioNoiseReduction(type="near_field")
    return realtime(user, turn_detection=events.SemanticTurnDetection(), noise_reduction=noise_reduction)


def realtime_with_own_vad(user):
    return realtime(user, turn_detection=False)


def bot(caller, services, **context):
    listening = LLMUserAggregatorParams(vad_analyzer=SileroVADAnalyzer())
    user, assistant = LLMContextAggregatorPair(LLMContext(**context), user_params=listening)
    return PipelineWorker(Pipeline([Microphone(caller), *services(user), Loudspeaker(caller), assistant]))


@contextlib.asynccontextmanager
async def running(worker, caller):
    worker.add_observer(Transcripts(caller))
    worker.add_event_handler("on_pipeline_error", lambda _, frame: caller.errors.append(frame.error))
    runner = WorkerRunner(handle_sigint=False)
    await runner.add_workers(worker)
    task = asyncio.create_task(runner.run())
    try:
        yield
    finally:
        await worker.cancel()
        await task


async def test_the_example(caller):
    async with running(make_bot(URL, Microphone(caller), Loudspeaker(caller)), caller):
        await spoken_turn(caller)


@pytest.mark.parametrize("services", [streaming_stt, responses, realtime, realtime_with_hints])
async def test_a_spoken_turn(caller, services):
    async with running(bot(caller, services), caller):
        await spoken_turn(caller)


@pytest.mark.parametrize("services", [cascade, realtime, realtime_with_own_vad])
async def test_an_interruption(caller, services):
    async with running(bot(caller, services), caller):
        await interruption(caller)


@pytest.mark.parametrize("services", [cascade, realtime])
async def test_a_tool_call(caller, services):
    async def get_weather(params: FunctionCallParams, city: str):
        """Get the weather in a city.

        Args:
            city: The city's name.
        """
        await params.result_callback(caller.weather(city))

    if services is realtime:  # It sends a context's tools only after the first turn has begun.
        services = functools.partial(realtime, tools=[get_weather])
    async with running(bot(caller, services, tools=[get_weather]), caller):
        await tool_call(caller)


@pytest.mark.parametrize("services", [cascade, realtime])
async def test_the_bot_speaks_first(caller, services):
    worker = bot(caller, services, messages=[{"role": "developer", "content": QUESTION}])
    async with running(worker, caller):
        await worker.queue_frame(LLMRunFrame())
        await caller.hear("Paris")


@pytest.mark.parametrize("service", [OpenAILLMService, OpenAIResponsesHttpLLMService])
async def test_structured_output(service):
    context = LLMContext([{"role": "user", "content": FACT}])
    text = await llm(service).run_inference(context, response_schema=Place.model_json_schema())
    expect("Paris", Place.model_validate_json(text).city)
