"""Sampling parameters at a stage that samples no tokens.

vLLM-Omni's clients send top_k, penalties and stop tokens to every stage. Where no token is sampled they
do no harm, so they are accepted with a notice. Those that promise an effect are refused.
"""

from tutti.sampling import given, refuse
from tutti.v1.stage_pb2 import Notice, Sampling

_REFUSED = ("stop", "logprobs", "min_tokens", "ignore_eos")
# The values that change nothing.
_NEUTRAL: dict[str, tuple[float, ...]] = {
    "temperature": (0, 1),
    "top_k": (0,),
    "top_p": (1,),
    "min_p": (0,),
    "logit_bias": (),
    "repetition_penalty": (1,),
    "presence_penalty": (0,),
    "frequency_penalty": (0,),
    "stop_token_ids": (),
}


def review(sampling: Sampling, who: str, applied: tuple[str, ...] = ()) -> list[Notice]:
    """Refuses what the stage `who` cannot honour, and reports what it ignores. It does use `applied`."""
    refuse(sampling, _REFUSED, who)
    unused = [
        name
        for name in given(sampling)
        if name in _NEUTRAL and name not in applied and getattr(sampling, name) not in _NEUTRAL[name]
    ]
    if not unused:
        return []
    message = f"{who} picks no tokens, so these have no effect on it: {', '.join(unused)}."
    return [Notice(code="no_effect", message=message)]
