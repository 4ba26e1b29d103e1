"""Settings to and from command-line flags and `TUTTI_<FLAG>` variables."""

import argparse
import dataclasses
import json
import os
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from tutti import families
from tutti.errors import SetupError, quoted
from tutti.settings import Flag, ModelSettings, declared_flags, switch, words

S = TypeVar("S")


def add_flags(group: argparse._ActionsContainer, kind: Any, prefix: str = "") -> None:
    """Adds the flags of a settings class. Those with a prefix are left out of the help."""
    for flag in _flags_of(kind):
        name = (prefix + flag.name).replace("_", "-")
        text = flag.help + (f" (default: {_text(flag.default)})" if flag.default else "")
        shown = argparse.SUPPRESS if prefix else text.replace("%", "%%")
        if flag.parse is switch:
            add_option(group, name, action="store_true", default=None, help=shown)
        elif flag.parse is words:
            add_option(group, name, nargs="+", metavar=flag.metavar, help=shown)
        else:
            add_option(group, name, type=explained(flag.parse), metavar=flag.metavar, help=shown)


def add_option(group: argparse._ActionsContainer, name: str, **options: Any) -> None:
    """Adds --max-size, and also --max_size, which the help leaves out."""
    group.add_argument(f"--{name}", **options)
    if "-" in name:
        group.add_argument(f"--{name.replace('-', '_')}", **{**options, "help": argparse.SUPPRESS})


def read_flags(args: argparse.Namespace, kind: Any, prefix: str = "") -> dict[str, Any]:
    """Arguments for the settings class, from the flags that were given, or else from the variables."""
    given = {}
    for flag in _flags_of(kind):
        name = prefix + flag.name
        if (value := getattr(args, name)) is not None:
            given[flag.name] = tuple(value) if flag.parse is words else value
        elif text := os.environ.get(variable(name), "").strip():
            given[flag.name] = _parse(flag, text, f"{variable(name)} is {quoted(text)}")
    return _as_arguments(given, kind)


def pop_keywords(keywords: dict[str, Any], kind: Any, prefix: str = "") -> dict[str, Any]:
    """Arguments for the settings class, removed from `keywords` and checked in the same way as flags."""
    given = {}
    for flag in _flags_of(kind):
        if (value := keywords.pop(prefix + flag.name, None)) is not None:
            text = _text(value, " " if flag.parse is words else ",")
            given[flag.name] = _parse(flag, text, f"{prefix}{flag.name} is {value!r}")
    return _as_arguments(given, kind)


def to_flags(settings: Any) -> list[str]:
    """The command-line flags that give these settings."""
    values = vars(settings) | dict(getattr(settings, "family_flags", {}))
    return [
        flag.option if flag.parse is switch else f"{flag.option}={_text(value)}"
        for flag in _flags_of(type(settings))
        if (value := values.get(flag.name, flag.default)) != flag.default
    ]


def from_flags(flags: Sequence[str], kind: type[S]) -> S:
    """The inverse of `to_flags`."""
    parts = (flag.removeprefix("--").partition("=") for flag in flags)
    keywords = {name.replace("-", "_"): text if has_value else "true" for name, has_value, text in parts}
    return kind(**pop_keywords(keywords, kind))


def variable(name: str) -> str:
    return f"TUTTI_{name.upper()}"


def _flags_of(kind: Any) -> list[Flag[Any]]:
    return declared_flags(kind) + (families.installed().flags() if issubclass(kind, ModelSettings) else [])


def _as_arguments(given: dict[str, Any], kind: Any) -> dict[str, Any]:
    """Values that have no field of their own go in `family_flags`."""
    names = {field.name for field in dataclasses.fields(kind)}
    others = {name: value for name, value in given.items() if name not in names}
    arguments = {name: value for name, value in given.items() if name in names}
    return arguments | {"family_flags": others} if others else arguments


def _parse(flag: Flag[S], text: str, source: str) -> S:
    try:
        return flag.parse(text)
    except ValueError as error:
        raise SetupError(f"{source}: {error}.") from error


def _text(value: object, separator: str = ",") -> str:
    if isinstance(value, dict):
        return json.dumps(value, default=str)
    return separator.join(map(str, value)) if isinstance(value, list | tuple) else str(value)


def explained(parse: Callable[[str], S]) -> Callable[[str], S]:
    """Wraps a parser so that argparse shows its error message."""

    def parse_flag(text: str) -> S:
        try:
            return parse(text)
        except ValueError as error:
            raise argparse.ArgumentTypeError(f"{error}, but is {quoted(text)}") from error

    return parse_flag
