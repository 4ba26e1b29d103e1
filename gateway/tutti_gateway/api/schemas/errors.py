"""Turns pydantic's errors into ours, which name the parameter, the cause and the remedy."""

import json
import re
from collections.abc import Callable, Iterable
from typing import Any

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from tutti.errors import InvalidRequestError, quoted

NOT_UNICODE = "holds half of a surrogate pair. Send valid Unicode."
NOT_SUPPORTED = "is not supported by this server."
_MAX_NAME_LENGTH = 100
_TYPE_NAMES = {
    str: "a string",
    bool: "a boolean",
    int: "a whole number",
    float: "a number",
    list: "a list",
    dict: "an object",
    bytes: "a file",
    type(None): "null",
}
_EXPECTED_TYPES = {f"{kind.__name__}_type": kind for kind in _TYPE_NAMES}
_EXPECTED_TYPES |= {"string_type": str, "model_type": dict, "model_attributes_type": dict}


class FieldError(ValueError):
    """For validators. `problem` follows the parameter's path, and `at` adds steps to that path."""

    def __init__(self, problem: str, code: str | None = None, at: tuple[str | int, ...] = ()) -> None:
        self.problem, self.code, self.at = problem, code, at


def invalid(param: str, problem: str, code: str | None = None) -> InvalidRequestError:
    return InvalidRequestError(f"{param} {problem}", param=param, code=code)


def missing(param: str) -> InvalidRequestError:
    """For a string that is required only in some requests."""
    return invalid(param, "is missing. Give a string.", "missing_parameter")


def unsupported_value(neutral: object, *at: str) -> FieldError:
    problem = f"{NOT_SUPPORTED} Leave it out, or set it to {json.dumps(neutral)}."
    return FieldError(problem, "unsupported_parameter", at)


def not_a_choice(value: str, choices: Iterable[str], *at: str | int) -> FieldError:
    return FieldError(f"cannot be {quoted(value)}. Choose from: {', '.join(choices)}.", at=at)


def shown_name(name: str) -> str:
    return name if name.isprintable() and 0 < len(name) <= _MAX_NAME_LENGTH else quoted(name)


def validate_union(value: Any, validate: Callable[[object], object]) -> object:
    for key in ("type", "role") if isinstance(value, dict) else ():
        # pydantic copies a wrong discriminator into its error several times, however large it is.
        if isinstance(tag := value.get(key), list | dict):
            value = {**value, key: type(tag)()}
        elif isinstance(tag, str) and len(tag) > _MAX_NAME_LENGTH:
            value = {**value, key: tag[:_MAX_NAME_LENGTH]}
    try:
        return validate(value)
    except ValidationError as error:
        raise ValidationError.from_exception_data(error.title, [_of_intended_member(error)]) from None


def _of_intended_member(error: ValidationError) -> Any:
    """pydantic reports on each member of a union, and puts the member's name first in the path."""
    best = min(error.errors(), key=lambda x: len(x["loc"]) == 1 and _expected_type(x) is not None)
    return {**best, "loc": best["loc"][1:]}


def translate(error: ErrorDetails) -> InvalidRequestError:
    context, steps = error.get("ctx", {}), error["loc"]
    if error["type"].startswith("union_tag"):
        # pydantic blames the object, but the fault is in the field that says which kind of object it is.
        steps += (key := context["discriminator"].strip("'"),)
        error = {**error, "type": "literal_error", "loc": steps, "input": error["input"].get(key)}
    cause = context.get("error") or _cause(error)
    steps += cause.at
    param = "".join(f"[{step}]" if isinstance(step, int) else f".{shown_name(step)}" for step in steps)
    return invalid(param.removeprefix(".") or "The request's body", cause.problem, cause.code)


def _expected_type(error: ErrorDetails) -> type | None:
    """The type that the value should have, if its type is what is wrong."""
    is_not_a_word = error["type"] == "literal_error" and not isinstance(error["input"], str)
    return str if is_not_a_word else _EXPECTED_TYPES.get(error["type"])


def _cause(error: ErrorDetails) -> FieldError:
    value, context = error["input"], error.get("ctx", {})
    if expected := _expected_type(error):
        if value is None and error["loc"] and isinstance(error["loc"][-1], str):
            return FieldError(f"is missing. Give {_TYPE_NAMES[expected]}.", "missing_parameter")
        return FieldError(f"must be {_TYPE_NAMES[expected]}, but is {_TYPE_NAMES[type(value)]}.")
    match error["type"]:
        case "extra_forbidden":
            return FieldError(f"{NOT_SUPPORTED} Leave it out.", "unsupported_parameter")
        case "literal_error":
            choices = context.get("expected") or context["expected_tags"]
            return not_a_choice(value, re.findall("'(.*?)'", choices))
        case "string_unicode":
            return FieldError(NOT_UNICODE)
        case "string_too_long":
            return FieldError(f"has more than {context['max_length']} characters. Shorten it.")
        case "too_long":
            problem = f"has {len(value):,} items, and the limit is {context['max_length']:,}. Send fewer."
            return FieldError(problem, "too_many_items")
    return FieldError(f"is not valid. {error['msg']}.")
