"""From a speaker's last word to the first sound of `compact`'s reply: over /v1/realtime, and over REST.

Both go through the `openai` SDK to one server, in alternation. The microphone plays in real time. With turn
detection, the REST client waits for the same silence that the server waits for, and then sends its request.
"""

import argparse
import asyncio
import base64
import itertools
import time

import numpy as np
import openai

from benchmarks.report import Table, machine
from tests.gateway.api.realtime.client import speech
from tests.support.processes import ServerProcess
from tutti.bench.prompts import THINGS
from tutti.sound import whole_file

TOKENS = 32
PIECE_SECONDS = 0.02
PIECE_BYTES = 960
BYTES_PER_SECOND = 48_000
SILENCE_MS = 500
# With a commit both APIs do the same work, so this much is left for the noise between two runs.
SAME = 0.95
# The thinker keeps each file's transcript. A little silence of a new length makes each a new file.
_paddings = (bytes(2 * samples) for samples in itertools.count(1))


def until_last_word(pcm):
    """Without the silence that the synthesizer adds after a sentence."""
    loudness = np.abs(np.frombuffer(pcm, "<i2").astype(int))
    return pcm[: 2 * (np.flatnonzero(loudness > loudness.max() / 100)[-1] + 1)]


async def over_rest(client, pcm, wait_seconds=0):
    data = base64.b64encode(whole_file(pcm + next(_paddings), "wav")).decode()
    part = {"type": "input_audio", "input_audio": {"data": data, "format": "wav"}}
    start, times = time.perf_counter(), []
    await asyncio.sleep(wait_seconds)
    async for chunk in await client.chat.completions.create(
        model="compact",
        messages=[{"role": "user", "content": [part]}],
        modalities=["text", "audio"],
        audio={"voice": "alloy", "format": "pcm16"},
        temperature=0,
        max_tokens=TOKENS,
        stream=True,
    ):
        if (chunk.choices[0].delta.model_dump().get("audio") or {}).get("data"):
            times.append(time.perf_counter())
    return times[0] - start


async def play(connection, pcm):
    start = time.perf_counter()
    for number, at in enumerate(range(0, len(pcm), PIECE_BYTES), 1):
        await asyncio.sleep(start + number * PIECE_SECONDS - time.perf_counter())
        await connection.input_audio_buffer.append(
            audio=base64.b64encode(pcm[at : at + PIECE_BYTES]).decode()
        )


async def first_times(connection):
    """When each kind of event first came."""
    times = {}
    async for event in connection:
        assert event.type != "error", event
        times.setdefault(event.type, time.perf_counter())
        if event.type == "response.done":
            break
    return times


async def over_realtime(client, pcm, commits):
    async with client.realtime.connect(model="compact") as connection:
        vad = {"type": "server_vad", "silence_duration_ms": SILENCE_MS}
        detection = {"input": {"turn_detection": None if commits else vad}}
        session = {"type": "realtime", "audio": detection, "temperature": 0, "max_output_tokens": TOKENS}
        await connection.session.update(session=session)
        listening = asyncio.create_task(first_times(connection))
        if commits:
            await play(connection, pcm)
            start = time.perf_counter()
            await connection.input_audio_buffer.commit()
            await connection.response.create()
            return (await listening)["response.output_audio.delta"] - start
        last_word = time.perf_counter() + len(pcm) / BYTES_PER_SECOND
        microphone = asyncio.create_task(play(connection, pcm + bytes(60 * BYTES_PER_SECOND)))
        times = await listening
        microphone.cancel()
        return times["response.output_audio.delta"] - last_word


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=7, choices=range(1, 10), metavar="1..9")
    rounds = parser.parse_args().rounds
    questions = (f"Can you tell me something about {thing}?" for thing in THINGS[: rounds + 1])
    sounds = [until_last_word(speech(question)) for question in questions]
    print(machine())
    with ServerProcess("serve", "--device", "cpu") as server, asyncio.Runner() as runner:
        client = openai.AsyncOpenAI(base_url=f"{server.ready().url}/v1", api_key="none")
        for sound in sounds:  # So that the prefix cache does not favour whichever API asks second.
            runner.run(over_rest(client, sound))
        table = Table("Tutti over REST")
        for name, commits, target in (("server_vad", False, 1), ("manual commit", True, SAME)):
            wait = 0 if commits else SILENCE_MS / 1000
            table.compare(
                f"last word to first audio, {name}",
                lambda n, commits=commits: runner.run(over_realtime(client, sounds[n], commits)),
                lambda n, wait=wait: runner.run(over_rest(client, sounds[n], wait)),
                rounds,
                target=target,
            )
    table.finish()


if __name__ == "__main__":
    main()
