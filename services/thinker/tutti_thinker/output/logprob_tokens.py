"""Finds the ids of the tokens that a request names by their text, since a client has no tokenizer."""

from tutti.errors import InvalidRequestError, quoted
from tutti.v1.stage_pb2 import Sampling
from tutti_thinker.prompt.tokenizer import ChatTokenizer


def resolve_logprob_tokens(sampling: Sampling, tokenizer: ChatTokenizer) -> None:
    """Moves `logprob_tokens` into `logprob_token_ids`, where each id then stands once."""
    spelled = [token for text in sampling.logprob_tokens for token in _spellings(text, tokenizer)]
    sampling.logprob_token_ids[:] = list(dict.fromkeys([*sampling.logprob_token_ids, *spelled]))
    sampling.ClearField("logprob_tokens")


def _spellings(text: str, tokenizer: ChatTokenizer) -> list[int]:
    """The tokens for "A" and for " A". Which of them a model writes depends on what stands before it."""
    word = text.removeprefix(" ") or text
    # SentencePiece encodes every first word with a space, so only its vocabulary has the bare one.
    found = [*tokenizer.encode_text(word), *tokenizer.encode_text(f" {word}"), tokenizer.find_token(word)]
    wanted = (word.encode(), f" {word}".encode())
    if tokens := [token for token in found if token is not None and tokenizer.token_bytes(token) in wanted]:
        return tokens
    raise InvalidRequestError(
        f"logprob_tokens has {quoted(text)}, which is not one token of this model. Use a shorter word.",
        param="logprob_tokens",
    )
