"""Reasoning and tool calls are separated from content, and never spoken."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.tool_templates import LLAMA_3, QWEN, save_tokenizer
from tutti_thinker.output.detokenizer import Detokenizer, OutputDelta

WEATHER = '{"name": "weather", "arguments": {"city": "Zürich"}}'
CALL = f"<tool_call>\n{WEATHER}\n</tool_call>"


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    return save_tokenizer(tmp_path_factory.mktemp("qwen"), QWEN)


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return save_tokenizer(tmp_path_factory.mktemp("llama"), LLAMA_3)


def parse(model, reply, stops=(), prompt="<|im_start|>assistant\n", parse_tools=True, seed=0):
    """All deltas as one. Checks on the way that a final token stays as it was, and that speech agrees."""
    tokenizer, reference = model
    detokenizer = Detokenizer(tokenizer, stops, reference.encode(prompt), parse_tools, seed)
    tokens, whole, said = reference.encode(reply), OutputDelta(), []
    for token in [*tokens, None]:
        if not detokenizer.stopped:
            whole += detokenizer.flush() if token is None else detokenizer.add(token)
            now = [detokenizer.is_spoken(index) for index in range(detokenizer.final_tokens)]
            assert now[: len(said)] == said
            said = now
    assert detokenizer.stopped or len(said) == len(tokens)
    assert detokenizer.called_tools == bool(whole.tool_calls)
    spoken = [token for index, token in enumerate(tokens) if detokenizer.is_spoken(index)]
    assert "".join(reference.decode(spoken, skip_special_tokens=True).split()) == "".join(
        whole.speech.split()
    )
    return whole


def calls(delta):
    return [(call.name, json.loads(call.arguments)) for call in delta.tool_calls]


@pytest.mark.parametrize(
    ("prompt", "reply"),
    [
        ("<|im_start|>assistant\n", "<think>\nHm, 你好.\n\nSo.\n</think>\n\nYes.\n\nNo."),
        ("<|im_start|>assistant\n<think>\n", "Hm, 你好.\n\nSo.\n</think>\n\nYes.\n\nNo."),
    ],
)
def test_thinking(qwen, prompt, reply):
    assert parse(qwen, reply, prompt=prompt) == OutputDelta("Yes.\n\nNo.", "Yes.\n\nNo.", "Hm, 你好.\n\nSo.")


@pytest.mark.parametrize(
    "prompt", ["<think>\n\n</think>\n\n", "user\n<think><|im_end|>\n<|im_start|>assistant\n"]
)
def test_closed_reasoning_or_a_users_tag_starts_no_reasoning(qwen, prompt):
    assert parse(qwen, "\nYes.\n", prompt=prompt) == OutputDelta("\nYes.\n", "\nYes.\n")


def test_thinking_opens_only_before_any_content(qwen):
    reply = "Write <think> and\n</think> round it."
    assert parse(qwen, f"\n<think>Hm.</think>{reply}") == OutputDelta(reply, "Write  and\n round it.", "Hm.")


def test_a_call_inside_unfinished_reasoning_stays_reasoning(qwen):
    assert parse(qwen, f"<think>\nTry {CALL}") == OutputDelta(reasoning=f"Try {CALL}")


def test_several_calls_among_content(qwen):
    whole = parse(qwen, f'Wait.\n\n{CALL}\n<tool_call>{{"name": "now"}}</tool_call>\nDone.')
    assert whole.text == whole.speech == "Wait.\nDone."
    assert calls(whole) == [("weather", {"city": "Zürich"}), ("now", {})]


def test_ids_follow_from_the_seed_and_differ_between_calls_and_turns(qwen):
    def ids(**options):
        return [call.id for call in parse(qwen, CALL * 2, **options).tool_calls]

    assert ids() == ids()
    assert len({*ids(), *ids(seed=1), *ids(prompt="a later turn<|im_start|>assistant\n")}) == 6


@pytest.mark.parametrize(
    "call",
    [
        CALL[:30],
        "<tool_call></tool_call>",
        "<tool_call>{'name': 'a'}</tool_call>",
        '<tool_call>{"arguments": {}}</tool_call>',
        '<tool_call>{"name": "a", "arguments": [1]}</tool_call>',
        '<tool_call>{"name": "a", "arguments": {"b": NaN}}</tool_call>',
        '<tool_call>{"name": "a", "arguments": {"b": "\\ud800"}}</tool_call>',
        f"<tool_call>{WEATHER} and more</tool_call>",
    ],
)
def test_a_broken_call_is_shown_and_not_spoken(qwen, call):
    assert parse(qwen, f"So: {call}") == OutputDelta(f"So: {call}", "So: ")


def test_a_call_after_an_unclosed_one_counts(qwen):
    whole = parse(qwen, f"<tool_call>{{{CALL}")
    assert (whole.text, whole.speech, len(whole.tool_calls)) == ("<tool_call>{", "", 1)


def test_calls_are_not_parsed_unless_asked(qwen, llama):
    assert parse(qwen, CALL, parse_tools=False).text == CALL
    assert parse(llama, WEATHER, parse_tools=False).text == WEATHER


def test_stop_strings_apply_to_content_only(qwen):
    whole = parse(qwen, f"<think>city</think>{CALL}In the city of", stops=["city"])
    assert (whole.reasoning, whole.text, len(whole.tool_calls)) == ("city", "In the ", 1)


def test_bare_calls(llama):
    whole = parse(llama, '{"name": "a", "parameters": {"b": ";"}}; {"name": "c", "parameters": {}}')
    assert (whole.text, calls(whole)) == ("", [("a", {"b": ";"}), ("c", {})])
    assert parse(llama, '{"name": "Ann", "age": 3}') == OutputDelta('{"name": "Ann", "age": 3}')
    assert parse(llama, f"Like {WEATHER}").speech == f"Like {WEATHER}"


def test_content_waits_only_at_a_blank_line(qwen):
    tokenizer, reference = qwen
    detokenizer = Detokenizer(tokenizer, (), [], True, 0)
    assert [detokenizer.add(token).text for token in reference.encode("a b\nc")] == ["a", " ", "b", "", "\nc"]


FRAGMENTS = [
    "<think>",
    "</think>",
    "<tool_call>",
    "</tool_call>",
    WEATHER,
    "\n",
    " ",
    "é",
    "x",
    "<|im_start|>",
]


@given(st.lists(st.sampled_from(FRAGMENTS), max_size=10), st.sampled_from([(), ("xx",), ("\n\n",)]))
def test_in_any_order_speech_and_spoken_tokens_agree_and_nothing_is_lost(qwen, fragments, stops):
    whole = parse(qwen, "".join(fragments), stops)
    assert "think>" not in whole.speech
    if not stops:
        assert (whole.text + whole.reasoning).count("x") == fragments.count("x")
