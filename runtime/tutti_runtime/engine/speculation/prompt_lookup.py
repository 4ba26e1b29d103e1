"""Drafts by prompt lookup: finds the last few tokens earlier in the sequence, and copies what followed."""

import sys

from tutti.speculative_config import SpeculativeConfig
from tutti_runtime.engine.request import AnyRequest
from tutti_runtime.engine.speculation.drafter import LEARNING_RATE, MIN_CHANCE, Wanted

_MEDIA = chr(sys.maxunicode)


class _History:
    """One request's tokens, as a character each: a string is searched in microseconds, with no index."""

    def __init__(self, shortest: int, longest: int) -> None:
        self._shortest, self._longest = shortest, longest
        self._text = self.guess = ""
        # How many tokens before `guess` matched.
        self._matched = 0
        # By the length of a match, how often the next token matches too. Longer ones begin with more trust.
        self._rates = [length / (length + 2.5) for length in range(longest + 1)]

    def catch_up(self, keys: list[int]) -> None:
        """Scores the last guess, even if it was not drafted. So lookup comes back once it would pay."""
        new = "".join([_MEDIA if key < 0 else chr(key) for key in keys[len(self._text) :]])
        self._text += new
        for length, (guessed, token) in enumerate(zip(self.guess, new, strict=False), self._matched):
            length = min(length, self._longest)
            self._rates[length] += LEARNING_RATE * ((guessed == token) - self._rates[length])
            if guessed != token:
                break

    def look_up(self, limit: int) -> None:
        """Follows the latest of the longest matches."""
        text, self.guess, end = self._text, "", -1
        for length in range(self._shortest, self._longest + 1):
            if (start := text.rfind(text[-length:], 0, end)) < 0:
                break
            self._matched, end = length, start + length
        if end >= 0:
            # A match close to the end is a short cycle, which would go on.
            self.guess = (text[end : end + limit] * limit)[:limit].partition(_MEDIA)[0]

    def chances(self) -> list[float]:
        found, chance = [], 1.0
        for length in range(self._matched, self._matched + len(self.guess)):
            if (chance := chance * self._rates[min(length, self._longest)]) < MIN_CHANCE:
                break
            found.append(chance)
        return found


class PromptLookup:
    def __init__(self, config: SpeculativeConfig) -> None:
        self._window = config.prompt_lookup_min, config.prompt_lookup_max
        self._histories: dict[AnyRequest, _History] = {}

    def chances(self, request: AnyRequest, limit: int) -> list[float]:
        if (history := self._histories.get(request)) is None:
            history = self._histories[request] = _History(*self._window)
        history.catch_up(request.keys)
        history.look_up(limit)
        return history.chances()

    def draft(self, wanted: Wanted) -> None:
        for request, (count, _) in wanted.items():
            request.draft = list(map(ord, self._histories[request].guess[:count]))

    def forget(self, request: AnyRequest) -> None:
        self._histories.pop(request, None)
