"""Errors and warnings name a prompt's parts as chat completions do. Other routes have other names."""

import contextlib
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from tutti.errors import TuttiError
from tutti.v1.stage_pb2 import Notice

_PATH = re.compile(r"^(messages|token_ids)(\[\d+\](\.\w+\[\d+\](\.function)?)?)?(?!\w)")


@dataclass(frozen=True)
class PromptPaths:
    # The request's field that holds the prompt.
    whole: str
    # By a path such as messages[1].content[0]: the same part's path in the request.
    parts: Mapping[str, str] = field(default_factory=dict)

    def notice(self, notice: Notice) -> Notice:
        return Notice(code=notice.code, message=self._renamed(notice.message))

    @contextlib.contextmanager
    def in_errors(self) -> Iterator[None]:
        try:
            yield
        except TuttiError as error:
            error.message = self._renamed(error.message)
            error.param = error.param and self._renamed(error.param)
            raise

    def _renamed(self, text: str) -> str:
        return _PATH.sub(lambda path: self.parts.get(path[0], self.whole), text)
