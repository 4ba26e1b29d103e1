"""`tutti doctor` prints plain text, to be pasted into a bug report."""

import textwrap
from collections.abc import Sequence

from tutti.cli.terminal import harmless

_WIDTH = 100


def section(title: str, table: Sequence[Sequence[str]]) -> None:
    say(title)
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    for *first, last in table:
        lead = "  " + "".join(cell.ljust(width + 2) for cell, width in zip(first, widths, strict=False))
        _print(lead, last)
    say("")


def say(text: str, indent: int = 0, wraps: bool = True) -> None:
    for line in text.split("\n"):
        if wraps:
            _print(" " * indent, line)
        else:
            print(harmless(" " * indent + line), flush=True)


def _print(lead: str, text: str) -> None:
    """Flags and paths are never broken across lines, so they can be copied."""
    lines = textwrap.wrap(text, max(40, _WIDTH - len(lead)), break_long_words=False, break_on_hyphens=False)
    print(harmless(lead + ("\n" + " " * len(lead)).join(lines)), flush=True)
