import pytest

from tests.gateway.scripted import ACCEPTED, SPOKEN, chain, events, gateway
from tutti.v1.stage_pb2 import FINISH_REASON_LENGTH, FINISH_REASON_STOP, StageDone
from tutti.v1.talker_pb2 import TalkResponse
from tutti.v1.thinker_pb2 import TextDelta, ThinkResponse, TokenLogprob

END = b"<|im_end|>"


@pytest.mark.parametrize(
    ("written", "reason", "kept"),
    [
        ([(b"\xc3", ""), (b"\xa9", "é"), (END, "")], FINISH_REASON_STOP, 2),
        ([(b"Hi", "Hi"), (b"\n", ""), (END, "\n")], FINISH_REASON_STOP, 2),
        ([(b"Hi", "Hi"), (b".\n", ".")], FINISH_REASON_STOP, 2),
        ([(END, ""), (b"Hi", "Hi"), (b"\xc3", "")], FINISH_REASON_LENGTH, 3),
    ],
)
async def test_only_a_final_end_token_is_left_out_of_logprobs(written, reason, kept):
    async def think(requests, write):
        await write(ACCEPTED["thinker"])
        for token, text in written:
            await write(ThinkResponse(delta=TextDelta(text=text, logprob=TokenLogprob(token=token))))
        await write(ThinkResponse(done=StageDone(finish_reason=reason)))

    async def talk(requests, write):
        await write(ACCEPTED["talker"])
        await write(TalkResponse(done=StageDone(finish_reason=FINISH_REASON_LENGTH)))

    async with gateway(*chain(think, talk)) as apis:
        (choice,) = (await apis.chat(SPOKEN | {"logprobs": True})).json()["choices"]
        stream = await apis.chat(SPOKEN | {"logprobs": True, "stream": True})
    entries = choice["logprobs"]["content"]
    assert [bytes(entry["bytes"]) for entry in entries] == [token for token, _ in written[:kept]]
    assert choice["message"]["content"] == "".join(text for _, text in written)
    chunks = [event["choices"][0] async for event in events(stream) if event != "[DONE]"]
    assert [chunk["logprobs"]["content"][0] for chunk in chunks if "logprobs" in chunk] == entries
