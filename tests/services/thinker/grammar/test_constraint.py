"""Replies under a grammar, from models with random weights, which would write anything without one."""

import asyncio
import itertools
import json
import re
from types import SimpleNamespace

import numpy as np
import pytest

from tests.support import golden
from tests.support.engines import LocalThinker
from tests.support.schemas import INTEGER, TEXT, record, validate
from tests.support.tiny import save_tiny
from tests.support.tool_templates import LLAMA_3, QWEN, save_tokenizer
from tutti.errors import InvalidRequestError
from tutti.v1.prompt_pb2 import TOOL_MODE_REQUIRED, Prompt
from tutti.v1.stage_pb2 import FINISH_REASON_LENGTH, FINISH_REASON_STOP, FINISH_REASON_TOOL_CALLS
from tutti.v1.thinker_pb2 import FrameRequest
from tutti_runtime.families.minimind_o.config import BRIDGE
from tutti_thinker.grammar import constraint
from tutti_thinker.grammar.converter import TOO_COMPLEX, Converted, Converter
from tutti_thinker.grammar.worker import MAX_SECONDS
from tutti_thinker.prompt.tokenizer import Turn

SCHEMA = record(name=TEXT | {"maxLength": 6}, age=INTEGER | {"minimum": 0, "maximum": 99})
JSON = {"output_format": {"json_schema": json.dumps(SCHEMA)}}
CALL = '{"name": "add", "arguments": {"name": "Bo", "age": 7}}'


def tools(strict=False, **choice):
    functions = [{"name": "add", "parameters": SCHEMA, "strict": strict}, {"name": "now"}]
    return {"tools": [json.dumps({"function": function}) for function in functions], "tool_choice": choice}


def regex(pattern):
    return {"output_format": {"regex": pattern}}


def tiny_thinker(folder, template):
    _, reference = save_tokenizer(folder, template)
    sizes = {"vocab_size": len(reference) + 3, "max_position_embeddings": 4096, "eos_token_id": None}
    save_tiny(folder, "qwen3", **sizes)
    return LocalThinker(folder)


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    return tiny_thinker(tmp_path_factory.mktemp("qwen"), QWEN)


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return tiny_thinker(tmp_path_factory.mktemp("llama"), LLAMA_3)


def prompt(thinker, thinking=False):
    return thinker.tokenizer.encode_chat([Turn("user", ["Hi"])], enable_thinking=thinking)


def allows(reply, token):
    mask = reply.sampling_state.sample_spec().allowed
    return mask is None or bool(np.unpackbits(mask, bitorder="little")[token])


def written(thinker, form, text, thinking=False, **options):
    """Writes `text` as either engine does. None if the mask bars one of its tokens."""
    reply = thinker.reply(prompt(thinker, thinking), form=form, **options)
    for token in thinker.tokenizer.encode_raw(text, False):
        if not reply.tokens_left or not allows(reply, token):
            return None
        reply.write(token, [])
    reply.settle(None)
    return reply


def calls(reply):
    return [(call.name, call.arguments) for delta in reply.messages("delta") for call in delta.tool_calls]


def test_a_batch_with_free_requests_and_preemption_gives_what_each_gives_alone(qwen):
    def replies():
        forms = (JSON, None, regex("[a-f]{40}"), JSON, None, JSON)
        options = {"temperature": 1, "max_tokens": 70}
        return [qwen.reply(prompt(qwen), form=form, seed=n, **options) for n, form in enumerate(forms)]

    alone = [qwen.run(reply)[0] for reply in replies()]
    roomy = qwen.engine
    qwen.new_engine(max_model_len=128, kv_cache_memory_bytes=900_000)
    together, preemptions = qwen.run(*replies()), qwen.engine.scheduler.preemptions
    qwen.engine = roomy
    assert preemptions
    assert [reply.tokens for reply in together] == [reply.tokens for reply in alone]
    assert re.fullmatch("[a-f]{40}", together[2].text)
    for reply in (together[0], together[3], together[5]):
        validate(reply.text, SCHEMA)


def test_a_resumed_reply_goes_on_as_if_undisturbed(qwen):
    options = {"form": tools(mode=TOOL_MODE_REQUIRED, names=["add"], single_call=True), "temperature": 1}
    whole = qwen.answer(prompt(qwen), **options)
    for cut in (1, 45, len(whole.tokens) - 1):
        rest = qwen.answer(prompt(qwen), resume=whole.tokens[:cut], **options)
        assert (rest.tokens, calls(rest)) == (whole.tokens[cut:], calls(whole))
    assert qwen.answer(prompt(qwen), resume=whole.tokens, **options).done.tokens == len(whole.tokens)
    with pytest.raises(InvalidRequestError, match="cannot be enforced"):
        qwen.reply(prompt(qwen), resume=whole.tokens[1:], **options)


@pytest.mark.parametrize(("gap", "text"), [("\n", "a"), ("", "a"), ("\n", " a"), ("\n", "\n a")])
def test_thinking_is_free_and_the_text_after_it_is_exact(qwen, gap, text):
    reply = written(qwen, regex(r"\n? ?a"), f"<think>Any {{ text</think>{gap}{text}", thinking=True)
    assert (reply.text, reply.done.finish_reason) == (text, FINISH_REASON_STOP)
    assert "".join(delta.reasoning for delta in reply.messages("delta")) == "Any { text"


@pytest.mark.parametrize(
    ("text", "thinking"),
    [("<think>", False), ("<think>So<|im_end|>", True), ("<think></think>b", True), ("a<think>", True)],
)
def test_what_thinking_does_not_allow(qwen, text, thinking):
    assert written(qwen, regex("a+"), text, thinking) is None


@pytest.mark.parametrize(
    ("pattern", "options", "length", "reason"),
    [
        ("a+", {}, 1, FINISH_REASON_STOP),
        ("a+", {"min_tokens": 5}, 5, FINISH_REASON_STOP),
        ("a+", {"ignore_eos": True, "max_tokens": 7}, 7, FINISH_REASON_LENGTH),
        ("a{3}", {"min_tokens": 5, "ignore_eos": True}, 3, FINISH_REASON_STOP),
        ("a{3}", {"max_tokens": 3}, 3, FINISH_REASON_STOP),
        ("a{3}", {"max_tokens": 2}, 2, FINISH_REASON_LENGTH),
        ("", {"min_tokens": 5}, 0, FINISH_REASON_STOP),
        ("aabbc", {"stop": ["bb"]}, 2, FINISH_REASON_STOP),
    ],
    ids=range(8),
)
def test_how_a_reply_ends(qwen, pattern, options, length, reason):
    wants_to_end = dict.fromkeys(qwen.tokenizer.end_ids, 100)
    reply = qwen.answer(prompt(qwen), form=regex(pattern), logit_bias=wants_to_end, **options)
    assert (reply.text, reply.done.finish_reason) == ("a" * length, reason)


def test_logprobs_are_the_models_own(qwen):
    reply = qwen.answer(prompt(qwen), form=regex("ab"), logprobs=2)
    for delta, logits in zip(reply.messages("delta"), reply.logits, strict=True):
        assert delta.logprob.logprob == pytest.approx(logits.log_softmax(-1)[delta.token_id].item())
        assert delta.top_logprobs[0].token_id == logits.argmax()


def test_repetitive_json_is_not_cut(qwen):
    text = json.dumps(["the same old words"] * 60)
    reply = written(qwen, {"output_format": {"json_schema": '{"type": "array"}'}}, text)
    assert (reply.text, reply.done.finish_reason, reply.messages("notice")) == (text, FINISH_REASON_STOP, [])


def test_a_string_that_loops_is_closed_and_the_json_goes_on(qwen):
    schema = record(a=TEXT, b={"const": 1})
    options = {"form": {"output_format": {"json_schema": json.dumps(schema)}}}
    options["logit_bias"] = {qwen.tokenizer.find_token("x"): 100}
    reply = qwen.answer(prompt(qwen), **options)
    validate(reply.text, schema)
    assert [notice.code for notice in reply.messages("notice")] == ["repetition_loop"]
    assert qwen.answer(prompt(qwen), max_tokens=150, **options).done.finish_reason == FINISH_REASON_LENGTH


@pytest.mark.parametrize("model", ["qwen", "llama"])
def test_a_required_call_fits_its_function(request, model):
    thinker, names = request.getfixturevalue(model), set()
    form = tools(mode=TOOL_MODE_REQUIRED, single_call=True)
    for seed in range(8):
        reply = thinker.answer(prompt(thinker), form=form, temperature=2, seed=seed)
        ((name, arguments),) = calls(reply)
        validate(arguments, SCHEMA if name == "add" else {"const": {}})
        assert (reply.text, reply.done.finish_reason) == ("", FINISH_REASON_TOOL_CALLS)
        names.add(name)
    assert names == {"add", "now"}


def test_a_tool_that_is_not_strict_is_accepted_however_slow_its_schema(qwen, monkeypatch):
    convert, slow = Converter.convert, []

    async def slow_unless_strict(self, kind, text):
        if kind != "loose arguments":
            return await convert(self, kind, text)
        slow.append(text)
        return Converted(error=TOO_COMPLEX, seconds=MAX_SECONDS)

    monkeypatch.setattr(Converter, "convert", slow_unless_strict)
    form = tools(mode=TOOL_MODE_REQUIRED)
    form["tools"].append(json.dumps({"name": "exact", "parameters": SCHEMA, "strict": True}))
    _, notices = asyncio.run(qwen.grammars.compile(Prompt(**form)))
    assert [notice.code for notice in notices] == ["schema_not_enforced"] * 2
    assert len(slow) == 1


def test_tools_that_are_not_strict_leave_the_reply_free_whatever_their_schemas(qwen):
    odd = json.dumps({"function": {"name": "odd", "parameters": {"type": "dict", "$ref": 3}}})
    assert asyncio.run(qwen.grammars.compile(Prompt(tools=[odd]))) == (None, [])


def test_slow_masks_end_a_reply_however_many_quick_ones_came_before(qwen, monkeypatch):
    reply, token = qwen.reply(prompt(qwen), form=regex("a+")), qwen.tokenizer.find_token("a")
    for _ in range(100):
        reply.write(token, [])
    monkeypatch.setattr(constraint, "time", SimpleNamespace(thread_time=itertools.count(0, 1.5).__next__))
    assert allows(reply, token)
    with pytest.raises(InvalidRequestError, match="takes too long"):
        reply.write(token, [])


def test_a_grammar_that_fails_in_mid_reply_spoils_no_step(qwen):
    stuck = {"output_format": {"grammar": 'start: /[ab]/ /[ab]/ x\nx: x "c"'}}
    replies = qwen.reply(prompt(qwen), form=stuck), qwen.reply(prompt(qwen), max_tokens=8)
    with pytest.raises(InvalidRequestError, match="cannot be enforced"):
        qwen.run(*replies)
    qwen.engine.remove(replies[0])
    qwen.engine.settle(replies[1])
    qwen.run()
    assert replies[1].tokens == qwen.answer(prompt(qwen), max_tokens=8).tokens


def tagged(*bodies):
    return "\n".join(f"<tool_call>\n{body}\n</tool_call>" for body in bodies)


@pytest.mark.parametrize(
    ("form", "text", "count"),
    [
        (tools(strict=True), "Just text.<|im_end|>", 0),
        (tools(strict=True), f"Wait.\n{tagged(CALL, CALL)}<|im_end|>", 2),
        (tools(strict=True), tagged(CALL.replace("7", "700")), None),
        (tools(single_call=True), tagged(CALL.replace("7", "700")), 1),
        (tools(single_call=True), tagged(CALL, CALL), None),
        (tools(names=["now"]), tagged(CALL), None),
        (tools(mode=TOOL_MODE_REQUIRED), "Text", None),
        (tools() | JSON, f"{tagged(CALL)}<|im_end|>", 1),
        (tools() | JSON, '{"name": "Bo", "age": 7}', 0),
        (tools() | JSON, "Text", None),
    ],
    ids=range(10),
)
def test_what_a_tool_choice_allows(qwen, form, text, count):
    reply = written(qwen, form, text)
    assert (reply and len(calls(reply))) == count
    assert reply is None or reply.finished


def test_a_bare_call_and_a_json_reply_may_begin_alike(llama):
    form = tools() | {"output_format": {"json_schema": json.dumps(record(name=TEXT))}}
    for text in ('{"name": "add"}', '{"name": "adder"}'):
        reply = written(llama, form, text)
        assert (reply.text, calls(reply)) == (text, [])
    assert len(calls(written(llama, form, CALL.replace("arguments", "parameters")))) == 1


def test_minimind_o_steps_past_the_end_of_its_grammar(tmp_path):
    thinker = LocalThinker(golden.save_as_published(tmp_path, "moe"))
    ids = prompt(thinker)
    reply = thinker.reply(ids, form=regex("ok"), frames=FrameRequest(tensors=[BRIDGE]))
    reply.grant(len(ids) + 8)
    reply.end_credit()
    thinker.run(reply)
    assert (reply.text, reply.finished) == ("ok", True)
    assert reply.keys == [*ids, *reply.tokens, *thinker.family.fillers, *[0] * 8][: len(ids) + 8]
