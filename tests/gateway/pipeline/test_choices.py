"""Several choices and several prompts, through each API."""

import asyncio

import openai
import pytest
from openai.types import Completion
from pydantic import BaseModel

from tests.gateway.scripted import ACCEPTED, DONE, QUESTION, SPOKEN, Stage, chain, for_ever, gateway, until
from tutti.client import AsyncClient, Client
from tutti.errors import InvalidRequestError
from tutti.v1.stage_pb2 import Notice
from tutti.v1.thinker_pb2 import TextDelta, ThinkResponse
from tutti_gateway.pipeline.choices import MAX_AT_ONCE


class Parrot(Stage):
    """Says its prompt and its seed, and refuses the prompt "bad"."""

    def __init__(self):
        super().__init__("thinker", self._think)

    async def _think(self, requests, write):
        start = self.starts[-1]
        prompt = start.prompt
        text = prompt.messages[-1].parts[0].text if prompt.messages else prompt.text or str(prompt.token_ids)
        if text == "bad":
            raise InvalidRequestError("The prompt is too long.", param="messages")
        await write(ACCEPTED["thinker"])
        await write(ThinkResponse(notice=Notice(code="about_the_prompt")))
        for piece in (text, f" {start.sampling.seed}", ""):
            token = (
                {"token": piece.encode() or b"<end>", "logprob": -1}
                if start.sampling.HasField("logprobs")
                else None
            )
            await write(ThinkResponse(delta=TextDelta(text=piece, logprob=token)))
        await write(ThinkResponse(done=DONE))


async def test_choices_have_their_own_seeds_on_one_replica_in_one_slot():
    thinkers, count = (Parrot(), Parrot()), MAX_AT_ONCE + 2
    ask = {**QUESTION, "model": "gpt-4o", "n": count, "seed": 7, "logprobs": True}
    async with gateway(*thinkers, max_concurrent_requests=1) as apis:
        whole = await apis.openai().chat.completions.create(**ask)
        assert sorted(len(thinker.starts) for thinker in thinkers) == [0, count]
        async with apis.openai().chat.completions.stream(
            **ask, stream_options={"include_usage": True}
        ) as stream:
            streamed = await stream.get_final_completion()
    for reply in (whole, streamed):
        found = [
            (x.index, x.message.content, x.finish_reason, len(x.logprobs.content)) for x in reply.choices
        ]
        assert found == [(n, f"Hi {7 + n}", "stop", 2) for n in range(count)]
        assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (3, 2 * count)
    assert len(whole.warnings) == 1


async def test_the_others_wait_for_the_prompt_and_end_with_the_client():
    prompt_is_read = asyncio.Event()

    async def think(requests, write):
        await write(ACCEPTED["thinker"])
        await prompt_is_read.wait()
        await write(ThinkResponse(delta=TextDelta(text="A")))
        await for_ever()

    thinker, *_ = stages = chain(think)
    async with gateway(*stages) as apis:
        async with apis.stream({**QUESTION, "n": 40}):
            assert (await apis.chat({**SPOKEN, "n": 2})).json()["error"]["param"] == "n"
            assert len(thinker.starts) == 1
            prompt_is_read.set()
            await until(lambda: thinker.open_calls >= MAX_AT_ONCE)
        await until(lambda: not thinker.open_calls)
    assert len(thinker.starts) == MAX_AT_ONCE


async def test_a_list_of_prompts_runs_no_more_choices_at_once_than_one_prompt():
    async def think(requests, write):
        await write(ACCEPTED["thinker"])
        await write(ThinkResponse(delta=TextDelta(text="A")))
        await for_ever()

    async with gateway(thinker := Stage("thinker", think)) as apis:
        ask = {"model": "", "prompt": list("abcdef"), "n": MAX_AT_ONCE // 2, "stream": True}
        async with await apis.openai().completions.create(**ask):
            await until(lambda: thinker.open_calls >= MAX_AT_ONCE)
            assert apis.gateway.admission.replies.running == 2
        await until(lambda: not thinker.open_calls)
    assert len(thinker.starts) == MAX_AT_ONCE


async def test_completions_of_texts_and_tokens():
    async with gateway(thinker := Parrot(), max_concurrent_requests=1, max_queued_requests=0) as apis:
        completions, ask = apis.openai().completions, {"model": "", "seed": 1, "n": 2}
        raw = await completions.with_raw_response.create(**ask, prompt=["a", "b"], logprobs=0)
        whole = Completion.model_validate_json(raw.text, strict=True)
        assert [(x.index, x.text) for x in whole.choices] == list(enumerate(["a 1", "a 2", "b 1", "b 2"]))
        logprobs = whole.choices[3].logprobs
        assert (logprobs.tokens, logprobs.text_offset) == (["b", " 2"], [0, 1])
        assert (whole.usage.prompt_tokens, thinker.starts[-1].sampling.max_tokens) == (6, 16)
        texts, reasons = ["", ""], []
        async for chunk in await completions.create(**ask, prompt=[72, 105], echo=True, stream=True):
            texts[chunk.choices[0].index] += chunk.choices[0].text
            reasons += filter(None, [chunk.choices[0].finish_reason])
        assert (texts, reasons) == (["Hi[72, 105] 1", "Hi[72, 105] 2"], ["stop", "stop"])
        for fields, param in (
            ({"prompt": ["a", "bad"]}, "prompt[1]"),
            ({"prompt": "bad", "stream": True}, "prompt"),
            ({"prompt": []}, "prompt"),
            ({"prompt": ["a", 1]}, "prompt[1]"),
            ({"prompt": [[1], [-1]]}, "prompt[1][0]"),
            ({"prompt": "a", "echo": True, "logprobs": 1}, "echo"),
            ({"prompt": "a", "suffix": "z"}, "suffix"),
        ):
            with pytest.raises(openai.BadRequestError) as caught:
                await completions.create(**ask, **fields)
            assert caught.value.param == param


async def test_tokenize_and_detokenize_need_the_key():
    async with gateway(Parrot(), api_key="secret") as apis:
        assert (await apis.http.post("/tokenize", json={"prompt": "Hi"})).status_code == 401
        apis.http.headers["authorization"] = "Bearer secret"
        for body in ({"prompt": "Hi"}, QUESTION):
            answer = (await apis.http.post("/tokenize", json=body)).json()
            assert answer == {"count": 2, "max_model_len": 99, "tokens": [72, 105], "token_strs": None}
        assert (await apis.http.post("/detokenize", json={"tokens": [72, 105]})).json() == {"prompt": "Hi"}
        for body, param in (
            ({}, "prompt"),
            ({"prompt": "a", "tools": [{"function": {"name": "f"}}]}, "tools"),
        ):
            assert (await apis.http.post("/tokenize", json=body)).json()["error"]["param"] == param


class City(BaseModel):
    name: str


@pytest.mark.parametrize("kind", [Client, AsyncClient])
async def test_the_python_clients(kind):
    async def call(method, *args, **options):
        method = getattr(client, method)
        return await (
            asyncio.to_thread(method, *args, **options) if kind is Client else method(*args, **options)
        )

    async with gateway(thinker := Parrot()) as apis:
        client = kind(f"127.0.0.1:{apis.gateway.settings.grpc_port}")
        prompts = [str(n) for n in range(40)]
        assert [x.text for x in await call("chat", prompts, seed=1)] == [f"{x} 1" for x in prompts]
        mixed = await call("chat", [["a", "b"], QUESTION["messages"]], seed=1)
        assert [x.text for x in mixed] == ["a 1", "Hi 1"]
        assert [x.text for x in await call("generate", ["a", [5]], seed=1)] == ["a 1", "[5] 1"]
        options = {"response_format": City, "tool_choice": "now", "logit_bias": {"5": 1}, "min_p": 0.5}
        reply = await call("chat", "a", n=3, seed=1, **options)
        assert [(x.text, x.done.seed) for x in reply.choices] == [("a 1", 1), ("a 2", 2), ("a 3", 3)]
        sent = thinker.starts[-1]
        assert '"name"' in sent.prompt.output_format.json_schema and sent.prompt.tool_choice.names == ["now"]
        assert (dict(sent.sampling.logit_bias), sent.sampling.min_p) == ({5: 1}, 0.5)
        await call("chat", "a", structured_outputs={"json_object": False})
        assert not thinker.starts[-1].prompt.HasField("output_format")
        with pytest.raises(TypeError, match="list of prompts"):
            await call("chat", [[["a"]]])
        assert await call("detokenize", await call("tokenize", "Hi")) == "Hi"
        with pytest.raises(InvalidRequestError, match="In prompt 1"):
            await call("chat", ["a", "bad"])
        await call("close")
