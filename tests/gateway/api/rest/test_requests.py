"""Reading requests, with no server."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tutti.errors import InvalidRequestError
from tutti.pieces import media_of
from tutti.v1.prompt_pb2 import MediaOptions, OutputFormat, ToolCall, ToolChoice
from tutti.v1.stage_pb2 import Sampling
from tutti_gateway.api.rest.chat.request import read_chat_request
from tutti_gateway.api.rest.transcripts import LIFETIME_SECONDS, Transcripts
from tutti_gateway.pipeline.validation import check_prompt

QUESTION = {"messages": [{"role": "user", "content": "Hi"}]}
TOOL = {"function": {"parameters": {"b": 1, "a": "é"}, "name": "now"}, "type": "function"}


def read(**fields):
    return read_chat_request(json.dumps(QUESTION | fields).encode(), Transcripts(), False)


def with_part(**part):
    return {"messages": [{"role": "user", "content": [part]}]}


def test_sampling_fields():
    request = read(
        temperature=1, top_k=-1, seed=-1, stop="x", max_completion_tokens=5.0, logprobs=True, ignore_eos=True,
        extra_body={"stop_token_ids": [3], "min_tokens": 2, "min_p": 0.1}, logit_bias={"5": -100},
    )  # fmt: skip
    assert request.start.sampling == Sampling(
        temperature=1, top_k=0, seed=2**64 - 1, stop=["x"], max_tokens=5, logprobs=0, ignore_eos=True,
        stop_token_ids=[3], min_tokens=2, min_p=0.1, logit_bias={5: -100},
    )  # fmt: skip


def test_top_level_fields_join_the_thinkers_entry():
    entries = [{"top_p": 0.5, "stop": ["x"], "detokenize": True}, {"top_k": 4, "detokenize": False}]
    start = read(sampling_params_list=entries, stop="x", seed=3).start
    assert start.sampling == Sampling(top_p=0.5, stop=["x"], seed=3)
    assert (start.speech.talker_sampling, start.speech.code2wav_sampling) == (Sampling(top_k=4), Sampling())


def test_nulls_neutral_values_and_bookkeeping_change_nothing():
    neutral = {
        "n": 1,
        "tools": [],
        "logit_bias": {},
        "response_format": {"type": "text"},
        "tool_choice": "auto",
    }
    assert read(**neutral, audio=None, anything=None, user="me", metadata={"a": "b"}, store=True) == read()


def test_tools_pass_as_they_came():
    assert read(tools=[TOOL]).start.prompt.tools == [json.dumps(TOOL, ensure_ascii=False)]


NOW = {"type": "function", "function": {"name": "now"}}
FORCED = "TOOL_MODE_REQUIRED"


@pytest.mark.parametrize(
    ("fields", "choice"),
    [
        ({"tool_choice": "none"}, {"mode": "TOOL_MODE_NONE"}),
        ({"tool_choice": "required"}, {"mode": FORCED}),
        ({"parallel_tool_calls": False}, {"single_call": True}),
        ({"tool_choice": NOW}, {"mode": FORCED, "names": ["now"], "single_call": True}),
        (
            {"tool_choice": {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": [NOW]}}},
            {"names": ["now"]},
        ),
    ],
)
def test_tool_choice(fields, choice):
    assert read(tools=[TOOL], **fields).start.prompt.tool_choice == ToolChoice(**choice)


@pytest.mark.parametrize(
    ("param", "value", "form"),
    [
        ("response_format", {"type": "json_object"}, {"json_object": True}),
        (
            "response_format",
            {
                "type": "json_schema",
                "json_schema": {"name": "a", "description": "A", "schema": {"const": None}},
            },
            {"json_schema": '{"const": null}', "description": "A"},
        ),
        ("structured_outputs.json", {}, {"json_schema": "{}"}),
        ("structured_outputs.choice", ["a", "b"], {"choice": {"texts": ["a", "b"]}}),
        ("structured_outputs.grammar", 'root ::= "a"', {"grammar": 'root ::= "a"'}),
        ("guided_json", '{"type": "string"}', {"json_schema": '{"type": "string"}'}),
        ("guided_regex", "a+", {"regex": "a+"}),
    ],
)
def test_output_format(param, value, form):
    name, _, inner = param.partition(".")
    prompt = read(**{name: {inner: value} if inner else value}).start.prompt
    assert prompt.output_format == OutputFormat(**form, param=param)


def test_calls_their_results_and_the_thinking_switch():
    call = {"id": "c", "type": "function", "function": {"name": "now", "arguments": "{}"}}
    messages = [
        {"role": "assistant", "content": None, "tool_calls": [call], "reasoning_content": "Hm."},
        {"role": "tool", "content": "Noon", "tool_call_id": "c"},
    ]
    prompt = read(messages=messages, chat_template_kwargs={"enable_thinking": False}).start.prompt
    assert prompt.messages[0].tool_calls == [ToolCall(id="c", name="now", arguments="{}")]
    assert (prompt.messages[1].role, prompt.messages[1].tool_call_id) == ("tool", "c")
    assert prompt.HasField("enable_thinking")
    assert not read().start.prompt.HasField("enable_thinking")


@pytest.mark.parametrize(
    ("message", "text"),
    [
        ({"content": "Hi", "audio": "audio_1"}, "Hi"),
        ({"content": [{"type": "text", "text": "Hi"}], "audio": {"id": 1, "transcript": []}}, "Hi"),
        ({"content": "", "audio": {"id": 1, "transcript": "Hi"}}, "Hi"),
        ({"audio": {"id": 1, "transcript": ""}}, ""),
    ],
)
def test_what_is_unused_of_an_earlier_spoken_reply_may_have_any_type(message, text):
    [read_message] = read(messages=[{"role": "assistant", **message}]).start.prompt.messages
    assert [part.text for part in read_message.parts] == [text]


def test_the_thinker_decides_about_reasoning_effort():
    assert read(reasoning_effort="minimal").start.prompt.reasoning_effort == "minimal"


def test_blank_content_is_empty():
    with pytest.raises(InvalidRequestError, match="messages is empty"):
        check_prompt(read(messages=[{"role": "user", "content": " \n\u3000"}]).start.prompt)


def test_each_item_gets_the_options_that_apply_to_it_and_its_own_come_first():
    parts = [
        {"type": "audio_url", "audio_url": "a"},
        {"type": "image_url", "image_url": {"url": "a", "detail": "high"}},
        {"type": "image_url", "image_url": {"url": "a", "detail": "low"}},
        {"type": "video_url", "video_url": "a"},
        {"type": "video_url", "video_url": {"url": "a", "use_audio_in_video": False}, "nframes": 4},
    ]
    shared = {"mm_processor_kwargs": {"fps": 0.5, "max_pixels": 900}, "use_audio_in_video": True}
    prompt = read(messages=[{"role": "user", "content": parts}], **shared).start.prompt
    assert [media.options for media in media_of(prompt)] == [
        MediaOptions(),
        MediaOptions(max_pixels=900, detail="DETAIL_HIGH"),
        MediaOptions(max_pixels=512 * 512, detail="DETAIL_LOW"),
        MediaOptions(max_pixels=900, fps=0.5, use_audio_in_video=True),
        MediaOptions(max_pixels=900, num_frames=4),
    ]


def test_a_voice_without_speech_is_not_dropped_in_silence():
    assert [notice.code for notice in read(audio={"voice": {"id": "ann"}}).notices] == ["audio_not_requested"]


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"tools": [{"type": "function"}]}, "tools[0].function.name"),
        ({"tools": [{"type": "custom"}]}, "tools[0].type"),
        ({"tools": [TOOL, TOOL]}, "tools[1].function.name"),
        ({"tools": [{"function": {"name": "a", "parameters": {"\ud800": 1}}}]}, "tools[0]"),
        ({"tools": [TOOL], "tool_choice": "any"}, "tool_choice"),
        ({"tools": [TOOL], "tool_choice": {"type": "custom"}}, "tool_choice.type"),
        ({"chat_template_kwargs": {"persona": "x"}}, "chat_template_kwargs.persona"),
        ({"n": 129}, "n"),
        ({"sampling_params_list": [{"n": 2}]}, "sampling_params_list[0].n"),
        ({"logit_bias": {"five": 1}}, "logit_bias"),
        ({"response_format": {"type": "xml"}}, "response_format.type"),
        ({"response_format": {"type": "json_object"}, "guided_regex": "a"}, "guided_regex"),
        ({"web_search_options": {}}, "web_search_options"),
        ({"temprature": 1}, "temprature"),
        ({"extra_body": {"best_of": 2}}, "best_of"),
        ({"seed": 1, "extra_body": {"seed": 2}}, "seed"),
        ({"mm_processor_kwargs": {"do_resize": False}}, "mm_processor_kwargs.do_resize"),
        ({"mm_processor_kwargs": {"fps": 0}}, "mm_processor_kwargs.fps"),
        ({"mm_processor_kwargs": {"fps": 1, "nframes": 4}}, "mm_processor_kwargs.nframes"),
        ({"mm_processor_kwargs": {"min_frames": 8, "max_frames": 4}}, "mm_processor_kwargs.min_frames"),
        (
            {"mm_processor_kwargs": {"use_audio_in_video": True}, "use_audio_in_video": False},
            "use_audio_in_video",
        ),
        ({"top_p": 0.5, "sampling_params_list": [{"top_p": 0.6}]}, "top_p"),
        ({"sampling_params_list": [{}, {"beams": 2}]}, "sampling_params_list[1].beams"),
        ({"sampling_params_list": [{"stop": [""]}]}, "sampling_params_list[0].stop"),
        ({"sampling_params_list": [{}, {"temperature": 3}]}, "sampling_params_list[1].temperature"),
        ({"sampling_params_list": [{}, {}, {"top_p": 2}]}, "sampling_params_list[2].top_p"),
        ({"sampling_params_list": [{}] * 4}, "sampling_params_list"),
        ({"max_tokens": 2, "max_completion_tokens": 3}, "max_tokens"),
        ({"max_tokens": 0}, "max_tokens"),
        ({"max_tokens": True}, "max_tokens"),
        ({"temperature": 10**400}, "temperature"),
        ({"seed": 2**64}, "seed"),
        ({"top_logprobs": 2}, "top_logprobs"),
        ({"stop": ["\ud800"]}, "stop[0]"),
        ({"stream": "yes"}, "stream"),
        ({"modalities": ["image"]}, "modalities"),
        ({"audio": {"format": "midi"}}, "audio.format"),
        ({"audio": {"voice": "ann"}, "speaker": "bob"}, "voice"),
        ({"messages": [{"role": "tool", "content": "4"}]}, "messages[0].tool_call_id"),
        ({"messages": [{"role": "function", "content": "4"}]}, "messages[0].role"),
        ({"messages": [{"role": "user", "content": "4", "tool_calls": [TOOL]}]}, "messages[0].tool_calls"),
        ({"messages": [{"role": "user"}]}, "messages[0].content"),
        ({"messages": [{"role": "assistant", "audio": {"id": "gone"}}]}, "messages[0].audio.id"),
        ({"messages": [{"role": "assistant", "content": "", "audio": "a"}]}, "messages[0].audio"),
        (with_part(type="file", file={}), "messages[0].content[0].type"),
        (with_part(type="input_audio", input_audio={"data": "?"}), "messages[0].content[0].input_audio.data"),
        (with_part(type="image_url", image_url="a", num_frames=2), "messages[0].content[0].num_frames"),
        (with_part(type="audio_url", audio_url="a", max_pixels=2), "messages[0].content[0].max_pixels"),
        (with_part(type="video_url", video_url={"url": "a", "fps": 1}, fps=2), "messages[0].content[0].fps"),
    ],
)
def test_refused_by_name(fields, param):
    with pytest.raises(InvalidRequestError) as caught:
        read(**fields)
    assert caught.value.param == param
    assert param in caught.value.message


@pytest.mark.parametrize(
    "raw",
    [b"", b"[]", b"\xff", b'{"top_p": NaN}', b"[" * 100_000, b'{"seed": %s}' % (b"9" * 5000)],
    ids=range(6),
)
def test_malformed_json(raw):
    with pytest.raises(InvalidRequestError, match="body"):
        read_chat_request(raw, Transcripts(), False)


def test_a_byte_order_mark_is_accepted():
    assert read_chat_request(json.dumps(QUESTION).encode("utf-8-sig"), Transcripts(), False) == read()


NAMES = st.sampled_from(
    "messages role content type text audio voice id url image_url input_audio data user assistant stop seed "  # noqa: SIM905
    "top_k top_p modalities extra_body sampling_params_list stream_options stop_token_ids n \ud800 "
    "tools function name tool_calls tool_choice mm_processor_kwargs fps nframes video_url detail".split()
)
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | NAMES,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(NAMES, inner, max_size=3),
)


@given(st.dictionaries(NAMES, VALUES, max_size=2))
def test_any_json_is_read_or_refused_in_words_that_can_be_sent(fields):
    try:
        read(**fields)
    except InvalidRequestError as error:
        error.message.encode()


def test_transcripts_expire_and_the_oldest_make_room():
    now = 0
    store = Transcripts(capacity=3000, clock=lambda: now)
    for name in "abc":
        assert store.keep(name, name * 1000) == LIFETIME_SECONDS
    assert [store.find(name) for name in "abc"] == [None, "b" * 1000, "c" * 1000]
    now = LIFETIME_SECONDS
    assert store.find("c") is None
