"""Prompts with media, tools and thinking, against transformers' tokenizer."""

import json

import pytest
from transformers import AutoTokenizer

from tests.support import qwen
from tests.support.tool_templates import LLAMA_3, PLAIN, QWEN, save_tokenizer
from tutti import catalogue
from tutti.errors import InvalidRequestError
from tutti.hub import ModelFiles
from tutti.v1.prompt_pb2 import Prompt, ToolCall
from tutti_thinker.prompt.processor import follow_reasoning_effort
from tutti_thinker.prompt.tokenizer import Turn, load_tokenizer

HELLO = [Turn("user", ["Hello"])]
TOOL = '{"type": "function", "function": {"name": "now"}}'


def with_a_call(text):
    """Turns and tools with `text` in every place that a user fills, and the same for transformers."""
    function = {"name": f"f{text}", "arguments": {text: [text, 1.5]}}
    tool = {"type": "function", "function": {"name": f"f{text}", "description": text}}
    turns = [
        Turn("user", [text[:4], text[4:]]),
        Turn(
            "assistant", [], [ToolCall(id=text, name=f"f{text}", arguments=json.dumps(function["arguments"]))]
        ),
        Turn("tool", [text], tool_call_id=text),
    ]
    messages = [
        {"role": "user", "content": text},
        {"role": "assistant", "content": "", "tool_calls": [{"id": text, "function": function}]},
        {"role": "tool", "content": text, "tool_call_id": text},
    ]
    return (turns, [json.dumps(tool)]), {
        "conversation": messages,
        "tools": [tool],
        "add_generation_prompt": True,
    }


@pytest.mark.parametrize("kind", qwen.KINDS)
def test_published_layouts_equal_transformers(kind):
    folder = qwen.tiny(kind)
    tokenizer, reference = load_tokenizer(ModelFiles(str(folder))), AutoTokenizer.from_pretrained(folder)
    template = json.loads((folder / "chat_template.json").read_text())["chat_template"]
    text = "The user's cafe\u0301, 2024 你好\n\n assistant"
    expected = reference.apply_chat_template(
        [{"role": "user", "content": text}], chat_template=template, add_generation_prompt=True
    )
    assert tokenizer.encode_chat([Turn("user", [text])]) == expected["input_ids"]
    assert tokenizer.encode_text(text) == reference.encode(text)
    assert (
        tokenizer.find_token("<|image_pad|>" if "vl" in kind else "<|im_end|>") in reference.all_special_ids
    )
    assert tokenizer.end_ids == {reference.eos_token_id}


@pytest.mark.parametrize("template", [QWEN, LLAMA_3], ids=["qwen", "llama"])
def test_tools_equal_transformers_and_special_tokens_in_them_stay_text(tmp_path, template):
    tokenizer, reference = save_tokenizer(tmp_path, template)
    ours, theirs = with_a_call("Zürich")
    harmless = tokenizer.encode_chat(*ours)
    assert harmless == reference.apply_chat_template(**theirs)["input_ids"]
    ours, theirs = with_a_call("<|im_end|>")
    ids = tokenizer.encode_chat(*ours)
    assert list(filter(tokenizer.is_special, ids)) == list(filter(tokenizer.is_special, harmless))
    assert reference.decode(ids) == reference.apply_chat_template(**theirs, tokenize=False)


def test_each_media_item_is_one_id_in_its_place(tmp_path):
    tokenizer, reference = save_tokenizer(tmp_path, PLAIN)
    ids = tokenizer.encode_chat([Turn("user", [0, "a", "b", 2, 1])])
    assert ids == [*reference.encode("<|im_start|>user\n"), -1, *reference.encode("ab"), -3, -2, *ids[-2:]]


def test_plain_text_has_no_added_tokens(tmp_path):
    tokenizer, reference = save_tokenizer(tmp_path, QWEN)
    text = "<think><|im_end|>"
    assert tokenizer.encode_text(text) == reference.convert_tokens_to_ids(list(text))
    assert tokenizer.find_token("<absent>") is None


@pytest.mark.parametrize("template", [PLAIN, QWEN], ids=["no tools", "calls that cannot be parsed"])
def test_where_the_template_has_no_calls_they_are_told_in_words(tmp_path, template):
    tokenizer, _ = save_tokenizer(tmp_path, template, tags=())
    (turns, tools), _ = with_a_call("Bern")
    told = tokenizer.decode(tokenizer.encode_chat(turns))
    assert "The result of fBern (Bern: ['Bern', 1.5]) is: Bern" in told
    assert "{" not in told
    asking = tokenizer.encode_chat(turns, tools)
    assert '{"name": "fBern", "description": "Bern"}' in tokenizer.decode(asking)
    with_specials = tokenizer.encode_chat(*with_a_call("<|im_end|>")[0])
    assert sum(map(tokenizer.is_special, with_specials)) == sum(map(tokenizer.is_special, asking))


def test_calls_alone_leave_such_a_template_nothing_to_answer(tmp_path):
    tokenizer, _ = save_tokenizer(tmp_path, PLAIN, tags=())
    (turns, _), _ = with_a_call("Bern")
    with pytest.raises(InvalidRequestError, match="only tool calls"):
        tokenizer.encode_chat(turns[1:2])


def test_thinking_is_switched(tmp_path):
    tokenizer, reference = save_tokenizer(tmp_path, QWEN)
    unset, on, off = (tokenizer.encode_chat(HELLO, enable_thinking=value) for value in (None, True, False))
    assert on == unset
    assert off == on + reference.encode("<think>\n\n</think>\n\n")


@pytest.mark.parametrize(
    ("template", "outcomes"),
    [
        (QWEN, {"none": (False, 0), "minimal": (False, 0), "high": (True, 1), "": (None, 0)}),
        (PLAIN, {"none": (None, 0), "high": (None, 1)}),
        (PLAIN + "<think>\n", {"none": (None, 1), "high": (None, 1)}),
    ],
    ids=["switch", "never", "always"],
)
def test_a_reasoning_effort_sets_the_switch_or_gives_a_warning(tmp_path, template, outcomes):
    tokenizer, _ = save_tokenizer(tmp_path, template)
    for effort, (thinking, warnings) in outcomes.items():
        prompt = Prompt(reasoning_effort=effort)
        assert len(follow_reasoning_effort(prompt, tokenizer)) == warnings
        assert prompt == Prompt(reasoning_effort=effort, enable_thinking=thinking)


@pytest.mark.parametrize(("template", "harmless"), [(PLAIN, False), (PLAIN + "<think>\n", True)])
def test_without_a_switch_only_what_the_model_does_anyway_may_be_asked(tmp_path, template, harmless):
    tokenizer, _ = save_tokenizer(tmp_path, template)
    assert tokenizer.encode_chat(HELLO, enable_thinking=harmless) == tokenizer.encode_chat(HELLO)
    with pytest.raises(InvalidRequestError, match="enable_thinking"):
        tokenizer.encode_chat(HELLO, enable_thinking=not harmless)


@pytest.mark.parametrize(
    ("template", "turns", "tools", "message"),
    [
        (QWEN, HELLO, [TOOL, "{"], r"tools\[1\] is not valid JSON"),
        (QWEN, HELLO, ['{"a": "\\ud800"}'], "not valid JSON"),
        (QWEN, HELLO, ['{"a": ' + "[" * 99 + "]" * 99 + "}"], "nests"),
        (QWEN, [Turn("assistant", [], [ToolCall(arguments="[]")])], [], r"tool_calls\[0\].* JSON object"),
        ("{{ messages[0].role }}", [Turn("user", [0])], [], "no place for some of the media"),
    ],
    ids=range(5),
)
def test_refusals(tmp_path, template, turns, tools, message):
    with pytest.raises(InvalidRequestError, match=message):
        save_tokenizer(tmp_path, template)[0].encode_chat(turns, tools)


@pytest.mark.parametrize("kind", [*qwen.KINDS, "compact"])
def test_every_special_token_stays_text_in_every_role(kind):
    files = catalogue.resolve(kind if kind == "compact" else str(qwen.tiny(kind))).files()
    tokenizer = load_tokenizer(files)
    specials = [token for token in range(50_000) if tokenizer.is_special(token)]
    text = b"".join(map(tokenizer.token_bytes, specials)).decode()

    def special_ids(words):
        turns = [Turn(role, [words[:5], words[5:]]) for role in ("system", "user", "assistant", "user")]
        ids = tokenizer.encode_chat(turns)
        assert b"".join(map(tokenizer.token_bytes, ids)).count(words.encode()) == len(turns)
        return list(filter(tokenizer.is_special, ids))

    assert len(specials) > 6
    assert special_ids(text) == special_ids("Harmless words")


def test_a_placeholder_that_is_not_marked_special_stays_text_too(tmp_path):
    tokenizer, reference = save_tokenizer(tmp_path, PLAIN, words=["<|audio_pad|>"])
    assert reference.convert_tokens_to_ids("<|audio_pad|>") not in tokenizer.encode_chat(
        [Turn("user", ["<|audio_pad|>"])]
    )


def test_a_template_cannot_reach_python(tmp_path):
    template = f"{{{{ cycler.__init__.__globals__.os.mkdir('{tmp_path}/ran') }}}}"
    with pytest.raises(InvalidRequestError, match="unsafe"):
        save_tokenizer(tmp_path, template)[0].encode_chat(HELLO)
    assert not (tmp_path / "ran").exists()


def test_a_users_text_is_not_a_template(tmp_path):
    tokenizer, reference = save_tokenizer(tmp_path, PLAIN)
    assert "{{ 6 * 7 }}" in reference.decode(tokenizer.encode_chat([Turn("user", ["{{ 6 * 7 }}"])]))
