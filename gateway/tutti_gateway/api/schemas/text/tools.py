"""`tool_choice` in the spelling of each API, and the flat tools of Responses and Realtime."""

from typing import Annotated, Literal

from pydantic import BeforeValidator, Field

from tutti.v1 import prompt_pb2
from tutti_gateway.api.encoding import Json
from tutti_gateway.api.schemas import common
from tutti_gateway.api.schemas.base import OR_EMPTY, UNION, Items, OpenSchema, Schema

_MODES = {
    "auto": prompt_pb2.TOOL_MODE_UNSPECIFIED,
    "none": prompt_pb2.TOOL_MODE_NONE,
    "required": prompt_pb2.TOOL_MODE_REQUIRED,
}


class FlatTool(common.Function, common.Tool):
    def in_chat_shape(self) -> Json:
        """Chat templates expect the function to be nested."""
        names = common.Function.model_fields
        function = {key: x for key, x in self._as_sent.items() if key in names and x is not None}
        return {"type": "function", "function": function}

    def in_flat_shape(self) -> Json:
        """As a session or a response shows it."""
        return {"type": "function", **self.in_chat_shape()["function"]}


class FunctionName(OpenSchema):
    name: str


class FlatNamedTool(FunctionName):
    type: Literal["function"]


class NamedTool(OpenSchema):
    type: Literal["function"]
    function: Annotated[FunctionName, OR_EMPTY]

    @property
    def name(self) -> str:
        return self.function.name


class ToolSubset(Schema):
    mode: Literal["auto", "required"]
    tools: Annotated[Items[NamedTool], Field(min_length=1)]


class FlatAllowedTools(Schema):
    type: Literal["allowed_tools"]
    mode: Literal["auto", "required"]
    tools: Annotated[Items[FlatNamedTool], Field(min_length=1)]


class AllowedTools(Schema):
    type: Literal["allowed_tools"]
    allowed_tools: Annotated[ToolSubset, OR_EMPTY]


_Mode = Literal["auto", "none", "required"]
_BY_TYPE = Field(discriminator="type")
_EMPTY_IS_AUTO = BeforeValidator(lambda choice: "auto" if choice == "" else choice)
ToolChoice = Annotated[_Mode | Annotated[NamedTool | AllowedTools, _BY_TYPE, UNION], UNION, _EMPTY_IS_AUTO]
FlatToolChoice = Annotated[
    _Mode | Annotated[FlatNamedTool | FlatAllowedTools, _BY_TYPE, UNION], UNION, _EMPTY_IS_AUTO
]


def tool_choice_for_prompt(choice: ToolChoice | FlatToolChoice, parallel: bool) -> prompt_pb2.ToolChoice:
    """The thinker checks it against the tools."""
    if isinstance(choice, str):
        return prompt_pb2.ToolChoice(mode=_MODES[choice], single_call=not parallel)
    if isinstance(choice, NamedTool | FlatNamedTool):
        return prompt_pb2.ToolChoice(mode=_MODES["required"], names=[choice.name], single_call=True)
    subset = choice.allowed_tools if isinstance(choice, AllowedTools) else choice
    names = [tool.name for tool in subset.tools]
    return prompt_pb2.ToolChoice(mode=_MODES[subset.mode], names=names, single_call=not parallel)
