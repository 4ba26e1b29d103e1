"""Which GGUF file a user means, among those of a folder or a repository."""

import re
from collections.abc import Iterable, Sequence

from tutti.errors import SetupError, quoted

# Without a tag: llama.cpp's choice, then the other usual types from good to large.
_PREFERRED = ("Q4_K_M", "Q4_0", "Q4_K_S", "Q5_K_M", "Q8_0", "Q6_K", "BF16", "F16")
_PART = re.compile(r"-\d{5}-of-(\d{5})(?=\.gguf$)", re.IGNORECASE)
_TYPE = re.compile(r"(?<![A-Z0-9])(UD-)?([IT]?Q\d\w*|B?FP?(16|32))(?![A-Z0-9])", re.IGNORECASE)
# Encoders, and the file that macOS writes beside each one on a foreign disk.
_COMPANION = re.compile(r"mmproj|(^|/)\._", re.IGNORECASE)


def is_gguf_name(filename: str) -> bool:
    return filename.lower().endswith(".gguf")


def parts_of(filename: str) -> list[str]:
    """All the files of a split model, from the name of any one of them."""
    if not (match := _PART.search(filename)):
        return [filename]
    return [_PART.sub(rf"-{n:05}-of-\1", filename) for n in range(1, max(int(match[1]), 1) + 1)]


def matches(filenames: Iterable[str], tag: str) -> list[str]:
    """The first file of each model whose name has `tag` as a whole word. Q4_K is not Q4_K_M."""
    word = re.sub(r"(?i)^fp?(16|32)$", r"fp?\1", re.escape(tag))
    pattern = re.compile(rf"(?<![A-Z0-9]){word}(?!\w)", re.IGNORECASE)
    return [name for name in _models(filenames) if pattern.search(name)]


def choose(model: str, filenames: Sequence[str], tag: str, *, is_folder: bool) -> str:
    """The file that `tag` names, or without one the usual choice. `model` is the folder or repository."""
    # An encoder that stands alone is opened, so that the error can say what it is.
    every = _models(filenames) or list(filenames)
    if tag:
        found = matches(filenames, tag)
    elif len(every) == 1 or (is_folder and len({_TYPE.sub("", _stem(name)) for name in every}) > 1):
        found = every  # A folder may hold unrelated models, and none of them is the default.
    else:
        found = next(filter(None, (matches(every, usual) for usual in _PREFERRED)), every)
    if not found:
        raise SetupError(
            f"The model {model} has no GGUF file for the tag {quoted(tag)}. {_choices(model, every)}"
        )
    # The plain Q4_K_M goes before UD-Q4_K_M, and a whole file before the same model in parts.
    plainest = min(found, key=lambda name: (len(_words(name)), len(name)))
    if not all(_words(plainest) <= _words(name) for name in found):
        raise SetupError(f"The model {model} has several GGUF files that fit. {_choices(model, found)}")
    return plainest


def _models(filenames: Iterable[str]) -> list[str]:
    return sorted({parts_of(name)[0] for name in filenames if _is_model(name)})


def _is_model(filename: str) -> bool:
    """An importance matrix has no type in its name, unlike a model that was quantized with one."""
    return not _COMPANION.search(filename) and ("imatrix" not in filename or bool(_TYPE.search(filename)))


def _stem(filename: str) -> str:
    """With the folder, unless that only repeats the name: llama.cpp gives every model the same file name."""
    whole = _PART.sub("", filename).lower().removesuffix(".gguf")
    folder, _, name = whole.rpartition("/")
    return name if re.search(rf"(?<![a-z0-9]){re.escape(folder)}(?!\w)", name) else whole


def _words(filename: str) -> set[str]:
    return set(re.split(r"[-./]", _stem(filename)))


def _choices(model: str, filenames: Sequence[str]) -> str:
    types = [match[0].upper() for name in filenames if (match := _TYPE.search(_stem(name)))]
    tags = types if len(set(types)) == len(set(map(_stem, filenames))) else map(_stem, filenames)
    return f"Name one as {model}:TAG, with a tag from: {quoted(', '.join(sorted(set(tags))), 600)}."
