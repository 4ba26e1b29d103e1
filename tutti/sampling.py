"""The ranges of sampling parameters, checked the same way at the gateway and at each stage."""

from tutti.errors import InvalidRequestError
from tutti.v1.stage_pb2 import Sampling

MAX_LOGPROBS = 20
# A text names up to two ids, and vLLM takes 128 in all.
MAX_LOGPROB_TOKENS = {"logprob_token_ids": 64, "logprob_tokens": 32}
MAX_BIASED_TOKENS = 1024
MAX_LOGIT_BIAS = 100
MAX_STOP_STRINGS = 64
MAX_STOP_LENGTH = 1000
SLOWEST, FASTEST = 0.25, 4.0

RANGES: dict[str, tuple[float, float]] = {
    "temperature": (0, 2),
    "top_p": (0, 1),
    "min_p": (0, 1),
    "repetition_penalty": (0.01, 10),
    "presence_penalty": (-2, 2),
    "frequency_penalty": (-2, 2),
    "max_tokens": (1, 2**32 - 1),
    "logprobs": (0, MAX_LOGPROBS),
}


def given(sampling: Sampling) -> list[str]:
    """The names of the fields that are set."""
    return [field.name for field, _ in sampling.ListFields()]


def check(sampling: Sampling) -> None:
    for name in given(sampling):
        if name in RANGES:
            _check_range(name, getattr(sampling, name))
    if sampling.HasField("max_tokens") and sampling.min_tokens > sampling.max_tokens:
        raise InvalidRequestError(
            f"min_tokens is {sampling.min_tokens}, above max_tokens ({sampling.max_tokens}). Lower it.",
            param="min_tokens",
        )
    if len(sampling.stop) > MAX_STOP_STRINGS or not all(0 < len(s) <= MAX_STOP_LENGTH for s in sampling.stop):
        raise InvalidRequestError(
            f"stop takes up to {MAX_STOP_STRINGS} strings, each of 1 to {MAX_STOP_LENGTH} characters.",
            param="stop",
        )
    _check_logprob_tokens(sampling)
    _check_logit_bias(sampling)


def _check_logit_bias(sampling: Sampling) -> None:
    if (count := len(sampling.logit_bias)) > MAX_BIASED_TOKENS:
        raise InvalidRequestError(
            f"logit_bias has {count} tokens, and may have {MAX_BIASED_TOKENS}. Name fewer.",
            param="logit_bias",
        )
    for token, bias in sampling.logit_bias.items():
        if not abs(bias) <= MAX_LOGIT_BIAS:
            raise InvalidRequestError(
                f"logit_bias must be from -{MAX_LOGIT_BIAS} to {MAX_LOGIT_BIAS}, but is {bias} for the token "
                f"{token}.",
                param="logit_bias",
            )


def _check_logprob_tokens(sampling: Sampling) -> None:
    for name, most in MAX_LOGPROB_TOKENS.items():
        if (count := len(getattr(sampling, name))) > most:
            raise InvalidRequestError(
                f"{name} has {count} tokens, and may have {most}. Name fewer.", param=name
            )
        if count and not sampling.HasField("logprobs"):
            raise InvalidRequestError(f"{name} needs logprobs. Set that too.", param=name)
    if any(len(text) > MAX_STOP_LENGTH for text in sampling.logprob_tokens):
        raise InvalidRequestError(
            "logprob_tokens has a text that is far longer than a token. Shorten it.", param="logprob_tokens"
        )


def _check_range(name: str, value: float) -> None:
    low, high = RANGES[name]
    if not low <= value <= high:
        raise InvalidRequestError(f"{name} must be from {low} to {high}, but is {value}.", param=name)


def check_speed(speed: float) -> None:
    if not SLOWEST <= speed <= FASTEST:
        raise InvalidRequestError(
            f"speed must be from {SLOWEST} to {FASTEST}, but is {speed}.", param="speed"
        )


def refuse(sampling: Sampling, names: tuple[str, ...], who: str) -> None:
    """Fails if any parameter in `names` is in use, since the stage `who` does not support them."""
    for name in given(sampling):
        if name in names and (name == "logprobs" or getattr(sampling, name)):
            raise InvalidRequestError(
                f"{who} cannot honour {name}. Leave it out of that stage's parameters.",
                param=name,
                code="unsupported_parameter",
            )


def with_defaults(sampling: Sampling, *defaults: Sampling) -> Sampling:
    """`sampling`, with each unset field from the first of `defaults` that has it."""
    merged = Sampling()
    for layer in reversed((sampling, *defaults)):
        merged.MergeFrom(layer)
    return merged
