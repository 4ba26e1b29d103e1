"""Token by token, a number may come out in pieces, as "5-00", though Whisper finds "500" likelier."""

import math
import re
from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate

from tutti_thinker.asr.model.tokenizer import WhisperTokenizer
from tutti_thinker.asr.window import DecodingResult, Window

_SPLIT_NUMBER = re.compile(r" \d+(?:(?:-|, ?|\.)\d+)+", re.ASCII)
# So many tokens after a number are scored with it.
_FOLLOWING = 3
# In log probability. A true "28.8" leads "288" by about 10, and the spellings of "600" are within 1.
_MIN_LEAD_OF_PIECES = 0.5


def with_whole_numbers(
    result: DecodingResult, window: Window, tokenizer: WhisperTokenizer, context: Sequence[int]
) -> DecodingResult:
    """Joins each number that is as likely whole. Only the likelihood tells "6.00" from a decimal."""
    for begin, end, digits in reversed(_split_numbers(result.tokens, tokenizer)):
        before, after, whole = result.tokens[:begin], result.tokens[end:], tokenizer.text_tokens(digits)
        split = window.logprobs_of(result.tokens[begin : end + _FOLLOWING], before, context)
        joined = window.logprobs_of(whole + after[:_FOLLOWING], before, context)
        # The pieces have no score if they and the context pass the model's limit.
        if sum(joined) + _MIN_LEAD_OF_PIECES > sum(split) > -math.inf:
            logprobs = *result.logprobs[:begin], *joined[: len(whole)], *result.logprobs[end:]
            result = replace(result, tokens=before + whole + after, logprobs=logprobs)
    return result


def _split_numbers(tokens: Sequence[int], tokenizer: WhisperTokenizer) -> list[tuple[int, int, str]]:
    """Where the tokens of each begin and end, and its digits."""
    texts = [tokenizer.text([token]) for token in tokens]
    token_at = {offset: n for n, offset in enumerate(accumulate(map(len, texts), initial=0))}
    # A token with a part of a character has no text. So a number's tokens begin after it, and end before it.
    end_at = {offset: n for n, offset in enumerate(accumulate(map(len, texts)), 1) if texts[n - 1]}
    return [
        (token_at[found.start()], end_at[found.end()], re.sub(r"\D", "", found[0]))
        for found in _SPLIT_NUMBER.finditer("".join(texts))
        if found.start() in token_at and found.end() in end_at
        if all(texts[token_at[found.start()] : end_at[found.end()]])
    ]
