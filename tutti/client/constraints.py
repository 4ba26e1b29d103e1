"""The options that limit a reply's form, from their spelling in REST."""

import json
from collections.abc import Mapping
from typing import Any

from tutti.errors import InvalidRequestError, quoted
from tutti.v1.prompt_pb2 import (
    TOOL_MODE_NONE,
    TOOL_MODE_REQUIRED,
    TOOL_MODE_UNSPECIFIED,
    Choices,
    OutputFormat,
    ToolChoice,
)

_MODES = {"auto": TOOL_MODE_UNSPECIFIED, "none": TOOL_MODE_NONE, "required": TOOL_MODE_REQUIRED}
_KINDS = ("json", "json_object", "regex", "choice", "grammar")


def tool_choice(choice: str | Mapping[str, Any], parallel: bool) -> ToolChoice:
    match choice:
        case str() if choice in _MODES:
            return ToolChoice(mode=_MODES[choice], single_call=not parallel)
        case str(name) | {"function": {"name": str(name)}} | {"type": "function", "name": str(name)}:
            return ToolChoice(mode=TOOL_MODE_REQUIRED, names=[name], single_call=True)
        case {"allowed_tools": {"mode": "auto" | "required" as mode, "tools": [_, *_] as tools}}:
            names = [name for tool in tools for name in tool_choice(tool, parallel).names]
            return ToolChoice(mode=_MODES[mode], names=names, single_call=not parallel)
    raise _refusal("tool_choice", choice, 'Give "auto", "none", "required" or the name of a tool.')


def output_format(response_format: object, structured_outputs: Mapping[str, Any]) -> OutputFormat | None:
    given = {kind: x for kind, x in structured_outputs.items() if x is not None and x is not False}
    formats = [_vllm_format(kind, value) for kind, value in given.items()]
    if response_format not in (None, {"type": "text"}):
        formats.append(_openai_format(response_format))
    if len(formats) > 1:
        first, second = formats[0].param, formats[1].param
        raise InvalidRequestError(f"{first} and {second} both set the reply's form. Give one.", param=first)
    return next(iter(formats), None)


def _openai_format(given: object, param: str = "response_format") -> OutputFormat:
    match given:
        case {"type": "json_object"}:
            return OutputFormat(json_object=True, param=param)
        case {"type": "json_schema", "json_schema": {"schema": schema, **rest}}:
            return OutputFormat(
                json_schema=_schema_text(schema), description=str(rest.get("description") or ""), param=param
            )
        case type() if hasattr(given, "model_json_schema"):
            return OutputFormat(json_schema=_schema_text(given), param=param)
    raise _refusal(
        param, given, 'Give a pydantic class, or an object of the type "json_object" or "json_schema".'
    )


def _vllm_format(kind: str, value: Any) -> OutputFormat:
    param = f"structured_outputs.{kind}"
    if kind not in _KINDS:
        raise _refusal("structured_outputs", {kind: value}, f"Give one of: {', '.join(_KINDS)}.")
    if kind == "json":
        return OutputFormat(json_schema=_schema_text(value), param=param)
    if kind != "choice":
        return OutputFormat(**{kind: value}, param=param)
    if isinstance(value, str):
        raise _refusal(param, value, "Give a list of texts.")
    return OutputFormat(choice=Choices(texts=value), param=param)


def _schema_text(schema: Any) -> str:
    if isinstance(schema, str):
        return schema
    return json.dumps(schema.model_json_schema() if hasattr(schema, "model_json_schema") else schema)


def _refusal(param: str, value: object, remedy: str) -> InvalidRequestError:
    return InvalidRequestError(f"{param} cannot be {quoted(value)}. {remedy}", param=param)
