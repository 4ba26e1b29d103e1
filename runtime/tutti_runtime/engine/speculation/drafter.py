"""What the engine asks of a source of drafts."""

from collections.abc import Mapping
from typing import Protocol

from tutti_runtime.engine.request import AnyRequest
from tutti_runtime.engine.sample_spec import SampleSpec

# A token that is less likely than this to be reached and accepted is never drafted.
MIN_CHANCE = 0.15

# For each request: how many tokens to draft, and how its next token is sampled.
Wanted = Mapping[AnyRequest, tuple[int, SampleSpec]]


class Drafter(Protocol):
    def chances(self, request: AnyRequest, limit: int) -> list[float]:
        """For up to `limit` tokens, the chance that a draft is right up to and with that token."""

    def draft(self, wanted: Wanted) -> None:
        """Sets each request's `draft`, to at most that many tokens. It follows `chances`."""

    def forget(self, request: AnyRequest) -> None: ...
