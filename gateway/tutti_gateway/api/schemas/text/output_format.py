"""The form that a reply must have: OpenAI's `response_format`, and vLLM's `structured_outputs`."""

from collections.abc import Iterator
from typing import Annotated, Any, Literal

from pydantic import Field

from tutti.v1.prompt_pb2 import Choices, OutputFormat, Prompt
from tutti_gateway.api.schemas.base import OR_EMPTY, UNION, Items, Schema, about
from tutti_gateway.api.schemas.common import json_text
from tutti_gateway.api.schemas.errors import invalid
from tutti_gateway.api.schemas.fields import AnyHint, Hint, Ignored, Only

_SchemaOrText = Annotated[dict[Any, Any] | str, UNION]
_KINDS = ("json", "regex", "choice", "grammar")


class PlainFormat(Schema):
    type: Literal["text", "json_object"]


class NamedSchema(Schema):
    name: str = ""
    description: str = ""
    json_schema: dict[Any, Any] | None = Field(None, alias="schema", description="Unset, any JSON object.")
    strict: bool | None = about("The reply is held to the schema either way.")


class NestedSchemaFormat(Schema):
    type: Literal["json_schema"]
    json_schema: Annotated[NamedSchema, OR_EMPTY]


class FlatSchemaFormat(NamedSchema):
    type: Literal["json_schema"]


ResponseFormat = Annotated[PlainFormat | NestedSchemaFormat, Field(discriminator="type"), UNION]
TextFormat = Annotated[PlainFormat | FlatSchemaFormat, Field(discriminator="type"), UNION]


class StructuredOutputs(Schema):
    json_schema: _SchemaOrText | None = Field(default=None, alias="json")
    regex: str | None = None
    choice: Items[str] | None = None
    grammar: str | None = about("GBNF or Lark.")
    json_object: bool = False
    disable_additional_properties: Annotated[object, Only(False)] = None
    disable_any_whitespace: Annotated[object, Hint(False)] = None
    whitespace_pattern: AnyHint = None
    disable_fallback: Ignored = None


class Constrained(Schema):
    """vLLM's fields, with the older `guided_` names."""

    structured_outputs: StructuredOutputs = StructuredOutputs()
    guided_json: _SchemaOrText | None = None
    guided_regex: str | None = None
    guided_choice: Items[str] | None = None
    guided_grammar: str | None = None
    guided_decoding_backend: Annotated[object, Hint("auto", "guidance")] = None
    guided_whitespace_pattern: AnyHint = None

    def constrain(
        self, prompt: Prompt, openai_format: ResponseFormat | TextFormat | None, param: str
    ) -> None:
        """Sets the prompt's format, from these fields or from OpenAI's, whose name is `param`."""
        formats = [*_openai_formats(openai_format, param), *self._vllm_formats()]
        if len(formats) > 1:
            raise invalid(formats[1].param, f"and {formats[0].param} both set the reply's form. Give one.")
        if formats:
            prompt.output_format.CopyFrom(formats[0])

    def _vllm_formats(self) -> Iterator[OutputFormat]:
        given = self.structured_outputs
        for kind, value in zip(
            _KINDS, (given.json_schema, given.regex, given.choice, given.grammar), strict=True
        ):
            if value is not None:
                yield _vllm_format(kind, value, f"structured_outputs.{kind}")
            if (older := getattr(self, f"guided_{kind}")) is not None:
                yield _vllm_format(kind, older, f"guided_{kind}")
        if given.json_object:
            yield OutputFormat(json_object=True, param="structured_outputs.json_object")


def _vllm_format(kind: str, value: Any, param: str) -> OutputFormat:
    if kind == "json":
        return OutputFormat(
            json_schema=value if isinstance(value, str) else json_text(value, param), param=param
        )
    if kind == "choice":
        return OutputFormat(choice=Choices(texts=value), param=param)
    return OutputFormat(**{kind: value}, param=param)


def _openai_formats(given: ResponseFormat | TextFormat | None, param: str) -> Iterator[OutputFormat]:
    named = given.json_schema if isinstance(given, NestedSchemaFormat) else given
    if isinstance(named, NamedSchema) and named.json_schema is not None:
        schema = json_text(named.json_schema, param)
        yield OutputFormat(json_schema=schema, description=named.description, param=param)
    elif given and given.type != "text":
        yield OutputFormat(json_object=True, param=param)
