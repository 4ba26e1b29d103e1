"""The names of a row's fields, as the usual tools and data sets spell them."""

import ast
import contextlib
import json
import math
import re
from collections.abc import Iterable
from typing import Any

from tutti.rest import Json
from tutti.v1.stage_pb2 import Sampling

# Earlier releases took these for the user's own fields, and did not send them.
LATER_FIELDS = frozenset(
    {
        "min_p",
        "logit_bias",
        "structured_outputs",
        "guided_json",
        "guided_regex",
        "guided_choice",
        "guided_grammar",
    }
)
# These go to the server as they are.
REQUEST_FIELDS = frozenset(
    {field.name for field in Sampling.DESCRIPTOR.fields}
    | {"messages", "modalities", "audio", "voice", "speaker", "max_completion_tokens", "top_logprobs"}
    | {"sampling_params_list", "tools", "tool_choice", "parallel_tool_calls", "chat_template_kwargs"}
    | {"reasoning_effort", "response_format", "mm_processor_kwargs", "use_audio_in_video", "extra_body"}
    | LATER_FIELDS
)
# In each list, the first that a row has is used.
CONVERSATION_FIELDS = ("messages", "conversations", "conversation")
PROMPT_FIELDS = ("prompt", "question", "query", "instruction")


def plain_name(name: str) -> str:
    """Image URL, imageUrl and image-url all give image_url."""
    return re.sub(r"[\s-]+|(?<=[a-z])(?=[A-Z])", "_", name.strip()).lower()


def is_empty(value: Any) -> bool:
    return value in (None, "", [], {}) or is_nan(value)


def is_nan(value: Any) -> bool:
    """pandas writes NaN for a missing value."""
    return isinstance(value, float) and math.isnan(value)


def find(fields: Json, *names: str) -> str | None:
    """The row's own spelling of the first of `names` that has a value."""
    present = {plain_name(name): name for name in reversed(fields) if not is_empty(fields[name])}
    return next((present[name] for name in names if name in present), None)


def has_prompt(names: Iterable[str]) -> bool:
    return not {*CONVERSATION_FIELDS, *PROMPT_FIELDS}.isdisjoint(map(plain_name, names))


def unpacked(value: Any) -> Any:
    """A list or an object that was stored as text: as JSON, or as Python prints it, which pandas does."""
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        with contextlib.suppress(ValueError, RecursionError):
            return json.loads(value)
        with contextlib.suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            # Through JSON, so that it holds nothing that a request cannot.
            return json.loads(json.dumps(ast.literal_eval(value.strip()), default=list))
    return value
