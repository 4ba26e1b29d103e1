"""The decode loop for one encoded window."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tutti_runtime.media.audio import Samples
from tutti_runtime.media.cancel import stop_if
from tutti_thinker.asr.pauses import loud_span
from tutti_thinker.asr.whisper_model import WhisperModel
from tutti_thinker.asr.whisper_tokenizer import SECONDS_PER_TIMESTAMP, Vocabulary
from tutti_thinker.media import RATE

Logits = NDArray[np.float32]

# The most that speech needs, in the scripts that take several tokens for one letter.
_TOKENS_PER_SECOND = 30
_SPARE_TOKENS = 16
# Whisper rounds its times, so each may be up to a second late.
_LATE_TIMESTAMPS = 51


@dataclass(frozen=True)
class Task:
    # Empty means that it is detected.
    language: str
    context: list[int]
    timed: bool
    cancelled: Callable[[], bool]


@dataclass(frozen=True)
class Reading:
    """One try at writing a window down."""

    tokens: list[int]
    mean_logprob: float
    # Whether Whisper ended it, and not a limit.
    ended: bool


class Window:
    """A stretch of sound, encoded once. Its language and every reading come from that one pass."""

    def __init__(
        self, model: WhisperModel, vocabulary: Vocabulary, features: Tensor, sound: Samples, task: Task
    ) -> None:
        self._decoder = model.decoder
        self._vocabulary = vocabulary
        self._seconds = len(sound) / RATE
        self._onset = loud_span(sound)[0] / RATE
        self._task = task
        stop_if(self._task.cancelled)
        self._state = model.decoder.start(model.encoder(features))
        opening = self._feed([vocabulary.start])
        self.no_speech = float(np.exp(_logprobs(opening)[vocabulary.no_speech]))
        self.language, self.language_chance = self._detect(opening)

    def read(
        self, temperature: float, draws: np.random.Generator, *, stop_at_repeat: bool = False
    ) -> Reading:
        vocabulary = self._vocabulary
        logits = self._begin()
        room = self._decoder.max_tokens - self._state.length
        limit = min(room, _SPARE_TOKENS + int(self._seconds * _TOKENS_PER_SECOND))
        tokens: list[int] = []
        total = 0.0
        while True:
            self._forbid(logits, tokens)
            noisy = logits + temperature * draws.gumbel(size=len(logits)) if temperature else logits
            token = int(noisy.argmax())
            total += float(_logprobs(logits)[token])
            if token == vocabulary.end:
                return Reading(tokens, total / (len(tokens) + 1), ended=True)
            tokens.append(token)
            if len(tokens) >= limit or (stop_at_repeat and repeating_tail(vocabulary.words(tokens))):
                return Reading(tokens, total / len(tokens), ended=False)
            logits = self._feed([token])

    def _detect(self, opening: Logits) -> tuple[str, float]:
        if self._task.language or not self._vocabulary.multilingual:
            return self._task.language or "en", 1.0
        languages = self._vocabulary.languages
        chances = np.exp(_logprobs(opening[list(languages.values())]))
        return list(languages)[chances.argmax()], float(chances.max())

    def _begin(self) -> Logits:
        context = self._task.context
        tokens = [*context, self._vocabulary.start, *self._vocabulary.task(self.language, self._task.timed)]
        # With no prompt before it, the start token that detection fed is still in the cache.
        self._state.length = 0 if context or len(tokens) == 1 else 1
        return self._feed(tokens[self._state.length :])

    def _feed(self, tokens: list[int]) -> Logits:
        stop_if(self._task.cancelled)
        return self._decoder.feed(self._state, tokens).numpy()

    def _forbid(self, logits: Logits, tokens: list[int]) -> None:
        vocabulary = self._vocabulary
        logits[vocabulary.never] = -np.inf
        if not tokens:
            logits[vocabulary.never_first] = -np.inf
        if self._task.timed:
            self._keep_timestamps_in_order(logits, tokens)
        else:
            logits[vocabulary.first_timestamp :] = -np.inf

    def _keep_timestamps_in_order(self, logits: Logits, tokens: list[int]) -> None:
        """Each segment is a timestamp, some text and a later timestamp."""
        first, end = self._vocabulary.first_timestamp, self._vocabulary.end
        stamps = logits[first:]
        stamps[round(self._seconds / SECONDS_PER_TIMESTAMP) + _LATE_TIMESTAMPS :] = -np.inf
        if not tokens:
            # A late start would let Whisper skip a sentence that it finds hard.
            stamps[round(self._onset / SECONDS_PER_TIMESTAMP) + _LATE_TIMESTAMPS :] = -np.inf
            logits[:first] = -np.inf
            return
        latest = max(tokens) - first
        if tokens[-1] < first:
            stamps[: latest + 1] = -np.inf
        elif len(tokens) > 1 and tokens[-2] < first:  # A segment has closed.
            logits[:end] = stamps[:latest] = -np.inf
        else:
            stamps[:] = -np.inf
        # The chance that a segment ends here is spread over many neighbouring times.
        if float(torch.from_numpy(stamps).logsumexp(0)) > logits[:first].max():
            logits[:first] = -np.inf


def repeating_tail(words: list[int]) -> int:
    """How many tokens at the end only repeat what came just before: a phrase once, or a word three times."""
    for period in range(1, len(words) // 2 + 1):
        run = 0
        while run + period < len(words) and words[-1 - run] == words[-1 - run - period]:
            run += 1
        if run >= (period if period > 2 else 3 * period):
            return run
    return 0


def _logprobs(logits: Logits) -> Logits:
    return torch.from_numpy(logits).log_softmax(0).numpy()
