"""Formats text and tables for a terminal."""

import re
import sys
from collections.abc import Mapping, Sequence
from typing import Any

# Control characters, and the Unicode marks that change text direction.
_CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def harmless(text: str) -> str:
    """Escapes control characters, since a prompt can make a model write terminal commands."""
    return _CONTROLS.sub(lambda found: ascii(found[0])[1:-1], text.replace("\r", ""))


class StatusLine:
    """A line on stderr that each `draw` replaces, if that is a terminal."""

    def __init__(self) -> None:
        self._text = ""
        self._states_said: set[str] = set()

    def draw(self, text: str) -> None:
        if text != self._text and sys.stderr.isatty():
            print(f"\r\x1b[K{text}", end="", file=sys.stderr, flush=True)
        self._text = text

    def loading(self, loading: Mapping[str, Any]) -> None:
        """Shows the `loading` object of a stream. Without a terminal, each state gets one line."""
        state, done, total = loading["state"], loading["downloaded_bytes"], loading["total_bytes"]
        text = harmless(f"{state.capitalize()} {loading['model']}")
        text += f": {done / 1e6:,.0f} of {total / 1e6:,.0f} MB" if total >= 1e6 else ""
        self.draw(text)
        if not sys.stderr.isatty() and state not in self._states_said:
            self._states_said.add(state)
            self.say(text)

    def say(self, line: str) -> None:
        self.close()
        print(line, file=sys.stderr)

    def close(self) -> None:
        self.draw("")


def milliseconds(seconds: float | None) -> str:
    return "-" if seconds is None else f"{seconds * 1000:,.1f} ms"


def table(rows: Sequence[Sequence[str]]) -> str:
    first, *others = (max(map(len, column)) for column in zip(*rows, strict=True))
    lines = ("  ".join([row[0].ljust(first), *map(str.rjust, row[1:], others)]) for row in rows)
    return harmless("\n".join(lines))
