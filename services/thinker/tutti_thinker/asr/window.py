"""The decode loops for one encoded window.

Whisper's timestamp tokens are never asked for. They are often wrong after a silence, and the model then
skips or repeats the speech that they misplace. Times come from its cross-attention (alignment.py).
"""

import math
from collections.abc import Callable, Sequence
from collections.abc import Generator as Coroutine
from dataclasses import dataclass

import numpy as np
import torch
from numpy.random import Generator
from numpy.typing import NDArray
from torch import Tensor

from tutti_runtime.media.cancel import Cancelled, never, stop_if
from tutti_thinker.asr.model.decoder import DecoderState, Feed
from tutti_thinker.asr.model.network import WhisperModel
from tutti_thinker.asr.model.tokenizer import WhisperTokenizer

Logits = NDArray[np.float32]

# The encoder's output has this many frames a second.
FRAME_RATE = 50
# The most that speech needs, in the scripts that take several tokens for one letter.
_TOKENS_PER_SECOND = 30
_SPARE_TOKENS = 16
_BEAMS = 5
# A beam is dropped when its log probability is this far below that of the best.
_BEAM_MARGIN = 6.0
# How many tokens of a draft one pass checks. It reads the weights once, as a pass over one token does.
_DRAFT_TOKENS = 15
# How much of the previous window's text may be read as context.
CONTEXT_TOKENS = 64


@dataclass(frozen=True)
class DecodingOptions:
    # Empty means that it is detected.
    language: str = ""
    prompt_tokens: Sequence[int] = ()
    translate: bool = False
    temperature: float = 0.0
    cancelled: Cancelled = never
    # A guess at the tokens, for speculative decoding. It saves time, and does not change the result.
    draft: Sequence[int] = ()


@dataclass(frozen=True)
class DecodingResult:
    """One attempt to transcribe a window."""

    tokens: tuple[int, ...] = ()
    # One for each token, and one for the end token if it `ended`.
    logprobs: tuple[float, ...] = ()
    temperature: float = 0.0

    @property
    def ended(self) -> bool:
        """True if it ended with the end token, and not at a limit."""
        return len(self.logprobs) > len(self.tokens)

    @property
    def avg_logprob(self) -> float:
        return sum(self.logprobs) / len(self.logprobs)

    def extended(self, logprob: float, *token: int) -> "DecodingResult":
        """With one more token, or without one, ended."""
        return DecodingResult(self.tokens + token, (*self.logprobs, logprob), self.temperature)

    def shortened(self, count: int) -> "DecodingResult":
        """Without the last `count` tokens."""
        kept = len(self.tokens) - count
        return DecodingResult(self.tokens[:kept], self.logprobs[:kept], self.temperature) if count else self


# A decode loop, which yields what to feed and is sent the logits. So several can share each step.
Attempt = Coroutine[Feed, Logits, DecodingResult]
GiveUp = Callable[[DecodingResult], bool]


class Window:
    """Up to 30 s of audio. Language detection, all decoding and alignment share one encoder pass."""

    def __init__(
        self,
        model: WhisperModel,
        tokenizer: WhisperTokenizer,
        features: Tensor,
        seconds: float,
        options: DecodingOptions,
        lead_seconds: float = 0.0,
    ) -> None:
        """The features hold `lead_seconds` of silence, and then `seconds` of audio, where all times start."""
        self._decoder = model.decoder
        self._tokenizer = tokenizer
        self._seconds = seconds
        self._options = options
        stop_if(options.cancelled)
        rows = model.encoder.condensed(features)
        self.is_condensed = rows is not None
        self._encoded = model.encoder(features, options.cancelled, rows)
        self._counts = rows.counts if rows else torch.ones(len(self._encoded), dtype=torch.long)
        self._lead = round(lead_seconds * FRAME_RATE)
        self._limit = _SPARE_TOKENS + int(seconds * _TOKENS_PER_SECOND)
        counts, heads = rows.counts if rows else None, tokenizer.alignment_heads
        self._state = model.decoder.start(self._encoded, 0, options.cancelled, counts, heads)
        # The tokens in the state's cache.
        self._cached = [tokenizer.start]
        start_logits = self._feed(self._state, self._cached)
        self.draft = options.draft
        self.no_speech_prob = float(np.exp(_logprobs(start_logits)[tokenizer.no_speech]))
        self.languages = self._language_probs(start_logits)
        # What the window is decoded as. A caller that knows better may set it.
        self.language = likeliest(self.languages)

    def languages_between(self, start: float, end: float) -> dict[str, float]:
        """Each language's probability if the decoder hears only these seconds. It needs no encoder pass."""
        # Without the silence that follows the audio, its answer is close to random.
        counts = self._counts.clone()
        counts[: self._row_at(self._seconds + 0.2)] = 0
        counts[self._row_at(start) : self._row_at(end)] = 1
        return self._language_probs(self._feed(self._state.hearing(counts), [self._tokenizer.start]))

    def decode(self, temperature: float, rng: Generator, give_up: GiveUp = lambda _: False) -> DecodingResult:
        """Takes the likeliest token at each step, or samples one. `give_up` may leave it unfinished."""
        return self.decode_together([self.attempt(temperature, rng, give_up)])[0]

    def decode_together(self, attempts: Sequence[Attempt]) -> list[DecodingResult]:
        """Attempts at this window and at others. They share the reading of the weights."""
        feeds, results = {attempt: next(attempt) for attempt in attempts}, dict[Attempt, DecodingResult]()
        while feeds:
            stop_if(self._options.cancelled)
            for attempt, logits in zip([*feeds], self._decoder.feed_together([*feeds.values()]), strict=True):
                try:
                    feeds[attempt] = attempt.send(logits.numpy())
                except StopIteration as finished:
                    results[attempt] = finished.value
                    del feeds[attempt]
        return [results[attempt] for attempt in attempts]

    def attempt(self, temperature: float, rng: Generator, give_up: GiveUp) -> Attempt:
        """`decode`, for `decode_together`."""
        opening = self._opening(self._options.prompt_tokens)
        limit, result = self._limit_after(opening), DecodingResult(temperature=temperature)
        guess = list(self.draft[: min(_DRAFT_TOKENS, limit)])
        rows = yield self._feed_for([*opening, *guess], 1 + len(guess))
        while True:
            logprobs = self._allowed(rows[0], is_first=not result.tokens)
            noisy = logprobs + temperature * rng.gumbel(size=len(logprobs)) if temperature else logprobs
            token = int(noisy.argmax())
            if token == self._tokenizer.end:
                return result.extended(float(logprobs[token]))
            result = result.extended(float(logprobs[token]), token)
            if len(result.tokens) >= limit or give_up(result):
                return result
            if guess[:1] == [token]:
                rows, guess = rows[1:], guess[1:]
            else:
                guess = _continuation(self.draft, result.tokens)[: limit - len(result.tokens)]
                rows = yield self._feed_for([*opening, *result.tokens, *guess], 1 + len(guess))

    def beam_search(self, context: Sequence[int] = ()) -> DecodingResult:
        """Of the first texts that end, the one with the best average log probability.

        `context` is the prompt, unless the request has its own.
        """
        opening = self._opening(self._options.prompt_tokens or context)
        logits = self._feed(self._state, self._feed_for(opening, 1).tokens)[None]
        state = self._state.branched(_BEAMS)
        beams, ended = [DecodingResult()], list[DecodingResult]()
        for position in range(self._limit_after(opening)):
            beams, parents = self._grow(beams, self._allowed(logits, is_first=not position), ended)
            if len(ended) >= _BEAMS or not beams:
                break
            stop_if(self._options.cancelled)
            state.follow(parents)
            logits = self._decoder.step(state, [beam.tokens[-1] for beam in beams]).numpy()
        return max(ended or beams, key=lambda result: result.avg_logprob)

    def logprobs_of(self, tokens: Sequence[int], after: Sequence[int], context: Sequence[int]) -> list[float]:
        """Of each token, if they follow that text. `context` is as for `beam_search`."""
        opening = self._opening(self._options.prompt_tokens or context)
        text = [*after, *tokens[:-1]]
        if len(opening) + len(text) > self._decoder.max_tokens:
            return [-math.inf] * len(tokens)
        stop_if(self._options.cancelled)
        [logits] = self._decoder.feed_together([self._feed_for(opening + text, len(tokens))])
        rows = self._allowed(logits.numpy(), is_first=False)
        return [float(row[token]) for row, token in zip(rows, tokens, strict=True)]

    def attention(self, tokens: Sequence[int]) -> Tensor:
        """The alignment heads' weights as each token, then the end, is chosen: [heads, tokens, frames].

        After a greedy pass with no prompt, the cache already holds all that they need.
        """
        opening = self._opening(prompt=())
        stop_if(self._options.cancelled)
        missing = list(self._feed_for([*opening, *tokens], 0).tokens)
        heard = self._encoded[: self._lead + max(1, round(self._seconds * FRAME_RATE))]
        heads = self._tokenizer.alignment_heads
        weights = self._decoder.attention(self._state, missing, heard, heads, self._state.length)
        weights = weights[:, len(opening) - 1 :, self._lead :]
        return weights / weights.sum(-1, keepdim=True).clamp(min=1e-30) if self._lead else weights

    def _grow(
        self, beams: list[DecodingResult], logprobs: Logits, ended: list[DecodingResult]
    ) -> tuple[list[DecodingResult], list[int]]:
        """The best beams that are one token longer, and the parent of each. Any that end join `ended`."""
        totals = (logprobs + np.array([[sum(beam.logprobs)] for beam in beams], np.float32)).ravel()
        near = np.flatnonzero(~(totals < totals.max() - _BEAM_MARGIN))
        grown, parents = list[DecodingResult](), []
        for index in near[np.argsort(-totals[near], kind="stable")[: 2 * _BEAMS]].tolist():
            parent, token = divmod(index, logprobs.shape[1])
            if token == self._tokenizer.end:
                ended.append(beams[parent].extended(float(logprobs[parent, token])))
                continue
            grown.append(beams[parent].extended(float(logprobs[parent, token]), token))
            parents.append(parent)
            if len(grown) == _BEAMS:
                break
        return grown, parents

    def _row_at(self, seconds: float) -> int:
        return self._lead + int(seconds * FRAME_RATE)

    def _language_probs(self, start_logits: Logits) -> dict[str, float]:
        if self._options.language or not self._tokenizer.multilingual:
            return {self._options.language or "en": 1.0}
        languages = self._tokenizer.languages
        probs = np.exp(_logprobs(start_logits[list(languages.values())]))
        return dict(zip(languages, probs.tolist(), strict=True))

    def _opening(self, prompt: Sequence[int]) -> list[int]:
        tokenizer = self._tokenizer
        return [*prompt, tokenizer.start, *tokenizer.task_tokens(self.language, self._options.translate)]

    def _limit_after(self, opening: list[int]) -> int:
        return min(self._limit, self._decoder.max_tokens - len(opening))

    def _feed_for(self, tokens: list[int], wanted: int) -> Feed:
        """What makes `tokens` the state's text. The cache keeps their start, if it has it."""
        shared, most = 0, min(len(self._cached), len(tokens) - wanted)
        while shared < most and self._cached[shared] == tokens[shared]:
            shared += 1
        self._state.length, self._cached = shared, tokens
        return Feed(self._state, tokens[shared:], wanted)

    def _feed(self, state: DecoderState, tokens: Sequence[int]) -> Logits:
        stop_if(self._options.cancelled)
        return self._decoder.feed_together([Feed(state, tokens)])[0][0].numpy()

    def _allowed(self, logits: Logits, is_first: bool) -> Logits:
        """The log probabilities of the tokens that may come next."""
        tokenizer = self._tokenizer
        logits[..., tokenizer.suppress_tokens] = logits[..., tokenizer.end + 1 :] = -np.inf
        if is_first:
            logits[..., tokenizer.begin_suppress_tokens] = -np.inf
        return _logprobs(logits)


def likeliest(languages: dict[str, float]) -> str:
    return max(languages, key=languages.__getitem__)


def repeating_tail(tokens: Sequence[int]) -> int:
    """How many tokens at the end only repeat what came just before: a phrase once, or a word three times."""
    for period in range(1, len(tokens) // 2 + 1):
        run = 0
        while run + period < len(tokens) and tokens[-1 - run] == tokens[-1 - run - period]:
            run += 1
        if run >= (period if period > 2 else 3 * period):
            return run
    return 0


def _continuation(draft: Sequence[int], tokens: Sequence[int]) -> list[int]:
    """What follows the last of `tokens` in the draft, where that is nearest to its own place."""
    places = [at for at, token in enumerate(draft, 1) if token == tokens[-1]]
    start = min(places, key=lambda at: abs(at - len(tokens)), default=len(draft))
    return list(draft[start : start + _DRAFT_TOKENS])


def _logprobs(logits: Logits) -> Logits:
    """In place. torch would wake its threads for this."""
    logits -= logits.max(-1, keepdims=True)
    logits -= np.log(np.exp(logits).sum(-1, keepdims=True))
    return logits
