"""Finds a row's messages: in OpenAI's, ShareGPT's, Alpaca's or ms-swift's form, or as one prompt."""

from typing import Any

from tutti.batch.fields import CONVERSATION_FIELDS, PROMPT_FIELDS, find, has_prompt, is_empty, unpacked
from tutti.errors import InvalidRequestError, quoted
from tutti.rest import Json

_ROLES = {"human": "user", "gpt": "assistant", "bot": "assistant", "model": "assistant"}


def read_turns(fields: Json) -> tuple[list[Any], set[str]]:
    """The messages, and the names of the fields that they came from."""
    name = find(fields, *CONVERSATION_FIELDS)
    # A `conversation` may also be an id.
    if name is None or (name != "messages" and not isinstance(unpacked(fields[name]), list)):
        turns, used = _prompted(fields)
    else:
        turns, used = _turns(unpacked(fields[name]), name), {name}
    system = find(fields, "system", "system_prompt")
    if system and isinstance(fields[system], str) and not any(_role(turn) == "system" for turn in turns):
        return [{"role": "system", "content": fields[system]}, *turns], {*used, system}
    return turns, used


def without_reply(turns: list[Any]) -> tuple[list[Any], Any]:
    """A training row ends with the right reply. The model must not see it, so it is returned apart."""
    if len(turns) > 1 and _role(turns[-1]) == "assistant":
        return turns[:-1], turns[-1].get("content") or turns[-1]
    return turns, None


def _role(turn: Any) -> Any:
    return turn.get("role") if isinstance(turn, dict) else None


def _prompted(fields: Json) -> tuple[list[Any], set[str]]:
    name = find(fields, *PROMPT_FIELDS)
    if name is None and has_prompt(fields):  # Enough for a row with a spoken question.
        return [{"role": "user", "content": [{"type": "text", "text": ""}]}], set()
    if name is None:
        raise InvalidRequestError(
            f'This row has neither "messages" nor a "prompt" string, only {quoted(list(fields), 200)}. '
            "Add one."
        )
    text, used = fields[name], {name}
    if isinstance(text, list) and all(map(_role, text)):  # TRL's form.
        return text, used
    if not isinstance(text, str):
        raise InvalidRequestError(f"This row's {quoted(name)} is {quoted(text)}. Give one string.")
    if name == find(fields, "instruction") and (more := find(fields, "input")):
        text, used = f"{text}\n{fields[more]}", {name, more}
    turns = []
    if (history := find(fields, "history")) and isinstance(earlier := unpacked(fields[history]), list):
        turns, used = _turns(earlier, history), {*used, history}
    return [*turns, {"role": "user", "content": [{"type": "text", "text": text}]}], used


def _turns(given: Any, name: str) -> list[Any]:
    if not isinstance(given, list):
        raise InvalidRequestError(f"This row's {quoted(name)} is {quoted(given)}. Give a list of messages.")
    return [turn for entry in given for turn in _entry(entry)]


def _entry(entry: Any) -> list[Any]:
    """One turn, or a question with its reply. The server reports one that is malformed."""
    if isinstance(entry, dict) and "human" in entry:
        entry = [entry["human"], entry.get("assistant")]
    if isinstance(entry, list) and len(entry) == 2:
        pair = zip(("user", "assistant"), entry, strict=True)
        return [{"role": role, "content": text} for role, text in pair if not is_empty(text)]
    if not isinstance(entry, dict):
        return [entry]
    # `loss` and `weight` only say whether to train on a turn.
    names = {"from": "role", "value": "content"}
    turn = {names.get(name, name): x for name, x in entry.items() if name not in ("loss", "weight")}
    if isinstance(role := turn.get("role"), str):
        turn["role"] = _ROLES.get(role := role.strip().lower(), role)
    return [turn]
