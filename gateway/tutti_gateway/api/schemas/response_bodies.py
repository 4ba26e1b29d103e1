"""The JSON Schema of each REST response. Responses are built as plain dicts, so these only describe them.

A shape is written like the JSON that it stands for. `{"id": str, "usage?": "#Usage"}` is an object whose
`usage` is optional and refers to another shape. `[x]` is a list of x, `(x, y)` is either, and any other
string stands for itself.
"""

from typing import Any

from google.protobuf.descriptor import Descriptor, FieldDescriptor

from tutti.v1.gateway_pb2 import ReplyDone
from tutti.v1.stage_pb2 import Notice, StageDone, StageInfo, StageLoad
from tutti.v1.thinker_pb2 import Accepted
from tutti_gateway.api.encoding import Json
from tutti_gateway.media import image_encoder

_SCALARS = {str: "string", int: "integer", float: "number", bool: "boolean", None: "null"}


class _Raw(dict[str, Any]):
    """JSON Schema that is used as it is."""


def json_schema(shape: Any) -> Json:
    match shape:
        case _Raw():
            return dict(shape)
        case dict():
            # It is left open, so that a later version may add a field.
            fields = {name.removesuffix("?"): json_schema(x) for name, x in shape.items()}
            return {"type": "object", "properties": fields, "required": [x for x in shape if x[-1] != "?"]}
        case list():
            return {"type": "array", "items": json_schema(shape[0])}
        case tuple():
            return {"anyOf": [json_schema(x) for x in shape]}
        case str() if shape.startswith("#"):
            return {"$ref": f"#/components/schemas/{shape[1:]}"}
    return {"type": "string", "const": shape} if isinstance(shape, str) else {"type": _SCALARS[shape]}


def _about(shape: object, description: str) -> _Raw:
    return _Raw(json_schema(shape), description=description)


def _of_message(message: Descriptor) -> Json:
    """The shape of what `message_json` makes of a protobuf message."""
    return {f"{x.name}?" if x.has_presence else x.name: _of_field(x) for x in message.fields}


def _of_field(field: FieldDescriptor) -> object:
    shape: object
    if field.message_type and field.message_type.GetOptions().map_entry:
        values = _of_field(field.message_type.fields_by_name["value"])
        return _Raw(type="object", additionalProperties=json_schema(values))
    if field.message_type:
        shape = _of_message(field.message_type)
    else:
        shape = tuple(field.enum_type.values_by_name) if field.enum_type else _PROTOBUF_TYPES[field.type]
    return [shape] if field.is_repeated else shape


_PROTOBUF_TYPES = {
    FieldDescriptor.TYPE_STRING: str,
    FieldDescriptor.TYPE_BOOL: bool,
    FieldDescriptor.TYPE_DOUBLE: float,
    FieldDescriptor.TYPE_UINT32: int,
    FieldDescriptor.TYPE_UINT64: _Raw(type="string", format="uint64"),
}
_BASE64 = _Raw(type="string", contentEncoding="base64")
_TIME = _about(int, "A Unix time.")
_WARNINGS = {"warnings?": _about(["#Warning"], "What the caller should know, though the request succeeded.")}
_FINISH_REASONS = ("stop", "length", "tool_calls")
_TOKEN = {"token": str, "logprob": float, "bytes": [int]}
_CALL = {"id": str, "type": "function", "function": {"name": str, "arguments": _about(str, "JSON.")}}
_AUDIO = {"id": str, "data": _BASE64, "expires_at": _TIME, "transcript": str}
_IMAGE_PARTS = [{"type": "image_url", "image_url": {"url": str}}]
_IMAGE_FILE = {"output_format": image_encoder.FORMATS, "size": str, "background": "opaque", **_WARNINGS}
_STREAMED_IMAGE = {"b64_json": _BASE64, "index": int, "seed": int, "created_at": _TIME}
_SPEECH_USAGE = {"input_tokens": int, "output_tokens": int, "total_tokens": int}
_SEGMENT = {
    **dict.fromkeys(("id", "seek"), int),
    **dict.fromkeys(
        ("start", "end", "temperature", "avg_logprob", "compression_ratio", "no_speech_prob"), float
    ),
    **dict.fromkeys(("text", "language"), str),
    "tokens": [int],
}
_CHAT = {
    "id": str,
    "created": _TIME,
    "model": str,
    **_WARNINGS,
    "timings?": _about("#Timings", "With `include_timings`, once the reply has ended."),
    "transcripts?": _about([str], "The ASR transcript of each recording. It comes with `timings`."),
}
_MESSAGE = {
    "role": "assistant",
    "content": (str, _IMAGE_PARTS, None),
    "audio?": _about(_AUDIO, "`data` is a whole file."),
    "reasoning_content?": str,
    "tool_calls?": [_CALL],
}
_DELTA = {
    "role?": "assistant",
    "content?": _about((str, _IMAGE_PARTS), "Where `modality` is `audio`, a whole WAV file in base64."),
    "audio?": _about({f"{name}?": x for name, x in _AUDIO.items()}, "`data` is the next piece of one file."),
    "reasoning_content?": str,
    "tool_calls?": [{"index": int, **_CALL}],
}
_CHOICES = _about(
    [{"index": int, "message": _MESSAGE, "logprobs": ("#Logprobs", None), "finish_reason": _FINISH_REASONS}],
    "`n` of them. Speech is in a second if the request has no `audio` object, and has "
    '`sampling_params_list` or `modalities: ["audio"]`, as vLLM-Omni\'s clients write it.',
)
_CHUNK_CHOICE = {
    "index": int,
    "delta": _DELTA,
    "finish_reason": (*_FINISH_REASONS, None),
    "logprobs?": ("#Logprobs", None),
    "audio_metadata?": {"format": "wav", "sample_rate_hz": int, "frame_count": int, "channels": int},
}
_ERROR = {
    "message": _about(str, "The cause and the remedy."),
    "type": ("invalid_request_error", "rate_limit_error", "server_error"),
    "param": _about((str, None), "The field at fault."),
    "code": _about((str, None), "A stable word, such as `context_length_exceeded`."),
}
_STAGE_TIMINGS = _about([{"role": str, **_of_message(StageDone.DESCRIPTOR)}], "Each from its first input.")
_ABILITIES = {
    "task": _about(("chat", "transcription", "speech", "images", None), "Null until a stage describes it."),
    "inputs": [("text", "audio", "image", "video")],
    "outputs": [("text", "codes", "audio", "image")],
    "max_model_len": (int, None),
    "vision_model": _about((str, None), "Answers for this model if a conversation has pictures or video."),
}
_MODEL_HEALTH = {"id": str, "aliases": [str], **_ABILITIES, "serving": bool, "problem": str, "voices": [str]}
_REPLICA = {
    "role": str,
    "address": str,
    "serving": bool,
    "problem": _about(str, "Why it does not serve."),
    "info": (_of_message(StageInfo.DESCRIPTOR), None),
    "load": (_of_message(StageLoad.DESCRIPTOR), None),
}
_OBJECT = _Raw(type="object")
_COMPLETION_CHOICE = {
    "index": _about(int, "The prompt's number times `n`, plus the choice's."),
    "text": str,
    "logprobs": (
        {"tokens": [str], "token_logprobs": [float], "top_logprobs": [_OBJECT], "text_offset": [int]},
        None,
    ),
    "finish_reason": (*_FINISH_REASONS, None),
}
_LOGPROBS = [{**_TOKEN, "top_logprobs": [_TOKEN]}]
_ITEM = {"id": str, "status": ("in_progress", "completed", "incomplete")}
_RESPONSE_USAGE = {
    **_SPEECH_USAGE,
    "input_tokens_details": {"cached_tokens": int, "cache_write_tokens": int},
    "output_tokens_details": {"reasoning_tokens": int},
}
_RESPONSE = {
    "id": str,
    "object": "response",
    "model": str,
    "created_at": _TIME,
    "completed_at": (_TIME, None),
    "status": ("in_progress", "completed", "incomplete", "failed"),
    "output": ["#Item"],
    "usage": (_RESPONSE_USAGE, None),
    "error": ({"code": "server_error", "message": str}, None),
    "incomplete_details": ({"reason": "max_output_tokens"}, None),
    **_WARNINGS,
    # The request's settings.
    **dict.fromkeys(("instructions", "previous_response_id"), (str, None)),
    **dict.fromkeys(("temperature", "top_p", "max_output_tokens", "top_logprobs"), (float, None)),
    **dict.fromkeys(("store", "parallel_tool_calls", "background"), bool),
    **dict.fromkeys(("metadata", "text", "reasoning"), _OBJECT),
    "tools": [_OBJECT],
    "tool_choice": (str, _OBJECT),
    "truncation": "disabled",
}
_RESPONSE_EVENT = {
    "type": _about(str, "As in OpenAI's API. It decides which other fields there are."),
    "sequence_number": int,
    "response?": "#Response",
    "item?": "#Item",
    "part?": "#Part",
    "logprobs?": _LOGPROBS,
    "error?": _ERROR,
    **dict.fromkeys(("output_index?", "content_index?"), int),
    **dict.fromkeys(("item_id?", "delta?", "text?", "name?", "arguments?", "message?"), str),
    **dict.fromkeys(("code?", "param?"), (str, None)),
}

RESPONSE_SHAPES = {
    "Error": {"error": _ERROR},
    "Warning": _of_message(Notice.DESCRIPTOR),
    "Timings": {**_of_message(ReplyDone.DESCRIPTOR), "stages": _STAGE_TIMINGS},
    "Loading": {
        "model": str,
        "state": ("downloading", "loading"),
        "downloaded_bytes": int,
        "total_bytes": int,
    },
    "Usage": {"prompt_tokens": int, "completion_tokens": int, "total_tokens": int},
    "ClientSecret": {
        "value": str,
        "expires_at": _TIME,
        "session": _Raw(type="object", description="As in Realtime's `session.created`."),
        **_WARNINGS,
    },
    "Logprobs": {"content": _LOGPROBS},
    "Completion": {
        "id": str,
        "object": "text_completion",
        "created": _TIME,
        "model": str,
        "choices": [_COMPLETION_CHOICE],
        "usage?": "#Usage",
        **_WARNINGS,
    },
    "Tokens": {"count": int, "max_model_len": int, "tokens": [int], "token_strs": ([str], None)},
    "Response": _RESPONSE,
    "ResponseEvent": _RESPONSE_EVENT,
    "Part": (
        {"type": "output_text", "text": str, "annotations": [_OBJECT], "logprobs?": _LOGPROBS},
        {"type": ("input_text", "reasoning_text"), "text": str},
        {"type": "input_image", "detail": str, "image_url": (str, None)},
        {"type": "input_audio", "audio_url": (str, None)},
    ),
    "Item": (
        {**_ITEM, "type": "message", "role": str, "content": ["#Part"]},
        {**_ITEM, "type": "reasoning", "summary": [_OBJECT], "content?": ["#Part"]},
        {**_ITEM, "type": "function_call", "call_id": str, "name": str, "arguments": str},
        {**_ITEM, "type": "function_call_output", "call_id": str, "output": (str, ["#Part"])},
    ),
    "Items": {
        "object": "list",
        "data": ["#Item"],
        "has_more": bool,
        "first_id": (str, None),
        "last_id": (str, None),
    },
    "ChatCompletion": {"object": "chat.completion", "choices": _CHOICES, "usage": "#Usage", **_CHAT},
    "ChatChunk": {
        "object": "chat.completion.chunk",
        "modality": ("text", "audio", "image"),
        "choices": [_CHUNK_CHOICE],
        "usage?": ("#Usage", None),
        "loading?": _about("#Loading", "With `include_progress`, before the reply begins."),
        "accepted?": _about(
            _of_message(Accepted.DESCRIPTOR), "With `include_progress`, once the prompt is read."
        ),
        **_CHAT,
    },
    "SpeechDelta": {"type": "speech.audio.delta", "audio": _about(_BASE64, "The next piece of one file.")},
    "SpeechDone": {"type": "speech.audio.done", "usage": _SPEECH_USAGE, **_WARNINGS},
    "Transcription": {
        "text": str,
        "usage": {"type": "duration", "seconds": int},
        **_WARNINGS,
        "task?": _about(("transcribe", "translate"), "This and what follows come with `verbose_json`."),
        "language?": str,
        "duration?": float,
        "segments?": [_SEGMENT],
        "words?": [{"word": str, "start": float, "end": float, "probability": float}],
    },
    "TranscriptDelta": {"type": "transcript.text.delta", "delta": str},
    "TranscriptDone": {"type": "transcript.text.done", "text": str, **_WARNINGS},
    "Images": {"created": _TIME, "data": [{"seed": int, "b64_json?": _BASE64, "url?": str}], **_IMAGE_FILE},
    "ImageLoading": {"type": "image_generation.loading", "loading": "#Loading", **_WARNINGS},
    "ImageProgress": {"type": "image_generation.progress", "step": int, "steps": int, **_WARNINGS},
    "ImageCompleted": {"type": "image_generation.completed", **_STREAMED_IMAGE, **_IMAGE_FILE},
    "Model": {
        "id": str,
        "object": "model",
        "created": _TIME,
        "owned_by": str,
        "root": _about(str, "The name that replies give. It differs from `id` for an alias."),
        **_ABILITIES,
    },
    "Models": {"object": "list", "data": ["#Model"]},
    "Voices": {"voices": [str], "default": (str, None)},
    "Health": {
        "status": ("ok", "unavailable", "draining"),
        "server": "tutti",
        "version": str,
        "model": (str, None),
        "outputs": _about([("text", "codes", "audio", "image")], "What can be asked for now."),
        "models": [_MODEL_HEALTH],
        "stages": _about([_REPLICA], "Each replica."),
    },
}
