"""The decode loops for one encoded window.

Whisper's timestamp tokens are never asked for. They are often wrong after a silence, and the model then
skips or repeats the speech that they misplace. Times come from its cross-attention (alignment.py).
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.random import Generator
from numpy.typing import NDArray
from torch import Tensor

from tutti_runtime.media.cancel import Cancelled, never, stop_if
from tutti_thinker.asr.whisper_model import DecoderState, WhisperModel
from tutti_thinker.asr.whisper_tokenizer import WhisperTokenizer

Logits = NDArray[np.float32]

# The encoder's output has this many frames a second.
FRAME_RATE = 50
# The most that speech needs, in the scripts that take several tokens for one letter.
_TOKENS_PER_SECOND = 30
_SPARE_TOKENS = 16
_BEAMS = 5
# How many tokens of a draft one pass checks. It reads the weights once, as a pass over one token does.
_DRAFT_TOKENS = 15
# How much of the previous window's text a beam search may read.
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
        encoded = model.encoder(features, options.cancelled)
        self._encoded = encoded[round(lead_seconds * FRAME_RATE) :]
        self._limit = _SPARE_TOKENS + int(seconds * _TOKENS_PER_SECOND)
        before = max(len(options.prompt_tokens), 2 * CONTEXT_TOKENS)
        room = min(self._decoder.max_tokens, before + _SPARE_TOKENS + self._limit)
        self._state = model.decoder.start(encoded, room, options.cancelled)
        start_logits = self._feed(self._state, [tokenizer.start])
        self._was_prompted = False
        self.draft = options.draft
        self.no_speech_prob = float(np.exp(_logprobs(start_logits)[tokenizer.no_speech]))
        self.languages = self._language_probs(start_logits)
        # What the window is decoded as. A caller that knows better may set it.
        self.language = likeliest(self.languages)

    def languages_between(self, start: float, end: float) -> dict[str, float]:
        """Each language's probability if the decoder hears only these seconds. It needs no encoder pass."""
        # Without some of the silence that follows the audio, its answer is close to random.
        silence = self._encoded[int((self._seconds + 0.2) * FRAME_RATE) :][: 2 * FRAME_RATE]
        part = torch.cat([self._encoded[int(start * FRAME_RATE) : int(end * FRAME_RATE)], silence])
        state = self._decoder.start(part, 1, self._options.cancelled)
        return self._language_probs(self._feed(state, [self._tokenizer.start]))

    def decode(
        self, temperature: float, rng: Generator, give_up: Callable[[DecodingResult], bool] = lambda _: False
    ) -> DecodingResult:
        """Takes the likeliest token at each step, or samples one. `give_up` may leave it unfinished."""
        opening, limit = self._rewind()
        guess = list(self.draft[: min(_DRAFT_TOKENS, limit)])
        rows, result = self._feed_guess(opening, guess), DecodingResult(temperature=temperature)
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
                self._state.length -= len(guess)
                guess = _continuation(self.draft, result.tokens)[: limit - len(result.tokens)]
                rows = self._feed_guess([token], guess)

    def beam_search(self, context: Sequence[int] = ()) -> DecodingResult:
        """Of the first texts that end, the one with the best average log probability.

        `context` is the prompt, unless the request has its own.
        """
        opening, limit = self._rewind(context)
        logits = self._feed(self._state, opening)[None]
        state = self._state.branched(_BEAMS)
        beams, ended = [DecodingResult()], list[DecodingResult]()
        for position in range(limit):
            beams, parents = self._grow(beams, self._allowed(logits, is_first=not position), ended)
            if len(ended) >= _BEAMS:
                break
            stop_if(self._options.cancelled)
            state.follow(parents)
            logits = self._decoder.step(state, [beam.tokens[-1] for beam in beams]).numpy()
        return max(ended or beams, key=lambda result: result.avg_logprob)

    def attention(self, tokens: Sequence[int]) -> Tensor:
        """The alignment heads' weights as each token, then the end, is chosen: [heads, tokens, frames]."""
        opening = self._opening(prompt=())
        stop_if(self._options.cancelled)
        self._state.length = 0
        heard = self._encoded[: max(1, round(self._seconds * FRAME_RATE))]
        weights = self._decoder.attention(
            self._state, [*opening, *tokens], heard, self._tokenizer.alignment_heads
        )
        return weights[:, len(opening) - 1 :]

    def _grow(
        self, beams: list[DecodingResult], logprobs: Logits, ended: list[DecodingResult]
    ) -> tuple[list[DecodingResult], list[int]]:
        """The best beams that are one token longer, and the parent of each. Any that end join `ended`."""
        totals = torch.from_numpy(logprobs) + torch.tensor([[sum(beam.logprobs)] for beam in beams])
        grown, parents = list[DecodingResult](), []
        for index in totals.flatten().topk(2 * _BEAMS).indices.tolist():
            parent, token = divmod(index, logprobs.shape[1])
            if token == self._tokenizer.end:
                ended.append(beams[parent].extended(float(logprobs[parent, token])))
                continue
            grown.append(beams[parent].extended(float(logprobs[parent, token]), token))
            parents.append(parent)
            if len(grown) == _BEAMS:
                break
        return grown, parents

    def _language_probs(self, start_logits: Logits) -> dict[str, float]:
        if self._options.language or not self._tokenizer.multilingual:
            return {self._options.language or "en": 1.0}
        languages = self._tokenizer.languages
        probs = np.exp(_logprobs(start_logits[list(languages.values())]))
        return dict(zip(languages, probs.tolist(), strict=True))

    def _opening(self, prompt: Sequence[int]) -> list[int]:
        tokenizer = self._tokenizer
        return [*prompt, tokenizer.start, *tokenizer.task_tokens(self.language, self._options.translate)]

    def _rewind(self, context: Sequence[int] = ()) -> tuple[list[int], int]:
        """Forgets the text. Gives the tokens to feed before a new one, and the most that it may have."""
        prompt = self._options.prompt_tokens or context
        # With no prompt before it, the start token that detection fed is still in the cache.
        self._was_prompted |= bool(prompt)
        self._state.length = 0 if self._was_prompted else 1
        opening = self._opening(prompt)
        return opening[self._state.length :], min(self._limit, self._decoder.max_tokens - len(opening))

    def _feed_guess(self, known: list[int], guess: list[int]) -> Logits:
        """The logits after the known tokens, and after each that is guessed."""
        stop_if(self._options.cancelled)
        return self._decoder.feed_each(self._state, known + guess, 1 + len(guess)).numpy()

    def _feed(self, state: DecoderState, tokens: list[int]) -> Logits:
        stop_if(self._options.cancelled)
        return self._decoder.feed(state, tokens).numpy()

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
    return torch.from_numpy(logits).log_softmax(-1).numpy()
