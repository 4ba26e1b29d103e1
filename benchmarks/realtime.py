"""From a speaker's last word to the first sound of the reply at a Realtime client, with `compact`'s models.

Each recording is played in real time to each side in turn, in a new session. Its last word ends at its last
sample above 1% of full scale. A turn is cut if the server says that speech has stopped before then.
"""

import argparse
import asyncio
import base64
import contextlib
import json
import math
import statistics
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np
import websockets

from benchmarks.client import PLAIN_DECODING
from benchmarks.peers.earlier_tutti import earlier_tutti
from benchmarks.report import Targets, machine, shown, take_turns
from tests.support import smart_turn
from tests.support.clips import question
from tests.support.processes import ServerProcess
from tutti.bench.prompts import THINGS
from tutti.sound import SAMPLE_RATE
from tutti_runtime.media.audio import decode_audio

TOKENS = 32
INSTRUCTIONS = "You are a helpful and friendly assistant. Answer in less than 20 words."
OURS = {
    "server_vad": {"type": "server_vad"},
    "semantic_vad": {"type": "semantic_vad"},
    "semantic_vad, high": {"type": "semantic_vad", "eagerness": "high"},
}
RELEASE, PEER = "the release", "speech-to-speech"
# How many times longer than Tutti's fastest median theirs should be.
TARGETS = {RELEASE: 2, PEER: 4}
PIECE_SECONDS, LEAD_SECONDS, MAX_WAIT_SECONDS = 0.02, 0.3, 8
PIECE_BYTES = round(2 * SAMPLE_RATE * PIECE_SECONDS)


class Turn(NamedTuple):
    # Infinite if no reply came.
    seconds: float
    is_cut: bool


def until_last_word(data):
    samples = decode_audio(data, SAMPLE_RATE)
    samples = samples[: np.flatnonzero(np.abs(samples) > 0.01)[-1] + 1]
    return (
        (np.pad(samples, (round(LEAD_SECONDS * SAMPLE_RATE), 0)).clip(-1, 1) * 32767).astype("<i2").tobytes()
    )


def recordings(options):
    """By name. The manifest is that of `benchmarks.quality`."""
    if not options.manifest:
        return {x: until_last_word(question(f"Can you tell me something about {x}?")) for x in THINGS[:10]}
    entries = json.loads((options.manifest / "manifest.json").read_text(encoding="utf-8-sig"))
    names = [entry["file"] for entry in entries if entry["file"].startswith(tuple(options.sets))]
    sounds = {name: until_last_word((options.manifest / name).read_bytes()) for name in names}
    return {name: pcm for name, pcm in sounds.items() if len(pcm) <= options.max_seconds * 2 * SAMPLE_RATE}


async def play(socket, pcm, start):
    """Each piece is sent when a microphone would have finished recording it."""
    for number, at in enumerate(range(0, len(pcm), PIECE_BYTES), 1):
        await asyncio.sleep(start + number * PIECE_SECONDS - time.perf_counter())
        audio = base64.b64encode(pcm[at : at + PIECE_BYTES]).decode()
        await socket.send(json.dumps({"type": "input_audio_buffer.append", "audio": audio}))


async def connect(url):
    """speech-to-speech holds one session at a time, and frees it some time after its client has left."""
    address = f"ws{url.removeprefix('http')}/v1/realtime"
    async with asyncio.timeout(60):
        while True:
            socket = await websockets.connect(address, proxy=None, compression=None, max_queue=None)
            if json.loads(await socket.recv())["type"] == "session.created":
                return socket
            await socket.close()
            await asyncio.sleep(0.2)


async def measure(url, session, pcm):
    async with await connect(url) as socket:
        await socket.send(json.dumps({"type": "session.update", "session": session}))
        start, length = time.perf_counter(), len(pcm) / 2 / SAMPLE_RATE
        microphone = asyncio.create_task(play(socket, pcm + bytes(2 * SAMPLE_RATE * MAX_WAIT_SECONDS), start))
        is_cut = has_stopped = False
        try:
            async with asyncio.timeout(length + MAX_WAIT_SECONDS):
                while True:
                    event, seconds = json.loads(await socket.recv()), time.perf_counter() - start - length
                    assert event["type"] != "error", event
                    if event["type"] == "input_audio_buffer.speech_started":
                        is_cut, has_stopped = is_cut or has_stopped, False
                    elif event["type"] == "input_audio_buffer.speech_stopped":
                        is_cut, has_stopped = is_cut or seconds < 0, True
                    elif event["type"] == "response.output_audio.delta" and has_stopped and seconds > 0:
                        return Turn(seconds, is_cut)
        except TimeoutError:
            return Turn(math.inf, is_cut)
        finally:
            microphone.cancel()


def session_of(detection=None, **fields):
    pcm = {"format": {"type": "audio/pcm", "rate": SAMPLE_RATE}}
    audio = {"input": pcm | ({"turn_detection": detection} if detection else {}), "output": pcm}
    return {"type": "realtime", "instructions": INSTRUCTIONS, "audio": audio, **fields}


def start_sides(options, stack):
    """Each side's address and session."""
    greedy, sides = {"temperature": 0, "max_output_tokens": TOKENS}, {}
    flags = ("serve", "--device", "cpu", "--image-model", "none")
    if not (url := options.url):
        own = ("--turn-model", smart_turn.model_file(), *(PLAIN_DECODING if options.peer else ()))
        url = stack.enter_context(ServerProcess(*flags, *own)).ready().url
    for number, name in enumerate(options.only):
        # They share a server, and must not find each other's prompts in its prefix cache.
        sides[name] = url, session_of(OURS[name], **greedy, instructions=INSTRUCTIONS + " " * number)
    if url := options.release:
        if not url.startswith("http"):
            url = stack.enter_context(ServerProcess(*flags, **earlier_tutti(url))).ready().url
        sides[RELEASE] = url, session_of(**greedy)
    if url := options.peer:
        from benchmarks.peers.speech_to_speech import speech_to_speech  # It imports torch.

        sides[PEER] = url if url.startswith("http") else speech_to_speech(stack, TOKENS), session_of()
    return sides


def report(results):
    medians = {name: statistics.median(x.seconds for x in turns) for name, turns in results.items()}
    cuts = {name: sum(x.is_cut for x in turns) for name, turns in results.items()}
    print(f"\n| side | median | range | within twice the median | cut short |\n{'|---' * 5}|")
    targets, best = Targets(), min(OURS.keys() & results, key=medians.get)
    for name, turns in results.items():
        seconds = sorted(x.seconds for x in turns)
        within = sum(x <= 2 * medians[name] for x in seconds)
        mark = targets.require(
            "19 turns in 20 within twice the median", name != best or within >= 0.95 * len(turns)
        )
        cells = (
            shown(medians[name]),
            f"{shown(seconds[0])} to {shown(seconds[-1])}",
            f"{within} of {len(turns)}{mark}",
        )
        print(f"| {name} | {' | '.join(cells)} | {cuts[name]} |")
    for name in results:
        targets.require(f"replies from {name}", medians[name] < math.inf)
    for name in TARGETS.keys() & results:
        ratio = medians[name] / medians[best]
        mark = targets.require(f"the median against {name}", ratio >= TARGETS[name])
        print(f"{best} against {name}: {ratio:.2f}×, and the target is {TARGETS[name]}×{mark}")
    targets.require("no more turns cut than the release cuts", cuts[best] <= cuts.get(RELEASE, math.inf))
    targets.finish()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--manifest", type=Path, metavar="FOLDER", help="recordings; without it, synthetic ones"
    )
    parser.add_argument("--sets", nargs="+", default=[""], help="only the files whose names begin like this")
    parser.add_argument("--max-seconds", type=float, default=12, help="longer recordings are left out")
    parser.add_argument("--only", nargs="+", choices=OURS, default=list(OURS), help="Tutti's sides")
    parser.add_argument("--url", help="a Tutti that is running, in place of a new one")
    parser.add_argument(
        "--release", help="an earlier Tutti: a git revision, a folder of source, or an address"
    )
    parser.add_argument(
        "--peer", nargs="?", const="new", help="speech-to-speech's address; alone, starts one"
    )
    options = parser.parse_args()
    sounds = recordings(options)
    if not sounds:
        parser.error("No recording is left. Check --sets and --max-seconds.")
    # The first round only warms up.
    rounds = [until_last_word(question("Are you there?")), *sounds.values()]
    print(machine())
    with contextlib.ExitStack() as stack:
        sides = start_sides(options, stack)
        plays = {
            name: lambda n, side=side: asyncio.run(measure(*side, rounds[n])) for name, side in sides.items()
        }
        results = take_turns(plays, len(sounds))
        print(f"\n| recording | {' | '.join(results)} |\n{'|---' * (len(results) + 1)}|")
        for name, *turns in zip(sounds, *results.values(), strict=True):
            print(f"| {name} | {' | '.join(shown(x.seconds) + ', cut' * x.is_cut for x in turns)} |")
        report(results)


if __name__ == "__main__":
    main()
