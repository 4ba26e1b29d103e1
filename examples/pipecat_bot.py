"""A Pipecat voice bot on your microphone: python examples/pipecat_bot.py [URL]

It needs `pip install 'pipecat-ai[openai,local]'`. Use headphones, or the bot will hear itself.
"""

import asyncio
import sys

from pipecat.audio.vad.silero import SileroVADAnalyzer
from pipecat.pipeline.pipeline import Pipeline
from pipecat.pipeline.worker import PipelineWorker
from pipecat.processors.aggregators.llm_context import LLMContext
from pipecat.processors.aggregators.llm_response_universal import (
    LLMContextAggregatorPair,
    LLMUserAggregatorParams,
)
from pipecat.services.openai.llm import OpenAILLMService
from pipecat.services.openai.stt import OpenAISTTService
from pipecat.services.openai.tts import OpenAITTSService
from pipecat.workers.runner import WorkerRunner


def make_bot(url, microphone, loudspeaker):
    server = {"base_url": f"{url}/v1", "api_key": "none"}
    stt = OpenAISTTService(**server)
    llm = OpenAILLMService(**server, settings=OpenAILLMService.Settings(model="compact"))
    tts = OpenAITTSService(**server)
    listening = LLMUserAggregatorParams(vad_analyzer=SileroVADAnalyzer())
    user, assistant = LLMContextAggregatorPair(LLMContext(), user_params=listening)
    return PipelineWorker(Pipeline([microphone, stt, user, llm, tts, loudspeaker, assistant]))


async def main(url):
    from pipecat.transports.local.audio import (  # Needs PyAudio.
        LocalAudioTransport,
        LocalAudioTransportParams,
    )

    transport = LocalAudioTransport(LocalAudioTransportParams(audio_in_enabled=True, audio_out_enabled=True))
    runner = WorkerRunner()
    await runner.add_workers(make_bot(url, transport.input(), transport.output()))
    await runner.run()


if __name__ == "__main__":
    asyncio.run(main(sys.argv[1] if sys.argv[1:] else "http://127.0.0.1:8000"))
