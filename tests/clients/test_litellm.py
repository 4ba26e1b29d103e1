"""LiteLLM's Python SDK."""

import base64
import json

import litellm
import pytest

from tests.clients import caller as calls
from tests.clients.caller import FACT, QUESTION, WEATHER_QUESTION, Place, expect, expect_exactly, wav_file

MODEL = f"openai/{calls.MODEL}"
CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
WEATHER = {"name": "get_weather", "description": "Get the weather in a city.", "parameters": CITY}


def asking(content):
    return [{"role": "user", "content": content}]


def reply_to(messages, stream=False, **options):
    reply = litellm.completion(MODEL, messages, stream=stream, **options)
    return (litellm.stream_chunk_builder(list(reply)) if stream else reply).choices[0].message


def test_streaming():
    chunks = litellm.completion(MODEL, asking(QUESTION), stream=True)
    pieces = [text for chunk in chunks if (text := chunk.choices[0].delta.content)]
    assert len(pieces) > 1
    expect("Paris", "".join(pieces))


@pytest.mark.parametrize("stream", [False, True])
def test_a_tool_call(stream):
    messages, tools = asking(WEATHER_QUESTION), [{"type": "function", "function": WEATHER}]
    message = reply_to(messages, stream, tools=tools)
    expect("get_weather", message.tool_calls)
    call = message.tool_calls[0]
    expect("Paris", json.loads(call.function.arguments)["city"])
    messages += [message, {"role": "tool", "tool_call_id": call.id, "content": calls.FORECAST}]
    expect("snow", reply_to(messages, stream, tools=tools).content)


def test_structured_output():
    expect("Paris", Place.model_validate_json(reply_to(asking(FACT), response_format=Place).content).city)


def test_responses():
    expect("Paris", litellm.responses(QUESTION, MODEL).output_text)


def test_text_completion():
    reply = litellm.text_completion("The capital of France is", f"text-completion-{MODEL}", max_tokens=12)
    expect("Paris", reply.choices[0].text)


def test_speech_and_its_transcription(tmp_path):
    litellm.speech("openai/gpt-4o-mini-tts", QUESTION, "alloy").stream_to_file(tmp_path / "question.mp3")
    with (tmp_path / "question.mp3").open("rb") as file:
        expect_exactly(QUESTION, litellm.transcription("openai/gpt-4o-mini-transcribe", file).text)


async def test_a_spoken_turn(caller):
    question = {"data": base64.b64encode(wav_file(await caller.speech(QUESTION))).decode(), "format": "wav"}
    spoken = {"modalities": ["text", "audio"], "audio": {"voice": "alloy", "format": "wav"}}
    reply = reply_to(asking([{"type": "input_audio", "input_audio": question}]), **spoken)
    expect("Paris", await caller.transcribe(base64.b64decode(reply.audio.data)))
