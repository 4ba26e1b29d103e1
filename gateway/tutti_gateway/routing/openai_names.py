"""OpenAI's model names, which clients have built in. Each means the served model for its task."""

import re
from collections.abc import Iterable

from tutti_gateway.routing.model import Task

# The first that matches decides. Open models such as gpt-2, gpt-j and gpt-oss match none.
_PATTERNS: dict[Task, str] = {
    "transcription": r"whisper-1|gpt-(.*-)?(transcribe|whisper)(-.*)?",
    "speech": r"tts-1(-.*)?|gpt-(.*-)?tts(-.*)?",
    "images": r"dall-e-[0-9]|(chat)?gpt-image(-.*)?",
    "chat": r"gpt-(realtime|audio|live)(-.*)?|(chat)?gpt-[3-8]([.o-].*)?|o[1-9](-.*)?|"
    r"codex-mini-latest|(davinci|babbage)-002",
}
_LONGEST_NAME = 100


def openai_task(name: str) -> Task | None:
    """The task of the OpenAI model with this name, or with a name of the same pattern."""
    if len(name) > _LONGEST_NAME:
        return None
    return next((task for task, pattern in _PATTERNS.items() if re.fullmatch(pattern, name)), None)


def means_default(name: str, task: Task, served: Iterable[str]) -> bool:
    """An operator who gives a model a name such as gpt-4o has chosen which of those names are served."""
    if openai_task(name) != task:
        return False
    return not (_is_text_model(name) and any(map(_is_text_model, served)))


def _is_text_model(name: str) -> bool:
    return openai_task(name) == "chat" and not re.search("realtime|audio|live", name)
