"""What `--speculative-config` says. The keys are vLLM's."""

import json
from dataclasses import dataclass, fields

OFF = "none"
NGRAM, DRAFT_MODEL = "ngram", "draft_model"
# The most rows of a step that has drafts.
MAX_ROWS = 32
_RANGES = {"num_speculative_tokens": MAX_ROWS - 1, "prompt_lookup_min": 64, "prompt_lookup_max": 64}


@dataclass(frozen=True)
class SpeculativeConfig:
    method: str = NGRAM
    # The draft model.
    model: str = ""
    # The longest draft. Each step takes as much of it as pays.
    num_speculative_tokens: int = 7
    prompt_lookup_min: int = 1
    prompt_lookup_max: int = 8


def read_speculative_config(text: str) -> SpeculativeConfig | None:
    """None if speculation is off. Raises ValueError("must ..."), as the parser of a flag does."""
    if text.lower() == OFF:
        return None
    given = _known_keys(text)
    model = given.pop("model", NGRAM)
    if not (model and isinstance(model, str)):
        raise ValueError("must have a hub name, a folder or a GGUF file as its model")
    implied = NGRAM if model in (NGRAM, f"[{NGRAM}]") else DRAFT_MODEL
    method = given.pop("method", implied)
    if method not in (NGRAM, DRAFT_MODEL):
        raise ValueError(f"must have the method {NGRAM} or {DRAFT_MODEL}, not {json.dumps(method)}")
    if method != implied:
        raise ValueError(f"must have a model with the method {DRAFT_MODEL}, and none with {NGRAM}")
    counts = {name: _count(name, value) for name, value in given.items()}
    if window := [counts[name] for name in ("prompt_lookup_min", "prompt_lookup_max") if name in counts]:
        if method != NGRAM:
            raise ValueError(f"must have prompt_lookup_min and prompt_lookup_max only with {NGRAM}")
        if window[0] > window[-1]:
            raise ValueError("must have a prompt_lookup_min of at most its prompt_lookup_max")
        # As in vLLM, one of them stands for both.
        counts |= {"prompt_lookup_min": window[0], "prompt_lookup_max": window[-1]}
    return SpeculativeConfig(implied, model if implied == DRAFT_MODEL else "", **counts)


def speculation(text: str) -> str:
    """The flag's parser."""
    return text if read_speculative_config(text) else OFF


def _known_keys(text: str) -> dict[str, object]:
    try:
        given = json.loads(text)
    except ValueError:
        given = None
    if not isinstance(given, dict):
        raise ValueError(f'must be {OFF} or a JSON object, as {{"method": "{NGRAM}"}}')
    known = [field.name for field in fields(SpeculativeConfig)]
    if unknown := [name for name in given if name not in known]:
        raise ValueError(f"must not have {', '.join(unknown)} (Tutti takes {', '.join(known)})")
    return {name: value for name, value in given.items() if value is not None}


def _count(name: str, value: object) -> int:
    if type(value) is not int or not 1 <= value <= _RANGES[name]:
        raise ValueError(f"must have a {name} from 1 to {_RANGES[name]}")
    return value
