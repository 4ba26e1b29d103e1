"""The base class of every request model."""

from collections.abc import Callable
from typing import Annotated, Any, ClassVar, Self, TypeVar

import pydantic
from pydantic import BeforeValidator, Field, ValidationError, WrapValidator, model_validator

from tutti_gateway.api.schemas.errors import FieldError, translate, validate_union
from tutti_gateway.api.schemas.parsing import parse_body

T = TypeVar("T")

MAX_LIST_ITEMS = 16_384
Items = Annotated[list[T], Field(max_length=MAX_LIST_ITEMS, fail_fast=True)]
# Mark every union with this, except `X | None`, or its errors will have a wrong `param`.
UNION = WrapValidator(validate_union)
# For a required field. If it is missing, the error says what it must hold.
OR_EMPTY = BeforeValidator(lambda value: {} if value is None else value)
OR_NO_ITEMS = BeforeValidator(lambda value: [] if value is None else value)


class Schema(pydantic.BaseModel):
    # With `str_min_length`, pydantic checks that each string is valid Unicode. That does not copy ASCII.
    model_config = pydantic.ConfigDict(strict=True, extra="forbid", frozen=True, str_min_length=0)
    # The fields in which null has a meaning. In all others it counts as absent.
    nullable: ClassVar[tuple[str, ...]] = ()
    _required: ClassVar[dict[str, None]] = {}

    @classmethod
    def __pydantic_init_subclass__(cls, **kwargs: Any) -> None:
        cls._required = {key: None for key, field in cls.model_fields.items() if field.is_required()}

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, value: object) -> object:
        """A missing field is validated as null, because that error names the type to send."""
        if not isinstance(value, dict):
            return value
        if len(value) > MAX_LIST_ITEMS:  # pydantic would build an error for each one.
            raise FieldError(f"has more than {MAX_LIST_ITEMS:,} fields. Send fewer.", "too_many_items")
        return cls._required | {key: x for key, x in value.items() if x is not None or key in cls.nullable}

    @classmethod
    def from_json(cls, raw: bytes) -> Self:
        return validated(cls.model_validate, parse_body(raw))


class OpenSchema(Schema, extra="ignore"): ...


def validated(validate: Callable[[object], T], value: object) -> T:
    """Raises an InvalidRequestError for the first fault."""
    try:
        return validate(value)
    except ValidationError as error:
        raise translate(error.errors()[0]) from None


def about(description: str, default: object = None) -> Any:
    """An optional field with a description."""
    return Field(default, description=description)
