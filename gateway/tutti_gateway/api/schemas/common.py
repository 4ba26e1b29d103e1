"""The fields that several routes share, in REST and Realtime: model, seed, voice, modalities and tools."""

import json
from collections.abc import Callable, Sequence
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, ModelWrapValidatorHandler, model_validator

from tutti.errors import quoted
from tutti.v1.stage_pb2 import Notice
from tutti_gateway.api.encoding import Json
from tutti_gateway.api.schemas.base import Items, Schema, about
from tutti_gateway.api.schemas.errors import NOT_UNICODE, FieldError, invalid
from tutti_gateway.api.schemas.fields import Integer, Number, Range, Rule, ignored_hints
from tutti_gateway.media.audio_encoder import FORMATS


class RestRequest(Schema):
    model: str = about("The served model, if left out.", "")
    stream: bool = about("Answer with server-sent events.", False)

    def ignored_hints(self) -> list[Notice]:
        """Every route that takes such a body begins its warnings with these."""
        return ignored_hints(self)


class JsonRequest(RestRequest):
    extra_body: dict[Any, Any] | None = about("Its fields count as top-level ones.")


class VoiceId(Schema):
    id: str


class Function(Schema):
    name: str
    description: str | None = None
    parameters: dict[Any, Any] | None = None
    strict: bool | None = about("The arguments always fit `parameters`.")


def _refuse_other_tools(kind: object) -> object:
    if isinstance(kind, str) and kind != "function":
        problem = f'cannot be {quoted(kind)}: this server has no hosted or custom tools. Use "function".'
        raise FieldError(problem, "unsupported_parameter")
    return kind


FunctionType = Annotated[Literal["function"], BeforeValidator(_refuse_other_tools)]


class Tool(Schema):
    type: FunctionType = "function"
    _as_sent: Json

    @model_validator(mode="wrap")
    @classmethod
    def _keep_as_sent(cls, value: Json, validate: ModelWrapValidatorHandler[Self]) -> Self:
        """The order of a tool's keys is part of the prompt."""
        tool = validate(value)
        tool._as_sent = value
        return tool

    def in_chat_shape(self) -> Json:
        return self._as_sent


def ignored_if(is_unused: Callable[[Json], object]) -> BeforeValidator:
    """Any value counts as absent if the fields declared before this one leave it unused."""
    return BeforeValidator(lambda value, info: None if is_unused(info.data) else value)


def _voice_name(value: object) -> object:
    return VoiceId.model_validate(value).id if isinstance(value, dict) else value


def _check_modalities(value: object) -> object:
    if isinstance(value, list) and any(item not in ("text", "audio") for item in value):
        raise FieldError('may hold only "text" and "audio".', "unsupported_modality")
    return value


Voice = Annotated[
    str,
    BeforeValidator(_voice_name, json_schema_input_type=str | VoiceId),
    Field(description="A name from `/v1/audio/voices`. OpenAI's names mean the default."),
]
Seed = Annotated[
    Integer,
    Range(-(2**63), 2**64 - 1),
    AfterValidator(lambda seed: seed % 2**64),
    Field(description="Without one, the gateway picks one."),
]
Speed = Annotated[Number, Rule(minimum=0.25, maximum=4, description="The pitch stays the same.")]
AudioFormat = Annotated[str, Rule(enum=[*FORMATS, "pcm16"])]
Modalities = Annotated[Items[Literal["text", "audio"]], BeforeValidator(_check_modalities)]


def tools_for_prompt(tools: Sequence[Tool], path: str, name_field: str) -> list[str]:
    texts: dict[str, str] = {}
    for n, tool in enumerate(x.in_chat_shape() for x in tools):
        if not (name := tool["function"]["name"]) or name in texts:
            problem = f"is {quoted(name)}. Give each tool a name of its own."
            raise invalid(f"{path}[{n}].{name_field}", problem)
        texts[name] = json_text(tool, f"{path}[{n}]")
    return list(texts.values())


def json_text(value: object, param: str) -> str:
    """A part of the request that the thinker gets as JSON text."""
    try:
        return json.dumps(value, ensure_ascii=False, allow_nan=False).encode().decode()
    except UnicodeEncodeError:
        raise invalid(param, NOT_UNICODE) from None
    except ValueError:
        raise invalid(param, "holds a number that is too large. Make it smaller.") from None
