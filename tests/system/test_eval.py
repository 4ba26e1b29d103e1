"""`tutti eval` on SmolVLM2's real weights, with a set that is drawn here, against transformers."""

import functools
import json
import random

import numpy as np
import pytest
import torch
from PIL import Image, ImageDraw
from transformers.modeling_outputs import BaseModelOutputWithPooling

from tests.support import clips, pictures
from tests.support.processes import ServerProcess, run_tutti
from tests.support.smolvlm import Picture, Reference, Video
from tutti.batch.questions import INSTRUCTION

pytestmark = pytest.mark.slow

MODEL = "HuggingFaceTB/SmolVLM2-500M-Video-Instruct"
COLOURS = ["red", "green", "blue", "yellow"]
WORDS = ["banana", "elephant", "window", "computer"]


def drawing(colour, count=1):
    """Discs in a row. It has the size of a tile, so nothing depends on how it is resized."""
    image, step = Image.new("RGB", (512, 512), "white"), 512 // count
    for index in range(count):
        ImageDraw.Draw(image).circle((step * (index + 0.5), 256), min(step * 0.35, 150), colour)
    return np.asarray(image)


def items():
    """The group, the picture or video, the question, the choices and the right one."""
    for colour in COLOURS:
        yield (
            "colour",
            Picture(pictures.picture(drawing(colour))),
            "What color is the circle?",
            COLOURS,
            colour,
        )
    counts = ["one", "two", "three", "four"]
    for count, word in enumerate(counts, 1):
        picture = Picture(pictures.picture(drawing("red", count)))
        yield "count", picture, "How many circles are there?", counts, word
    for first, last in [("red", "blue"), ("blue", "red"), ("green", "yellow"), ("yellow", "green")]:
        video = Video(pictures.video([drawing(first), drawing(last)], fps=1), 2)
        yield "order", video, "What color is the circle at the start of the video?", [first, last], first
    for word in WORDS:
        sound, rate = clips.spoken(f"The word is {word}.")
        video = Video(pictures.video([drawing("red")] * 2, fps=1, sound=sound, sound_rate=rate), 2)
        yield "speech", video, "Which word is spoken?", WORDS, word


@pytest.fixture(scope="module")
def scored(tmp_path_factory):
    folder, shuffle, rows, media = tmp_path_factory.mktemp("eval"), random.Random(0), [], []
    for number, (group, item, question, choices, answer) in enumerate(items()):
        (folder / str(number)).write_bytes(item.data)
        row = {"category": group, "question": question, "choices": shuffle.sample(choices, len(choices))}
        kind = "video" if isinstance(item, Video) else "image"
        rows.append(row | {kind: str(number), "answer": answer, "use_audio_in_video": group == "speech"})
        media.append(item)
    (folder / "set.json").write_text(json.dumps(rows))
    flags = "--text-only", "--dtype", "float32", "--max-model-len", 1024, "--image-model", "none"
    with ServerProcess("serve", MODEL, *flags) as server:
        result = run_tutti("eval", folder / "set.json", "-o", folder, "--url", server.ready().url)
        assert result.returncode == 0, result.stdout + server.log
    print(result.stdout)
    scores = [json.loads(line) for line in (folder / "scores.jsonl").read_text().splitlines()]
    return list(zip(rows, media, scores, strict=True)), json.loads((folder / "summary.json").read_text())


def test_the_set_scores_well_above_chance(scored):
    _, summary = scored
    assert summary["overall"]["interval"][0] > summary["overall"]["chance"] + 0.15


@torch.inference_mode()
def test_each_choice_and_its_probability_are_transformers(scored):
    reference = Reference(MODEL)

    @functools.cache
    def features(tile):
        """Many of the pictures and frames are the same, and each takes transformers seconds."""
        pixels = torch.frombuffer(bytearray(tile), dtype=torch.float32).view(1, 1, 3, 512, 512)
        return reference.model.get_image_features(pixels, return_dict=True).pooler_output[0]

    for row, item, line in scored[0]:
        letters = "ABCD"[: len(row["choices"])]
        listed = [f"{letter}. {choice}" for letter, choice in zip(letters, row["choices"], strict=True)]
        text = "\n".join([row["question"], *listed, INSTRUCTION])
        if row["use_audio_in_video"]:
            text = f'In the video, someone says: "The word is {row["answer"]}."\n\n{text}'
        ids, tiles = reference.inputs([("user", [item, text])])
        seen = BaseModelOutputWithPooling(pooler_output=[features(tile.numpy().tobytes()) for tile in tiles])
        # This model starts each of these replies with its letter.
        logits = reference.model(torch.tensor([ids]), mm_encoder_outputs={"image": seen}).logits[0, -1]
        spellings = {x: reference.tokenizer.convert_tokens_to_ids([x, f"Ġ{x}"]) for x in letters}
        expected = {letter: logits.softmax(-1)[both].sum().item() for letter, both in spellings.items()}
        assert line["probabilities"] == pytest.approx(expected, abs=2e-3), row
        assert line["choice"] == max(expected, key=expected.get)
