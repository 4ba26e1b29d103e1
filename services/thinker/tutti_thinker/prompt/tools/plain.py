"""Tools and their results in plain words, for a chat template that knows no tools.

A small model copies whatever syntax it sees. So earlier calls are told in words, and the tools appear only in
the prompt of a reply that must call one.
"""

import json
import re
from collections.abc import Sequence
from typing import Any

Json = dict[str, Any]

_NAME_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[^\W_A-Z]+")


def name_words(name: str) -> list[str]:
    """The words of get_weather, getWeather or get-weather."""
    return [word.lower() for word in _NAME_WORD.findall(name)] or [name]


def without_tool_syntax(messages: Sequence[Json], tools: Sequence[Json]) -> list[Json]:
    """The messages with only the roles system, user and assistant, and no calls."""
    plain: list[Json] = []
    calls: dict[str, Json] = {}
    for message in messages:
        calls |= {call["id"]: call["function"] for call in message.get("tool_calls", ())}
        if message["role"] == "tool":
            _say_as_user(plain, _result(calls.get(message.get("tool_call_id", "")), message["content"]))
        elif message["content"] or "tool_calls" not in message:
            plain.append({key: value for key, value in message.items() if key != "tool_calls"})
    if tools:
        _say_as_user(plain, _call_request(tools))
    return plain


def _say_as_user(messages: list[Json], text: str) -> None:
    """Many templates refuse two turns of one role in a row."""
    if messages and messages[-1]["role"] == "user":
        messages[-1] = messages[-1] | {"content": f"{messages[-1]['content']}\n\n{text}"}
    else:
        messages.append({"role": "user", "content": text})


def _result(function: Json | None, content: str) -> str:
    asked = ""
    if function:
        values = ", ".join(f"{name}: {value}" for name, value in function["arguments"].items())
        asked = f" of {function['name'].replace('_', ' ')}" + (f" ({values})" if values else "")
    return f"The result{asked} is: {content}\nAnswer the question with this result."


def _call_request(tools: Sequence[Json]) -> str:
    functions = [tool.get("function", tool) for tool in tools]
    keys = ("name", "description", "parameters")
    lines = (json.dumps({k: f[k] for k in keys if f.get(k)}, ensure_ascii=False) for f in functions)
    which = "this function" if len(functions) == 1 else "one of these functions"
    return f"Call {which} for the request above, in JSON:\n" + "\n".join(lines)
