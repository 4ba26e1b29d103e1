"""pydantic's errors, as a client sees them."""

import json
import tracemalloc

import pytest

from tutti.errors import InvalidRequestError
from tutti_gateway.api.schemas.audio import SpeechRequest
from tutti_gateway.api.schemas.base import MAX_LIST_ITEMS, validated
from tutti_gateway.api.schemas.realtime import CLIENT_EVENT
from tutti_gateway.api.schemas.text.chat import ChatRequest

PART = "messages[0].content[0]"
MISSING, UNSUPPORTED = "missing_parameter", "unsupported_parameter"


def with_part(part):
    return {"messages": [{"role": "user", "content": [part]}]}


def refusal(model, body):
    with pytest.raises(InvalidRequestError) as caught:
        model.from_json(json.dumps(body).encode())
    return caught.value


@pytest.mark.parametrize(
    ("body", "param", "problem", "code"),
    [
        ([], "The request's body", "must be an object, but is a list.", None),
        ({"stream": 1}, "stream", "must be a boolean, but is a whole number.", None),
        ({"top_k": 1.5}, "top_k", "must be a whole number, but is a number.", None),
        ({"top_p": True}, "top_p", "must be a number, but is a boolean.", None),
        ({"top_logprobs": 21}, "top_logprobs", "must be from 0 to 20, but is 21.", None),
        (
            {"best_of": 2},
            "best_of",
            "is not supported by this server. Leave it out, or set it to 1.",
            UNSUPPORTED,
        ),
        ({"a\nb": 2}, "'a\\nb'", "is not supported by this server. Leave it out.", UNSUPPORTED),
        ({"stop": ["a", 1]}, "stop[1]", "must be a string, but is a whole number.", None),
        ({"voice": {}}, "voice.id", "is missing. Give a string.", MISSING),
        ({"messages": [None]}, "messages[0]", "must be an object, but is null.", None),
        ({"messages": [{"role": None}]}, "messages[0].role", "is missing. Give a string.", MISSING),
        (with_part({"type": "text"}), f"{PART}.text", "is missing. Give a string.", MISSING),
        (with_part({"type": "image_url"}), f"{PART}.image_url.url", "is missing. Give a string.", MISSING),
        (
            with_part({"type": "image_url", "image_url": {"url": "a", "detail": "x" * 100}}),
            f"{PART}.image_url.detail",
            f"cannot be '{'x' * 59}…. Choose from: auto, low, high, original.",
            None,
        ),
        (
            with_part({"type": "file"}),
            f"{PART}.type",
            "cannot be 'file'. Choose from: text, refusal, input_audio, audio_url, image_url, video_url.",
            None,
        ),
    ],
)
def test_the_parameter_the_cause_and_the_code(body, param, problem, code):
    error = refusal(ChatRequest, body)
    assert (error.param, error.message, error.code) == (param, f"{param} {problem}", code)


def test_a_path_through_nested_unions_has_only_the_clients_names():
    item = {"role": "user", "content": [{"type": "input_text", "text": 1}]}
    event = {"type": "response.create", "response": {"input": [{"id": "a"}, item]}}
    with pytest.raises(InvalidRequestError) as caught:
        validated(CLIENT_EVENT.validate_python, event)
    assert caught.value.param == "response.input[1].content[0].text"


@pytest.mark.parametrize("wrap", [str, lambda text: {"a": text}])
def test_a_huge_part_type_is_not_copied_into_the_error(wrap):
    body = with_part({"type": wrap("A" * (4 << 20))})
    tracemalloc.start()
    try:
        with pytest.raises(InvalidRequestError) as caught:
            validated(ChatRequest.model_validate, body)
        assert tracemalloc.get_traced_memory()[1] < 1 << 20
    finally:
        tracemalloc.stop()
    assert caught.value.param == f"{PART}.type"


def test_a_flood_of_unknown_fields_is_one_error():
    body = {"input": "Hi", **{f"x{n}": 1 for n in range(MAX_LIST_ITEMS)}}
    assert refusal(SpeechRequest, body).code == "too_many_items"
