"""Rewrites a JSON Schema into one that llguidance enforces.

Each rewrite keeps the set of valid values or narrows it, so the output always fits the schema as it was sent.
"""

import contextlib
import itertools
from collections.abc import Iterator
from typing import Any
from urllib.parse import unquote

Json = dict[str, Any]

# llguidance's memory grows with maxItems, and its regular expressions count in 32 bits.
MAX_COUNTS = {"Items": 10_000, "Properties": 10_000, "Length": 1_000_000}
# It cannot spell the bounds of a 64-bit integer or of a double, which generated schemas often have.
MAX_BOUND = 2**53

_ONE_SCHEMA = ("items", "additionalItems", "additionalProperties")
_LIST_OF_SCHEMAS = ("anyOf", "oneOf", "allOf", "prefixItems", "items")
_MAP_OF_SCHEMAS = ("properties", "patternProperties")
_COMBINERS = {"anyOf", "oneOf", "allOf", "$ref"}
_OBJECT_KEYWORDS = {"properties", "patternProperties", "additionalProperties", "required", "minProperties"}
_UNENFORCEABLE = (
    *("not", "if", "then", "else", "contains", "minContains", "maxContains", "uniqueItems", "propertyNames"),
    *("dependencies", "dependentRequired", "dependentSchemas", "unevaluatedItems", "unevaluatedProperties"),
    *("$dynamicRef", "$recursiveRef"),
)
_FORMATS = ("date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid", "uri")
# The lookaheads that zod writes for an email and pydantic for a Decimal, and plain patterns that imply them.
_LOOKAHEADS = {r"^(?!\.)(?!.*\.\.)": r"^([^.]+\.?)*$", r"^(?!^[-+.]*$)": r"[0-9]"}
# llguidance allows the year 0, February 29 in any year and a 60th second. Date parsers do not.
_LEAP_YEAR = r"\d\d(0[48]|[2468][048]|[13579][26])|([02468][48]|[2468]0|[13579][26])00"
_DATE = rf"^(([1-9]\d\d\d|0[1-9]\d\d)-(0[13-9]|1|02-([01]|2[0-8]))|({_LEAP_YEAR})-02-29)"
_FORMAT_PATTERNS = {"date": [_DATE], "date-time": [_DATE, r"^.{17}[0-5]"], "time": [r"^.{6}[0-5]"]}


class SchemaError(ValueError):
    def __init__(self, path: str, problem: str) -> None:
        super().__init__(f"at {path[-200:]}: {problem}")


def narrow(root: Json, lenient: bool) -> list[str]:
    """Rewrites `root` in place, and returns what is not enforced.

    That is only unknown formats, which are annotations. If `lenient`, it is also what would be refused.
    """
    root.pop("$schema", None)  # Under an older draft, llguidance would pass over newer keywords.
    skipped = []
    for path, node in walk(root):
        _simplify(node, root)
        _limit_numbers(node, path)
        if isinstance(name := node.get("format"), str) and name not in _FORMATS:
            del node["format"]
            if node.get("type") not in ("integer", "number"):
                skipped.append(f"the format {name[:40]!r} at {path}")
        for keyword in filter(node.__contains__, _UNENFORCEABLE):
            if not lenient:
                raise SchemaError(
                    path, f"{keyword} cannot be enforced. Leave it out, and check it afterwards"
                )
            del node[keyword]
            skipped.append(f"{keyword} at {path}")
    _close_objects(root)
    return skipped


def walk(root: Json) -> Iterator[tuple[str, Json]]:
    """Each schema that `root` uses, with its path. One may be changed before its subschemas are visited."""
    pending: list[tuple[str, Any]] = [("#", root)]
    seen = {}
    while pending:
        path, node = pending.pop()
        if isinstance(node, dict) and id(node) not in seen:
            seen[id(node)] = node
            yield path, node
            pending += reversed([(f"{path}/{step}", child) for step, child in _children(node)])
            if isinstance(reference := node.get("$ref"), str):
                pending.append((reference, _target(reference, root)))


def without_subschemas(node: Json) -> Json:
    """What `node` itself demands. It tells which part of a schema does not compile."""
    own = {key: value for key, value in node.items() if key not in ("$defs", "definitions")}
    for key, value in own.items():
        if key in _MAP_OF_SCHEMAS and isinstance(value, dict):
            own[key] = {name: True if isinstance(child, dict) else child for name, child in value.items()}
        elif key in _LIST_OF_SCHEMAS and isinstance(value, list):
            own[key] = [True if isinstance(child, dict) else child for child in value]
        elif key in _ONE_SCHEMA and isinstance(value, dict):
            own[key] = True
    return own


def _children(node: Json) -> Iterator[tuple[str, Any]]:
    for key, value in node.items():
        if key in _MAP_OF_SCHEMAS and isinstance(value, dict):
            yield from ((f"{key}/{name}", child) for name, child in value.items())
        elif key in _LIST_OF_SCHEMAS and isinstance(value, list):
            yield from ((f"{key}/{index}", child) for index, child in enumerate(value))
        elif key in _ONE_SCHEMA:
            yield key, value


def _target(reference: str, root: Json) -> Any:
    """What a JSON pointer names. Any other reference is left to llguidance, which fetches nothing."""
    first, *steps = unquote(reference).split("/")
    node: Any = root if first == "#" else None
    with contextlib.suppress(LookupError, TypeError, ValueError):
        for step in steps:
            node = node[int(step) if isinstance(node, list) else step.replace("~1", "/").replace("~0", "~")]
        return node
    return None


def _resolved(node: Any, root: Json) -> Json:
    if isinstance(node, dict) and isinstance(node.get("$ref"), str):
        node = _target(node["$ref"], root)
    return node if isinstance(node, dict) else {}


def _simplify(node: Json, root: Json) -> None:
    """Says in llguidance's keywords what pydantic and zod say in others."""
    if node.get("uniqueItems") is False:
        del node["uniqueItems"]
    if node.get("not") in ({}, True):
        node.clear()
        node["enum"] = []
    if "propertyNames" in node:
        _list_property_names(node, _resolved(node["propertyNames"], root))
    patterns = list(_FORMAT_PATTERNS.get(str(node.get("format")), ()))
    for lookahead, plain in _LOOKAHEADS.items():
        if str(node.get("pattern")).startswith(lookahead):
            node["pattern"] = "^" + node["pattern"].removeprefix(lookahead)
            patterns.append(plain)
    if patterns:
        node["allOf"] = [*node.get("allOf", ()), *({"pattern": pattern} for pattern in patterns)]
    # The tag of a union often has a default, yet a parser needs it in order to choose the branch.
    tags = [name for name, child in _properties(node).items() if _is_tag(child)]
    if missing := [name for name in tags if name not in _required(node)]:
        node["required"] = [*_required(node), *missing]


def _is_tag(node: Any) -> bool:
    return isinstance(node, dict) and "const" in node and "default" in node


def _list_property_names(node: Json, names: Json) -> None:
    demands = names.keys() - {"type", "title", "description"}
    is_map = not node.keys() & {"properties", "patternProperties"}
    values = node.get("additionalProperties", True)
    if is_map and demands == {"enum"}:
        node.update(properties=dict.fromkeys(map(str, names["enum"]), values), additionalProperties=False)
    elif is_map and demands == {"pattern"}:
        node.update(patternProperties={names["pattern"]: values}, additionalProperties=False)
    elif demands or not (names or node["propertyNames"] in ({}, True)):
        return
    del node["propertyNames"]


def _limit_numbers(node: Json, path: str) -> None:
    for what, most in MAX_COUNTS.items():
        if isinstance(low := node.get(f"min{what}"), int) and low > most:
            raise SchemaError(path, f"min{what} may be {most} at most. Lower it")
        if isinstance(high := node.get(f"max{what}"), int):
            node[f"max{what}"] = min(high, most)
    for key in node.keys() & {"minimum", "exclusiveMinimum", "maximum", "exclusiveMaximum"}:
        if isinstance(bound := node[key], int | float):
            node[key] = max(bound, -MAX_BOUND) if key.lower().endswith("minimum") else min(bound, MAX_BOUND)


def _close_objects(root: Json) -> None:
    """An object gets only the properties that it lists, since a small model invents more without end."""
    nodes = [node for _, node in walk(root)]
    # Where two schemas describe one object, each would bar the other's properties.
    if any(_describes_twice(node, root) for node in nodes):
        return
    unions = [node for node in nodes if "oneOf" in node and "anyOf" not in node]
    exclusive = [node for node in unions if _are_exclusive(node["oneOf"], root)]
    for node in exclusive:
        node["anyOf"] = node.pop("oneOf")
    # llguidance must judge any other oneOf as it was sent: closed branches overlap less than open ones.
    if not any("oneOf" in node for node in nodes):
        for node in filter(_is_closable, nodes):
            node["additionalProperties"] = False
            node.setdefault("type", "object")  # Without it, any number or string would fit too.


def _describes_twice(node: Json, root: Json) -> bool:
    parts = node["allOf"] if isinstance(node.get("allOf"), list) else []
    count = sum(bool(_resolved(part, root).keys() & (_OBJECT_KEYWORDS | _COMBINERS)) for part in parts)
    count += len(node.keys() & (_COMBINERS - {"allOf"})) + bool(node.keys() & _OBJECT_KEYWORDS)
    return count + bool(node.keys() & {"enum", "const"} and node.keys() & _OBJECT_KEYWORDS) > 1


def _is_closable(node: Json) -> bool:
    says_more = node.keys() & {"additionalProperties", "patternProperties", "minProperties"}
    return bool(_properties(node)) and not says_more and set(_required(node)) <= _properties(node).keys()


def _are_exclusive(branches: Any, root: Json) -> bool:
    """Whether a value that is written for one branch never fits another, once objects are closed."""
    resolved = [_resolved(branch, root) for branch in branches]
    return all(_excludes(one, other) for one, other in itertools.permutations(resolved, 2))


def _excludes(written: Json, other: Json) -> bool:
    kinds = [node.get("type") for node in (written, other)]
    if len({kind.replace("integer", "number") for kind in kinds if isinstance(kind, str)}) == 2:
        return True
    if (own := _values(written)) and (others := _values(other)):
        return not any(value in others for value in own)
    if written.get("type") != "object":
        return False
    own_properties, other_properties = _properties(written), _properties(other)
    is_closed = _is_closable(written) or (
        written.get("additionalProperties") is False and "patternProperties" not in written
    )
    if is_closed and not own_properties.keys() >= set(_required(other)):
        return True
    pairs = ((own_properties.get(name), other_properties.get(name)) for name in _required(written))
    return any(isinstance(a, dict) and isinstance(b, dict) and _excludes(a, b) for a, b in pairs)


def _values(node: Json) -> list[Any]:
    return [node["const"]] if "const" in node else list(node.get("enum", ()))


def _properties(node: Json) -> Json:
    return found if isinstance(found := node.get("properties"), dict) else {}


def _required(node: Json) -> list[str]:
    return found if isinstance(found := node.get("required"), list) else []
