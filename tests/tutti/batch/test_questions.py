import json

import pytest

from tutti.batch.questions import INSTRUCTION, read_questions
from tutti.batch.rows import asking
from tutti.errors import SetupError

ASKED = f"Which?\nA. red\nB. 4\nC. blue\n{INSTRUCTION}"
LISTED = {"question": "Which?", "choices": ["red", 4, "blue"]}
WRITTEN = "Which?\nA. red\nB. 4\nC. blue"


def question_of(tmp_path, row, **options):
    (tmp_path / "input").write_text(row if isinstance(row, str) else json.dumps(row))
    (question,) = read_questions(tmp_path / "input", **options)
    return question


def parts(question):
    return question.row.body["messages"][-1]["content"]


@pytest.mark.parametrize(
    "row",
    [
        LISTED | {"answer": "C"},
        LISTED | {"answer": " (c)."},
        LISTED | {"answer": "Blue"},
        LISTED | {"answer": "C. blue"},
        {"Question": "Which?", "Choice": ["A. red", "B. 4", "C. blue"], "Answer": "C"},
        {"prompt": "Which?", "options": {"A": "red", "B": "4", "C": "blue", "D": None}, "label": "C"},
        {"prompt": "Which?", "options": "A. red B. 4 C. blue", "answer": "C"},
        {"prompt": WRITTEN, "answer": "blue"},
        {"prompt": WRITTEN, "choices": LISTED["choices"], "answer": "C"},
        {"custom_id": "a", "body": asking(ASKED), "answer": "C"},
        {"conversations": [{"from": "human", "value": WRITTEN}, {"from": "gpt", "value": "Answer: C"}]},
        "question\tA\tB\tC\tD\tanswer\nWhich?\tred\t4\tblue\t\tC\n",
        "question,choices,answer\nWhich?,\"['red', '4', 'blue']\",C\n",
    ],
)
def test_each_way_to_write_a_question(tmp_path, row):
    question = question_of(tmp_path, row)
    assert (question.row.problem, question.letters, question.answer) == ("", "ABC", "C")
    assert parts(question) == [{"type": "text", "text": ASKED}]


def test_choices_that_are_only_in_the_recording(tmp_path):
    question = question_of(tmp_path, {"prompt": "", "audio": "q.wav", "choices": ["A", "B"], "answer": "B"})
    assert [part.get("text") or part["audio"] for part in parts(question) if part.get("text") != ""] == [
        "q.wav",
        INSTRUCTION,
    ]


def test_a_video_is_found_by_its_id(tmp_path):
    row = LISTED | {"video_id": "x", "answer": "A"}
    assert parts(question_of(tmp_path, row))[0]["video"] == str(tmp_path / "Videos/x/x_video.mp4")
    (tmp_path / "x.mp4").touch()
    assert parts(question_of(tmp_path, row, videos=tmp_path))[0]["video"] == str(tmp_path / "x.mp4")
    assert len(parts(question_of(tmp_path, row | {"video": "other.mp4"}))) == 2


def test_a_number_is_a_choices_text_or_else_needs_to_say_where_counting_starts(tmp_path):
    assert question_of(tmp_path, LISTED | {"answer": 4}).answer == "B"
    assert [question_of(tmp_path, LISTED | {"answer": 1}, first_index=n).answer for n in (0, 1)] == ["B", "A"]
    with pytest.raises(SetupError, match=r"line 1: .*--first-index"):
        question_of(tmp_path, LISTED | {"answer": 1})


@pytest.mark.parametrize(
    ("row", "words"),
    [
        (LISTED, 'no "answer"'),
        (LISTED | {"answer": "D"}, "not one of the choices A to C"),
        (LISTED | {"answer": ["A", "B"]}, "not one of the choices"),
        (LISTED | {"answer": "A, B"}, "not one of the choices"),
        ({"prompt": "Which?", "answer": "A"}, "no choices"),
        ({"prompt": "Which?", "choices": ["red"], "answer": "A"}, "2 to 26"),
        ({"prompt": "Which?", "A": "x", "B": "y", "C": "", "D": "z", "answer": "A"}, "Choice C is empty"),
    ],
)
def test_a_question_that_cannot_be_scored(tmp_path, row, words):
    assert words in question_of(tmp_path, row).row.problem
