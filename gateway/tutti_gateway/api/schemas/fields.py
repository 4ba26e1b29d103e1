"""The types and rules that request fields are declared with. A field is one line, of one of four kinds.

top_p: Annotated[Number, Range(0, 1)] | None = None     used by the server
n: Annotated[object, Only(1)] = None                    refused, unless its value asks for nothing
quality: Annotated[str | None, Hint("auto")] = None     accepted, with a warning that it has no effect
user: Ignored = None                                    accepted silently
"""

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
    """`ignored_hints` warns about it. It must annotate the whole type, `None` included."""

    def __init__(self, *neutral: object) -> None:
        super().__init__(description="Has no effect, and is named in `warnings`.")
        self.neutral = (None, *neutral)


def ignored_hints(body: BaseModel, path: str = "") -> list[Notice]:
    """A warning for each `Hint` that asks for something, in `body` and in the objects that it holds."""
    notices = []
    for name, field in type(body).model_fields.items():
        value = getattr(body, name)
        if any(isinstance(rule, Hint) and value not in rule.neutral for rule in field.metadata):
            message = f"{path}{name} has no effect on this server."
            notices.append(Notice(code="parameter_ignored", message=message))
        elif isinstance(value, BaseModel):
            notices += ignored_hints(value, f"{path}{name}.")
    return notices


UINT32_MAX = 2**32 - 1
_EXACT_AS_FLOAT = Range(-(2**53), 2**53)
# Some languages write every number with a decimal point.
Integer = Annotated[int, BeforeValidator(lambda x: int(x) if isinstance(x, float) and x.is_integer() else x)]
Number = Annotated[float, BeforeValidator(lambda x: _EXACT_AS_FLOAT.check(x) if isinstance(x, int) else x)]
Unsigned = Annotated[Integer, Range(0, UINT32_MAX)]
Count = Annotated[Integer, Range(1, UINT32_MAX)]
Ignored = Annotated[Any, AfterValidator(lambda _: None), Field(description="Accepted, with no effect.")]
