"""Drafts by prompt lookup: finds the last few tokens earlier in the sequence, and copies what followed."""

import sys

from tutti.speculative_config import SpeculativeConfig
from tutti_runtime.engine.request import AnyRequest
from tutti_runtime.engine.speculation.drafter import MIN_CHANCE, Wanted

_MEDIA = chr(sys.maxunicode)
_LONG_MATCH, _EDIT_TOKENS = 4, 8
_FIRST_ODDS = 0.5
# How far a token that is a complete surprise moves the odds.
_LEARNING_FACTOR = 1.6


class _History:
    """One request's tokens, as a character each: a string is searched in microseconds, with no index."""

    def __init__(self, shortest: int, longest: int) -> None:
        self._shortest, self._longest = shortest, longest
        self._text = self.guess = ""
        # Where `guess` was found, and how many tokens before it matched.
        self._found_at = self._matched = 0
        # Where the last long match ended. After an edit, a copy goes on from about there.
        self._copied_to = 0
        # The odds that a match goes on for one more token are this times its length.
        self._odds = _FIRST_ODDS

    def catch_up(self, keys: list[int]) -> None:
        """Scores the last guess, even if it was not drafted. So lookup comes back once it would pay."""
        new = "".join([_MEDIA if key < 0 else chr(key) for key in keys[len(self._text) :]])
        self._text += new
        for length, (guessed, token) in enumerate(zip(self.guess, new, strict=False), self._matched):
            self._odds *= _LEARNING_FACTOR ** ((guessed == token) - self._rate(length))
            if guessed != token:
                break
            if length >= _LONG_MATCH:
                self._copied_to = self._found_at + length - self._matched + 1

    def look_up(self, limit: int) -> None:
        """Of the longest matches, follows the one that resumes a copy, or else the latest."""
        text, self.guess, end = self._text, "", -1
        for length in range(self._shortest, self._longest + 1):
            if (start := text.rfind(text[-length:], 0, end)) < 0:
                break
            self._matched, end = length, start + length
        if end >= 0:
            near = max(self._copied_to - self._matched, 0), min(self._copied_to + _EDIT_TOKENS, end)
            if self._copied_to and (start := text.find(text[-self._matched :], *near)) >= 0:
                end = start + self._matched
            self._found_at = end
            # A match close to the end is a short cycle, which would go on.
            self.guess = (text[end : end + limit] * limit)[:limit].partition(_MEDIA)[0]

    def chances(self) -> list[float]:
        found, chance = [], 1.0
        for length in range(self._matched, self._matched + len(self.guess)):
            if (chance := chance * self._rate(length)) < MIN_CHANCE:
                break
            found.append(chance)
        return found

    def _rate(self, length: int) -> float:
        odds = self._odds * min(length, self._longest)
        return odds / (1 + odds)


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
