"""/v1/responses through OpenAI's SDK, whose types check every object and event."""

import base64
import json

import openai
import pytest
from openai.types.responses import Response, ResponseItemList, ResponseStreamEvent
from pydantic import BaseModel, TypeAdapter

from tests.gateway.scripted import ACCEPTED, Stage, gateway
from tutti.errors import InvalidRequestError, TuttiError
from tutti.v1.stage_pb2 import MODALITY_AUDIO, MODALITY_IMAGE, MODALITY_TEXT, StageDone
from tutti.v1.thinker_pb2 import TextDelta, ThinkResponse
from tutti_gateway.api.rest.responses.items import Item
from tutti_gateway.api.rest.responses.store import ResponseStore, StoredResponse

EVENT = TypeAdapter(ResponseStreamEvent)
TOOL = {"type": "function", "name": "add", "parameters": {"type": "object"}, "strict": True}
CALLS = [{"id": f"call_{n}", "name": "add", "arguments": f'{{"a": {n}}}'} for n in (1, 2)]
EVERYTHING = [
    {"reasoning": "H"},
    {"reasoning": "m"},
    {"text": "One"},
    {"text": " moment."},
    {"tool_calls": CALLS},
]


class Thinker(Stage):
    def __init__(self):
        super().__init__("thinker", self._think, inputs=[MODALITY_TEXT, MODALITY_AUDIO, MODALITY_IMAGE])
        self.deltas, self.ending = [{"text": "Hello"}], "FINISH_REASON_STOP"

    @property
    def turns(self):
        messages = self.starts[-1].prompt.messages
        return [(x.role, "".join(part.text for part in x.parts), len(x.tool_calls)) for x in messages]

    async def _think(self, requests, write):
        self.files = [request.media_piece async for request in requests]
        await write(ACCEPTED["thinker"])
        for delta in self.deltas:
            await write(ThinkResponse(delta=TextDelta(**delta)))
        if isinstance(self.ending, Exception):
            raise self.ending
        await write(ThinkResponse(done=StageDone(finish_reason=self.ending, tokens=5, cached_tokens=2)))


@pytest.fixture
async def served():
    async with gateway(thinker := Thinker()) as apis:
        thinker.http, thinker.responses = apis.http, apis.openai().responses
        yield thinker


async def events_of(served, **body):
    answer = await served.http.post("/v1/responses", json={"input": "Hi", "stream": True, **body})
    blocks = [block.split("\n") for block in answer.text.strip().split("\n\n")]
    events = [EVENT.validate_json(data.removeprefix("data: ")) for _, data in blocks]
    assert [name for name, _ in blocks] == [f"event: {event.type}" for event in events]
    assert [event.sequence_number for event in events] == list(range(len(events)))
    return events


async def test_a_stream_has_every_step_and_ends_with_the_whole_response(served):
    served.deltas = EVERYTHING
    events = await events_of(served, tools=[TOOL], tool_choice={"type": "function", "name": "add"})

    def text(kind):
        steps = [f"{kind}.delta", f"{kind}.delta", f"{kind}.done"]
        return ["output_item.added", "content_part.added", *steps, "content_part.done", "output_item.done"]

    call = [
        "output_item.added",
        "function_call_arguments.delta",
        "function_call_arguments.done",
        "output_item.done",
    ]
    expected = [
        "created",
        "in_progress",
        *text("reasoning_text"),
        *text("output_text"),
        *call,
        *call,
        "completed",
    ]
    assert [event.type.removeprefix("response.") for event in events] == expected
    response = events[-1].response
    assert response.output == [event.item for event in events if event.type == "response.output_item.done"]
    assert (response.output[0].content[0].text, response.output_text) == ("Hm", "One moment.")
    usage = response.usage
    assert (usage.input_tokens_details.cached_tokens, usage.output_tokens_details.reasoning_tokens) == (2, 2)
    assert (
        Response.model_validate_json((await served.http.get(f"/v1/responses/{response.id}")).text) == response
    )
    prompt = served.starts[-1].prompt
    assert json.loads(prompt.tools[0])["function"]["strict"] and prompt.tool_choice.names == ["add"]


async def test_every_way_to_continue_gives_the_model_the_same_conversation(served):
    served.deltas = EVERYTHING
    async with served.responses.stream(model="", input="Add.", instructions="Old.", tools=[TOOL]) as stream:
        first = await stream.get_final_response()
    results = [{"type": "function_call_output", "call_id": x["id"], "output": "3"} for x in CALLS]
    question = {"role": "user", "content": "Add."}
    for fields in (
        {"previous_response_id": first.id, "input": results},
        {"input": [question, *(item.model_dump(by_alias=True) for item in first.output), *results]},
        {"input": [question, *({"id": item.id} for item in first.output), *results]},
    ):
        await served.responses.create(**fields, instructions="New.")
        earlier = [("system", "New.", 0), ("user", "Add.", 0), ("assistant", "One moment.", 2)]
        assert served.turns == [*earlier, ("tool", "3", 0), ("tool", "3", 0)]


async def test_files_stay_in_the_conversation_and_its_items_can_be_listed(served):
    picture, sound = bytes(range(256)) * 100, b"sound"
    parts = [
        {"type": "input_image", "image_url": f"data:image/png;base64,{base64.b64encode(picture).decode()}"},
        {"type": "input_audio", "audio_url": f"data:audio/wav;base64,{base64.b64encode(sound).decode()}"},
    ]
    first = await served.responses.create(input=[{"role": "user", "content": parts}])
    second = await served.responses.create(input="And?", previous_response_id=first.id)
    await served.responses.delete(first.id)
    third = await served.responses.create(input="So?", previous_response_id=second.id)
    assert (served.files, len(served.turns)) == ([picture, sound], 5)
    listed = (await served.http.get(f"/v1/responses/{third.id}/input_items")).text
    items = ResponseItemList.model_validate_json(listed).data
    assert "base64" not in listed and items[0].content[0].text == "So?"
    paged = [x.id async for x in served.responses.input_items.list(third.id, limit=2, order="asc")]
    assert paged == [item.id for item in reversed(items)]
    unstored = await served.responses.create(input="Hi", store=False)
    for gone in (first, unstored):
        with pytest.raises(openai.NotFoundError):
            await served.responses.retrieve(gone.id)
        with pytest.raises(openai.BadRequestError, match=r"previous_response_id .* was not found"):
            await served.responses.create(input="Hi", previous_response_id=gone.id)


async def test_parse_logprobs_and_the_ways_to_end(served):
    class City(BaseModel):
        name: str

    served.deltas = [{"text": x, "logprob": {"token": x.encode()}} for x in ('{"name":', '"Rome"}')]
    parsed = await served.responses.parse(
        input="Hi", text_format=City, top_logprobs=1, reasoning={"effort": "none"}
    )
    assert parsed.output_parsed == City(name="Rome") and len(parsed.output[0].content[0].logprobs) == 2
    prompt = served.starts[-1].prompt
    assert (json.loads(prompt.output_format.json_schema)["title"], prompt.reasoning_effort) == (
        "City",
        "none",
    )
    served.ending = "FINISH_REASON_LENGTH"
    cut = (await events_of(served, max_output_tokens=2, text={"format": parsed.text.format.to_dict()}))[-1]
    assert (cut.type, cut.response.output[0].status) == ("response.incomplete", "incomplete")
    assert (cut.response.incomplete_details.reason, served.starts[-1].sampling.max_tokens) == (
        "max_output_tokens",
        2,
    )
    served.ending = TuttiError("It broke.")
    assert [event.type for event in (await events_of(served))[-2:]] == ["error", "response.failed"]
    with pytest.raises(openai.APIError, match="It broke"):
        async for _ in await served.responses.create(input="Hi", stream=True):
            pass


async def test_refusals_name_the_field(served):
    async def refuse(requests, write):
        raise InvalidRequestError("messages[1].content[0]: Not a picture.", param="messages[1].content[0]")

    def asking(part):
        return {"input": [{"role": "user", "content": [part]}]}

    served.script = refuse
    for body, param in (
        ({"tools": [TOOL, {"type": "web_search"}]}, "tools[1].type"),
        ({"tool_choice": {"type": "file_search"}}, "tool_choice.type"),
        ({"background": True}, "background"),
        ({"conversation": "conv_1"}, "conversation"),
        ({"input": []}, "input"),
        ({"input": [{"id": "msg_gone"}]}, "input[0].id"),
        ({"input": [{"type": "computer_call"}]}, "input[0].type"),
        (asking({"type": "input_file", "file_id": "a"}), "input[0].content[0].type"),
        (asking({"type": "input_image", "file_id": "a"}), "input[0].content[0].file_id"),
        (
            {**asking({"type": "input_image", "image_url": "data:;base64,AAAA"}), "instructions": "So"},
            "input[0].content[0]",
        ),
    ):
        answer = await served.http.post("/v1/responses", json={"input": "Hi", "stream": True, **body})
        error = answer.json()["error"]
        assert (answer.status_code, error["param"]) == (400, param) and error["message"].startswith(param)


async def test_references_cannot_make_a_conversation_larger_than_a_body(served):
    served.deltas = [{"text": "a" * (1 << 20)}]
    reference = {"id": (await served.responses.create(input="Hi")).output[0].id}
    answer = await served.http.post("/v1/responses", json={"input": [reference] * 40})
    assert (answer.status_code, answer.json()["error"]["param"]) == (413, "input")


def test_the_store_counts_a_shared_item_once_and_evicts_the_least_recently_used():
    def response(*items):
        return StoredResponse("", items, ())

    a, b, c = (Item(name, "", b"", True, (bytes(10_000),)) for name in "abc")
    store = ResponseStore(max_bytes=25_000, max_responses=3)
    for name, item in (("1", a), ("2", b), ("3", a)):
        assert store.add(name, response(item))
    assert store.find("1") and store.add("4", response(c))
    assert (store.find("2"), store.find_item("b"), store.find_item("a")) == (None, None, a)
    assert store.add("5", response()) and not store.find("3")
    assert not store.add("6", response(a, b, c))
    for name in "145":
        store.remove(name)
    assert (store.size, store.find_item("a")) == (0, None)
