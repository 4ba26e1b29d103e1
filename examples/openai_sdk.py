"""A streamed, spoken answer with OpenAI's SDK: python examples/openai_sdk.py [URL]"""

import base64
import sys
import wave

from openai import OpenAI

url = sys.argv[1] if sys.argv[1:] else "http://127.0.0.1:8000"
client = OpenAI(base_url=f"{url}/v1", api_key="none")
stream = client.chat.completions.create(
    model=client.models.list().data[0].id,
    messages=[{"role": "user", "content": "Why is the sky blue?"}],
    modalities=["text", "audio"],
    audio={"voice": "alloy", "format": "pcm16"},
    max_tokens=24,
    stream=True,
)
with wave.open("answer.wav", "wb") as file:
    file.setparams((1, 2, 24_000, 0, "NONE", ""))
    for chunk in stream:
        delta = chunk.choices[0].delta
        print(delta.content or "", end="", flush=True)
        audio = delta.model_dump().get("audio") or {}
        file.writeframes(base64.b64decode(audio.get("data") or ""))
print()
