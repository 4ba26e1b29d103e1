"""LangChain's ChatOpenAI and agents, over Chat Completions and over Responses."""

import base64

import pytest
from langchain.agents import create_agent
from langchain.tools import tool
from langchain_openai import ChatOpenAI

from tests.clients.caller import FACT, MODEL, QUESTION, WEATHER_QUESTION, Place, expect, wav_file


@pytest.fixture(params=["chat", "responses"])
def llm(request):
    return ChatOpenAI(model=MODEL, use_responses_api=request.param == "responses")


def asking(text):
    return {"messages": [{"role": "user", "content": text}]}


def test_streaming(llm):
    pieces = [chunk.text for chunk in llm.stream(QUESTION) if chunk.text]
    assert len(pieces) > 1
    expect("Paris", "".join(pieces))


def test_a_tool_call(caller, llm):
    @tool
    def get_weather(city: str):
        """Get the weather in a city."""
        return caller.weather(city)

    result = create_agent(llm, [get_weather]).invoke(asking(WEATHER_QUESTION), {"recursion_limit": 10})
    expect("Paris", caller.cities)
    expect("snow", result["messages"][-1].text)


@pytest.mark.parametrize("method", ["json_schema", "function_calling"])
def test_structured_output(llm, method):
    expect("Paris", llm.with_structured_output(Place, method=method).invoke(FACT).city)


def test_an_agents_structured_output(llm):
    result = create_agent(llm, response_format=Place).invoke(asking(FACT), {"recursion_limit": 10})
    expect("Paris", result["structured_response"].city)


async def test_a_spoken_turn(caller):
    question = base64.b64encode(wav_file(await caller.speech(QUESTION))).decode()
    spoken = {"modalities": ["text", "audio"], "audio": {"voice": "alloy", "format": "wav"}}
    content = [{"type": "audio", "base64": question, "mime_type": "audio/wav"}]
    reply = ChatOpenAI(model=MODEL, model_kwargs=spoken).invoke(asking(content)["messages"])
    expect("Paris", await caller.transcribe(base64.b64decode(reply.additional_kwargs["audio"]["data"])))
