"""Request checks that all APIs share. They run before the request is sent to a stage."""

from google.protobuf.message import Message

from tutti.errors import InvalidRequestError
from tutti.pieces import MAX_MESSAGE_BYTES, media_of
from tutti.settings import DEFAULT_MODEL, DEFAULT_VISION_MODEL
from tutti.v1 import stage_pb2
from tutti.v1.gateway_pb2 import ChatStart
from tutti.v1.prompt_pb2 import TOOL_MODE_NONE, TOOL_MODE_REQUIRED, Prompt
from tutti.v1.stage_pb2 import Modality
from tutti_gateway.routing.model import Model
from tutti_gateway.routing.models import Models

MAX_SPEECH_CHARACTERS = 100_000

_MEDIA_NAMES = {
    stage_pb2.MODALITY_AUDIO: "audio",
    stage_pb2.MODALITY_IMAGE: "a picture (image)",
    stage_pb2.MODALITY_VIDEO: "a video",
}


def check_prompt(prompt: Prompt) -> None:
    parts = (part for message in prompt.messages for part in message.parts)
    is_raw = prompt.token_ids or prompt.text
    if not is_raw and not any(part.text.strip() or part.HasField("media") for part in parts):
        raise InvalidRequestError("messages is empty. Send a message with some content.", param="messages")
    for media in media_of(prompt):
        if media.modality not in _MEDIA_NAMES:
            raise InvalidRequestError("Set each file's modality to AUDIO, IMAGE or VIDEO.", param="messages")


def fit_to_thinkers(start: ChatStart, model: Model) -> None:
    """An older thinker ignores the fields that it does not know. A failover may choose any replica."""
    prompt, asked = start.prompt, start.sampling
    if all(x.info.constrains_output for x in model.stages["thinker"].replicas if not x.problem):
        return
    demands = {
        prompt.output_format.param or "output_format": prompt.output_format.WhichOneof("kind"),
        "tool_choice": prompt.tool_choice.mode == TOOL_MODE_REQUIRED or prompt.tool_choice.names,
        "prompt": prompt.text,
        "min_p": asked.min_p,
        "logit_bias": asked.logit_bias,
    }
    if name := next((name for name, value in demands.items() if value), None):
        raise InvalidRequestError(
            f"A thinker of {model.name} is too old for {name}. Update all of its thinkers.",
            param=name,
            code="unsupported_parameter",
        )
    if prompt.tool_choice.mode == TOOL_MODE_NONE:
        del prompt.tools[:]


def check_input(modality: Modality.ValueType, model: Model, models: Models, param: str) -> None:
    if modality in model.inputs:
        return
    is_visual = modality != stage_pb2.MODALITY_AUDIO
    if is_visual and model.info.vision_model and not model.vision:
        wanted = model.info.vision_model
        remedy = f"Start {wanted} with `tutti stage vision`, and give the gateway its address as --vision."
    else:
        example = DEFAULT_VISION_MODEL if is_visual else DEFAULT_MODEL
        remedy = models.remedy(lambda other: other.task == "chat" and modality in other.inputs, example)
        if is_visual and stage_pb2.MODALITY_IMAGE not in model.inputs:
            remedy += " Or give this one a --vision-model."
    raise InvalidRequestError(
        f"The model {model.name} cannot take {_MEDIA_NAMES[modality]} as input. {remedy}",
        param=param,
        code="unsupported_modality",
    )


def check_start_size(start: Message) -> None:
    if (size := start.ByteSize()) > MAX_MESSAGE_BYTES:
        raise InvalidRequestError(
            f"The prompt is too long: without its media it has {size} bytes, and the limit is "
            f"{MAX_MESSAGE_BYTES}. Shorten it.",
            param="messages",
            code="context_length_exceeded",
        )


def check_speech_text(text: str) -> None:
    if not text.strip():
        raise InvalidRequestError("input is empty. Give the text to read aloud.", param="input")
    if len(text) > MAX_SPEECH_CHARACTERS:
        raise InvalidRequestError(
            f"input has {len(text)} characters, and the limit is {MAX_SPEECH_CHARACTERS}. Send it in parts.",
            param="input",
        )
