"""Sampling parameters at a stage that picks no tokens.

vLLM-Omni's clients send top_k, penalties and stop tokens to every stage. Where no token is picked they
hold trivially, so they are accepted, with a notice. Those that promise an effect are refused.
"""

from tutti.sampling import given, refuse
from tutti.v1.stage_pb2 import Notice, Sampling

_REFUSED = ("stop", "logprobs", "min_tokens", "ignore_eos")
# The values that ask for nothing.
_NEUTRAL: dict[str, tuple[float, ...]] = {
    "temperature": (0, 1),
    "top_k": (0,),
    "top_p": (1,),
    "repetition_penalty": (1,),
    "presence_penalty": (0,),
    "frequency_penalty": (0,),
    "stop_token_ids": (),
}


def review(sampling: Sampling, who: str, applied: tuple[str, ...] = ()) -> list[Notice]:
    """Refuses what `who` cannot honour, and reports what changes nothing there. It uses `applied` itself."""
    refuse(sampling, _REFUSED, who)
    idle = [
        name
        for name in given(sampling)
        if name in _NEUTRAL and name not in applied and getattr(sampling, name) not in _NEUTRAL[name]
    ]
    if not idle:
        return []
    message = f"{who} picks no tokens, so these have no effect on it: {', '.join(idle)}."
    return [Notice(code="no_effect", message=message)]
