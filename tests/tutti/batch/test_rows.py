import base64
import json

import pytest

from tutti.batch.attach import Attached
from tutti.batch.rows import asking, read_rows, row_of
from tutti.errors import TuttiError


def rows_of(tmp_path, data):
    (tmp_path / "input").write_bytes(data if isinstance(data, bytes) else data.encode())
    return list(read_rows(tmp_path / "input"))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("spell", [str, lambda text: json.dumps(asking(text), ensure_ascii=False)])
def test_a_file_as_people_save_it(tmp_path, encoding, end, spell):
    prompts = ["[Task] Ça\u2028va?", "{name} says 42"]
    rows = rows_of(
        tmp_path, end.join(["", spell(prompts[0]), " \t", spell(prompts[1]) + " "]).encode(encoding)
    )
    assert [(row.number, row.line, row.body) for row in rows] == [
        (1, 2, asking(prompts[0])),
        (2, 4, asking(prompts[1])),
    ]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
def test_a_few_control_characters_after_any_byte_order_mark_are_text(tmp_path, encoding):
    prompt = "\x1b[31m错误\x1b[0m\x01"
    assert [row.body for row in rows_of(tmp_path, f"\ufeff{prompt}\r\n".encode(encoding))] == [asking(prompt)]


def test_each_form_of_line(tmp_path):
    turns = asking("Hi")["messages"]
    lines = [
        {"messages": turns, "max_tokens": 3, "id": 7},
        turns,
        "Hi",
        {"custom_id": "a", "method": "POST", "url": "/v1/chat/completions", "body": {"messages": turns}},
        {"prompt": "Hi", "video": "a.mp4", "audio": {"voice": "x"}},
    ]
    rows = rows_of(tmp_path, "\n".join(map(json.dumps, lines)))
    parts = [{"type": "video", "video": "a.mp4"}, {"type": "text", "text": "Hi"}]
    assert [(row.body, row.extras, row.is_openai) for row in rows] == [
        ({"messages": turns, "max_tokens": 3}, {"id": 7}, False),
        (asking("Hi"), {}, False),
        (asking("Hi"), {}, False),
        (asking("Hi"), {"custom_id": "a"}, True),
        (asking(parts) | {"audio": {"voice": "x"}}, {"prompt": "Hi", "video": "a.mp4"}, False),
    ]


@pytest.mark.parametrize(
    ("line", "words"),
    [
        (b'{"prompt": "cut', "not valid JSON"),
        (b"{'prompt': 'Hi'}", "not valid JSON"),
        (b"[" * 100_000, "not valid JSON"),
        (b'{"prompt": "caf\xe9"}', "not UTF-8"),
        (b'{"text": "Hi"}', "neither"),
        (b'{"prompt": "Hi", "image": "a.png", "image": "b.png"}', "'image' twice"),
        (b'[{"prompt": "a"}, {"prompt": "b"}]', "one row a line"),
        (b'{"custom_id": "a", "url": "/v1/embeddings", "body": {}}', "must have the url"),
    ],
    ids=lambda value: repr(value)[:20],
)
def test_a_bad_line_harms_no_other(tmp_path, line, words):
    bad, good = rows_of(tmp_path, line + b'\n{"prompt": "Hi"}')
    assert words in bad.problem
    assert (good.problem, good.line) == ("", 2)


@pytest.mark.parametrize(
    ("data", "words"),
    [
        (b"\n \n", "is empty"),
        (b'[\n {"prompt": "Hi"},\n]', "not valid JSON.*line 3"),
        (b'[{"prompt": "a"}, {"prom', "not valid JSON"),
        (b"[]", "no rows"),
        (b'```json\n[\n{\n"prompt": "Hi"\n}\n]\n```', "before its JSON"),
        (b"id,prompt\n", "no rows"),
        (b"id,sentence\n1,Hi\n", "no column named prompt"),
        (b'id,prompt\n1,"Hi\n2,Bye\n', "stray quote in the row at line 2"),
        (b"prompt,image,image\nHi,a.png,b.png\n", "two columns named 'image'"),
        (b"PK\0\0", "not text"),
        (b"\0\0\0\x18ftypmp42", "not text"),
        (b"\0\1\2\xfe" * 9, "not text"),
    ],
)
def test_a_file_that_has_no_lines(tmp_path, data, words):
    with pytest.raises(TuttiError, match=words):
        rows_of(tmp_path, data)


@pytest.mark.parametrize(
    "part",
    [
        {"type": "video", "path": "my clips/a.mp4", "fps": 1},
        {"type": "video", "video": {"path": "my clips/a.mp4", "bytes": None}, "fps": 1},
        {"type": "video", "video": {"path": "gone.mp4", "bytes": "ZmlsbQ=="}, "fps": 1},
        {"type": "video", "video": {"bytes": list(b"film")}, "fps": 1},
        {"type": "video", "video": "my clips/a.mp4", "fps": 1},
        {"video": "my clips\\a.mp4", "text": None, "fps": 1},
        {"type": "video", "video": "file://FOLDER/my clips/a.mp4", "fps": 1},
        {"type": "video_url", "video_url": {"url": "file://FOLDER/my%20clips/a.mp4"}, "fps": 1},
    ],
)
def test_each_way_to_name_a_file(tmp_path, part):
    (tmp_path / "my clips").mkdir()
    (tmp_path / "my clips" / "a.mp4").write_bytes(b"film")
    part = json.loads(json.dumps(part).replace("FOLDER", str(tmp_path)))
    linked = {"type": "image", "image": "https://example.com/a.png"}
    request = Attached(asking([part, linked, {"text": "Hi"}]), tmp_path)
    url = f"data:application/octet-stream;base64,{base64.b64encode(b'film').decode()}"
    assert request.file_bytes == 4
    assert json.loads(request.encode())["messages"][0]["content"] == [
        {"type": "video_url", "video_url": {"url": url}, "fps": 1},
        {"type": "image_url", "image_url": {"url": linked["image"]}},
        {"type": "text", "text": "Hi"},
    ]


@pytest.mark.parametrize(
    ("place", "words"),
    [
        ("lost.mp4", "no file"),
        ("x" * 5000, "no file"),
        (7, "one path"),
        (["1.png"], "list of frames"),
        ({"bytes": "?"}, "as base64"),
        ({"array": [0.5]}, "sampling_rate"),
        ("big", "limit"),
    ],
)
def test_a_file_that_cannot_be_sent(tmp_path, place, words):
    with (tmp_path / "big").open("wb") as file:
        file.truncate(200 << 20)
    with pytest.raises(TuttiError, match=words):
        Attached(asking([{"type": "video", "video": place}]), tmp_path)


def test_a_request_field_that_pandas_left_empty_is_not_set():
    row = row_of(1, 1, {"prompt": "Hi", "max_tokens": float("nan"), "seed": 0})
    assert set(row.body) == {"messages", "seed"}
