"""What each route takes."""

from tutti.sampling import MAX_LOGPROBS
from tutti_gateway.api.rest import chat_pictures, chat_request, images, speech, transcription
from tutti_gateway.api.rest.exchange import Json
from tutti_gateway.api.rest.openapi.schema import (
    BASE64,
    BINARY,
    BOOLEAN,
    INTEGER,
    NUMBER,
    OBJECT,
    STRING,
    about,
    either,
    given,
    ignored,
    list_of,
    neutral,
    one_of,
    ref,
    taken,
    within,
)
from tutti_gateway.media import audio_encoder, image_encoder
from tutti_gateway.pipeline.validation import MAX_SPEECH_CHARACTERS

_COUNT = within(INTEGER, 1)
_MODEL = about(STRING, "The served model, if left out.")
_SEED = about(INTEGER, "Any 64-bit integer. Without one, the gateway picks one.")
_STREAM = about(BOOLEAN, "Answer with server-sent events.")
_EXTRA_BODY = about(OBJECT, "Its fields count as top-level ones.")
_VOICE = about(
    either(STRING, taken({"id": STRING})), "A name from `/v1/audio/voices`. OpenAI's names mean the default."
)
_AUDIO_FORMAT = one_of(*audio_encoder.FORMATS, "pcm16")
_SPEED = about(within(NUMBER, 0.25, 4), "The pace, if the talker can change it.")

_SAMPLING = {
    "temperature": about(within(NUMBER, 0, 2), "0 always takes the likeliest token."),
    "top_p": within(NUMBER, 0, 1),
    "top_k": about(within(INTEGER, -1), "0 or -1 is off."),
    "repetition_penalty": within(NUMBER, 0.01, 10),
    "presence_penalty": within(NUMBER, -2, 2),
    "frequency_penalty": within(NUMBER, -2, 2),
    "max_completion_tokens": _COUNT,
    "max_tokens": about(_COUNT, "The older name of `max_completion_tokens`."),
    "min_tokens": within(INTEGER, 0),
    "seed": _SEED,
    "stop": either(STRING, list_of(STRING)),
    "stop_token_ids": list_of(within(INTEGER, 0)),
    "ignore_eos": BOOLEAN,
}
_PICTURE_OPTIONS = {"min_pixels": _COUNT, "max_pixels": _COUNT}
_VIDEO_OPTIONS = {
    **_PICTURE_OPTIONS,
    "fps": about({**NUMBER, "exclusiveMinimum": 0}, "Frames taken for each second."),
    "min_frames": _COUNT,
    "max_frames": _COUNT,
    "num_frames": about(_COUNT, "This many frames, in place of `fps`."),
    "nframes": about(_COUNT, "Another name for `num_frames`."),
    "use_audio_in_video": about(BOOLEAN, "A video's sound track is part of the prompt."),
}
_DETAIL = {"detail": about(one_of("auto", "low", "high"), "`low` is a `max_pixels` of 512 × 512.")}
_DRAWING = {
    "model": _MODEL,
    "negative_prompt": STRING,
    "size": about({**STRING, "pattern": "^(auto|[0-9]+x[0-9]+)?$"}, "`WIDTHxHEIGHT`, or `auto`."),
    "width": _COUNT,
    "height": _COUNT,
    "n": about(within(INTEGER, 1, 10), "How many pictures. Picture i is drawn from seed + i."),
    "num_outputs_per_prompt": about(within(INTEGER, 1, 10), "Another name for `n`."),
    "num_inference_steps": about(_COUNT, "Its range depends on the model."),
    "guidance_scale": within(NUMBER, 0, 20),
    "true_cfg_scale": about(within(NUMBER, 0, 20), "Guidance against the negative prompt."),
    "cfg_scale": about(within(NUMBER, 0, 20), "Another name for `true_cfg_scale`."),
    "seed": _SEED,
    "output_format": one_of(*image_encoder.FORMATS),
    "output_compression": about(within(INTEGER, 0, 100), "The quality of a JPEG or WebP file."),
    "stream": _STREAM,
    "extra_body": _EXTRA_BODY,
}
_NO_EFFECT = "Has no effect, and is named in `warnings`."


def _part(kind: str, payload: Json, **options: Json) -> Json:
    hints = ignored("uuid", "cache_control", "prompt_cache_breakpoint")
    return taken({"type": one_of(kind), kind: payload}, **options, **hints)


def _link(**options: Json) -> Json:
    url = about(STRING, "A `data:`, `http:`, `https:` or `file:` URL.")
    return either(taken({"url": url}, **options), STRING)


_PARTS = {
    "TextPart": _part("text", STRING),
    "InputAudioPart": _part("input_audio", taken({"data": BASE64}, **ignored("format"))),
    "AudioUrlPart": _part("audio_url", _link()),
    "ImageUrlPart": _part("image_url", _link(**_PICTURE_OPTIONS, **_DETAIL), **_PICTURE_OPTIONS),
    "VideoUrlPart": _part("video_url", _link(**_VIDEO_OPTIONS, **_DETAIL), **_VIDEO_OPTIONS),
}
_SENT_CALL = taken(
    {"function": taken({"name": STRING}, arguments=STRING, **ignored("parsed_arguments"))},
    id=STRING,
    type=one_of("function"),
    **ignored("index"),
)

REQUESTS = {
    **_PARTS,
    "Message": taken(
        {"role": one_of("system", "developer", "user", "assistant", "tool")},
        content=either(STRING, list_of(either(*map(ref, _PARTS)))),
        tool_call_id=about(STRING, "Required in a `tool` message."),
        tool_calls=about(list_of(_SENT_CALL), "An assistant's."),
        audio=about(
            given({}, id=STRING, transcript=STRING), "An earlier spoken reply, in place of `content`."
        ),
        **neutral({"refusal": ("",)}),
        **ignored("name", "annotations", "reasoning_content"),
    ),
    "Tool": taken(
        {"function": given({"name": STRING}, description=STRING, parameters=OBJECT, strict=BOOLEAN)},
        type=one_of("function"),
    ),
    "StageSampling": taken(
        {},
        **_SAMPLING,
        detokenize=about(BOOLEAN, "The thinker's must be true."),
        **neutral(chat_request.NEUTRAL_SAMPLING),
    ),
    "ChatRequest": taken(
        {"messages": {**list_of(ref("Message")), "minItems": 1}},
        model=_MODEL,
        modalities=about(
            list_of(one_of("text", "audio")), "Text is always sent. Unset: `--default-modalities`."
        ),
        audio=about(
            taken({}, voice=_VOICE, format=about(_AUDIO_FORMAT, "`wav` by default."), speed=_SPEED),
            "How the reply sounds. Speech without this object is streamed in vLLM-Omni's shape.",
        ),
        voice=_VOICE,
        speaker=about(_VOICE, "Another name for `voice`."),
        stream=_STREAM,
        stream_options=taken(
            {},
            include_usage=about(BOOLEAN, "Adds a last chunk with `usage` and no choices."),
            **neutral({"continuous_usage_stats": (False,)}),
            **ignored("include_obfuscation"),
        ),
        **_SAMPLING,
        logprobs=BOOLEAN,
        top_logprobs=within(INTEGER, 0, MAX_LOGPROBS),
        sampling_params_list=about(
            {**list_of(either(ref("StageSampling"), {"type": "null"})), "maxItems": 3},
            "For the thinker, the talker and code2wav, in that order.",
        ),
        tools=list_of(ref("Tool")),
        tool_choice=one_of("auto", "none"),
        parallel_tool_calls=BOOLEAN,
        chat_template_kwargs=taken({}, enable_thinking=BOOLEAN),
        reasoning_effort=about(one_of("none"), "Turns thinking off."),
        mm_processor_kwargs=about(taken({}, **_VIDEO_OPTIONS), "For each picture and video."),
        use_audio_in_video=_VIDEO_OPTIONS["use_audio_in_video"],
        include_timings=about(BOOLEAN, "Adds `timings` and `transcripts` to the reply."),
        extra_body=_EXTRA_BODY,
        **neutral(chat_request.NEUTRAL),
        **ignored(*chat_request.BOOKKEEPING),
    ),
    "ChatPictureRequest": taken(
        {"messages": about(list_of(ref("Message")), "The text of the user's last one is drawn.")},
        modalities=about(list_of(one_of("image", "text")), "If given, it must hold `image`."),
        **_DRAWING,
        **ignored(*chat_pictures.FOR_TEXT),
    ),
    "SpeechRequest": taken(
        {"input": {**STRING, "minLength": 1, "maxLength": MAX_SPEECH_CHARACTERS}},
        model=_MODEL,
        voice=_VOICE,
        speed=_SPEED,
        seed=_SEED,
        max_new_tokens=about(_COUNT, "The most rows that the talker makes."),
        response_format=about(_AUDIO_FORMAT, "`mp3` by default. All are mono at 24 kHz."),
        stream_format=about(
            one_of("audio", "sse"), "Unset, `wav` and `flac` come whole, the rest as `audio`."
        ),
        stream=about(BOOLEAN, "Means a `stream_format` of `sse`."),
        extra_body=_EXTRA_BODY,
        **neutral(speech.NEUTRAL),
        **ignored("user", "metadata"),
    ),
    "TranscriptionRequest": taken(
        {"file": about(BINARY, "The recording.")},
        model=_MODEL,
        language=about(STRING, "A code such as `en`. Unset, it is detected."),
        prompt=about(STRING, "Text that came before."),
        temperature=within(NUMBER, 0),
        seed=_SEED,
        response_format=one_of(*transcription.FORMATS),
        stream=about(BOOLEAN, "Answer with server-sent events. Only with `json` or `text`."),
        **neutral(transcription.NEUTRAL),
        **ignored("user"),
    ),
    "ImageRequest": taken(
        {"prompt": STRING},
        **_DRAWING,
        response_format=about(one_of("b64_json", "url"), "`url` gives a `data:` URL."),
        include_progress=about(BOOLEAN, "Adds an event for each step to a stream."),
        quality=about(STRING, _NO_EFFECT),
        style=about(STRING, _NO_EFFECT),
        partial_images=about(within(INTEGER, 0, 3), _NO_EFFECT),
        **neutral(images.NEUTRAL),
        **ignored("user"),
    ),
}
