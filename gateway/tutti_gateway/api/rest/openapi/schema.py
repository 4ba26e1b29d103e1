"""Short ways to write JSON Schema."""

from collections.abc import Mapping

from google.protobuf.descriptor import Descriptor, FieldDescriptor

from tutti_gateway.api.rest.exchange import Json

STRING: Json = {"type": "string"}
INTEGER: Json = {"type": "integer"}
NUMBER: Json = {"type": "number"}
BOOLEAN: Json = {"type": "boolean"}
OBJECT: Json = {"type": "object"}
NULL: Json = {"type": "null"}
BASE64: Json = {"type": "string", "contentEncoding": "base64"}
BINARY: Json = {"type": "string", "format": "binary"}

_WIRE_TYPES: dict[int, Json] = {
    FieldDescriptor.TYPE_STRING: STRING,
    FieldDescriptor.TYPE_BOOL: BOOLEAN,
    FieldDescriptor.TYPE_DOUBLE: NUMBER,
    FieldDescriptor.TYPE_UINT32: INTEGER,
    FieldDescriptor.TYPE_UINT64: {**STRING, "format": "uint64"},
}


def ref(name: str) -> Json:
    return {"$ref": f"#/components/schemas/{name}"}


def about(schema: Json, description: str) -> Json:
    return {**schema, "description": description}


def one_of(*values: object) -> Json:
    kinds = {type(value) for value in values}
    return {**(STRING if kinds == {str} else {}), "enum": list(values)}


def either(*schemas: Json) -> Json:
    return {"anyOf": list(schemas)}


def list_of(item: Json) -> Json:
    return {"type": "array", "items": item}


def within(schema: Json, low: float, high: float | None = None) -> Json:
    return {**schema, "minimum": low, **({} if high is None else {"maximum": high})}


def given(always: Json, **sometimes: Json) -> Json:
    """An object in a response. It is left open, so that a later version may add a field."""
    return {**OBJECT, "properties": always | sometimes, "required": list(always)}


def taken(required: Json, **optional: Json) -> Json:
    """An object in a request, where null counts as absent and an unknown field is refused."""
    nullable = {name: _or_null(schema) for name, schema in optional.items()}
    return {**given(required, **nullable), "additionalProperties": NULL}


def ignored(*names: str) -> Json:
    return {name: {"description": "Accepted, with no effect."} for name in names}


def neutral(values: Mapping[str, tuple[object, ...]]) -> Json:
    return {name: about(one_of(*only), "Any other value is refused.") for name, only in values.items()}


def of_message(message: Descriptor) -> Json:
    """What `message_json` makes of a protobuf message."""
    always = {field.name: _of_field(field) for field in message.fields if not field.has_presence}
    return given(always, **{field.name: _of_field(field) for field in message.fields if field.has_presence})


def _of_field(field: FieldDescriptor) -> Json:
    if field.message_type:
        schema = of_message(field.message_type)
    elif field.enum_type:
        schema = one_of(*field.enum_type.values_by_name)
    else:
        schema = _WIRE_TYPES[field.type]
    return list_of(schema) if field.is_repeated else schema


def _or_null(schema: Json) -> Json:
    rules = {key: value for key, value in schema.items() if key != "description"}
    if not rules:
        return schema
    description = {key: schema[key] for key in schema.keys() - rules.keys()}
    return {**either(*rules.get("anyOf", [rules]), NULL), **description}
