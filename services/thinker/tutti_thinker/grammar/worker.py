"""The process that turns a user's schema, regex or grammar into llguidance's form, and tries to compile it.

A short schema can take llguidance gigabytes or overflow its stack, and a thread cannot be stopped. So the
stage compiles only what has passed here, under limits. Each line in and out is one JSON value.
Its argument is the CPU time that one line may take.
"""

import contextlib
import json
import re
import resource
import signal
import sys
import threading
import time
from typing import Any

from llguidance import LLMatcher, LLParserLimits, LLTokenizer, regex_to_lark
from llguidance.gbnf_to_lark import gbnf_to_lark

from tutti_thinker.grammar.json_schema import Json, SchemaError, narrow, walk, without_subschemas

MAX_SECONDS = 2
MAX_MEMORY_BYTES = 512 << 20
LIMITS = LLParserLimits(verbose_errors=False)
# Smaller than any thread's in the stage, so that what passes here is safe there.
_STACK_BYTES = 2 << 20

# One layout, with no other whitespace, so that a model cannot pad its reply.
_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_IS_GBNF = re.compile(r"^\s*[\w-]+\s*::=", re.MULTILINE)
_GBNF_TOKEN = re.compile(r'"(?:\\.|[^"\\])*"|\[(?:\\.|[^\]\\])*\]|#.*|[\w-]+')
_BYTES = LLTokenizer("byte")


def convert(kind: str, text: str) -> tuple[Json, list[str]]:
    """One of llguidance's grammars, and what it does not enforce. Raises ValueError with the reason."""
    if kind in ("schema", "arguments", "loose arguments"):
        return _from_schema(kind, text)
    if kind == "choice":
        lark = _from_regex("|".join(map(_literal, json.loads(text))))
    elif kind == "regex":
        lark = _from_regex(text)
    else:
        text = text.removeprefix("\ufeff").replace("\r\n", "\n")
        lark = _from_gbnf(text) if _IS_GBNF.search(text) else text
    if problem := _problem({"lark_grammar": lark}):
        raise ValueError(_in_our_words(problem))
    return {"lark_grammar": lark}, []


def _literal(text: str) -> str:
    return "".join(c if c.isalnum() else f"\\x{{{ord(c):x}}}" for c in text)


def _from_regex(pattern: str) -> str:
    return f"start: /(?:{regex_to_lark(pattern, 'd')})/"


def _from_gbnf(text: str) -> str:
    def rewritten(token: re.Match[str]) -> str:
        return "" if token[0][0] == "#" else f"{token[0]}-rule" if token[0] in ("root", "start") else token[0]

    # As vLLM allows, an alternative may begin on a line of its own.
    text = re.sub(r"\n\s*\|", " |", _GBNF_TOKEN.sub(rewritten, text))
    if not re.search(r"^\s*root-rule\s*::=", text, re.MULTILINE):
        raise ValueError("it has no rule named root")
    try:
        # Under a new root, a grammar without recursion becomes one regular expression. As several, each
        # would match greedily, and could take what the next one needs.
        return gbnf_to_lark(f"{text}\nroot ::= root-rule\n")
    except Exception as error:  # The converter raises nothing narrower.
        raise ValueError(str(error)) from error


def _from_schema(kind: str, text: str) -> tuple[Json, list[str]]:
    schema = json.loads(text.removeprefix("\ufeff"))
    schema = {} if schema is True else schema
    if not isinstance(schema, dict):
        raise ValueError("a schema must be a JSON object")
    if kind != "schema":
        _make_object(schema)
    skipped = narrow(schema, lenient=kind == "loose arguments")
    grammar = {"json_schema": schema | {"x-guidance": _LAYOUT}}
    if problem := _problem(grammar):
        path, problem = _located(problem, schema)
        raise SchemaError(path, _in_our_words(problem))
    return grammar, skipped


def _make_object(arguments: Json) -> None:
    if "$ref" not in arguments and arguments.setdefault("type", "object") != "object":
        raise SchemaError("#", 'the type of the parameters must be "object"')
    if not arguments.get("properties") and arguments.keys() <= {"type", "properties", "title", "description"}:
        arguments["additionalProperties"] = False


def _problem(grammar: Json) -> str:
    matcher = LLMatcher(_BYTES, json.dumps({"grammars": [grammar]}), log_level=0, limits=LIMITS)
    matcher.compute_bitmask()
    return " ".join(matcher.get_error().replace("<non-verbose/>", "").split())


def _located(problem: str, schema: Json) -> tuple[str, str]:
    """llguidance names no place. It is the first part that fails alone, in the same words if one does."""
    failures = []
    for path, node in walk(schema):
        own = without_subschemas(node)
        if "$ref" in own and not ("Pointer" in problem or "retriev" in problem):
            del own["$ref"]
        if own.get("enum") != [] and (alone := _problem({"json_schema": own})):
            if alone in problem:
                return path, alone
            if "Unsatisfiable" in alone and "Unsatisfiable" in problem:
                failures.append((path, alone))
    return failures[0] if failures else ("#", problem)


def _in_our_words(problem: str) -> str:
    if "coerce_one_of" in problem:
        return "a value could fit several branches of this oneOf. Use anyOf, or give each a required const"
    if "retriev" in problem:
        return "a $ref to another document is never fetched. Put that schema in $defs"
    if "special token" in problem or "Token range" in problem:
        return "a grammar cannot name special tokens. Write their text in quotes"
    return "no value fits it" if "NoExtension" in problem else problem


def _answer(kind: str, text: str) -> dict[str, Any]:
    try:
        grammar, skipped = convert(kind, text)
    except ValueError as error:
        return {"error": str(error).encode(errors="replace").decode()}  # It may quote half a surrogate pair.
    except (TypeError, AttributeError):
        return {"error": "a keyword has a value of the wrong type"}
    except (RecursionError, MemoryError):
        return {"error": "it is too large, or nests too deep"}
    return {"grammar": grammar, "skipped": skipped}


def _serve(seconds: float) -> None:
    for line in sys.stdin:
        signal.setitimer(signal.ITIMER_PROF, seconds)  # Its signal ends the process.
        started = time.process_time()
        answer = _answer(*json.loads(line))
        print(json.dumps(answer | {"seconds": time.process_time() - started}), flush=True)


def main() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # It ends with its input, after the stage has drained.
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with contextlib.suppress(ValueError, OSError):  # macOS has no such limit.
        resource.setrlimit(resource.RLIMIT_DATA, (MAX_MEMORY_BYTES, MAX_MEMORY_BYTES))
    threading.stack_size(_STACK_BYTES)
    threading.Thread(target=_serve, args=[float(sys.argv[1])]).start()


if __name__ == "__main__":
    main()
