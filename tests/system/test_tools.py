"""Thinking and tool calls through real processes and the `openai` SDK, from a model that recites them."""

import base64
import json

import pytest

from tests.support.processes import ServerProcess, run_tutti
from tests.support.reciter import save_reciter

THOUGHT, ANSWER = "Nobody may hear this thought.", "Let me look."
CHAIN = [
    *("\n", "<think>", THOUGHT, "</think>", "\n\n\n", ANSWER, "<tool_call>"),
    '{"name": "weather", "arguments": {"city": "Zürich"}}; {"name": "now", "arguments": {}}',
    *("</tool_call>", "<|im_end|>"),
]
CALLS = [("weather", {"city": "Zürich"}), ("now", {})]
ASK = {
    "model": "",
    "messages": [{"role": "user", "content": "Is it warm?"}],
    "tools": [{"type": "function", "function": {"name": name}} for name, _ in CALLS],
    "temperature": 0,
    "seed": 1,
}
SPEECH = {"modalities": ["text", "audio"], "audio": {"voice": "alloy", "format": "pcm16"}}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("reciter")
    save_reciter(folder, CHAIN)
    with ServerProcess("serve", folder, "--asr-model", "none") as server:
        yield server.ready()


@pytest.fixture(scope="module")
def client(server):
    return server.client()


def calls(message):
    return [(call.function.name, json.loads(call.function.arguments)) for call in message.tool_calls or ()]


def streamed(client, **options):
    with client.chat.completions.stream(**options) as stream:
        return stream.get_final_completion()


def test_whole_and_streamed_replies_agree_and_only_the_content_is_spoken(client):
    alone = client.audio.speech.create(
        model="", voice="alloy", input=ANSWER, response_format="pcm", extra_body={"seed": 1}
    )
    replies = client.chat.completions.create(**ASK, **SPEECH), streamed(client, **ASK, **SPEECH)
    for (choice,) in (reply.choices for reply in replies):
        message = choice.message
        assert (message.reasoning_content, message.content, calls(message)) == (THOUGHT, ANSWER, CALLS)
        assert (choice.finish_reason, message.audio.transcript) == ("tool_calls", ANSWER)
        assert base64.b64decode(message.audio.data) == alone.content
    whole, pieces = ([call.id for call in reply.choices[0].message.tool_calls] for reply in replies)
    assert whole == pieces
    assert len(set(whole)) == 2


def test_a_reply_can_be_sent_back_as_it_came_with_the_results(client):
    first = streamed(client, **ASK, stream_options={"include_usage": True})
    message = first.choices[0].message
    results = [{"role": "tool", "tool_call_id": call.id, "content": "Warm"} for call in message.tool_calls]
    second = client.chat.completions.create(**ASK | {"messages": [*ASK["messages"], message, *results]})
    assert second.usage.prompt_tokens > first.usage.prompt_tokens + len(CHAIN[-3])


def test_a_named_call_follows_the_thought_in_place_of_the_answer(client):
    named = {"type": "function", "function": {"name": "now"}}
    message = client.chat.completions.create(**ASK, tool_choice=named).choices[0].message
    assert (message.reasoning_content, message.content, calls(message)) == (THOUGHT, None, CALLS[1:])


def test_a_call_that_is_cut_off_is_shown_and_not_spoken(client):
    cut, before = (client.chat.completions.create(**ASK, **SPEECH, max_tokens=n).choices[0] for n in (7, 5))
    assert (cut.finish_reason, cut.message.tool_calls) == ("length", None)
    assert cut.message.content == "".join(CHAIN[5:8])
    assert cut.message.audio.data == before.message.audio.data != ""


def test_a_reply_of_thinking_alone_is_silent(client):
    message = client.chat.completions.create(**ASK, **SPEECH, max_tokens=2).choices[0].message
    assert (message.reasoning_content, message.content, message.audio.data) == (THOUGHT, "", "")


def test_ask_shows_thinking_on_stderr(server):
    result = run_tutti("ask", "--url", server.url, "--temperature", 0, "--max-tokens", 5, "Hi")
    assert (result.stderr, result.stdout) == (f"{THOUGHT}\n", f"{ANSWER}\n")


def test_asks_video_flags_reach_the_server(server):
    result = run_tutti("ask", "--url", server.url, "--use-audio-in-video", "--fps", 0, "Hi")
    assert "mm_processor_kwargs.fps must be" in result.stderr
