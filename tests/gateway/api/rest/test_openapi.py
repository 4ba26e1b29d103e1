"""/openapi.json against what the routes really take and give."""

import json
import re
from pathlib import Path

import httpx
import pytest
from jsonschema import Draft202012Validator
from openapi_spec_validator import validate

from tests.gateway.api.realtime.transport.caller import CALLS, SDP, caller
from tests.gateway.scripted import ACCEPTED, DONE, QUESTION, SPOKEN, Stage, chain, gateway, think
from tutti.errors import InvalidRequestError, TuttiError
from tutti.v1.prompt_pb2 import Segment, TranscriptDone
from tutti.v1.stage_pb2 import MODALITY_AUDIO, MODALITY_TEXT, Notice
from tutti.v1.thinker_pb2 import HearResponse, TextDelta, ThinkResponse
from tutti_gateway.api import rest
from tutti_gateway.api.realtime.transport.routes import RealtimeRoutes
from tutti_gateway.api.rest.chat.request import read_chat_request
from tutti_gateway.api.rest.openapi import openapi_document
from tutti_gateway.api.rest.transcripts import Transcripts
from tutti_gateway.media.audio_encoder import FORMATS

CHAT, SPEECH, TRANSCRIPTIONS, IMAGES = (
    f"/v1/{name}"
    for name in ("chat/completions", "audio/speech", "audio/transcriptions", "images/generations")
)
DOCUMENT = openapi_document(needs_key=False)
SCHEMAS = DOCUMENT["components"]["schemas"]
TOOL = {"type": "function", "function": {"name": "add", "parameters": {}}}


def closed(schema):
    """The same schema, but it refuses any field that it does not name."""
    if isinstance(schema, list):
        return [closed(item) for item in schema]
    if not isinstance(schema, dict):
        return schema
    strict = {"additionalProperties": False} if "properties" in schema else {}
    return strict | {key: closed(value) for key, value in schema.items()}


def check(value, schema):
    Draft202012Validator({**schema, "components": closed(DOCUMENT["components"])}).validate(value)


def described(response, path=None):
    """Checks a response, and gives its route, status and media type."""
    path = path or response.request.url.path
    operation = DOCUMENT["paths"][path][response.request.method.lower()]
    promised = operation["responses"][str(response.status_code)]
    assert {x for x in response.headers if x.startswith("x-")} - {"x-accel-buffering"} <= set(
        promised["headers"]
    )
    kind = response.headers["content-type"].partition(";")[0]
    media = promised["content"][kind]
    if kind == "application/json":
        check(response.json(), media["schema"])
    elif kind == "text/event-stream":
        lines = re.findall(r"^data: (.*)", response.text, re.MULTILINE)
        if not lines[-1].startswith('{"error"'):
            assert (lines[-1] == "[DONE]") == ("[DONE]" in promised["description"])
        for line in set(lines) - {"[DONE]"}:
            check(json.loads(line), media["x-event"])
    return path, response.status_code, kind


async def post(http, path, body):
    check(body, DOCUMENT["paths"][path]["post"]["requestBody"]["content"]["application/json"]["schema"])
    return described(await http.post(path, json=body))


async def think_in_full(requests, write):
    token = {"token": b"Hi", "logprob": -0.5}
    call = {"id": "call_1", "name": "add", "arguments": "{}"}
    await write(ACCEPTED["thinker"])
    await write(ThinkResponse(notice=Notice(code="media_reduced", message="It was scaled down.")))
    await write(ThinkResponse(delta=TextDelta(reasoning="Hm", logprob=token, top_logprobs=[token])))
    await write(ThinkResponse(delta=TextDelta(tool_calls=[call])))
    await write(ThinkResponse(done=DONE))


async def transcribe(requests, write):
    await write(HearResponse(segment=Segment(text="Heard.", end_seconds=1)))
    await write(HearResponse(done=TranscriptDone(language="en", duration_seconds=1)))


def every_stage():
    return Stage("thinker", inputs=[MODALITY_TEXT, MODALITY_AUDIO]), *chain()[1:], Stage("diffusion")


@pytest.mark.parametrize("key", [None, "secret"])
async def test_it_is_served_without_a_key_and_is_valid(key):
    async with gateway(Stage("thinker"), api_key=key) as apis:
        served = (await apis.http.get("/openapi.json")).json()
    assert served == {**DOCUMENT, "security": [{"apiKey": []}] if key else []}
    if key:
        validate(served)


async def test_each_kind_of_answer_is_described_and_each_described_kind_is_given():
    thinker, *_ = stages = every_stage()
    seen = set()
    async with gateway(*stages) as apis:
        http = apis.http
        for stream in ({"stream": None}, {"stream": True}):
            extras = {"include_timings": True, "stream_options": {"include_usage": True}, **stream}
            thinker.script = think
            for body in (QUESTION, SPOKEN, {**QUESTION, "modalities": ["audio"]}):
                seen.add(await post(http, CHAT, body | extras))
            seen.add(await post(http, CHAT, {**QUESTION, "modalities": ["image"], **stream}))
            for options in ({"response_format": "url"}, {"style": "vivid", "include_progress": True}):
                seen.add(await post(http, IMAGES, {"prompt": "A wall", **options, **stream}))
            for name in FORMATS:
                seen.add(await post(http, SPEECH, {"input": "Hi", "response_format": name, **stream}))
            thinker.script = think_in_full
            seen.add(await post(http, CHAT, {**QUESTION, "tools": [TOOL], "logprobs": True, **stream}))
            seen.add(await post(http, "/v1/completions", {"prompt": ["Hi"], "logprobs": 1, **stream}))
            seen.add(await post(http, "/v1/responses", {"input": "Hi", "top_logprobs": 1, **stream}))
        seen.add(await post(http, "/tokenize", {"prompt": "Hi", "return_token_strs": True}))
        seen.add(await post(http, "/detokenize", {"tokens": [72]}))
        stored = (await http.post("/v1/responses", json={"input": "Hi"})).json()["id"]
        for method, end in (("GET", ""), ("GET", "/input_items"), ("DELETE", "")):
            answer = await http.request(method, f"/v1/responses/{stored}{end}")
            seen.add(described(answer, f"/v1/responses/{{response_id}}{end}"))
        seen.add(await post(http, "/v1/realtime/client_secrets", {"session": {"instructions": "Be brief."}}))
        async with caller() as client:
            seen.add(described(call := await http.post(CALLS, content=await client.offer(), headers=SDP)))
        hang_up = f"{call.headers['location']}/hangup"
        assert (await http.post(hang_up)).status_code == 200
        assert described(await http.post(hang_up), f"{CALLS}/{{call_id}}/hangup")[1] == 404
        thinker.script = transcribe
        shapes = SCHEMAS["TranscriptionRequest"]["properties"]["response_format"]["anyOf"][0]["enum"]
        for form in ({"stream": "true"}, *({"response_format": shape} for shape in shapes)):
            for path in (TRANSCRIPTIONS, "/v1/audio/translations"):
                seen.add(described(await http.post(path, data=form, files={"file": b"sound"})))
        for path in ("/v1/models", "/v1/models/{name}", "/v1/audio/voices", "/health", "/metrics"):
            seen.add(described(await http.get(path.format(name="toy-thinker")), path))
    assert seen == {
        (path, status, kind)
        for path, methods in DOCUMENT["paths"].items()
        for operation in methods.values()
        for status in (200, 201)
        for kind in operation["responses"].get(str(status), {}).get("content", ())
    }


def test_no_route_is_left_out():
    source = "".join(
        (Path(rest.__file__).parent / name).read_text()
        for name in ("app.py", "status.py", "responses/stored.py")
    )
    routes = {path.removeprefix("/v1").replace(":path", "") for path in re.findall(r'"(/[^"]+)"', source)}
    documented = {path.removeprefix("/v1") for path in DOCUMENT["paths"]}
    routes |= {route.path.removeprefix("/v1") for route in RealtimeRoutes(None, None).routes()}
    assert routes - {"", "/responses/", "/openapi.json"} == documented


async def test_errors_are_described():
    async def fail(requests, write):
        raise TuttiError("It broke.")

    async def fail_late(requests, write):
        await write(ACCEPTED["thinker"])
        await fail(requests, write)

    thinker = Stage("thinker", fail)
    async with gateway(thinker, api_key="secret") as apis:
        answers = [await apis.chat(QUESTION), await apis.http.get("/v1/models")]
        apis.http.headers["authorization"] = "Bearer secret"
        answers += [await apis.http.post(path, json={}) for path in (CHAT, SPEECH, TRANSCRIPTIONS, IMAGES)]
        answers += [await apis.chat({**QUESTION, "model": "other"}), await apis.chat(QUESTION)]
        thinker.script = fail_late
        answers.append(late := await apis.chat({**QUESTION, "stream": True}))
        thinker.state = "loading"
        await apis.health_is(503)
        answers += [await apis.chat(QUESTION), await apis.http.get("/health")]
    assert [described(answer)[1] for answer in answers] == [401, 401, *[400] * 4, 404, 500, 200, 503, 503]
    assert "It broke." in late.text


def test_described_ranges_of_sampling_are_the_real_ones():
    def accepts(field, value):
        body = {**QUESTION, "sampling_params_list": [{field: value}]}
        try:
            return bool(read_chat_request(json.dumps(body).encode(), Transcripts(), False))
        except InvalidRequestError:
            return False

    for field, schema in SCHEMAS["StageSampling"]["properties"].items():
        rules = schema["anyOf"][0] if "anyOf" in schema else {}
        for bound, beyond in (("minimum", -1), ("maximum", 1)):
            if bound in rules:
                assert accepts(field, rules[bound]), field
                assert not accepts(field, rules[bound] + beyond), field


def test_the_real_models_answers_are_described(compact):
    with httpx.Client(base_url=compact.url, timeout=240) as http:
        speech = http.post(SPEECH, json={"input": "Hello 你好."})
        form = {"response_format": "verbose_json"}
        ask = {**SPOKEN, "max_tokens": 3, "include_timings": True, "logprobs": True, "top_logprobs": 2}
        answers = [
            speech,
            http.post(TRANSCRIPTIONS, data=form, files={"file": speech.content}),
            http.post(CHAT, json=ask),
            http.post(CHAT, json={**ask, "stream": True}),
            *map(http.get, ("/health", "/v1/models", "/v1/audio/voices")),
        ]
    assert {described(answer)[1] for answer in answers} == {200}
