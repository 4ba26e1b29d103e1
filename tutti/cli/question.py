"""Turns the words and files of a command line into the parts of one message."""

import io
import os
import re
import sys
from pathlib import Path
from typing import Any

from tutti.errors import InvalidRequestError, file_errors, quoted
from tutti.files import is_binary, media_kind, text_encoding
from tutti.rest import data_url

Part = dict[str, Any]

_MEDIA = (
    "wav|mp3|flac|ogg|oga|opus|m4a|aac|aiff?|wma|amr|webm|mp4|m4v|mov|mkv|avi|mpe?g|"
    "jpe?g|png|gif|webp|bmp|tiff?|hei[cf]|hif|avif|svg|pdf|docx?|xlsx?|pptx?|odt|rtf|epub|zip|tar|gz"
)
_TEXT = (
    "txt|md|markdown|rst|tex|log|[ct]sv|jsonl?|ya?ml|toml|ini|cfg|conf|xml|html?|css|srt|vtt|eml|diff|patch|"
    "py|ipynb|sh|sql|[ch]|cc|[ch]pp|rs|go|java|kt|rb|php|[jt]sx?|proto"
)
_ENDS_AS_FILE = re.compile(rf".*\S\.(?:{_MEDIA}|{_TEXT})", re.IGNORECASE)
# An argument with spaces and no folder is usually a question, unless it is a short media file name.
_MEDIA_NAME = re.compile(rf"(?:\S+ ){{0,2}}\S+\.(?:{_MEDIA})", re.IGNORECASE)
_LIBRARY = re.compile(r"(?:node|next|nuxt|vue|react|express|three|d3)\.js|llama\.cpp", re.IGNORECASE)
_ROOTED = re.compile(r"(?:~|\.\.?)?/[\w.]")


def read_question(arguments: list[str]) -> list[Part]:
    """Each argument is `-` for standard input, the name of a file, or else words."""
    parts: list[Part] = []
    after_words = False
    # In a sentence typed without quotes, a word such as "tests" or "/" may name a folder by chance.
    in_sentence = len(arguments) > 2 and not any(" " in argument for argument in arguments)
    for argument in arguments:
        data = _contents(argument, in_sentence)
        part = {"type": "text", "text": argument} if data is None else _part_of(data, argument)
        if parts and parts[-1]["type"] == part["type"] == "text":
            parts[-1]["text"] += (" " if after_words and data is None else "\n\n") + part["text"]
        else:
            parts.append(part)
        after_words = data is None
    return parts


def _contents(argument: str, in_sentence: bool) -> bytes | None:
    if argument == "-":
        return sys.stdin.buffer.read()
    shown, or_quote = quoted(argument, 200), "or put the whole question in quotes."
    if _is_folder(argument):
        if in_sentence and (argument == "/" or "/" not in argument):
            return None
        raise InvalidRequestError(f"{shown} is a folder. Name the files in it, {or_quote}")
    if os.path.lexists(argument):
        with file_errors(f"Cannot read {shown}", kind=InvalidRequestError):
            return Path(argument).read_bytes()
    if _looks_like_file(argument):
        raise InvalidRequestError(f"There is no file {shown}. Check its path, {or_quote}")
    return None


def _is_folder(name: str) -> bool:
    # Unlike Path's, this does not raise for a question that is too long to be a file's name.
    return os.path.isdir(name)  # noqa: PTH112


def _looks_like_file(argument: str) -> bool:
    if _MEDIA_NAME.fullmatch(argument):
        return True
    if "://" in argument or _LIBRARY.fullmatch(argument):
        return False
    first_word, *more_words = argument.split(" ")
    has_folder = bool(_ROOTED.match(argument)) or _is_folder(first_word.rpartition("/")[0])
    has_ending = bool(_ENDS_AS_FILE.fullmatch(argument))
    return has_folder and has_ending if more_words else has_folder or has_ending


def _part_of(data: bytes, name: str) -> Part:
    shown = "Standard input" if name == "-" else f"The file {quoted(name, 200)}"
    if (text := _as_text(data)) is not None:
        if not text.strip():
            raise InvalidRequestError(f"{shown} is empty. Put the question in it.")
        return {"type": "text", "text": text.strip("\n")}
    kind = media_kind(data)
    if kind is None:
        raise InvalidRequestError(
            f"{shown} is not a sound, a picture, a video, or text in UTF-8 or UTF-16. Convert it to one."
        )
    return {"type": f"{kind}_url", f"{kind}_url": {"url": data_url(data)}}


def _as_text(data: bytes) -> str | None:
    try:
        text = io.TextIOWrapper(io.BytesIO(data), text_encoding(data)).read()
    except UnicodeDecodeError:
        return None
    return None if is_binary(text) else text
