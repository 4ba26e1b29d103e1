"""A field that is declared with `Hint` is named in the warnings, on whichever route it is."""

from typing import Annotated, get_args

import pytest
from pydantic import create_model

from tests.gateway.scripted import QUESTION, Stage, chain, gateway
from tutti_gateway.api.encoding import WARNINGS_HEADER
from tutti_gateway.api.rest import images, speech
from tutti_gateway.api.rest.chat import images as chat_images
from tutti_gateway.api.schemas.base import Schema
from tutti_gateway.api.schemas.fields import Hint
from tutti_gateway.api.schemas.images import ImageRequest
from tutti_gateway.api.schemas.text import chat
from tutti_gateway.api.schemas.text.responses import ResponsesRequest


def test_a_hint_is_warned_of_unless_it_is_absent_or_neutral():
    def warned(**fields):
        return [x.message.split()[0] for x in ImageRequest(prompt="A wall", **fields).ignored_hints()]

    assert warned() == warned(quality="standard", style=None, partial_images=0) == []
    assert warned(quality="hd", style="vivid", partial_images=1) == ["quality", "style", "partial_images"]


@pytest.mark.parametrize(
    ("module", "name", "path", "body"),
    [
        (chat, "ChatRequest", "chat/completions", QUESTION),
        (chat_images, "ChatImageRequest", "chat/completions", {**QUESTION, "modalities": ["image"]}),
        (images, "ImageRequest", "images/generations", {"prompt": "A wall"}),
        (speech, "SpeechRequest", "audio/speech", {"input": "Hi"}),
    ],
)
async def test_each_route_with_a_json_body_warns_of_a_new_hint(monkeypatch, module, name, path, body):
    mood = (Annotated[str | None, Hint("auto")], None)
    monkeypatch.setattr(module, name, create_model(name, __base__=getattr(module, name), mood=mood))
    async with gateway(*chain(), Stage("diffusion")) as apis:
        for stream in (False, True):
            for value, count in (("calm", 1), ("auto", 0), (None, 0)):
                answer = await apis.http.post(f"/v1/{path}", json={**body, "stream": stream, "mood": value})
                assert answer.is_success
                warnings = answer.headers.get(WARNINGS_HEADER) or answer.text
                assert warnings.count("mood has no effect on this server.") == count


def test_no_hint_is_declared_where_it_would_give_no_warning():
    def models(base):
        return [base, *(model for child in base.__subclasses__() for model in models(child))]

    def has_hint(annotation):
        return isinstance(annotation, Hint) or any(map(has_hint, get_args(annotation)))

    for model in models(Schema):
        for name, field in model.model_fields.items():
            assert not has_hint(field.annotation), (model, name)


def test_hints_are_found_in_objects_and_lists():
    tools = [{"name": name, "output_schema": {}} for name in "ab"]
    body = {"text": {"verbosity": "low"}, "tools": tools, "include": ["message.output_text.logprobs"]}
    warnings = ResponsesRequest.model_validate(body).ignored_hints()
    assert [x.message.split()[0] for x in warnings] == ["tools[0].output_schema", "text.verbosity"]


async def test_what_the_frameworks_send_is_accepted():
    async with gateway(*chain()) as apis:
        speech = {"model": "gpt-4o-mini-tts-2025-12-15", "input": "Hi", "instructions": "Whisper."}
        spoken = await apis.http.post("/v1/audio/speech", json=speech)
        hints = {"model": "gpt-5.4-mini", "service_tier": "flex", "verbosity": "low", "store": True}
        reply = (await apis.chat(QUESTION | hints)).json()
    assert spoken.is_success and "instructions has no effect" in spoken.headers[WARNINGS_HEADER]
    assert {x["message"].split()[0] for x in reply["warnings"]} == {"service_tier", "verbosity"}
