"""`compact`'s first audio over /v1/realtime, beside the same spoken question over REST.

Both go through the `openai` SDK to one server, and take turns. REST's clock starts with its request. The
microphone plays in real time, and Realtime's clock starts when the turn is known to be over: at
`speech_stopped`, or at the client's commit. A REST client would have waited out the same silence.
"""

import argparse
import asyncio
import base64
import itertools
import time

import openai

from benchmarks.report import Table, machine
from tests.gateway.api.realtime.client import speech
from tests.support.processes import ServerProcess
from tutti.bench.prompts import THINGS
from tutti.sound import whole_file

TOKENS = 32
PIECE_SECONDS = 0.02
PIECE_BYTES = 960
# With a commit both doors do the same work, so this much is left for the noise between two runs.
SAME = 0.95
# The thinker keeps each file's transcript. A little silence of a new length makes each a new file.
_paddings = (bytes(2 * samples) for samples in itertools.count(1))


async def over_rest(client, pcm):
    data = base64.b64encode(whole_file(pcm + next(_paddings), "wav")).decode()
    part = {"type": "input_audio", "input_audio": {"data": data, "format": "wav"}}
    start, times = time.perf_counter(), []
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
        detection = {"input": {"turn_detection": None if commits else {"type": "server_vad"}}}
        session = {"type": "realtime", "audio": detection, "temperature": 0, "max_output_tokens": TOKENS}
        await connection.session.update(session=session)
        listening = asyncio.create_task(first_times(connection))
        if commits:
            await play(connection, pcm)
            start = time.perf_counter()
            await connection.input_audio_buffer.commit()
            await connection.response.create()
            return (await listening)["response.output_audio.delta"] - start
        microphone = asyncio.create_task(play(connection, pcm + bytes(60 * 48_000)))
        times = await listening
        microphone.cancel()
        return times["response.output_audio.delta"] - times["input_audio_buffer.speech_stopped"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=7, choices=range(1, 10), metavar="1..9")
    rounds = parser.parse_args().rounds
    sounds = [speech(f"Can you tell me something about {thing}?") for thing in THINGS[: rounds + 1]]
    print(machine())
    with ServerProcess("serve", "--device", "cpu") as server, asyncio.Runner() as runner:
        client = openai.AsyncOpenAI(base_url=f"{server.ready().url}/v1", api_key="none")
        for sound in sounds:  # So that the prefix cache does not favour whichever door asks second.
            runner.run(over_rest(client, sound))
        table = Table("Tutti over REST")
        for name, commits, target in (("server_vad", False, 1), ("manual commit", True, SAME)):
            table.compare(
                f"end of turn to first audio, {name}",
                lambda n, commits=commits: runner.run(over_realtime(client, sounds[n], commits)),
                lambda n: runner.run(over_rest(client, sounds[n])),
                rounds,
                target=target,
            )
    table.finish()


if __name__ == "__main__":
    main()
