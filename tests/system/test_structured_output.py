"""Schemas, tools and raw prompts on the default model's real weights, through the `openai` SDK."""

import base64
import json
import re
from concurrent.futures import ThreadPoolExecutor

import httpx
import openai
import pytest
from transformers import AutoTokenizer

from tests.support.clips import question
from tests.support.engines import SMOL
from tests.support.schemas import INTEGER, SCHEMAS, TEXT, Person, record, validate


def function(name, description, **properties):
    fields = {"name": name, "description": description, "parameters": record(**properties), "strict": True}
    return {"type": "function", "function": fields}


TOOLS = [
    function("get_weather", "Get the weather for a city.", city=TEXT),
    function("set_timer", "Start a countdown timer.", minutes=INTEGER),
]


@pytest.fixture(scope="module")
def client(compact):
    return compact.client()


def ask(client, content, *history, **options):
    messages = [{"role": "user", "content": content}, *history]
    return client.chat.completions.create(model="compact", messages=messages, **{"temperature": 0} | options)


def fitting(schema):
    return {"type": "json_schema", "json_schema": {"name": "reply", "schema": schema}}


def calls(reply):
    made = reply.choices[0].message.tool_calls or ()
    return [(call.function.name, json.loads(call.function.arguments)) for call in made]


def finished_and_valid(client, names):
    """How many of the replies end by themselves. Each of those must fit its schema."""

    def one(seed, name):
        schema, words = SCHEMAS[name]
        options = {"seed": seed, "temperature": (0.2, 0.7, 1.2)[seed % 3], "max_tokens": 96}
        (choice,) = ask(client, words, response_format=fitting(schema), **options).choices
        if choice.finish_reason != "length":
            validate(choice.message.content, schema)
        return choice.finish_reason == "stop"

    with ThreadPoolExecutor(20) as pool:
        return sum(pool.map(one, range(len(names)), names))


def test_replies_fit_their_schemas(client):
    assert finished_and_valid(client, ["Owner", "pattern", "enum", "oneOf by keys"]) >= 3


@pytest.mark.slow
def test_two_hundred_seeded_replies_fit_their_schemas_or_end_with_length(client):
    finished = finished_and_valid(client, [*SCHEMAS] * (200 // len(SCHEMAS)))
    print(f"{finished} of 200 ended by themselves")
    assert finished >= 150


def test_the_sdk_parses_a_pydantic_model(client):
    messages = [{"role": "user", "content": "Maria is 34 and lives in Lisbon."}]
    reply = client.chat.completions.parse(model="", messages=messages, response_format=Person, temperature=0)
    assert reply.choices[0].message.parsed == Person(name="Maria", age=34, city="Lisbon")


@pytest.mark.parametrize(
    ("output", "pattern"),
    [
        ({"choice": ["Paris", "Rome"]}, "Paris"),
        ({"regex": r"\d{3}"}, "[0-9]{3}"),
        ({"grammar": 'root ::= "It is " ("Rome" | "Paris")'}, "It is Paris"),
    ],
)
def test_vllms_structured_outputs(client, output, pattern):
    reply = ask(client, "What is the capital of France?", extra_body={"structured_outputs": output})
    assert re.fullmatch(pattern, reply.choices[0].message.content)


def test_a_schema_that_cannot_be_enforced_is_refused_by_its_part(client):
    schema = record(tags={"type": "array", "uniqueItems": True})
    with pytest.raises(openai.BadRequestError, match=r"response_format.* at #/properties/tags: uniqueItems"):
        ask(client, "Hi", response_format=fitting(schema), stream=True)
    with pytest.raises(openai.BadRequestError, match=r"tools\[2\].function.parameters.*uniqueItems"):
        ask(client, "Hi", tools=[*TOOLS, function("tag", "", **schema["properties"])])


def test_a_spoken_request_calls_a_tool_in_silence_and_its_result_is_read(client):
    data = base64.b64encode(question("What is the weather in Paris?")).decode()
    heard = [{"type": "input_audio", "input_audio": {"data": data, "format": "wav"}}]
    speech = {"modalities": ["text", "audio"], "audio": {"voice": "alloy", "format": "pcm16"}}
    first = ask(client, heard, tools=TOOLS, **speech)
    message = first.choices[0].message
    assert calls(first) == [("get_weather", {"city": "Paris"})]
    assert not message.content and not (message.audio and message.audio.data)
    result = {"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": "Sunny, 23 degrees"}
    said = {"role": "assistant", "tool_calls": message.tool_calls}
    assert "23" in ask(client, heard, said, result, tools=TOOLS, max_tokens=24).choices[0].message.content


def test_an_ordinary_question_gets_the_answer_that_it_gets_without_tools(client):
    plain, offered = (ask(client, "Who wrote Hamlet?", max_tokens=8, **x) for x in ({}, {"tools": TOOLS}))
    assert offered.choices[0].message == plain.choices[0].message


def test_a_call_can_be_forced(client):
    required = ask(client, "Wake me in 10 minutes.", tools=TOOLS, tool_choice="required")
    assert calls(required) == [("set_timer", {"minutes": 10})]
    made = required.choices[0].message.tool_calls
    done = (
        {"role": "assistant", "tool_calls": made},
        {"role": "tool", "tool_call_id": made[0].id, "content": "Set"},
    )
    again = ask(client, "Wake me in 10 minutes.", *done, tools=TOOLS, tool_choice="required")
    assert [name for name, _ in calls(again)] == ["get_weather"]
    named = {"type": "function", "function": {"name": "get_weather"}}
    assert calls(ask(client, "I live in Oslo.", tools=TOOLS, tool_choice=named)) == [
        ("get_weather", {"city": "Oslo"})
    ]


def test_a_call_that_the_model_chose_resumes_on_another_stream(compact):
    messages = [{"role": "user", "parts": [{"text": "What is the weather in Paris?"}]}]
    start = {"prompt": {"messages": messages, "tools": [*map(json.dumps, TOOLS)]}, "sampling": {"seed": 1}}
    whole = compact.chat(**start)["delta"]
    assert whole[-1].tool_calls
    assert (
        compact.chat(**start, resume_token_ids=[delta.token_id for delta in whole[:9]])["delta"] == whole[9:]
    )


def test_raw_prompts_and_tokens_are_those_of_transformers(compact, client):
    reference, text = AutoTokenizer.from_pretrained(SMOL), "<|im_start|>The capital of France is"
    messages = [{"role": "user", "content": "Grüße"}]

    def post(path, **body):
        return httpx.post(f"{compact.url}/{path}", json=body, timeout=60).json()

    ids = post("tokenize", prompt=text)["tokens"]
    assert (ids, post("detokenize", tokens=ids)["prompt"]) == (reference.encode(text), text)
    templated = reference.apply_chat_template(messages, add_generation_prompt=False)["input_ids"]
    assert post("tokenize", messages=messages, add_generation_prompt=False)["tokens"] == templated
    (rome,) = reference.encode(" Rome")
    for prompt in (text, ids):
        reply = client.completions.create(model="", prompt=prompt, max_tokens=1, logit_bias={rome: 100})
        assert (reply.choices[0].text, reply.usage.prompt_tokens) == (" Rome", len(ids))
    with pytest.raises(openai.BadRequestError, match="logit_bias has the id 999999"):
        ask(client, "Hi", logit_bias={999_999: 1})
