"""The thinker's tokenizer: from messages to token ids, and from a token id to its bytes."""

import itertools
import logging
import re
import secrets
from collections.abc import Mapping, Sequence, Set
from dataclasses import dataclass
from typing import Any

from tokenizers import AddedToken, Tokenizer
from tokenizers.pre_tokenizers import ByteLevel

from tutti.errors import InvalidRequestError, SetupError
from tutti.gguf.files import GgufFiles
from tutti.hub import ModelFiles
from tutti.v1.prompt_pb2 import ToolCall
from tutti_thinker.prompt.chat_template import (
    OPENS_WITH_PICTURE,
    CallFormat,
    ChatTemplate,
    Json,
    NamedTokens,
    json_object,
    template_source,
)

logger = logging.getLogger(__name__)

# Byte-level BPE writes each byte as one printable character: its own, or else the next from 256 on.
_PRINTED = sorted(map(ord, ByteLevel.alphabet()))
_BYTE_OF = dict(enumerate((byte for byte in range(256) if byte not in _PRINTED), 256))
_FALLBACK_BYTE = re.compile(r"<0x([0-9A-F]{2})>")
# Tokenizers leave some tokens of this form unmarked, such as Qwen's <|fim_prefix|>.
_UNMARKED_SPECIAL = re.compile(r"<[|｜].+[|｜]>")
_TEMPLATE_TOKENS = ("bos_token", "eos_token", "pad_token", "unk_token")
_MAX_JSON_DEPTH = 64
# What a model writes between its thinking and its answer.
LINE_BREAKS = (b"\n", b"\n\n")


@dataclass(frozen=True)
class Turn:
    role: str
    # Texts, and the numbers of media items.
    parts: Sequence[str | int]
    tool_calls: Sequence[ToolCall] = ()
    tool_call_id: str = ""
    opens_with_picture: bool = False


# By a media item's number: the texts around its pieces, in which special tokens count as such.
ItemTexts = Mapping[int, Sequence[str]]


class ChatTokenizer:
    """The base serves a checkpoint with no tokenizer: prompts must be token ids, and tokens have no text."""

    # A reply's first space is no part of its text if SentencePiece or the chat template puts it there.
    drops_first_space = False
    longest_token = 1
    call_format: CallFormat | None = None
    end_ids: Set[int] = frozenset()
    has_text = False
    # Whether its chat template knows of thinking.
    may_think = False
    can_toggle_thinking = False
    always_thinks = False

    def encode_chat(
        self,
        turns: Sequence[Turn],
        tools: Sequence[str] = (),
        enable_thinking: bool | None = None,
        item_texts: ItemTexts | None = None,
        opens_reply: bool = True,
    ) -> list[int]:
        """The prompt for the next reply. Media item n stands in it as the id -1 - n, once for each piece."""
        raise _no_tokenizer("messages")

    def encode_text(self, text: str) -> list[int]:
        """Ordinary tokens only, even if the text contains the name of a special token."""
        raise _no_tokenizer("input")

    def encode_raw(self, text: str, add_special_tokens: bool) -> list[int]:
        """A prompt with no chat template, in which the name of a special token is that token."""
        raise _no_tokenizer("prompt")

    def decode(self, ids: Sequence[int]) -> str:
        raise _no_tokenizer("tokens")

    def find_token(self, name: str) -> int | None:
        return None

    def token_name(self, token: int) -> str:
        """The token as the vocabulary spells it."""
        return ""

    def tags(self, name: str) -> tuple[int | None, int | None]:
        """The tokens <name> and </name>, if the model has both."""
        tags = self.find_token(f"<{name}>"), self.find_token(f"</{name}>")
        return (None, None) if None in tags else tags

    def last_think_tag(self, prompt: Sequence[int]) -> int | None:
        """The <think> or </think> that the chat template has written for the reply, if any."""
        # A special token begins the last turn. A tag before it is not the model's.
        tags = self.tags("think")
        mark = next((token for token in reversed(prompt) if token in tags or self.is_special(token)), None)
        return mark if mark in tags else None

    def token_bytes(self, token: int) -> bytes:
        return b""

    def is_special(self, token: int) -> bool:
        return False


class HfChatTokenizer(ChatTokenizer):
    has_text = True

    def __init__(self, files: ModelFiles) -> None:
        config = files.read_json("tokenizer_config.json", optional=True)
        loaded = _load_hf_tokenizer(files, config)
        end = loaded.special_tokens_map.get("eos_token")
        self.end_ids = {loaded.get_added_vocab()[end]} if end else set()
        self._set_up(loaded.backend_tokenizer, ChatTemplate(loaded, template_source(files, config)))

    def _set_up(self, tokenizer: Tokenizer, template: ChatTemplate) -> None:
        self._tokenizer, self._template = tokenizer, template
        self._bytes: dict[int, bytes] = {}
        tokenizer.no_truncation()
        tokenizer.no_padding()
        # The same tokenizer without the added tokens.
        self._plain = Tokenizer(tokenizer.model)
        self._plain.normalizer, self._plain.pre_tokenizer = tokenizer.normalizer, tokenizer.pre_tokenizer
        self._byte_level = "ByteLevel" in repr(tokenizer.decoder)
        self.drops_first_space = not self._byte_level or self._template.reply_opens_with_space
        self.longest_token = max(map(len, tokenizer.get_vocab()))
        self.call_format, self.may_think = self._template.call_format, self._template.may_think
        self.can_toggle_thinking = self._template.can_toggle_thinking
        self.always_thinks = self._template.always_thinks
        self._added = tokenizer.get_added_tokens_decoder()
        added = self._added.values()
        specials = [t.content for t in added if t.special or _UNMARKED_SPECIAL.fullmatch(t.content)]
        specials.sort(key=len, reverse=True)
        self._plain_ids = {text: self.encode_text(text) for text in specials}
        self._special_text = re.compile("|".join(map(re.escape, specials)) or "(?!)")

    def encode_chat(
        self,
        turns: Sequence[Turn],
        tools: Sequence[str] = (),
        enable_thinking: bool | None = None,
        item_texts: ItemTexts | None = None,
        opens_reply: bool = True,
    ) -> list[int]:
        """Only the template can make a special token. One that a user wrote stays text."""
        escaper = _Escaper(self._special_text, self._plain_ids, item_texts or {})
        messages = [_message(turn, f"messages[{n}]", escaper) for n, turn in enumerate(turns)]
        functions = [
            escaper.escape(json_object(tool, f"tools[{n}]", "tools")) for n, tool in enumerate(tools)
        ]
        text = self._template.render(messages, functions, enable_thinking, opens_reply)
        pieces = text.split(escaper.delimiter)
        ids: list[int] = []
        for index, piece in enumerate(pieces):
            ids += escaper.ids[int(piece)] if index % 2 else _encode(self._tokenizer, piece)
        if sum(token < 0 for token in ids) != escaper.slots:
            raise InvalidRequestError(
                "The model's chat template has no place for some of the media. Put it in a user's message.",
                param="messages",
            )
        return ids

    def encode_text(self, text: str) -> list[int]:
        return _encode(self._plain, text)

    def encode_raw(self, text: str, add_special_tokens: bool) -> list[int]:
        return _encode(self._tokenizer, text, add_special_tokens)

    def decode(self, ids: Sequence[int]) -> str:
        return str(self._tokenizer.decode_batch([list(ids)], skip_special_tokens=False)[0])

    def find_token(self, name: str) -> int | None:
        token: int | None = self._tokenizer.token_to_id(name)
        return token

    def token_name(self, token: int) -> str:
        # A model's head may be wider than its tokenizer.
        return self._tokenizer.id_to_token(token) or ""

    def token_bytes(self, token: int) -> bytes:
        if (data := self._bytes.get(token)) is None:
            data = self._bytes[token] = self._bytes_of(token)
        return data

    def _bytes_of(self, token: int) -> bytes:
        text = self.token_name(token)
        if token in self._added:
            return text.encode()
        if self._byte_level:
            return text.translate(_BYTE_OF).encode("latin-1", errors="replace")
        if match := _FALLBACK_BYTE.fullmatch(text):
            return bytes.fromhex(match[1])
        return text.replace("▁", " ").encode()

    def is_special(self, token: int) -> bool:
        return token in self._added and self._added[token].special


class GgufChatTokenizer(HfChatTokenizer):
    def __init__(self, files: GgufFiles) -> None:
        # Only here, since `make check-gpu` runs without the gguf library.
        from tutti_thinker.prompt.gguf_vocabulary import GgufVocabulary

        vocabulary = GgufVocabulary(files.header)
        self.end_ids = vocabulary.end_ids
        self._set_up(vocabulary.tokenizer, ChatTemplate(vocabulary.for_template, vocabulary.template))


class _Escaper:
    """Hides media and users' special tokens from a template, as placeholders that become ids afterwards."""

    def __init__(
        self, special_text: re.Pattern[str], plain_ids: dict[str, list[int]], item_texts: ItemTexts
    ) -> None:
        self._special_text, self._plain_ids, self._item_texts = special_text, plain_ids, item_texts
        self.slots = 0
        # The first letter occurs once, so no neighbouring text can shift a match.
        self.delimiter = f"z{secrets.token_hex(8)}"
        self.ids: list[list[int]] = []

    def placeholder(self, ids: list[int]) -> str:
        self.ids.append(ids)
        return f"{self.delimiter}{len(self.ids) - 1}{self.delimiter}"

    def item(self, number: int) -> str:
        """Its texts are tokenized with their neighbours, as a space or a newline may join one of them."""
        texts = self._item_texts.get(number) or ("", "")
        self.slots += len(texts) - 1
        return self.placeholder([-1 - number]).join(texts)

    def escape(self, value: Any, depth: int = 0) -> Any:
        """A JSON value with a placeholder for each special token in its strings."""
        if depth > _MAX_JSON_DEPTH:
            raise InvalidRequestError(
                f"A tool or a call nests more than {_MAX_JSON_DEPTH} deep. Flatten it.", param="tools"
            )
        if isinstance(value, str):
            return self._special_text.sub(lambda match: self.placeholder(self._plain_ids[match[0]]), value)
        if isinstance(value, dict):
            return {self.escape(key): self.escape(item, depth + 1) for key, item in value.items()}
        return [self.escape(item, depth + 1) for item in value] if isinstance(value, list) else value


def _message(turn: Turn, where: str, escaper: _Escaper) -> Json:
    content = ""
    # Neighbouring texts are joined first, as together they may spell a special token.
    for is_text, run in itertools.groupby(turn.parts, lambda part: isinstance(part, str)):
        parts: list[Any] = list(run)
        content += escaper.escape("".join(parts)) if is_text else "".join(map(escaper.item, parts))
    message: Json = {"role": turn.role, "content": content}
    if turn.opens_with_picture:
        message[OPENS_WITH_PICTURE] = True
    if turn.tool_calls:
        calls = [_call(call, f"{where}.tool_calls[{n}]") for n, call in enumerate(turn.tool_calls)]
        message["tool_calls"] = escaper.escape(calls)
    if turn.tool_call_id:
        message["tool_call_id"] = escaper.escape(turn.tool_call_id)
    return message


def _call(call: ToolCall, where: str) -> Json:
    where += ".function.arguments"
    arguments = json_object(call.arguments or "{}", where, where)
    return {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": arguments}}


def load_tokenizer(files: ModelFiles) -> ChatTokenizer:
    if isinstance(files, GgufFiles):
        return GgufChatTokenizer(files)
    if files.find("tokenizer.json") or files.find("vocab.json"):
        return HfChatTokenizer(files)
    if not files.is_local:
        raise files.lacks("tokenizer.json")
    logger.warning(
        "%s has no tokenizer.json: prompts must be token ids, and replies have no text", files.name
    )
    return ChatTokenizer()


def _load_hf_tokenizer(files: ModelFiles, config: Json) -> NamedTokens:
    """Not through AutoTokenizer, which imports every model's code and may offer to run the checkpoint's."""
    is_qwen = str(config.get("tokenizer_class")).startswith("Qwen2Tokenizer")
    # Qwen3-Omni has no tokenizer.json, and only Qwen's class knows how its text is split.
    in_parts = is_qwen and not files.find("tokenizer.json")
    required = ("vocab.json", "merges.txt") if in_parts else ("tokenizer.json",)
    path, *_ = map(files.get, required)
    try:
        if is_qwen:
            from transformers import Qwen2Tokenizer  # Slow to import, and other models do without.

            qwen = Qwen2Tokenizer.from_pretrained(path.parent, local_files_only=True)
            return NamedTokens(qwen.backend_tokenizer, qwen.special_tokens_map)
        tokenizer = Tokenizer.from_str(path.read_text("utf-8-sig"))
    except Exception as error:  # tokenizers raises nothing narrower.
        raise SetupError(f"{path} is not a tokenizer ({error}). Download it again.") from error
    given = {name: config[name] for name in _TEMPLATE_TOKENS if config.get(name)}
    names = {name: token if isinstance(token, str) else token["content"] for name, token in given.items()}
    named = NamedTokens(tokenizer, names)
    added = named.get_added_vocab()
    tokenizer.add_tokens([AddedToken(text, special=True) for text in names.values() if text not in added])
    return named


def _encode(tokenizer: Tokenizer, text: str, add_special_tokens: bool = False) -> list[int]:
    # Unlike `encode`, the batch form releases the GIL, so a long prompt does not stall the step loop.
    return list(tokenizer.encode_batch([text], add_special_tokens=add_special_tokens)[0].ids)


def _no_tokenizer(param: str) -> InvalidRequestError:
    return InvalidRequestError(
        "This model has no tokenizer.json, so it takes only token ids, over gRPC.", param=param
    )
