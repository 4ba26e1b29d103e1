"""The default model, with real weights, on vLLM and on the native engine."""

import base64
import json
from concurrent.futures import ThreadPoolExecutor

import grpc
import numpy as np
import pytest

from tests.support.clips import question
from tests.support.processes import describe, wait_for
from tests.support.schemas import SCHEMAS, TEXT, record, validate
from tests.vllm.thinkers import ThinkerPair, on_vllm, text, think, tokens
from tutti.v1.thinker_pb2 import ThinkRequest
from tutti.v1.thinker_pb2_grpc import ThinkerServiceStub

GREEDY = {"temperature": 0, "max_tokens": 16}
SAMPLED = {"temperature": 0.9, "top_p": 0.9, "top_k": 40, "seed": 5, "max_tokens": 12}


@pytest.fixture(scope="module")
def pair():
    both = ["--asr-model", "openai/whisper-tiny", "--max-model-len", 2048, "--threads", 1]
    both += ["--dtype", "float32"]  # By default, the native engine would run this model in int8.
    with ThinkerPair("compact", both, [*on_vllm(128 << 20, "--thinker-"), "--enforce-eager"]) as pair:
        yield pair


def ask(words):
    return {"messages": [{"role": "user", "parts": [{"text": words} if isinstance(words, str) else words]}]}


@pytest.mark.parametrize("words", ["What is the capital of France?", "Übersetze 你好."])
def test_greedy_text_and_logprobs_are_the_native_ones(pair, words):
    answer = pair.agree(prompt=ask(words), sampling=GREEDY | {"logprobs": 20}, frames={})
    assert text(answer) == "".join(frame.text for frame in answer["frame"]) != ""
    assert {len(delta.top_logprobs) for delta in answer["delta"]} == {20}


@pytest.mark.parametrize(
    "sampling",
    [
        SAMPLED | {"logprobs": 0},
        SAMPLED | {"temperature": 2, "top_p": 1, "top_k": 0, "logprobs": 2},
        GREEDY | {"repetition_penalty": 1.5, "presence_penalty": 1, "frequency_penalty": 1},
        GREEDY | {"min_tokens": 14},
        GREEDY | {"ignore_eos": True},
        GREEDY | {"stop": ["nce is"]},
        GREEDY | {"logit_bias": {504: -100, 7042: -100}},
        SAMPLED | {"temperature": 2, "min_p": 0.01},
    ],
    ids=["seed", "unlikely tokens", "penalties", "min_tokens", "ignore_eos", "stop", "logit_bias", "min_p"],
)
def test_sampling_is_the_native_engines(pair, sampling):
    prompt = ask("What is the capital of France?")
    plain = think(pair.native, prompt=prompt, sampling=GREEDY)
    answer = pair.agree(prompt=prompt, sampling=sampling)
    assert tokens(answer) != tokens(plain) or answer["delta"][0].HasField("logprob")


def test_named_tokens_have_the_native_logprobs_and_leave_another_requests_alone(pair):
    prompt, named = (
        ask("Tell me a story."),
        {"logprobs": 0, "logprob_tokens": ["A", "Z"], "logprob_token_ids": [7]},
    )
    with ThreadPoolExecutor() as pool:
        kinds = (named, {"logprobs": 5}, {"logprobs": 0}, named)
        answers = list(pool.map(lambda kind: pair.agree(prompt=prompt, sampling=GREEDY | kind), kinds))
    assert [{len(delta.top_logprobs) for delta in answer["delta"]} for answer in answers] == [
        {5},
        {5},
        {0},
        {5},
    ]
    assert {b"A", b" A", b"Z", b" Z"} < {entry.token for entry in answers[0]["delta"][0].top_logprobs}


def test_a_resumed_reply_goes_on_as_it_would_have(pair):
    start = {"prompt": ask("Tell me a story."), "sampling": SAMPLED | {"frequency_penalty": 1}, "frames": {}}
    whole = tokens(pair.agree(**start))
    assert tokens(pair.agree(**start, resume_token_ids=whole[:5])) == whole[5:]


def test_a_schema_holds_beside_a_free_request_and_after_a_resume(pair):
    schema, words = SCHEMAS["Person"]
    prompt = ask(words) | {"output_format": {"json_schema": json.dumps(schema)}}
    start = {"prompt": prompt, "sampling": SAMPLED | {"max_tokens": 40}}
    with ThreadPoolExecutor() as pool:
        held, _ = pool.map(lambda one: pair.agree(**one), [start, {"prompt": ask(words), "sampling": GREEDY}])
    validate(text(held), schema)
    assert tokens(pair.agree(**start, resume_token_ids=tokens(held)[:5])) == tokens(held)[5:]


def test_a_tool_is_chosen_and_called_as_on_the_native_engine(pair):
    tool = {"function": {"name": "get_weather", "parameters": record(city=TEXT)}}
    prompt = ask("Get the weather in Oslo.") | {"tools": [json.dumps(tool)]}
    (call,) = pair.agree(prompt=prompt, sampling={"temperature": 0, "seed": 1})["delta"][-1].tool_calls
    assert (call.name, call.arguments) == ("get_weather", '{"city": "Oslo"}')


def test_it_transcribes_with_whisper_and_answers_aloud(pair):
    client, recording = pair.server.client(), question("What is the capital of France?")
    assert "France" in client.audio.transcriptions.create(model="whisper-1", file=("a.wav", recording)).text
    part = {
        "type": "input_audio",
        "input_audio": {"data": base64.b64encode(recording).decode(), "format": "wav"},
    }
    reply = client.chat.completions.create(
        model="compact",
        messages=[{"role": "user", "content": [part]}],
        modalities=["text", "audio"],
        audio={"voice": "alloy", "format": "pcm16"},
        **GREEDY,
    )
    audio = reply.choices[0].message.audio
    assert "Paris" in audio.transcript
    assert np.frombuffer(base64.b64decode(audio.data), "<i2").std() > 300


def test_a_prompt_that_is_too_long_is_refused_as_on_the_native_engine(pair):
    with pytest.raises(grpc.RpcError, match="context holds 2048"):
        think(pair.vllm, prompt={"token_ids": [40] * 2048})


def test_cancellation_reaches_vllm(pair):
    """The load figures are those of vLLM's own scheduler."""
    pair.server.wait_until_idle()
    start = {"prompt": ask("Count."), "sampling": {"max_tokens": 1900, "ignore_eos": True}}
    before = describe(pair.vllm).load
    with grpc.insecure_channel(pair.vllm) as channel:
        call = ThinkerServiceStub(channel).Think(iter([ThinkRequest(start=start)]))
        wait_for(lambda: describe(pair.vllm).load.blocks_used)
        assert describe(pair.vllm).load.sequences == 1
        call.cancel()
    pair.server.wait_until_idle()
    after = describe(pair.vllm).load
    assert 0 < after.steps - before.steps < 1000
    assert after.prefix_queries > before.prefix_queries and after.busy_seconds > before.busy_seconds
