"""What SmolVLM's tiles and frames gain, and what they cost: right answers about drawn pictures and videos.

The thinker runs in this process. The cost is its CPU time to the first token about a file that it has not
seen, so it depends little on what else the machine is doing.
"""

import argparse
import asyncio
import collections
import random
import re
import statistics
import time

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from benchmarks.report import machine
from tests.support import pictures
from tests.support.engines import LocalThinker, prompt_processor
from tutti.v1.prompt_pb2 import Prompt

SETTINGS = {
    "1-tile": ("IMAGE", {}),
    "5-tiles": ("IMAGE", {"max_pixels": 4 * 512**2}),
    "13-tiles": ("IMAGE", {"detail": "DETAIL_HIGH"}),
    "2-frames": ("VIDEO", {"num_frames": 2}),
    "4-frames": ("VIDEO", {"num_frames": 4}),
    "10-frames": ("VIDEO", {"detail": "DETAIL_HIGH"}),
}
COLOURS = ("red", "green", "blue", "yellow", "purple", "orange")
WORDS = ("garden", "window", "planet", "coffee", "silver", "monkey", "bridge", "winter", "forest", "pencil")
COUNTS = {2: "two", 3: "three", 4: "four", 5: "five"}
VIDEO_SECONDS, VIDEO_FPS = 10, 4


def draw_picture(seed):
    """A slide of 1600 × 1200, and for each skill a question and a pattern that a right answer contains."""
    rng = random.Random(seed)
    title, colour, count = rng.choice(WORDS), rng.choice(COLOURS), rng.choice(list(COUNTS))
    room, code = rng.randrange(1000, 10000), rng.randrange(1000, 10000)
    image = Image.new("RGB", (1600, 1200), "white")
    draw = ImageDraw.Draw(image)
    draw.text((100, 60), title.title(), "black", ImageFont.load_default(120))
    for place in rng.sample(range(8), count):
        draw.circle((250 + 360 * (place % 4), 420 + 320 * (place // 4)), 110, colour)
    draw.text((100, 1000), f"Room number: {room}", "black", ImageFont.load_default(36))
    draw.text((1100, 1100), f"Order code: {code}", "black", ImageFont.load_default(16))
    return pictures.picture(image, "JPEG", quality=90), {
        "colour": ("What color are the circles?", colour),
        "count": ("How many circles are there?", f"{count}|{COUNTS[count]}"),
        "title": ("What is the title?", title),
        "36 px text": ("What is the room number?", str(room)),
        "16 px text": ("What is the order code?", str(code)),
    }


def draw_video(seed):
    """Three scenes of unequal length, with a word and a coloured circle. The second has a number."""
    rng = random.Random(seed)
    colours, (first, last) = rng.sample(COLOURS, 3), rng.sample(WORDS, 2)
    number, start = rng.randrange(10, 100), rng.uniform(2, 6)
    ends = start, start + rng.uniform(1.5, 3)

    def frame(seconds):
        scene = sum(seconds >= end for end in ends)
        image = Image.new("RGB", (640, 360), "white")
        draw = ImageDraw.Draw(image)
        draw.text((40, 20), (first, str(number), last)[scene], "black", ImageFont.load_default(64))
        draw.circle((120 + 40 * seconds, 240), 80, colours[scene])
        return np.asarray(image)

    frames = map(frame, np.arange(VIDEO_SECONDS * VIDEO_FPS) / VIDEO_FPS)
    return pictures.video(frames, VIDEO_FPS, "mp4"), {
        "first colour": ("What color is the circle at the start of the video?", colours[0]),
        "last colour": ("What color is the circle at the end of the video?", colours[2]),
        "first word": ("What word is shown at the start of the video?", first),
        "last word": ("What word is shown at the end of the video?", last),
        "short scene": ("Which two-digit number is shown in large print?", str(number)),
    }


async def measure(thinker, setting, files, verbose):
    """The right answers for each skill, and the median CPU seconds to a file's first token."""
    (modality, options), processor = SETTINGS[setting], prompt_processor(thinker)
    right, costs = collections.Counter(), []
    for seed in range(files):
        data, questions = (draw_picture if modality == "IMAGE" else draw_video)(seed)
        media = {"media": {"modality": f"MODALITY_{modality}", "data": data, "options": options}}
        for number, (skill, (question, pattern)) in enumerate(questions.items()):
            prompt = Prompt(
                messages=[{"role": "user", "parts": [media, {"text": f"{question} Answer briefly."}]}]
            )
            began = time.process_time()
            rows = (await processor.process(prompt)).rows
            if number == 0:
                thinker.answer(rows, max_tokens=1)
                costs.append(time.process_time() - began)
            text = thinker.answer(rows, max_tokens=20).text
            right[skill] += bool(re.search(rf"\b({pattern})\b", text, re.IGNORECASE))
            if verbose:
                print(f"  {skill}, {pattern}: {text!r}", flush=True)
    return right, statistics.median(costs)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", default=["smolvlm", "smolvlm2"])
    parser.add_argument("--settings", nargs="+", choices=SETTINGS, default=list(SETTINGS))
    parser.add_argument("--files", type=int, default=8, help="pictures or videos for each setting")
    parser.add_argument("--float32", action="store_true", help="in place of int8")
    parser.add_argument("--verbose", action="store_true", help="print each answer")
    arguments = parser.parse_args()
    precision = {"dtype": "float32"} if arguments.float32 else {"quantization": "int8"}
    print(machine())
    for model in arguments.models:
        thinker = LocalThinker(model, threads=1, **precision)
        for setting in arguments.settings:
            right, cost = asyncio.run(measure(thinker, setting, arguments.files, arguments.verbose))
            skills = ", ".join(f"{skill} {count}" for skill, count in right.items())
            total = f"{right.total()} of {arguments.files * len(right)}"
            print(f"{model}, {setting}: {total} right ({skills}), {cost:.1f} CPU s", flush=True)


if __name__ == "__main__":
    main()
