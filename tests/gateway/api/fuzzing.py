"""Good input for each of our parsers, and seeded ways to mutate it."""

import base64
import copy
import io
import json

from PIL import Image

from tutti.sound import whole_file

PCM = bytes(range(256)) * 24
WAV = whole_file(PCM, "wav")
Image.new("RGB", (32, 32)).save(_file := io.BytesIO(), "png")
PNG = _file.getvalue()


def encoded(data):
    return base64.b64encode(data).decode()


_SAMPLING = {"temperature": 0.5, "top_p": 0.9, "top_k": 5, "seed": 1, "stop": ["."], "max_tokens": 2}
_FUNCTION = {"name": "add", "description": "Adds.", "parameters": {"type": "object"}}
_CALL = {"id": "c", "type": "function", "function": {"name": "add", "arguments": "{}"}}
_PICTURE = f"data:image/png;base64,{encoded(PNG)}"
_HI = {"role": "user", "content": "Hi"}


def _chat(*parts, **fields):
    turn = {"role": "user", "content": [{"type": "text", "text": "Hi"}, *parts]}
    return {"messages": [turn], "max_tokens": 2, **fields}


CHATS = [
    _chat(**_SAMPLING, logprobs=True, top_logprobs=2, presence_penalty=0, stop_token_ids=[2], min_tokens=1),
    _chat(modalities=["text", "audio"], audio={"voice": "alloy", "format": "mp3", "speed": 1}, stream=True),
    _chat(modalities=["audio"], sampling_params_list=[_SAMPLING, {"seed": 2}, {}], extra_body={"n": 1}),
    _chat({"type": "input_audio", "input_audio": {"data": encoded(WAV), "format": "wav"}}),
    _chat({"type": "audio_url", "audio_url": f"data:audio/wav;base64,{encoded(WAV)}"}),
    _chat(
        {"type": "image_url", "image_url": {"url": _PICTURE, "detail": "low", "min_pixels": 9}},
        mm_processor_kwargs={"fps": 2, "max_frames": 4},
    ),
    {
        "messages": [
            _HI,
            {"role": "assistant", "tool_calls": [_CALL], "audio": {"transcript": "So"}},
            {"role": "tool", "tool_call_id": "c", "content": "3"},
        ],
        "tools": [{"type": "function", "function": _FUNCTION}],
        "tool_choice": "auto",
        "max_tokens": 2,
    },
    {"messages": [_HI], "modalities": ["image"], "height": 32, "width": 32, "num_inference_steps": 1},
]
_RESPONSE = {
    "input": [
        {"role": "user", "content": [{"type": "input_text", "text": "Hi"}]},
        {"type": "function_call", "call_id": "c", "name": "add", "arguments": "{}"},
        {"type": "function_call_output", "call_id": "c", "output": "3"},
    ],
    "tools": [{"type": "function", **_FUNCTION}],
    "tool_choice": {"type": "allowed_tools", "mode": "auto", "tools": [{"type": "function", **_FUNCTION}]},
    "text": {"format": {"type": "json_schema", "name": "a", "schema": {"type": "object"}}},
    "metadata": {"a": "b"},
    "max_output_tokens": 2,
}
BODIES = [
    *(("/v1/chat/completions", body) for body in CHATS),
    (
        "/v1/completions",
        {"prompt": [[1, 2], [3]], "n": 2, "echo": True, "logit_bias": {"5": 1}, "max_tokens": 2},
    ),
    (
        "/v1/completions",
        {"prompt": "Hi", "logprobs": 1, "structured_outputs": {"choice": ["a"]}, "stream": True},
    ),
    ("/v1/responses", _RESPONSE),
    ("/tokenize", {"messages": [_HI], "return_token_strs": True}),
    ("/detokenize", {"tokens": [1, 2]}),
    ("/v1/audio/speech", {"input": "Hi", "voice": {"id": "alloy"}, "speed": 2, "response_format": "opus"}),
    ("/v1/audio/speech", {"input": "Hi", "stream_format": "sse", "seed": 1, "max_new_tokens": 99}),
    ("/v1/images/generations", {"prompt": "A", "size": "32x32", "n": 1, "output_compression": 9, "seed": 1}),
]
FORM = {"language": "en", "prompt": "So", "response_format": "srt", "temperature": "0", "seed": "1"}

_PARTS = [
    {"type": "input_text", "text": "Hi"},
    {"type": "input_audio", "audio": encoded(PCM)},
    {"type": "input_image", "image_url": _PICTURE},
]
_ITEMS = [
    *({"type": "message", "role": "user", "content": [part]} for part in _PARTS),
    {"type": "message", "id": "a", "role": "assistant", "content": [{"type": "output_text", "text": "So"}]},
    {"type": "function_call", "call_id": "c", "name": "add", "arguments": "{}"},
    {"type": "function_call_output", "call_id": "c", "output": "3"},
]
_AUDIO = {
    "input": {
        "format": {"type": "audio/pcmu"},
        "transcription": {"language": "en"},
        "turn_detection": {"type": "server_vad", "threshold": 0.5, "silence_duration_ms": 200},
    },
    "output": {"format": {"type": "audio/pcm", "rate": 24_000}, "voice": "alloy", "speed": 1},
}
_REPLY = {"max_output_tokens": 2, "instructions": "So", "tools": [{"type": "function", **_FUNCTION}]}
EVENTS = [
    {"type": "session.update", "session": {"type": "realtime", "audio": _AUDIO, **_REPLY}},
    {"type": "input_audio_buffer.append", "audio": encoded(PCM), "event_id": "e"},
    *({"type": "conversation.item.create", "item": item} for item in _ITEMS),
    *({"type": f"conversation.item.{verb}", "item_id": "a"} for verb in ("retrieve", "delete")),
    {"type": "conversation.item.truncate", "item_id": "a", "content_index": 0, "audio_end_ms": 1},
    {"type": "response.create", "response": {**_REPLY, "input": _ITEMS[:1], "metadata": {"a": "b"}}},
    {"type": "response.create", "response": {"max_output_tokens": 2, "output_modalities": ["text"]}},
    *({"type": x} for x in ("input_audio_buffer.commit", "input_audio_buffer.clear", "response.cancel")),
]
ROWS = [
    *CHATS,
    {"prompt": "Hi", "image": ["a.png"], "audio": "file://a.wav", "label": 1, "temperature": 0},
    {"custom_id": "x", "url": "/v1/chat/completions", "body": CHATS[1]},
    [{"role": "user", "content": [{"video": "~/a.mp4"}, {"text": "Hi"}]}],
]

_NUMBERS = [0, -1, 1, 3, 2**31, 2**32, 2**63, 2**64, 10**400, -0.0, 1e-320, 0.5, 1e39, 1e308]
_TEXTS = [
    "",
    " ",
    "\0",
    "\ud800",
    "é\u2028😀",
    "\r\nx: y",
    "x" * 300,
    "{{7*7}}",
    "%s{0}",
    "<|im_end|>",
    "nan",
]
_URLS = ["data:", "data:;base64,", "data:;base64,%", "file:///\0", "http://[", "http://media.test:99999"]
_ODD = [*_NUMBERS, *_TEXTS, *_URLS, None, True, [], {}, [[]], [None], [{}], {"": {}}, {"\ud800": 1}]


def _locations(value):
    for key in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        yield value, key
        yield from _locations(value[key])


def mutated(value, rng):
    """With one or two values replaced, removed or swapped."""
    root = [copy.deepcopy(value)]
    for _ in range(rng.randint(1, 2)):
        places = list(_locations(root))
        (holder, key), (other, other_key) = rng.choice(places), rng.choice(places)
        draw, old = rng.random(), holder[key]
        if draw < 0.1 and holder is not root:
            del holder[key]
        elif draw < 0.2:
            holder[key] = copy.deepcopy(other[other_key])
        elif draw < 0.4 and isinstance(old, str):
            holder[key] = mutated_bytes(old.encode(errors="replace"), rng).decode("latin-1")
        else:
            alike = _TEXTS + _URLS if isinstance(old, str) else _NUMBERS
            holder[key] = copy.deepcopy(rng.choice(alike if draw < 0.7 else _ODD))
    return root[0]


def mutated_bytes(data, rng):
    """Headers are at the start, so that is hit most."""
    at = int(len(data) * rng.random() ** 2)
    others = b"", rng.randbytes(1), rng.randbytes(4), b"\xff\xff\xff\x7f", data[at : at + 40] * 2
    return data[:at] + (
        b"" if rng.random() < 0.1 else rng.choice(others) + data[at + rng.choice((0, 1, 4)) :]
    )


def mutated_json(value, rng):
    if rng.random() < 0.15:
        return mutated_bytes(json.dumps(value).encode(), rng)
    # JSON has no infinity, but a number may be too large for a float.
    return json.dumps(mutated(value, rng)).replace("1e+308", rng.choice(("1e308", "1e999"))).encode()


def mutated_message(message, rng):
    """Still valid protobuf, with odd values in a few of its fields, set or not."""
    spoiling = copy.deepcopy(message)
    for _ in range(rng.randint(1, 2)):
        holder = rng.choice(list(_messages_in(spoiling)))
        field = rng.choice(holder.DESCRIPTOR.fields)
        odd = [*_NUMBERS, *_TEXTS, *_URLS, float("nan"), float("inf"), True, b"", rng.randbytes(9), {}]
        for value in rng.sample(odd, len(odd)):
            try:
                holder.MergeFrom(type(holder)(**{field.name: [value] if field.is_repeated else value}))
                break
            except (TypeError, ValueError, OverflowError, AttributeError, SystemError):
                continue
    return spoiling


def _messages_in(message):
    if message.DESCRIPTOR.fields:
        yield message
    for field, value in message.ListFields():
        if field.message_type and not field.message_type.GetOptions().map_entry:
            for child in value if field.is_repeated else [value]:
                yield from _messages_in(child)
