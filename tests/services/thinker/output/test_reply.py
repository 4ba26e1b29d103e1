import pytest
import torch

from tests.support.engines import LocalThinker, run_to_rest
from tests.support.golden import CASE, MINIMIND, RECORDED
from tutti.v1.stage_pb2 import FINISH_REASON_LENGTH, FINISH_REASON_STOP
from tutti.v1.thinker_pb2 import FrameRequest, ThinkStart
from tutti_runtime.families.minimind_o.config import BRIDGE
from tutti_runtime.stage.clock import Clock
from tutti_runtime.stage.frames import from_wire
from tutti_thinker.output.reply import Reply
from tutti_thinker.prompt.layout import lay_out
from tutti_thinker.prompt.tokenizer import ChatTokenizer

PROMPT, TEXT = CASE["prompt_ids"], CASE["text_ids"]
STATES = FrameRequest(tensors=[BRIDGE])


class Numerals(ChatTokenizer):
    def token_bytes(self, token):
        return f"{token} ".encode()


@pytest.fixture
def thinker():
    thinker = LocalThinker(MINIMIND)
    thinker.tokenizer = Numerals()
    return thinker


def states_of(thinker, credit, **options):
    reply = thinker.reply(PROMPT, frames=STATES, **options)
    reply.grant(credit)
    reply.end_credit()
    thinker.run(reply)
    assert reply.finished
    return reply, torch.cat([from_wire(frame.tensors[BRIDGE]) for frame in reply.messages("frame")])


def test_logits_states_and_fillers_equal_the_recording(thinker):
    reply, states = states_of(thinker, len(RECORDED["bridge"]))
    assert (reply.tokens, reply.done.finish_reason) == (TEXT, FINISH_REASON_STOP)
    assert reply.keys == RECORDED["fed"][8].tolist()
    torch.testing.assert_close(states, RECORDED["bridge"], atol=1e-4, rtol=0)
    logits = torch.stack(reply.logits)[:, ::50]
    torch.testing.assert_close(logits, RECORDED["text_logits"][: len(TEXT)], atol=1e-4, rtol=0)


def test_after_its_text_the_thinker_goes_only_as_far_as_its_credit(thinker):
    reply = thinker.answer(PROMPT, frames=STATES)
    assert (reply.finished, reply.computed) == (False, len(PROMPT) + len(TEXT) - 1)
    reply.grant(60)
    thinker.engine.settle(reply)
    run_to_rest(thinker.engine)
    assert (reply.finished, reply.computed) == (False, 60)
    reply.end_credit()
    thinker.engine.settle(reply)
    assert reply.done.tokens == len(TEXT)


def test_a_reply_that_waits_for_credit_does_not_take_back_its_blocks(thinker):
    reply = thinker.answer(PROMPT, frames=STATES)
    thinker.engine.scheduler.release(reply)
    assert not thinker.engine.schedule()


def test_credit_ends_at_the_context(thinker):
    assert len(states_of(thinker, 2**32 - 1)[1]) == 512


def test_a_cut_reply_is_closed_for_the_talker_with_the_end_token(thinker):
    reply, _ = states_of(thinker, len(PROMPT) + 6, max_tokens=2)
    assert reply.keys == [*PROMPT, *TEXT[:2], 2, 201, 0, 0]
    assert reply.done.finish_reason == FINISH_REASON_LENGTH


def test_a_stop_string_reaches_neither_the_text_nor_the_talker(thinker):
    stopped, states = states_of(thinker, 40, stop=["1448 1090 5261"])
    cut, expected = states_of(thinker, 40, max_tokens=7)
    assert (stopped.text, stopped.done.finish_reason) == (cut.text, FINISH_REASON_STOP)
    torch.testing.assert_close(states, expected)


def test_stop_tokens_min_tokens_and_ignore_eos(thinker):
    assert thinker.answer(PROMPT, stop_token_ids=[1448]).text == "5444 3617 3617 "
    assert thinker.answer(PROMPT, stop=["3617"], min_tokens=3, max_tokens=5).tokens == TEXT[:5]
    assert thinker.answer(PROMPT, min_tokens=14, max_tokens=14).tokens[12] != 2
    assert thinker.answer(PROMPT, ignore_eos=True, max_tokens=15).done.tokens == 15


def test_a_reply_ends_with_length_at_the_context(thinker):
    done = thinker.answer([7] * 505, ignore_eos=True, max_tokens=100).done
    assert (done.tokens, done.finish_reason) == (7, FINISH_REASON_LENGTH)


def test_the_seed_decides_the_reply(thinker):
    first, same, other = (thinker.answer(PROMPT, temperature=1, seed=s, max_tokens=9) for s in (1, 1, 2))
    assert first.tokens == same.tokens != other.tokens


@pytest.mark.parametrize("cut", [1, 10, 20])
def test_a_resumed_reply_goes_on_as_if_undisturbed(thinker, cut):
    options = {
        "temperature": 1,
        "seed": 3,
        "max_tokens": 20,
        "frequency_penalty": 1,
        "frames": FrameRequest(),
    }
    whole = thinker.answer(PROMPT, **options)
    rest = thinker.answer(PROMPT, resume=whole.tokens[:cut], **options)
    assert (rest.tokens, rest.done.tokens) == (whole.tokens[cut:], 20)
    assert "".join(frame.text for frame in rest.messages("frame")) == whole.text


class Words(ChatTokenizer):
    def token_bytes(self, token):
        return f"w{token} ".encode()


def written(thinker, tokens, **options):
    """Writes the tokens as either engine does, for as long as the reply takes them."""
    thinker.tokenizer = Words()
    reply = thinker.reply(PROMPT, frames=FrameRequest(), **options)
    for token in tokens:
        if reply.tokens_left:
            reply.write(token, [])
    reply.settle(None)
    return reply, "".join(frame.text for frame in reply.messages("frame"))


def test_a_loop_ends_with_length_and_a_notice_and_little_of_it_is_spoken(thinker):
    reply, speech = written(thinker, [7] * 300)
    assert (reply.done.finish_reason, reply.done.tokens) == (FINISH_REASON_LENGTH, 100)
    assert [notice.code for notice in reply.messages("notice")] == ["repetition_loop"]
    assert (reply.text, speech) == ("w7 " * 100, "w7 " * 49)
    for cut in (30, 70, 100):
        resumed, same = written(thinker, [7] * 300, resume=[7] * cut)
        assert (resumed.done.tokens, same, resumed.messages("notice")) == (
            100,
            speech,
            reply.messages("notice"),
        )


@pytest.mark.parametrize("last", [8, 2], ids=["new text", "the end token"])
def test_repetition_that_ends_is_all_spoken(thinker, last):
    reply, speech = written(thinker, [7] * 90 + [last])
    assert speech == reply.text
    assert speech.startswith("w7 " * 90)


@pytest.mark.parametrize(
    ("options", "count"),
    [({"ignore_eos": True}, 300), ({"max_tokens": 250}, 250), ({"min_tokens": 200}, 201)],
)
def test_a_loop_gets_the_length_that_the_request_asks_for(thinker, options, count):
    reply, speech = written(thinker, [7] * 300, **options)
    assert len(reply.tokens) == count
    assert speech.count("w7") >= count - 1


def test_text_that_is_read_aloud_is_never_a_loop(thinker):
    start = ThinkStart(say="w7 " * 300, resume_token_ids=[7] * 300 + [2], frames=FrameRequest())
    reply = Reply(lay_out(PROMPT, [], thinker.family.timeline), start, thinker.family, Words(), 512, Clock())
    reply.settle(None)
    assert (reply.outbox[0].frame.text, reply.outbox[1].done.finish_reason) == (start.say, FINISH_REASON_STOP)
