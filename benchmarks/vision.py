"""The first token about a picture and about a video, beside llama.cpp's server with the same model and tiles.

llama.cpp adds a tile of the whole picture even to a picture of one tile. So for a video it gets half as many
pictures as Tutti takes frames, which makes the same number of tiles, and it has no video to decode.
"""

import argparse
import base64
import contextlib
import functools
import itertools

import httpx

from benchmarks.client import Client, body, said
from benchmarks.peers.servers import llama_cpp_vision
from benchmarks.report import Table, machine, take_turns
from tests.support.pictures import frames, picture, pixels, video
from tests.support.processes import ServerProcess
from tutti.catalogue import resolve
from tutti.settings import DEFAULT_VISION_MODEL

TILE, FRAMES, SECONDS = 512, 4, 10
TARGET = 1.5
# The bits of each one's weights, and its flags.
OURS = {
    "int8": (8, ("--quantization", "int8")),
    "bfloat16": (16, ("--dtype", "bfloat16", "--quantization", "none")),
}
# The decoder's weights, the encoder's, and flash attention.
WEIGHTS = (("Q8_0", "q8_0"), ("Q8_0", "f16"), ("Q8_0", "bf16"), ("f16", "f16"), ("bf16", "bf16"))
PEERS = [(*weights, flash) for weights, flash in itertools.product(WEIGHTS, ("on", "off"))]


def part(kind, mime, data, **options):
    return {"type": kind, kind: {"url": f"data:{mime};base64,{base64.b64encode(data).decode()}", **options}}


def photo(seed, height=1200, width=1600, **options):
    return part("image_url", "image/jpeg", picture(pixels(height, width, seed), "JPEG"), **options)


@functools.cache
def clip(seed):
    data = video(frames(SECONDS * 24, 360, 640, seed), fps=24, kind="mp4")
    return part("video_url", "video/mp4", data, num_frames=FRAMES)


def stills(seed):
    return [photo(FRAMES * seed + n, 360, 640) for n in range(FRAMES // 2)]


# By name: the longest edge for llama.cpp, and the media for Tutti and for llama.cpp, from a seed.
WORK = {
    "a photo, 5 tiles": (2 * TILE, lambda n: [photo(n, max_pixels=4 * TILE**2)], lambda n: [photo(n)]),
    f"a {SECONDS} s video, {FRAMES} tiles": (TILE, lambda n: [clip(n)], stills),
}


class Side(Client):
    def first_token(self, media, question="What does this show?"):
        return self.ask([[said([*media, {"type": "text", "text": question}])]], tokens=2)[0].first_token

    def prompt_tokens(self, media):
        request = body([said(media)], 1, stream=False, stream_options=None)
        headers = {"content-type": "application/json"}
        reply = httpx.post(f"{self.server.url}/v1/chat/completions", content=request, headers=headers)
        return reply.json()["usage"]["prompt_tokens"]


def peer(model, setting, edge):
    return llama_cpp_vision(model, *setting[:2], edge, "--flash-attn", setting[2])


def fastest_settings(model):
    """llama.cpp's best setting for each number of bits. It may use more bits, where that is faster."""
    times = {}
    for setting in PEERS:
        with peer(model, setting, TILE) as server:
            side = Side(server)
            times[setting] = min(side.first_token([photo(seed)]) for seed in range(2))
        print(f"llama.cpp {' '.join(setting)}: {times[setting]:.2f} s for two tiles", flush=True)
    sixteen = [setting for setting in PEERS if "Q8_0" not in setting]
    return {8: min(PEERS, key=times.get), 16: min(sixteen, key=times.get)}


def compare(table, name, ours, theirs, work, rounds, label):
    _, own_media, their_media = work
    sides = {"ours": lambda n: ours.first_token(own_media(n))}
    sides["again"] = lambda n: ours.first_token(own_media(n), "Which colours are there?")
    sides["theirs"] = lambda n: theirs.first_token(their_media(n))
    times = take_turns(sides, rounds)
    # A tile is 64 tokens. Tutti's prompt may be the longer one, since it gives each frame's time.
    own, other = ours.prompt_tokens(own_media(rounds)), theirs.prompt_tokens(their_media(rounds))
    assert other < own + 64, f"llama.cpp saw more tiles: {other} tokens against {own}"
    table.add(name, times["ours"], times["theirs"], target=TARGET, peer=label)
    table.add(f"{name}: a second question", times["again"], times["ours"], target=5, peer="our first")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_VISION_MODEL)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    print(machine())
    checkpoint = resolve(args.model).checkpoint
    best = fastest_settings(checkpoint)
    table = Table("llama.cpp")
    for own, (bits, flags) in OURS.items():
        with contextlib.ExitStack() as stack:
            lean = ("--device", "cpu", "--text-only", "--asr-model", "none")
            ours = Side(stack.enter_context(ServerProcess("serve", args.model, *lean, *flags)))
            for name, work in WORK.items():
                with peer(checkpoint, best[bits], work[0]) as server:
                    label = "{} with {}, -fa {}".format(*best[bits])
                    compare(table, f"{own}: {name}", ours, Side(server), work, args.rounds, label)
    table.finish()


if __name__ == "__main__":
    main()
