"""What agent frameworks rely on in /v1/realtime. tests/clients runs the frameworks themselves."""

import json

import pytest

from tests.gateway.api.realtime.client import silence, sound_of, speech
from tests.gateway.api.realtime.test_session import QUESTION, Thinker, session
from tutti.v1.prompt_pb2 import TOOL_MODE_NONE, TOOL_MODE_REQUIRED, ToolChoice
from tutti_gateway.api.realtime.items import Item
from tutti_gateway.api.realtime.options import Options
from tutti_gateway.api.realtime.read_aloud import text_to_read

WEATHER = {"type": "function", "name": "weather", "parameters": {"type": "object"}}
VERBATIM = "Read the user text aloud verbatim. Add no other words."


def named(warnings):
    return {warning["message"].split()[0] for warning in warnings}


async def test_hints_get_warnings_and_the_rest_of_the_update_holds():
    transcription = {"model": "gpt-transcribe", "delay": "low"}
    async with session() as client:
        shown = await client.update(
            instructions="Be brief.",
            tools=[WEATHER],
            audio={"input": {"noise_reduction": {"type": "far_field"}, "transcription": transcription}},
            include=["item.input_audio_transcription.logprobs"],
            reasoning={"effort": "high"},
            tracing="auto",
            truncation={"type": "retention_ratio", "retention_ratio": 0.8},
        )
        assert named(client.seen[-1].warnings) == {
            "audio.input.noise_reduction",
            "audio.input.transcription.delay",
            "include",
            "reasoning.effort",
            "tracing",
            "truncation.retention_ratio",
        }
        assert shown.audio.input.transcription.model_fields_set == {"model", "language", "prompt"}
        assert shown.truncation == "auto"
        await client.write("Hi")
        assert "reasoning.effort" in named((await client.respond()).warnings)
        prompt = client.thinker.replies[-1].prompt
        assert client.thinker.prompt()[0] == ("system", "Be brief.")
        assert (len(prompt.tools), prompt.reasoning_effort) == (1, "")

        await client.update(
            audio={"input": {"noise_reduction": None, "transcription": None}},
            include=[],
            reasoning={"effort": "minimal"},
            tracing=None,
            truncation="auto",
        )
        assert not client.seen[-1].model_extra
        assert not (await client.respond()).model_extra
        assert client.thinker.replies[-1].prompt.reasoning_effort == "none"


async def test_tool_choice_reaches_the_thinker():
    forced = ToolChoice(mode=TOOL_MODE_REQUIRED, names=["weather"], single_call=True)
    async with session() as client:
        await client.update(tool_choice="required")  # LiveKit sends its tools in a later update.
        await client.update(tools=[WEATHER])
        await client.write("Hi")
        for asked, expected in [
            ({}, ToolChoice(mode=TOOL_MODE_REQUIRED)),
            ({"tool_choice": {"type": "function", "name": "weather"}}, forced),
            ({"tool_choice": "none"}, ToolChoice(mode=TOOL_MODE_NONE)),
            ({"tool_choice": "auto", "parallel_tool_calls": False}, ToolChoice(single_call=True)),
        ]:
            await client.respond(**asked)
            prompt = client.thinker.replies[-1].prompt
            assert prompt.tool_choice == expected
            assert json.loads(prompt.tools[0])["function"]["name"] == "weather"


async def test_harmless_errors_have_the_words_and_codes_that_clients_look_for():
    async with session() as client:
        await client.send("response.cancel")
        assert (await client.next("error")).error.message.startswith("Cancellation failed")
        await client.send("conversation.item.retrieve", item_id="gone")
        assert (await client.next("error")).error.code == "item_not_found"
        await client.send("conversation.item.retrieve", item_id="gone", event_id="rci_gone")
        assert (await client.next("error")).error.code == "item_retrieve_invalid_item_id"
        item = {"id": "a", "role": "assistant", "content": [{"type": "input_text", "text": "Hi"}]}
        await client.send("conversation.item.create", item=item)
        assert (await client.next("conversation.item.done")).item.content[0].type == "output_text"
        await client.send("conversation.item.create", item=item)
        assert (await client.next("error")).error.code == "item_create_duplicate_item_id"


async def test_a_verbatim_reading_goes_to_the_talker():
    text = "What is two plus two?"
    async with session() as client:
        await client.update(audio={"output": {"voice": "bob"}})
        item = {"role": "user", "content": [{"type": "input_text", "text": text}]}
        response = await client.respond(instructions=VERBATIM, input=[item])
        body = {"input": text, "voice": "bob", "response_format": "pcm"}
        assert sound_of(client.seen) == (await client.apis.http.post("/v1/audio/speech", json=body)).content
        blank = {"role": "user", "content": [{"type": "input_text", "text": "\n"}]}
        await client.send("response.create", response={"instructions": VERBATIM, "input": [blank]})
        assert set(sound_of(await client.until("response.done"))) == {0}
    assert (response.status, response.output[0].content[0].transcript) == ("completed", text)
    assert [warning["code"] for warning in response.warnings] == ["read_aloud"]
    assert (client.thinker.starts, client.talker.starts[0].voice) == ([], "bob")


@pytest.mark.parametrize(
    ("instructions", "role", "expected"),
    [
        (VERBATIM, "user", "Hi"),
        ("please repeat the user's message back, word for word", "user", "Hi"),
        ("Read aloud the text exactly as written.\nSound cheerful.", "user", "Hi"),
        ("Say exactly the following:\nOne moment, please.", None, "One moment, please."),
        ("Read this text aloud verbatim: Ready?", None, "Ready?"),
        (VERBATIM, "tool", ""),
        (VERBATIM, None, ""),
        ("Say exactly this: Hello. Later, answer each question.", "user", ""),
        ("You are a clerk. When asked, read the user text aloud verbatim.", "user", ""),
        ("Repeat the user's text verbatim. Then answer it.", "user", ""),
        ("Read the user text aloud verbatim, in French.", "user", ""),
        ("Do not read the user text aloud verbatim.", "user", ""),
        ("Read the user text aloud.", "user", ""),
    ],
)
def test_which_instructions_ask_for_a_reading(instructions, role, expected):
    items = [Item("a", role, ("Hi",))] if role else []
    for modality, read in (("audio", expected), ("text", "")):
        options = Options(instructions=instructions, output_modalities=[modality], is_standalone=True)
        assert text_to_read(options, items) == read


GREETING = "Say exactly this: Hello. Later, answer each question."


@pytest.mark.parametrize(
    ("instructions", "asked", "has_question", "is_read"),
    [
        (GREETING, {}, False, False),
        (GREETING, {"instructions": f"{GREETING}\nGreet the user."}, False, False),
        ("Be brief.", {"instructions": "Say exactly this: Hello."}, False, True),
        ("Be brief.", {"instructions": "Say exactly this: Hello.", "input": []}, True, True),
        (VERBATIM, {}, True, True),
        ("Repeat the user's message verbatim. Answer it on the next line.", {}, True, False),
        ("Repeat the user's message verbatim. Add no words unless it is a question.", {}, True, False),
    ],
)
async def test_a_conversation_is_not_taken_for_a_reading(instructions, asked, has_question, is_read):
    async with session() as client:
        await client.update(instructions=instructions)
        if has_question:
            await client.write("Hi")
        assert (await client.respond(**asked)).status == "completed"
    assert bool(client.thinker.replies) != is_read


async def test_with_semantic_vad_a_turn_without_words_is_no_failure():
    async with session(Thinker(words=[""]), turn_model="none") as client:
        await client.update(audio={"input": {"turn_detection": {"type": "semantic_vad"}}})
        await client.append(speech(QUESTION) + silence(800), size=1 << 20)
        response = (await client.next("response.done")).response
    assert (response.status, response.status_details.error.code) == ("cancelled", "no_speech")
