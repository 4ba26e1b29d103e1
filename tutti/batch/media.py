"""Moves the media that a row has beside its messages into them, each to its placeholder."""

import re
from dataclasses import dataclass
from typing import Any

from tutti.batch.fields import is_empty, plain_name, unpacked
from tutti.errors import InvalidRequestError, quoted
from tutti.rest import Json

MEDIA_KINDS = ("image", "video", "audio")
_EXTENSIONS = {
    "image": "png|jpe?g|gif|webp|bmp|tiff?|hei[cf]|hif|avif",
    "video": "mp4|m4v|mov|mkv|avi|webm|mpe?g|flv|wmv",
    "audio": "wav|mp3|flac|ogg|oga|opus|m4a|aac|aiff?|wma|amr|sph",
}
_FILE_OF_KIND = {
    kind: re.compile(rf"data:{kind}/|[^\n]{{1,2000}}\.({extensions})(\?\S*)?$", re.IGNORECASE)
    for kind, extensions in _EXTENSIONS.items()
}
_LOCATION = "(?:file|path|name|url|uri|link|data|bytes|base64|b64|list)s?"
# As in images, audio_url, video_path, audio_filepath and image_2.
_MEDIA_FIELD = re.compile(rf"(?:input_)?(image|video|audio)s?(?:_?{_LOCATION})*_?(\d*)")
# These may be labels too, so they count only if they name a media file, in a row that has no other media.
_POSSIBLE_FIELD = re.compile(
    r"(?:(?:input|img|picture|photo|frame|screenshot|clip|movie|wav|sound|speech|recording|media|attachment"
    rf"|{_LOCATION})s?_?)+\d*"
)
_AUDIO_WORDS = re.compile("wav|sound|speech")
_TAG_KINDS = {"img": "image", "speech": "audio", "sound": "audio"}
_PLACEHOLDER = re.compile(
    r"<(?P<around>img|image|audio|video)>(?P<path>[^<>\n]+)</(?P=around)>"
    r"|<\|?(?P<tag>image|video|audio|speech|sound)(?:[ _]?(?P<number>\d{1,4}))?\|?>"
)
# The fields that can hold a part's media, or say where it is.
SOURCE_FIELDS = ("bytes", "array", "data", "base64", "url", "path", "src")


@dataclass(frozen=True)
class Item:
    kind: str
    # A path, a URL, or an object with one of SOURCE_FIELDS.
    source: Any
    # The row's field that gave it, and the number in that field's name.
    field: str
    number: str = ""

    @property
    def part(self) -> Json:
        return {"type": self.kind, self.kind: self.source}


def is_speech_options(audio: Any) -> bool:
    """In OpenAI's API, `audio` is the reply's voice and format. In a data set, it is a recording."""
    return isinstance(audio, dict) and all(
        x in ("voice", "format", "speed") or y is None for x, y in audio.items()
    )


def kind_of_file(source: Any) -> str | None:
    if isinstance(source, dict):
        source = source.get("path") or source.get("url")
    kinds = (kind for kind, file in _FILE_OF_KIND.items() if isinstance(source, str) and file.match(source))
    return next(kinds, None)


def _files_in(value: Any) -> list[Any]:
    """The media files that a value names, at any depth."""
    if isinstance(value := unpacked(value), list | dict):
        return [file for x in (value.values() if isinstance(value, dict) else value) for file in _files_in(x)]
    return [value] if kind_of_file(value) else []


def with_media(turns: list[Any], fields: Json) -> tuple[list[Any], set[str]]:
    """The turns with the media of `fields` in them, and the names of the fields that had media."""
    turns = [_with_own_media(turn) for turn in turns]
    present = [(_kind_of_part(part), str(part)) for part in media_parts(turns)]
    found = _items(fields) or ([] if present else _possible_items(fields))
    # An id, or a second copy of a path that the messages have already, is no further media.
    items = [
        x for x in found if not any(x.kind == kind and _is_named_in(x.source, part) for kind, part in present)
    ]
    declared = {match[1] for name in fields if (match := _MEDIA_FIELD.fullmatch(plain_name(name)))}
    return _placed(turns, items, declared), {item.field for item in found}


def _is_named_in(source: Any, printed: str) -> bool:
    """Whether `source` is a path in the printed value, or a folder or a file's name in such a path."""
    if not isinstance(source, str) or len(source) > 2000:
        return False
    return bool(re.search(rf"['\"/\\]{re.escape(repr(source)[1:-1])}['\"/\\.]", printed))


def _with_own_media(turn: Any) -> Any:
    """Ollama puts `images` in a message, beside its content."""
    if not isinstance(turn, dict) or turn.get("role") != "user" or not (items := _items(turn)):
        return turn
    rest = {name: value for name, value in turn.items() if name not in {item.field for item in items}}
    return _placed([rest], items, set())[0]


def _items(fields: Json) -> list[Item]:
    items: list[Item] = []
    for name, value in fields.items():
        if name == "multi_modal_data" and isinstance(value, dict):  # vLLM's offline form.
            items += [Item(item.kind, item.source, name) for item in _items(value)]
        elif (match := _MEDIA_FIELD.fullmatch(plain_name(name))) and not isinstance(value, bool):
            # A name such as video_name may be a title or an id.
            sources = [x for x in _listed(value) if "name" not in name.lower() or kind_of_file(x)]
            items += [Item(match[1], source, name, match[2]) for source in sources]
    # A data set often gives one file twice, as `image` and as `image_path` or `image_url`.
    spelled = [item for item in items if not any(_is_copy(item, other) for other in items)]
    return sorted(spelled, key=lambda item: (MEDIA_KINDS.index(item.kind), int(item.number or 0)))


def _is_copy(item: Item, other: Item) -> bool:
    """Of two fields that name one file, the more exact is used."""
    if item.field == other.field or item.kind != other.kind or item.number:
        return False
    if item.source == other.source:
        return item.field > other.field
    return _is_named_in(item.source, repr(other.source))


def _possible_items(fields: Json) -> list[Item]:
    return [
        Item("audio" if _AUDIO_WORDS.search(plain_name(name)) else kind, source, name)
        for name, value in fields.items()
        if len(name) < 40 and _POSSIBLE_FIELD.fullmatch(plain_name(name))
        for source in _listed(value)
        if (kind := kind_of_file(source))
    ]


def _listed(value: Any) -> list[Any]:
    value = unpacked(value)
    return [x for x in (value if isinstance(value, list) else [value]) if not is_empty(x)]


def parts_of(turn: Any) -> list[Any]:
    content = turn.get("content") if isinstance(turn, dict) else None
    if isinstance(content, str):
        return [{"type": "text", "text": content}]
    return content if isinstance(content, list) else []


def media_parts(turns: list[Any]) -> list[Json]:
    return [part for turn in turns for part in parts_of(turn) if _kind_of_part(part)]


def _kind_of_part(part: Any) -> str | None:
    names = [name for name in part if not is_empty(part[name])] if isinstance(part, dict) else []
    kinds = (_MEDIA_FIELD.fullmatch(str(name)) for name in (names and [part.get("type"), *names]))
    return next((kind[1] for kind in kinds if kind), None)


@dataclass(frozen=True)
class _Slot:
    kind: str
    # As in <image 2>.
    number: str = ""


def _placed(turns: list[Any], items: list[Item], declared: set[str]) -> list[Any]:
    """`declared` has the kinds that the row has a field for, even an empty one."""
    kinds = declared | {item.kind for item in items}
    contents = [[piece for part in parts_of(turn) for piece in _split(part, kinds)] for turn in turns]
    slots = [piece for content in contents for piece in content if isinstance(piece, _Slot)]
    fillings: dict[_Slot, list[Json]] = {}
    unplaced = []
    for kind in MEDIA_KINDS:
        own_slots, own_items = [x for x in slots if x.kind == kind], [x for x in items if x.kind == kind]
        unplaced += [item.part for item in _assign(own_slots, own_items, fillings)]
    contents = [[fillings[x].pop(0) if isinstance(x, _Slot) else x for x in content] for content in contents]
    if unplaced:
        users = (n for n, turn in enumerate(turns) if isinstance(turn, dict) and turn.get("role") == "user")
        if (first := next(users, None)) is None:
            raise InvalidRequestError("This row has media, but no user's message to put it in. Add one.")
        contents[first][:0] = unplaced
    return [
        x if parts == parts_of(x) else x | {"content": parts}
        for x, parts in zip(turns, contents, strict=True)
    ]


def _assign(slots: list[_Slot], items: list[Item], fillings: dict[_Slot, list[Json]]) -> list[Item]:
    """Gives each slot of one kind its part, and returns the items that have no slot."""
    if all(slot.number for slot in slots):
        numbered = {item.number or str(n): item for n, item in enumerate(items, 1)}
        for slot in slots:
            if slot.number not in numbered:
                raise InvalidRequestError(
                    f"This row's text has <{slot.kind} {slot.number}>, but no such file. Add it."
                )
            # A question may mention one picture twice.
            again = {"type": "text", "text": f"{slot.kind} {slot.number}"}
            parts = fillings.setdefault(slot, [])
            parts.append(again if parts else numbered[slot.number].part)
        return [item for item in items if not any(item is numbered[slot.number] for slot in slots)]
    if len(slots) != len(items):
        kind = slots[0].kind
        raise InvalidRequestError(
            f"This row has {len(slots)} <{kind}> in its messages, and {len(items)} in its {kind} fields. "
            "Give one file for each placeholder."
        )
    for slot, item in zip(slots, items, strict=True):
        fillings.setdefault(slot, []).append(item.part)
    return []


def _split(part: Any, kinds: set[str]) -> list[Any]:
    """A part as parts and slots. Only for `kinds` is a tag a placeholder: a prompt may be about HTML."""
    if not isinstance(part, dict):
        return [part]
    given = {name for name, value in part.items() if value is not None}
    if part.get("type") in MEDIA_KINDS and given <= {"type", "index"}:  # transformers' placeholder.
        return [_Slot(part["type"])]
    if not isinstance(text := part.get("text"), str) or part.get("type") not in (None, "text"):
        return [part]
    pieces: list[Any] = []
    end = 0
    for match in _PLACEHOLDER.finditer(text):
        kind = _TAG_KINDS.get(tag := match["around"] or match["tag"], tag)
        if kind_of_file(match["path"]) if match["around"] else kind in kinds:
            slot = (
                Item(kind, match["path"], "").part if match["around"] else _Slot(kind, match["number"] or "")
            )
            pieces += [text[end : match.start()], slot]
            end = match.end()
    if not pieces:
        return [part]
    return [{"type": "text", "text": x} if isinstance(x, str) else x for x in (*pieces, text[end:]) if x]


def unsent_media(turns: list[Any], fields: Json) -> list[str]:
    """Warnings about what looks like media, in a row's text or in its `fields` that are not sent."""
    sent = repr(media_parts(turns))
    warnings = [
        f"The field {quoted(name)} names a media file, which is not sent. To send it, call it image, "
        "audio or video."
        for name, value in fields.items()
        if not all(_is_named_in(file, sent) for file in _files_in(value))
    ]
    texts = [x["text"] for turn in turns for x in parts_of(turn) if isinstance(x, dict) and x.get("text")]
    lines = [line.strip() for text in texts for line in str(text).splitlines()]
    if tag := next((x[0] for line in lines if (x := _PLACEHOLDER.match(line)) and x["tag"]), None):
        warnings.append(f"{quoted(tag)} is sent as text, since the row has no field with such a file.")
    return warnings
