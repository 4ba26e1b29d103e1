"""A large file reaches the thinker unchanged, however its JSON is written."""

import base64
import json
import random
import urllib.parse

import pytest

from tests.gateway.scripted import QUESTION, Stage, gateway, think
from tutti.v1.stage_pb2 import MODALITY_AUDIO, MODALITY_IMAGE, MODALITY_TEXT
from tutti_gateway.api.rest import inline_files
from tutti_gateway.api.schemas import parsing
from tutti_gateway.media.uploads import Uploads

FILE = random.Random(0).randbytes(20_000)
TEXT = base64.b64encode(FILE).decode()


def asking(*parts, **fields):
    return json.dumps({"messages": [{"role": "user", "content": list(parts)}], **fields})


def sound(data):
    return {"type": "input_audio", "input_audio": {"data": data, "format": "wav"}}


def picture(data, kind="image/png"):
    return {"type": "image_url", "image_url": {"url": f"data:{kind};base64,{data}"}}


@pytest.fixture
async def post(monkeypatch):
    monkeypatch.setattr(inline_files, "_STEP_BYTES", 1001)

    async def script(requests, write):
        send.files = [request.media_piece async for request in requests]
        await think(requests, write)

    async def send(body):
        return await apis.http.post("/v1/chat/completions", content=body)

    send.thinker = Stage("thinker", script, inputs=[MODALITY_TEXT, MODALITY_AUDIO, MODALITY_IMAGE])
    async with gateway(send.thinker) as apis:
        yield send


async def test_every_spelling_of_base64(post):
    for body in (
        asking(sound(TEXT), picture(TEXT)),
        asking(sound(TEXT), picture(TEXT))
        .replace("/", "\\/")
        .replace("+", "\\u002B")
        .replace("=", "\\u003d"),
        asking(sound(base64.encodebytes(FILE).decode()), picture(urllib.parse.quote(TEXT, safe=""))),
        asking(sound(f"data:audio/wav;base64,{TEXT}"), picture(base64.urlsafe_b64encode(FILE).decode()[:-1])),
    ):
        assert (await post(body)).status_code == 200
        assert post.files == [FILE, FILE]
    similar = FILE[:1] + b"!" + FILE[2:]
    await post(asking(sound(TEXT), sound(base64.b64encode(similar).decode())))
    assert post.files == [FILE, similar]


@pytest.mark.parametrize("kind", ["video/webm;codecs=vp8,opus", 'video/mp4; codecs="avc1, mp4a.40.2"'])
async def test_a_type_with_a_comma_as_a_browser_writes_it(post, monkeypatch, kind):
    monkeypatch.setattr(parsing, "MAX_JSON_BYTES", 1000)
    for file in (FILE, FILE[:30]):
        text = base64.b64encode(file).decode()
        response = await post(asking(sound(f"data:{kind};base64,{text}"), picture(text, kind)))
        assert (response.status_code, post.files) == (200, [file, file])


async def test_a_data_url_without_its_header_is_quoted_as_it_was_sent(post):
    response = await post(asking({"type": "image_url", "image_url": {"url": f"data:{TEXT}"}}))
    assert "data:TYPE;base64,DATA" in response.json()["error"]["message"]


def test_many_copies_of_a_file_keep_short_keys():
    uploads = Uploads()
    keys = {uploads.add(bytearray(FILE)) for _ in range(100)}
    assert max(map(len, keys)) < 40 and all(uploads.find(key) == FILE for key in keys)


async def test_bad_base64_is_named_and_text_stays_text(post):
    for bad in (TEXT[:9000] + "!" + TEXT[9000:], TEXT + TEXT, TEXT[:9000] + "é"):
        error = (await post(asking(sound(bad)))).json()["error"]
        assert (error["code"], error["param"]) == (
            "invalid_base64",
            "messages[0].content[0].input_audio.data",
        )
    quoted = json.dumps({"data": TEXT})
    tool = {"type": "function", "function": {"name": "f", "parameters": {"default": {"data": TEXT}}}}
    assert (
        await post(asking({"type": "text", "text": quoted}, sound(TEXT), tools=[tool]))
    ).status_code == 200
    prompt = post.thinker.starts[-1].prompt
    assert (prompt.messages[0].parts[0].text, json.loads(prompt.tools[0]), post.files) == (
        quoted,
        tool,
        [FILE],
    )
    response = await post(json.dumps({**QUESTION, "user": "x" * (33 << 20)}))
    assert (response.status_code, "32 MiB" in response.text) == (413, True)


async def test_no_file_counts_towards_the_limit_on_json(post, monkeypatch):
    monkeypatch.setattr(parsing, "MAX_JSON_BYTES", len(TEXT) + 1000)
    schema, files = {"const": {"data": TEXT}}, [sound(TEXT)] * 2
    for body in (
        asking(*files).encode("utf-16"),
        asking(*files).encode("utf-32-be"),
        asking(*[sound(f"data:audio/wav,{TEXT}")] * 2),
        asking(*files, tools=[{"function": {"name": "f", "parameters": schema}}]),
        asking(*files, structured_outputs={"json": schema}),
    ):
        assert ((await post(body)).status_code, post.files) == (200, [FILE, FILE])
    assert json.loads(post.thinker.starts[-1].prompt.output_format.json_schema) == schema
