"""What each route gives."""

from tutti.v1.gateway_pb2 import ReplyDone
from tutti.v1.stage_pb2 import Notice, StageDone, StageInfo, StageLoad
from tutti_gateway.api.rest.exchange import Json
from tutti_gateway.api.rest.openapi.schema import (
    BASE64,
    BOOLEAN,
    INTEGER,
    NULL,
    NUMBER,
    STRING,
    about,
    either,
    given,
    list_of,
    of_message,
    one_of,
    ref,
)
from tutti_gateway.media import image_encoder

_TEXT_OR_NULL = either(STRING, NULL)
_TIME = about(INTEGER, "A Unix time.")
_WARNINGS = about(list_of(ref("Warning")), "What the caller should know, though the request did not fail.")
_FINISH_REASON = one_of("stop", "length", "tool_calls")
_TOKEN = {"token": STRING, "logprob": NUMBER, "bytes": list_of(INTEGER)}
_LOGPROBS = either(ref("Logprobs"), NULL)
_CALL = {
    "id": STRING,
    "type": one_of("function"),
    "function": given({"name": STRING, "arguments": about(STRING, "JSON.")}),
}
_AUDIO = {"id": STRING, "data": BASE64, "expires_at": _TIME, "transcript": STRING}
_PICTURE_PARTS = list_of(given({"type": one_of("image_url"), "image_url": given({"url": STRING})}))
_HEAD = {"id": STRING, "created": _TIME, "model": STRING}
_EXTENSIONS = {
    "warnings": _WARNINGS,
    "timings": about(ref("Timings"), "With `include_timings`, once the reply has ended."),
    "transcripts": about(list_of(STRING), "What was heard in each recording. It comes with `timings`."),
}
_PICTURE_FACTS = {
    "output_format": one_of(*image_encoder.FORMATS),
    "size": STRING,
    "background": one_of("opaque"),
}
_MESSAGE = given(
    {"role": one_of("assistant"), "content": either(STRING, _PICTURE_PARTS, NULL)},
    audio=about(given(_AUDIO), "`data` is a whole file."),
    reasoning_content=STRING,
    tool_calls=list_of(given(_CALL)),
)
_DELTA = given(
    {},
    role=one_of("assistant"),
    content=about(either(STRING, _PICTURE_PARTS), "Where `modality` is `audio`, a whole WAV file in base64."),
    audio=about(given({}, **_AUDIO), "If the request has an `audio` object. `data` is a piece of one file."),
    reasoning_content=STRING,
    tool_calls=list_of(given({"index": INTEGER, **_CALL})),
)
_CHUNK_CHOICE = given(
    {"index": INTEGER, "delta": _DELTA, "finish_reason": either(_FINISH_REASON, NULL)},
    logprobs=_LOGPROBS,
    audio_metadata=given(
        {"format": one_of("wav"), "sample_rate_hz": INTEGER, "frame_count": INTEGER, "channels": INTEGER}
    ),
)
_STAGE = {
    "role": STRING,
    "address": STRING,
    "serving": BOOLEAN,
    "problem": about(STRING, "Why it does not serve."),
    "info": either(of_message(StageInfo.DESCRIPTOR), NULL),
    "load": either(of_message(StageLoad.DESCRIPTOR), NULL),
}


def _timings() -> Json:
    timings, stage = of_message(ReplyDone.DESCRIPTOR), of_message(StageDone.DESCRIPTOR)
    stage["properties"]["role"] = STRING
    stage["required"].append("role")
    timings["properties"]["stages"] = about(list_of(stage), "Each on its own clock, from its first input.")
    return timings


def _event(kind: str, always: Json, **sometimes: Json) -> Json:
    return given({"type": one_of(kind), **always}, **sometimes)


def _integers(*names: str) -> Json:
    return given(dict.fromkeys(names, INTEGER))


RESPONSES = {
    "Error": given(
        {
            "error": given(
                {
                    "message": about(STRING, "The cause and the remedy."),
                    "type": one_of("invalid_request_error", "rate_limit_error", "server_error"),
                    "param": about(_TEXT_OR_NULL, "The field at fault."),
                    "code": about(_TEXT_OR_NULL, "A stable word, as `context_length_exceeded`."),
                }
            )
        }
    ),
    "Warning": of_message(Notice.DESCRIPTOR),
    "Timings": _timings(),
    "Usage": _integers("prompt_tokens", "completion_tokens", "total_tokens"),
    "Logprobs": given({"content": list_of(given({**_TOKEN, "top_logprobs": list_of(given(_TOKEN))}))}),
    "ChatCompletion": given(
        {
            **_HEAD,
            "object": one_of("chat.completion"),
            "choices": about(
                list_of(
                    given(
                        {
                            "index": INTEGER,
                            "message": _MESSAGE,
                            "logprobs": _LOGPROBS,
                            "finish_reason": _FINISH_REASON,
                        }
                    )
                ),
                "One. Speech is in a second if the request has no `audio` object, and has "
                '`sampling_params_list` or `modalities: ["audio"]`, as vLLM-Omni\'s clients write it.',
            ),
            "usage": ref("Usage"),
        },
        **_EXTENSIONS,
    ),
    "ChatChunk": given(
        {
            **_HEAD,
            "object": one_of("chat.completion.chunk"),
            "modality": one_of("text", "audio", "image"),
            "choices": list_of(_CHUNK_CHOICE),
        },
        usage=either(ref("Usage"), NULL),
        **_EXTENSIONS,
    ),
    "SpeechDelta": _event("speech.audio.delta", {"audio": about(BASE64, "The next piece of one file.")}),
    "SpeechDone": _event(
        "speech.audio.done",
        {"usage": _integers("input_tokens", "output_tokens", "total_tokens")},
        warnings=_WARNINGS,
    ),
    "Transcription": given(
        {"text": STRING, "usage": given({"type": one_of("duration"), "seconds": INTEGER})},
        task=about(one_of("transcribe"), "This and the fields after it come with `verbose_json`."),
        language=STRING,
        duration=NUMBER,
        segments=list_of(given({"id": INTEGER, "start": NUMBER, "end": NUMBER, "text": STRING})),
    ),
    "TranscriptDelta": _event("transcript.text.delta", {"delta": STRING}),
    "TranscriptDone": _event("transcript.text.done", {"text": STRING}),
    "Images": given(
        {
            "created": _TIME,
            "data": list_of(given({"seed": INTEGER}, b64_json=BASE64, url=STRING)),
            **_PICTURE_FACTS,
        },
        warnings=_WARNINGS,
    ),
    "ImageProgress": _event(
        "image_generation.progress", {"step": INTEGER, "steps": INTEGER}, warnings=_WARNINGS
    ),
    "ImageCompleted": _event(
        "image_generation.completed",
        {"b64_json": BASE64, "index": INTEGER, "seed": INTEGER, "created_at": _TIME, **_PICTURE_FACTS},
        warnings=_WARNINGS,
    ),
    "Model": given(
        {
            "id": STRING,
            "object": one_of("model"),
            "created": _TIME,
            "owned_by": STRING,
            "max_model_len": either(INTEGER, NULL),
        }
    ),
    "Models": given({"object": one_of("list"), "data": list_of(ref("Model"))}),
    "Voices": given({"voices": list_of(STRING), "default": _TEXT_OR_NULL}),
    "Health": given(
        {
            "status": one_of("ok", "unavailable", "draining"),
            "server": one_of("tutti"),
            "version": STRING,
            "model": _TEXT_OR_NULL,
            "outputs": about(
                list_of(one_of("text", "codes", "audio", "image")), "What can be asked for now."
            ),
            "stages": about(list_of(given(_STAGE)), "Each replica."),
        }
    ),
}
