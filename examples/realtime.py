"""A spoken question and its spoken answer over /v1/realtime: python examples/realtime.py [URL]

It needs `pip install 'openai[realtime]'`. Audio from the server's TTS replaces a microphone.
"""

import asyncio
import base64
import sys
import wave

from openai import AsyncOpenAI

CHUNK_BYTES = 4800  # 100 ms of 16-bit mono at 24 kHz


async def speak(connection, audio):
    """Sends audio in real time like a microphone, then silence. The server's VAD ends the turn."""
    while True:
        chunk, audio = audio[:CHUNK_BYTES].ljust(CHUNK_BYTES, b"\0"), audio[CHUNK_BYTES:]
        await connection.input_audio_buffer.append(audio=base64.b64encode(chunk).decode())
        await asyncio.sleep(0.1)


async def listen(connection, file):
    async for event in connection:
        if event.type == "conversation.item.input_audio_transcription.completed":
            print("You:", event.transcript)
        elif event.type == "response.output_audio.delta":
            file.writeframes(base64.b64decode(event.delta))
        elif event.type == "response.output_audio_transcript.done":
            print("Tutti:", event.transcript)
        elif event.type == "error":
            raise RuntimeError(event.error.message)
        elif event.type == "response.done":
            return


async def main(url):
    client = AsyncOpenAI(base_url=f"{url}/v1", api_key="none")
    question = await client.audio.speech.create(
        model="tts-1", voice="alloy", input="Why is the sky blue?", response_format="pcm"
    )
    async with client.realtime.connect(model="gpt-realtime") as connection:
        await connection.session.update(session={"type": "realtime", "max_output_tokens": 24})
        microphone = asyncio.create_task(speak(connection, question.content))
        with wave.open("answer.wav", "wb") as file:
            file.setparams((1, 2, 24_000, 0, "NONE", ""))
            await listen(connection, file)
        microphone.cancel()


asyncio.run(main(sys.argv[1] if sys.argv[1:] else "http://127.0.0.1:8000"))
