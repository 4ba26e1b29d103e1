"""Offline inference to a WAV file, without a running server: python examples/offline.py"""

from tutti.client import serve

with serve("compact") as client:
    reply = client.chat("Why is the sky blue?", speak=True, max_tokens=24)
print(reply.text)
reply.save("answer.wav")
