"""What a video's length costs: the time to answer, and the memory to decode.

The model is a tiny Qwen3-Omni, so nearly all the time is Tutti's own: carrying, decoding and resizing. Frames
are taken at one size and rate, so ten times the length is ten times the tokens. It exits with 1 if a target
is missed.
"""

import argparse
import base64
import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import httpx
import psutil

from benchmarks.report import Table, machine, peak_memory, timed
from tests.support.processes import ServerProcess
from tests.support.qwen import tiny
from tests.support.qwen_media import film
from tutti.v1.prompt_pb2 import MediaOptions
from tutti_runtime.media.cancel import never
from tutti_thinker.media.patches import VisionSpec
from tutti_thinker.media.video.patches import video_patches
from tutti_thinker.media.video.plan import plan_video
from tutti_thinker.media.video.probe import probe_video

_PIXELS = 128 * 32 * 32
_SHORT = 4
# The allocator's own growth differs by about a tenth from run to run.
_FLAT = 1.25


def answer(server, data, **options):
    """The seconds until a reply of one token."""
    url = f"data:video/mp4;base64,{base64.b64encode(data).decode()}"
    content = [{"type": "video_url", "video_url": {"url": url}}, {"type": "text", "text": "What happens?"}]
    body = {"messages": [{"role": "user", "content": content}], "max_tokens": 1}
    body["mm_processor_kwargs"] = options | {"use_audio_in_video": True}
    address = f"{server.url}/v1/chat/completions"
    return timed(lambda: httpx.post(address, json=body, timeout=3600).raise_for_status())


def _decode(data):
    spec, process = VisionSpec(patch=16), psutil.Process()
    before, info = process.memory_info().rss, probe_video(data)
    plan, _ = plan_video(info, spec, MediaOptions(max_pixels=_PIXELS), None)
    return max(process.memory_info().rss for _ in video_patches(data, info, spec, plan, never)) - before


def decoding_memory(data):
    """The most that a fresh process grows by while it takes the frames."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_decode, data).result()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3, choices=range(1, 10), metavar="1..9")
    parser.add_argument("--tiny", action="store_true", help="only check that the benchmark runs")
    options = parser.parse_args()
    height, longest, rounds = (360, 10, 1) if options.tiny else (1080, 300, options.rounds)
    print(f"{machine()}\nH.264 at {height}p and 30 frames a second, with sound.")
    table = Table("ten times the short one")
    folder = tiny("qwen3_omni_moe", thinker_config={"text_config": {"max_position_embeddings": 32768}})
    with ServerProcess("serve", folder, "--device", "cpu", "--text-only") as server:

        def seconds(length, n):
            # Each round's file is another, so no cache helps. Round 0 only warms up.
            return answer(server.ready(), film(length if n else 2, height, length + n), max_pixels=_PIXELS)

        table.compare(
            f"time to answer about {10 * _SHORT} s of video, and about {_SHORT} s",
            lambda n: seconds(10 * _SHORT, n),
            lambda n: 10 * seconds(_SHORT, n),
            rounds,
            target=None if options.tiny else 1,
        )
        taken, peak = answer(server, film(longest, height)), peak_memory(server.popen.pid)
    short, long = (decoding_memory(film(length, height)) for length in (_SHORT, 10 * _SHORT))
    mark = table.require("flat decoding memory", options.tiny or long <= _FLAT * short)
    print(f"\nMemory to decode: {short / 1e6:.0f} MB for {_SHORT} s, {long / 1e6:.0f} MB for {10 * _SHORT} s")
    print(f"(target: at most {_FLAT}×{mark}).")
    print(
        f"{longest} s at the defaults: answered in {taken:.0f} s; all processes peak at {peak / 1e9:.1f} GB."
    )
    table.finish()


if __name__ == "__main__":
    main()
