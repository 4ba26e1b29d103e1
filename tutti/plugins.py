"""Stages, back ends and model families are found through entry points, so any package can add them."""

import functools
import sys
from importlib.metadata import EntryPoints, entry_points
from typing import Any

from tutti.errors import SetupError, quoted


@functools.cache
def _scan(search_path: tuple[str, ...]) -> dict[str, EntryPoints]:
    """Finding them reads a file of every installed package, and a start asks dozens of times."""
    found = entry_points()
    return {group: found.select(group=group) for group in found.groups if group.startswith("tutti.")}


def _group(name: str) -> EntryPoints:
    return _scan(tuple(sys.path)).get(f"tutti.{name}", EntryPoints())


def names(group: str) -> list[str]:
    return sorted(_group(group).names)


def load(group: str, name: str, what: str) -> Any:
    """The object registered as `name`. `what` is what an error message calls it."""
    points = _group(group)
    if name not in points.names:
        raise SetupError(f"There is no {what} {quoted(name)}. Choose from: {', '.join(names(group))}.")
    try:
        return points[name].load()
    except ImportError as error:
        raise SetupError(
            f"The {what} {name!r} cannot be imported: {error}. Install what it needs."
        ) from error
    except RuntimeError as error:
        # torch imports each vendor's extension as it starts, and wraps any failure in a RuntimeError.
        if "backend extension" not in str(error):
            raise
        raise SetupError(
            f"torch cannot load a device's extension: {error.__cause__}. Install the vendor's software, and "
            "set up this shell for it. For Ascend, source the set_env.sh of CANN and of NNAL."
        ) from error
