"""A request's tools, and which of them the model may call."""

from dataclasses import dataclass
from typing import Any

from tutti.errors import InvalidRequestError, quoted
from tutti.v1.prompt_pb2 import TOOL_MODE_NONE, TOOL_MODE_REQUIRED, Prompt
from tutti_thinker.prompt.chat_template import json_object


@dataclass(frozen=True)
class Tool:
    # Its place in the request's tools.
    index: int
    name: str
    description: str
    parameters: Any
    strict: bool


def callable_tools(prompt: Prompt) -> list[Tool]:
    """The tools that `tool_choice` leaves."""
    choice = prompt.tool_choice
    if choice.mode == TOOL_MODE_NONE:
        return []
    tools = [_parse(text, index) for index, text in enumerate(prompt.tools)]
    if unknown := set(choice.names) - {tool.name for tool in tools}:
        raise InvalidRequestError(
            f"tool_choice names {quoted(min(unknown))}, which is not in tools. Add it there.",
            param="tool_choice",
        )
    if choice.mode == TOOL_MODE_REQUIRED and not tools:
        raise InvalidRequestError("tool_choice requires a call, but there are no tools.", param="tool_choice")
    return [tool for tool in tools if not choice.names or tool.name in choice.names]


def shown_tools(prompt: Prompt, has_call_format: bool) -> list[str]:
    """The tools that go into the prompt. A model that knows none sees them only once it must call one."""
    tools = callable_tools(prompt)
    is_shown = has_call_format or prompt.tool_choice.mode == TOOL_MODE_REQUIRED
    return [prompt.tools[tool.index] for tool in tools] if is_shown else []


def _parse(text: str, index: int) -> Tool:
    whole = json_object(text, f"tools[{index}]", "tools")
    match whole.get("function", whole):
        case {"name": str(name), **rest} if name:
            description, parameters = str(rest.get("description") or ""), rest.get("parameters") or {}
            return Tool(index, name, description, parameters, bool(rest.get("strict")))
    raise InvalidRequestError(f"tools[{index}] has no function.name. Give it one.", param="tools")
