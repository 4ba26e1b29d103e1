"""MiniMind-O through real processes: hidden states, a waiting talker, eight codebooks, credit, resuming."""

from concurrent.futures import ThreadPoolExecutor

import grpc
import httpx
import pytest
import torch

from tests.support.golden import CASE, MINIMIND, RECORDED
from tests.support.mimi import tiny_mimi
from tests.support.processes import ServerProcess
from tests.support.tiny import random_prompt
from tutti import tensors
from tutti.pieces import split_frame
from tutti.tensors import TOKEN_IDS
from tutti.v1.gateway_pb2 import ChatRequest
from tutti.v1.gateway_pb2_grpc import GatewayServiceStub
from tutti.v1.stage_pb2 import FINISH_REASON_LENGTH, FINISH_REASON_STOP, MODALITY_CODES
from tutti.v1.talker_pb2 import TalkRequest
from tutti.v1.talker_pb2_grpc import TalkerServiceStub
from tutti.v1.tensor_pb2 import Frame
from tutti_runtime.families.minimind_o.config import BRIDGE
from tutti_runtime.stage.frames import to_wire

PROMPT = CASE["prompt_ids"]
GREEDY = {"temperature": 0}


@pytest.fixture(scope="module")
def server():
    # Two slots, short steps, and caches of 11 and 9 blocks, where the recorded case needs 7 and 4.
    flags = ["--max-num-seqs", 2, "--max-num-batched-tokens", 20, "--image-model", "none"]
    flags += ["--thinker-kv-cache-memory-bytes", 12 * 17920, "--talker-kv-cache-memory-bytes", 10 * 16384]
    with ServerProcess("serve", MINIMIND, "--codec-model", tiny_mimi(), *flags) as server:
        yield server.ready()


def request(prompt=PROMPT, sampling=GREEDY, talker=GREEDY, **more):
    speech = {"talker_sampling": talker}
    return dict(
        prompt={"token_ids": prompt}, sampling=sampling, speech=speech, modalities=[MODALITY_CODES], **more
    )


def tokens_of(events):
    return [delta.token_id for delta in events["delta"]]


def codes_of(frames):
    return [row for frame in frames for row in tensors.decode(frame.tensors["mimi.codes"]).tolist()]


def reports_of(events):
    return {stage.role: stage.done for stage in events["done"][0].stages}


def assert_recorded(events):
    assert tokens_of(events) == CASE["text_ids"]
    assert codes_of(events["codes"]) == CASE["frames"]
    assert [done.finish_reason for done in events["done"]] == [FINISH_REASON_STOP]


def flush_caches(server):
    server.chat(**request(random_prompt(140)))
    server.chat(prompt={"token_ids": random_prompt(174, 1)})


def test_the_recorded_case(server):
    flush_caches(server)
    events = server.chat(**request())
    assert_recorded(events)
    assert [done.cached_tokens for done in reports_of(events).values()] == [0, 0]
    again = server.chat(**request())
    assert_recorded(again)
    assert [done.cached_tokens for done in reports_of(again).values()] == [16, 16]


def test_on_a_prefix_that_a_text_only_request_cached(server):
    flush_caches(server)
    text_only = server.chat(prompt={"token_ids": PROMPT}, sampling=GREEDY)
    assert tokens_of(text_only) == CASE["text_ids"]
    assert {role: done.cached_tokens for role, done in reports_of(text_only).items()} == {"thinker": 0}
    events = server.chat(**request())
    assert reports_of(events)["thinker"].cached_tokens == 16
    assert_recorded(events)


@pytest.mark.parametrize(("tokens", "frames"), [(6, 0), (11, 2), (13, 10), (13, 20)])
def test_resumed_halfway(server, tokens, frames):
    sent = server.chat(**request())["codes"][:frames]
    flush_caches(server)
    resume = {"position": frames, "frames": sent}
    events = server.chat(**request(resume_token_ids=CASE["text_ids"][:tokens], resume_codes=resume))
    assert tokens_of(events) == CASE["text_ids"][tokens:]
    assert codes_of(events["codes"]) == CASE["frames"][frames:]
    assert [frame.position for frame in events["codes"]] == list(range(frames, 20))


def test_resumed_codes_are_forced_and_draws_are_made_again(server):
    options = {"sampling": {"seed": 5, "max_tokens": 20}, "talker": {"ignore_eos": True, "max_tokens": 40}}
    whole = server.chat(**request(**options))
    assert len(whole["codes"]) == 32

    def resumed(frames):
        resume = {"position": 4, "frames": frames}
        return server.chat(**request(**options, resume_token_ids=tokens_of(whole)[:12], resume_codes=resume))

    rest = resumed(whole["codes"][:4])
    assert (tokens_of(rest), rest["codes"]) == (tokens_of(whole)[12:], whole["codes"][4:])
    assert resumed(server.chat(**request())["codes"][:4])["codes"] != rest["codes"]


def test_twenty_requests_finish_with_two_slots_in_each_stage(server):
    jobs = [
        request(random_prompt(20 + i, i), GREEDY | {"max_tokens": 30}) if i % 2 else request()
        for i in range(20)
    ]
    alone = [server.chat(**job) for job in jobs]
    before = server.loads()
    with ThreadPoolExecutor(20) as pool:
        together = list(pool.map(lambda job: server.chat(**job), jobs))
    for events in together[::2]:
        assert_recorded(events)
    assert [(e["delta"], e["codes"]) for e in together] == [(e["delta"], e["codes"]) for e in alone]
    assert [server.stages()[role].info.max_num_seqs for role in ("thinker", "talker")] == [2, 2]
    assert server.loads()["thinker"].preemptions > before["thinker"].preemptions
    server.wait_until_idle()


def test_each_stage_follows_its_own_sampling(server):
    events = server.chat(
        **request(talker={"temperature": 2, "seed": 1, "ignore_eos": True, "max_tokens": 12})
    )
    assert tokens_of(events) == CASE["text_ids"]
    assert len(events["codes"]) == 4
    assert codes_of(events["codes"]) != CASE["frames"][:4]
    assert events["done"][0].finish_reason == FINISH_REASON_LENGTH


def test_speech_that_outruns_the_talkers_context_ends_with_length(server):
    events = server.chat(**request(talker={"ignore_eos": True}))
    assert len(events["codes"]) == server.stages()["talker"].info.max_model_len - len(PROMPT) - 7
    assert events["done"][0].finish_reason == FINISH_REASON_LENGTH


def test_a_prompt_past_the_talkers_context_is_refused(server):
    with pytest.raises(grpc.RpcError, match="talker's --max-model-len") as caught:
        server.chat(**request(random_prompt(150)))
    assert caught.value.code() == grpc.StatusCode.INVALID_ARGUMENT


def test_a_client_that_leaves_frees_both_caches(server):
    with grpc.insecure_channel(server.grpc_address) as channel:
        stream = GatewayServiceStub(channel).Chat(
            iter([ChatRequest(start=request(talker={"ignore_eos": True}))])
        )
        next(event for event in stream if event.HasField("codes"))
        stream.cancel()
    server.wait_until_idle()


def test_rest_says_what_this_checkpoint_lacks(server):
    body = {"messages": [{"role": "user", "content": "Hi"}]}
    response = httpx.post(f"{server.url}/v1/chat/completions", json=body)
    assert response.status_code == 400
    assert "no tokenizer.json" in response.json()["error"]["message"]


def talk(server, *frames):
    pieces = [TalkRequest(frame=piece) for frame in frames for piece in split_frame(frame)]
    with grpc.insecure_channel(server.stages()["talker"].address) as channel:
        responses = TalkerServiceStub(channel).Talk(iter([TalkRequest(start={"sampling": GREEDY}), *pieces]))
        return [response.frame for response in responses if response.HasField("frame")]


def bridge(start, stop, rows=RECORDED["bridge"]):
    return Frame(
        position=start,
        tensors={BRIDGE: to_wire(rows[start:stop]), TOKEN_IDS: to_wire(RECORDED["fed"][8, start:stop, None])},
        prompt_rows=len(PROMPT),
    )


def test_the_talker_alone_drops_rows_that_come_twice_and_invents_none(server):
    assert codes_of(talk(server, bridge(0, 30), bridge(0, 9), bridge(20, 145))) == CASE["frames"]
    assert codes_of(talk(server, bridge(0, 40))) == CASE["frames"][:8]
    assert talk(server) == []


@pytest.mark.parametrize(
    ("frame", "cause"),
    [
        (bridge(3, 9), "the next row is 0"),
        (bridge(0, 9, torch.zeros(9, 25)), r"shape \[rows, 24\]"),
        (bridge(0, 9, torch.full((9, 24), torch.nan)), "NaN"),
        (Frame(text="Hello"), "a frame has only"),
    ],
)
def test_a_frame_that_does_not_fit_is_an_error_and_not_a_hang(server, frame, cause):
    with pytest.raises(grpc.RpcError, match=cause):
        talk(server, frame)
