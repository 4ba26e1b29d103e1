"""A checkpoint's chat template, and which features it supports."""

import enum
import functools
import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from jinja2 import Template, TemplateError
from tokenizers import Tokenizer

from tutti.errors import InvalidRequestError
from tutti.hub import ModelFiles
from tutti_thinker.prompt.jinja_sandbox import compile_template
from tutti_thinker.prompt.tools.plain import without_tool_syntax

Json = dict[str, Any]

# A key of a message. Some templates begin a turn in another way if a picture comes first.
OPENS_WITH_PICTURE = "opens_with_picture"

_PICTURE = {"type": "image"}
_PROBE_TEXT = "probe0000"
_QUESTION = {"role": "user", "content": "?"}
_PROBE = {"name": "probe", "description": "", "parameters": {"type": "object", "properties": {}}}
_CALL = {"id": "probe0000", "type": "function", "function": {"name": "probe", "arguments": {"a": 1}}}
_CALL_TAGS = {"<tool_call>", "</tool_call>"}


class CallFormat(enum.Enum):
    """How a model writes a tool call. Each value matches the probe's call, as such a template renders it."""

    TAGGED = r'<tool_call>\s*\{"name": "probe", "arguments": \{"a": 1\}\}\s*</tool_call>'
    BARE = r'\n\{"name": "probe", "parameters": \{"a": 1\}\}'


class TemplateTokens(Protocol):
    """What a template needs of a tokenizer. transformers' tokenizers have both."""

    @property
    def special_tokens_map(self) -> Mapping[str, Any]:
        """The text of each token that is a template's variable, such as `eos_token`."""

    def get_added_vocab(self) -> dict[str, int]: ...


@dataclass(frozen=True)
class NamedTokens:
    backend_tokenizer: Tokenizer
    special_tokens_map: Mapping[str, str]

    def get_added_vocab(self) -> dict[str, int]:
        return {x.content: n for n, x in self.backend_tokenizer.get_added_tokens_decoder().items()}


class ChatTemplate:
    """What a template supports is found by rendering it, since it ignores any variable that it lacks."""

    def __init__(self, tokenizer: TemplateTokens, source: str | None) -> None:
        self._source = source
        self._variables = {**tokenizer.special_tokens_map, "tools": None, "documents": None}
        self._picture_marker: str | None = None
        self._picture_marker = self._marker_if_parts_matter()
        asked, answered = (
            self._probe([_QUESTION]),
            self._probe([_QUESTION, {"role": "assistant", "content": "!"}]),
        )
        # After "Assistant:", a model writes the space that the template has there in earlier turns.
        self.reply_opens_with_space = bool(asked) and answered.startswith(f"{asked} !")
        history: list[Json] = [_QUESTION, {"role": "assistant", "content": "", "tool_calls": [_CALL]}]
        called = self._probe(history, tools=[{"type": "function", "function": _PROBE}])
        self.call_format = next((form for form in CallFormat if re.search(form.value, called)), None)
        # A reply is parsed token by token, so each tag must be a single token.
        if self.call_format is CallFormat.TAGGED and not tokenizer.get_added_vocab().keys() >= _CALL_TAGS:
            self.call_format = None
        thinking, direct = (self._probe([_QUESTION], **_thinking_variables(on)) for on in (True, False))
        self.can_toggle_thinking = thinking != direct
        self.always_thinks = direct.rstrip().endswith("<think>")
        self.may_think = "think>" in (source or "")

    def render(
        self, messages: list[Json], tools: Sequence[Json], enable_thinking: bool | None, opens_reply: bool
    ) -> str:
        if self._source is None:
            raise InvalidRequestError(
                "This model has no chat template, so it takes only a raw prompt. Serve its instruct version, "
                "as Qwen/Qwen2.5-0.5B-Instruct is for Qwen/Qwen2.5-0.5B, or a newer conversion of an old "
                "GGUF file.",
                param="messages",
            )
        if self.call_format is None:
            messages, tools = without_tool_syntax(messages, tools), ()
        if not messages:
            raise InvalidRequestError("messages has only tool calls. Add a user's message.", param="messages")
        self._check_thinking(enable_thinking)
        variables = {} if enable_thinking is None else _thinking_variables(enable_thinking)
        try:
            return self._render(messages, opens_reply, tools=list(tools) or None, **variables)
        except (TemplateError, TypeError) as error:
            raise InvalidRequestError(
                f"The model's chat template refuses these messages: {error}", param="messages"
            ) from error

    def _check_thinking(self, wanted: bool | None) -> None:
        if not self.can_toggle_thinking and wanted not in (None, self.always_thinks):
            raise InvalidRequestError(
                f"This model's chat template has no enable_thinking, so thinking cannot be turned "
                f"{'on' if wanted else 'off'}. Leave it out.",
                param="chat_template_kwargs.enable_thinking",
            )

    def _marker_if_parts_matter(self) -> str | None:
        """What the template writes for a picture, if it lays a turn out right only from a list of parts."""

        def rendered(content: str | list[Json]) -> str:
            return self._probe([{"role": "user", "content": content}])

        text = {"type": "text", "text": _PROBE_TEXT}
        before, *after = rendered([text, _PICTURE, text]).split(_PROBE_TEXT)
        if len(after) != 2 or str(_PICTURE) in after[0]:
            return None
        takes_text = _PROBE_TEXT in rendered(_PROBE_TEXT)
        return None if takes_text and rendered([_PICTURE, text]).startswith(before) else after[0]

    def _with_parts(self, message: Json) -> Json:
        pictures = [_PICTURE] if message.get(OPENS_WITH_PICTURE) else []
        return message | {"content": [*pictures, {"type": "text", "text": message["content"]}]}

    def _probe(self, messages: Sequence[Json], **variables: Any) -> str:
        try:
            return self._render(messages, **variables) if self._source else ""
        except (TemplateError, TypeError):
            return ""

    def _render(self, messages: Sequence[Json], opens_reply: bool = True, **variables: Any) -> str:
        marker = self._picture_marker
        text = self._template.render(
            self._variables | variables,
            messages=list(messages if marker is None else map(self._with_parts, messages)),
            add_generation_prompt=opens_reply,
        )
        # The picture is already in the content, so the template's own marker for it goes.
        return text.replace(marker, "") if marker else text

    @functools.cached_property
    def _template(self) -> Template:
        """Compiled at first use, so that a model with a broken template still takes raw prompts."""
        return compile_template(self._source or "")


def template_source(files: ModelFiles, config: Json) -> str | None:
    """The tokenizer's template, or else the one that an omni model keeps for its processor."""
    if path := files.find("chat_template.jinja"):
        return path.read_text("utf-8-sig")
    template: str | list[dict[str, str]] | None = config.get("chat_template") or files.read_json(
        "chat_template.json", optional=True
    ).get("chat_template")
    if isinstance(template, list):
        return next((item["template"] for item in template if item["name"] == "default"), None)
    return template


def json_object(text: str, what: str, param: str) -> Json:
    try:
        value = json.loads(text)
        json.dumps(value, ensure_ascii=False).encode()  # An escape can spell half a surrogate pair.
    except (ValueError, RecursionError) as error:
        raise InvalidRequestError(f"{what} is not valid JSON ({error}). Mend it.", param=param) from error
    if not isinstance(value, dict):
        raise InvalidRequestError(f"{what} must be a JSON object.", param=param)
    return value


def _thinking_variables(on: bool) -> dict[str, Any]:
    return {"enable_thinking": on, "open_thinking": on}  # Qwen's name for it, and MiniMind's.
