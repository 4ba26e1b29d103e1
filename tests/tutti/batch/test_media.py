"""Rows as other tools and data sets write them."""

import base64
import io
import json
import wave

import pytest
from PIL import Image

from tutti.batch.attach import Attached
from tutti.batch.rows import asking, row_of

HI = asking("Hi")


def shown(fields):
    """Each turn as one string, with its media in brackets."""
    row = row_of(1, 1, fields)
    assert (row.problem, row.warnings) == ("", ())

    def part(x):
        return x["text"] if x["type"] == "text" else f"[{x['type']} {x[x['type']]}]"

    turns = [(turn["role"], turn["content"]) for turn in row.body["messages"]]
    return [f"{role}: {x if isinstance(x, str) else ''.join(map(part, x))}" for role, x in turns]


@pytest.mark.parametrize("text", [HI, {"prompt": "Hi"}, {"Question": "Hi"}, {"custom_id": "a", "body": HI}])
@pytest.mark.parametrize(
    ("media", "expected"),
    [
        ({"audio": "a.wav"}, "[audio a.wav]"),
        ({"audios": ["a.wav", "b"], "images": [], "video": float("nan")}, "[audio a.wav][audio b]"),
        ({"videos": ["a.mp4"], "image": "a.png"}, "[image a.png][video a.mp4]"),
        ({"video": "a.mp4", "audio": "a.mp4"}, "[video a.mp4][audio a.mp4]"),
        ({"audio_url": "https://example.com/a"}, "[audio https://example.com/a]"),
        ({"Image URL": {"url": "a"}}, "[image {'url': 'a'}]"),
        ({"audio": {"path": "a.wav"}}, "[audio {'path': 'a.wav'}]"),
        ({"audio_filepath": "a.wav", "duration": 2}, "[audio a.wav]"),
        ({"images": "['a.png', 'b.png']"}, "[image a.png][image b.png]"),
        ({"image_2": "b.png", "image_1": "a.png"}, "[image a.png][image b.png]"),
        ({"video": "a", "video_path": "clips/a.mp4", "video_name": "Cats"}, "[video clips/a.mp4]"),
        ({"multi_modal_data": {"image": "a.png"}}, "[image a.png]"),
        ({"file_name": "a.JPG"}, "[image a.JPG]"),
        ({"wav": "a.webm"}, "[audio a.webm]"),
        ({"sound": "a dog", "video_id": "a", "image": False}, ""),
    ],
)
def test_media_beside_the_text_go_before_it(text, media, expected):
    assert shown(text | media) == [f"user: {expected}Hi"]


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        (
            asking("Is <image> in <video> or <image>?") | {"images": ["a", "b"], "videos": ["c"]},
            ["user: Is [image a] in [video c] or [image b]?"],
        ),
        (
            {
                "system": "Be brief.",
                "conversations": [
                    {"from": "human", "value": "<audio>Who?"},
                    {"from": "gpt", "value": "Ann.", "loss": True},
                    {"from": "human", "value": "And<audio>"},
                ],
                "audios": ["a", "b"],
            },
            ["system: Be brief.", "user: [audio a]Who?", "assistant: Ann.", "user: And[audio b]"],
        ),
        (
            {"conversation": [{"human": "<speech>Hi", "assistant": "Yes"}], "speech": "a.wav"},
            ["user: [audio a.wav]Hi"],
        ),
        (
            {"instruction": "Add.", "input": "1 2", "history": [["A", "B"]]},
            ["user: A", "assistant: B", "user: Add.\n1 2"],
        ),
        ({"query": "<img>a.png</img>Hi"}, ["user: [image a.png]Hi"]),
        (
            {
                "question": "<image 2> or <image 1>, <image 2>?",
                "image_1": "a",
                "image_2": "b",
                "image_3": None,
            },
            ["user: [image b] or [image a], image 2?"],
        ),
        (
            asking([{"type": "text", "text": "Hi"}, {"type": "image", "text": None}]) | {"images": ["a"]},
            ["user: Hi[image a]"],
        ),
        ({"messages": [{"role": "user", "content": "Hi", "images": ["a"]}]}, ["user: [image a]Hi"]),
        ({"custom_id": "a", "body": HI | {"audio": "a.wav"}}, ["user: [audio a.wav]Hi"]),
        (asking([{"type": "video", "video": "clips/a.mp4"}]) | {"video": "a"}, ["user: [video clips/a.mp4]"]),
        ({"prompt": None, "audio": "a.wav"}, ["user: [audio a.wav]"]),
        (
            {"prompt": "What is HTML's <video> tag?", "image": "a"},
            ["user: [image a]What is HTML's <video> tag?"],
        ),
    ],
)
def test_each_form_of_conversation(fields, expected):
    assert shown(fields) == expected


def test_the_reply_that_ends_a_training_row_is_kept_from_the_model():
    row = row_of(1, 1, {"messages": [*HI["messages"], {"role": "assistant", "content": "Hello"}]})
    assert (row.body, row.extras) == (HI, {"reference_reply": "Hello"})


def test_tools_that_are_stored_as_text():
    row = row_of(1, 1, HI | {"tools": '[{"name": "add"}]'})
    assert row.body["tools"] == [{"type": "function", "function": {"name": "add"}}]


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        (asking("<image><image>") | {"images": ["a"]}, "2 <image> in its messages, and 1"),
        (asking("<audio>") | {"audios": ["a", "b"]}, "1 <audio> in its messages, and 2"),
        (asking("<video>Hi") | {"videos": []}, "1 <video> in its messages, and 0"),
        (asking([{"type": "image"}]), "1 <image> in its messages, and 0"),
        ({"prompt": "<image 2>", "image": "a"}, "<image 2>, but no such file"),
        ({"messages": [{"role": "system", "content": "Hi"}], "image": "a"}, "no user's message"),
        ({"audio": "a.wav", "text": "Hi"}, "neither"),
        ({"prompt": None, "id": 1}, "prompt is empty"),
    ],
)
def test_a_row_whose_media_have_no_place_is_refused(fields, words):
    assert words in row_of(1, 1, fields).problem


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        (HI | {"meta": {"source": ["a.flac"]}}, "'meta' names a media file"),
        (HI | {"image": "a.png", "file": "b.png"}, "'file' names a media file"),
        ({"prompt": None, "image": "a.png"}, "prompt is empty"),
        (asking("<image>\nHi"), "'<image>' is sent as text"),
    ],
)
def test_what_looks_like_media_and_is_not_sent_gets_a_warning(fields, words):
    (warning,) = row_of(1, 1, fields).warnings
    assert words in warning


def sent_file(fields, folder):
    part = json.loads(Attached(row_of(1, 1, HI | fields).body, folder).encode())["messages"][0]["content"][0]
    (url,) = part[part["type"]].values()
    return base64.b64decode(url.partition(",")[2])


def test_a_data_sets_samples_become_a_wav_file(tmp_path):
    audio = {"path": "gone.flac", "array": [0, 0.5, -1, 1], "sampling_rate": 8000}
    with wave.open(io.BytesIO(sent_file({"audio": audio}, tmp_path))) as file:
        assert (file.getframerate(), list(memoryview(file.readframes(9)).cast("h"))) == (
            8000,
            [0, 16384, -32768, 32767],
        )


def test_a_picture_in_a_tables_cell(tmp_path):
    Image.new("RGB", (8, 8)).save(picture := io.BytesIO(), "JPEG")
    for cell in (
        base64.b64encode(picture.getvalue()).decode(),
        str({"bytes": picture.getvalue(), "path": None}),
    ):
        assert sent_file({"image": cell}, tmp_path) == picture.getvalue()
