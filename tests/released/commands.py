"""The commands, their flags, and the names that entry points offer, as plain data."""

import argparse
from importlib.metadata import distribution

from tutti import cli


def commands():
    """For each command, each of its flags with whether it takes a value, and its positional arguments."""
    (group,) = (x for x in cli._parser()._actions if isinstance(x, argparse._SubParsersAction))
    return {name: sorted(_arguments(parser)) for name, parser in group.choices.items()}


def _arguments(parser):
    positionals = [action for action in parser._actions if not action.option_strings]
    for number, action in enumerate(positionals, 1):
        yield f"argument {number}{action.nargs or ''}"
    for action in parser._actions:
        for flag in action.option_strings:
            yield flag if action.nargs == 0 else f"{flag} VALUE"
            yield from (f"{flag} {choice}" for choice in action.choices or ())


def entry_points():
    points = distribution("tutti-omni").entry_points
    return {group: sorted(points.select(group=group).names) for group in sorted(points.groups)}
