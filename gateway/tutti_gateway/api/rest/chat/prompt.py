"""Converts the messages and tools of a chat request to a Prompt."""

from tutti.errors import quoted
from tutti.v1.prompt_pb2 import Message, Part, Prompt
from tutti.v1.stage_pb2 import MODALITY_AUDIO, MODALITY_IMAGE, MODALITY_VIDEO
from tutti_gateway.api.rest.transcripts import Transcripts
from tutti_gateway.api.schemas.common import tools_for_prompt
from tutti_gateway.api.schemas.errors import invalid, missing
from tutti_gateway.api.schemas.media_options import Options, collect_options, merge_options
from tutti_gateway.api.schemas.text import chat
from tutti_gateway.media.fetch import decode_base64

_URL_MODALITIES = {"audio_url": MODALITY_AUDIO, "image_url": MODALITY_IMAGE, "video_url": MODALITY_VIDEO}


def fill_prompt(prompt: Prompt, body: chat.Conversation, transcripts: Transcripts) -> None:
    """Fills the messages in place, because protobuf copies a message, with its media, into its parent."""
    prompt.MergeFrom(Prompt(enable_thinking=body.chat_template_kwargs.enable_thinking))
    prompt.tools.extend(tools_for_prompt(body.tools, "tools", "function.name"))
    options = collect_options((body.mm_processor_kwargs, "mm_processor_kwargs."), (body, ""))
    for n, given in enumerate(body.messages):
        message = prompt.messages.add(role=role_for_prompt(given.role))
        _fill_message(message, given, f"messages[{n}]", options, transcripts)


def role_for_prompt(role: str) -> str:
    return "system" if role == "developer" else role


def fill_inline_audio(part: Part, audio: chat.InputAudio, path: str) -> None:
    param = f"{path}.input_audio.data"
    if not (data := decode_base64(audio.data, param)):
        raise invalid(param, "is empty. Give the audio file's bytes as base64.")
    part.media.modality, part.media.data = MODALITY_AUDIO, data


def fill_url(part: Part, kind: str, url: str, path: str) -> None:
    """`kind` is the name of the part's field: audio_url, image_url or video_url."""
    if not url:
        raise invalid(f"{path}.{kind}", "has an empty URL. Give an http:, https:, data: or file: URL.")
    part.media.modality, part.media.url = _URL_MODALITIES[kind], url


def _fill_message(
    message: Message, given: chat.ChatMessage, path: str, options: Options, transcripts: Transcripts
) -> None:
    if isinstance(given.content, list):
        for n, part in enumerate(given.content):
            _fill_part(message.parts.add(), part, f"{path}.content[{n}]", options)
    elif given.content:
        message.parts.add(text=given.content)
    if given.role == "tool":
        message.tool_call_id = given.tool_call_id
    elif given.role == "assistant":
        for call in given.tool_calls:
            message.tool_calls.add(id=call.id, name=call.function.name, arguments=call.function.arguments)
        if given.refusal:
            message.parts.add(text=given.refusal)
        if given.audio and not message.parts:
            message.parts.add(text=_transcript(given.audio, f"{path}.audio.id", transcripts))
    if given.content is None and not (message.parts or message.tool_calls):
        raise invalid(f"{path}.content", "is missing. Give a string or a list of parts.")


def _transcript(audio: chat.EarlierAudio, param: str, transcripts: Transcripts) -> str:
    if audio.transcript is not None:
        return audio.transcript
    if audio.id is None:
        raise missing(param)
    if (text := transcripts.find(audio.id)) is None:
        problem = f"{quoted(audio.id)} is unknown or has expired. Send that reply's words as `content`."
        raise invalid(param, problem, "audio_not_found")
    return text


def _fill_part(part: Part, given: chat.ContentPart, path: str, of_request: Options) -> None:
    if given.type == "text":
        part.text = given.text
    elif given.type == "refusal":
        part.text = given.refusal
    elif given.type == "input_audio":
        fill_inline_audio(part, given.input_audio, path)
    else:
        source, param = getattr(given, given.type), f"{path}.{given.type}"
        url, nested = (source, []) if isinstance(source, str) else (source.url, [(source, f"{param}.")])
        fill_url(part, given.type, url, path)
        if given.type != "audio_url":
            of_part = collect_options(*nested, (given, f"{path}."))
            if options := merge_options(of_request, of_part, is_video=given.type == "video_url"):
                part.media.options.CopyFrom(options)
