"""A spoken answer from a voice pipeline of OpenAI's Agents SDK: python examples/agents_sdk.py [URL]

It needs `pip install 'openai-agents[voice]'`. Audio from the server's TTS replaces a microphone.
"""

import asyncio
import sys
import wave

import numpy as np
from agents import Agent, set_default_openai_client, set_tracing_disabled
from agents.voice import AudioInput, SingleAgentVoiceWorkflow, VoicePipeline
from openai import AsyncOpenAI


async def main(url):
    client = AsyncOpenAI(base_url=f"{url}/v1", api_key="none")
    set_default_openai_client(client, use_for_tracing=False)
    set_tracing_disabled(True)  # Traces would go to OpenAI.
    question = await client.audio.speech.create(
        model="tts-1", voice="alloy", input="What is the capital of France?", response_format="pcm"
    )
    agent = Agent(name="Assistant", instructions="You are a helpful assistant.", model="compact")
    pipeline = VoicePipeline(workflow=SingleAgentVoiceWorkflow(agent))
    answer = await pipeline.run(AudioInput(np.frombuffer(question.content, np.int16)))
    with wave.open("answer.wav", "wb") as file:
        file.setparams((1, 2, 24_000, 0, "NONE", ""))
        async for event in answer.stream():
            if event.type == "voice_stream_event_audio":
                file.writeframes(event.data.tobytes())
    print(answer.total_output_text)


if __name__ == "__main__":
    asyncio.run(main(sys.argv[1] if sys.argv[1:] else "http://127.0.0.1:8000"))
