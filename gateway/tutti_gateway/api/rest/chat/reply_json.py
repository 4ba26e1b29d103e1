"""The parts of a reply that chat completions, completions and Responses write alike."""

import time
import uuid
from collections.abc import Collection

from tutti.v1.gateway_pb2 import ReplyDone
from tutti.v1.stage_pb2 import FINISH_REASON_LENGTH, FINISH_REASON_TOOL_CALLS
from tutti.v1.thinker_pb2 import TextDelta, TokenLogprob
from tutti_gateway.api.encoding import Json
from tutti_gateway.api.rest.exchange import DONE_LINE as DONE_LINE  # Released programs import it from here.

# JSON has no infinity, and OpenAI writes this for an impossible token.
_MIN_LOGPROB = -9999.0
_FINISH_REASONS = {FINISH_REASON_LENGTH: "length", FINISH_REASON_TOOL_CALLS: "tool_calls"}


def head_json(id_prefix: str, model: str) -> Json:
    return {"id": f"{id_prefix}-{uuid.uuid4().hex}", "created": int(time.time()), "model": model}


def finish_reason(done: ReplyDone) -> str:
    return _FINISH_REASONS.get(done.finish_reason, "stop")


def usage_json(dones: Collection[ReplyDone], choices_per_prompt: int) -> Json:
    """A prompt counts once, however many choices it has."""
    prompt = sum(done.prompt_tokens for done in dones) // choices_per_prompt
    completion = sum(done.completion_tokens for done in dones)
    return {"prompt_tokens": prompt, "completion_tokens": completion, "total_tokens": prompt + completion}


def logprob_json(delta: TextDelta) -> Json:
    return {**_token(delta.logprob), "top_logprobs": [_token(choice) for choice in delta.top_logprobs]}


def _token(token: TokenLogprob) -> Json:
    text, logprob = token.token.decode(errors="replace"), max(_MIN_LOGPROB, token.logprob)
    return {"token": text, "logprob": logprob, "bytes": list(token.token)}
