"""The types and rules that request fields are declared with. A field is one line, of one of four kinds.

top_p: Annotated[Number, Range(0, 1)] | None = None     used by the server
best_of: Annotated[object, Only(1)] = None              a demand: refused, unless it asks for nothing
quality: Annotated[str | None, Hint("auto")] = None     a hint: accepted, with a warning
user: Ignored = None                                    bookkeeping: accepted silently
"""

import functools
from collections.abc import Iterator
from typing import Annotated, Any

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    Field,
    GetCoreSchemaHandler,
    GetJsonSchemaHandler,
)
from pydantic_core import CoreSchema, core_schema

from tutti.errors import quoted
from tutti.v1.stage_pb2 import Notice
from tutti_gateway.api.schemas.errors import FieldError, unsupported_value


class Rule:
    """JSON Schema keywords. Subclasses check theirs. Others are checked later, for gRPC requests too."""

    def __init__(self, **keywords: Any) -> None:
        self.keywords = keywords

    def check(self, value: Any) -> object:
        return value

    def __get_pydantic_core_schema__(self, source: type, handler: GetCoreSchemaHandler) -> CoreSchema:
        return core_schema.no_info_after_validator_function(self.check, handler(source))

    def __get_pydantic_json_schema__(self, schema: CoreSchema, handler: GetJsonSchemaHandler) -> object:
        return handler(schema) | self.keywords


class Range(Rule):
    """Like `Field(ge=low, le=high)`, but its error names both ends."""

    def __init__(self, low: float, high: float) -> None:
        super().__init__(minimum=low, maximum=high)

    def check(self, value: float) -> float:
        low, high = self.keywords["minimum"], self.keywords["maximum"]
        if not low <= value <= high:
            raise FieldError(f"must be from {low} to {high}, but is {quoted(value)}.")
        return value


class Only(Rule):
    def __init__(self, *neutral: object) -> None:
        super().__init__(enum=list(neutral), description="Any other value is refused.")

    def check(self, value: object) -> object:
        if value not in self.keywords["enum"]:
            raise unsupported_value(self.keywords["enum"][0])
        return value


class Hint(Rule):
    """Asks for a manner that the reply is still right without. `ignored_hints` gives its warning.

    It must annotate the whole type, `None` included. `neutral` are the values, or a list's items, that are
    honoured or ask for nothing. `note` is a sentence that ends the warning.
    """

    def __init__(self, *neutral: object, note: str = "") -> None:
        super().__init__(description=f"A hint. Where it has no effect, it gives a warning. {note}".rstrip())
        self._neutral, self._note = (None, *neutral), note

    def warning(self, path: str, value: object) -> Notice | None:
        if value in self._neutral or (isinstance(value, list) and all(x in self._neutral for x in value)):
            return None
        message = f"{path} has no effect on this server. {self._note}"
        return Notice(code="parameter_ignored", message=message.rstrip())


def ignored_hints(body: BaseModel, path: str = "") -> list[Notice]:
    """A warning for each `Hint` that asks for something, at any depth. Of a list, only the first is named."""
    warnings: dict[tuple[type, str], Notice] = {}
    for owner, prefix in _objects(body, path):
        for name, hint in _hints_of(type(owner)):
            if warning := hint.warning(prefix + name, getattr(owner, name)):
                warnings.setdefault((type(owner), name), warning)
    return list(warnings.values())


def _objects(body: BaseModel, path: str) -> Iterator[tuple[BaseModel, str]]:
    yield body, path
    for name, value in vars(body).items():
        # Not `isinstance`, which is slow for an abstract class. This runs on every field of every message.
        if hasattr(value, "model_fields_set"):
            yield from _objects(value, f"{path}{name}.")
        elif isinstance(value, list):
            for n, item in enumerate(value):
                if hasattr(item, "model_fields_set"):
                    yield from _objects(item, f"{path}{name}[{n}].")


@functools.cache
def _hints_of(model: type[BaseModel]) -> list[tuple[str, Hint]]:
    return [
        (name, x) for name, field in model.model_fields.items() for x in field.metadata if isinstance(x, Hint)
    ]


UINT32_MAX = 2**32 - 1
_EXACT_AS_FLOAT = Range(-(2**53), 2**53)
# Some languages write every number with a decimal point.
Integer = Annotated[int, BeforeValidator(lambda x: int(x) if isinstance(x, float) and x.is_integer() else x)]
Number = Annotated[float, BeforeValidator(lambda x: _EXACT_AS_FLOAT.check(x) if isinstance(x, int) else x)]
Unsigned = Annotated[Integer, Range(0, UINT32_MAX)]
Count = Annotated[Integer, Range(1, UINT32_MAX)]
Ignored = Annotated[Any, AfterValidator(lambda _: None), Field(description="Accepted, with no effect.")]
AnyHint = Annotated[object, Hint()]
