import asyncio
import json
import subprocess
import sys

import pytest

from examples import score_videos
from tests.gateway.scripted import ACCEPTED, DONE, Stage, gateway
from tutti.v1.stage_pb2 import MODALITY_TEXT, MODALITY_VIDEO
from tutti.v1.thinker_pb2 import TextDelta, ThinkResponse


@pytest.mark.parametrize(
    ("text", "letter"),
    [
        ("B", "B"),
        (" b.", "B"),
        ("**C**", "C"),
        ("A. A dog barks", "A"),
        ("The answer is (D).", "D"),
        ("Answer: A", "A"),
        ("A dog barks, so C", "C"),
        ("The answer is A dog", None),
        ("I cannot tell.", None),
    ],
)
def test_the_letter_of_a_reply(text, letter):
    assert score_videos.letter_in(text) == letter


def test_a_question_with_an_empty_field_is_named(tmp_path):
    whole = dict.fromkeys(score_videos.FIELDS, "A")
    (tmp_path / "qa.json").write_text(json.dumps([whole, whole | {"Question": None, "Choice": []}]))
    with pytest.raises(SystemExit, match=r"Question 2 .* lacks Question, Choice"):
        score_videos.read_questions(tmp_path / "qa.json")


async def test_a_set_is_scored_overall_and_by_group(tmp_path):
    async def say_the_videos_bytes(requests, write):
        piece = (await anext(requests)).media_piece
        await write(ACCEPTED["thinker"])
        await write(ThinkResponse(delta=TextDelta(text=piece.decode())))
        await write(ThinkResponse(done=DONE))

    for name, reply in {"one": "A.", "two": "It is (B)"}.items():
        (tmp_path / name).mkdir()
        (tmp_path / name / f"{name}_video.mp4").write_text(reply)
    asked = [
        ("one", "A", "x", "30s"),
        ("two", "A", "x", "60s"),
        ("two", "B", "y", "60s"),
        ("lost", "A", "y", "60s"),
    ]
    questions = [
        {
            "video_id": name,
            "Question": "Which?",
            "Choice": ["A. This", "That"],
            "Answer": answer,
            "Type": kind,
        }
        | {"video_category": "Music", "video_duration": length}
        for name, answer, kind, length in asked
    ]
    (tmp_path / "qa.json").write_text(json.dumps(questions, indent=1), "utf-16")
    thinker = Stage("thinker", say_the_videos_bytes, inputs=[MODALITY_TEXT, MODALITY_VIDEO])
    async with gateway(thinker) as apis:
        flags = "--output-dir", "scores", "--url", str(apis.http.base_url)
        command = [sys.executable, score_videos.__file__, "qa.json", ".", *flags]
        result = await asyncio.to_thread(
            subprocess.run, command, cwd=tmp_path, capture_output=True, text=True
        )
    assert result.returncode == 1, result.stderr
    assert [" ".join(line.split()) for line in result.stdout.splitlines()[-8:]] == [
        "overall 50.0% 2 of 4",
        "Type x 50.0% 1 of 2",
        "Type y 50.0% 1 of 2",
        "video_category Music 50.0% 2 of 4",
        "video_duration 30s 100.0% 1 of 1",
        "video_duration 60s 33.3% 1 of 3",
        "",
        "Counted as wrong: 1 that failed, and 0 with no letter in the reply.",
    ]
    video, text = thinker.starts[0].prompt.messages[0].parts
    assert video.media.options.use_audio_in_video
    assert text.text.startswith("Which?\nA. This\nB. That\n")
