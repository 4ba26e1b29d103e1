"""OpenAI's function tools and their calls, to and from the wire."""

import json

from tutti.errors import quoted
from tutti.v1.prompt_pb2 import ToolCall
from tutti.v1.stage_pb2 import Notice
from tutti_gateway.api.rest.exchange import Json
from tutti_gateway.api.rest.fields import Fields, invalid, typed


def read_tools(body: Fields) -> tuple[list[str], list[Notice]]:
    """The tools that the model is shown, each as JSON, and what the caller should know of them."""
    tools: dict[str, str] = {}
    has_strict = False
    for tool, path in body.items("tools"):
        fields = Fields(tool, path)
        function = _function(fields)
        name = function.require("name", str)
        if not name or name in tools:
            raise invalid(function.param("name"), f"is {quoted(name)}. Give each tool a name of its own.")
        function.text("description")
        function.get("parameters", dict)
        has_strict |= function.get("strict", bool) or False
        fields.finish()
        tools[name] = as_it_came(tool, path)
    if not may_call(body):
        return [], []
    unchecked = Notice(
        code="strict_not_enforced",
        message="A tool is strict, but arguments are not held to its schema. Check them before use.",
    )
    return list(tools.values()), [unchecked] if has_strict else []


def read_call(call: Fields) -> ToolCall:
    function = _function(call)
    read = ToolCall(
        id=call.text("id"), name=function.require("name", str), arguments=function.text("arguments")
    )
    # The SDK's stream helper adds these to the message that a client sends back.
    call.skip("index")
    function.skip("parsed_arguments")
    call.finish()
    function.finish()
    return read


def call_json(call: ToolCall) -> Json:
    return {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}


def _function(fields: Fields) -> Fields:
    fields.choice("type", ("function",))
    return fields.child("function")


def as_it_came(tool: object, path: str) -> str:
    """The order of a tool's keys is part of the prompt."""
    return typed(json.dumps(tool, ensure_ascii=False), str, path)


def may_call(body: Fields) -> bool:
    choice = None if body.holds("tool_choice", dict) else body.text("tool_choice")
    if choice not in ("", "auto", "none"):
        shown = "a named tool" if choice is None else quoted(choice)
        raise invalid(
            "tool_choice",
            f'cannot be {shown}, since this server cannot force a call. Use "auto" or "none".',
            "unsupported_parameter",
        )
    return choice != "none"
