"""JSON Schemas as pydantic, zod and people write them, each with a question that it could answer."""

import datetime
import enum
import json
import pathlib
import uuid
from typing import Annotated, Literal

import jsonschema
from pydantic import BaseModel, Field


class Person(BaseModel):
    name: str = Field(description="The person's name")
    age: int
    city: str | None = None


class Mood(enum.StrEnum):
    GOOD = "positive"
    BAD = "négative"


class Review(BaseModel):
    mood: Mood
    stars: int = Field(ge=1, le=5)
    confidence: float = Field(gt=0, le=1)
    tags: list[Annotated[str, Field(max_length=12)]] = Field(max_length=3)


class Cat(BaseModel):
    kind: Literal["cat"] = "cat"
    lives: int = Field(9, ge=0, le=9)


class Dog(BaseModel):
    kind: Literal["dog"] = "dog"
    barks: bool = True


class Owner(BaseModel):
    pet: Cat | Dog = Field(discriminator="kind")


class Tree(BaseModel):
    label: str = Field(max_length=10)
    children: list["Tree"] = Field([], max_length=2)


class Event(BaseModel):
    id: uuid.UUID
    day: datetime.date
    start: datetime.datetime


class Invoice(BaseModel):
    total: float
    point: tuple[int, bool]
    counts: dict[Literal["apples", "pears"], int]
    file: pathlib.Path


def record(**properties):
    return {"type": "object", "properties": properties, "required": list(properties)}


TEXT, INTEGER = {"type": "string"}, {"type": "integer"}
_ZOD_EMAIL = (
    r"^(?!\.)(?!.*\.\.)([A-Za-z0-9_'+\-\.]*)[A-Za-z0-9_+-]@([A-Za-z0-9][A-Za-z0-9\-]*\.)+[A-Za-z]{2,}$"
)
_PYDANTIC_DECIMAL = r"^(?!^[-+.]*$)[+-]?0*\d*\.?\d*$"
_ZOD = {"$schema": "http://json-schema.org/draft-07/schema#", "additionalProperties": False}

MODELS = {
    Person: "Maria is 34 and lives in Lisbon.",
    Review: "Rate this review: the soup was cold, and the waiter was rude.",
    Owner: "Tom has a dog that barks.",
    Tree: "Give a small family tree.",
    Event: "Plan a meeting for 3 March 2027 at noon.",
    Invoice: "Three apples and two pears cost 4.50.",
}
SCHEMAS = {
    **{model.__name__: (model.model_json_schema(), question) for model, question in MODELS.items()},
    "zod email": (
        _ZOD | record(email=TEXT | {"format": "email", "pattern": _ZOD_EMAIL}),
        "Ann's address is ann@example.com.",
    ),
    "zod record": (
        _ZOD
        | record(
            scores={
                "type": "object",
                "propertyNames": TEXT,
                "additionalProperties": INTEGER | {"minimum": -(2**53) + 1, "maximum": 2**53 - 1},
            },
            note={"anyOf": [{"not": {}}, {"type": ["string", "null"]}]},
        ),
        "Ann scored 3 and Bo scored 5.",
    ),
    "zod tuple": (
        _ZOD | record(pair={"type": "array", "items": [TEXT, INTEGER], "minItems": 2, "maxItems": 2}),
        "Name a fruit and a count.",
    ),
    "strict": (
        record(steps={"type": "array", "items": {"$ref": "#/$defs/step"}, "maxItems": 3}, answer=TEXT)
        | {"$defs": {"step": record(why=TEXT) | {"additionalProperties": False}}},
        "What is 2 + 3?",
    ),
    "oneOf by keys": (
        {"oneOf": [record(radius=INTEGER), record(width=INTEGER, height=INTEGER)]},
        "Describe a circle.",
    ),
    "allOf": ({"allOf": [record(a=INTEGER), record(b={"type": "boolean"})]}, "Let a be 1 and b be true."),
    "pattern": (
        record(code=TEXT | {"pattern": r"^[A-Z]{3}-\d{4}$"}, price=TEXT | {"pattern": _PYDANTIC_DECIMAL}),
        "Make up a product code and a price.",
    ),
    "patternProperties": (
        {"type": "object", "patternProperties": {"^x_[a-z]{1,4}$": INTEGER}, "additionalProperties": False},
        "Give two variables.",
    ),
    "list": ({"type": "array", "items": TEXT, "minItems": 3, "maxItems": 3}, "Name three colours."),
    "enum": ({"enum": ["yes", 'say "no"', 3, None, [1, {"a": 2}]]}, "Is the sky blue?"),
    "number": ({"type": "integer", "multipleOf": 5, "minimum": -20, "exclusiveMaximum": 95}, "Pick one."),
    "odd keys": (
        record(**{"名前": TEXT, "<|im_end|>": {"const": "e\u0301<think>"}, "not": INTEGER, 'a"/b': INTEGER}),
        "My name is Ken.",
    ),
    "formats": (
        record(ip=TEXT | {"format": "ipv4"}, at=TEXT | {"format": "time"}, n=INTEGER | {"format": "int64"}),
        "The router 10.0.0.1 restarted at noon.",
    ),
    "any object": ({"type": "object"}, "Describe Paris."),
}


def validate(text, schema):
    validator = jsonschema.validators.validator_for(schema)
    validator(schema, format_checker=validator.FORMAT_CHECKER).validate(json.loads(text))
