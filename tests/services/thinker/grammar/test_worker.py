"""Whatever a converted grammar allows fits what the user sent. Texts are drawn at random, byte by byte."""

import asyncio
import json
import random
import re

import numpy as np
import psutil
import pytest
from llguidance import LLMatcher, LLTokenizer

from tests.support.schemas import INTEGER, MODELS, SCHEMAS, TEXT, Event, Owner, record, validate
from tutti_thinker.grammar.converter import Converter
from tutti_thinker.grammar.worker import convert

BYTES = LLTokenizer("byte")


def matcher(kind, text):
    return LLMatcher(BYTES, json.dumps({"grammars": [convert(kind, text)[0]]}), log_level=0)


def accepts(kind, text, reply):
    own = matcher(kind, text)
    return own.consume_tokens(list(reply.encode())) and own.is_accepting()


def random_texts(kind, text, count=12):
    fresh, draw = matcher(kind, text), random.Random(1)
    for _ in range(count):
        own, written = fresh.deep_copy(), bytearray()
        while not own.is_stopped():
            bits = np.unpackbits(np.frombuffer(own.compute_bitmask(), np.uint8), bitorder="little")
            allowed = np.flatnonzero(bits).tolist()
            closing = [byte for byte in (*b'"]},@.', BYTES.eos_token) if byte in allowed]
            token = draw.choice(closing if closing and draw.random() < 0.3 else allowed)
            assert own.consume_token(token)
            written += bytes([token] if token < 256 else [])
        yield written.decode()


@pytest.mark.parametrize("name", SCHEMAS)
def test_every_text_fits_the_schema_as_it_was_sent(name):
    schema, _ = SCHEMAS[name]
    for text in random_texts("schema", json.dumps(schema)):
        validate(text, schema)


@pytest.mark.parametrize("model", MODELS)
def test_pydantic_parses_every_text(model):
    for text in random_texts("schema", json.dumps(model.model_json_schema())):
        model.model_validate_json(text)


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        (record(a=INTEGER), '{"a": 1}', '{"a":  1}'),
        (record(a=INTEGER), '{"a": 1}', '{"a": 1, "b": 2}'),
        (record(a=INTEGER) | {"additionalProperties": True}, '{"a": 1, "b": 2}', '{"b": 2}'),
        (record(a=INTEGER) | {"x-guidance": {"whitespace_pattern": " +"}}, '{"a": 1}', '{ "a": 1}'),
        ({"properties": {"a": INTEGER}}, '{"a": 1}', "1"),
        (Owner.model_json_schema(), '{"pet": {"kind": "dog"}}', '{"pet": {}}'),
        (Event.model_json_schema()["properties"]["day"], '"2028-02-29"', '"2100-02-29"'),
        ({"type": "array", "maxItems": 2**31 - 1, "items": INTEGER}, "[1, 2]", "[1, true]"),
        (INTEGER | {"minimum": -(2**63), "maximum": 2**63 - 1}, "-5", str(2**63)),
        ({"type": "number", "exclusiveMinimum": 0, "maximum": 1.7e308}, "2.5", "-1"),
    ],
    ids=range(10),
)
def test_what_is_narrowed(schema, good, bad):
    assert accepts("schema", json.dumps(schema), good)
    assert not accepts("schema", json.dumps(schema), bad)


@pytest.mark.parametrize(
    ("part", "reason"),
    [
        ({"type": "array", "uniqueItems": True}, "uniqueItems cannot be enforced"),
        ({"if": TEXT, "then": TEXT}, "if cannot be enforced"),
        ({"dependencies": {"a": ["b"]}}, "dependencies cannot be enforced"),
        ({"propertyNames": {"maxLength": 3}}, "propertyNames cannot be enforced"),
        (TEXT | {"pattern": "(?=a)b"}, "look-around"),
        ({"type": "strng"}, "Invalid type: strng"),
        (INTEGER | {"minimum": 3, "maximum": 1}, "greater than maximum"),
        ({"oneOf": [INTEGER, {"type": "number"}]}, "several branches"),
        ({"oneOf": [record(a=INTEGER), {"type": "object", "properties": {"b": TEXT}}]}, "several branches"),
        ({"$ref": "#/$defs/missing"}, "does not exist"),
        ({"$ref": "other.json"}, "never fetched"),
        ({"type": "array", "minItems": 10**6}, "minItems may be 10000"),
        ({"type": "object", "required": "a"}, "required"),
    ],
    ids=range(13),
)
def test_a_refusal_names_the_part(part, reason):
    schema = record(first={"$ref": "#/$defs/good"}, second={"$ref": "#/$defs/bad"})
    schema["$defs"] = {"good": TEXT, "bad": record(x=part), "unused": {"not": TEXT}}
    with pytest.raises(ValueError, match=re.escape("at #/$defs/bad/properties/x: ") + f".*{reason}"):
        convert("schema", json.dumps(schema))


def test_what_is_not_enforced_is_listed():
    schema = json.dumps(record(a=TEXT | {"format": "path"}, b={"type": "array", "uniqueItems": True}))
    skipped = ["the format 'path' at #/properties/a", "uniqueItems at #/properties/b"]
    assert convert("loose arguments", schema)[1] == skipped


def test_a_function_without_parameters_takes_none():
    assert set(random_texts("arguments", "{}")) == {"{}"}


def test_choices_are_literal():
    choices = ["a", "a.*", "a/b\\", "", "你好\n", "\x7f\"'"]
    assert set(random_texts("choice", json.dumps(choices), 100)) == set(choices)


@pytest.mark.parametrize(
    ("kind", "text", "pattern"),
    [
        ("regex", r"^\d{2}/(a|b)$", "[0-9]{2}/[ab]"),
        ("regex", "yes|no", "yes|no"),
        ("grammar", '\ufeffroot ::= start "x" # | "y"\r\n  | "#"\r\nstart ::= [a-z]{1,3}', "[a-z]{1,3}x|#"),
        ("grammar", 'root ::= "(" root ")" | "root"', r"\(*root\)*"),
        ("grammar", '?start: N ("," N){0,2}\r\nN: /[0-9]/', r"\d(,\d){0,2}"),
    ],
    ids=range(5),
)
def test_regexes_and_grammars(kind, text, pattern):
    texts = set(random_texts(kind, text))
    assert len(texts) > 1
    assert all(re.fullmatch(pattern, text) for text in texts)


@pytest.mark.parametrize(
    ("kind", "text", "reason"),
    [
        ("regex", "(a", "unclosed group"),
        ("grammar", "root ::= missing", "missing"),
        ("grammar", 'other ::= "a"', "no rule named root"),
        ("grammar", "start: missing", "missing"),
        ("grammar", "start: <think>", "special tokens"),
        ("schema", "{", "Expecting"),
        ("schema", '{"$ref": "#"}', "no value fits"),
        ("arguments", '{"type": "string"}', 'must be "object"'),
    ],
)
def test_other_refusals(kind, text, reason):
    with pytest.raises(ValueError, match=reason):
        convert(kind, text)


@pytest.mark.slow
async def test_a_grammar_that_exhausts_its_worker_is_refused_and_holds_up_no_other():
    converter = Converter()
    deep = "start: A0\n" + "".join(f"A{n}: A{n + 1}\n" for n in range(15_000)) + 'A15000: "a"'
    large = 'start: %json {"type": "array", "maxItems": 1000000000}'
    texts = [large] * 4 + [deep, f"{large}\n"]
    hard = [asyncio.ensure_future(converter.convert("grammar", text)) for text in texts]
    assert (await converter.convert("regex", "a")).grammar
    assert not any(x.done() for x in hard[:4])
    assert all("Simplify it" in converted.error for converted in await asyncio.gather(*hard))
    assert all(x.grammar for x in await asyncio.gather(*(converter.convert("regex", c) for c in "bcde")))
    assert "may have 250000" in (await converter.convert("regex", "a" * 250_001)).error


async def test_the_death_of_a_worker_fails_no_request():
    converter, before = Converter(), set(psutil.Process().children())
    await converter.convert("regex", "a")
    (worker,) = set(psutil.Process().children()) - before
    worker.kill()
    assert (await converter.convert("regex", "b")).grammar
