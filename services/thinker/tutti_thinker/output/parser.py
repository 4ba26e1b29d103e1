"""The output parser: splits a reply's tokens into content, reasoning and tool calls."""

import enum
import json
import re
from collections.abc import Sequence
from dataclasses import dataclass

from tutti.v1.prompt_pb2 import ToolCall
from tutti_thinker.prompt.chat_template import CallFormat
from tutti_thinker.prompt.tokenizer import LINE_BREAKS, ChatTokenizer


class TokenKind(enum.Enum):
    SPOKEN = enum.auto()
    # Content that is shown and not spoken: a malformed tool call, or a <think> tag inside the content.
    WRITTEN = enum.auto()
    REASONING = enum.auto()
    # Tags, the blank lines around them, and the tokens of a call.
    HIDDEN = enum.auto()


class ReplyStyle(enum.Enum):
    CHAT = enum.auto()
    # Its content fits an output format, so none of its whitespace may be dropped.
    FORMATTED = enum.auto()
    # It continues a raw prompt, and all of it is content.
    VERBATIM = enum.auto()


@dataclass(slots=True)
class ParsedToken:
    """One token, once its kind is known."""

    kind: TokenKind
    data: bytes = b""
    # The calls that it completes, without ids.
    calls: Sequence[ToolCall] = ()


_HIDDEN = ParsedToken(TokenKind.HIDDEN)
_FULL_CALL = re.compile(r'\s*\{"name": "[^"]*", "(arguments|parameters)": \{')


class OutputParser:
    """Returns each token once, in order. Only blank lines and the tokens of an open call are held."""

    def __init__(
        self, tokenizer: ChatTokenizer, prompt: Sequence[int], parse_tools: bool, style: ReplyStyle
    ) -> None:
        # Where the chat template has no form for calls, the grammar writes them bare.
        call_format = (tokenizer.call_format or CallFormat.BARE) if parse_tools else None
        self._is_formatted = style is ReplyStyle.FORMATTED
        self._think, self._end_think = (
            (None, None) if style is ReplyStyle.VERBATIM else tokenizer.tags("think")
        )
        tagged = call_format is CallFormat.TAGGED
        self._call, self._end_call = tokenizer.tags("tool_call") if tagged else (None, None)
        self._may_be_bare_call = call_format is CallFormat.BARE
        self._holds_blanks = self._think is not None or self._call is not None
        self._thinking = self._after_tag = (
            self._think is not None and tokenizer.last_think_tag(prompt) == self._think
        )
        self._blanks: list[bytes] = []
        self._open_call: list[bytes] = []
        self._has_content = False
        # Set when whitespace next to a tag was dropped, so that the words on either side are not joined.
        self._needs_newline = False

    def add(self, token: int, data: bytes) -> list[ParsedToken]:
        if token in (self._think, self._end_think) and not self._open_call:
            if self._has_content:  # A reply that only mentions the tag must stay content.
                return self._add_text(data, TokenKind.WRITTEN)
            self._thinking = token == self._think
            return [*self._drop_blanks_at_tag(), _HIDDEN]
        if not self._thinking and (token == self._call or self._begins_bare_call(data)):
            before = [*self._close_call(closed=False), *self._drop_blanks_at_tag()]
            self._open_call.append(data)
            return before
        if self._open_call:
            self._open_call.append(data)
            return self._close_call(closed=True) if token == self._end_call else []
        return self._add_text(data)

    def flush(self) -> list[ParsedToken]:
        # A bare call has no closing tag: the reply's end is its end.
        return [*self._close_call(closed=self._call is None), *self._release_blanks()]

    def _add_text(self, data: bytes, kind: TokenKind = TokenKind.SPOKEN) -> list[ParsedToken]:
        if not data.strip():
            if self._after_tag and (data in LINE_BREAKS or not self._is_formatted):
                self._after_tag = not self._is_formatted
                self._needs_newline |= self._has_content and bool(data)
                return [_HIDDEN]
            if self._blanks or (self._holds_blanks and b"\n" in data):
                self._blanks.append(data)
                return []
        self._after_tag = False
        return [*self._release_blanks(), self._text(data, kind)] if self._blanks else [self._text(data, kind)]

    def _text(self, data: bytes, kind: TokenKind) -> ParsedToken:
        if self._thinking:
            return ParsedToken(TokenKind.REASONING, data)
        if self._needs_newline:
            data, self._needs_newline = b"\n" + data, False
        self._has_content |= bool(data.strip())
        return ParsedToken(kind, data)

    def _release_blanks(self) -> list[ParsedToken]:
        blanks, self._blanks = self._blanks, []
        return [self._text(data, TokenKind.SPOKEN) for data in blanks]

    def _drop_blanks_at_tag(self) -> list[ParsedToken]:
        blanks, self._blanks = self._blanks, []
        self._needs_newline |= self._has_content and bool(blanks)
        self._after_tag = True
        return [_HIDDEN] * len(blanks)

    def _begins_bare_call(self, data: bytes) -> bool:
        at_start = not (self._has_content or self._open_call)
        return self._may_be_bare_call and at_start and data.lstrip().startswith(b"{")

    def _close_call(self, *, closed: bool) -> list[ParsedToken]:
        """Parses the tokens of the open call, if there is one."""
        tokens, self._open_call = self._open_call, []
        body = tokens if self._call is None else tokens[1:-1]
        text = b"".join(body).decode(errors="replace")
        # Formatted content may be {"name": "Ann"}, which would pass for a call without arguments.
        is_content = self._is_formatted and not _FULL_CALL.match(text)
        if closed and not is_content and (calls := _parse_calls(text)):
            return [_HIDDEN] * (len(tokens) - 1) + [ParsedToken(TokenKind.HIDDEN, calls=calls)]
        return [self._text(data, TokenKind.WRITTEN) for data in tokens]


def _parse_calls(text: str) -> list[ToolCall]:
    """The calls in a text that holds nothing else, or none. Llama 3 separates calls with semicolons."""
    calls = []
    try:
        while text := text.lstrip("; \t\r\n"):
            # Models write raw newlines in strings.
            value, end = json.JSONDecoder(strict=False).raw_decode(text)
            calls.append(_tool_call(value))
            text = text[end:]
    except (ValueError, RecursionError):
        return []
    return calls


def _tool_call(value: object) -> ToolCall:
    match value:
        case {"name": str(name), "arguments": arguments} | {"name": str(name), "parameters": arguments}:
            arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
        case {"name": str(name), **rest} if not rest:
            arguments = {}
        case _:
            raise ValueError("not a call")
    if not name or not isinstance(arguments, dict):
        raise ValueError("not a call")
    return ToolCall(name=name, arguments=json.dumps(arguments, ensure_ascii=False, allow_nan=False))
