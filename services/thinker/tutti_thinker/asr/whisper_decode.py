"""The decode loop for one encoded window."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.random import Generator
from numpy.typing import NDArray
from torch import Tensor

from tutti_runtime.media.audio import Samples
from tutti_runtime.media.cancel import Cancelled, never, stop_if
from tutti_thinker.asr.pauses import loud_span
from tutti_thinker.asr.whisper_model import WhisperModel
from tutti_thinker.asr.whisper_tokenizer import SECONDS_PER_TIMESTAMP, WhisperTokenizer
from tutti_thinker.media import SAMPLE_RATE

Logits = NDArray[np.float32]

# The most that speech needs, in the scripts that take several tokens for one letter.
_TOKENS_PER_SECOND = 30
_SPARE_TOKENS = 16
# Whisper rounds its times, so each may be up to a second late.
_LATE_TIMESTAMPS = 51


@dataclass(frozen=True)
class DecodingOptions:
    # Empty means that it is detected.
    language: str = ""
    prompt_tokens: Sequence[int] = ()
    timestamps: bool = False
    temperature: float = 0.0
    cancelled: Cancelled = never


@dataclass(frozen=True)
class DecodingResult:
    """One attempt to transcribe a window."""

    language: str
    tokens: list[int]
    avg_logprob: float
    # True if it ended with the end token, and not at a limit.
    ended: bool


class Window:
    """Up to 30 s of audio. Language detection and every decoding attempt share one encoder pass."""

    def __init__(
        self,
        model: WhisperModel,
        tokenizer: WhisperTokenizer,
        features: Tensor,
        audio: Samples,
        options: DecodingOptions,
    ) -> None:
        self._decoder = model.decoder
        self._tokenizer = tokenizer
        self._seconds = len(audio) / SAMPLE_RATE
        self._onset = loud_span(audio)[0] / SAMPLE_RATE
        self._options = options
        stop_if(options.cancelled)
        self._state = model.decoder.start(model.encoder(features))
        start_logits = self._feed([tokenizer.start])
        self.no_speech_prob = float(np.exp(_logprobs(start_logits)[tokenizer.no_speech]))
        self.language, self.language_prob = self._detect_language(start_logits)

    def decode(self, temperature: float, rng: Generator, *, stop_at_repeat: bool = False) -> DecodingResult:
        tokenizer = self._tokenizer
        logits = self._prefill()
        room = self._decoder.max_tokens - self._state.length
        limit = min(room, _SPARE_TOKENS + int(self._seconds * _TOKENS_PER_SECOND))
        tokens: list[int] = []
        total = 0.0
        while True:
            self._suppress(logits, tokens)
            noisy = logits + temperature * rng.gumbel(size=len(logits)) if temperature else logits
            token = int(noisy.argmax())
            total += float(_logprobs(logits)[token])
            if token == tokenizer.end:
                return DecodingResult(self.language, tokens, total / (len(tokens) + 1), ended=True)
            tokens.append(token)
            if len(tokens) >= limit or (stop_at_repeat and repeating_tail(tokenizer.text_tokens(tokens))):
                return DecodingResult(self.language, tokens, total / len(tokens), ended=False)
            logits = self._feed([token])

    def _detect_language(self, start_logits: Logits) -> tuple[str, float]:
        if self._options.language or not self._tokenizer.multilingual:
            return self._options.language or "en", 1.0
        languages = self._tokenizer.languages
        probs = np.exp(_logprobs(start_logits[list(languages.values())]))
        return list(languages)[probs.argmax()], float(probs.max())

    def _prefill(self) -> Logits:
        prompt, tokenizer = self._options.prompt_tokens, self._tokenizer
        tokens = [*prompt, tokenizer.start, *tokenizer.task_tokens(self.language, self._options.timestamps)]
        # With no prompt before it, the start token that detection fed is still in the cache.
        self._state.length = 0 if prompt or len(tokens) == 1 else 1
        return self._feed(tokens[self._state.length :])

    def _feed(self, tokens: list[int]) -> Logits:
        stop_if(self._options.cancelled)
        return self._decoder.feed(self._state, tokens).numpy()

    def _suppress(self, logits: Logits, tokens: list[int]) -> None:
        tokenizer = self._tokenizer
        logits[tokenizer.suppress_tokens] = -np.inf
        if not tokens:
            logits[tokenizer.begin_suppress_tokens] = -np.inf
        if self._options.timestamps:
            self._keep_timestamps_in_order(logits, tokens)
        else:
            logits[tokenizer.first_timestamp :] = -np.inf

    def _keep_timestamps_in_order(self, logits: Logits, tokens: list[int]) -> None:
        """Each segment is a timestamp, some text and a later timestamp."""
        first, end = self._tokenizer.first_timestamp, self._tokenizer.end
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
        # The probability that a segment ends here is spread over many neighbouring times.
        if float(torch.from_numpy(stamps).logsumexp(0)) > logits[:first].max():
            logits[:first] = -np.inf


def repeating_tail(tokens: list[int]) -> int:
    """How many tokens at the end only repeat what came just before: a phrase once, or a word three times."""
    for period in range(1, len(tokens) // 2 + 1):
        run = 0
        while run + period < len(tokens) and tokens[-1 - run] == tokens[-1 - run - period]:
            run += 1
        if run >= (period if period > 2 else 3 * period):
            return run
    return 0


def _logprobs(logits: Logits) -> Logits:
    return torch.from_numpy(logits).log_softmax(0).numpy()
